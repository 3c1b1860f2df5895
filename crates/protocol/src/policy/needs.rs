//! What `--preflight-require` and the site's `require=` ask of a node.

use super::values::{BadValue, bounded, items, normal, number_and_unit, parse_size};
use crate::finding::text::excerpt;
use crate::finding::{Area, Bytes, Limit};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// What a node must have for the step. Whatever is `None` or `false` is not required.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Needs {
    pub rdma: bool,
    /// Real packets must pass between the nodes.
    pub ping: bool,
    pub ports: Option<u32>,
    /// The rate is in Gb/s.
    pub rate: Option<u32>,
    pub shm: Option<u64>,
    pub memlock: Option<Limit>,
    pub gpus: Option<u32>,
}

impl Needs {
    /// Says whether anything is required of the RDMA fabric.
    pub fn fabric(&self) -> bool {
        self.rdma || self.ping || self.ports.is_some() || self.rate.is_some()
    }

    /// Joins two sets of needs. Where both have a value, that of `self` wins.
    pub fn or(&self, other: &Self) -> Self {
        Self {
            rdma: self.rdma || other.rdma,
            ping: self.ping || other.ping,
            ports: self.ports.or(other.ports),
            rate: self.rate.or(other.rate),
            shm: self.shm.or(other.shm),
            memlock: self.memlock.or(other.memlock),
            gpus: self.gpus.or(other.gpus),
        }
    }

    /// Joins two sets of needs. Where both have a value, the larger wins.
    pub fn stricter(&self, other: &Self) -> Self {
        Self {
            rdma: self.rdma || other.rdma,
            ping: self.ping || other.ping,
            ports: self.ports.max(other.ports),
            rate: self.rate.max(other.rate),
            shm: self.shm.max(other.shm),
            memlock: self.memlock.max(other.memlock),
            gpus: self.gpus.max(other.gpus),
        }
    }

    /// Returns the needs that `other` has with the same value.
    pub(super) fn shared_with(&self, other: &Self) -> Self {
        Self {
            rdma: self.rdma && other.rdma,
            ping: self.ping && other.ping,
            ports: if_same(self.ports, other.ports),
            rate: if_same(self.rate, other.rate),
            shm: if_same(self.shm, other.shm),
            memlock: if_same(self.memlock, other.memlock),
            gpus: if_same(self.gpus, other.gpus),
        }
    }

    /// Returns the needs that `other` does not have with the same value.
    pub(super) fn without(&self, other: &Self) -> Self {
        Self {
            rdma: self.rdma && !other.rdma,
            ping: self.ping && !other.ping,
            ports: unless_same(self.ports, other.ports),
            rate: unless_same(self.rate, other.rate),
            shm: unless_same(self.shm, other.shm),
            memlock: unless_same(self.memlock, other.memlock),
            gpus: unless_same(self.gpus, other.gpus),
        }
    }

    /// Returns the areas of the findings about these needs, as a list to skip.
    pub(super) fn areas(&self) -> String {
        let mut areas = Vec::new();
        if self.fabric() {
            areas.push(Area::Rdma.name());
        }
        if self.shm.is_some() {
            areas.push(Area::Shm.name());
        }
        if self.memlock.is_some() {
            areas.push(Area::Memlock.name());
        }
        if self.gpus.is_some() {
            areas.push(Area::Gpu.name());
        }
        areas.join(",")
    }
}

fn if_same<T: PartialEq>(value: Option<T>, other: Option<T>) -> Option<T> {
    if value == other { value } else { None }
}

fn unless_same<T: PartialEq>(value: Option<T>, other: Option<T>) -> Option<T> {
    if value == other { None } else { value }
}

/// Needs are printed as they are typed.
impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items = Vec::new();
        if self.rdma {
            items.push("rdma".to_owned());
        }
        if self.ping {
            items.push("ping".to_owned());
        }
        if let Some(ports) = self.ports {
            items.push(format!("ports={ports}"));
        }
        if let Some(rate) = self.rate {
            items.push(format!("rate={rate}"));
        }
        if let Some(shm) = self.shm {
            items.push(format!("shm={}", Bytes(shm).slurm_syntax()));
        }
        if let Some(memlock) = self.memlock {
            let size = match memlock {
                Limit::Bytes(bytes) => Bytes(bytes).slurm_syntax(),
                Limit::Unlimited => "unlimited".into(),
            };
            items.push(format!("memlock={size}"));
        }
        if let Some(gpus) = self.gpus {
            items.push(format!("gpus={gpus}"));
        }
        f.write_str(&items.join(","))
    }
}

