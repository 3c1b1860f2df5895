//! For how long nothing has moved. A hung MPI spins, so computing does not count. In doubt the step has moved.

use super::census::Census;
use super::file_io::FileIo;
use super::hidden_work::HiddenWork;
use super::sockets::Bytes;
use serde::{Deserialize, Serialize};

/// This is for each connection, in both directions together. NCCL and torchrun send keep-alives while they hang.
const IDLE_TCP: u64 = 1024;
const IDLE_TCP_IN_A_SECOND: u64 = 256;
/// The notes must stay small.
const MOST_CONNECTIONS: usize = 1024;
/// These wait while the work is done elsewhere, where it is watched if it is a step.
const LAUNCHERS: [&str; 4] = ["srun", "ssh", "sbatch", "salloc"];

/// What is costly to read, and so is read only while no file moves.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub tcp: Bytes,
    pub gloo_bytes: u64,
    pub hidden: HiddenWork,
}

impl Activity {
    fn is_idle_since(&self, before: &Self, seconds: u64) -> bool {
        let idle_bytes = IDLE_TCP + IDLE_TCP_IN_A_SECOND * seconds;
        let is_idle = |(key, bytes): (&u32, &u64)| {
            let earlier = before.tcp.get(key).copied().unwrap_or(0);
            bytes.abs_diff(earlier) <= idle_bytes
        };
        // A connection that has gone may have carried anything before that.
        self.tcp.iter().all(is_idle)
            && self.gloo_bytes == before.gloo_bytes
            && before.tcp.keys().all(|key| self.tcp.contains_key(key))
            && self.hidden.is_idle_since(&before.hidden, seconds)
    }
}

/// What the last look measured, and for how long the step has been still.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    io: Option<FileIo>,
    activity: Option<Activity>,
    was_suspended: bool,
    pub still_seconds: u64,
}

impl Progress {
    /// Takes one look, `seconds` after the last. `activity` is called only while no file moves.
    pub fn update(
        &mut self,
        census: &Census,
        seconds: u64,
        fabric_has_moved: bool,
        activity: impl FnOnce() -> Option<Activity>,
    ) {
        let was_suspended = self.was_suspended;
        self.was_suspended = census.is_suspended();
        if was_suspended || self.was_suspended {
            return;
        }

        let io_before = self.io;
        let is_busy = fabric_has_moved || census.is_partial || census.has_one_named(&LAUNCHERS);
        self.io = if is_busy { None } else { FileIo::of(census) };
        let files_are_still = match (self.io, io_before) {
            (Some(now), Some(before)) => now.is_still_since(before),
            _ => false,
        };

        let activity_before = self.activity.take();
        if files_are_still {
            self.activity = activity().filter(|now| now.tcp.len() <= MOST_CONNECTIONS);
        }
        if let (Some(now), Some(before)) = (&self.activity, &activity_before)
            && now.is_idle_since(before, seconds)
        {
            self.still_seconds += seconds;
        } else {
            self.still_seconds = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tcp(bytes: impl IntoIterator<Item = u64>) -> Option<Activity> {
        Some(Activity {
            tcp: (0..).zip(bytes).collect(),
            ..Activity::default()
        })
    }

    #[test]
    fn traffic_is_progress_and_suspended_time_does_not_count() {
        let mut progress = Progress::default();
        let running = Census::default();
        let mut after = |census: &Census, fabric_has_moved, bytes| {
            progress.update(census, 10, fabric_has_moved, || tcp([bytes]));
            progress.still_seconds
        };
        assert_eq!(
            [0, 0, 0, 100].map(|tcp| after(&running, false, tcp)),
            [0, 0, 10, 20]
        );
        assert_eq!(
            after(
                &Census {
                    is_frozen: true,
                    ..Census::default()
                },
                false,
                100
            ),
            20
        );
        assert_eq!(
            [100, 100, 90_000, 90_000].map(|tcp| after(&running, false, tcp)),
            [20, 30, 0, 10]
        );
        assert_eq!(after(&running, true, 90_000), 0);
    }

    #[test]
    fn keep_alives_are_no_progress_however_many_and_whatever_the_period_but_one_busy_connection_is()
    {
        for (connections, period) in [(4, 3), (4, 30), (4, 100), (500, 100)] {
            for (busy, still) in [(0, 3 * period), (2000, 0)] {
                let mut progress = Progress::default();
                for time in (0..5).map(|round| round * period) {
                    let rates = (0..connections).map(|_| 120).chain([busy]);
                    progress.update(&Census::default(), period, false, || {
                        tcp(rates.map(|rate| rate * time))
                    });
                }
                assert_eq!(
                    progress.still_seconds, still,
                    "{connections} every {period} s, beside {busy} B/s"
                );
            }
        }
    }
}
