//! The source that reads the kernel's log as it is written: for faults of the step's GPUs, and for crashes.

use super::context::Context;
use super::sources::{Notice, Source, Woke};
use crate::files::Root;
use crate::finding::{Audience, Finding, Id, Level, Owner, Subject, When};
use crate::kernel_log::gpu_errors::{Blame, GpuError};
use crate::probe::gpu;
use crate::sys::within;
use nix::poll::PollFlags;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// A driver whose GPU is lost may never answer.
const DRIVER_PATIENCE: Duration = Duration::from_millis(500);
/// Other jobs' errors count too, over all the days of a step.
const MOST_ERRORS: usize = 256;

#[derive(Default)]
pub struct KernelNews {
    /// Each GPU's error is looked into once, although a driver repeats it many times.
    seen: Vec<(String, &'static str)>,
}

impl KernelNews {
    /// Whether there was one of the step's.
    fn report_gpu_errors(&mut self, when: When, context: &mut Context) -> bool {
        let mut has_any = false;
        while let Some(error) = context.kernel_log.as_mut().and_then(|log| log.gpu_errors.pop_front()) {
            let key = (error.address.clone(), error.meaning);
            if self.seen.contains(&key) || self.seen.len() >= MOST_ERRORS || !may_be_ours(&error, context) {
                continue;
            }
            self.seen.push(key);
            if let Some(device) = own_device(&error, context) {
                context.publish("finding", when, describe(&error, &device, &context.step.origin.node));
                has_any = true;
            }
        }
        has_any
    }
}

fn may_be_ours(error: &GpuError, context: &Context) -> bool {
    let is_known = error.pid.is_some_and(|pid| context.is_the_steps(pid));
    // A batch script has all the job's GPUs, and each of its steps speaks for its own.
    let leaves_it_to_a_step = context.step.origin.step.is_shell()
        && context.memory.as_ref().is_some_and(|memory| memory.job_has_a_step());
    // Steps may share a GPU, and one program's fault does not touch the others.
    let is_another_programs = error.blame == Blame::Program
        && error.pid.zip(context.memory.as_ref()).is_some_and(|(pid, memory)| memory.is_another_steps(pid));
    context.board.has_gpus()
        && (is_known || !error.is_of_a_slice && !leaves_it_to_a_step && !is_another_programs)
}

/// The task has said which are the step's. The job's device filter, which holds for this thread too, must agree.
fn own_device(error: &GpuError, context: &Context) -> Option<String> {
    let (address, is_nvidia) = (error.address.clone(), error.xid.is_some());
    let device =
        within(DRIVER_PATIENCE, move || gpu::device_at(&Root::host(), &address, is_nvidia)).ok()??;
    let is_ours = gpu::number_of(&device).is_some_and(|number| context.board.has_gpu(number));
    (is_ours && Root::host().access(&device, false).may_open()).then_some(device)
}

fn describe(error: &GpuError, device: &str, node: &str) -> Finding {
    let code = error.xid.map_or("a fault".into(), |xid| format!("Xid {xid}"));
    let message = format!("the driver reports {code} for {device} ({}): {}", error.address, error.meaning);
    let (level, owner, cause, fix) = match error.blame {
        Blame::Program => (
            Level::Fail,
            Owner::Job,
            "this points to the program, and not to the node",
            if error.xid.is_some() { "run it under compute-sanitizer" } else { "run it under rocgdb" }.into(),
        ),
        Blame::Node => (
            Level::Fail,
            Owner::Node,
            "this points to the node, and not to the program",
            format!("run the job again with --exclude={node}, and tell the admins"),
        ),
        Blame::Either => (
            Level::Warn,
            Owner::Job,
            "this can come from the program or from the node",
            "if it happens only on this node, tell the admins".into(),
        ),
    };
    let mut finding =
        Finding::new(Id::GpuError, level, owner, message).cause(cause).fix(fix).audience(Audience::Everyone);
    error.xid.iter().for_each(|xid| finding.add_figure("xid", *xid));
    finding.figure("gpu", &*error.address).about(Subject::aspect(error.meaning))
}

impl Source for KernelNews {
    fn interest<'a>(&'a self, context: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((context.kernel_log.as_ref()?.as_fd(), PollFlags::POLLIN))
    }

    fn wake(&mut self, _: PollFlags, context: &mut Context) -> Woke {
        context.read_kernel_log();
        if self.report_gpu_errors(When::Run, context) { Woke::Usefully } else { Woke::InVain }
    }

    fn hear(&mut self, notice: Notice, context: &mut Context) {
        if matches!(notice, Notice::TaskExited(exit) if exit.status != 0) {
            context.read_kernel_log();
            self.report_gpu_errors(When::End, context);
        }
    }
}
