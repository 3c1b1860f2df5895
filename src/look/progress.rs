//! For how long nothing has moved. A hung MPI spins, so CPU time does not count.

use super::census::Census;
use super::file_io::FileIo;
use crate::finding::KIB;
use serde::{Deserialize, Serialize};

/// A heartbeat sends a few bytes.
const IDLE_TCP: u64 = 2 * KIB;
const IDLE_TCP_IN_A_SECOND: u64 = 64;
/// These wait while the work is done elsewhere, where it is watched if it is a step.
const LAUNCHERS: [&str; 4] = ["srun", "ssh", "sbatch", "salloc"];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    io: Option<FileIo>,
    tcp_bytes: Option<u64>,
    was_suspended: bool,
    pub still_seconds: u64,
}

impl Progress {
    /// In doubt the step has moved. `tcp_bytes` is costly, and called only if nothing else has.
    pub fn update(
        &mut self,
        census: &Census,
        seconds: u64,
        fabric_has_moved: bool,
        tcp_bytes: impl FnOnce() -> Option<u64>,
    ) {
        let is_suspended = census.is_suspended();
        if std::mem::replace(&mut self.was_suspended, is_suspended) || is_suspended {
            return;
        }
        let is_busy = fabric_has_moved || census.is_partial || census.has_one_named(&LAUNCHERS);
        let io = if is_busy { None } else { FileIo::of(census) };
        let files_are_still = std::mem::replace(&mut self.io, io)
            .zip(io)
            .is_some_and(|(before, after)| after.is_still_since(before));
        let tcp = if files_are_still { tcp_bytes() } else { None };
        let is_still = std::mem::replace(&mut self.tcp_bytes, tcp).zip(tcp).is_some_and(|(before, after)| {
            after.abs_diff(before) <= IDLE_TCP + IDLE_TCP_IN_A_SECOND * seconds
        });
        self.still_seconds = if is_still { self.still_seconds + seconds } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traffic_is_progress_and_suspended_time_does_not_count() {
        let (mut progress, running) = (Progress::default(), Census::default());
        let mut after = |census: &Census, fabric_has_moved, tcp| {
            progress.update(census, 10, fabric_has_moved, || Some(tcp));
            progress.still_seconds
        };
        assert_eq!([0, 0, 0, 100].map(|tcp| after(&running, false, tcp)), [0, 0, 10, 20]);
        assert_eq!(after(&Census { is_frozen: true, ..Census::default() }, false, 100), 20);
        assert_eq!([100, 100, 90_000, 90_000].map(|tcp| after(&running, false, tcp)), [20, 30, 0, 10]);
        assert_eq!(after(&running, true, 90_000), 0);
    }
}
