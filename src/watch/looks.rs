//! The source that has the running step looked at. Root itself reads none of the user's processes.

use super::cgroup::{ROOM_PATIENCE, STEP};
use super::context::Context;
use super::looker::{Failure, Looker};
use super::schedule::Schedule;
use super::sources::{Notice, Source, Woke};
use super::used_nodes::UsedNodes;
use crate::finding::text::{list, span};
use crate::finding::{Audience, Bytes, Finding, Id, Level, MIB, Owner, Subject, When};
use crate::gate::wire::News;
use crate::look::protocol::{self, Answer, Request};
use crate::policy::Mode;
use nix::poll::PollFlags;
use std::ffi::CString;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

/// With less, the look's own memory could get something killed.
const LEAST_HEADROOM: u64 = 32 * MIB;
/// Nobody waits for a look, so it can outlast a cold file system.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);
const MOST_FINDINGS: usize = 64;
/// For a killed look to be gone, so that Slurm can remove the step's cgroup.
const TIME_TO_DIE: Duration = Duration::from_millis(50);
/// A failure may have come with a fault that no look has seen yet, such as a full disk or a link that fell.
const TIME_FOR_A_LAST_LOOK: Duration = Duration::from_secs(1);
const STUCK: &str = "a look was killed but has not ended, so it may be stuck in the kernel. No further look starts. \
    If it is still there after the step has ended, Slurm may drain this node";

#[derive(Clone, Copy, PartialEq)]
enum LastLook {
    NotNeeded,
    Wanted,
    Running,
    Done,
}

pub struct Looks {
    schedule: Schedule,
    started: Instant,
    /// `None` once the tasks have ended.
    next: Option<Instant>,
    running: Option<Looker>,
    /// Until when the step's last exit waits for the running look.
    awaited_until: Option<Instant>,
    last_look: LastLook,
    used_nodes: UsedNodes,
    /// What one look leaves for the next. It is never read here.
    notes: String,
    carried: Option<Finding>,
    made: Vec<(Id, Level, Subject)>,
    has_read_the_counters: bool,
    is_stalled: bool,
    has_complained: bool,
}

impl Looks {
    pub fn new(schedule: Schedule, used_nodes: UsedNodes) -> Self {
        let mut looks = Self {
            schedule,
            started: Instant::now(),
            next: None,
            running: None,
            awaited_until: None,
            last_look: LastLook::NotNeeded,
            used_nodes,
            notes: String::new(),
            carried: None,
            made: Vec::new(),
            has_read_the_counters: false,
            is_stalled: false,
            has_complained: false,
        };
        looks.plan_next();
        looks
    }

    fn plan_next(&mut self) {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.next = Some(Instant::now() + self.schedule.wait(self.started.elapsed(), wall));
    }

    fn start(&mut self, context: &mut Context) -> Result<(), Failure> {
        let (step, Some(memory)) = (&context.step, &context.memory) else { return Ok(()) };
        // The kernel makes a file's buffer at the first read, and a kill may be under way right now.
        if !std::mem::replace(&mut self.has_read_the_counters, true) {
            memory.await_room(ROOM_PATIENCE);
        }
        context.growth.add(self.started.elapsed(), memory.levels[STEP].stat().anon.unwrap_or(0));
        if memory.headroom().is_some_and(|headroom| headroom < LEAST_HEADROOM) {
            log::debug!("the step is not inspected this time, since the job is near its memory limit");
            return Ok(());
        }
        let after_failure = self.last_look == LastLook::Running;
        let directories = context.directories.for_a_look().map(|dir| dir.filter(|_| after_failure));
        if !after_failure {
            context.threads = memory.threads();
        }
        let is_time_for_idle_nodes = self.started.elapsed() >= self.schedule.idle_after();
        let request = Request {
            version: protocol::VERSION,
            cgroup: memory.step_dir().into(),
            node: step.origin.node.clone(),
            job_nodes: step.job_nodes.clone(),
            nodes: step.nodes,
            tasks: step.tasks,
            local_tasks: step.local_tasks,
            is_shell: step.origin.step.is_shell(),
            needs: step.policy.needs.clone(),
            skips: step.policy.skips.clone(),
            wants_carrier: step.policy.mode == Mode::Report,
            watches_for_stall: step.policy.stall.is_some(),
            used_nodes: if is_time_for_idle_nodes { self.used_nodes.take() } else { None },
            after_failure,
            directories: directories.map(|dir| Some(dir?.as_raw_fd())),
            notes: self.notes.clone(),
        };
        let patience =
            step.policy.deadline.max(if self.schedule.is_fast { Duration::ZERO } else { LEAST_PATIENCE });
        let as_c_string = |path: PathBuf| CString::new(path.into_os_string().into_vec()).ok();
        let programs: Vec<_> = programs(context).into_iter().filter_map(as_c_string).collect();
        self.running = Some(Looker::start(&programs, &step.user, &request, patience)?);
        Ok(())
    }

