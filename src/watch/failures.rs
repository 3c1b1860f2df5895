//! The source that notes which of the node's tasks failed first, and how.

use super::context::Context;
use super::sources::{Notice, Source, Woke};
use super::step::Exit;
use crate::finding::text::excerpt;
use crate::finding::{Bytes, Finding, Id, Owner, When};
use crate::gate::NodeVerdict;
use crate::gate::ending::OUTLIVED;
use crate::gate::wire::{Failed, News, Over};
use crate::kernel_log::crashes::Crash;
use nix::poll::PollFlags;
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

/// The signals that a program brings on itself.
const CRASHES: [Signal; 8] = [
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGABRT,
    Signal::SIGFPE,
    Signal::SIGILL,
    Signal::SIGTRAP,
    Signal::SIGSYS,
    Signal::SIGXFSZ,
];
/// How long a task may take to fail after its child has crashed.
const AFTERMATH: Duration = Duration::from_secs(30);

pub struct Failures {
    started: Instant,
    failed_tasks: u32,
    /// A plain failure is recorded only if the node's other tasks still run at this time.
    unrecorded: Option<(Finding, Instant)>,
}

impl Failures {
    pub fn new() -> Self {
        Self { started: Instant::now(), failed_tasks: 0, unrecorded: None }
    }

    fn first_failure(&mut self, exit: Exit, context: &mut Context) {
        let signal = exit.signal().and_then(|number| Signal::try_from(number).ok());
        // One task that is killed may be news. A step that is told to stop, or loses its reader, is not.
        let is_news = exit.is_a_failure() || signal == Some(Signal::SIGKILL);
        if !is_news || context.has_a_cause || context.is_ending {
            return;
        }
        context.read_kernel_log();
        let crash = context
            .crashes
            .iter()
            .rev()
            .find(|(crash, _)| crash.pid == exit.task.pid)
            .or(context.crashes.last());
        let crash = crash
            .filter(|(_, at)| at.elapsed() < AFTERMATH && exit.is_a_failure())
            .map(|(crash, _)| crash.clone());
        // Of a single task, Slurm's own line has all the rest.
        if context.step.tasks == 1 && crash.is_none() {
            return;
        }
        let has_crashed = crash.is_some() || signal.is_some_and(|signal| CRASHES.contains(&signal));
        // Only srun knows which node was first.
        let among = if context.step.nodes > 1 { " on this node" } else { "" };
        let for_the_log = describe(exit, signal, crash.clone(), among, context);
        if has_crashed {
            record(&for_the_log, context);
        } else {
            self.unrecorded = Some((for_the_log.clone(), Instant::now() + OUTLIVED));
        }
        let finding = describe(exit, signal, crash, "", context);
        if context.is_for_the_user(&finding) {
            context.voice.say(News::Failed(Failed {
                finding: finding.clone(),
                has_crashed,
                life: self.started.elapsed(),
            }));
        }
        if exit.is_a_failure() && context.calls_for_the_end(&finding) {
            context.end_for(When::End, &for_the_log);
        }
    }
}

fn record(finding: &Finding, context: &mut Context) {
    context.log("finding", When::End, finding);
    context.note_cause("finding", finding);
}

fn describe(
    exit: Exit,
    signal: Option<Signal>,
    crash: Option<Crash>,
    among: &str,
    context: &Context,
) -> Finding {
    let (step, rank, code) = (context.step.origin.step, exit.rank, libc::WEXITSTATUS(exit.status));
    let fate = match signal {
        Some(signal) if libc::WIFSIGNALED(exit.status) => format!("was killed by {signal}"),
        Some(signal) => format!("exited with code {code}, which stands for {signal}"),
        None if libc::WIFSIGNALED(exit.status) => {
            format!("was killed by signal {}", libc::WTERMSIG(exit.status))
        }
        None => format!("exited with code {code}"),
    };
    let message = match context.step.tasks {
        _ if step.is_shell() => format!("the {} shell of job {} {fate}", step.step_name(), step.job),
        1 => format!("the task of step {step} {fate}"),
        _ => format!("rank {rank} was the first task of step {step} to fail{among}: it {fate}"),
    };
    let mut finding = Finding::fail(Id::TaskFailed, Owner::Job, message).figure("rank", rank);
    match exit.signal() {
        Some(signal) => finding.add_figure("signal", signal.unsigned_abs()),
        None => finding.add_figure("exit", code.unsigned_abs()),
    }
    let Some(crash) = crash else {
        return finding.fix(format!("read rank {rank}'s own output first, since later errors may only be a result of its failure (srun --label shows each line's rank)"));
    };
    let place = crash.library.as_ref().map_or(String::new(), |library| format!(", in {}", excerpt(library)));
    finding.details.push(format!("crashed: {} (pid {}){place}", excerpt(&crash.name), crash.pid));
    finding = finding.figure("comm", &*crash.name).figure("pid", crash.pid.unsigned_abs());
    crash.library.iter().for_each(|library| finding.add_figure("library", &**library));
    if !crash.is_out_of_stack {
        return finding.fix("run it under gdb or valgrind, or with `ulimit -c unlimited` for a core file");
    }
    let limit = context.step.stack_limit();
    let started_with = limit
        .map_or(String::new(), |limit| format!("; the step started with a stack limit of {}", Bytes(limit)));
    finding
        .figure("stack", limit.unwrap_or(0))
        .cause(format!("it ran out of stack{started_with}"))
        .fix("run `ulimit -s unlimited` before srun (for OpenMP's threads, set OMP_STACKSIZE=512M), or look for endless recursion")
}

impl Source for Failures {
    fn due(&self, _: &Context) -> Option<Instant> {
        self.unrecorded.as_ref().map(|(_, due)| *due)
    }

    fn wake(&mut self, _: PollFlags, context: &mut Context) -> Woke {
        if let Some((finding, _)) =
            self.unrecorded.take().filter(|_| !context.has_a_cause && !context.is_ending)
        {
            record(&finding, context);
        }
        Woke::Usefully
    }

    fn hear(&mut self, notice: Notice, context: &mut Context) {
        if context.board.verdict().is_some_and(|verdict| verdict != NodeVerdict::Start) {
            return;
        }
        match notice {
            Notice::TaskExited(exit) if exit.status != 0 => {
                self.failed_tasks += 1;
                if self.failed_tasks == 1 {
                    self.first_failure(exit, context);
                }
            }
            // srun learns the rest from the connection's end, so a healthy node sends nothing.
            Notice::AllExited if self.failed_tasks > 0 || !context.long_stillness.is_zero() => {
                self.unrecorded = None;
                let (failed_tasks, life) = (self.failed_tasks, self.started.elapsed());
                context.voice.say(News::Over(Over { failed_tasks, life, stillness: context.long_stillness }));
            }
            _ => {}
        }
    }
}
