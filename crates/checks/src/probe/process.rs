//! This process: its CPUs, its user namespace and its place in a step.

use super::cgroup;
use crate::files::{Reading, Root, Unreadable};
use crate::workload::Env;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

const STATUS: &str = "/proc/self/status";
const MOST_ANCESTORS: usize = 16;

pub fn in_initial_user_namespace(root: &Root) -> Option<bool> {
    let map = root.read("/proc/self/uid_map").ok()?;
    // The initial namespace maps every user to itself.
    Some(map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// Whether this is one of several tasks of a step, although its environment no longer says so.
pub fn lost_step_environment(root: &Root, env: &Env) -> bool {
    !env.places_a_task() && (has_sibling_tasks(root) || is_child_of_a_task(root))
}

fn has_sibling_tasks(root: &Root) -> bool {
    let Some(location) = cgroup::locate(root).ok().and_then(|found| found.unified) else {
        return false;
    };
    let Some((step, task)) = location.path.split_once("/user/task_") else {
        return false;
    };
    if !step.contains("/step_") {
        return false;
    }
    let is_task = |name: &&String| {
        name.strip_prefix("task_")
            .is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let names = location
        .mount
        .dir
        .subdir(&format!("{step}/user"))
        .and_then(|dir| dir.subdir_names());
    task.starts_with(|c| matches!(c, '1'..='9'))
        || names.unwrap_or_default().iter().filter(is_task).count() > 1
}

/// A container's launcher keeps the variables that it withholds from its child.
fn is_child_of_a_task(root: &Root) -> bool {
    let mut ancestors = std::iter::successors(Some("self".to_owned()), |pid| parent_of(root, pid))
        .skip(1)
        .take(MOST_ANCESTORS);
    let tasks = ancestors.find_map(|pid| tasks_in_step_of(root, &pid));
    tasks.is_some_and(|tasks| tasks > 1)
}

fn parent_of(root: &Root, pid: &str) -> Option<String> {
    let status = root.read(format!("/proc/{pid}/status")).ok()?;
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    Some(parent.trim().to_owned())
}

fn tasks_in_step_of(root: &Root, pid: &str) -> Option<u32> {
    let environment = root.read(format!("/proc/{pid}/environ")).ok()?;
    environment
        .split('\0')
        .filter_map(|entry| entry.strip_prefix("SLURM_STEP_NUM_TASKS="))
        .find_map(|tasks| tasks.parse().ok())
}

/// One value from /proc/self/status.
pub fn status_field(root: &Root, key: &str) -> Reading<String> {
    let status = root.read(STATUS)?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    value
        .map(|value| value.trim().into())
        .ok_or_else(|| Unreadable::new(STATUS, format!("it has no {key}")))
}

/// The CPUs on which any thread of the process may run.
pub fn allowed_cpus(root: &Root) -> Reading<Vec<u64>> {
    // OpenMP may have bound each thread of a running process to one CPU.
    let threads = match root.process() {
        Some(_) => root
            .list("/proc/self/task")?
            .iter()
            .flat_map(|thread| thread.parse())
            .collect(),
        None => vec![0],
    };
    let sets: Vec<_> = threads
        .into_iter()
        .flat_map(|thread| sched_getaffinity(Pid::from_raw(thread)))
        .collect();
    if root.is_live() && !sets.is_empty() {
        let is_allowed = |cpu: &usize| sets.iter().any(|set| set.is_set(*cpu) == Ok(true));
        let allowed = (0..CpuSet::count()).filter(is_allowed);
        return Ok(allowed.map(|cpu| cpu as u64).collect());
    }
    let list = status_field(root, "Cpus_allowed_list")?;
    cgroup::parse_cpu_list(&list).ok_or_else(|| Unreadable::malformed(STATUS, &list))
}