    fn take_findings(&mut self, findings: Vec<Finding>, when: When, context: &mut Context) {
        for finding in findings {
            let key = (finding.id, finding.level, finding.subject.clone());
            if !self.made.contains(&key) && self.made.len() < MOST_FINDINGS {
                self.made.push(key);
                context.publish("finding", when, finding);
            }
        }
    }

    fn take_answer(&mut self, answer: Answer, context: &mut Context) {
        (self.notes, self.carried) = (answer.notes, answer.carried);
        self.take_findings(answer.findings, When::Run, context);
        if let Some(lone_rank) = answer.lone_rank {
            context.ask_about(lone_rank);
        }
        let still = Duration::from_secs(answer.still_seconds);
        context.long_stillness =
            if self.schedule.is_long(still, self.started.elapsed()) { still } else { Duration::ZERO };
        context.runs_srun = answer.runs_srun;
        self.judge_stillness(still, answer.is_coupled, context);
        if self.schedule.is_fast {
            context.complain("a look has answered");
        }
    }

    fn judge_stillness(&mut self, still: Duration, is_coupled: bool, context: &mut Context) {
        let (step, policy) = (context.step.origin.step, &context.step.policy);
        // A person at a terminal may think for as long as they like.
        let is_interactive = step.is_interactive() || context.voice.terminal.is_some();
        let is_watched = !is_interactive && !policy.skips.contains(Id::StepStalled);
        let is_stalled = is_watched && policy.stall.is_some_and(|limit| still >= limit);
        if std::mem::replace(&mut self.is_stalled, is_stalled) == is_stalled {
            return;
        }
        if !is_stalled {
            context.stall = None;
            return context.voice.say(News::Moving);
        }
        let limit = span(policy.stall.unwrap_or_default());
        let place = if context.step.nodes > 1 && context.voice.link.is_none() { " on this node" } else { "" };
        let stall = Finding::warn(Id::StepStalled, Owner::Job, format!("step {step} has had no output, file I/O or network traffic{place} for {limit}"))
            .cause("its processes may be waiting for each other; a hung MPI still uses all its CPU time")
            .fix("look at a rank with gdb or py-spy, or cancel the step; if it is only computing, raise --preflight-stall")
            .figure("seconds", still.as_secs())
            .figure("coupled", u32::from(is_coupled))
            .audience(Audience::Everyone);
        context.stall = Some(stall.clone());
        match &mut context.voice.link {
            Some(link) => link.send(News::Stalled(stall)),
            None => context.confirm_stall(),
        }
    }

    fn finish(&mut self, looker: Looker, context: &mut Context) -> Result<(), Failure> {
        let answer = looker.finish();
        if self.last_look == LastLook::Running {
            self.last_look = LastLook::Done;
            self.take_findings(answer?.findings, When::End, context);
        } else if self.next.is_some() && self.last_look != LastLook::Wanted && !context.is_ending {
            self.plan_next();
            self.take_answer(answer?, context);
        }
        Ok(())
    }

    fn start_last_look(&mut self, context: &mut Context) -> Result<(), Failure> {
        self.last_look = LastLook::Running;
        let started = self.start(context);
        if self.running.is_none() {
            self.last_look = LastLook::Done;
        }
        started
    }

    fn complain_once(&mut self, failure: &Failure, context: &Context) {
        if !std::mem::replace(&mut self.has_complained, true) {
            let programs = programs(context);
            let tried = list(programs.iter().map(|path| path.display()));
            context.complain(&format!(
                "inspecting the running step failed: the command {failure} (tried: {tried})"
            ));
        }
    }

