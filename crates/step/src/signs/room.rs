//! How much memory the job must have left before slurmstepd, which is charged to it, may do something.

use crate::facts::Step;
use crate::prelude::*;
use protocol::finding::MIB;

/// With less, the kernel may kill a second process on slurmstepd's account.
pub const ROOM_TO_REPORT: u64 = MIB;
/// The wait for that room has an end, since a kill frees nothing if files in /dev/shm fill the limit.
pub const ROOM_TIMEOUT: Duration = Duration::from_millis(200);
/// With less, the calls themselves could cause another kill.
const ROOM_FOR_CALLS: u64 = 4 * MIB;
/// All nodes of a step may have a kill at once, and slurmctld must not be flooded by them.
const MOST_NODES_THAT_ASK: u32 = 32;

/// Says whether this node may ask slurmctld for the job's limits. Without a limit there is no `headroom`.
pub fn may_ask_for_the_ceiling(step: &Step, headroom: Option<u64>) -> bool {
    // A report that waits for slurmctld could come after mpirun has killed srun, and be lost.
    if step.is_under_open_mpi {
        return false;
    }
    headroom.is_none_or(|room| room >= ROOM_FOR_CALLS) && step.nodes <= MOST_NODES_THAT_ASK
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signs::test_step;

    #[test]
    fn only_a_small_step_with_room_asks_slurmctld() {
        let mut step = test_step();
        step.nodes = 32;
        assert!(may_ask_for_the_ceiling(&step, None));
        assert!(may_ask_for_the_ceiling(&step, Some(4 * MIB)));
        assert!(!may_ask_for_the_ceiling(&step, Some(3 * MIB)));
        step.nodes = 33;
        assert!(!may_ask_for_the_ceiling(&step, None));
    }

    #[test]
    fn a_report_under_mpirun_does_not_wait_for_slurmctld() {
        let mut step = test_step();
        step.is_under_open_mpi = true;
        assert!(!may_ask_for_the_ceiling(&step, None));
    }
}
