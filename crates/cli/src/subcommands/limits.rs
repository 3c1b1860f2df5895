//! `limits`: what this job can really use.

mod allocation;

use super::common::{Done, TextOrJson, exit_code, note, open_root, print, print_json};
use crate::report::formats::JSON_SCHEMA;
use allocation::{Allocation, Outcome};
use checks::probe::cgroup::share::{self, Share};
use checks::probe::cgroup::{self, Cgroups};
use checks::probe::process;
use protocol::finding::Bytes;
use protocol::finding::text::{count, cpus, decimal, excerpt, ranges};
use protocol::policy::parse_size;
use serde_json::{Value, json};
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
    let size = parse_size(text).map_err(|error| error.to_string())?;
    size.bytes().ok_or("give a size, such as 16G".into())
}

struct Limits {
    cgroups: Cgroups,
    allowed_cpus: Vec<u64>,
    shares: Vec<Share>,
    allocation: Option<Allocation>,
}

pub fn run(arguments: Arguments) -> Done {
    let root = open_root(arguments.root.as_deref())?;
    let cgroups = cgroup::read(&root, None)?;
    let allowed_cpus = process::allowed_cpus(&root)?;
    if let Some((_, error)) = cgroups.unreadable.first() {
        return Err(error.into());
    }
    let shares = share::read(&root, &allowed_cpus).unwrap_or_else(|error| {
        note(&format!(
            "slurm-preflight: the CPU share is not known: {error}\n"
        ));
        Vec::new()
    });
    let allocation = arguments
        .allocate
        .map(|size| Allocation::foresee(&root, &cgroups, size));
    let would_be_killed = allocation
        .as_ref()
        .is_some_and(|allocation| allocation.outcome == Outcome::Kill);
    let limits = Limits {
        cgroups,
        allowed_cpus,
        shares,
        allocation,
    };
    match arguments.format {
        TextOrJson::Text => print(&limits.text())?,
        TextOrJson::Json => print_json(&limits.json())?,
    }
    Ok(exit_code(would_be_killed))
}

/// Formats the first line of a section.
fn heading(label: &str, line: &str) -> String {
    format!("{label:9} {line}\n")
}

/// Formats an indented line below a heading.
fn detail(line: &str) -> String {
    format!("{:9}   {line}\n", "")
}

impl Limits {
    /// Returns how many CPUs the job can use at most.
    fn ceiling(&self) -> f64 {
        let allowed = self.allowed_cpus.len() as f64;
        match self.cgroups.cpu_quota() {
            Some(quota) => quota.cpus.min(allowed),
            None => allowed,
        }
    }

    /// Returns how many CPUs the job gets if every other cgroup is busy.
    fn share(&self) -> Option<f64> {
        let share = self.shares.last()?;
        Some(share.cpus.min(self.ceiling()))
    }

    fn text(&self) -> String {
        let mut text = self.cpu_text();
        text += &self.share_text();
        text += &self.memory_text();
        text += &self.pids_text();
        if let Some(Allocation { size, why, .. }) = &self.allocation {
            text += &heading("allocate", &format!("{} more {why}", Bytes(*size)));
        }
        text
    }

    fn cpu_text(&self) -> String {
        let mut text = heading("cpu", &format!("at most {}", cpus(self.ceiling())));
        let how_many = count(self.allowed_cpus.len(), "CPU");
        let which = ranges(&self.allowed_cpus, 0);
        text += &detail(&format!("cpuset and affinity: {how_many} ({which})"));
        for quota in &self.cgroups.cpu {
            let cgroup = excerpt(&quota.cgroup);
            let limit = cpus(quota.cpus);
            let times = count(quota.throttled_periods, "time");
            let seconds = decimal(quota.throttled_seconds);
            text += &detail(&format!(
                "cpu.max of {cgroup}: {limit}; throttled {times} so far, for {seconds} s"
            ));
        }
        text
    }

