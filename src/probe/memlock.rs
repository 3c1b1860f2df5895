//! The locked-memory limit that the program will really get.

use super::bundle::Bundle;
use super::process::{in_initial_user_namespace, status_field};
use crate::files::{Reading, Root, Unreadable, optional};
use crate::finding::Limit;
use crate::workload::{Front, Launch};
use nix::sys::resource::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

pub const VARIABLE: &str = "SLURM_RLIMIT_MEMLOCK";
const LIMITS: &str = "/proc/self/limits";
const CAP_IPC_LOCK: u64 = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memlock {
    pub soft: Limit,
    pub hard: Limit,
    /// Slurm copies the soft limit from the shell that submitted the step.
    pub propagated: bool,
    /// The kernel lets this process lock any amount.
    pub exempt: bool,
    /// A running process has a lower hard limit than the one that looks at it.
    #[serde(default)]
    pub was_lowered: bool,
}

impl Memlock {
    fn inherited(soft: Limit, hard: Limit) -> Self {
        Self { soft, hard, propagated: false, exempt: false, was_lowered: false }
    }

    pub fn of_this_process() -> Reading<Self> {
        let (soft, hard) =
            getrlimit(Resource::RLIMIT_MEMLOCK).map_err(|errno| Unreadable::io(LIMITS, &errno.into()))?;
        Ok(Self::inherited(Limit::from_rlimit(soft), Limit::from_rlimit(hard)))
    }

    /// What slurmstepd makes of the limit between our hook and exec.
    pub fn after_slurm(self, variable: Option<&str>, site_propagates: bool) -> Self {
        let Some(variable) = variable else { return self };
        let (by_user, number) = variable.strip_prefix('U').map_or((false, variable), |number| (true, number));
        match number.parse().map(Limit::from_rlimit) {
            Ok(wanted) if by_user && wanted > self.hard => self,
            Ok(wanted) if by_user || site_propagates => {
                Self { soft: wanted.min(self.hard), propagated: true, ..self }
            }
            _ => self,
        }
    }
}

pub fn read(root: &Root, launch: &Launch, bundle: Option<&Bundle>) -> Reading<Memlock> {
    if let Some((soft, hard)) = bundle.and_then(|bundle| bundle.memlock) {
        return Ok(Memlock::inherited(soft, hard));
    }
    let saved = if root.is_live() && root.process().is_none() { None } else { optional(root.read(LIMITS))? };
    let mut memlock = match saved {
        Some(table) => {
            parse_limits(&table).ok_or_else(|| Unreadable::new(LIMITS, "it has no locked-memory limit"))?
        }
        None => Memlock::of_this_process()?,
    };
    if let Front::Plugin { propagates_memlock, .. } = launch.front {
        memlock = memlock.after_slurm(launch.env.get(VARIABLE), propagates_memlock);
    }
    memlock.was_lowered = launch.is_running() && Memlock::of_this_process()?.hard > memlock.hard;
    memlock.exempt = memlock.soft != Limit::Unlimited && bundle.is_none() && may_lock_any_amount(root);
    Ok(memlock)
}

/// The limit on open files, which Slurm copies in the same way. Its `Limit`s count files.
pub fn read_open_files(root: &Root, launch: &Launch) -> Option<Memlock> {
    let limit = parse_line(&crate::files::noted(root.read(LIMITS))?, "Max open files")?;
    Some(match launch.front {
        Front::Plugin { propagates_files, .. } => {
            limit.after_slurm(launch.env.get("SLURM_RLIMIT_NOFILE"), propagates_files)
        }
        _ => limit,
    })
}

pub fn parse_limits(table: &str) -> Option<Memlock> {
    parse_line(table, "Max locked memory")
}

fn parse_line(table: &str, name: &str) -> Option<Memlock> {
    let line = table.lines().find_map(|line| line.strip_prefix(name))?;
    let mut limits = line.split_whitespace().map(|word| match word {
        "unlimited" => Some(Limit::Unlimited),
        number => number.parse().ok().map(Limit::Bytes),
    });
    Some(Memlock::inherited(limits.next()??, limits.next()??))
}

/// The capability counts only in the host's user namespace, so not for a container's fake root.
fn may_lock_any_amount(root: &Root) -> bool {
    let capabilities = status_field(root, "CapEff").ok().and_then(|hex| u64::from_str_radix(&hex, 16).ok());
    capabilities.is_some_and(|set| set & CAP_IPC_LOCK != 0) && in_initial_user_namespace(root) == Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prediction_follows_slurms_rules() {
        let node = Memlock::inherited(Limit::Bytes(500), Limit::Bytes(1000));
        for (variable, site_propagates, soft) in [
            (None, true, 500),
            (Some("8"), false, 500),
            (Some("8"), true, 8),
            (Some("18446744073709551615"), true, 1000),
            (Some("U8"), false, 8),
            (Some("U2000"), true, 500),
            (Some("junk"), true, 500),
        ] {
            assert_eq!(node.after_slurm(variable, site_propagates).soft, Limit::Bytes(soft), "{variable:?}");
        }
    }
}
