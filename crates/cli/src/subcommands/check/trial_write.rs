//! `check --active`: a real write to /dev/shm.

use checks::files::Root;
use checks::probe::{cgroup, shm, surroundings};
use checks::workload::Launch;
use protocol::finding::{Bytes, Finding, Id, Level, MIB, Owner, Subject};
use protocol::policy::Policy;

/// This is three times a container's default /dev/shm.
const TRIAL_WRITE: u64 = 192 * MIB;

pub fn try_shm(root: &Root, launch: &Launch, policy: &Policy) -> Finding {
    let Some(room) = free_memory(root) else {
        return Finding::unknown(
            Id::ShmSmall,
            "wrote nothing to /dev/shm: the free memory is not known",
        );
    };
    // The pages count against the memory limit, and the test must not cause the kill that it is to prevent.
    let half_in_whole_mib = room / 2 / MIB * MIB;
    let wanted = policy.needs.shm.unwrap_or(TRIAL_WRITE);
    let amount = wanted.min(half_in_whole_mib);
    let finding = match shm::try_writing(amount) {
        Ok(()) => {
            let mut message = format!("wrote {} to /dev/shm", Bytes(amount));
            if amount < wanted {
                message += ", half of the memory that is left";
            }
            Finding::ok(Id::ShmSmall, message)
        }
        Err((written, why)) => {
            let message = format!(
                "a write of {} to /dev/shm failed after {}",
                Bytes(amount),
                Bytes(written)
            );
            let is_the_jobs = surroundings::read(root, launch, None, None, false).has_own_shm;
            // Whether the node is at fault, and not a running job, is for the finding about its room to say.
            let owner = if is_the_jobs { Owner::Job } else { Owner::Site };
            Finding::new(Id::ShmSmall, Level::Fail, owner, message).cause(why.to_string())
        }
    };
    finding.about(Subject::aspect("write"))
}

/// Returns the lower of what the cgroups and the machine have left, or `None` if a limit may be hidden.
fn free_memory(root: &Root) -> Option<u64> {
    let cgroups = cgroup::read(root, None).unwrap_or_default();
    let on_machine = cgroup::meminfo(root, "MemAvailable");
    let misses_a_limit = cgroups
        .unreadable
        .iter()
        .any(|(controller, _)| *controller == cgroup::Controller::Memory);
    if misses_a_limit {
        return None;
    }
    let Some((in_cgroup, _)) = cgroups.headroom() else {
        return on_machine;
    };
    Some(in_cgroup.min(on_machine.unwrap_or(u64::MAX)))
}
