//! In a node's first task, as the user: hands the watcher what only a task can know or open.

use super::api::Handle;
use super::stepd::Prepared;
use crate::finding::{Finding, Id, Level, MIB};
use crate::policy::Mode;
use crate::probe::shm;
use crate::sys::Dir;
use crate::watch::{self, Gift, StepNote, Watch};
use crate::workload::Launch;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use std::os::fd::AsFd;
use std::path::Path;

const TMP: &str = "/tmp";
/// With less room than this, closes in /dev/shm are watched whatever the program is.
const SMALL_SHM: u64 = 128 * MIB;

pub fn before_the_checks(handle: &Handle, prepared: &Prepared, launch: &Launch) {
    if let (Some(whole), Ok(own)) = (launch.env.number("SLURM_PROCID"), handle.spank.task_global_id()) {
        prepared.board.set_rank_offset(whole.saturating_sub(own));
    }
    let step = &prepared.step;
    if !launch.is_shell && step.job_nodes.contains([',', '[']) && step.node_index == 0 {
        watch::tell_batch_step(step.origin.step.job, StepNote::RunsHere);
    }
    if let Some(watch) = watcher(prepared, launch) {
        give_directories(watch, launch, prepared.policy.mode > Mode::Off);
    }
}

/// Under `--container`, the program will not see the directories that we see.
fn watcher<'a>(prepared: &'a Prepared, launch: &Launch) -> Option<&'a Watch> {
    prepared.watch.as_ref().filter(|_| !launch.env.has("SLURM_CONTAINER") && !prepared.board.is_unwatched())
}

/// Slurm itself asks for TMPDIR in this process, so a file server that hangs here would stop the task anyway.
fn give_directories(watch: &Watch, launch: &Launch, wants_all: bool) {
    // Looking up a mount point asks nothing of the file system that is mounted there.
    if let Ok(shm) = Dir::open(shm::PATH.as_ref()) {
        watch.give(Gift::Shm, shm.as_fd());
    }
    if !wants_all {
        return;
    }
    if let Ok(cwd) = Dir::open(".".as_ref()) {
        watch.give(Gift::Cwd, cwd.as_fd());
    }
    let tmpdir = Path::new(launch.env.raw("TMPDIR").filter(|dir| !dir.is_empty()).unwrap_or(TMP.as_ref()));
    let Ok(dir) = Dir::open(tmpdir) else { return };
    let is_in_memory = fstatfs(&dir).is_ok_and(|stats| stats.filesystem_type() == TMPFS_MAGIC);
    let gift = match () {
        () if !is_in_memory || tmpdir.starts_with(shm::PATH) => Gift::Tmpdir,
        () if tmpdir == Path::new(TMP) => Gift::TmpInMemory,
        () => Gift::TmpdirInMemory,
    };
    watch.give(gift, dir.as_fd());
}

/// Closes in /dev/shm are watched only where room is short, so that a healthy step's watcher stays asleep.
pub fn after_the_checks(prepared: &Prepared, launch: &Launch, findings: &[Finding], gpus: &[u32]) {
    gpus.iter().for_each(|number| prepared.board.note_gpu(*number));
    let is_small = || {
        nix::sys::statvfs::statvfs(shm::PATH).is_ok_and(|room| {
            room.blocks() > 0 && room.blocks_available() * room.fragment_size() <= SMALL_SHM
        })
    };
    if let Some(watch) = watcher(prepared, launch)
        && (findings.iter().any(|finding| finding.id == Id::ShmSmall && finding.level >= Level::Warn)
            || is_small())
        && let Some(closes) = watch::listen_for_closes()
    {
        watch.give(Gift::ShmCloses, closes.as_fd());
    }
}
