//! /dev/shm: DataLoader workers, NCCL and MPI all pass data through it.

use super::advice::{Lack, give};
use super::case::{Case, Concern, Concerning, Fault};
use super::tmp_owner::Onlooker;
use crate::files::Access;
use crate::probe::Basics;
use crate::probe::shm::{ROOMY, Shm};
use protocol::finding::{Audience, Bytes, Finding, Id, Level, Limit, MIB, Owner, Subject};

const TOO_SMALL: u64 = 128 * MIB;
const CONTAINERS_DEFAULT_SIZE: u64 = 64 * MIB;

pub fn check(case: &Case) -> Vec<Fault> {
    let basics = &case.facts.basics;
    let need = case.policy.needs.shm;
    let concern = |usual| if need.is_some() { Concern::Need } else { usual };
    let mut faults = Vec::new();
    match &basics.shm {
        Err(error) => faults.push(Finding::unknown(Id::ShmMissing, error).concerning(Concern::Any)),
        Ok(None) => {
            let message = "there is no /dev/shm, so even a Python lock fails";
            let command = "mount -t tmpfs tmpfs /dev/shm";
            let finding = blame(basics, Id::ShmMissing, message, command);
            faults.push(finding.concerning(concern(Concern::Shm)));
        }
        Ok(Some(shm)) => {
            if shm.free_inodes == Some(0) {
                let message = "/dev/shm is out of inodes, so no shared memory can be created";
                let finding = blame_files(case, message.into(), 0);
                faults.push(finding.concerning(concern(Concern::Shm)));
            } else {
                faults.push(room(case, shm).concerning(concern(Concern::ShmRoom)));
            }
            if let Some(finding) = unwritable(basics, shm) {
                faults.push(finding.concerning(concern(Concern::Shm)));
            }
        }
    }
    if let Some(need) = need
        && let Some(finding) = over_memory(basics, need)
    {
        faults.push(finding.concerning(Concern::Need));
    }
    if basics.removes_ipc {
        let message = "logind deletes a user's files in /dev/shm when their last login here ends, even if their jobs are still running";
        let finding = Finding::warn(Id::ShmRemoveIpc, Owner::Site, message)
            .fix("admins: set RemoveIPC=no in /etc/systemd/logind.conf")
            .audience(Audience::ReportOnly);
        faults.push(finding.concerning(Concern::Any));
    }
    faults
}

/// Blames whoever has mounted /dev/shm. `command` is what would repair the node's.
fn blame(basics: &Basics, id: Id, message: impl Into<String>, command: &str) -> Finding {
    if basics.surroundings.has_own_shm {
        Finding::fail(id, Owner::Job, message).fix(give(&basics.surroundings, Lack::Shm))
    } else {
        Finding::fail(id, Owner::Node, message).fix(format!("admins: {command}"))
    }
}

fn blame_size(basics: &Basics, message: String, size: u64, enough: u64) -> Finding {
    let surroundings = &basics.surroundings;
    let is_containers = surroundings.has_own_shm || surroundings.node_runtime.is_some();
    let cause = if size == CONTAINERS_DEFAULT_SIZE && is_containers {
        "64 MiB is the default of most container runtimes"
    } else {
        "/dev/shm is mounted with that small size"
    };
    let finding = if surroundings.node_runtime.is_some() {
        // Every node that the site starts will be the same, so draining this one helps nobody.
        let fix = "ask the admins to give slurmd's container a larger /dev/shm (Kubernetes: an emptyDir with medium: Memory)";
        Finding::fail(Id::ShmSmall, Owner::Site, message).fix(fix)
    } else {
        let better = Bytes(enough.max(2 * ROOMY));
        let command = format!("mount -o remount,size={} /dev/shm", better.slurm_syntax());
        blame(basics, Id::ShmSmall, message, &command)
    };
    finding.cause(cause).about(Subject::aspect("size"))
}

/// Files are the node's fault only if no running job can have put them there.
fn blame_files(case: &Case, message: String, used: u64) -> Finding {
    let basics = &case.facts.basics;
    let in_slurm = case.facts.launch.in_slurm();
    let charged = match &basics.cgroups {
        Ok(cgroups) => cgroups.jobs_tmpfs(),
        Err(_) => None,
    };
    let is_own = in_slurm && used > 0 && charged.is_some_and(|charged| charged > used / 2);
    // Empty files, and those that sbcast writes, are not charged to the job. So only their owner can clear it.
    let is_of_other_users = used > 0 && basics.shm_of_other_users > used / 2;
    let is_cleared = is_of_other_users || Onlooker::of(case) == Onlooker::HasWrittenNothing;
    let may_be_own = in_slurm && (charged.is_none() || !is_cleared);
    let fail = |owner| Finding::fail(Id::ShmSmall, owner, message).about(Subject::aspect("files"));

    if is_own || basics.surroundings.has_own_shm {
        let fix = "remove the files that this job no longer needs from /dev/shm";
        return fail(Owner::Job).fix(fix);
    }
    if basics.has_other_jobs == Some(false) && !may_be_own {
        let fix = "admins: remove the files that earlier jobs left in /dev/shm";
        return fail(Owner::Node).fix(fix);
    }
    let fix = "use another node, since running jobs may own those files (admins: give each job its own /dev/shm, with job_container/tmpfs)";
    fail(Owner::Site).fix(fix)
}

