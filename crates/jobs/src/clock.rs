//! Lengths of time and dates, as Slurm writes them.

use jiff::Timestamp;
use jiff::tz::TimeZone;

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

/// Reads `MM:SS`, `MM:SS.mmm`, `HH:MM:SS` or `D-HH:MM:SS`. Words such as `UNLIMITED` give nothing.
pub fn seconds_in(text: &str) -> Option<f64> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let (larger, seconds) = clock.rsplit_once(':')?;
    let (hours, minutes) = larger.split_once(':').unwrap_or(("0", larger));
    let whole = |number: &str| number.parse::<u32>().ok().map(u64::from);
    let (seconds, milliseconds) = seconds.split_once('.').unwrap_or((seconds, "0"));
    let total =
        whole(days)? * DAY + whole(hours)? * HOUR + whole(minutes)? * MINUTE + whole(seconds)?;
    Some(total as f64 + whole(milliseconds)? as f64 / 1000.0)
}

/// Writes `31:02`, `1:04:40` or `2-00:00:00`, as `--time` takes it too.
pub fn length(seconds: u64) -> String {
    let (days, hours) = (seconds / DAY, seconds % DAY / HOUR);
    let (minutes, seconds) = (seconds % HOUR / MINUTE, seconds % MINUTE);
    if days > 0 {
        return format!("{days}-{hours:02}:{minutes:02}:{seconds:02}");
    }
    if hours > 0 {
        return format!("{hours}:{minutes:02}:{seconds:02}");
    }
    format!("{minutes}:{seconds:02}")
}

/// Writes a time since 1970 as a date in `zone`.
pub fn date(seconds: u64, zone: &TimeZone) -> String {
    match Timestamp::from_second(seconds.cast_signed()) {
        Ok(time) => time
            .to_zoned(zone.clone())
            .strftime("%Y-%m-%d %H:%M")
            .to_string(),
        Err(_) => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_read_back_as_they_are_written() {
        for text in ["0:07", "31:02", "1:04:40", "365-00:00:00"] {
            assert_eq!(length(seconds_in(text).unwrap() as u64), text);
        }
        assert_eq!(seconds_in("01:02.500"), Some(62.5));
        assert_eq!(seconds_in("Partition_Limit"), None);
    }
}
