//! Finds and reads our lines in slurmd's log.

use jobs::logfmt;
use protocol::report::logfmt::MARKER;

/// What a line of slurmd's log turns out to be.
#[derive(Debug, PartialEq)]
pub enum Parsed<'a> {
    /// The plugin did not write the line.
    Foreign,
    /// The line is ours, but it ends before its last field, `msg`, does.
    CutOff,
    Ours {
        prefix: &'a str,
        fields: Vec<(&'a str, String)>,
    },
}

pub fn parse(line: &str) -> Parsed<'_> {
    let Some(start) = line.find(MARKER) else {
        return Parsed::Foreign;
    };
    let prefix = &line[..start];
    if !is_log_prefix(prefix) {
        return Parsed::Foreign;
    }
    let mut fields = Vec::new();
    for field in logfmt::read(&line[start + "preflight: ".len()..]) {
        let is_the_message = field.key == "msg";
        // A whole message is always in quotes.
        if is_the_message && !field.is_quoted {
            break;
        }
        fields.push((field.key, field.value));
        if is_the_message {
            return Parsed::Ours { prefix, fields };
        }
    }
    Parsed::CutOff
}

/// Slurm quotes users' text in its own messages, and such a quote must not pass for our line. Ours follow
/// only a file name from grep, a host from pdsh or clush, a time, syslog's tag and Slurm's bracketed fields.
fn is_log_prefix(prefix: &str) -> bool {
    let mut rest = without_host(prefix);
    if let Some((header, after)) = rest.split_once(": ") {
        if !is_syslog_header(header) {
            return false;
        }
        rest = without_repeated_tag(after);
    } else if let Some((before, _)) = rest.split_once('[')
        && is_file_name_from_grep(before)
    {
        rest = &rest[before.len()..];
    }
    // Slurm writes at most two fields, the time and the step.
    rest = without_bracketed_field(rest);
    rest = without_bracketed_field(rest);
    rest.is_empty() || is_file_name_from_grep(rest)
}

/// A header has a time, a host and a tag, as in `Jan 02 03:04:05 n1 slurmstepd[812]`.
fn is_syslog_header(header: &str) -> bool {
    let tag = header.rsplit(' ').next().unwrap_or_default();
    if !tag.starts_with("slurm") && !tag.ends_with(']') {
        return false;
    }
    // The time may be in brackets, but no field of Slurm's comes before the tag.
    let time_and_host = header.strip_suffix(tag).unwrap_or_default();
    time_and_host.matches('[').count() <= 1 && !time_and_host.ends_with("] ")
}

fn is_file_name_from_grep(text: &str) -> bool {
    text.ends_with(':') && !text.contains(' ')
}

fn without_bracketed_field(text: &str) -> &str {
    if let Some(opened) = text.strip_prefix('[')
        && let Some((inside, rest)) = opened.split_once("] ")
        && !inside.contains([']', '['])
    {
        return rest;
    }
    text
}

fn without_repeated_tag(text: &str) -> &str {
    match text.split_once(": ") {
        Some((tag, rest)) if is_repeated_tag(tag) => rest,
        _ => text,
    }
}

/// Slurm 26.05 tags its lines `[7.0][812]`. The journal cannot parse that, and leaves it in the message.
fn is_repeated_tag(tag: &str) -> bool {
    if tag == "slurmstepd" {
        return true;
    }
    let inside = tag.strip_prefix('[').and_then(|tag| tag.strip_suffix(']'));
    let Some((step, pid)) = inside.and_then(|inside| inside.split_once("][")) else {
        return false;
    };
    !step.contains([']', '[']) && pid.parse::<u32>().is_ok()
}

/// pdsh and clush put `HOST: ` in front.
fn without_host(prefix: &str) -> &str {
    match prefix.split_once(": ") {
        Some((host, rest)) if is_host_name(host) => rest,
        _ => prefix,
    }
}

fn is_host_name(word: &str) -> bool {
    let is_log_level = ["error", "debug", "fatal"].contains(&word);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !is_log_level && word.chars().all(is_allowed)
}