    fn share_text(&self) -> String {
        let summary = match self.share() {
            Some(share) => format!(
                "at least {}, even if every other cgroup with processes is busy",
                cpus(share)
            ),
            None => "no cpu.weight can be seen from here".into(),
        };
        let mut text = heading("share", &summary);
        for share in &self.shares {
            let among = if share.rivals == 0 {
                "no competing cgroup".into()
            } else {
                let rivals = count(share.rivals, "competing cgroup");
                format!(
                    "weight {} of {}, against {rivals}",
                    share.weight, share.total_weight
                )
            };
            let cgroup = excerpt(&share.cgroup);
            text += &detail(&format!("{cgroup}: {}; {among}", cpus(share.cpus)));
        }
        text
    }

    fn memory_text(&self) -> String {
        let summary = match self.cgroups.headroom() {
            Some((room, level)) => {
                let room = Bytes(room);
                let limit = format!("{} (memory.max of {})", level.max, excerpt(&level.cgroup));
                format!("{room} more before an OOM kill, under a limit of {limit}")
            }
            None => "no limit".into(),
        };
        let mut text = heading("memory", &summary);
        for level in &self.cgroups.memory {
            let limits = format!(
                "max {}, high {}, swap {}",
                level.max, level.high, level.swap_max
            );
            let used = Bytes(level.used);
            let cache = Bytes(level.reclaimable);
            let tmpfs = Bytes(level.tmpfs);
            let usage = format!("{used} in use, with {cache} of cache and {tmpfs} of tmpfs files");
            text += &detail(&format!("{}: {limits}; {usage}", excerpt(&level.cgroup)));
        }
        text
    }

    fn pids_text(&self) -> String {
        let Some(pids) = self.cgroups.pids_limit() else {
            return heading("pids", "no limit");
        };
        let cgroup = excerpt(&pids.cgroup);
        let usage = format!(
            "{} of {} in use (pids.max of {cgroup})",
            pids.current, pids.max
        );
        heading("pids", &usage)
    }

    fn json(&self) -> Value {
        json!({
            "schema": JSON_SCHEMA,
            "cpu": self.cpu_json(),
            "memory": self.memory_json(),
            "pids": self.pids_json(),
            "allocate": self.allocation.as_ref().map(Allocation::json),
        })
    }

    fn cpu_json(&self) -> Value {
        let mut quotas = Vec::new();
        for quota in &self.cgroups.cpu {
            quotas.push(json!({
                "cgroup": quota.cgroup,
                "cpus": quota.cpus,
                "throttled_periods": quota.throttled_periods,
                "throttled_seconds": quota.throttled_seconds,
            }));
        }
        let mut shares = Vec::new();
        for share in &self.shares {
            shares.push(json!({
                "cgroup": share.cgroup,
                "weight": share.weight,
                "total_weight": share.total_weight,
                "cpus": share.cpus,
            }));
        }
        json!({
            "ceiling": self.ceiling(),
            "share": self.share(),
            "allowed": self.allowed_cpus,
            "quotas": quotas,
            "shares": shares,
        })
    }

    fn memory_json(&self) -> Value {
        let mut levels = Vec::new();
        for level in &self.cgroups.memory {
            levels.push(json!({
                "cgroup": level.cgroup,
                "max": level.max.bytes(),
                "high": level.high.bytes(),
                "swap_max": level.swap_max.bytes(),
                "used": level.used,
                "reclaimable": level.reclaimable,
                "tmpfs": level.tmpfs,
            }));
        }
        json!({
            "limit": self.cgroups.memory_limit().bytes(),
            "headroom": self.cgroups.headroom().map(|(room, _)| room),
            "levels": levels,
        })
    }

    fn pids_json(&self) -> Option<Value> {
        let pids = self.cgroups.pids_limit()?;
        Some(json!({"cgroup": pids.cgroup, "max": pids.max, "current": pids.current}))
    }
}