    fn sum_up(&mut self, context: &mut Context) {
        let unseen = || {
            let message = match self.notes.is_empty() {
                true => {
                    "it is not known which network the step used: the step ended before it was inspected, or had too little free memory for that"
                }
                false => "no running program was seen to use MPI, NCCL, UCX or verbs between nodes",
            };
            Finding::skip(Id::TcpFallback, message).about(Subject::aspect("unseen"))
        };
        let spans_nodes = context.step.nodes > 1 && !self.has_complained;
        let carried = self.carried.take().or_else(|| spans_nodes.then(unseen));
        let peak = context.memory.as_ref().and_then(|memory| Some((memory.peak()?, memory.limit())));
        let peak = peak.map(|(peak, limit)| {
            let limit =
                limit.map_or("with no limit".into(), |limit| format!("of a limit of {}", Bytes(limit)));
            let message =
                format!("the step's memory peaked at {}, file cache included, {limit}", Bytes(peak));
            Finding::ok(Id::MemoryHeadroom, message).about(Subject::aspect("peak")).figure("peak", peak)
        });
        for finding in carried.into_iter().chain(peak) {
            context.publish("finding", When::End, finding);
        }
    }
}

fn programs(context: &Context) -> Vec<PathBuf> {
    protocol::places(context.step.command.as_deref(), crate::sys::own_path().as_deref())
}

impl Source for Looks {
    fn interest<'a>(&'a self, _: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        self.running.as_ref().map(Looker::interest)
    }

    /// No look starts while another is there, even one that is stuck in the kernel.
    fn due(&self, _: &Context) -> Option<Instant> {
        match &self.running {
            Some(looker) => [looker.due(), self.awaited_until].into_iter().flatten().min(),
            None if self.last_look == LastLook::Wanted => Some(self.started),
            None => self.next,
        }
    }

    fn wake(&mut self, _: PollFlags, context: &mut Context) -> Woke {
        let result = if let Some(looker) = self.running.take_if(|looker| looker.advance()) {
            self.finish(looker, context)
        } else if let Some(looker) = &mut self.running {
            let has_waited = self.awaited_until.take_if(|until| *until <= Instant::now()).is_some();
            if has_waited && !looker.was_let_go() {
                looker.let_go();
                self.awaited_until = Some(Instant::now() + TIME_TO_DIE);
            } else if looker.has_become_stuck(has_waited) {
                context.complain(STUCK);
            }
            return Woke::InVain;
        } else if self.last_look == LastLook::Wanted {
            self.start_last_look(context)
        } else if self.next.is_some() {
            self.plan_next();
            self.start(context)
        } else {
            Ok(())
        };
        if let Err(failure) = result {
            self.complain_once(&failure, context);
        }
        Woke::Usefully
    }

    fn hear(&mut self, notice: Notice, context: &mut Context) {
        if let Notice::TaskExited(exit) = notice {
            let is_worth_it = exit.is_a_failure()
                && !self.running.as_ref().is_some_and(Looker::is_slow)
                && !self.has_complained
                && !context.has_a_cause
                && !context.is_ending;
            if is_worth_it && self.last_look == LastLook::NotNeeded {
                self.last_look = LastLook::Wanted;
                self.running.iter_mut().for_each(Looker::let_go);
            }
        } else if self.next.take().is_some() {
            let has_a_last_look = matches!(self.last_look, LastLook::Wanted | LastLook::Running);
            let patience = match (has_a_last_look, self.schedule.is_fast) {
                (true, true) => 4 * TIME_FOR_A_LAST_LOOK,
                (true, false) => TIME_FOR_A_LAST_LOOK,
                (false, _) => TIME_TO_DIE,
            };
            self.awaited_until = Some(Instant::now() + patience);
            self.running.iter_mut().filter(|_| !has_a_last_look).for_each(Looker::let_go);
            if context.step.policy.mode == Mode::Report && matches!(notice, Notice::AllExited) {
                self.sum_up(context);
            }
        }
    }

    fn is_busy(&self, _: &Context) -> bool {
        (self.running.is_some() || self.last_look == LastLook::Wanted) && self.awaited_until.is_some()
    }
}