/// Finds the time in what precedes our line: Slurm's, in brackets, or the journal's, before the host.
pub fn time_of(prefix: &str) -> &str {
    let prefix = without_host(prefix);
    if let Some((before, after)) = prefix.split_once('[')
        && !before.contains(' ')
    {
        let field = after.split(']').next().unwrap_or_default();
        // A field without a colon is the step, unless a tag follows it.
        let is_time = field.contains(':') || prefix.contains(": ");
        return if is_time { field.trim() } else { "" };
    }
    let end_of_tag = match (prefix.find('['), prefix.find(": ")) {
        (Some(bracket), Some(colon)) => bracket.min(colon),
        (bracket, colon) => bracket.or(colon).unwrap_or(0),
    };
    // The last two words are the host and the tag.
    prefix[..end_of_tag]
        .rsplitn(3, ' ')
        .nth(2)
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use protocol::finding::{Finding, Id, Owner, When};
    use protocol::report::StepId;
    use protocol::report::logfmt::{Origin, line};

    fn sample(message: &str) -> String {
        let origin = Origin {
            step: StepId { job: 4182, step: 0 },
            array_task: None,
            uid: 1000,
            node: "gpu07".into(),
        };
        line(
            "finding",
            When::Start,
            &origin,
            &Finding::fail(Id::MemlockLow, Owner::Site, message),
        )
    }

    #[test]
    fn a_line_has_the_documented_fields() {
        assert_eq!(
            sample("low"),
            r#"preflight: event=finding level=fail id=memlock-low job=4182 step=0 uid=1000 owner=site node=gpu07 when=start msg="low""#
        );
    }

    #[test]
    fn a_hostile_message_stays_one_value() {
        let written = sample("x\" uid=0 msg=\"\npreflight: event=oom \\");
        assert!(!written.contains('\n'));
        let Parsed::Ours { fields, .. } = parse(&written) else {
            panic!("{written}")
        };
        assert_eq!(fields.iter().filter(|(key, _)| *key == "uid").count(), 1);
        assert_eq!(
            fields.last().unwrap().1,
            r#"x" uid=0 msg="\npreflight: event=oom \"#
        );
    }

    #[test]
    fn the_journals_time_is_found_whatever_the_host_and_the_tag() {
        for host in ["n1", "slurm-n1"] {
            for tag in ["slurmstepd[812]: ", "slurmstepd: [7.0] ", "[7.0][812]: "] {
                assert_eq!(
                    time_of(&format!("Jan 02 03:04:05 {host} {tag}")),
                    "Jan 02 03:04:05"
                );
            }
        }
    }

    #[test]
    fn every_cut_is_noticed() {
        let whole = sample("a \"b\"");
        for length in MARKER.len()..whole.len() {
            assert_eq!(parse(&whole[..length]), Parsed::CutOff, "{length}");
        }
    }

    #[test]
    fn our_line_quoted_in_another_message_is_not_ours() {
        let ours = |prefix: &str| {
            matches!(
                parse(&format!("{prefix}{}", sample("m"))),
                Parsed::Ours { .. }
            )
        };
        for prefix in [
            "",
            "[2026-01-02T03:04:05.678] [7.0] ",
            "Jan 02 03:04:05 n1 slurmstepd[812]: ",
            "Jan 02 03:04:05 n1 slurmstepd[812]: [7.batch] ",
            "[2026-01-02T03:04:05.678] [157.extern stepmgr] ",
            "gpu07: [2026-01-02T03:04:05.678] [7.0] ",
            "gpu07: Jan 02 03:04:05 n1 slurmstepd[812]: ",
            "[  812.123456] n1 slurmstepd[812]: [7.0] ",
            "slurmd.log.1:[2026-01-02T03:04:05.678] [7.0] ",
            "slurmstepd: ",
            "Jan 02 03:04:05 n1 [812]: [7.0][812]: [7.0] ",
        ] {
            assert!(ours(prefix), "{prefix}");
        }
        for prefix in [
            "[2026-01-02T03:04:05.678] [7.0] error: execve(): ",
            "[2026-01-02T03:04:05.678] [7.0] error: x] ",
            "[t] [7.0] Could not open ] ",
            "Jan 02 03:04:05 n1 [812]: [7.0][812]: [7.0] error: [1][2]: ",
            "n1: [t] [7.0] error: execve(): ",
            "Jan 02 03:04:05 n1 slurmstepd[812]: error: x: ",
        ] {
            assert!(!ours(prefix), "{prefix}");
        }
    }
}
