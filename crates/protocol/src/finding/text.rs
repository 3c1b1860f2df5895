//! Small pieces of wording, and the guard that keeps other people's text harmless.

use std::fmt::Write;
use std::time::Duration;

/// Longer text is cut, so that a report always fits a pipe and a log line.
const LONGEST_LINE: usize = 900;
const LONGEST_VALUE: usize = 120;
const LONGEST_LIST: usize = 16;

/// One line, with whatever could move a cursor or reorder text spelled out.
pub fn printable(text: &str) -> String {
    escape(text, LONGEST_LINE)
}

/// A value from outside, as part of a message.
pub fn excerpt(text: &str) -> String {
    escape(text, LONGEST_VALUE)
}

fn escape(text: &str, longest: usize) -> String {
    let mut out = String::with_capacity(text.len().min(longest));
    for c in text.chars() {
        if out.len() >= longest {
            out.push_str("...");
            break;
        }
        let reorders = matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}');
        if c.is_control() || reorders {
            let _ = write!(out, "{}", c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// `1 port`, `2 ports`.
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// `a, b, c`, with the tail of a long list counted.
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items
        .by_ref()
        .take(LONGEST_LIST)
        .map(|item| item.to_string())
        .collect();
    match (shown.join(", "), items.count()) {
        (shown, _) if shown.is_empty() => "none".into(),
        (shown, 0) => shown,
        (shown, more) => format!("{shown} and {more} more"),
    }
}

/// A number with at most two decimals, and none that are zero.
pub fn decimal(value: f64) -> String {
    let hundredths = (value * 100.0).round() as u64;
    match (hundredths / 100, hundredths % 100) {
        (whole, 0) => whole.to_string(),
        (whole, part) if part % 10 == 0 => format!("{whole}.{}", part / 10),
        (whole, part) => format!("{whole}.{part:02}"),
    }
}

/// `45 s`, `20 min`, `3 h 5 min`.
pub fn span(time: Duration) -> String {
    match (
        time.as_secs(),
        time.as_secs() / 3600,
        time.as_secs() / 60 % 60,
    ) {
        (seconds @ ..120, ..) => format!("{seconds} s"),
        (_, 0, minutes) => format!("{minutes} min"),
        (_, hours, 0) => format!("{hours} h"),
        (_, hours, minutes) => format!("{hours} h {minutes} min"),
    }
}

/// `0.5 CPU`, `2 CPUs`.
pub fn cpus(amount: f64) -> String {
    format!(
        "{} CPU{}",
        decimal(amount),
        if amount > 1.005 { "s" } else { "" }
    )
}

/// Sorted numbers as runs: `0-3,8`, each padded with zeros to `width`.
pub fn ranges(numbers: &[u64], width: usize) -> String {
    let runs = numbers
        .chunk_by(|a, b| a.checked_add(1) == Some(*b))
        .map(|run| match run {
            [first, .., last] => format!("{first:0width$}-{last:0width$}"),
            _ => format!("{:0width$}", run[0]),
        });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(
            printable("a\n\x1b[2J%s\u{202e}é"),
            r"a\n\u{1b}[2J%s\u{202e}é"
        );
    }

    #[test]
    fn a_huge_value_is_cut() {
        assert_eq!(excerpt(&"x".repeat(1 << 20)).len(), LONGEST_VALUE + 3);
    }

    #[test]
    fn numbers_read_naturally() {
        assert_eq!(
            [cpus(0.5), cpus(1.0), cpus(2.25)],
            ["0.5 CPU", "1 CPU", "2.25 CPUs"]
        );
        assert_eq!(ranges(&[1, 2, 3, 9], 2), "01-03,09");
    }
}
