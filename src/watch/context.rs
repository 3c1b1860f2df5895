//! What all sources share, and the one way by which a finding is logged, told and acted on.

use super::cgroup::Memory;
use super::directories::Directories;
use super::errands::{Errand, Errands, SIDE_CALL_PATIENCE};
use super::growth::Growth;
use super::requests::Shared;
use super::step::{Slurm, Step, Task};
use super::voice::Voice;
use crate::finding::{Audience, Finding, Id, Level, Owner, When};
use crate::gate::ending::CONTROLLER_PATIENCE;
use crate::gate::wire::News;
use crate::gate::{Board, turn_to_end};
use crate::kernel_log::KernelLog;
use crate::kernel_log::crashes::Crash;
use crate::look::protocol::LoneRank;
use crate::policy::{Mode, shows};
use crate::report::{comment, logfmt};
use crate::sys::within;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Lets the other nodes tell of the same finding before their tasks are killed.
const BEFORE_THE_END: Duration = Duration::from_secs(1);
const MOST_CRASHES: usize = 8;

pub struct Context {
    pub step: Step,
    pub board: Board,
    pub slurm: Arc<dyn Slurm>,
    pub shared: Arc<Shared>,
    pub tasks: Vec<Task>,
    /// `None` until the tasks exist, and without cgroup v2.
    pub memory: Option<Memory>,
    pub kernel_log: Option<KernelLog>,
    pub voice: Voice,
    /// This node's stall, while srun asks the others.
    pub stall: Option<Finding>,
    /// While srun looks for its copies on other nodes.
    lone_rank: Option<LoneRank>,
    has_told_of_copies: bool,
    pub errands: Errands,
    /// This node's line for the job's AdminComment, while srun chooses the node that writes.
    comment: Option<String>,
    has_offered_a_comment: bool,
    pub directories: Directories,
    pub growth: Growth,
    /// The step's threads at the last look, and its crashes so far.
    pub threads: Vec<i32>,
    pub crashes: Vec<(Crash, Instant)>,
    /// For how long nothing has moved. Zero unless that is long.
    pub long_stillness: Duration,
    pub runs_srun: bool,
    /// A kill or a full /dev/shm has been told, so a task's failure is no news.
    pub has_a_cause: bool,
    pub has_killed: bool,
    /// The site's health check is to run.
    pub node_is_at_fault: bool,
    /// We have killed the step's processes or will, so their deaths are no news.
    pub is_ending: bool,
}

impl Context {
    pub fn new(step: Step, board: Board, slurm: Arc<dyn Slurm>, shared: Arc<Shared>) -> Self {
        let its_copy = Arc::clone(&slurm);
        let ask_fate = move || {
            let slurm = Arc::clone(&its_copy);
            within(CONTROLLER_PATIENCE, move || slurm.fate()).unwrap_or_default()
        };
        Self {
            voice: Voice::new(&step.origin, Box::new(ask_fate)),
            step,
            board,
            slurm,
            shared,
            tasks: Vec::new(),
            memory: None,
            kernel_log: None,
            stall: None,
            lone_rank: None,
            has_told_of_copies: false,
            errands: Errands::default(),
            comment: None,
            has_offered_a_comment: false,
            directories: Directories::default(),
            growth: Growth::default(),
            threads: Vec::new(),
            crashes: Vec::new(),
            long_stillness: Duration::ZERO,
            runs_srun: false,
            has_a_cause: false,
            has_killed: false,
            node_is_at_fault: false,
            is_ending: false,
        }
    }

    /// For the admin, about the plugin itself.
    pub fn complain(&self, what: &str) {
        self.slurm.log(&format!("preflight: step {}: {what}", self.step.origin.step));
    }

    pub fn go_unwatched(&self, why: &str) {
        self.board.note_unwatched();
        self.slurm
            .log(&format!("preflight: the OOM watcher is off for step {}: {why}", self.step.origin.step));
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
        self.node_is_at_fault |= finding.owner == Owner::Node && finding.level == Level::Fail;
        let ends_step = self.calls_for_the_end(&finding);
        if !was_told && (ends_step || self.is_for_the_user(&finding)) {
            self.voice.say(News::Finding(finding.clone()));
        }
        if ends_step {
            self.end_for(when, &finding);
        } else if finding.level == Level::Fail && (when == When::End || finding.id == Id::GpuError) {
            self.note_cause(event, &finding);
        }
    }

