//! Decides whether far more threads than CPUs have wanted to run for a minute.
//!
//! Looks are up to 100 s apart, so two that each find a crowd may have met two short bursts. But the kernel
//! counts how long each thread has been runnable, and that tells what the same threads did in between.

use super::threads::Thread;
use protocol::finding::text::{count, excerpt, span};
use protocol::finding::{Finding, Id, Owner, Subject};
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const LONG: Duration = Duration::from_secs(60);
/// Tests cannot wait for a minute.
pub const LONG_IN_A_TEST: Duration = Duration::from_secs(3);
const THREADS_FOR_EACH_CPU: usize = 4;
/// This many threads stand for all, since the notes must stay small.
const MOST_FOLLOWED: usize = 64;

/// Returns how many runnable threads are too many. Whoever starts more tasks than CPUs has asked for that.
pub fn too_many(cpus: usize, tasks: u32) -> usize {
    THREADS_FOR_EACH_CPU * cpus.max(tasks as usize).max(1)
}

/// What one look has seen.
pub struct Look<'a> {
    /// This is the time since 1970.
    pub now: Duration,
    pub runnable: &'a [Thread],
    pub too_many: usize,
    /// This reads a thread's counter. It gives `None` if the thread has gone, or if the kernel keeps none.
    pub time_runnable: &'a dyn Fn(Thread) -> Option<Duration>,
}

/// A crowd that has lasted.
#[derive(Debug, PartialEq)]
pub struct Lasting {
    pub threads: usize,
    pub time: Duration,
}

/// What the looks so far have seen.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Crowding {
    crowd: Option<Crowd>,
    /// The user has heard of too many threads, from this rule or from a variable.
    pub is_told: bool,
}

/// The threads that were runnable at one look.
#[derive(Debug, Serialize, Deserialize)]
struct Crowd {
    since: Duration,
    threads: usize,
    followed: Vec<Followed>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Followed {
    #[serde(flatten)]
    thread: Thread,
    /// Its counter, when the crowd was first seen.
    #[serde(rename = "ms")]
    milliseconds: u64,
}

impl Crowding {
    pub fn forget(&mut self) {
        self.crowd = None;
    }

    /// Takes one look, and returns the crowd once it has lasted for `long`.
    pub fn update(&mut self, look: &Look, long: Duration) -> Option<Lasting> {
        if look.runnable.len() < look.too_many {
            self.forget();
            return None;
        }
        let Some(crowd) = &self.crowd else {
            self.crowd = Some(Crowd::of(look));
            return None;
        };
        let time = look.now.saturating_sub(crowd.since);
        // A busy thread still sleeps now and then, at a barrier or for a file.
        let most_of_the_time = time * 3 / 4;
        if crowd.runnable_for(most_of_the_time, look) < look.too_many {
            self.crowd = Some(Crowd::of(look));
            return None;
        }
        let threads = crowd.runnable_for(most_of_the_time.max(long), look);
        if threads < look.too_many {
            return None;
        }
        Some(Lasting { threads, time })
    }
}

impl Crowd {
    fn of(look: &Look) -> Self {
        let stride = look.runnable.len().div_ceil(MOST_FOLLOWED);
        let mut followed = Vec::new();
        for &thread in look.runnable.iter().step_by(stride) {
            // A thread without a counter stays in the sample, and never counts.
            let time = (look.time_runnable)(thread);
            let milliseconds = time.map_or(u64::MAX, |time| time.as_millis() as u64);
            followed.push(Followed {
                thread,
                milliseconds,
            });
        }
        Self {
            since: look.now,
            threads: look.runnable.len(),
            followed,
        }
    }

