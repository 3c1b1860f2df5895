//! Small pieces of wording, and the guard that keeps other people's text harmless.

use std::fmt::Write;
use std::time::Duration;

/// Longer text is cut, so that a report always fits a pipe and a log line.
const LONGEST_LINE: usize = 900;
const LONGEST_VALUE: usize = 120;
const LONGEST_LIST: usize = 16;

/// Returns `text` as one line, with whatever could move a cursor or reorder text spelled out.
pub fn printable(text: &str) -> String {
    escape(text, LONGEST_LINE)
}

/// Makes a value from outside short and harmless enough to be part of a message.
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
        if is_unprintable(c) {
            let _ = write!(out, "{}", c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

pub fn is_unprintable(c: char) -> bool {
    c.is_control() || reorders_text(c)
}

/// These are Unicode's marks of direction, its line separators, and the byte order mark.
fn reorders_text(c: char) -> bool {
    matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

/// Writes a number with its noun: `1 port`, `2 ports`.
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// Writes `a, b, c`. The tail of a long list is only counted.
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let first_items = items.by_ref().take(LONGEST_LIST);
    let shown: Vec<_> = first_items.map(|item| item.to_string()).collect();
    let shown = shown.join(", ");
    let more = items.count();
    if shown.is_empty() {
        return "none".into();
    }
    if more == 0 {
        return shown;
    }
    format!("{shown} and {more} more")
}

/// Writes a number with at most two decimals, and none that are zero.
pub fn decimal(value: f64) -> String {
    let hundredths = (value * 100.0).round() as u64;
    let whole = hundredths / 100;
    let part = hundredths % 100;
    if part == 0 {
        return whole.to_string();
    }
    if part.is_multiple_of(10) {
        return format!("{whole}.{}", part / 10);
    }
    format!("{whole}.{part:02}")
}

/// Writes a length of time: `45 s`, `20 min`, `3 h 5 min`.
pub fn span(time: Duration) -> String {
    let seconds = time.as_secs();
    if seconds < 120 {
        return format!("{seconds} s");
    }
    let hours = seconds / 3600;
    let minutes = seconds / 60 % 60;
    if hours == 0 {
        return format!("{minutes} min");
    }
    if minutes == 0 {
        return format!("{hours} h");
    }
    format!("{hours} h {minutes} min")
}

/// Writes an amount of CPUs: `0.5 CPU`, `2 CPUs`.
pub fn cpus(amount: f64) -> String {
    // An amount that is printed as 1 takes the singular.
    let plural = if amount > 1.005 { "s" } else { "" };
    format!("{} CPU{plural}", decimal(amount))
}

/// Writes sorted numbers as runs, such as `0-3,8`. Each number is padded with zeros to `width`.
pub fn ranges(numbers: &[u64], width: usize) -> String {
    let mut texts = Vec::new();
    for run in numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
        match run {
            [first, .., last] => texts.push(format!("{first:0width$}-{last:0width$}")),
            [only] => texts.push(format!("{only:0width$}")),
            [] => {}
        }
    }
    texts.join(",")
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
