//! The limits of this process's cgroup and of each ancestor, on cgroup v2 or v1.

mod limits;
mod locate;
pub mod share;
mod v1;
mod v2;

pub use limits::{Cgroups, Controller, meminfo, parse_cpu_list};
pub use locate::{Location, locate};

use crate::files::{Reading, Root};
use protocol::finding::Limit;
use protocol::probe::InUse;

/// Reads the limits of the cgroup `step`, or else those of this process's own.
pub fn read(root: &Root, step: Option<&Location>) -> Reading<Cgroups> {
    let mut cgroups = Cgroups::default();
    if let Some(step) = step {
        v2::read(step, &mut cgroups)?;
    } else {
        let hierarchies = locate(root)?;
        if let Some(unified) = &hierarchies.unified {
            v2::read(unified, &mut cgroups)?;
        }
        v1::read(&hierarchies, &mut cgroups);
    }
    let may_swap = cgroups
        .memory
        .iter()
        .all(|level| level.swap_max != Limit::Bytes(0));
    if may_swap {
        cgroups.free_swap = meminfo(root, "SwapFree").unwrap_or(0);
    }
    Ok(cgroups)
}

/// The limits as they are now, and their use as it was before the node's `tasks` started.
pub fn read_for_step(root: &Root, step: &Location, tasks: u32, before: &InUse) -> Reading<Cgroups> {
    let mut cgroups = read(root, Some(step))?;
    v2::go_back_to(before, step, tasks, &mut cgroups);
    Ok(cgroups)
}
