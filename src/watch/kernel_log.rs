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
use step::exit::Exit;
use step::kernel_log::crashes::{self, Crash};
use step::kernel_log::gpu_errors::{self, GpuError};
use step::kernel_log::{kills, record};
use step::signs::crashes::{RecentCrashes, Whose, keep_latest};
use step::signs::gpus::{OwnGpus, SeenErrors, is_left_to_others};

const LARGEST_RECORD: usize = 8192;
const MOST_RECORDS: usize = 1 << 20;
/// The kernel counts a kill a moment before it logs the victim's figures.
const LAST_LINE_TIMEOUT: Duration = Duration::from_millis(100);

pub struct KernelLog {
    file: File,
    buffer: Vec<u8>,
    /// The times of crashes count from here.
    opened: Instant,
    pub kills: kills::Parser,
    /// These two are of the whole node and have not been judged yet. Only the latest are kept.
    crashes: VecDeque<Crash>,
    gpu_errors: VecDeque<GpuError>,
    recent_crashes: RecentCrashes,
    seen_gpu_errors: SeenErrors,
}

impl KernelLog {
    /// Opens the log at its end, so that only what is logged from now on is read.
    pub fn open(job: u32, memory: &Memory, tasks: &[Task]) -> io::Result<Self> {
        let mut file = log_lender::open(job)?;
        file.seek(SeekFrom::End(0))?;
        let pids = if memory.shares_the_kernels_pids {
            tasks.iter().map(|task| task.pid).collect()
        } else {
            Vec::new()
        };
        Ok(Self {
            file,
            // The buffer is not filled with zeros, so that its pages exist before memory runs out.
            buffer: vec![b' '; LARGEST_RECORD],
            opened: Instant::now(),
            kills: kills::Parser::new(memory.step_cgroup(), pids, page_size()),
            crashes: VecDeque::new(),
            gpu_errors: VecDeque::new(),
            recent_crashes: RecentCrashes::default(),
            seen_gpu_errors: SeenErrors::default(),
        })
    }

    fn catch_up(&mut self) {
        for _ in 0..MOST_RECORDS {
            match self.file.read(&mut self.buffer) {
                Ok(length @ 1..) => self.parse_record(length),
                // The next read goes on after the records that were lost.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.kills.note_gap(),
                _ => return,
            }
        }
    }

    fn parse_record(&mut self, length: usize) {
        let Some(text) = record::text(&self.buffer[..length]) else {
            return;
        };
        self.kills.feed(text);
        if let Some(crash) = crashes::parse(text) {
            keep_latest(&mut self.crashes, crash);
        }
        if let Some(error) = gpu_errors::parse(text) {
            keep_latest(&mut self.gpu_errors, error);
        }
    }

    /// Reads the log, and waits a moment if the oldest kill lacks its last line.
    pub fn await_kill(&mut self) {
        let until = Instant::now() + LAST_LINE_TIMEOUT;
        self.catch_up();
        while self.lacks_the_victims_figures()
            && Instant::now() < until
            && sys::wait_for(self.as_fd(), PollFlags::POLLIN, until)
        {
            self.catch_up();
        }
    }

    fn lacks_the_victims_figures(&self) -> bool {
        let oldest = self.kills.kills.front();
        oldest.is_some_and(|kill| kill.held.is_none())
    }

    /// Notes the step's crashes, and returns the errors of its GPUs.
    pub fn read(
        &mut self,
        prepared: &Prepared,
        own_gpus: OwnGpus,
        memory: &Memory,
        whose_is: &dyn Fn(i32) -> Whose,
    ) -> Vec<Finding> {
        self.catch_up();
        for crash in std::mem::take(&mut self.crashes) {
            let whose = whose_is(crash.pid);
            let now = self.opened.elapsed();
            self.recent_crashes
                .note(crash, whose, &prepared.step.policy, now);
        }
        let mut findings = Vec::new();
        for error in std::mem::take(&mut self.gpu_errors) {
            if !own_gpus.is_empty()
                && may_be_the_steps(&error, prepared, memory, whose_is)
                && self.seen_gpu_errors.admit(&error)
                && let Some(device) = gpus::own_device(&error, own_gpus)
            {
                let node = &prepared.step.origin.node;
                findings.push(gpu_errors::describe(&error, &device, node));
            }
        }
        findings
    }

    /// Forgets the task's pid, and adds to its exit what the log says about it.
    pub fn task_exited(&mut self, pid: i32, exit: &mut Exit) {
        self.kills.forget_task(pid);
        self.recent_crashes
            .explain(exit, pid, self.opened.elapsed());
    }
}

fn may_be_the_steps(
    error: &GpuError,
    prepared: &Prepared,
    memory: &Memory,
    whose_is: &dyn Fn(i32) -> Whose,
) -> bool {
    if let Some(Whose::TheSteps) = error.pid.map(whose_is) {
        return true;
    }
    !is_left_to_others(
        error,
        prepared.step.origin.step,
        || memory.job_has_a_step(),
        |pid| memory.is_another_steps(pid),
    )
}

impl AsFd for KernelLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