fn unwritable(basics: &Basics, shm: &Shm) -> Option<Finding> {
    let message = "/dev/shm is not writable, so even a Python lock fails";
    let fail = |command| blame(basics, Id::ShmUnwritable, message, command);
    let finding = match &shm.access {
        Access::ReadOnly => fail("mount -o remount,rw /dev/shm").cause("it is mounted read-only"),
        Access::Denied { mode } => {
            fail("chmod 1777 /dev/shm").cause(format!("its mode is {mode:o}, not 1777"))
        }
        Access::Unknown(why) => Finding::unknown(Id::ShmUnwritable, why),
        Access::Granted | Access::Missing | Access::Filtered | Access::NoDev => return None,
    };
    Some(finding)
}

/// Too little free room in /dev/shm.
struct Shortage {
    level: Level,
    /// With this many free bytes there would be no finding at this level.
    enough: u64,
    consequence: String,
}

fn shortage(case: &Case, free: u64) -> Option<Shortage> {
    if let Some(need) = case.policy.needs.shm {
        if free >= need {
            return None;
        }
        return Some(Shortage {
            level: Level::Fail,
            enough: need,
            consequence: format!("but {} is required", Bytes(need)),
        });
    }
    if free <= TOO_SMALL {
        return Some(Shortage {
            level: Level::Fail,
            enough: TOO_SMALL + 1,
            consequence: "so DataLoader workers, NCCL and MPI will run out of shared memory".into(),
        });
    }
    // A job cannot write more than its memory limit leaves.
    let could_fill_it = memory_headroom(&case.facts.basics).is_none_or(|headroom| headroom > free);
    if free <= ROOMY && could_fill_it {
        return Some(Shortage {
            level: Level::Warn,
            enough: ROOMY + 1,
            consequence: "which may be too little for large batches with many workers".into(),
        });
    }
    None
}

fn memory_headroom(basics: &Basics) -> Option<u64> {
    let (headroom, _) = basics.cgroups.as_ref().ok()?.headroom()?;
    Some(headroom)
}

fn room(case: &Case, shm: &Shm) -> Finding {
    let (Limit::Bytes(free), Limit::Bytes(size)) = (shm.free, shm.size) else {
        return Finding::ok(Id::ShmSmall, "/dev/shm has no size limit of its own");
    };
    let seen = format!("/dev/shm has {} free of {}", Bytes(free), Bytes(size));
    let Some(shortage) = shortage(case, free) else {
        return Finding::ok(Id::ShmSmall, seen);
    };
    let message = format!("{seen}, {}", shortage.consequence);
    let mut finding = if size >= shortage.enough {
        let used = size.saturating_sub(free);
        blame_files(case, message, used).cause(format!("files already take {}", Bytes(used)))
    } else {
        blame_size(&case.facts.basics, message, size, shortage.enough)
    };
    finding.level = shortage.level;
    if case.policy.needs.shm.is_none()
        && let Some(fix) = &mut finding.fix
    {
        let option = case.facts.launch.option("require");
        let half = Bytes((free / 2 / MIB) * MIB);
        *fix += &format!(
            "; if the job needs less, add {option}=shm={}",
            half.slurm_syntax()
        );
    }
    finding.figure("size", size).figure("free", free)
}

fn over_memory(basics: &Basics, need: u64) -> Option<Finding> {
    let cgroups = basics.cgroups.as_ref().ok()?;
    let (headroom, tightest) = cgroups.headroom()?;
    if headroom >= need {
        return None;
    }
    let message = format!(
        "{} of /dev/shm is required, but only {} is left of the memory limit of {}",
        Bytes(need),
        Bytes(headroom),
        tightest.max
    );
    let fix = format!(
        "ask for more than {} of memory (--mem), plus what the program itself needs",
        Bytes(need).slurm_syntax()
    );
    let finding = Finding::fail(Id::ShmOverMemory, Owner::Job, message)
        .cause("files in /dev/shm count against the memory limit")
        .fix(fix);
    Some(finding)
}
