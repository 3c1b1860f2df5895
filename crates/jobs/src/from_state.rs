//! The cause as far as Slurm's state alone tells it.

use crate::job_history::Cause;
use crate::record::{Outcome, Record};
use crate::slurm::ask;
use protocol::finding::EXIT_REFUSED;
use step::exit::Status;

pub const MORE_TIME: &str = "request more time with --time; if it may have hung, add --preflight-stall=20m to find out sooner";

/// `output` is where the job's output is, if all of it was read and it had nothing of ours that explains this.
pub fn cause(outcome: &Outcome, job: &Record, output: Option<&str>) -> Option<Cause> {
    let with_fix = |message: &str, fix: &str| Cause::plain(message, fix.to_owned());
    Some(match &*outcome.state {
        "OUT_OF_MEMORY" => with_fix(
            "the kernel killed a process for lack of memory",
            "use less memory, or request more",
        ),
        // Slurm does not record a step's own limit.
        "TIMEOUT" if job.outcome.state != "TIMEOUT" => Cause::plain(
            "the step reached the time limit that its srun had set",
            None,
        ),
        "TIMEOUT" => {
            let message = format!("it reached its time limit of {}", job.time_limit);
            match output {
                Some(_) => with_fix(&message, MORE_TIME),
                None => Cause::plain(
                    message + "; only its output can tell whether it needed more time or was stuck",
                    None,
                ),
            }
        }
        "NODE_FAIL" | "BOOT_FAIL" => with_fix(
            "one of its nodes failed",
            "submit it again, and tell the admins",
        ),
        "PREEMPTED" => with_fix(
            "it had to make room for another job",
            "submit it again, or choose a partition without preemption",
        ),
        "DEADLINE" => with_fix(
            "it could not finish before its --deadline",
            "submit it again with a later deadline",
        ),
        "CANCELLED" => cancelled(outcome, job),
        "FAILED" => failed(outcome, output),
        _ => return None,
    })
}

fn cancelled(outcome: &Outcome, job: &Record) -> Cause {
    let what = if outcome.nodes.is_empty() {
        "it was cancelled before it started"
    } else {
        "it was cancelled"
    };
    match outcome.cancelled_by {
        None => Cause::plain(format!("{what}; Slurm has no record of by whom"), None),
        Some(uid) if Some(uid) == job.uid => {
            Cause::plain(format!("{what}, by its owner {}", job.user), None)
        }
        Some(0) => Cause::plain(format!("{what}, by root"), "ask the admins why".to_owned()),
        Some(uid) => {
            let name = ask("id", ["-nu", &uid.to_string()]).unwrap_or(format!("the user {uid}"));
            Cause::plain(
                format!("{what}, by {}", name.trim()),
                "ask them why".to_owned(),
            )
        }
    }
}

fn failed(outcome: &Outcome, output: Option<&str>) -> Cause {
    let read = output.map(|path| format!("read the end of {path}"));
    let Some(status) = outcome.status.filter(|status| *status != Status::SUCCESS) else {
        return Cause::plain("the program or the script failed", read);
    };
    let (meaning, fix) = match (status.signal_name(), status) {
        (Some("ILL"), _) => (
            ": an instruction that this CPU lacks",
            Some("build the program for these nodes, or choose nodes with --constraint".into()),
        ),
        (Some("XCPU"), _) => (
            ": it used up its limit on CPU time",
            Some("run `ulimit -t unlimited` before you submit it".into()),
        ),
        (Some("XFSZ"), _) => (
            ": a file grew past the limit on file size",
            Some("run `ulimit -f unlimited` before you submit it".into()),
        ),
        _ if status.is_a_crash() => (
            ": a crash",
            Some(
                "run it under gdb or valgrind, or with `ulimit -c unlimited` for a core file"
                    .into(),
            ),
        ),
        (_, Status::Code(EXIT_REFUSED)) if output.is_none() => {
            (", which may mean that the checks refused a step", None)
        }
        (_, Status::Code(126)) => (", which usually means: permission denied", read),
        (_, Status::Code(127)) => (", which usually means: command not found", read),
        _ => ("", read),
    };
    let doubt = other_reading(status)
        .filter(|_| outcome.may_lack_128)
        .unwrap_or_default();
    Cause::plain(
        format!(
            "the program or the script {}{meaning}{doubt}",
            status.words()
        ),
        fix,
    )
}

/// Only where the larger code is a common one.
fn other_reading(status: Status) -> Option<String> {
    let Status::Code(code @ (4 | 6..=9 | 11 | 15 | 24 | 25 | 127)) = status else {
        return None;
    };
    let larger = Status::Code(code + 128).words();
    Some(format!(
        ". Or it {larger}: before Slurm 25.11, sacct shows that as {code} too"
    ))
}
