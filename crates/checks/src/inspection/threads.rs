//! Reads which of a step's threads want a CPU, and for how long each has wanted one.

use super::census::{Census, Process, entries_of, read};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::time::Duration;

/// This bounds the cost of a step with very large idle pools.
const MOST_READ: usize = 4096;

/// The names are short in the notes, which must stay small.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Thread {
    #[serde(rename = "p")]
    pub pid: u32,
    #[serde(rename = "t")]
    pub tid: u32,
}

/// Counts the runnable threads of all jobs. One small file tells that, and so spares most looks the rest.
pub fn runnable_on_the_node() -> Option<usize> {
    let load = read("/proc/loadavg")?;
    let (runnable, _all) = load.split(' ').nth(3)?.split_once('/')?;
    runnable.parse().ok()
}

/// Lists the threads that are on a CPU or wait for one at this moment.
pub fn runnable(census: &Census) -> Vec<Thread> {
    let mut runnable = Vec::new();
    let mut room = MOST_READ;
    for process in &census.processes {
        let pid = process.pid;
        if process.threads == 1 {
            if process.is_runnable() {
                runnable.push(Thread { pid, tid: pid });
            }
            continue;
        }
        for thread in threads_of(process).take(room) {
            room -= 1;
            if is_runnable(thread) {
                runnable.push(thread);
            }
        }
    }
    runnable
}

fn threads_of(process: &Process) -> impl Iterator<Item = Thread> {
    let pid = process.pid;
    entries_of(format!("/proc/{pid}/task")).filter_map(move |entry| {
        let tid = entry.file_name().to_str()?.parse().ok()?;
        Some(Thread { pid, tid })
    })
}

fn is_runnable(Thread { pid, tid }: Thread) -> bool {
    let stat = read(format!("/proc/{pid}/task/{tid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ")
        .is_some_and(|(_, after_name)| after_name.starts_with('R'))
}

/// Returns how long the thread has been on a CPU or waited for one, in its whole life.
pub fn time_runnable(Thread { pid, tid }: Thread) -> Option<Duration> {
    let counters = read(format!("/proc/{pid}/task/{tid}/schedstat"))?;
    let mut nanoseconds = counters.split(' ');
    let running = Duration::from_nanos(nanoseconds.next()?.parse().ok()?);
    let waiting = Duration::from_nanos(nanoseconds.next()?.parse().ok()?);
    Some(running + waiting)
}

/// Adds the CPUs on which these threads may run.
pub fn add_cpus(cpus: &mut BTreeSet<usize>, tids: impl Iterator<Item = u32>) {
    let mut last = None;
    for tid in tids {
        let Ok(allowed) = sched_getaffinity(Pid::from_raw(tid as i32)) else {
            continue;
        };
        if last == Some(allowed) {
            continue;
        }
        last = Some(allowed);
        cpus.extend((0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)));
    }
}
