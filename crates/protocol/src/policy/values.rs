//! Values as people type them: modes, needs, lists, sizes and durations.

use super::requeue::{MOST_TRIES, USUAL_TRIES};
use crate::finding::text::{excerpt, list};
use crate::finding::{Bytes, Id, Limit};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt, str::FromStr, time::Duration};

pub const LONGEST_VALUE: usize = 4096;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadValue {
    #[error("the value is longer than {LONGEST_VALUE} bytes")]
    TooLong,
    #[error("'{0}' is not a mode; choose off, warn, report or strict")]
    UserMode(String),
    #[error("'{0}' is not a mode; choose off, log, warn, report or strict")]
    SiteMode(String),
    #[error(
        "'{0}' is not a requirement; choose from rdma, ping, ports=N, rate=GBPS, shm=SIZE, memlock=SIZE and gpus=N"
    )]
    Need(String),
    #[error("'{1}' is not a whole number above 0, as in {0}=8")]
    Count(&'static str, String),
    #[error("'{0}' is not a rate in Gb/s, as in rate=400")]
    Rate(String),
    #[error(
        "'{0}' is in bytes, but a port's rate is in bits; for 50 GB/s, which is 400 Gb/s, write rate=400"
    )]
    RateInBytes(String),
    #[error(
        "'{0}' is not a size; write it like 512M, 16G, 1.5T or unlimited (a bare number is MiB)"
    )]
    Size(String),
    #[error("/dev/shm cannot be unlimited; give a size, as in shm=16G")]
    UnlimitedShm,
    #[error("'{0}' is neither an area nor a finding id; {1}")]
    Skip(String, String),
    #[error("'{0}' is neither 0 nor 1")]
    Switch(String),
    #[error("'{0}' is not a duration from 1ms to 24h, such as 500ms, 2s or 5m")]
    Duration(String),
    #[error(
        "'{0}' is not a time from 10s to 30 days, such as 90s, 20m, 1h or 1:30:00; a bare number is minutes, and 0 is off"
    )]
    Time(String),
    #[error("'{0}' is not a full path, such as /usr/bin/slurm-preflight")]
    Path(String),
    #[error("'{0}' is not a number of tries from 0 to {MOST_TRIES}")]
    Tries(String),
    #[error(
        "'{0}' is not one of disable, default, min, require, skip, end, stall, watch, command, comment, usage, requeue, health_check, fix, deadline, gate, gate_wait and oom_kill_step"
    )]
    Setting(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mode {
    Off,
    Log,
    Warn,
    Report,
    Strict,
}

impl Mode {
    pub fn parse_for_site(text: &str) -> Result<Self, BadValue> {
        match normal(text)?.as_str() {
            "off" => Ok(Self::Off),
            "log" => Ok(Self::Log),
            "warn" => Ok(Self::Warn),
            "report" => Ok(Self::Report),
            "strict" => Ok(Self::Strict),
            _ => Err(BadValue::SiteMode(excerpt(text))),
        }
    }

    pub fn parse_for_user(text: &str) -> Result<Self, BadValue> {
        match Self::parse_for_site(text) {
            Ok(Self::Log) | Err(BadValue::SiteMode(_)) => Err(BadValue::UserMode(excerpt(text))),
            other => other,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Needs {
    pub rdma: bool,
    /// Real packets must pass between the nodes.
    pub ping: bool,
    pub ports: Option<u32>,
    /// In Gb/s.
    pub rate: Option<u32>,
    pub shm: Option<u64>,
    pub memlock: Option<Limit>,
    pub gpus: Option<u32>,
}

impl Needs {
    pub fn fabric(&self) -> bool {
        self.rdma || self.ping || self.ports.is_some() || self.rate.is_some()
    }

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

    /// Those that `other` has with the same value.
    pub(super) fn shared_with(&self, other: &Self) -> Self {
        Self {
            rdma: self.rdma && other.rdma,
            ping: self.ping && other.ping,
            ports: self.ports.filter(|_| self.ports == other.ports),
            rate: self.rate.filter(|_| self.rate == other.rate),
            shm: self.shm.filter(|_| self.shm == other.shm),
            memlock: self.memlock.filter(|_| self.memlock == other.memlock),
            gpus: self.gpus.filter(|_| self.gpus == other.gpus),
        }
    }

    /// Those that `other` does not have with the same value.
    pub(super) fn without(&self, other: &Self) -> Self {
        Self {
            rdma: self.rdma && !other.rdma,
            ping: self.ping && !other.ping,
            ports: self.ports.filter(|_| self.ports != other.ports),
            rate: self.rate.filter(|_| self.rate != other.rate),
            shm: self.shm.filter(|_| self.shm != other.shm),
            memlock: self.memlock.filter(|_| self.memlock != other.memlock),
            gpus: self.gpus.filter(|_| self.gpus != other.gpus),
        }
    }

    /// The areas of the findings about them, as a list to skip.
    pub(super) fn areas(&self) -> String {
        let areas = [
            self.fabric().then_some("rdma"),
            self.shm.map(|_| "shm"),
            self.memlock.map(|_| "memlock"),
            self.gpus.map(|_| "gpu"),
        ];
        areas.into_iter().flatten().collect::<Vec<_>>().join(",")
    }
}

/// As it is typed.
impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |bytes| Bytes(bytes).slurm_syntax();
        let items = [
            self.rdma.then(|| "rdma".to_owned()),
            self.ping.then(|| "ping".to_owned()),
            self.ports.map(|ports| format!("ports={ports}")),
            self.rate.map(|rate| format!("rate={rate}")),
            self.shm.map(|shm| format!("shm={}", size(shm))),
            self.memlock
                .map(|limit| format!("memlock={}", limit.bytes().map_or("unlimited".into(), size))),
            self.gpus.map(|gpus| format!("gpus={gpus}")),
        ];
        f.write_str(&items.into_iter().flatten().collect::<Vec<_>>().join(","))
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
                // Docker's and Podman's way to say it.
                "memlock" if value.trim() == "-1" => needs.memlock = Some(Limit::Unlimited),
                "memlock" => needs.memlock = Some(parse_size(value)?),
                _ => return Err(BadValue::Need(excerpt(item))),
            }
        }
        Ok(needs)
    }
}

