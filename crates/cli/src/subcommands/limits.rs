//! `limits`: what this job can really use.

use super::common::{Done, TextOrJson, exit_code, note, open_root, print, print_json};
use crate::report::formats::JSON_SCHEMA;
use checks::files::Root;
use checks::probe::cgroup::share::{self, Share};
use checks::probe::cgroup::{self, Cgroups, meminfo};
use checks::probe::process;
use protocol::finding::text::{count, cpus, decimal, excerpt, ranges};
use protocol::finding::{Bytes, Limit};
use protocol::policy::parse_size;
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// Tell whether this much more memory would fit, force reclaim or be OOM-killed (exit 78)
    #[arg(long, value_name = "SIZE", value_parser = finite_size)]
    allocate: Option<u64>,
    /// How to print the limits
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: TextOrJson,
    /// Read the /sys and /proc below DIR instead
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

fn finite_size(text: &str) -> Result<u64, String> {
    parse_size(text)
        .map_err(|error| error.to_string())?
        .bytes()
        .ok_or("give a size, such as 16G".into())
}

struct Limits {
    cgroups: Cgroups,
    allowed: Vec<u64>,
    shares: Vec<Share>,
    /// The size, `fits`, `reclaim` or `kill`, and why.
    allocation: Option<(u64, &'static str, String)>,
}

pub fn run(arguments: Arguments) -> Done {
    let root = open_root(arguments.root.as_deref())?;
    let (cgroups, allowed) = (cgroup::read(&root, None)?, process::allowed_cpus(&root)?);
    if let Some((_, error)) = cgroups.unreadable.first() {
        return Err(error.into());
    }
    let shares = share::read(&root, &allowed).unwrap_or_else(|error| {
        note(&format!(
            "slurm-preflight: the CPU share is not known: {error}\n"
        ));
        Vec::new()
    });
    let allocation = arguments.allocate.map(|size| {
        let (outcome, why) = foresee(&root, &cgroups, size);
        (size, outcome, why)
    });
    let limits = Limits {
        cgroups,
        allowed,
        shares,
        allocation,
    };
    match arguments.format {
        TextOrJson::Text => print(&limits.text())?,
        TextOrJson::Json => print_json(&limits.json())?,
    }
    Ok(exit_code(matches!(limits.allocation, Some((_, "kill", _)))))
}

fn foresee(root: &Root, cgroups: &Cgroups, size: u64) -> (&'static str, String) {
    if let Some((room, level)) = cgroups.headroom().filter(|(room, _)| size > *room) {
        let cgroup = excerpt(&level.cgroup);
        return (
            "kill",
            format!(
                "would be OOM-killed: even without caches, {cgroup} has {} left",
                Bytes(room)
            ),
        );
    }
    let on_machine =
        meminfo(root, "MemAvailable").map(|room| room.saturating_add(cgroups.swap_room()));
    if let Some(room) = on_machine.filter(|room| size > *room) {
        return (
            "kill",
            format!("would be OOM-killed: the machine has {} left", Bytes(room)),
        );
    }
    let exceeds = |used: u64, limit: Limit| Limit::Bytes(used.saturating_add(size)) > limit;
    if let Some(level) = cgroups
        .memory
        .iter()
        .find(|level| exceeds(level.used, level.max.min(level.high)))
    {
        let how = match () {
            () if exceeds(level.pinned(), level.max) => "by swapping",
            () if exceeds(level.pinned(), level.high) => "and be throttled above memory.high",
            () => "by dropping file cache",
        };
        return (
            "reclaim",
            format!("would force reclaim in {}, {how}", excerpt(&level.cgroup)),
        );
    }
    match meminfo(root, "MemFree") {
        Some(free) if size > free => ("reclaim", "would force reclaim on the machine".into()),
        _ => ("fits", "would fit".into()),
    }
}

impl Limits {
    fn ceiling(&self) -> f64 {
        self.cgroups
            .cpu_quota()
            .map_or(f64::MAX, |quota| quota.cpus)
            .min(self.allowed.len() as f64)
    }

    fn share(&self) -> Option<f64> {
        self.shares
            .last()
            .map(|share| share.cpus.min(self.ceiling()))
    }

