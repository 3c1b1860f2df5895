//! Lengths of time, as people type them.

use super::values::{BadValue, normal, number_and_unit};
use crate::finding::text::excerpt;
use std::ops::RangeInclusive;
use std::time::Duration;

// All numbers in this file are seconds.
const SECOND: f64 = 1.0;
const MINUTE: f64 = 60.0;
const HOUR: f64 = 60.0 * MINUTE;
const DAY: f64 = 24.0 * HOUR;

const VALID_DURATIONS: RangeInclusive<f64> = 0.001..=DAY;
const VALID_TIMES: RangeInclusive<f64> = 10.0..=30.0 * DAY;
/// What follows the first unit of a time has at most this many bytes.
const LONGEST_REST: usize = 31;

/// Reads one of the site's short waits, such as `500ms`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, BadValue> {
    let bad = || BadValue::Duration(excerpt(text));
    let seconds = match number_and_unit(&normal(text)?) {
        Some((number, "ms")) => number / 1000.0,
        Some((number, "" | "s")) => number,
        Some((number, "m" | "min")) => number * MINUTE,
        Some((number, "h")) => number * HOUR,
        _ => return Err(bad()),
    };
    if !VALID_DURATIONS.contains(&seconds) {
        return Err(bad());
    }
    Ok(Duration::from_secs_f64(seconds))
}

/// Reads a time as Slurm's `--time` takes it, or with a unit. Zero means off.
pub fn parse_time(text: &str) -> Result<Duration, BadValue> {
    let bad = || BadValue::Time(excerpt(text));
    let lower = normal(text)?;
    if matches!(
        lower.as_str(),
        "off" | "no" | "none" | "never" | "unlimited" | "infinite"
    ) {
        return Ok(Duration::ZERO);
    }
    let seconds = if lower.contains([':', '-']) {
        slurms_time(&lower)
    } else {
        time_with_units(&lower)
    };
    let seconds = seconds.ok_or_else(bad)?;
    if seconds != 0.0 && !VALID_TIMES.contains(&seconds) {
        return Err(bad());
    }
    Ok(Duration::from_secs_f64(seconds))
}

/// Reads `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
fn slurms_time(text: &str) -> Option<f64> {
    if let Some((days, clock)) = text.split_once('-') {
        return Some(whole_number(days)? * DAY + clock_time(clock, &[HOUR, MINUTE, SECOND])?);
    }
    if text.split(':').count() == 2 {
        return clock_time(text, &[MINUTE, SECOND]);
    }
    clock_time(text, &[HOUR, MINUTE, SECOND])
}

/// Adds up numbers that are separated by colons. Each takes the next of `units`.
fn clock_time(text: &str, units: &[f64]) -> Option<f64> {
    let mut units = units.iter();
    let mut seconds = 0.0;
    for part in text.split(':') {
        seconds += whole_number(part)? * units.next()?;
    }
    Some(seconds)
}

fn whole_number(text: &str) -> Option<f64> {
    text.parse::<u32>().ok().map(f64::from)
}

/// Reads `90s`, `1.5h` or `1h30m`.
fn time_with_units(text: &str) -> Option<f64> {
    let (number, rest) = number_and_unit(text)?;
    let end_of_unit = rest.find(|c: char| c.is_ascii_digit());
    let (unit, rest) = rest.split_at(end_of_unit.unwrap_or(rest.len()));
    let unit = match unit.trim() {
        "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
        "" if rest.is_empty() => MINUTE,
        "m" | "min" | "mins" | "minute" | "minutes" => MINUTE,
        "h" | "hr" | "hrs" | "hour" | "hours" => HOUR,
        "d" | "day" | "days" => DAY,
        _ => return None,
    };
    if rest.is_empty() {
        return Some(number * unit);
    }
    if rest.len() > LONGEST_REST {
        return None;
    }
    Some(number * unit + time_with_units(rest)?)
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
            for text in texts {
                assert_eq!(parse_time(text), Ok(Duration::from_secs(seconds)), "{text}");
            }
        }
        for wrong in ["", "5s", "-5", "1:2:3:4", "20x", "1 2", "99d", "1e9", "m"] {
            assert!(parse_time(wrong).is_err(), "{wrong}");
        }
    }
}
