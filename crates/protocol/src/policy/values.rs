//! Single values as people type them, and what can be wrong with a value of any kind.

use super::requeue::{MOST_TRIES, USUAL_TRIES};
use crate::finding::Limit;
use crate::finding::text::excerpt;
use serde::{Deserialize, Serialize};

pub const LONGEST_VALUE: usize = 4096;

/// Why the value of an option or a setting is refused.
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
    #[error("only `slurm-preflight why` finds '{0}', after the job has ended")]
    OnlyAfterwards(String),
    #[error("'{0}' is neither 0 nor 1")]
    Switch(String),
    #[error("'{0}' is not one of 0, log and 1")]
    Usage(String),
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

/// What is done with the findings of a launch. The modes are ordered, so that a site can set a minimum.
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

    /// A user may choose any mode but `log`.
    pub fn parse_for_user(text: &str) -> Result<Self, BadValue> {
        match Self::parse_for_site(text) {
            Ok(Self::Log) | Err(BadValue::SiteMode(_)) => Err(BadValue::UserMode(excerpt(text))),
            other => other,
        }
    }
}

/// What a site does with the memory that its jobs need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SiteUsage {
    Off,
    /// Every job is measured, and only slurmd's log has the result.
    Log,
    /// The user is told as well.
    Tell,
}

impl SiteUsage {
    pub fn parse(text: &str) -> Result<Self, BadValue> {
        if normal(text)? == "log" {
            return Ok(Self::Log);
        }
        match parse_switch(text) {
            Ok(true) => Ok(Self::Tell),
            Ok(false) => Ok(Self::Off),
            Err(_) => Err(BadValue::Usage(excerpt(text))),
        }
    }
}

/// Reads a size. As in Slurm, the units are binary and a bare number is MiB.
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
    if bytes >= u64::MAX as f64 {
        return Err(bad());
    }
    Ok(Limit::Bytes(bytes as u64))
}

/// Reads a number of tries. No value is the usual number, and 0 is off.
pub fn parse_tries(text: &str) -> Result<u32, BadValue> {
    match normal(text)?.as_str() {
        "" | "on" | "yes" | "true" => Ok(USUAL_TRIES),
        "off" | "no" | "false" => Ok(0),
        number => match number.parse() {
            Ok(tries) if tries <= MOST_TRIES => Ok(tries),
            _ => Err(BadValue::Tries(excerpt(text))),
        },
    }
}

pub fn parse_switch(text: &str) -> Result<bool, BadValue> {
    match normal(text)?.as_str() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err(BadValue::Switch(excerpt(text))),
    }
}

/// Splits `1.5 G` into its number and all that follows it.
pub(super) fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &text[..text.len() - unit.len()];
    Some((number.parse().ok()?, unit.trim_start()))
}

/// Returns `text` as it is, unless it is too long.
pub(super) fn bounded(text: &str) -> Result<&str, BadValue> {
    if text.len() > LONGEST_VALUE {
        return Err(BadValue::TooLong);
    }
    Ok(text)
}

/// Returns `text` trimmed and in lower case, unless it is too long.
pub(super) fn normal(text: &str) -> Result<String, BadValue> {
    Ok(bounded(text)?.trim().to_ascii_lowercase())
}

/// Returns the items of a list with commas, without the empty ones.
pub(super) fn items(text: &str) -> Result<impl Iterator<Item = &str>, BadValue> {
    let items = bounded(text)?.split(',').map(str::trim);
    Ok(items.filter(|item| !item.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::finding::{GIB, Id, MIB};
    use crate::policy::{Needs, Skips};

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
}