/// A list of ids and areas: to skip, or to end the step for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Skips(BTreeSet<Id>);

impl Skips {
    pub fn contains(&self, id: Id) -> bool {
        self.0.contains(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }
}

impl FromStr for Skips {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let mut skips = BTreeSet::new();
        for word in items(text)?.flat_map(str::split_whitespace) {
            let name = normal(word)?.replace('_', "-");
            let named: Vec<_> = Id::ALL
                .iter()
                .filter(|id| id.name() == name || id.area() == name)
                .collect();
            if named.is_empty() {
                let similar: Vec<_> = Id::ALL
                    .iter()
                    .filter(|id| name.starts_with(id.area()))
                    .collect();
                let choices = if similar.is_empty() {
                    format!(
                        "the areas are {}, and `slurm-preflight explain` lists the ids",
                        list(Id::AREAS)
                    )
                } else {
                    format!("did you mean {}?", list(similar))
                };
                return Err(BadValue::Skip(excerpt(word), choices));
            }
            skips.extend(named);
        }
        Ok(Self(skips))
    }
}

/// Binary units, as in Slurm.
pub fn parse_size(text: &str) -> Result<Limit, BadValue> {
    let bad = || BadValue::Size(excerpt(text));
    let lower = normal(text)?;
    if matches!(
        lower.as_str(),
        "unlimited" | "infinity" | "infinite" | "inf"
    ) {
        return Ok(Limit::Unlimited);
    }
    let (number, unit) = number_and_unit(&lower).ok_or_else(bad)?;
    let shift = match unit {
        "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "" | "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        "p" | "pb" | "pi" | "pib" => 50,
        _ => return Err(bad()),
    };
    let bytes = number * (1u64 << shift) as f64;
    (bytes < u64::MAX as f64)
        .then_some(Limit::Bytes(bytes as u64))
        .ok_or_else(bad)
}

