//! A summary for people: what was requested beside what was used, with bars.

use super::run::End;
use super::summary::{Summary, Use};
use crate::clock;
use protocol::finding::Bytes;
use protocol::finding::text::{count, excerpt, list, printable};

const BAR_LENGTH: usize = 20;
const UNKNOWN: &str = "-";

/// This is what the reader's terminal can show.
#[derive(Clone, Copy)]
pub struct Style {
    pub has_utf8: bool,
    pub has_colour: bool,
}

pub fn memory(bytes: u64) -> String {
    Bytes(bytes).to_string()
}

pub fn or_unknown<T>(figure: Option<T>, words: impl Fn(T) -> String) -> String {
    figure.map_or(UNKNOWN.into(), words)
}

pub fn text(summary: &Summary, style: Style) -> String {
    let mut lines = vec![printable(&headline(summary))];
    let has_several = summary.runs_shown > 1;
    let is_running =
        summary.runs.contains_key(&End::Running) && !summary.runs.contains_key(&End::Completed);
    let used = if is_running { "so far" } else { "used" };
    let headings: &[&str] = if has_several {
        &["requested", "median", "largest"]
    } else {
        &["requested", used]
    };
    lines.push(cells(
        "",
        headings.iter().map(|heading| heading.to_string()),
    ));

    let as_number = |figure: u64| figure as f64;
    let requested_cpus = or_unknown(summary.cpus.requested, |cpus| format!("{cpus:.0}"));
    let rows = [
        Row::of("memory", &summary.memory, memory, as_number),
        Row::of("time", &summary.time, clock::length, as_number),
        Row {
            requested: requested_cpus,
            ..Row::of(
                "CPUs",
                &summary.cpus,
                |cpus| format!("{cpus:.1}"),
                |cpus| cpus,
            )
        },
    ];
    lines.extend(rows.into_iter().map(|row| row.text(has_several, style)));
    lines.extend(
        summary
            .notes
            .iter()
            .map(|note| format!("  {}", printable(note))),
    );
    lines.extend(advice(summary));
    lines.join("\n") + "\n"
}

fn headline(summary: &Summary) -> String {
    let total: usize = summary.runs.values().sum();
    let (subject, noun) = match (summary.is_an_array, summary.jobs.len()) {
        (true, _) => ("array", "task"),
        (false, 1) => ("job", "job"),
        (false, _) => ("jobs", "job"),
    };
    let mut ends = Vec::new();
    for (end, &runs) in &summary.runs {
        let words = match end {
            End::Completed => "completed",
            End::OutOfMemory => "ran out of memory",
            End::TimedOut => "timed out",
            End::Failed => "did not succeed",
            End::Running => "running",
            End::Pending => "pending",
        };
        ends.push(match (total, ends.is_empty()) {
            (1, _) => words.into(),
            (_, true) => format!("{} {words}", count(runs, noun)),
            (_, false) => format!("{runs} {words}"),
        });
    }
    format!(
        "{subject} {} ({}): {}",
        list(&summary.jobs),
        excerpt(&summary.name),
        ends.join(", ")
    )
}

/// The `#SBATCH` line comes last, where it is easy to find.
fn advice(summary: &Summary) -> Vec<String> {
    let Some(next) = &summary.next else {
        let has_failures = summary
            .runs
            .keys()
            .any(|end| matches!(end, End::OutOfMemory | End::TimedOut | End::Failed));
        let mut line = String::from("Only a run that has completed shows what is needed.");
        if has_failures && let Some(job) = summary.jobs.last() {
            line += &format!(" `slurm-preflight why {}` says what to try.", excerpt(job));
        }
        return vec![line];
    };
    let mut lines = Vec::new();
    if let Some(command) = &summary.update_pending {
        lines.extend([
            "To resize the tasks that are still pending:".into(),
            format!("  {command}"),
        ]);
    }
    let is_about_right =
        summary.memory.is_about_right && summary.time.is_about_right && next.cpus.is_none();
    lines.push(
        if is_about_right {
            "The request is about right:"
        } else {
            "Next time:"
        }
        .into(),
    );
    lines.push(format!("  #SBATCH {}", next.options));
    lines
}

struct Row {
    label: &'static str,
    requested: String,
    median: String,
    largest: String,
    /// The largest run has used this part of the request.
    share: Option<f64>,
    is_about_right: bool,
}

impl Row {
    fn of<T: Copy>(
        label: &'static str,
        used: &Use<T>,
        words: impl Fn(T) -> String,
        number: impl Fn(T) -> f64,
    ) -> Self {
        let mut share = None;
        if let (Some(largest), Some(requested)) = (used.largest, used.requested) {
            share = Some(number(largest) / number(requested).max(1.0));
        }
        Self {
            label,
            requested: or_unknown(used.requested, &words),
            median: or_unknown(used.median, &words),
            largest: or_unknown(used.largest, &words),
            share,
            is_about_right: used.is_about_right,
        }
    }

    fn text(self, has_several: bool, style: Style) -> String {
        let mut figures = vec![self.requested];
        if has_several {
            figures.push(self.median);
        }
        figures.push(self.largest);
        let mut line = cells(self.label, figures);
        if let Some(share) = self.share {
            line += &format!("  {} {:3.0}%", bar(share, style), share * 100.0);
        }
        if self.is_about_right {
            line += "  about right";
        }
        line
    }
}

fn cells(label: &str, figures: impl IntoIterator<Item = String>) -> String {
    let figures: Vec<String> = figures
        .into_iter()
        .map(|figure| format!("{figure:>10}"))
        .collect();
    format!("  {label:<6} {}", figures.join(" "))
}

fn bar(share: f64, style: Style) -> String {
    let (full, empty) = if style.has_utf8 {
        ("█", "░")
    } else {
        ("#", ".")
    };
    let length = ((share * BAR_LENGTH as f64).round() as usize).min(BAR_LENGTH);
    let mut used = full.repeat(length);
    if style.has_colour {
        used = format!("\x1b[36m{used}\x1b[0m");
    }
    used + &empty.repeat(BAR_LENGTH - length)
}