impl FromStr for Needs {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let mut needs = Self::default();
        for item in items(text)? {
            let (key, value) = item.split_once('=').unwrap_or((item, ""));
            match normal(key)?.as_str() {
                "rdma" if !item.contains('=') => needs.rdma = true,
                "ping" if !item.contains('=') => needs.ping = true,
                "ports" => needs.ports = Some(parse_count("ports", value)?),
                "gpus" => needs.gpus = Some(parse_count("gpus", value)?),
                "rate" => needs.rate = Some(parse_rate(value)?),
                "shm" => {
                    needs.shm = Some(parse_size(value)?.bytes().ok_or(BadValue::UnlimitedShm)?)
                }
                // Docker and Podman write -1 for unlimited.
                "memlock" if value.trim() == "-1" => needs.memlock = Some(Limit::Unlimited),
                "memlock" => needs.memlock = Some(parse_size(value)?),
                _ => return Err(BadValue::Need(excerpt(item))),
            }
        }
        Ok(needs)
    }
}

fn parse_count(key: &'static str, text: &str) -> Result<u32, BadValue> {
    match text.trim().parse() {
        Ok(count) if count > 0 => Ok(count),
        _ => Err(BadValue::Count(key, excerpt(text))),
    }
}

/// Reads a port's rate, and returns it in Gb/s.
fn parse_rate(text: &str) -> Result<u32, BadValue> {
    let bad = || BadValue::Rate(excerpt(text));
    let (number, typed) = number_and_unit(bounded(text)?.trim()).ok_or_else(bad)?;
    let lower = typed.to_ascii_lowercase();
    let (gbps, unit) = match without_per_second(&lower).split_at_checked(1) {
        None if typed.is_empty() => (number, ""),
        Some(("m", unit)) => (number / 1000.0, unit),
        Some(("g", unit)) => (number, unit),
        Some(("t", unit)) => (number * 1000.0, unit),
        _ => return Err(bad()),
    };
    // Our own help writes rate=GBPS, so there the capital B does not mean bytes.
    let has_capital_b = typed.contains('B') && typed != "GBPS";
    if matches!(unit, "byte" | "bytes" | "ib") || (unit == "b" && has_capital_b) {
        return Err(BadValue::RateInBytes(excerpt(text)));
    }
    let is_in_bits = matches!(unit, "" | "b" | "be" | "bit" | "bits");
    if !is_in_bits || gbps < 1.0 {
        return Err(bad());
    }
    Ok(gbps as u32)
}

fn without_per_second(unit: &str) -> &str {
    for ending in ["/s", "/sec", "/second", "ps"] {
        if let Some(amount) = unit.strip_suffix(ending) {
            return amount;
        }
    }
    unit
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_in_bits_and_never_in_bytes() {
        for unit in [
            "", "G", "Gb", "gb/s", "gbps", "GBPS", " Gb/sec", "Gbit", "Gbit/s", "GBit/s", "GbE",
        ] {
            assert_eq!(parse_rate(&format!("400{unit}")), Ok(400), "{unit}");
        }
        assert_eq!(
            (parse_rate("1.6Tb/s"), parse_rate("100000Mb/s")),
            (Ok(1600), Ok(100))
        );
        for text in [
            "50GB/s",
            "50GB",
            "50GBps",
            "50 GiB/s",
            "50gbyte/s",
            "50000MB/s",
        ] {
            assert_eq!(parse_rate(text), Err(BadValue::RateInBytes(text.into())));
        }
        for text in ["", "0", "400M", "400ps", "400é", "400Gx", "fast"] {
            assert_eq!(parse_rate(text), Err(BadValue::Rate(text.into())));
        }
    }
}
