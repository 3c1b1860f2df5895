//! How a task has ended, and the words for that.

use crate::facts::Step;
use crate::kernel_log::crashes::{Crash, Kind};
use crate::prelude::*;
use protocol::finding::text::excerpt;
use protocol::finding::{Bytes, EXIT_REFUSED, Finding, Id, KIB, MIB, Owner};

/// The names of the signals from 1 on, as x86, Arm and POWER number them.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT \
    STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// A shell passes its child's signal on as this plus the signal's number.
const SHELL_SIGNAL_BASE: u8 = 128;
const LAST_SIGNAL: u8 = 31;

/// The exit code of a process, or the signal that has killed it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Code(u8),
    Signal(u8),
}

impl Status {
    pub const SUCCESS: Self = Self::Code(0);

    /// Returns the signal that has killed the process, or the one that its exit code stands for.
    pub fn signal(self) -> Option<u8> {
        let code = match self {
            Self::Signal(number) => return Some(number),
            Self::Code(code) => code,
        };
        if code <= SHELL_SIGNAL_BASE || code > SHELL_SIGNAL_BASE + LAST_SIGNAL {
            return None;
        }
        Some(code - SHELL_SIGNAL_BASE)
    }

    /// Returns the name of that signal, without `SIG`.
    pub fn signal_name(self) -> Option<&'static str> {
        let index = self.signal()?.checked_sub(1)?;
        SIGNALS.split(' ').nth(index.into())
    }

    pub fn is_one_of(self, signals: &[&str]) -> bool {
        self.signal_name()
            .is_some_and(|name| signals.contains(&name))
    }

    /// It failed by itself. It was not cancelled, interrupted, killed or refused.
    pub fn is_a_failure(self) -> bool {
        if self == Self::SUCCESS || self == Self::Code(EXIT_REFUSED) {
            return false;
        }
        !self.is_one_of(&["KILL", "TERM", "INT", "HUP", "PIPE", "USR1", "USR2"])
    }

    /// It died by a signal that a program brings on itself.
    pub fn is_a_crash(self) -> bool {
        self.is_one_of(&["SEGV", "BUS", "ABRT", "FPE", "ILL", "TRAP", "SYS", "XFSZ"])
    }

    /// Returns the rest of a sentence about the task, as in "was killed by SIGSEGV".
    pub fn words(self) -> String {
        match (self, self.signal_name()) {
            (Self::Signal(_), Some(name)) => format!("was killed by SIG{name}"),
            (Self::Signal(number), None) => format!("was killed by signal {number}"),
            (Self::Code(code), Some(name)) => {
                format!("exited with code {code}, which stands for SIG{name}")
            }
            (Self::Code(code), None) => format!("exited with code {code}"),
        }
    }
}

/// The end of one task.
#[derive(Clone, Debug)]
pub struct Exit {
    /// The rank counts within the whole step.
    pub rank: u32,
    /// It is the task that has spoken for the node.
    pub is_leader: bool,
    pub status: Status,
    /// The crash of the task itself, or of a process of the step just before.
    pub crash: Option<Crash>,
    /// It died of SIGSEGV just after the kernel logged a stack overflow, of a process or thread that was never seen.
    pub may_lack_stack: bool,
}

/// Returns the report of the first task to fail. `among` says of which tasks it is known to be the first.
pub fn first_failure(step: &Step, exit: &Exit, among: &str) -> Finding {
    let rank = exit.rank;
    let mut finding = Finding::fail(Id::TaskFailed, Owner::Job, headline(step, exit, among));
    finding.add_figure("rank", rank);
    if let Some(signal) = exit.status.signal() {
        finding.add_figure("signal", u32::from(signal));
    } else if let Status::Code(code) = exit.status {
        finding.add_figure("exit", u32::from(code));
    }

    if let Some(crash) = &exit.crash {
        return with_crash(step, finding, crash);
    }
    if exit.status.is_one_of(&["ILL"]) {
        return for_another_cpu(finding);
    }
    if exit.may_lack_stack {
        return out_of_stack(step, finding, "may have run");
    }
    finding.fix(format!(
        "read rank {rank}'s own output first, since later errors may only be a result of its failure \
         (srun --label shows each line's rank)"
    ))
}

fn headline(step: &Step, exit: &Exit, among: &str) -> String {
    let id = &step.origin;
    let fate = exit.status.words();
    if id.step.is_shell() {
        let kind = id.step.step_name();
        return format!("the {kind} shell of job {} {fate}", id.job_name());
    }
    if step.tasks == 1 {
        return format!("the task of step {id} {fate}");
    }
    let rank = exit.rank;
    format!("rank {rank} was the first task of step {id} to fail{among}: it {fate}")
}

/// Adds what the kernel has logged of the crash, and the fix that follows from it.
fn with_crash(step: &Step, mut finding: Finding, crash: &Crash) -> Finding {
    let name = excerpt(&crash.name);
    finding.message = format!("{name} has crashed: {}", finding.message);
    finding.add_figure("comm", crash.name.as_str());
    finding.add_figure("pid", crash.pid.unsigned_abs());
    let mut line = format!("crashed: {name} (pid {})", crash.pid);
    if let Some(library) = &crash.library {
        line += &format!(", in {}", excerpt(library));
        finding.add_figure("library", library.as_str());
    }
    finding.details.push(line);

    match crash.kind {
        Kind::OutOfStack => out_of_stack(step, finding, "ran"),
        Kind::AboveTheStackPointer => out_of_stack(step, finding, "may have run"),
        Kind::UnknownInstruction => for_another_cpu(finding),
        Kind::Other => finding
            .fix("run it under gdb or valgrind, or with `ulimit -c unlimited` for a core file"),
    }
}

fn out_of_stack(step: &Step, finding: Finding, certainty: &str) -> Finding {
    let start = match step.stack_limit {
        Some(limit) => format!("the step started with a stack limit of {}", Bytes(limit)),
        None => "under `ulimit -s unlimited`, each further thread gets only a small stack".into(),
    };
    finding
        .figure("stack", step.stack_limit.unwrap_or(0))
        .cause(format!("it {certainty} out of stack; {start}"))
        .fix(larger_stack(step.stack_limit))
}

/// Returns the fix for a program that has run out of stack under `limit`.
///
/// The new limit must be finite, since it is then also the size of each thread's stack.
pub fn larger_stack(limit: Option<u64>) -> String {
    const GROWTH: u64 = 8;
    const LEAST: u64 = 512 * MIB;
    let kib = limit.unwrap_or(0).saturating_mul(GROWTH).max(LEAST) / KIB;
    format!(
        "run `ulimit -s {kib}` just before the program; if it still crashes, look for endless recursion"
    )
}

fn for_another_cpu(finding: Finding) -> Finding {
    finding
        .cause("this CPU does not know one of its instructions, so it was probably built for a newer one")
        .fix("build it on this kind of node, or without -march=native; or choose newer nodes with --constraint")
}
