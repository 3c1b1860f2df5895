//! The command that runs the failed tasks of an array again, with what their fixes ask for.

use super::explanation::{Explained, Explanation};
use super::sbatch_line::{self, NewOptions};
use super::shell::quote;
use crate::cause::MoreMemory;
use crate::job_id::Tasks;
use crate::record::Record;
use crate::state::State;
use protocol::finding::Id;
use protocol::finding::text::ranges;
use protocol::policy::parse_time;
use std::collections::BTreeSet;
use std::path::Path;

/// Slurm takes a list of up to 4,096 characters, and a task needs up to 8.
const MOST_RANGES_IN_A_LIST: usize = 250;
/// A task that ran out of time gets this many times as much.
const TIME_FACTOR: u64 = 2;
const SECONDS_IN_A_MINUTE: u64 = 60;

/// A rerun is a shell command that submits the failed tasks again.
pub struct Rerun {
    pub command: String,
    /// The user has to add these to the command.
    lacks: Vec<&'static str>,
}

impl Rerun {
    pub(super) fn text(&self) -> String {
        if self.lacks.is_empty() {
            return format!("To run them again:\n{}\n", self.command);
        }
        let lacks = self.lacks.join(" and ");
        format!(
            "To run them again, add {lacks} to this:\n{}\n",
            self.command
        )
    }
}

/// Returns `None` if no task has failed. The command is to be run in `current_dir`.
pub fn rerun(
    parts: &[Explained],
    wanted: Option<&Tasks>,
    current_dir: Option<&Path>,
) -> Option<Rerun> {
    let failed: Vec<&Explained> = parts
        .iter()
        .filter(|part| has_failed(&part.explanation))
        .collect();
    let job = failed.first()?.job;
    let mut tasks: Vec<u64> = failed
        .iter()
        .flat_map(|part| part.job.tasks(wanted))
        .collect();
    tasks.sort_unstable();

    let mut lacks = Vec::new();
    lacks.extend(lacking_memory(&failed));
    let mut options = NewOptions::new(options_from_fixes(&failed));
    let old_arguments = match sbatch_line::other_arguments(job, &mut options) {
        Some(arguments) => arguments,
        None => {
            lacks.push("your other sbatch options");
            vec![script_name(job).into()]
        }
    };

    let mut command = sbatch_commands(&tasks, &options, &old_arguments).join(" && ");
    let is_in_work_dir = current_dir.is_some_and(|dir| dir.as_os_str() == job.work_dir.as_str());
    if !is_in_work_dir {
        command = format!("cd {} && {command}", quote(&job.work_dir));
    }
    Some(Rerun { command, lacks })
}

/// A task that has gone on after a fault has failed too, since its results may be incomplete.
fn has_failed(task: &Explanation) -> bool {
    task.ended_badly && !matches!(task.state, State::Running | State::Pending)
}

fn options_from_fixes(failed: &[&Explained]) -> Vec<String> {
    let mut options = Vec::new();
    if let Some(memory) = most_memory(failed) {
        options.extend(memory.options.split(' ').map(String::from));
    }
    if let Some(minutes) = longest_exceeded_limit(failed) {
        options.push(format!("--time={}", TIME_FACTOR * minutes));
    }
    let bad_nodes = bad_nodes(failed);
    if !bad_nodes.is_empty() {
        options.push(format!("--exclude={}", bad_nodes.join(",")));
    }
    options
}

fn most_memory<'a>(failed: &[&'a Explained]) -> Option<&'a MoreMemory> {
    failed
        .iter()
        .filter_map(|part| part.explanation.more_memory())
        .max()
}

/// Returns what the user has to do about memory, if sbatch's options cannot do it.
fn lacking_memory(failed: &[&Explained]) -> Option<&'static str> {
    let mut fixes = failed.iter().filter_map(|part| part.explanation.fix());
    if fixes.any(|fix| fix.is_for_the_step) {
        return Some("more memory for the srun in the script");
    }
    let ran_out = failed
        .iter()
        .any(|part| part.explanation.state == State::OutOfMemory);
    if ran_out && most_memory(failed).is_none() {
        return Some("the fix above for their memory");
    }
    None
}

/// Returns the longest time limit of the tasks that need more time, in minutes.
fn longest_exceeded_limit(failed: &[&Explained]) -> Option<u64> {
    let mut limits = Vec::new();
    for part in failed {
        let needs_time = part
            .explanation
            .fix()
            .is_some_and(|fix| fix.asks_for_more_time);
        if needs_time && let Ok(limit) = parse_time(&part.job.time_limit) {
            limits.push(limit.as_secs().div_ceil(SECONDS_IN_A_MINUTE));
        }
    }
    limits.into_iter().max()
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

fn script_name(job: &Record) -> &str {
    if job.script.is_empty() {
        return "SCRIPT";
    }
    &job.script
}

/// There are several commands if the list of tasks is too long for one.
fn sbatch_commands(tasks: &[u64], options: &NewOptions, old_arguments: &[String]) -> Vec<String> {
    let words = options.words.iter().chain(old_arguments);
    let quoted: Vec<_> = words.map(|word| quote(word)).collect();
    let arguments = quoted.join(" ");
    let list = ranges(tasks, 0);
    let task_ranges: Vec<_> = list.split(',').collect();
    let mut commands = Vec::new();
    for part in task_ranges.chunks(MOST_RANGES_IN_A_LIST) {
        let array = format!("--array={}{}", part.join(","), options.most_at_once);
        commands.push(format!("sbatch {} {arguments}", quote(&array)));
    }
    commands
}
