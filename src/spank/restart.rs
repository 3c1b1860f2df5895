//! In a batch job's task, as the user: prepares a run that follows an earlier one.

use super::to_watcher;
use crate::prepared::Prepared;
use crate::questions::Question;
use crate::slurm::api::Handle;
use protocol::policy::Mode;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;
use step::start::{RESTARTED, start_of_a_new_run};

/// Tells the user why the job was requeued, and returns whether its script may run.
pub fn may_start(handle: &Handle, prepared: &Prepared) -> bool {
    let policy = &prepared.step.policy;
    let is_off = policy.mode == Mode::Off && policy.oom_requeue.is_none();
    if is_off || !prepared.step.origin.step.is_batch() {
        return true;
    }
    if handle.number("SLURM_RESTART_COUNT").unwrap_or(0) == 0 {
        return true;
    }
    let answer = to_watcher::ask(&Question::WhyRequeued).unwrap_or_default();
    if !answer.text.is_empty() {
        tell_user(&answer.text);
        // The files of the script's sruns are kept too. Slurm has set this already if the user chose an open mode.
        let _ = handle.spank.setenv("SLURM_OPEN_MODE", "a", false);
    } else if has_earlier_report() {
        tell_user(&start_of_a_new_run(&prepared.step, RESTARTED));
    }
    if let Some(mib) = answer.memory_per_gpu {
        let _ = handle
            .spank
            .setenv("SLURM_MEM_PER_GPU", mib.to_string(), true);
    }
    !answer.must_not_start
}

/// Returns whether the end of the job's error file has a line of ours.
fn has_earlier_report() -> bool {
    const MARK: &[u8] = b"preflight: ";
    const TAIL: u64 = 16 << 20;
    const PIECE: usize = 64 << 10;
    let size = nix::sys::stat::fstat(io::stderr()).map_or(0, |file| file.st_size.unsigned_abs());
    if size == 0 {
        return false;
    }
    let Ok(file) = File::open("/proc/self/fd/2") else {
        return false;
    };
    let mut piece = vec![0; PIECE];
    // The pieces overlap, so that no mark is cut in two.
    for offset in (size.saturating_sub(TAIL)..size).step_by(PIECE - MARK.len()) {
        let is_read = file.read_at(&mut piece, offset).is_ok();
        if is_read && piece.windows(MARK.len()).any(|text| text == MARK) {
            return true;
        }
    }
    false
}

pub fn tell_user(text: &str) {
    sys::tell(io::stderr().as_fd(), text, Duration::from_secs(2));
}