    /// Estimates how many of its threads have been runnable for at least `least` since it was first seen.
    fn runnable_for(&self, least: Duration, look: &Look) -> usize {
        let mut busy = 0;
        for followed in &self.followed {
            let before = Duration::from_millis(followed.milliseconds);
            let now = (look.time_runnable)(followed.thread).unwrap_or_default();
            if now.saturating_sub(before) >= least {
                busy += 1;
            }
        }
        // A few busy threads that happen to be in the sample say nothing about the others.
        if busy < self.followed.len() / 2 {
            return busy;
        }
        self.threads * busy / self.followed.len().max(1)
    }
}

/// `cpus` and `tasks` are the step's on this node.
pub fn finding(crowd: &Lasting, program: &str, cpus: usize, tasks: u32) -> Finding {
    let message = format!(
        "{} has had {} busy threads or workers on {} for {}",
        excerpt(program),
        crowd.threads,
        count(cpus, "CPU"),
        span(crowd.time)
    );
    let fitting = (cpus / tasks.max(1) as usize).max(1);
    let each = if tasks > 1 { " in each task" } else { "" };
    Finding::warn(Id::CpuAffinity, Owner::Job, message)
        .cause("they mostly wait for a CPU; many programs start one for each CPU of the node, and not of the job")
        .fix(format!("set the program's number of threads or workers to {fitting}{each}"))
        .about(Subject::aspect("busy threads"))
        .figure("cpus", cpus)
        .figure("threads", crowd.threads)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ops::Range;

    /// These are the ages in seconds at which a step is inspected.
    const LOOKS: [u64; 14] = [5, 10, 15, 20, 30, 40, 50, 60, 70, 170, 270, 370, 470, 570];

    /// Returns the age at which the step is warned. `is_busy` takes a thread's number and a second.
    fn warned_at(threads: u32, cpus: usize, is_busy: impl Fn(u32, u64) -> bool) -> Option<u64> {
        let mut crowding = Crowding::default();
        for age in LOOKS {
            let runnable: Vec<_> = (0..threads)
                .filter(|tid| is_busy(*tid, age))
                .map(|tid| Thread { pid: 1, tid })
                .collect();
            let time_runnable = |thread: Thread| {
                let seconds = (0..age).filter(|second| is_busy(thread.tid, *second));
                Some(Duration::from_secs(seconds.count() as u64))
            };
            let look = Look {
                now: Duration::from_secs(age),
                runnable: &runnable,
                too_many: too_many(cpus, 1),
                time_runnable: &time_runnable,
            };
            if crowding.update(&look, LONG).is_some() {
                return Some(age);
            }
            crowding = serde_json::from_str(&serde_json::to_string(&crowding).unwrap()).unwrap();
        }
        None
    }

    #[test]
    fn four_busy_threads_for_each_cpu_are_warned_of_after_a_minute() {
        assert_eq!(warned_at(36, 1, |_, _| true), Some(70));
        assert_eq!(warned_at(512, 128, |_, _| true), Some(70));
        assert_eq!(warned_at(511, 128, |_, _| true), None);
        assert_eq!(warned_at(36, 1, |_, second| second > 200), Some(370));
        assert_eq!(warned_at(36, 1, |_, second| second % 10 != 3), Some(170));
    }

    #[test]
    fn idle_threads_never_count() {
        assert_eq!(warned_at(1000, 1, |tid, _| tid < 3), None);
    }

    #[test]
    fn make_with_about_as_many_jobs_as_cpus_is_left_alone() {
        let twelve_compilers = |tid: u32, second: u64| u64::from(tid / 12) == second / 90;
        assert_eq!(warned_at(120, 8, twelve_compilers), None);
    }

    #[test]
    fn bursts_are_left_alone_even_if_every_look_meets_one() {
        let around_each_look =
            |tid, second: u64| tid == 0 || (second > 100 && (55..85).contains(&(second % 100)));
        assert_eq!(warned_at(500, 1, around_each_look), None);
        let at_each_look = |_, second| LOOKS.contains(&second);
        assert_eq!(warned_at(500, 1, at_each_look), None);
        let during = |seconds: Range<u64>| move |_, second| seconds.contains(&second);
        assert_eq!(warned_at(500, 1, during(0..59)), None);
    }

    #[test]
    fn a_kernel_without_the_counters_gives_no_warning() {
        let mut crowding = Crowding::default();
        for age in LOOKS {
            let look = Look {
                now: Duration::from_secs(age),
                runnable: &[Thread { pid: 1, tid: 1 }; 36],
                too_many: too_many(1, 1),
                time_runnable: &|_| None,
            };
            assert_eq!(crowding.update(&look, LONG), None);
        }
    }

    #[test]
    fn tasks_that_share_a_cpu_on_purpose_are_no_crowd() {
        assert!(too_many(2, 32) > 32);
    }
}
