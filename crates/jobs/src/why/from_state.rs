//! The cause as far as Slurm's state alone tells it.

use super::from_time_limit;
use crate::cause::{Cause, Fix, MoreMemory};
use crate::evidence::Evidence;
use crate::record::{Canceller, Outcome, Record};
use crate::state::State;
use checks::workload::sbatch::Asked;
use protocol::finding::{Bytes, EXIT_REFUSED, Id};
use protocol::sizing;
use step::exit::Status;

/// A shell exits with this code if it may not run a command.
const EXIT_PERMISSION_DENIED: u8 = 126;
/// A shell exits with this code if it does not find a command.
const EXIT_NOT_FOUND: u8 = 127;
/// Before Slurm 25.11, sacct takes this off an exit code that is at least as large.
const LOST_BY_SACCT: u8 = 128;
/// Only these codes are common with 128 added: the usual fatal signals, and 255.
const COMMON_WITH_128_MORE: [u8; 10] = [4, 6, 7, 8, 9, 11, 15, 24, 25, 127];

/// `outcome` is that of `job`, or of one of its steps.
pub fn cause(outcome: &Outcome, job: &Record, evidence: &Evidence) -> Option<Cause> {
    let cause = match outcome.state {
        State::OutOfMemory => out_of_memory(job),
        State::Timeout => timed_out(job, evidence),
        State::NodeFail | State::BootFail => Cause::with_fix(
            "one of its nodes failed",
            "submit it again, and tell the admins",
        ),
        State::Preempted => Cause::with_fix(
            "it had to make room for another job",
            "submit it again, or choose a partition without preemption",
        ),
        State::Deadline => Cause::with_fix(
            "it could not finish before its --deadline",
            "submit it again with a later deadline",
        ),
        State::Cancelled => cancelled(outcome, job, evidence.canceller_name.as_deref()),
        State::Failed if job.was_rejected => Cause::with_fix(
            "Slurm rejected it, so it did not run; usually no node has what it asked for",
            "compare its request with `sinfo -o '%P %D %c %m %G'`; if you submit it again, Slurm prints its reason",
        ),
        State::Failed => failed(outcome, job, evidence.whole_output()),
        _ => return None,
    };
    Some(cause)
}

pub fn out_of_memory(job: &Record) -> Cause {
    let message = "the kernel killed a process for lack of memory";
    let asked = Asked::among(&job.sbatch_options());
    let (Some(limit), Some(request)) = (job.memory_limit(), job.memory_request(&asked, None))
    else {
        return Cause::with_fix(message, "ask for more memory with --mem").known_as(Id::OomKill);
    };
    let of_the_step = job
        .first_bad_step()
        .map_or(0, |step| step.allocated.memory_per_node());
    if (1..limit).contains(&of_the_step) {
        let fix = Fix {
            is_for_the_step: true,
            ..Fix::plain("give the srun in the script more memory")
        };
        let message = format!("{message}, at its step's limit of {}", Bytes(of_the_step));
        return Cause::plain(message, Some(fix)).known_as(Id::OomKill);
    }
    let more = job.ceiling.limit_memory(sizing::memory_after_a_kill(limit));
    if more <= limit {
        let fix =
            "no node of its partition has more memory, so use less, or choose another partition";
        return Cause::with_fix(message, fix).known_as(Id::OomKill);
    }
    let request = request.scaled(limit, more);
    let fix = Fix {
        job_memory: Some(MoreMemory {
            request,
            ends_requeues: false,
        }),
        ..Fix::plain(&format!("ask for more memory (first try: {request})"))
    };
    let cause = Cause {
        limit: Some(limit),
        ..Cause::plain(
            format!("{message}; the job had {} on each node", Bytes(limit)),
            Some(fix),
        )
    };
    cause.known_as(Id::OomKill)
}

fn timed_out(job: &Record, evidence: &Evidence) -> Cause {
    // Slurm does not record a step's own limit.
    if job.outcome.state != State::Timeout {
        return Cause::plain(
            "the step reached the time limit that its srun had set",
            None,
        );
    }
    from_time_limit::cause(job, evidence.whole_output().is_some())
}

fn cancelled(outcome: &Outcome, job: &Record, canceller_name: Option<&str>) -> Cause {
    let what = if outcome.nodes.is_empty() && !job.is_forgotten {
        "it was cancelled before it started"
    } else {
        "it was cancelled"
    };
    match job.canceller(outcome) {
        Canceller::Unknown => Cause::plain(format!("{what}; Slurm has no record of by whom"), None),
        Canceller::Owner => Cause::plain(format!("{what}, by its owner {}", job.user), None),
        Canceller::Root => Cause::with_fix(format!("{what}, by root"), "ask the admins why"),
        Canceller::OtherUser { uid } => {
            let name = canceller_name.map_or(format!("the user {uid}"), String::from);
            Cause::with_fix(format!("{what}, by {name}"), "ask them why")
        }
    }
}

fn failed(outcome: &Outcome, job: &Record, whole_output: Option<&str>) -> Cause {
    let subject = match job.outcome.state {
        State::Failed => "the program or the script",
        _ => "a program that srun had started",
    };
    let status = match outcome.status {
        None | Some(Status::SUCCESS) => {
            return Cause::plain(format!("{subject} failed"), None);
        }
        Some(status) => status,
    };
    let mut message = format!("{subject} {}", status.words());
    let mut fix = None;
    if let Some(signal) = known_signal(status) {
        message += &format!(": {}", signal.meaning);
        fix = Some(Fix::plain(signal.fix));
    } else if status == Status::Code(EXIT_REFUSED) && whole_output.is_none() {
        message += ", which may mean that the checks refused a step";
    } else if status == Status::Code(EXIT_PERMISSION_DENIED) {
        message += ", which usually means: permission denied";
    } else if status == Status::Code(EXIT_NOT_FOUND) {
        message += ", which usually means: command not found";
    }
    if outcome.may_lack_128
        && let Some(other) = other_reading(status)
    {
        message += &other;
    }
    Cause::plain(message, fix)
}

struct KnownSignal {
    meaning: &'static str,
    fix: &'static str,
}

fn known_signal(status: Status) -> Option<KnownSignal> {
    if status.is_one_of(&["ILL"]) {
        return Some(KnownSignal {
            meaning: "an instruction that this CPU lacks",
            fix: "build the program for these nodes, or choose nodes with --constraint",
        });
    }
    if status.is_one_of(&["XCPU"]) {
        return Some(KnownSignal {
            meaning: "it used up its limit on CPU time",
            fix: "run `ulimit -t unlimited` before you submit it",
        });
    }
    if status.is_one_of(&["XFSZ"]) {
        return Some(KnownSignal {
            meaning: "a file grew past the limit on file size",
            fix: "run `ulimit -f unlimited` before you submit it",
        });
    }
    if status.is_a_crash() {
        return Some(KnownSignal {
            meaning: "a crash",
            fix: "run it under gdb or valgrind, or with `ulimit -c unlimited` for a core file",
        });
    }
    None
}

/// Returns a sentence on the larger code that sacct's code may stand for.
fn other_reading(status: Status) -> Option<String> {
    let Status::Code(code) = status else {
        return None;
    };
    if !COMMON_WITH_128_MORE.contains(&code) {
        return None;
    }
    let larger = Status::Code(code + LOST_BY_SACCT).words();
    Some(format!(
        ". Or it {larger}: before Slurm 25.11, sacct shows that as {code} too"
    ))
}