    fn text(&self) -> String {
        let mut lines = vec![
            ("cpu", format!("at most {}", cpus(self.ceiling()))),
            (
                "",
                format!(
                    "  cpuset and affinity: {} ({})",
                    count(self.allowed.len(), "CPU"),
                    ranges(&self.allowed, 0)
                ),
            ),
        ];
        for quota in &self.cgroups.cpu {
            let (times, seconds) = (
                count(quota.throttled_periods, "time"),
                decimal(quota.throttled_seconds),
            );
            let limit = format!(
                "cpu.max of {}: {}",
                excerpt(&quota.cgroup),
                cpus(quota.cpus)
            );
            lines.push((
                "",
                format!("  {limit}; throttled {times} so far, for {seconds} s"),
            ));
        }
        lines.push(match self.share() {
            Some(share) => (
                "share",
                format!(
                    "at least {}, even if every other cgroup with processes is busy",
                    cpus(share)
                ),
            ),
            None => ("share", "no cpu.weight can be seen from here".into()),
        });
        for Share {
            cgroup,
            weight,
            total_weight,
            rivals,
            cpus: amount,
        } in &self.shares
        {
            let among = match rivals {
                0 => "no competing cgroup".into(),
                _ => format!(
                    "weight {weight} of {total_weight}, against {}",
                    count(*rivals, "competing cgroup")
                ),
            };
            lines.push((
                "",
                format!("  {}: {}; {among}", excerpt(cgroup), cpus(*amount)),
            ));
        }
        self.memory_lines(&mut lines);
        lines.push(match self.cgroups.pids_limit() {
            Some(pids) => (
                "pids",
                format!(
                    "{} of {} in use (pids.max of {})",
                    pids.current,
                    pids.max,
                    excerpt(&pids.cgroup)
                ),
            ),
            None => ("pids", "no limit".into()),
        });
        lines.extend(
            self.allocation
                .iter()
                .map(|(size, _, why)| ("allocate", format!("{} more {why}", Bytes(*size)))),
        );
        lines
            .iter()
            .map(|(label, line)| format!("{label:9} {line}\n"))
            .collect()
    }

    fn memory_lines(&self, lines: &mut Vec<(&str, String)>) {
        lines.push(match self.cgroups.headroom() {
            Some((room, level)) => {
                let limit = format!("{} (memory.max of {})", level.max, excerpt(&level.cgroup));
                (
                    "memory",
                    format!(
                        "{} more before an OOM kill, under a limit of {limit}",
                        Bytes(room)
                    ),
                )
            }
            None => ("memory", "no limit".into()),
        });
        for level in &self.cgroups.memory {
            let limits = format!(
                "max {}, high {}, swap {}",
                level.max, level.high, level.swap_max
            );
            let [used, cache, tmpfs] = [level.used, level.reclaimable, level.tmpfs].map(Bytes);
            let usage = format!("{used} in use, with {cache} of cache and {tmpfs} of tmpfs files");
            lines.push((
                "",
                format!("  {}: {limits}; {usage}", excerpt(&level.cgroup)),
            ));
        }
    }

    fn json(&self) -> serde_json::Value {
        let quotas = self.cgroups.cpu.iter().map(|quota| {
            json!({"cgroup": quota.cgroup, "cpus": quota.cpus, "throttled_periods": quota.throttled_periods,
                "throttled_seconds": quota.throttled_seconds})
        });
        let shares = self.shares.iter().map(|share| {
            json!({"cgroup": share.cgroup, "weight": share.weight, "total_weight": share.total_weight,
                "cpus": share.cpus})
        });
        let levels = self.cgroups.memory.iter().map(|level| {
            json!({"cgroup": level.cgroup, "max": level.max.bytes(), "high": level.high.bytes(),
                "swap_max": level.swap_max.bytes(), "used": level.used, "reclaimable": level.reclaimable,
                "tmpfs": level.tmpfs})
        });
        let pids = self.cgroups.pids_limit();
        json!({
            "schema": JSON_SCHEMA,
            "cpu": {"ceiling": self.ceiling(), "share": self.share(), "allowed": self.allowed,
                "quotas": quotas.collect::<Vec<_>>(), "shares": shares.collect::<Vec<_>>()},
            "memory": {"limit": self.cgroups.memory_limit().bytes(),
                "headroom": self.cgroups.headroom().map(|(room, _)| room), "levels": levels.collect::<Vec<_>>()},
            "pids": pids.map(|pids| json!({"cgroup": pids.cgroup, "max": pids.max, "current": pids.current})),
            "allocate": self.allocation.as_ref()
                .map(|(size, outcome, why)| json!({"bytes": size, "outcome": outcome, "message": why})),
        })
    }
}
