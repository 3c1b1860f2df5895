//! Finds and reads our lines in slurmd's log.

use protocol::report::logfmt::MARKER;

#[derive(Debug, PartialEq)]
pub enum Parsed<'a> {
    Foreign,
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
    let (mut rest, mut fields) = (line[start + "preflight: ".len()..].trim_end(), Vec::new());
    while let Some((key, after)) = rest.split_once('=') {
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => match unquote(quoted) {
                Some(both) => both,
                None => break,
            },
            None if key == "msg" => break,
            None => after
                .split_once(' ')
                .map_or((after.into(), ""), |(value, after)| (value.into(), after)),
        };
        fields.push((key, value));
        if key == "msg" {
            return Parsed::Ours { prefix, fields };
        }
        rest = after.trim_start();
    }
    Parsed::CutOff
}

/// Slurm quotes users' text in its own messages, and such a quote must not pass for our line. Ours follow
/// only a file name from grep, a host from pdsh or clush, a time, syslog's tag and Slurm's bracketed fields.
fn is_log_prefix(prefix: &str) -> bool {
    let mut rest = without_host(prefix);
    if let Some((before, after)) = rest.split_once(": ") {
        // The time may be in brackets, but no field of Slurm's comes before the tag.
        let tag = before.rsplit(' ').next().unwrap_or_default();
        let time_and_host = before.strip_suffix(tag).unwrap_or_default();
        if !tag.starts_with("slurm") && !tag.ends_with(']')
            || time_and_host.matches('[').count() > 1
            || time_and_host.ends_with("] ")
        {
            return false;
        }
        rest = after
            .split_once(": ")
            .filter(|(tag, _)| is_repeated_tag(tag))
            .map_or(after, |(_, rest)| rest);
    } else if let Some((file, _)) = rest
        .split_once('[')
        .filter(|(file, _)| file.ends_with(':') && !file.contains(' '))
    {
        rest = &rest[file.len()..];
    }
    for _ in 0..2 {
        let field = rest
            .strip_prefix('[')
            .and_then(|inside| inside.split_once("] "));
        rest = field
            .filter(|(inside, _)| !inside.contains([']', '[']))
            .map_or(rest, |(_, after)| after);
    }
    rest.is_empty() || rest.ends_with(':') && !rest.contains(' ')
}

/// Slurm 26.05 tags its lines `[7.0][812]`. The journal cannot parse that, and leaves it in the message.
fn is_repeated_tag(tag: &str) -> bool {
    let fields = tag
        .strip_prefix('[')
        .and_then(|tag| tag.strip_suffix(']')?.split_once("]["));
    tag == "slurmstepd"
        || fields
            .is_some_and(|(step, pid)| !step.contains([']', '[']) && pid.parse::<u32>().is_ok())
}

/// pdsh and clush put `HOST: ` in front.
fn without_host(prefix: &str) -> &str {
    let is_host = |host: &str| {
        !["error", "debug", "fatal"].contains(&host)
            && host
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    prefix
        .split_once(": ")
        .filter(|(host, _)| is_host(host))
        .map_or(prefix, |(_, rest)| rest)
}

/// The time in what precedes our line: Slurm's, in brackets, or the journal's, before the host.
pub fn time_of(prefix: &str) -> &str {
    let prefix = without_host(prefix);
    match prefix
        .split_once('[')
        .filter(|(before, _)| !before.contains(' '))
    {
        Some((_, after)) => after
            .split(']')
            .next()
            .filter(|time| time.contains(':') || prefix.contains(": "))
            .unwrap_or_default()
            .trim(),
        None => {
            let end_of_tag = prefix
                .find('[')
                .into_iter()
                .chain(prefix.find(": "))
                .min()
                .unwrap_or(0);
            prefix[..end_of_tag]
                .rsplitn(3, ' ')
                .nth(2)
                .unwrap_or_default()
        }
    }
}

fn unquote(text: &str) -> Option<(String, &str)> {
    let (mut value, mut chars) = (String::new(), text.chars());
    loop {
        match chars.next()? {
            '"' => return Some((value, chars.as_str())),
            '\\' => value.push(chars.next()?),
            c => value.push(c),
        }
    }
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
