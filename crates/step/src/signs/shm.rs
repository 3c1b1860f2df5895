//! Ties a task's failure to a full /dev/shm.
//!
//! A task's files may have left /dev/shm by the time of its exit, and then nothing is said.

use super::tmpfs::Room;
use crate::exit::Exit;
use crate::prelude::*;
use protocol::finding::{Bytes, Finding, Id, MIB, Owner};
use protocol::report::logfmt::Origin;

/// A program may take this long to fail after its worker has found no room.
const AFTERMATH: Duration = Duration::from_secs(30);
/// /dev/shm counts as used up if at most a sixteenth of it is free, and at most 16 MiB.
const USED_UP_DIVISOR: u64 = 16;
const MOST_FREE_IF_USED_UP: u64 = 16 * MIB;
const MOST_FREE_AFTER_A_BUS_ERROR: u64 = 128 * MIB;

/// What is known of /dev/shm when a task has failed.
pub struct Evidence {
    pub room: Room,
    /// This much time has passed since someone closed a file there that they had written.
    pub since_last_close: Option<Duration>,
    pub last_full: Option<WasFull>,
}

/// An earlier moment at which /dev/shm was full.
pub struct WasFull {
    pub ago: Duration,
    pub room: Room,
}

/// Says whether this is worth remembering. A program may well fill nearly all of it and come to no harm.
pub fn is_full(room: Room) -> bool {
    room.free == 0 || !room.has_inodes
}

fn is_used_up(room: Room) -> bool {
    !room.has_inodes || room.free <= (room.size / USED_UP_DIVISOR).min(MOST_FREE_IF_USED_UP)
}

fn is_bus_error(exit: &Exit) -> bool {
    exit.status.is_one_of(&["BUS"])
}

/// Returns a report if /dev/shm is the likely reason for this failure.
pub fn explain_failure(exit: &Exit, evidence: &Evidence, step: &Origin) -> Option<Finding> {
    let room = evidence.room;
    if is_used_up(room) {
        return Some(describe(exit, step, "with /dev/shm", room));
    }
    if let Some(full) = &evidence.last_full
        && full.ago < AFTERMATH
    {
        return Some(describe(exit, step, "just after /dev/shm was", full.room));
    }
    // The task's unlinked files are gone by now, so a bus error needs less evidence.
    let was_in_use = evidence.since_last_close.is_some_and(|ago| ago < AFTERMATH);
    if is_bus_error(exit) && was_in_use && room.free <= MOST_FREE_AFTER_A_BUS_ERROR {
        return Some(describe(exit, step, "with /dev/shm", room));
    }
    None
}

fn describe(exit: &Exit, step: &Origin, when: &str, room: Room) -> Finding {
    let rank = exit.rank;
    let fate = if is_bus_error(exit) {
        "was killed by a bus error"
    } else {
        "failed"
    };
    let state = if room.has_inodes {
        format!("down to {} free of {}", Bytes(room.free), Bytes(room.size))
    } else {
        "out of inodes".into()
    };
    let message = format!("rank {rank} of step {step} {fate} {when} {state}");
    let mut report = Finding::fail(Id::ShmExhausted, Owner::Job, message)
        .cause("when shared memory is full, a write to it fails with a bus error or 'No space left on device'")
        .fix("remove files from /dev/shm, use fewer workers or smaller batches, or make /dev/shm larger (containers: --shm-size)");
    report.add_figure("rank", rank);
    report.add_figure("size", room.size);
    report.add_figure("free", room.free);
    report
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exit::Status;
    use crate::signs::test_step;

    const BUS_ERROR: Status = Status::Signal(7);

    fn with_free(free: u64) -> Evidence {
        Evidence {
            room: Room {
                size: 1024 * MIB,
                free,
                has_inodes: true,
            },
            since_last_close: None,
            last_full: None,
        }
    }

    fn message(status: Status, evidence: &Evidence) -> Option<String> {
        let exit = Exit {
            rank: 3,
            is_leader: false,
            status,
            crash: None,
            may_lack_stack: false,
        };
        Some(explain_failure(&exit, evidence, &test_step().origin)?.message)
    }

    #[test]
    fn a_failure_is_explained_only_if_little_is_free() {
        assert!(message(Status::Code(1), &with_free(16 * MIB)).is_some());
        assert_eq!(message(Status::Code(1), &with_free(17 * MIB)), None);
    }

    #[test]
    fn a_full_moment_counts_for_half_a_minute() {
        let after = |seconds| {
            let mut evidence = with_free(1024 * MIB);
            let room = Room {
                has_inodes: false,
                ..evidence.room
            };
            evidence.last_full = Some(WasFull {
                ago: Duration::from_secs(seconds),
                room,
            });
            message(Status::Code(1), &evidence)
        };
        assert_eq!(
            after(29).unwrap(),
            "rank 3 of step 7.0 failed just after /dev/shm was out of inodes"
        );
        assert_eq!(after(30), None);
    }

    #[test]
    fn a_bus_error_needs_less_evidence_if_shm_was_in_use() {
        let mut evidence = with_free(128 * MIB);
        assert_eq!(message(BUS_ERROR, &evidence), None);
        evidence.since_last_close = Some(Duration::ZERO);
        assert!(
            message(BUS_ERROR, &evidence)
                .unwrap()
                .contains("killed by a bus error with /dev/shm")
        );
        assert_eq!(message(Status::Code(1), &evidence), None);
    }
}
