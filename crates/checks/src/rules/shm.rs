//! /dev/shm: DataLoader workers, NCCL and MPI all pass data through it.

use super::advice::{Lack, give};
use super::case::{Case, Concern, Concerning, Fault};
use crate::files::Access;
use crate::probe::Basics;
use crate::probe::shm::{ROOMY, Shm};
use protocol::finding::{Audience, Bytes, Finding, Id, Level, Limit, MIB, Owner, Subject};

const TOO_SMALL: u64 = 128 * MIB;

pub fn check(case: &Case) -> Vec<Fault> {
    let basics = &case.facts.basics;
    let need = case.policy.needs.shm;
    let concern = |usual| if need.is_some() { Concern::Need } else { usual };
    let mut faults = vec![match &basics.shm {
        Err(error) => Finding::unknown(Id::ShmMissing, error).concerning(Concern::Any),
        Ok(None) => blame(
            basics,
            Id::ShmMissing,
            "there is no /dev/shm, so even a Python lock fails",
            "mount -t tmpfs tmpfs /dev/shm",
        )
        .concerning(concern(Concern::Shm)),
        Ok(Some(shm)) if shm.free_inodes == Some(0) => {
            let message = "/dev/shm is out of inodes, so no shared memory can be created";
            blame_files(case, message.into(), 0).concerning(concern(Concern::Shm))
        }
        Ok(Some(shm)) => room(case, shm).concerning(concern(Concern::ShmRoom)),
    }];
    let shm = basics.shm.as_ref().ok().and_then(Option::as_ref);
    faults.extend(
        shm.and_then(|shm| unwritable(basics, shm))
            .map(|finding| finding.concerning(concern(Concern::Shm))),
    );
    faults.extend(
        need.and_then(|need| over_memory(basics, need))
            .map(|finding| finding.concerning(Concern::Need)),
    );
    if basics.removes_ipc {
        faults.push(
            Finding::warn(Id::ShmRemoveIpc, Owner::Site, "logind deletes a user's files in /dev/shm when their last login here ends, even if their jobs are still running")
                .fix("admins: set RemoveIPC=no in /etc/systemd/logind.conf")
                .audience(Audience::ReportOnly)
                .concerning(Concern::Any),
        );
    }
    faults
}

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
    let cause = if size == 64 * MIB && is_containers {
        "64 MiB is the default of most container runtimes"
    } else {
        "/dev/shm is mounted with that small size"
    };
    let finding = match surroundings.node_runtime {
        // Every node that the site starts will be the same, so draining this one helps nobody.
        Some(_) => Finding::fail(Id::ShmSmall, Owner::Site, message).fix(
            "ask the admins to give slurmd's container a larger /dev/shm (Kubernetes: an emptyDir with medium: Memory)",
        ),
        None => blame(basics, Id::ShmSmall, message, &format!("mount -o remount,size={} /dev/shm", Bytes(enough.max(2 * ROOMY)).slurm_syntax())),
    };
    finding.cause(cause).about(Subject::aspect("size"))
}

/// Files are the node's fault only if no running job can have put them there.
fn blame_files(case: &Case, message: String, used: u64) -> Finding {
    let (basics, launch) = (&case.facts.basics, &case.facts.launch);
    let charged = basics
        .cgroups
        .iter()
        .filter_map(|cgroups| cgroups.jobs_tmpfs())
        .max();
    let is_own = launch.in_slurm() && charged.is_some_and(|charged| charged > used / 2 && used > 0);
    let may_be_own = launch.in_slurm() && charged.is_none();
    let (owner, fix) = if is_own || basics.surroundings.has_own_shm {
        (
            Owner::Job,
            "remove the files that this job no longer needs from /dev/shm",
        )
    } else if basics.has_other_jobs == Some(false) && !may_be_own {
        (
            Owner::Node,
            "admins: remove the files that earlier jobs left in /dev/shm",
        )
    } else {
        (
            Owner::Site,
            "use another node, since running jobs may own those files (admins: give each job its own /dev/shm, with job_container/tmpfs)",
        )
    };
    Finding::fail(Id::ShmSmall, owner, message)
        .fix(fix)
        .about(Subject::aspect("files"))
}

fn unwritable(basics: &Basics, shm: &Shm) -> Option<Finding> {
    let (cause, command) = match &shm.access {
        Access::ReadOnly => (
            "it is mounted read-only".into(),
            "mount -o remount,rw /dev/shm",
        ),
        Access::Denied { mode } => (
            format!("its mode is {mode:o}, not 1777"),
            "chmod 1777 /dev/shm",
        ),
        Access::Unknown(why) => return Some(Finding::unknown(Id::ShmUnwritable, why)),
        Access::Granted | Access::Missing | Access::Filtered | Access::NoDev => return None,
    };
    Some(
        blame(
            basics,
            Id::ShmUnwritable,
            "/dev/shm is not writable, so even a Python lock fails",
            command,
        )
        .cause(cause),
    )
}

fn room(case: &Case, shm: &Shm) -> Finding {
    let (basics, need) = (&case.facts.basics, case.policy.needs.shm);
    let (Limit::Bytes(free), Limit::Bytes(size)) = (shm.free, shm.size) else {
        return Finding::ok(Id::ShmSmall, "/dev/shm has no size limit of its own");
    };
    let seen = format!("/dev/shm has {} free of {}", Bytes(free), Bytes(size));
    // A job cannot write more than its memory limit leaves.
    let headroom = basics
        .cgroups
        .as_ref()
        .ok()
        .and_then(|cgroups| Some(cgroups.headroom()?.0))
        .unwrap_or(u64::MAX);
    let (level, enough, consequence) = match need {
        Some(need) if free < need => (
            Level::Fail,
            need,
            format!("but {} is required", Bytes(need)),
        ),
        None if free <= TOO_SMALL => (
            Level::Fail,
            TOO_SMALL + 1,
            "so DataLoader workers, NCCL and MPI will run out of shared memory".into(),
        ),
        None if free <= ROOMY && headroom > free => (
            Level::Warn,
            ROOMY + 1,
            "which may be too little for large batches with many workers".into(),
        ),
        _ => return Finding::ok(Id::ShmSmall, seen),
    };
    let (message, used) = (format!("{seen}, {consequence}"), size.saturating_sub(free));
    let mut finding = match size >= enough {
        true => {
            blame_files(case, message, used).cause(format!("files already take {}", Bytes(used)))
        }
        false => blame_size(basics, message, size, enough),
    };
    if let (Some(fix), None) = (&mut finding.fix, need) {
        let (option, half) = (
            case.facts.launch.option("require"),
            Bytes((free / 2 / MIB) * MIB),
        );
        *fix += &format!(
            "; if the job needs less, add {option}=shm={}",
            half.slurm_syntax()
        );
    }
    Finding { level, ..finding }
        .figure("size", size)
        .figure("free", free)
}

fn over_memory(basics: &Basics, need: u64) -> Option<Finding> {
    let (headroom, level) = basics
        .cgroups
        .as_ref()
        .ok()?
        .headroom()
        .filter(|(headroom, _)| *headroom < need)?;
    let message = format!(
        "{} of /dev/shm is required, but only {} is left of the memory limit of {}",
        Bytes(need),
        Bytes(headroom),
        level.max
    );
    Some(
        Finding::fail(Id::ShmOverMemory, Owner::Job, message)
            .cause("files in /dev/shm count against the memory limit")
            .fix(format!(
                "ask for more than {} of memory (--mem), plus what the program itself needs",
                Bytes(need).slurm_syntax()
            )),
    )
}
