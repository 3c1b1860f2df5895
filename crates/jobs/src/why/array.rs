//! One summary for the tasks of an array.

use super::explanation::{Explained, Explanation, printable_text};
use super::rerun::rerun;
use crate::cause::Cause;
use crate::job_id::Tasks;
use protocol::finding::text::{count, ranges};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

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
    let mut lines = vec![headline(array, parts, wanted, &groups)];
    let (shown, others) = groups.split_at(groups.len().min(MOST_GROUPS));
    for group in shown {
        lines.extend(group.lines());
    }
    let other_tasks = tasks_in(others);
    if other_tasks > 0 {
        lines.push(format!("  {} had other causes", count(other_tasks, "task")));
    }
    if let Some(largest) = groups.first() {
        lines.push(format!(
            "  for the details of one task, run `slurm-preflight why {}`",
            largest.example.job
        ));
    }
    let mut text = printable_text(&lines);
    if let Some(rerun) = rerun(parts, wanted, current_dir) {
        text += &rerun.text();
    }
    text
}

fn headline(array: &str, parts: &[Explained], wanted: Option<&Tasks>, groups: &[Group]) -> String {
    // The states are listed in the order of their names.
    let mut tasks_by_state: BTreeMap<&str, usize> = BTreeMap::new();
    for part in parts {
        let state = part.explanation.state.name();
        *tasks_by_state.entry(state).or_default() += part.job.tasks(wanted).len();
    }
    let all: usize = tasks_by_state.values().sum();
    let states: Vec<_> = tasks_by_state
        .iter()
        .map(|(state, tasks)| format!("{tasks} {state}"))
        .collect();
    format!(
        "array {array} has {}, and {} ended badly: {}",
        count(all, "task"),
        tasks_in(groups),
        states.join(", ")
    )
}

/// The largest group comes first.
fn groups_by_cause<'a>(parts: &'a [Explained], wanted: Option<&Tasks>) -> Vec<Group<'a>> {
    let mut by_cause: BTreeMap<String, Group> = BTreeMap::new();
    for Explained { job, explanation } in parts {
        let Some(cause) = &explanation.cause else {
            continue;
        };
        let group = by_cause.entry(group_name(cause)).or_insert(Group {
            tasks: Vec::new(),
            example: explanation,
        });
        group.tasks.extend(job.tasks(wanted));
        if explanation.more_memory() > group.example.more_memory() {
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

fn group_name(cause: &Cause) -> String {
    match cause.id {
        Some(id) => id.to_string(),
        None => cause.message.clone(),
    }
}

fn tasks_in(groups: &[Group]) -> usize {
    groups.iter().map(|group| group.tasks.len()).sum()
}

impl Group<'_> {
    fn lines(&self) -> Vec<String> {
        let Some(cause) = &self.example.cause else {
            return Vec::new();
        };
        let what = match cause.id {
            Some(id) => format!("{id}, as in {}: {}", self.example.job, cause.message),
            None => cause.message.clone(),
        };
        let how_many = count(self.tasks.len(), "task");
        let mut lines = vec![format!(
            "  {how_many} ({}): {what}",
            short_list(&self.tasks)
        )];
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
