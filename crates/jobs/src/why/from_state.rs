//! The cause as far as Slurm's state alone tells it.

use crate::cause::{Cause, Fix};
use crate::evidence::Evidence;
use crate::record::{Canceller, Outcome, Record};
use crate::state::State;
use protocol::finding::EXIT_REFUSED;
use step::exit::Status;

const MORE_TIME: &str = "request more time with --time; if it may have hung, add --preflight-stall=20m to find out sooner";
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
        State::OutOfMemory => with_fix(
            "the kernel killed a process for lack of memory",
            "use less memory, or request more",
        ),
        State::Timeout => timed_out(job, evidence.whole_output()),
        State::NodeFail | State::BootFail => with_fix(
            "one of its nodes failed",
            "submit it again, and tell the admins",
        ),
        State::Preempted => with_fix(
            "it had to make room for another job",
            "submit it again, or choose a partition without preemption",
        ),
        State::Deadline => with_fix(
            "it could not finish before its --deadline",
            "submit it again with a later deadline",
        ),
        State::Cancelled => cancelled(outcome, job, evidence.canceller_name.as_deref()),
        State::Failed => failed(outcome, evidence.whole_output()),
        _ => return None,
    };
    Some(cause)
}

fn with_fix(message: impl Into<String>, fix: &str) -> Cause {
    Cause::plain(message, Some(Fix::plain(fix)))
}

fn timed_out(job: &Record, whole_output: Option<&str>) -> Cause {
    // Slurm does not record a step's own limit.
    if job.outcome.state != State::Timeout {
        return Cause::plain(
            "the step reached the time limit that its srun had set",
            None,
        );
    }
    let message = format!("it reached its time limit of {}", job.time_limit);
    if whole_output.is_none() {
        let doubt = "only its output can tell whether it needed more time or was stuck";
        return Cause::plain(format!("{message}; {doubt}"), None);
    }
    let fix = Fix {
        asks_for_more_time: true,
        ..Fix::plain(MORE_TIME)
    };
    Cause::plain(message, Some(fix))
}

fn cancelled(outcome: &Outcome, job: &Record, canceller_name: Option<&str>) -> Cause {
    let what = if outcome.nodes.is_empty() {
        "it was cancelled before it started"
    } else {
        "it was cancelled"
    };
    match job.canceller(outcome) {
        Canceller::Unknown => Cause::plain(format!("{what}; Slurm has no record of by whom"), None),
        Canceller::Owner => Cause::plain(format!("{what}, by its owner {}", job.user), None),
        Canceller::Root => with_fix(format!("{what}, by root"), "ask the admins why"),
        Canceller::OtherUser { uid } => {
            let name = canceller_name.map_or(format!("the user {uid}"), String::from);
            with_fix(format!("{what}, by {name}"), "ask them why")
        }
    }
}

fn failed(outcome: &Outcome, whole_output: Option<&str>) -> Cause {
    let read_the_end = whole_output.map(|path| Fix::plain(&format!("read the end of {path}")));
    let status = match outcome.status {
        None | Some(Status::SUCCESS) => {
            return Cause::plain("the program or the script failed", read_the_end);
        }
        Some(status) => status,
    };
    let mut message = format!("the program or the script {}", status.words());
    let mut fix = read_the_end;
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
