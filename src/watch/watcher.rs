//! What the thread has open.

use super::cgroup::Memory;
use super::directories::Directories;
use super::handle::Task;
use super::inspector::Inspector;
use super::kernel_log::KernelLog;
use super::oom_kills::KillReader;
use super::sampler::Sampler;
use super::shm::ShmWatch;
use super::stage::RunningStage;
use super::step_notes::StepNotes;
use super::throttle::Throttle;
use super::user_output::UserOutput;
use crate::channel::{Asker, Receiver};
use crate::prepared::Prepared;
use crate::slurm::{api, fault};
use std::net::TcpStream;
use std::time::{Instant, SystemTime};
use step::node::{NodeStep, Schedule, Start};
use step::signs::duties;
use step::signs::gpus::OwnGpus;

/// The state of the watcher's thread. Its methods are spread over the files beside this one.
pub struct Watcher {
    pub prepared: &'static Prepared,
    pub node: NodeStep,
    pub started: Instant,
    pub channel: Receiver,
    /// What the first task has said so far. The state machine gets it with the verdict.
    pub start: Start,
    pub has_verdict: bool,
    /// The first rank of this component of a heterogeneous step.
    pub rank_offset: u32,
    pub gpus: OwnGpus,
    pub tasks: Vec<Task>,
    pub exited_tasks: u32,
    pub output: UserOutput,
    /// This is the task's connection to srun, and the bytes of a frame that is not yet complete.
    pub srun: Option<(TcpStream, Vec<u8>)>,
    // `memory`, `kills`, `kernel_log` and `throttle` are `None` until the tasks exist, and without cgroup v2.
    pub memory: Option<Memory>,
    pub kills: Option<KillReader>,
    pub kernel_log: Option<KernelLog>,
    pub throttle: Option<Throttle>,
    /// This is `None` until the first sample.
    pub sampler: Option<Sampler>,
    pub step_notes: Option<StepNotes>,
    pub requeue: Option<RunningStage>,
    /// The task that has asked for a requeue.
    pub asker: Option<Asker>,
    pub has_asked_for_the_ceiling: bool,
    pub has_said_why_requeued: bool,
    pub shm: ShmWatch,
    pub directories: Directories,
    pub inspector: Inspector,
    /// The hook of the last exit waits until the user has heard everything.
    pub holds_last_exit: bool,
    /// The latest task to exit was ended by SIGTERM.
    pub was_terminated: bool,
}

impl Watcher {
    pub fn new(prepared: &'static Prepared, channel: Receiver) -> Self {
        let step = &prepared.step;
        let schedule = Schedule {
            started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            stall: step.policy.stall,
            is_fast: fault::point("fast"),
        };
        let inspects = duties::is_inspected(step) && prepared.cgroup.is_ok();
        let inspections = if inspects { Some(schedule) } else { None };
        Self {
            prepared,
            node: NodeStep::new(step.clone(), inspections),
            started: Instant::now(),
            channel,
            start: Start::default(),
            has_verdict: false,
            rank_offset: 0,
            gpus: OwnGpus::default(),
            tasks: Vec::new(),
            exited_tasks: 0,
            output: UserOutput::default(),
            srun: None,
            memory: None,
            kills: None,
            kernel_log: None,
            throttle: None,
            sampler: None,
            step_notes: None,
            requeue: None,
            asker: None,
            has_asked_for_the_ceiling: false,
            has_said_why_requeued: false,
            shm: ShmWatch::default(),
            directories: Directories::default(),
            inspector: Inspector::new(prepared, schedule),
            holds_last_exit: false,
            was_terminated: false,
        }
    }

    pub fn complain(&self, what: &str) {
        api::complain(self.prepared.step.origin.step, what);
    }
}
