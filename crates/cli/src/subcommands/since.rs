//! The value of `--since`: a length of time before now, or a date.

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, Zoned};
use protocol::finding::text::excerpt;

pub fn parse(text: &str) -> Result<Timestamp, String> {
    parse_at(text, &Zoned::now()).ok_or_else(|| {
        format!(
            "'{}' is no time in the past; write it like 90m, 1h, 7d, 2026-03-01 or 2026-03-01T14:30",
            excerpt(text)
        )
    })
}

fn parse_at(text: &str, now: &Zoned) -> Option<Timestamp> {
    let text = text.trim();
    let time = match text.to_ascii_lowercase().parse::<Span>() {
        // To sacct, `14:30:00` is a time of day, and as a length it would mean something else.
        Ok(_) if text.contains(':') => return None,
        // `7d` and `7d ago` mean the same.
        Ok(span) => now.checked_sub(span.abs()).ok()?.timestamp(),
        Err(_) => date(text, now.time_zone())?,
    };
    if time > now.timestamp() {
        return None;
    }
    Some(time)
}

/// A date without an offset is in local time, as Slurm's are.
fn date(text: &str, zone: &TimeZone) -> Option<Timestamp> {
    if let Ok(time) = text.parse() {
        return Some(time);
    }
    zone.to_timestamp(text.parse::<DateTime>().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_or_a_local_date_in_the_past_is_taken() {
        let now: Zoned = "2026-03-08T12:00+01:00[+01:00]".parse().unwrap();
        for typed in [
            "7d",
            " 7 Days ",
            "1w",
            "168h",
            "7d ago",
            "2026-03-01T12:00",
            "2026-03-01 12:00:00",
            "2026-03-01T11:00Z",
        ] {
            let time = parse_at(typed, &now).map(|time| time.to_string());
            assert_eq!(time.as_deref(), Some("2026-03-01T11:00:00Z"), "{typed}");
        }
        assert!(parse_at("2026-03-01", &now).is_some());
        for wrong in ["", "7", "soon", "14:30:00", "2026-13-01", "2027-01-01"] {
            assert_eq!(parse_at(wrong, &now), None, "{wrong}");
        }
    }
}