pub fn parse_duration(text: &str) -> Result<Duration, BadValue> {
    let seconds = match number_and_unit(&normal(text)?) {
        Some((number, "ms")) => number / 1000.0,
        Some((number, "" | "s")) => number,
        Some((number, "m" | "min")) => number * 60.0,
        Some((number, "h")) => number * 3600.0,
        _ => 0.0,
    };
    if (0.001..=86_400.0).contains(&seconds) {
        Ok(Duration::from_secs_f64(seconds))
    } else {
        Err(BadValue::Duration(excerpt(text)))
    }
}

/// As Slurm's `--time`, or with a unit. Zero means off.
pub fn parse_time(text: &str) -> Result<Duration, BadValue> {
    let lower = normal(text)?;
    let seconds = match lower.as_str() {
        "off" | "no" | "none" | "never" | "unlimited" | "infinite" => Some(0.0),
        _ if lower.contains([':', '-']) => slurms_time(&lower),
        _ => time_with_units(&lower),
    };
    let seconds =
        seconds.filter(|seconds| *seconds == 0.0 || (10.0..=30.0 * 86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| BadValue::Time(excerpt(text)))
}

/// `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`, in seconds.
fn slurms_time(text: &str) -> Option<f64> {
    let number = |part: &str| part.parse::<u32>().ok().map(f64::from);
    let (days, clock) = text
        .split_once('-')
        .map_or((None, text), |(days, clock)| (Some(days), clock));
    let parts: Vec<_> = clock.split(':').map(number).collect::<Option<_>>()?;
    let units: &[f64] = if days.is_none() && parts.len() == 2 {
        &[60.0, 1.0]
    } else {
        &[3600.0, 60.0, 1.0]
    };
    let seconds: f64 = parts
        .iter()
        .zip(units)
        .map(|(part, unit)| part * unit)
        .sum();
    (parts.len() <= units.len()).then_some(seconds + days.map_or(Some(0.0), number)? * 86_400.0)
}

/// `90s`, `1.5h` or `1h30m`, in seconds.
fn time_with_units(text: &str) -> Option<f64> {
    let (number, rest) = number_and_unit(text)?;
    let (unit, rest) = rest.split_at(
        rest.find(|c: char| c.is_ascii_digit())
            .unwrap_or(rest.len()),
    );
    let unit = match unit.trim() {
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "" if rest.is_empty() => 60.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        _ => return None,
    };
    Some(
        number * unit
            + if rest.is_empty() {
                0.0
            } else {
                time_with_units(rest).filter(|_| rest.len() < 32)?
            },
    )
}

/// No value is the usual number, and 0 is off.
pub fn parse_tries(text: &str) -> Result<u32, BadValue> {
    let tries = match normal(text)?.as_str() {
        "" | "on" | "yes" | "true" => Some(USUAL_TRIES),
        "off" | "no" | "false" => Some(0),
        number => number.parse().ok().filter(|tries| *tries <= MOST_TRIES),
    };
    tries.ok_or_else(|| BadValue::Tries(excerpt(text)))
}

pub fn parse_switch(text: &str) -> Result<bool, BadValue> {
    match normal(text)?.as_str() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err(BadValue::Switch(excerpt(text))),
    }
}

fn parse_count(key: &'static str, text: &str) -> Result<u32, BadValue> {
    let count = text.trim().parse().ok().filter(|count| *count > 0);
    count.ok_or_else(|| BadValue::Count(key, excerpt(text)))
}

/// In Gb/s.
fn parse_rate(text: &str) -> Result<u32, BadValue> {
    let bad = || BadValue::Rate(excerpt(text));
    let (number, typed) = number_and_unit(bounded(text)?.trim()).ok_or_else(bad)?;
    let lower = typed.to_ascii_lowercase();
    let per_second = ["/s", "/sec", "/second", "ps"]
        .into_iter()
        .find_map(|end| lower.strip_suffix(end));
    let (gbps, unit) = match per_second.unwrap_or(&lower).split_at_checked(1) {
        None if typed.is_empty() => (number, ""),
        Some(("m", unit)) => (number / 1000.0, unit),
        Some(("g", unit)) => (number, unit),
        Some(("t", unit)) => (number * 1000.0, unit),
        _ => return Err(bad()),
    };
    // Our own help writes rate=GBPS, so there the capital B does not mean bytes.
    let has_capital_b = typed.contains('B') && typed != "GBPS";
    match unit {
        "byte" | "bytes" | "ib" => Err(BadValue::RateInBytes(excerpt(text))),
        "b" if has_capital_b => Err(BadValue::RateInBytes(excerpt(text))),
        "" | "b" | "be" | "bit" | "bits" if gbps >= 1.0 => Ok(gbps as u32),
        _ => Err(bad()),
    }
}

fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    Some((
        text[..text.len() - unit.len()].parse().ok()?,
        unit.trim_start(),
    ))
}

fn bounded(text: &str) -> Result<&str, BadValue> {
    if text.len() > LONGEST_VALUE {
        Err(BadValue::TooLong)
    } else {
        Ok(text)
    }
}

fn normal(text: &str) -> Result<String, BadValue> {
    Ok(bounded(text)?.trim().to_ascii_lowercase())
}

fn items(text: &str) -> Result<impl Iterator<Item = &str>, BadValue> {
    Ok(bounded(text)?
        .split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_a_unit_or_one_of_slurms_forms() {
        for (texts, seconds) in [
            (&["90s", "1:30", "1.5", " 1m 30s ", "90 Seconds"][..], 90),
            (&["90", "1h30m", "1:30:00", "0-1:30", "1.5H"], 5400),
            (&["1-0", "24:00:00", "1d", "0-24:0:0"], 86_400),
            (&["0", "off"], 0),
        ] {
            texts.iter().for_each(|text| {
                assert_eq!(parse_time(text), Ok(Duration::from_secs(seconds)), "{text}")
            });
        }
        for wrong in ["", "5s", "-5", "1:2:3:4", "20x", "1 2", "99d", "1e9", "m"] {
            assert!(parse_time(wrong).is_err(), "{wrong}");
        }
    }
    use crate::finding::{GIB, MIB};

    #[test]
    fn sizes_are_binary_in_any_spelling() {
        for text in ["16G", "16g", "16GB", "16GiB", " 16 gib ", "16384"] {
            assert_eq!(parse_size(text), Ok(Limit::Bytes(16 * GIB)), "{text}");
        }
        assert_eq!(parse_size("1.5T"), Ok(Limit::Bytes(1536 * GIB)));
        assert_eq!(parse_size("Unlimited"), Ok(Limit::Unlimited));
        for text in ["", "G", "-1", "1e9", "16X", "1.2.3G", "99999999P"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn lists_tolerate_spaces_capitals_and_a_trailing_comma() {
        let needs: Needs = " RDMA, Ports = 8,rate=400G, shm=512 ,".parse().unwrap();
        let expected = Needs {
            rdma: true,
            ports: Some(8),
            rate: Some(400),
            shm: Some(512 * MIB),
            ..Needs::default()
        };
        assert_eq!(needs, expected);
        let skips: Skips = "RDMA, memlock_low,".parse().unwrap();
        assert!(
            skips.contains(Id::RdmaGid)
                && skips.contains(Id::MemlockLow)
                && !skips.contains(Id::ShmSmall)
        );
    }

    #[test]
    fn a_wrong_value_lists_the_right_ones() {
        let error = |result: Result<(), BadValue>| result.unwrap_err().to_string();
        assert!(error("gpu=8".parse::<Needs>().map(drop)).contains("gpus=N"));
        assert!(error("shm-smal".parse::<Skips>().map(drop)).contains("shm-small"));
        assert!(
            error(Mode::parse_for_user("log").map(drop)).contains("off, warn, report or strict")
        );
        assert!(error("x".repeat(1 << 20).parse::<Needs>().map(drop)).contains("longer than 4096"));
    }

    #[test]
    fn limits_are_understood_as_systemd_docker_and_kubernetes_write_them() {
        for text in [
            "memlock=infinity",
            "memlock=Infinite",
            "memlock=inf",
            "memlock=-1",
        ] {
            assert_eq!(
                text.parse::<Needs>().unwrap().memlock,
                Some(Limit::Unlimited),
                "{text}"
            );
        }
        for text in ["16Gi", "16384Mi", "16777216Ki"] {
            assert_eq!(parse_size(text), Ok(Limit::Bytes(16 * GIB)), "{text}");
        }
        assert_eq!("shm=infinity".parse::<Needs>(), Err(BadValue::UnlimitedShm));
    }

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