    /// Offers it for the job's AdminComment, which gets one line from one node.
    pub fn note_cause(&mut self, event: &str, finding: &Finding) {
        if !self.step.policy.comments || std::mem::replace(&mut self.has_offered_a_comment, true) {
            return;
        }
        self.comment = Some(comment::line(event, &self.step.origin, finding));
        match &mut self.voice.link {
            Some(link) => link.send(News::HasComment),
            None => self.comment_in_turn(),
        }
    }

    /// Without srun to choose, a few nodes go first, and the later ones find their line.
    fn comment_in_turn(&mut self) {
        if let Some(line) = self.comment.take() {
            let turn = turn_to_end(self.step.node_index, self.step.nodes);
            self.errands.plan(Errand::Comment(line), Instant::now() + turn);
        }
    }

    pub fn comment_now(&mut self) {
        if let Some(line) = self.comment.take() {
            self.errands.plan(Errand::Comment(line), Instant::now());
        }
    }

    pub fn check_health_if_due(&mut self) {
        if !std::mem::take(&mut self.node_is_at_fault) || !self.step.policy.runs_health_check {
            return;
        }
        let outside =
            self.memory.as_ref().map_or(Err(io::Error::other("that needs cgroup v2")), Memory::open_outside);
        let slurm = Arc::clone(&self.slurm);
        match within(SIDE_CALL_PATIENCE, move || slurm.run_health_check(&outside?)).and_then(|result| result)
        {
            Ok(Some(program)) => self.complain(&format!("this node is at fault, so {program} was started")),
            Ok(None) => log::debug!("the health check has run within the last minute"),
            Err(error) => self.complain(&format!("the health check has not been started: {error}")),
        }
    }

    pub fn lose_srun(&mut self) {
        let is_unheard = |news| self.voice.link.as_ref().is_some_and(|link| link.awaits(&news));
        let comment_is_unheard = is_unheard(News::HasComment);
        let rank_is_unheard =
            self.lone_rank.as_ref().is_some_and(|lone| is_unheard(News::LoneRank(lone.work)));
        self.voice.hang_up();
        if comment_is_unheard {
            self.comment_in_turn();
        }
        if rank_is_unheard {
            self.judge_lone_rank_here();
        }
        self.confirm_stall();
    }

    pub fn ask_about(&mut self, lone_rank: LoneRank) {
        if self.has_told_of_copies {
            return;
        }
        let news = News::LoneRank(lone_rank.work);
        self.lone_rank = Some(lone_rank);
        match &mut self.voice.link {
            Some(link) => link.send(news),
            None => self.judge_lone_rank_here(),
        }
    }

    /// Without srun to compare the nodes, only the first rank may be a program of its own.
    fn judge_lone_rank_here(&mut self) {
        if self.step.node_index > 0 || self.board.rank_offset() > 0 {
            self.confirm_copies();
        }
    }

    pub fn confirm_copies(&mut self) {
        if let Some(LoneRank { finding, .. }) = self.lone_rank.take() {
            self.has_told_of_copies = true;
            self.publish("finding", When::Run, finding);
        }
    }

    /// Of the node's crashes, only the step's own are kept.
    pub fn read_kernel_log(&mut self) {
        let Some(log) = &mut self.kernel_log else { return };
        log.catch_up();
        for crash in std::mem::take(&mut log.crashes) {
            if self.is_the_steps(crash.pid) {
                self.crashes.push((crash, Instant::now()));
            }
        }
        self.crashes.drain(..self.crashes.len().saturating_sub(MOST_CRASHES));
    }

    /// `pid` is from the kernel's log, and its process may be gone.
    pub fn is_the_steps(&self, pid: i32) -> bool {
        let Some(memory) = self.memory.as_ref().filter(|memory| memory.shares_the_kernels_pids) else {
            return false;
        };
        memory
            .has_process(pid)
            .unwrap_or_else(|| self.threads.contains(&pid) || self.tasks.iter().any(|task| task.pid == pid))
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
        self.note_cause("ended", finding);
        self.voice.say(News::Ends(finding.id));
        if self.step.nodes > 1 {
            let turn = turn_to_end(self.step.node_index, self.step.nodes);
            self.errands.plan(Errand::EndStep, Instant::now() + BEFORE_THE_END + turn);
        } else {
            self.kill_here();
        }
    }

    pub fn kill_here(&mut self) {
        (self.is_ending, self.has_killed) = (true, true);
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
        // One node of several may be idle while the others work, unless MPI or NCCL ties them together.
        let is_certain =
            self.voice.link.is_some() || self.step.nodes == 1 || stall.number("coupled") == Some(1);
        if is_certain && self.calls_for_the_end(&stall) {
            self.end_for(When::Run, &stall);
        }
    }
}
