//! Room for open files, and in TMPDIR.

use super::case::{Case, Concern, Concerning, Fault};
use super::tmp_owner::{self, Onlooker};
use crate::workload::{Evidence, Stack};
use protocol::finding::text::excerpt;
use protocol::finding::{Bytes, Finding, Id, Owner, Subject};

/// NCCL's bootstrap runs out of 1024 files from about 32 ranks on.
const FILES_FOR_EACH_RANK: u64 = 32;
/// NCCL's need for files does not grow for ever.
const ENOUGH_FILES: u64 = 8192;

pub fn check(case: &Case) -> Vec<Fault> {
    let mut faults = Vec::new();
    faults.extend(open_files(case));
    faults.extend(tmpdir(case));
    faults
}

fn open_files(case: &Case) -> Option<Fault> {
    if case.facts.workload.evidence(Stack::Nccl) <= Some(Evidence::Guessed) {
        return None;
    }
    let launch = &case.facts.launch;
    let limit = case.facts.open_files?;
    let soft = limit.soft.bytes()?;
    let gpus_in_all = launch.nodes.saturating_mul(case.facts.gpus.allocated);
    let ranks = u64::from(launch.tasks.max(gpus_in_all));
    let is_too_few = |files: u64| files < ENOUGH_FILES && files <= ranks * FILES_FOR_EACH_RANK;
    if !is_too_few(soft) {
        return None;
    }
    let message = format!(
        "tasks may open only {soft} files, which can be too few for NCCL with {ranks} ranks"
    );
    // A job can raise its limit only as far as the hard one.
    let needs_admins = limit.hard.bytes().is_some_and(is_too_few);
    let owner = if needs_admins {
        Owner::Site
    } else {
        Owner::Job
    };
    let finding = Finding::warn(Id::FilesLow, owner, message).figure("files", soft);
    let finding = if needs_admins {
        finding.fix("admins: raise LimitNOFILE in slurmd.service, and restart slurmd")
    } else if limit.propagated {
        let fix = "run `ulimit -n hard` before srun, or add --propagate=NONE (admins: PropagateResourceLimitsExcept=NOFILE)";
        finding
            .cause("srun copied the limit from your shell")
            .fix(fix)
    } else {
        finding.fix("run `ulimit -n hard` in the task, before the program")
    };
    Some(finding.concerning(Concern::Steering(Stack::Nccl)))
}

fn tmpdir(case: &Case) -> Option<Fault> {
    let disk = case.facts.tmpdir.as_ref()?;
    if !disk.is_full() {
        return None;
    }
    let state = if disk.has_inodes {
        format!("has {} free of {}", Bytes(disk.free), Bytes(disk.size))
    } else {
        "is out of inodes".into()
    };
    let message = format!("{}, where temporary files go, {state}", excerpt(&disk.path));
    let node_is_a_container = case.facts.basics.surroundings.node_runtime.is_some();
    let owner = tmp_owner::owner(disk, Onlooker::of(case), node_is_a_container);
    let finding = Finding::fail(Id::DiskFull, owner, message)
        .fix(fix_for_tmpdir(owner, case))
        .about(Subject::Setting("TMPDIR".into()))
        .figure("free", disk.free);
    Some(finding.concerning(Concern::TemporaryFiles))
}

fn fix_for_tmpdir(owner: Owner, case: &Case) -> &'static str {
    match owner {
        Owner::Node if case.facts.launch.is_health_check() => {
            "admins: remove the files that earlier jobs left in /tmp, or free other space on its disk"
        }
        Owner::Node => {
            "set TMPDIR to a directory with free space (admins: remove the files that earlier jobs left in /tmp)"
        }
        Owner::Site => {
            "set TMPDIR to a directory with free space, since running jobs may own those files"
        }
        Owner::Job | Owner::Image => {
            "set TMPDIR to a directory with free space, or remove files from this one"
        }
    }
}
