//! How to run the failed tasks of an array again, each with what its own fix asks for.

use super::explanation::{Explained, Explanation};
use super::sbatch_line::{self, NewOptions};
use crate::clock;
use crate::job_id::Tasks;
use crate::shell::quote;
use crate::state::State;
use protocol::finding::Id;
use protocol::finding::text::ranges;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Slurm takes a list of up to 4,096 characters, and a task needs up to 8.
const MOST_RANGES_IN_A_LIST: usize = 250;
/// Longer lines would fill the screen, so only JSON has them.
const LONGEST_TEXT: usize = 600;

/// These say how to submit the failed tasks again.
#[derive(Default)]
pub struct Reruns {
    /// Each has the options for one sbatch.
    pub options: Vec<String>,
    /// There are commands only if they are certain to run what the user has submitted.
    pub commands: Vec<String>,
    /// Some tasks need a fix that no option of sbatch gives them.
    need_a_fix_first: bool,
}

impl Reruns {
    pub(super) fn text(&self) -> String {
        if self.options.is_empty() {
            return String::new();
        }
        let mut heading = String::from("To run them again");
        if self.need_a_fix_first {
            heading += " after you have mended them";
        }
        let mut lines = self.commands.join("\n");
        if self.commands.is_empty() {
            heading += ", add these options to your own sbatch command, just before the script";
            if self.options.len() > 1 {
                heading += ". Each line is for one sbatch";
            }
            lines = self.options.join("\n");
        }
        if lines.len() > LONGEST_TEXT {
            return "The list of tasks to run again is long. `--format json` has it, in `rerun` and `rerun_options`.\n".into();
        }
        format!("{heading}:\n{lines}\n")
    }
}

/// Tasks that need the same kinds of option are submitted together.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Needs {
    memory: bool,
    time: bool,
}

/// The commands are to be run in `current_dir`.
pub fn reruns(parts: &[Explained], wanted: Option<&Tasks>, current_dir: Option<&Path>) -> Reruns {
    let mut by_needs: BTreeMap<Needs, Vec<&Explained>> = BTreeMap::new();
    let mut reruns = Reruns::default();
    for part in parts.iter().filter(|part| has_failed(&part.explanation)) {
        let figures = &part.explanation.figures;
        let needs = Needs {
            memory: figures.next_memory.is_some(),
            time: figures.next_time_limit.is_some(),
        };
        reruns.need_a_fix_first |= !needs.memory && !needs.time && needs_a_fix(&part.explanation);
        by_needs.entry(needs).or_default().push(part);
    }
    for failed in by_needs.values() {
        add_rerun(&mut reruns, failed, wanted, current_dir);
    }
    reruns
}

/// A task that has gone on after a fault has failed too, since its results may be incomplete.
fn has_failed(task: &Explanation) -> bool {
    task.ended_badly && !matches!(task.state, State::Running | State::Pending)
}

fn needs_a_fix(task: &Explanation) -> bool {
    let was_only_interrupted = matches!(
        task.state,
        State::Cancelled | State::NodeFail | State::BootFail | State::Preempted
    );
    !was_only_interrupted && !task.fix().is_some_and(|fix| fix.excludes_the_nodes)
}

fn add_rerun(
    reruns: &mut Reruns,
    failed: &[&Explained],
    wanted: Option<&Tasks>,
    current_dir: Option<&Path>,
) {
    let job = failed[0].job;
    let mut tasks: Vec<u64> = failed
        .iter()
        .flat_map(|part| part.job.tasks(wanted))
        .collect();
    tasks.sort_unstable();
    let mut new = NewOptions::new(options_from_fixes(failed));
    new.inherit_from(job);
    let old_arguments = sbatch_line::other_arguments(job, &new);
    let mut change_directory = String::new();
    if current_dir.is_none_or(|dir| dir.as_os_str() != job.work_dir.as_str()) {
        change_directory = format!("cd {} && ", quote(&job.work_dir));
    }

    let list = ranges(&tasks, 0);
    let task_ranges: Vec<_> = list.split(',').collect();
    for part in task_ranges.chunks(MOST_RANGES_IN_A_LIST) {
        let array = format!("--array={}{}", part.join(","), new.most_at_once);
        let options = quoted([&array].into_iter().chain(&new.words));
        if let Some(arguments) = &old_arguments {
            let command = format!("{change_directory}sbatch {options} {}", quoted(arguments));
            reruns.commands.push(command);
        }
        reruns.options.push(options);
    }
}

fn quoted<'a>(words: impl IntoIterator<Item = &'a String>) -> String {
    let words: Vec<String> = words.into_iter().map(|word| quote(word)).collect();
    words.join(" ")
}

fn options_from_fixes(failed: &[&Explained]) -> Vec<String> {
    let tasks = || failed.iter().map(|part| &part.explanation);
    let mut options = Vec::new();
    let most_memory = tasks()
        .filter_map(Explanation::more_memory)
        .max_by_key(|more| more.request.bytes);
    if let Some(more) = most_memory {
        options.push(more.request.to_string());
        if more.ends_requeues {
            options.push("--oom-requeue=0".into());
        }
    }
    if let Some(seconds) = tasks()
        .filter_map(|task| task.figures.next_time_limit)
        .max()
    {
        options.push(format!("--time={}", clock::length(seconds)));
    }
    let bad_nodes = bad_nodes(failed);
    if !bad_nodes.is_empty() {
        options.push(format!("--exclude={}", bad_nodes.join(",")));
    }
    options
}

/// Returns the host lists that the fixes say to avoid, sorted and each once.
fn bad_nodes<'a>(failed: &[&'a Explained]) -> Vec<&'a str> {
    let mut nodes = BTreeSet::new();
    for cause in failed
        .iter()
        .filter_map(|part| part.explanation.cause.as_ref())
    {
        let excludes = cause.fix.as_ref().is_some_and(|fix| fix.excludes_the_nodes);
        if excludes && cause.id != Some(Id::OomKill) {
            nodes.insert(cause.nodes.as_str());
        }
    }
    nodes.into_iter().collect()
}
