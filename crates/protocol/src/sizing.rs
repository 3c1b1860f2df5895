//! The one rule for what to ask for next time: the largest run that has completed, and a margin.
//!
//! `--preflight-usage`, `why` and `usage` all go by it.

use crate::finding::{GIB, MIB};
use crate::memory::{Bound, MemoryRequest, Need};

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
/// A limit below this is doubled after a kill, and a larger one grows by half.
const DOUBLES_BELOW: u64 = 64 * GIB;

/// Returns a request in the same form that has room for `needed`, on a node where `request` gives `limit`.
pub fn memory_for(needed: u64, request: MemoryRequest, limit: u64) -> MemoryRequest {
    // Runs differ a little, and slurmstepd needs room of its own.
    let with_room = (needed / 5).saturating_mul(6).saturating_add(16 * MIB);
    rounded_up(request.scaled(limit, with_room))
}

/// Rounds to a size that a person would write. The larger the request is, the coarser is the unit.
fn rounded_up(request: MemoryRequest) -> MemoryRequest {
    let units = [GIB, 128 * MIB, 16 * MIB];
    let unit = units
        .into_iter()
        .find(|unit| request.bytes >= 8 * unit)
        .unwrap_or(4 * MIB);
    MemoryRequest {
        bytes: (request.bytes / unit)
            .saturating_add(1)
            .saturating_mul(unit),
        ..request
    }
}

/// Returns the seconds to ask for, after a run of `seconds`.
pub fn time_for(seconds: u64) -> u64 {
    // Time differs more than memory does, since it depends on the node and on the file servers.
    let with_room = seconds + (seconds / 2).max(2 * MINUTE);
    let unit = match with_room {
        ..HOUR => 5 * MINUTE,
        time if time < 8 * HOUR => 10 * MINUTE,
        _ => HOUR,
    };
    with_room.next_multiple_of(unit)
}

/// A request that is at most a fifth too large is about right.
pub fn is_worth_lowering(requested: u64, enough: u64) -> bool {
    enough <= requested / 5 * 4
}

/// A kill shows only that the limit was too small, so this is a first try.
pub fn memory_after_a_kill(limit: u64) -> u64 {
    let growth = if limit < DOUBLES_BELOW {
        limit
    } else {
        limit / 2
    };
    limit.saturating_add(growth)
}

pub fn time_after_a_timeout(seconds: u64) -> u64 {
    seconds.saturating_mul(2)
}

impl Need {
    /// What to ask for next time. It is never more than the request, with which the job has just succeeded.
    pub fn next_request(&self) -> Option<MemoryRequest> {
        if !self.has_succeeded || self.bound == Bound::TooLittle {
            return None;
        }
        if !self.is_complete {
            if self.killed_at == 0 {
                return None;
            }
            // The script still names a size that has been killed.
            return Some(self.request);
        }
        // A program that was killed above its measured need adapts to its limit, as Java does.
        let adapts_to_its_limit = self.bytes < self.killed_at;
        let is_worth_changing = is_worth_lowering(self.request.bytes, self.enough.bytes);
        if is_worth_changing && !adapts_to_its_limit {
            Some(self.enough)
        } else {
            Some(self.request)
        }
    }
}
