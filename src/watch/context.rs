//! What all sources share, and the one way by which a finding is logged, told and acted on.

use super::cgroup::Memory;
use super::requests::Shared;
use super::step::{Slurm, Step, Task};
use super::voice::Voice;
use crate::finding::{Audience, Finding, Level, When};
use crate::gate::wire::News;
use crate::gate::{Board, turn_to_end};
use crate::kernel_log::KernelLog;
use crate::policy::{Mode, shows};
use crate::report::logfmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Lets the other nodes tell of the same finding before their tasks are killed.
const BEFORE_THE_END: Duration = Duration::from_secs(1);

pub struct Context {
    pub step: Step,
    pub board: Board,
    pub slurm: Box<dyn Slurm>,
    pub shared: Arc<Shared>,
    pub tasks: Vec<Task>,
    /// `None` until the tasks exist, and without cgroup v2.
    pub memory: Option<Memory>,
    pub kernel_log: Option<KernelLog>,
    pub voice: Voice,
    /// This node's stall, while srun asks the others.
    pub stall: Option<Finding>,
    /// When this node asks slurmctld to end the step.
    pub ends_at: Option<Instant>,
    /// We have killed the step's processes or will, so their deaths are no news.
    pub is_ending: bool,
}

impl Context {
    pub fn new(step: Step, board: Board, slurm: Box<dyn Slurm>, shared: Arc<Shared>) -> Self {
        Self {
            voice: Voice::new(&step.origin),
            step,
            board,
            slurm,
            shared,
            tasks: Vec::new(),
            memory: None,
            kernel_log: None,
            stall: None,
            ends_at: None,
            is_ending: false,
        }
    }

    /// For the admin: something of ours does not work.
    pub fn complain(&self, what: &str) {
        self.slurm.log(&format!("preflight: step {}: {what}", self.step.origin.step));
    }

    pub fn log(&self, event: &str, when: When, finding: &Finding) {
        self.slurm.log(&logfmt::line(event, when, &self.step.origin, finding));
    }

    /// The log comes first, since printing can fail or wait.
    pub fn publish(&mut self, event: &str, when: When, finding: Finding) {
        let was_told = self.board.was_told(&finding);
        if finding.level.is_problem() && !was_told {
            self.log(event, when, &finding);
        }
        let ends_step = self.calls_for_the_end(&finding);
        if !was_told && (ends_step || self.is_for_the_user(&finding)) {
            self.voice.say(News::Finding(finding.clone()));
        }
        if ends_step {
            self.end_for(when, &finding);
        }
    }

    pub fn is_for_the_user(&self, finding: &Finding) -> bool {
        let policy = &self.step.policy;
        let is_wanted = policy.mode >= Mode::Warn && shows(policy.mode, finding);
        is_wanted && !policy.skips.contains(finding.id) && !self.step.origin.step.is_extern()
    }

    /// A doubtful finding never does.
    pub fn calls_for_the_end(&self, finding: &Finding) -> bool {
        let policy = &self.step.policy;
        policy.ends_for.contains(finding.id)
            && !policy.skips.contains(finding.id)
            && finding.level >= Level::Warn
            && matches!(finding.audience, Audience::ByLevel | Audience::Everyone)
            && !self.step.origin.step.is_extern()
            && !self.is_ending
    }

    pub fn end_for(&mut self, when: When, finding: &Finding) {
        self.is_ending = true;
        self.log("ended", when, &Finding { figures: Vec::new(), ..finding.clone() });
        self.voice.say(News::Ends(finding.id));
        if self.step.nodes > 1 {
            let turn = turn_to_end(self.step.node_index, self.step.nodes);
            self.ends_at = Some(Instant::now() + BEFORE_THE_END + turn);
        } else {
            self.kill_here();
        }
    }

    pub fn kill_here(&mut self) {
        self.is_ending = true;
        if let Some(memory) = &self.memory {
            memory.kill_all(!self.slurm.fault("no-cgroup-kill"));
        }
    }

    /// All nodes have stalled, or this one cannot ask the others.
    pub fn confirm_stall(&mut self) {
        let Some(stall) = self.stall.take() else { return };
        self.log("finding", When::Run, &stall);
        let is_wanted = self.step.policy.mode >= Mode::Warn || self.step.policy.user_chose_stall;
        if self.voice.link.is_none() && is_wanted {
            self.voice.say_here(News::Stalled(stall.clone()));
        }
        if self.calls_for_the_end(&stall) {
            self.end_for(When::Run, &stall);
        }
    }
}
