//! One summary for the tasks of an array.

use super::explanation::{Explained, Explanation, printable_text};
use super::rerun::reruns;
use crate::errors::without_label;
use crate::job_id::Tasks;
use protocol::finding::text::{count, excerpt, ranges};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

/// Each takes up to three lines, and the summary has to fit one screen.
const MOST_GROUPS: usize = 5;
/// A list of tasks is cut at the first comma after this many characters.
const LONGEST_LIST: usize = 60;

/// A group has the tasks with the same cause.
struct Group<'a> {
    tasks: Vec<u64>,
    /// Of the tasks that need more memory, the example is the one that needs most.
    example: &'a Explanation,
}

/// Sums up the `wanted` tasks of `array`. It ends with a command that reruns the failed ones from `current_dir`.
pub fn summary(
    array: &str,
    parts: &[Explained],
    wanted: Option<&Tasks>,
    current_dir: Option<&Path>,
) -> String {
    let groups = groups_by_cause(parts, wanted);
    let mut lines = vec![headline(array, parts, wanted)];
    let (shown, others) = groups.split_at(groups.len().min(MOST_GROUPS));
    for group in shown {
        lines.extend(group.lines());
    }
    let other_tasks = tasks_in(others);
    if other_tasks > 0 {
        lines.push(format!("  {} had other causes", count(other_tasks, "task")));
    }
    lines.extend(outputs_read(parts));
    if let Some(largest) = groups.iter().find(|group| group.example.cause.is_some()) {
        lines.push(format!(
            "  for the details of one task, run `slurm-preflight why {}`",
            largest.example.job
        ));
    }
    printable_text(&lines) + &reruns(parts, wanted, current_dir).text()
}

fn outputs_read(parts: &[Explained]) -> Option<String> {
    let started = parts.iter().filter(|part| part.job.has_started()).count();
    let read = parts
        .iter()
        .filter(|part| part.explanation.output.is_some())
        .count();
    if started == 0 {
        return None;
    }
    let mut line = format!("  outputs read: {read} of {started}");
    if parts.iter().any(|part| part.explanation.is_unread) {
        line += "; there was no time for more, so ask about fewer tasks to read the rest";
    }
    Some(line)
}

fn headline(array: &str, parts: &[Explained], wanted: Option<&Tasks>) -> String {
    // The states are listed in the order of their names.
    let mut tasks_by_state: BTreeMap<&str, usize> = BTreeMap::new();
    for part in parts {
        let state = part.explanation.state.name();
        *tasks_by_state.entry(state).or_default() += part.job.tasks(wanted).len();
    }
    let all: usize = tasks_by_state.values().sum();
    let bad = parts.iter().filter(|part| part.explanation.ended_badly);
    let bad_tasks: usize = bad.map(|part| part.job.tasks(wanted).len()).sum();
    let states: Vec<_> = tasks_by_state
        .iter()
        .map(|(state, tasks)| format!("{tasks} {state}"))
        .collect();
    format!(
        "array {array} has {}, and {} ended badly: {}",
        count(all, "task"),
        bad_tasks,
        states.join(", ")
    )
}

/// The largest group comes first.
fn groups_by_cause<'a>(parts: &'a [Explained], wanted: Option<&Tasks>) -> Vec<Group<'a>> {
    let mut by_cause: BTreeMap<String, Group> = BTreeMap::new();
    for Explained { job, explanation } in parts {
        let Some(name) = group_name(explanation) else {
            continue;
        };
        let group = by_cause.entry(name).or_insert(Group {
            tasks: Vec::new(),
            example: explanation,
        });
        group.tasks.extend(job.tasks(wanted));
        if explanation.figures.next_memory > group.example.figures.next_memory {
            group.example = explanation;
        }
    }
    let mut groups: Vec<_> = by_cause.into_values().collect();
    for group in &mut groups {
        group.tasks.sort_unstable();
    }
    groups.sort_by_key(|group| Reverse(group.tasks.len()));
    groups
}

fn group_name(explanation: &Explanation) -> Option<String> {
    if let Some(pending) = &explanation.pending {
        return Some(pending.reason.clone());
    }
    let cause = explanation.cause.as_ref()?;
    let id = cause.id.map(|id| id.name());
    if let Some(line) = &explanation.main_line_of_error {
        return Some(format!(
            "{id:?} {} {}",
            cause.message,
            without_paths_and_numbers(line)
        ));
    }
    if explanation.is_unread {
        return Some(format!("unread {}", cause.message));
    }
    Some(id.unwrap_or(&cause.message).into())
}

/// Tasks with the same error differ in the names of their files, and in their numbers.
fn without_paths_and_numbers(line: &str) -> String {
    let is_a_name = |word: &str| {
        let inside = word.trim_matches(|c: char| !c.is_alphanumeric() && c != '/');
        inside.contains(['/', '.']) || inside.contains(|c: char| c.is_ascii_digit())
    };
    let words = without_label(line).split_whitespace();
    // The first word may be an exception's name with its module, as in `numpy.AxisError:`.
    let kept = words
        .enumerate()
        .filter(|(place, word)| (*place == 0 && word.contains("Error")) || !is_a_name(word));
    kept.map(|(_, word)| word).collect::<Vec<_>>().join(" ")
}

fn tasks_in(groups: &[Group]) -> usize {
    groups.iter().map(|group| group.tasks.len()).sum()
}

impl Group<'_> {
    fn lines(&self) -> Vec<String> {
        let example = self.example;
        let tasks = format!(
            "{} ({})",
            count(self.tasks.len(), "task"),
            short_list(&self.tasks)
        );
        let Some(cause) = &example.cause else {
            let fix = example.pending.iter().flat_map(|pending| &pending.fix);
            let first = format!("  {tasks} pending: {}", example.summary());
            return [first]
                .into_iter()
                .chain(fix.map(|fix| format!("    fix: {fix}")))
                .collect();
        };
        let mut what = match cause.id {
            Some(id) => format!("{id}, as in {}: {}", example.job, cause.message),
            None => cause.message.clone(),
        };
        if example.is_unread {
            what += "; their outputs were not read";
        }
        let mut lines = vec![format!("  {tasks}: {what}")];
        if let (Some(quote), Some(main_line)) = (&example.error, &example.main_line_of_error) {
            let mut quoted = quote.lines.iter().zip(quote.text_lines());
            let main = quoted.find(|(line, _)| line.text == *main_line);
            lines.extend(main.map(|(_, text)| format!("    {text}")));
        } else if let Some(last) = example
            .endings
            .first()
            .and_then(|quote| quote.text_lines().pop())
        {
            lines.push(format!(
                "    no error was found; the last line is {}",
                excerpt(&last)
            ));
        }
        if let Some(fix) = &cause.fix {
            lines.push(format!("    fix: {}", fix.text));
        }
        lines
    }
}

fn short_list(tasks: &[u64]) -> String {
    let list = ranges(tasks, 0);
    for (place, _) in list.match_indices(',') {
        if place > LONGEST_LIST {
            return format!("{},...", &list[..place]);
        }
    }
    list
}
