//! How the kernel divides CPU time among sibling cgroups when all of them want it.

use super::limits::parse_cpu_list;
use super::locate::locate;
use super::{v1, v2};
use crate::files::{Attributes, Reading, Root, optional};
use std::collections::BTreeSet;

/// What one level of the tree gets.
#[derive(Debug)]
pub struct Share {
    pub cgroup: String,
    pub weight: u64,
    /// This adds up its own weight and those of the siblings that have processes on any of the same CPUs.
    pub total_weight: u64,
    pub rivals: usize,
    pub cpus: f64,
}

/// What one cgroup asks of its parent's CPU time.
struct Claim {
    weight: u64,
    /// The most CPUs that it can use.
    cap: f64,
    cpus: BTreeSet<u64>,
}

/// The share of each level, from the top down to this process's cgroup, as far as the CPU controller is on.
pub fn read(root: &Root, allowed: &[u64]) -> Reading<Vec<Share>> {
    let hierarchies = locate(root)?;
    let Some(location) = hierarchies.cpu.or(hierarchies.unified) else {
        return Ok(Vec::new());
    };
    let mut levels = location.levels().collect::<Reading<Vec<_>>>()?;
    levels.reverse();
    let online = root
        .read("/sys/devices/system/cpu/online")
        .ok()
        .and_then(|list| parse_cpu_list(&list));
    let (_, top) = &levels[0];
    let mut cpus = match cpuset(top) {
        Some(cpus) => cpus,
        None => online
            .as_deref()
            .unwrap_or(allowed)
            .iter()
            .copied()
            .collect(),
    };
    let mut capacity = most_cpus(top, &cpus)?;
    let mut shares = Vec::new();
    for ((_, parent), (cgroup, dir)) in levels.iter().zip(&levels[1..]) {
        let Some(own) = claim(dir, &cpus)? else { break };
        let mut claims = rivals(parent, cgroup, &own, &cpus);
        claims.insert(0, own);
        let contested: BTreeSet<_> = claims.iter().flat_map(|claim| &claim.cpus).collect();
        let pairs: Vec<_> = claims
            .iter()
            .map(|claim| (claim.weight, claim.cap))
            .collect();
        capacity = divide(capacity.min(contested.len() as f64), &pairs)[0];
        shares.push(Share {
            cgroup: (*cgroup).into(),
            weight: claims[0].weight,
            total_weight: claims.iter().map(|claim| claim.weight).sum(),
            rivals: claims.len() - 1,
            cpus: capacity,
        });
        cpus = claims.swap_remove(0).cpus;
    }
    Ok(shares)
}

/// The claims of those siblings of `cgroup` that have processes, and run on any of its CPUs.
fn rivals(parent: &Attributes, cgroup: &str, own: &Claim, inherited: &BTreeSet<u64>) -> Vec<Claim> {
    let own_name = cgroup.rsplit('/').next();
    let mut rivals = Vec::new();
    for name in parent.dir.subdir_names().unwrap_or_default() {
        if Some(name.as_str()) == own_name {
            continue;
        }
        // A sibling can vanish at any moment, and is then no rival.
        let Ok(sibling) = parent.subdir(&name) else {
            continue;
        };
        let events = sibling.text("cgroup.events").unwrap_or_default();
        if events.contains("populated 0") {
            continue;
        }
        if let Ok(Some(rival)) = claim(&sibling, inherited)
            && !rival.cpus.is_disjoint(&own.cpus)
        {
            rivals.push(rival);
        }
    }
    rivals
}

fn cpuset(dir: &Attributes) -> Option<BTreeSet<u64>> {
    let cpus = dir.parse("cpuset.cpus.effective", parse_cpu_list).ok()?;
    Some(cpus.into_iter().collect())
}

/// The most CPUs that a cgroup on `cpus` can keep busy under its quota.
fn most_cpus(dir: &Attributes, cpus: &BTreeSet<u64>) -> Reading<f64> {
    let quota = v2::cpu_max(dir)?.or(v1::cfs_quota(dir)?);
    Ok(quota.unwrap_or(f64::MAX).min(cpus.len() as f64))
}

/// Returns `None` where the CPU controller is off.
fn claim(dir: &Attributes, inherited: &BTreeSet<u64>) -> Reading<Option<Claim>> {
    let weight = |name| optional(dir.parse(name, |text| text.parse::<u32>().ok()));
    let Some(weight) = weight("cpu.weight")?.or(weight("cpu.shares")?) else {
        return Ok(None);
    };
    let cpus = cpuset(dir).unwrap_or_else(|| inherited.clone());
    let cap = most_cpus(dir, &cpus)?;
    // An idle cgroup shows a weight of 0, and still gets a little.
    Ok(Some(Claim {
        weight: u64::from(weight).max(1),
        cap,
        cpus,
    }))
}

/// Divides `capacity` among claims, each of which is a weight and a cap.
/// What a claim leaves because of its cap goes to the others, again by weight.
fn divide(mut capacity: f64, claims: &[(u64, f64)]) -> Vec<f64> {
    let mut order: Vec<_> = (0..claims.len()).collect();
    let cap_per_weight = |index: usize| {
        let (weight, cap) = claims[index];
        cap / weight as f64
    };
    order.sort_by(|a, b| cap_per_weight(*a).total_cmp(&cap_per_weight(*b)));
    let mut weights: u64 = claims.iter().map(|(weight, _)| weight).sum();
    let mut shares = vec![0.0; claims.len()];
    for index in order {
        let (weight, cap) = claims[index];
        shares[index] = cap.min(capacity * weight as f64 / weights as f64);
        capacity -= shares[index];
        weights -= weight;
    }
    shares
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_a_capped_sibling_leaves_is_divided_by_weight() {
        assert_eq!(
            super::divide(4.0, &[(200, 4.0), (100, 4.0), (100, 4.0)]),
            [2.0, 1.0, 1.0]
        );
        assert_eq!(
            super::divide(4.0, &[(200, 4.0), (100, 4.0), (100, 0.25)]),
            [2.5, 1.25, 0.25]
        );
        assert_eq!(super::divide(4.0, &[(200, 1.0), (100, 1.0)]), [1.0, 1.0]);
    }
}
