//! `limits --allocate`: what would happen if the job took more memory.

use checks::files::Root;
use checks::probe::cgroup::{Cgroups, meminfo};
use protocol::finding::text::excerpt;
use protocol::finding::{Bytes, Limit};
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Fits,
    Reclaim,
    Kill,
}

/// The forecast for taking `size` more bytes.
pub struct Allocation {
    pub size: u64,
    pub outcome: Outcome,
    pub why: String,
}

impl Allocation {
    pub fn foresee(root: &Root, cgroups: &Cgroups, size: u64) -> Self {
        let ends_in = |outcome, why| Self { size, outcome, why };
        if let Some(why) = why_killed(root, cgroups, size) {
            return ends_in(Outcome::Kill, why);
        }
        if let Some(why) = why_reclaim(root, cgroups, size) {
            return ends_in(Outcome::Reclaim, why);
        }
        ends_in(Outcome::Fits, "would fit".into())
    }

    pub fn json(&self) -> Value {
        json!({"bytes": self.size, "outcome": self.outcome, "message": self.why})
    }
}

fn why_killed(root: &Root, cgroups: &Cgroups, size: u64) -> Option<String> {
    if let Some((room, level)) = cgroups.headroom()
        && size > room
    {
        let cgroup = excerpt(&level.cgroup);
        let room = Bytes(room);
        return Some(format!(
            "would be OOM-killed: even without caches, {cgroup} has {room} left"
        ));
    }
    let room = meminfo(root, "MemAvailable")?.saturating_add(cgroups.swap_room());
    if size > room {
        let room = Bytes(room);
        return Some(format!("would be OOM-killed: the machine has {room} left"));
    }
    None
}

fn why_reclaim(root: &Root, cgroups: &Cgroups, size: u64) -> Option<String> {
    let exceeds = |used: u64, limit: Limit| Limit::Bytes(used.saturating_add(size)) > limit;
    for level in &cgroups.memory {
        if !exceeds(level.used, level.max.min(level.high)) {
            continue;
        }
        let how = if exceeds(level.pinned(), level.max) {
            "by swapping"
        } else if exceeds(level.pinned(), level.high) {
            "and be throttled above memory.high"
        } else {
            "by dropping file cache"
        };
        let cgroup = excerpt(&level.cgroup);
        return Some(format!("would force reclaim in {cgroup}, {how}"));
    }
    if size > meminfo(root, "MemFree")? {
        return Some("would force reclaim on the machine".into());
    }
    None
}
