//! Room for open files, and in TMPDIR.

use super::case::{Case, Concern, Concerning, Fault};
use crate::workload::{Evidence, Stack};
use protocol::finding::text::excerpt;
use protocol::finding::{Bytes, Finding, Id, Owner};

/// NCCL's bootstrap runs out of 1024 from about 32 ranks on. It does not grow for ever.
const FILES_FOR_EACH_RANK: u64 = 32;
const ENOUGH_FILES: u64 = 8192;

pub fn check(case: &Case) -> Vec<Fault> {
    open_files(case).into_iter().chain(tmpdir(case)).collect()
}

fn open_files(case: &Case) -> Option<Fault> {
    let (launch, limit) = (&case.facts.launch, case.facts.open_files?);
    let ranks = u64::from(
        launch
            .tasks
            .max(launch.nodes.saturating_mul(case.facts.gpus.allocated)),
    );
    let (soft, has_nccl) = (
        limit.soft.bytes()?,
        case.facts.workload.evidence(Stack::Nccl) > Some(Evidence::Guessed),
    );
    let finding = Finding::warn(
        Id::FilesLow,
        Owner::Job,
        format!(
            "tasks may open only {soft} files, which can be too few for NCCL with {ranks} ranks"
        ),
    );
    let finding = match (limit.hard > limit.soft, limit.propagated) {
        (true, true) => finding
            .cause("srun copied the limit from your shell")
            .fix("run `ulimit -n hard` before srun, or add --propagate=NONE (admins: PropagateResourceLimitsExcept=NOFILE)"),
        (true, false) => finding.fix("run `ulimit -n hard` in the task, before the program"),
        (false, _) => finding.fix("admins: raise LimitNOFILE in slurmd.service, and restart slurmd"),
    };
    let is_low = has_nccl && soft < ENOUGH_FILES && soft <= ranks * FILES_FOR_EACH_RANK;
    is_low.then(|| {
        finding
            .figure("files", soft)
            .concerning(Concern::Steering(Stack::Nccl))
    })
}

fn tmpdir(case: &Case) -> Option<Fault> {
    let disk = case.facts.tmpdir.as_ref().filter(|disk| disk.is_full())?;
    let state = match disk.has_inodes {
        true => format!("has {} free of {}", Bytes(disk.free), Bytes(disk.size)),
        false => "is out of inodes".into(),
    };
    let finding = Finding::fail(
        Id::DiskFull,
        Owner::Job,
        format!("{}, where temporary files go, {state}", excerpt(&disk.path)),
    )
    .fix("set TMPDIR to a directory with free space, or remove files from this one")
    .about(protocol::finding::Subject::Setting("TMPDIR".into()))
    .figure("free", disk.free);
    Some(finding.concerning(Concern::TemporaryFiles))
}
