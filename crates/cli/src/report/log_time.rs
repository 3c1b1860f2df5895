//! Reads the times that Slurm, syslog and the journal put in front of a line.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

const MONTHS: [&str; 12] = [
    "Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec",
];
/// A smaller number of seconds counts from the start of a machine or a program, and not from 1970.
const EARLIEST_UNIX_TIME: i64 = 1_000_000_000;
/// The machine that wrote a line may be in a zone that is ahead of ours.
const MOST_SECONDS_AHEAD: i64 = 24 * 3600;

/// Returns `None` if the text names no moment. A time without a zone is in that of `now`.
pub fn parse(text: &str, now: &Zoned) -> Option<Timestamp> {
    let words: Vec<_> = text.split_whitespace().collect();
    match words[..] {
        [word] => iso(word, now.time_zone()).or_else(|| unix(word)),
        // This is `journalctl -o short-full`. The short name of any other zone is ambiguous.
        [_weekday, date, time, zone] if date.contains('-') => {
            let offset = if zone == "UTC" { "Z" } else { "" };
            iso(&format!("{date}T{time}{offset}"), now.time_zone())
        }
        [month, day, time, ..] => without_year(month, day, time, now),
        _ => None,
    }
}

fn iso(word: &str, zone: &TimeZone) -> Option<Timestamp> {
    let (_date, time) = word.split_once('T')?;
    if time.contains(['Z', '+', '-']) {
        return word.parse().ok();
    }
    zone.to_timestamp(word.parse::<DateTime>().ok()?).ok()
}

fn unix(word: &str) -> Option<Timestamp> {
    let seconds = word.split('.').next()?.parse().ok()?;
    if seconds < EARLIEST_UNIX_TIME {
        return None;
    }
    Timestamp::from_second(seconds).ok()
}

/// The year is the latest in which that day is not in the future.
fn without_year(month: &str, day: &str, time: &str, now: &Zoned) -> Option<Timestamp> {
    // grep may have put a file's name in front of the month.
    let month = MONTHS.iter().position(|name| month.ends_with(name))? as i8 + 1;
    let day = day.parse().ok()?;
    let time: Time = time.parse().ok()?;
    let latest = now.timestamp().as_second() + MOST_SECONDS_AHEAD;
    for year in [now.year() + 1, now.year(), now.year() - 1] {
        if let Ok(date) = Date::new(year, month, day)
            && let Ok(moment) = now.time_zone().to_timestamp(date.to_datetime(time))
            && moment.as_second() <= latest
        {
            return Some(moment);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_gives_the_same_moment_also_across_the_new_year() {
        let now: Zoned = "2027-01-02T12:00+01:00[+01:00]".parse().unwrap();
        let expected: Timestamp = "2026-12-05T06:35:30Z".parse().unwrap();
        for text in [
            "2026-12-05T07:35:30.621",
            "2026-12-05T07:35:30",
            "2026-12-05T08:35:30.621+02:00",
            "2026-12-05T01:35:30-0500",
            "Dec 05 07:35:30",
            "Dec  5 07:35:30.621000",
            "messages.1:Dec  5 07:35:30",
            "Dec 05 07:35:30.621000  812 slurmstepd 0x7f00",
            "Sat 2026-12-05 07:35:30 CET",
            "Sat 2026-12-05 06:35:30 UTC",
            &format!("{}.621000", expected.as_second()),
        ] {
            let seconds = parse(text, &now).map(|time| time.as_second());
            assert_eq!(seconds, Some(expected.as_second()), "{text}");
        }
        for text in ["", "81.250000", "Dez 05 07:35:30", "Feb 30 07:35:30", "T"] {
            assert_eq!(parse(text, &now), None, "{text}");
        }
    }
}
