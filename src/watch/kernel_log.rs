//! The one reader of the kernel's log: for OOM kills, crashes, and faults of the step's GPUs.

use super::cgroup::Memory;
use super::handle::Task;
use super::sampler::page_size;
use super::{gpus, log_lender};

use crate::prepared::Prepared;
use nix::poll::PollFlags;

use protocol::finding::Finding;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};

use std::time::{Duration, Instant};
use step::kernel_log::crashes::{self, Crash, Kind};
use step::kernel_log::gpu_errors::{self, Blame, GpuError};
use step::kernel_log::{kills, record};

const LARGEST_RECORD: usize = 8192;
const MOST_KEPT: usize = 32;
const MOST_RECORDS: usize = 1 << 20;
/// The kernel counts a kill a moment before it logs the victim's figures.
const LAST_LINE_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a task may take to fail after its child has crashed.
const AFTERMATH: Duration = Duration::from_secs(30);
/// The same, for a crash that nothing else ties to the step.
const SHORT_AFTERMATH: Duration = Duration::from_secs(2);
/// Other jobs' errors count too, over all the days of a step.
const MOST_GPU_ERRORS: usize = 256;

pub struct KernelLog {
    file: File,
    buffer: Vec<u8>,
    pub kills: kills::Parser,
    /// These two are of the whole node, and only the latest are kept.
    crashes: VecDeque<Crash>,
    gpu_errors: VecDeque<GpuError>,
    own_crashes: VecDeque<(Crash, Instant)>,
    /// The latest of a process that was gone before it was seen. It may be another job's, so its names are not kept.
    unclaimed_crash: Option<(Kind, Instant)>,
    /// Each GPU's error is looked into once, although a driver repeats it many times.
    seen: Vec<(String, &'static str)>,
}

impl KernelLog {
    /// Reads only what is logged from now on.
    pub fn open(job: u32, memory: &Memory, tasks: &[Task]) -> io::Result<Self> {
        let mut file = log_lender::open(job)?;
        file.seek(SeekFrom::End(0))?;
        let pids = tasks
            .iter()
            .map(|task| task.pid)
            .filter(|_| memory.shares_the_kernels_pids)
            .collect();
        let (crashes, gpu_errors, own_crashes, unclaimed_crash, seen) = Default::default();
        // Not zeros, so that the pages exist before memory runs out.
        let (buffer, kills) = (
            vec![b' '; LARGEST_RECORD],
            kills::Parser::new(memory.step_cgroup(), pids, page_size()),
        );
        Ok(Self {
            file,
            buffer,
            kills,
            crashes,
            gpu_errors,
            own_crashes,
            unclaimed_crash,
            seen,
        })
    }

    fn catch_up(&mut self) {
        for _ in 0..MOST_RECORDS {
            match self.file.read(&mut self.buffer) {
                Ok(length @ 1..) => {
                    if let Some(text) = record::text(&self.buffer[..length]) {
                        self.kills.feed(text);
                        keep(&mut self.crashes, crashes::parse(text));
                        keep(&mut self.gpu_errors, gpu_errors::parse(text));
                    }
                }
                // The next read goes on after the records that were lost.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.kills.note_gap(),
                _ => return,
            }
        }
    }

    pub fn await_kill(&mut self) {
        let until = Instant::now() + LAST_LINE_TIMEOUT;
        self.catch_up();
        while self
            .kills
            .kills
            .front()
            .is_some_and(|kill| kill.held.is_none())
            && Instant::now() < until
            && sys::wait_for(self.as_fd(), PollFlags::POLLIN, until)
        {
            self.catch_up();
        }
    }

    /// Notes the step's crashes, and returns the errors of its GPUs. `is_the_steps` is `None` if that is not known.
    pub fn read(
        &mut self,
        prepared: &Prepared,
        memory: &Memory,
        is_the_steps: &dyn Fn(i32) -> Option<bool>,
    ) -> Vec<Finding> {
        self.catch_up();
        for crash in std::mem::take(&mut self.crashes) {
            match is_the_steps(crash.pid) {
                Some(true) => keep(&mut self.own_crashes, Some((crash, Instant::now()))),
                // Otherwise the log is read only at the end, and the crash may be old.
                None if prepared.step.policy.inspects => {
                    self.unclaimed_crash = Some((crash.kind, Instant::now()))
                }
                _ => {}
            }
        }
        let mut findings = Vec::new();
        for error in std::mem::take(&mut self.gpu_errors)
            .into_iter()
            .filter(|_| prepared.page.has_gpus())
        {
            let key = (error.address.clone(), error.meaning);
            let may_be_ours = error.pid.and_then(is_the_steps) == Some(true)
                || !is_left_to_others(&error, prepared, memory);
            if may_be_ours && !self.seen.contains(&key) && self.seen.len() < MOST_GPU_ERRORS {
                self.seen.push(key);
                let node = &prepared.step.origin.node;
                findings.extend(
                    gpus::own_device(&error, prepared)
                        .map(|device| gpu_errors::describe(&error, &device, node)),
                );
            }
        }
        findings
    }

    /// Returns the task's own crash, or else the step's latest.
    pub fn task_exited(&mut self, pid: i32) -> Option<Crash> {
        self.kills.forget_task(pid);
        let own = self
            .own_crashes
            .iter()
            .rfind(|(crash, _)| crash.pid == pid)
            .or(self.own_crashes.back());
        own.filter(|(_, at)| at.elapsed() < AFTERMATH)
            .map(|(crash, _)| crash.clone())
    }

    pub fn has_a_fresh_unclaimed_overflow(&self) -> bool {
        self.unclaimed_crash.is_some_and(|(kind, at)| {
            matches!(kind, Kind::OutOfStack | Kind::AboveTheStackPointer)
                && at.elapsed() < SHORT_AFTERMATH
        })
    }
}

fn keep<T: PartialEq>(latest: &mut VecDeque<T>, new: Option<T>) {
    latest.extend(new.filter(|new| !latest.contains(new)));
    if latest.len() > MOST_KEPT {
        latest.pop_front();
    }
}

fn is_left_to_others(error: &GpuError, prepared: &Prepared, memory: &Memory) -> bool {
    // A batch script has all the job's GPUs, and each of its steps speaks for its own.
    let is_a_steps = prepared.step.origin.step.is_shell() && memory.job_has_a_step();
    // Steps may share a GPU, and one program's fault does not touch the others.
    let is_another_programs =
        error.blame == Blame::Program && error.pid.is_some_and(|pid| memory.is_another_steps(pid));
    error.is_of_a_slice || is_a_steps || is_another_programs
}

impl AsFd for KernelLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
