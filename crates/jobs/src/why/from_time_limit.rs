//! The cause if a job has reached its time limit. Its CPU time tells a waiting job from a busy one.

use crate::cause::{Cause, Fix};
use crate::clock;
use crate::record::Record;
use protocol::finding::text::{cpus, span};
use protocol::sizing;
use std::time::Duration;

/// A job that keeps less than this part of one CPU busy is waiting.
const WAITING_BELOW: f64 = 0.05;
/// A job that keeps more CPUs busy than this has several threads or processes.
const PARALLEL_ABOVE: f64 = 1.5;
/// An MPI spins while it waits, so a script with one of these may be busy and still hang.
const LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "torchrun", "deepspeed"];

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Unknown,
    Waiting,
    Busy,
    /// It was busy, but it may only have spun.
    BusyOrSpinning,
}

fn busy_cpus(job: &Record) -> Option<f64> {
    let elapsed = job.elapsed.filter(|seconds| *seconds > 0)?;
    Some(job.cpu_seconds()? / elapsed as f64)
}

pub fn activity(job: &Record) -> Activity {
    let Some(busy) = busy_cpus(job) else {
        return Activity::Unknown;
    };
    if busy < WAITING_BELOW {
        return Activity::Waiting;
    }
    let may_have_a_launcher = match job.script_text.as_deref() {
        Some(script) => LAUNCHERS.iter().any(|name| script.contains(name)),
        None => busy > PARALLEL_ABOVE,
    };
    if job.has_several_tasks() || may_have_a_launcher {
        return Activity::BusyOrSpinning;
    }
    Activity::Busy
}

/// `has_its_output` says that the output was read, and that it names no other cause.
pub fn cause(job: &Record, has_its_output: bool) -> Cause {
    let mut message = String::from("it reached its time limit");
    if let Some(limit) = job.time_limit {
        message += &format!(" of {}", clock::length(limit));
    }
    let busy = cpus(busy_cpus(job).unwrap_or(0.0));
    let activity = activity(job);
    let detail = match activity {
        Activity::Waiting => return waiting(job, &message),
        Activity::Unknown if !has_its_output => {
            let doubt = "only its output can tell whether it needed more time or was stuck";
            return Cause::plain(format!("{message}; {doubt}"), None);
        }
        Activity::Unknown => "Slurm has not recorded its CPU time, so it may also have hung; see whether its output shows progress".into(),
        Activity::Busy => format!("it kept {busy} busy on average, so it was working"),
        Activity::BusyOrSpinning => format!(
            "it kept {busy} busy on average, but so do ranks that wait for each other; see whether its output shows progress"
        ),
    };
    Cause {
        details: vec![detail],
        ..Cause::plain(message, Some(more_time(job)))
    }
}

fn waiting(job: &Record, message: &str) -> Cause {
    let used = span(Duration::from_secs_f64(job.cpu_seconds().unwrap_or(0.0)));
    let cause = Cause::with_fix(
        format!("{message} while it was waiting, not computing"),
        "find out what it waited for, such as input, a lock, a download or another process",
    );
    Cause {
        details: vec![format!("it used only {used} of CPU time")],
        ..cause
    }
}

fn more_time(job: &Record) -> Fix {
    let Some(limit) = job.time_limit else {
        return Fix::plain("request more time with --time");
    };
    let time = job.ceiling.limit_time(sizing::time_after_a_timeout(limit));
    if time <= limit {
        return Fix::plain(
            "its partition allows no more time, so choose another one, or save the work and go on in a second job",
        );
    }
    Fix {
        time: Some(time),
        ..Fix::plain(&format!(
            "request more time (first try: --time={})",
            clock::length(time)
        ))
    }
}
