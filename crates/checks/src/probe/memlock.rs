//! The locked-memory limit that the program will really get.

use super::bundle::Bundle;
use super::process::{in_initial_user_namespace, status_field};
use crate::files::{Reading, Root, Unreadable, noted, optional};
use crate::workload::Launch;
use nix::sys::resource::{Resource, getrlimit};
use protocol::finding::Limit;
use protocol::memlock::{VARIABLE, copied_limit};
use serde::{Deserialize, Serialize};

const LIMITS: &str = "/proc/self/limits";
const CAP_IPC_LOCK: u64 = 1 << 14;

/// The two names of a resource limit.
pub(super) struct LimitName {
    /// Its line in /proc starts with this.
    in_proc: &'static str,
    /// Slurm's variable for it ends with this.
    in_slurm: &'static str,
}

pub(super) const OPEN_FILES: LimitName = LimitName {
    in_proc: "Max open files",
    in_slurm: "NOFILE",
};
pub(super) const ADDRESS_SPACE: LimitName = LimitName {
    in_proc: "Max address space",
    in_slurm: "AS",
};
pub(super) const DATA_SIZE: LimitName = LimitName {
    in_proc: "Max data size",
    in_slurm: "DATA",
};
pub(super) const CPU_TIME: LimitName = LimitName {
    in_proc: "Max cpu time",
    in_slurm: "CPU",
};

/// The limit on locked memory, or another resource limit that Slurm copies in the same way.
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
        Self {
            soft,
            hard,
            propagated: false,
            exempt: false,
            was_lowered: false,
        }
    }

    pub fn of_this_process() -> Reading<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)
            .map_err(|errno| Unreadable::io(LIMITS, &errno.into()))?;
        Ok(Self::inherited(
            Limit::from_rlimit(soft),
            Limit::from_rlimit(hard),
        ))
    }

    /// What slurmstepd makes of the limit between our hook and exec.
    pub fn after_slurm(self, variable: Option<&str>) -> Self {
        match variable.and_then(|variable| copied_limit(variable, self.hard)) {
            Some(soft) => Self {
                soft,
                propagated: true,
                ..self
            },
            None => self,
        }
    }
}

pub fn read(root: &Root, launch: &Launch, bundle: Option<&Bundle>) -> Reading<Memlock> {
    if let Some((soft, hard)) = bundle.and_then(|bundle| bundle.memlock) {
        return Ok(Memlock::inherited(soft, hard));
    }
    let saved = if root.is_live() && root.process().is_none() {
        None
    } else {
        optional(root.read(LIMITS))?
    };
    let mut memlock = match saved {
        Some(table) => parse_limits(&table)
            .ok_or_else(|| Unreadable::new(LIMITS, "it has no locked-memory limit"))?,
        None => Memlock::of_this_process()?,
    };
    if launch.in_plugin() {
        memlock = memlock.after_slurm(launch.env.get(VARIABLE));
    }
    memlock.was_lowered = launch.is_running() && Memlock::of_this_process()?.hard > memlock.hard;
    memlock.exempt =
        memlock.soft != Limit::Unlimited && bundle.is_none() && may_lock_any_amount(root);
    Ok(memlock)
}

/// Reads other limits, which Slurm copies in the same way.
pub(super) fn read_others<const N: usize>(
    root: &Root,
    launch: &Launch,
    names: [LimitName; N],
) -> [Option<Memlock>; N] {
    let table = noted(root.read(LIMITS)).unwrap_or_default();
    names.map(|name| {
        let limit = parse_line(&table, name.in_proc)?;
        if !launch.in_plugin() {
            return Some(limit);
        }
        let variable = format!("SLURM_RLIMIT_{}", name.in_slurm);
        Some(limit.after_slurm(launch.env.get(&variable)))
    })
}

/// Finds the limit on locked memory in the text of a process's `limits` file.
pub fn parse_limits(table: &str) -> Option<Memlock> {
    parse_line(table, "Max locked memory")
}

fn parse_line(table: &str, name: &str) -> Option<Memlock> {
    let line = table.lines().find_map(|line| line.strip_prefix(name))?;
    let mut words = line.split_whitespace();
    let soft = parse_limit(words.next()?)?;
    let hard = parse_limit(words.next()?)?;
    Some(Memlock::inherited(soft, hard))
}

fn parse_limit(word: &str) -> Option<Limit> {
    if word == "unlimited" {
        return Some(Limit::Unlimited);
    }
    word.parse().ok().map(Limit::Bytes)
}

/// The capability counts only in the host's user namespace, so not for a container's fake root.
fn may_lock_any_amount(root: &Root) -> bool {
    let capabilities = status_field(root, "CapEff")
        .ok()
        .and_then(|hex| u64::from_str_radix(&hex, 16).ok());
    capabilities.is_some_and(|set| set & CAP_IPC_LOCK != 0)
        && in_initial_user_namespace(root) == Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prediction_follows_slurms_rules() {
        let node = Memlock::inherited(Limit::Bytes(500), Limit::Bytes(1000));
        for (variable, soft) in [
            (None, 500),
            (Some("8"), 8),
            (Some("18446744073709551615"), 1000),
            (Some("U8"), 8),
            (Some("U2000"), 500),
            (Some("junk"), 500),
        ] {
            assert_eq!(
                node.after_slurm(variable).soft,
                Limit::Bytes(soft),
                "{variable:?}"
            );
        }
    }
}
