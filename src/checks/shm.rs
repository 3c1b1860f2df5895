//! /dev/shm: DataLoader workers, NCCL and MPI all pass data through it.

use crate::finding::{Audience, Bytes, Finding, GIB, Id, Level, Limit, MIB, Owner};
use crate::policy::Policy;
use crate::probe::root::Access;
use crate::probe::shm::Shm;
use crate::probe::{Basics, Launch};

const TOO_SMALL: u64 = 128 * MIB;
const TIGHT: u64 = 2 * GIB;
const CONTAINER_FIX: &str = "give the container --shm-size=16g or --ipc=host";

pub fn check(basics: &Basics, launch: &Launch, policy: &Policy) -> Vec<Finding> {
    let in_container = basics.surroundings.runtime.is_some();
    let mut findings = vec![match &basics.shm {
        Err(error) => Finding::unknown(Id::ShmMissing, error),
        Ok(None) => blame(
            Id::ShmMissing,
            "there is no /dev/shm, which even a Python lock needs",
            in_container,
            "mount -t tmpfs tmpfs /dev/shm",
        ),
        Ok(Some(shm)) => unwritable(shm, in_container).unwrap_or_else(|| room(shm, basics, launch, policy)),
    }];
    findings.extend(over_memory(basics, policy));
    if basics.removes_ipc {
        findings.push(
            Finding::warn(Id::ShmRemoveIpc, Owner::Site, "logind deletes a user's files in /dev/shm when their last login here ends, running jobs or not")
                .fix("admins: set RemoveIPC=no in /etc/systemd/logind.conf")
                .audience(Audience::ReportOnly),
        );
    }
    findings
}

fn blame(id: Id, message: impl Into<String>, in_container: bool, command: &str) -> Finding {
    if in_container {
        Finding::fail(id, Owner::Job, message).fix(CONTAINER_FIX)
    } else {
        Finding::fail(id, Owner::Node, message).fix(format!("admins: {command}"))
    }
}

fn unwritable(shm: &Shm, in_container: bool) -> Option<Finding> {
    let (cause, command) = match &shm.access {
        Access::ReadOnly => ("it is mounted read-only".into(), "mount -o remount,rw /dev/shm"),
        Access::Denied { mode } => (format!("its mode is {mode:o}, not 1777"), "chmod 1777 /dev/shm"),
        Access::Unknown(why) => return Some(Finding::unknown(Id::ShmUnwritable, why)),
        Access::Granted | Access::Missing | Access::Filtered => return None,
    };
    Some(
        blame(
            Id::ShmUnwritable,
            "/dev/shm is not writable, so even a Python lock fails",
            in_container,
            command,
        )
        .cause(cause),
    )
}

fn room(shm: &Shm, basics: &Basics, launch: &Launch, policy: &Policy) -> Finding {
    let in_container = basics.surroundings.runtime.is_some();
    if shm.free_inodes == Some(0) {
        let message = "/dev/shm is out of inodes, so no shared memory can be created";
        return blame(
            Id::ShmSmall,
            message,
            in_container,
            "remove the files that earlier jobs left in /dev/shm",
        );
    }
    let (Limit::Bytes(free), Limit::Bytes(size)) = (shm.free, shm.size) else {
        return Finding::ok(Id::ShmSmall, "/dev/shm has no size limit of its own");
    };
    let seen = format!("/dev/shm has {} free of {}", Bytes(free), Bytes(size));
    let memory_limit = basics.cgroups.as_ref().map_or(Limit::Unlimited, |cgroups| cgroups.memory_limit());
    let (level, enough, consequence) = match policy.needs.shm {
        Some(need) if free < need => (Level::Fail, need, format!("and {} is required", Bytes(need))),
        None if free <= TOO_SMALL => {
            (Level::Fail, TOO_SMALL + 1, "so DataLoader workers, NCCL and MPI will run out".into())
        }
        None if free <= TIGHT && memory_limit > shm.free => {
            (Level::Warn, TIGHT + 1, "which large batches with many workers can exceed".into())
        }
        _ => return Finding::ok(Id::ShmSmall, seen),
    };
    let message = format!("{seen}, {consequence}");
    let mut finding = if size >= enough {
        let cause = format!("files already take {}", Bytes(size.saturating_sub(free)));
        blame(Id::ShmSmall, message, false, "remove the files that earlier jobs left in /dev/shm")
            .cause(cause)
    } else {
        let cause = if size == 64 * MIB && in_container {
            "64 MiB is the default of most container runtimes"
        } else {
            "it is mounted that small"
        };
        blame(Id::ShmSmall, message, in_container, "mount -o remount,size=50% /dev/shm").cause(cause)
    };
    if let (Some(fix), None) = (&mut finding.fix, policy.needs.shm) {
        *fix += &format!(
            "; if the job needs less, say so: {}=shm={}",
            launch.option("require"),
            Bytes((free / 2 / MIB) * MIB).slurm_syntax()
        );
    }
    finding.at_most(level)
}

fn over_memory(basics: &Basics, policy: &Policy) -> Option<Finding> {
    let need = policy.needs.shm?;
    let (headroom, level) =
        basics.cgroups.as_ref().ok()?.headroom().filter(|(headroom, _)| *headroom < need)?;
    let message = format!(
        "{} of /dev/shm is required, and only {} is left of the memory limit of {}",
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
