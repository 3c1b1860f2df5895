//! How a task has ended, and the words for that.

use crate::facts::Step;
use crate::kernel_log::crashes::{Crash, Kind};
use crate::prelude::*;
use protocol::finding::text::excerpt;
use protocol::finding::{Bytes, EXIT_REFUSED, Finding, Id, KIB, MIB, Owner};

/// From 1 on, as on x86, Arm and POWER.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT \
    STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Code(u8),
    Signal(u8),
}

impl Status {
    pub const SUCCESS: Self = Self::Code(0);

    /// A shell passes its child's signal on as 128 plus its number.
    pub fn signal(self) -> Option<u8> {
        match self {
            Self::Signal(number) => Some(number),
            Self::Code(code) => (129..=159).contains(&code).then(|| code - 128),
        }
    }

    /// Without `SIG`.
    pub fn signal_name(self) -> Option<&'static str> {
        SIGNALS
            .split(' ')
            .nth(self.signal()?.checked_sub(1)?.into())
    }

    pub fn is_one_of(self, signals: &[&str]) -> bool {
        self.signal_name()
            .is_some_and(|name| signals.contains(&name))
    }

    /// It failed by itself. It was not cancelled, interrupted, killed or refused.
    pub fn is_a_failure(self) -> bool {
        !self.is_one_of(&["KILL", "TERM", "INT", "HUP", "PIPE", "USR1", "USR2"])
            && ![Self::SUCCESS, Self::Code(EXIT_REFUSED)].contains(&self)
    }

    /// By a signal that a program brings on itself.
    pub fn is_a_crash(self) -> bool {
        self.is_one_of(&["SEGV", "BUS", "ABRT", "FPE", "ILL", "TRAP", "SYS", "XFSZ"])
    }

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

#[derive(Clone, Debug)]
pub struct Exit {
    /// Within the whole step.
    pub rank: u32,
    /// It is the task that has spoken for the node.
    pub is_leader: bool,
    pub status: Status,
    /// Of the task, or of a process of the step just before.
    pub crash: Option<Crash>,
    /// It died of SIGSEGV just after the kernel logged a stack overflow, of a process or thread that was never seen.
    pub may_lack_stack: bool,
}

/// `among` says of which tasks it is known to be the first.
pub fn first_failure(step: &Step, exit: &Exit, among: &str) -> Finding {
    let (id, rank, fate) = (&step.origin, exit.rank, exit.status.words());
    let message = match step.tasks {
        _ if id.step.is_shell() => {
            format!(
                "the {} shell of job {} {fate}",
                id.step.step_name(),
                id.job_name()
            )
        }
        1 => format!("the task of step {id} {fate}"),
        _ => format!("rank {rank} was the first task of step {id} to fail{among}: it {fate}"),
    };
    let mut finding = Finding::fail(Id::TaskFailed, Owner::Job, message).figure("rank", rank);
    match (exit.status.signal(), exit.status) {
        (Some(signal), _) | (_, Status::Signal(signal)) => {
            finding.add_figure("signal", u32::from(signal))
        }
        (None, Status::Code(code)) => finding.add_figure("exit", u32::from(code)),
    }
    let Some(crash) = &exit.crash else {
        if exit.status.is_one_of(&["ILL"]) {
            return for_another_cpu(finding);
        }
        if exit.may_lack_stack {
            return out_of_stack(step, finding, "may have run");
        }
        return finding.fix(format!(
            "read rank {rank}'s own output first, since later errors may only be a result of its failure \
             (srun --label shows each line's rank)"
        ));
    };
    finding.message = format!("{} has crashed: {}", excerpt(&crash.name), finding.message);
    let place = crash.library.as_ref().map_or(String::new(), |library| {
        format!(", in {}", excerpt(library))
    });
    finding.details.push(format!(
        "crashed: {} (pid {}){place}",
        excerpt(&crash.name),
        crash.pid
    ));
    finding = finding
        .figure("comm", &*crash.name)
        .figure("pid", crash.pid.unsigned_abs());
    crash
        .library
        .iter()
        .for_each(|library| finding.add_figure("library", &**library));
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

/// The limit must be finite, since it is then also the size of each thread's stack.
pub fn larger_stack(limit: Option<u64>) -> String {
    let kib = limit.unwrap_or(0).saturating_mul(8).max(512 * MIB) / KIB;
    format!(
        "run `ulimit -s {kib}` just before the program; if it still crashes, look for endless recursion"
    )
}

fn for_another_cpu(finding: Finding) -> Finding {
    finding
        .cause("this CPU does not know one of its instructions, so it was probably built for a newer one")
        .fix("build it on this kind of node, or without -march=native; or choose newer nodes with --constraint")
}
