//! The processes in the step's cgroup: how they are found, awaited and killed.

use super::cgroup::{JOB, Memory, STEP, read_text};
use super::counters::is_populated;
use super::handle::Task;
use crate::os::{Outside, cgroup_of};
use nix::fcntl::OFlag;
use nix::poll::PollFlags;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use step::kernel_log::kills::is_within;
use step::signs::complaints;
use step::signs::tasks::task_number;
use sys::Dir;

const MOST_TASKS_LISTED: usize = 33;
const MOST_THREADS: usize = 8192;
const MOST_ROUNDS_OF_KILLING: u32 = 32;
const DEEPEST_CGROUP: u32 = 16;
/// This path starts at the job's cgroup.
const PROCESSES_OUTSIDE: &str = "../system/cgroup.procs";

impl Memory {
    /// Returns the N of the `task_N` that the task is in.
    pub fn task_number_of(&self, task: &Task) -> Option<u32> {
        task_number(&cgroup_of(task.pid)?, self.step_cgroup())
    }

    /// Returns `None` if the process is gone.
    pub fn has_process(&self, pid: i32) -> Option<bool> {
        Some(is_within(&cgroup_of(pid)?, self.step_cgroup()))
    }

    pub fn is_another_steps(&self, pid: i32) -> bool {
        if !self.shares_the_kernels_pids {
            return false;
        }
        let Some(cgroup) = cgroup_of(pid) else {
            return false;
        };
        cgroup.contains("/step_") && !is_within(&cgroup, self.step_cgroup())
    }

    /// Lists the step's threads. It lists none for a step with more tasks than an inspection has time for.
    pub fn threads(&self) -> Vec<i32> {
        let step = &self.levels[STEP].dir;
        let tasks = step.subdir_names().unwrap_or_default();
        let mut threads = Vec::new();
        if tasks.len() > MOST_TASKS_LISTED {
            return threads;
        }
        for task in tasks {
            let list = read_text(step, &format!("{task}/cgroup.threads"));
            for thread in list.lines().flat_map(str::parse) {
                threads.push(thread);
                if threads.len() == MOST_THREADS {
                    return threads;
                }
            }
        }
        threads
    }

    /// Says whether the job has a numbered step on this node.
    pub fn job_has_a_step(&self) -> bool {
        let is_a_step = |name: &String| {
            name.strip_prefix("step_")
                .is_some_and(|number| number.parse::<u32>().is_ok())
        };
        self.levels[JOB]
            .dir
            .subdir_names()
            .is_ok_and(|names| names.iter().any(is_a_step))
    }

    /// Opens the cgroup in which slurmstepds start, beside all jobs, and the mounts of the node's init.
    pub fn open_outside(&self) -> io::Result<Outside> {
        let job = &self.levels[JOB].dir;
        // A process of another pid namespace is listed as 0.
        if !self.shares_the_kernels_pids
            && read_text(job, PROCESSES_OUTSIDE)
                .lines()
                .any(|pid| pid == "0")
        {
            return Err(io::Error::other(complaints::IN_THE_JOBS_PID_NAMESPACE));
        }
        Ok(Outside {
            cgroup: job.file_with(PROCESSES_OUTSIDE, OFlag::O_WRONLY)?,
            mounts: File::open("/proc/1/ns/mnt")?,
        })
    }

    pub fn await_no_process(&self, timeout: Duration) {
        let Ok(events) = self.levels[STEP].dir.file("cgroup.events") else {
            return;
        };
        let until = Instant::now() + timeout;
        while is_populated(&events) {
            if !sys::wait_for(events.as_fd(), PollFlags::POLLPRI, until) {
                return;
            }
        }
    }

    /// Has the kernel kill all the step's processes, and returns whether that has worked.
    pub fn kill_at_once(&self) -> bool {
        let Some(mut switch) = self.kill_switch.as_ref() else {
            return false;
        };
        switch.write_all(b"1").is_ok()
    }

    /// This is the way before Linux 5.14. A process can fork between the listing and the signal, hence the rounds.
    pub fn kill_one_by_one(&self) {
        let mut killed = Vec::new();
        for _ in 0..MOST_ROUNDS_OF_KILLING {
            let before = killed.len();
            kill_listed(&self.levels[STEP].dir, &mut killed, 0);
            if killed.len() == before {
                break;
            }
        }
    }
}

/// Kills the processes in and below a cgroup that are not in `killed` yet, which it keeps in order.
fn kill_listed(dir: &Dir, killed: &mut Vec<i32>, depth: u32) {
    let listed = read_text(dir, "cgroup.procs");
    for pid in listed.lines().flat_map(str::parse::<i32>) {
        // A process of another pid namespace is listed as 0, which kill would take for our own group.
        if pid <= 1 {
            continue;
        }
        if let Err(place) = killed.binary_search(&pid) {
            killed.insert(place, pid);
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
    for name in dir.subdir_names().unwrap_or_default() {
        if depth < DEEPEST_CGROUP
            && let Ok(child) = dir.subdir(&name)
        {
            kill_listed(&child, killed, depth + 1);
        }
    }
}
