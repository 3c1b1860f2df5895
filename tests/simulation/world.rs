//! Plays the kernel, the network, Slurm and the thin I/O around the state machines.

use crate::controller::Job;
use crate::node::{self, Node};
use crate::scenario::{Fault, Interruption, Link, Random, SECOND, Scenario, Time};
use protocol::finding::{Finding, Id, Owner, When};
use protocol::policy::RequeueRequest;
use protocol::wire::{JobFate, NodeEvent, Over, Reply};
use std::collections::BTreeMap;
use std::time::Duration;
use step::controller::State;
use step::exit::{Exit, Status};
use step::memory::kill::Scope;
use step::node::{Action, Call, Event, Start};
use step::requeue::{self, Progress, Stage};
use step::whole::{Input, Output, Settings, WholeStep};

const KILLED: Status = Status::Signal(9);
const TERMINATED: Status = Status::Signal(15);

/// A wrong belief about what is not known, which the invariants must notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    LostNodeCountsAsEnded,
    UnheardNodeIsIgnored,
    UnknownLimitIsTheNodes,
    HoldIsNeverLifted,
}

#[derive(Debug)]
enum Happening {
    /// The first task of a node has checked it, and reports to srun.
    Checked(usize),
    Fault(usize, Fault),
    Interruption(Interruption),
    TasksExit(usize, Status),
    LinkCloses(usize),
    ToNode(usize, Event),
    NodeTimer(usize),
    ToSrun(Input),
    SrunTimer,
    /// Slurm's own `--oom-kill-step`.
    SlurmEndsStep,
    Suspend,
    Resume,
    /// The thread that a node has started for a stage of a requeue makes its calls.
    Stage(usize, Stage),
}

/// What the invariants judge.
#[derive(Default)]
pub struct Seen {
    /// Those that have met a running task.
    pub faults: Vec<(Time, usize, Fault)>,
    pub output: Vec<(Time, String)>,
    pub log: Vec<(Time, String)>,
    pub calls: Vec<(Time, Call)>,
    /// When we killed a node's tasks, or asked Slurm to end the step.
    pub endings: Vec<Time>,
    pub interruption: Option<(Time, Interruption)>,
    pub requeued_at: Option<Time>,
    /// A node logs a stall when srun confirms it, and that answer has reached a node that still listened.
    pub is_stall_confirmed: bool,
}

pub struct World {
    pub scenario: Scenario,
    pub nodes: Vec<Node>,
    pub seen: Seen,
    pub job: Job,
    flaw: Option<Flaw>,
    random: Random,
    now: Time,
    srun: Option<WholeStep>,
    srun_timer: Option<Time>,
    finished_nodes: usize,
    queue: BTreeMap<(Time, usize), Happening>,
    planned: usize,
    step_tasks: u32,
    trace: Vec<String>,
}

fn in_milliseconds(time: Duration) -> Time {
    time.as_micros().div_ceil(1000) as Time
}

impl World {
    pub fn run(scenario: Scenario, flaw: Option<Flaw>) -> Self {
        let is_under_open_mpi = scenario.is_under_open_mpi;
        let mut world = Self {
            nodes: (0..scenario.nodes.len())
                .map(|index| Node::new(&scenario, index))
                .collect(),
            seen: Seen::default(),
            job: Job::new(scenario.rules, scenario.nodes.len(), scenario.seed),
            random: Random(!scenario.seed),
            now: 0,
            srun: Some(WholeStep::new(Settings {
                step: protocol::report::StepName::plain(7, 0),
                is_under_open_mpi,
                ..Settings::default()
            })),
            srun_timer: None,
            finished_nodes: 0,
            queue: BTreeMap::new(),
            planned: 0,
            step_tasks: 0,
            trace: Vec::new(),
            scenario,
            flaw,
        };
        world.job.partitions = world.scenario.partitions_now;
        world.start();
        while let Some(((time, _), happening)) = world.queue.pop_first() {
            assert!(
                time < 3600 * SECOND && world.planned < 10_000_000,
                "{}\nit never ends",
                world.history()
            );
            world.now = time;
            world.happen(happening);
        }
        world
    }

    pub fn history(&self) -> String {
        format!("{:?}\n{}", self.scenario, self.trace.join("\n"))
    }

    pub fn output(&self) -> String {
        self.seen
            .output
            .iter()
            .map(|(_, text)| text.as_str())
            .collect()
    }

    fn note(&mut self, what: std::fmt::Arguments) {
        self.trace.push(format!("{:7} {what}", self.now));
    }

    fn plan(&mut self, time: Time, happening: Happening) {
        self.planned += 1;
        self.queue.insert((time, self.planned), happening);
    }

    fn join(&mut self, index: usize) {
        // The watcher can see the verdict before it has received the connection.
        let start = Start {
            has_reached_srun: self.nodes[index].is_connected,
            ..Start::default()
        };
        self.tell_node(index, Event::Decided(start));
        if self.nodes[index].is_connected {
            self.tell_srun(Input::Joined {
                key: index as u64,
                node: node::name(index),
                local_tasks: self.scenario.tasks_per_node,
                step_tasks: self.step_tasks,
            });
            self.tell_node(index, Event::SrunReached);
        }
    }

    fn start(&mut self) {
        let counted =
            |node: &&Node| node.is_connected || self.flaw != Some(Flaw::UnheardNodeIsIgnored);
        self.step_tasks =
            self.nodes.iter().filter(counted).count() as u32 * self.scenario.tasks_per_node;
        let (time, interruption) = self.scenario.interruption;
        for index in 0..self.nodes.len() {
            if self.scenario.has_a_terminal {
                self.tell_node(index, Event::HasTerminal);
            }
            match self.scenario.checks_take {
                0 => self.join(index),
                delay => self.plan(delay, Happening::Checked(index)),
            }
            let plan = self.nodes[index].plan.clone();
            if plan.end < time {
                self.plan(plan.end, Happening::TasksExit(index, Status::SUCCESS));
            }
            if let Link::Closed(time) = plan.link {
                self.plan(time, Happening::LinkCloses(index));
            }
        }
        for (time, index, fault) in self.scenario.faults.clone() {
            self.plan(time, Happening::Fault(index, fault));
        }
        self.plan(time, Happening::Interruption(interruption));
        if !self.scenario.suspended.is_empty() {
            self.plan(self.scenario.suspended.start, Happening::Suspend);
            self.plan(self.scenario.suspended.end, Happening::Resume);
        }
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Checked(index) => self.join(index),
            Happening::Fault(index, fault) if self.nodes[index].ended.is_none() => {
                self.fault(index, fault)
            }
            Happening::Interruption(kind) if self.srun.is_some() => self.interrupt(kind),
            Happening::TasksExit(index, status) => self.exit_tasks(index, u32::MAX, status),
            Happening::LinkCloses(index) if self.nodes[index].is_connected => {
                self.hang_up(index);
                self.tell_node(index, Event::SrunLost);
            }
            Happening::ToNode(index, event) => {
                let confirms_a_stall = matches!(event, Event::Srun(Reply::Stalled { .. }));
                self.seen.is_stall_confirmed |= confirms_a_stall && self.nodes[index].is_connected;
                self.tell_node(index, event)
            }
            Happening::NodeTimer(index) if self.nodes[index].timer == Some(self.now) => {
                self.nodes[index].timer = None;
                self.tell_node(index, Event::Timer);
            }
            Happening::ToSrun(Input::Left(key))
                if self.flaw == Some(Flaw::LostNodeCountsAsEnded) =>
            {
                self.tell_srun(Input::From(key, NodeEvent::Over(Over::default())))
            }
            Happening::ToSrun(input) => self.tell_srun(input),
            Happening::SrunTimer if self.srun_timer == Some(self.now) => {
                self.srun_timer = None;
                self.tell_srun(Input::Timer);
            }
            Happening::SlurmEndsStep => self.signal_all(KILLED),
            Happening::Suspend => self.job.suspend(),
            Happening::Resume => self.job.resume(),
            Happening::Stage(index, stage) if !self.nodes[index].is_dead => {
                self.run_stage(index, &stage)
            }
            _ => {}
        }
    }

    fn fault(&mut self, index: usize, fault: Fault) {
        self.note(format_args!("{} has {fault:?}", node::name(index)));
        self.seen.faults.push((self.now, index, fault));
        match fault {
            Fault::Kill {
                hits_the_task,
                has_a_limit,
            } => self.kill(index, hits_the_task, has_a_limit),
            Fault::Crash => self.exit_tasks(index, 1, Status::Signal(11)),
            Fault::Exit => self.exit_tasks(index, 1, Status::Code(3)),
            Fault::LinkFalls => {
                let finding = Finding::fail(Id::RdmaLinkLost, Owner::Node, "a port went down");
                self.tell_node(index, Event::Found(When::Run, finding));
            }
            Fault::BadNode => {
                self.nodes[index].task_waits = true;
                let request = RequeueRequest {
                    id: Id::RdmaDenied,
                    nodes: node::name(index),
                    is_a_shortage: false,
                };
                self.tell_node(index, Event::AskedToRequeue(request));
            }
            Fault::NodeDies => {
                (self.nodes[index].is_dead, self.nodes[index].ended) = (true, Some(self.now));
                self.finish(index);
            }
        }
    }

    fn kill(&mut self, index: usize, hits_the_task: bool, has_a_limit: bool) {
        let is_group = self.scenario.policy().oom_kill_step;
        let unknown = (self.flaw == Some(Flaw::UnknownLimitIsTheNodes)).then_some(Scope::Node);
        if std::mem::replace(&mut self.nodes[index].reads_kills, !is_group) {
            let scope = if has_a_limit {
                Some(Scope::Job)
            } else {
                unknown
            };
            self.tell_node(index, Event::OomKill(node::kill(scope, is_group)));
        }
        // Slurm looks only when the node's first task exits.
        if is_group
            && self.scenario.slurm_has_option
            && self.nodes[index].running_tasks == self.scenario.tasks_per_node
        {
            let away = &self.scenario.controller_is_away;
            self.plan(
                if away.contains(&self.now) {
                    away.end
                } else {
                    self.now
                } + 100,
                Happening::SlurmEndsStep,
            );
        }
        self.exit_tasks(
            index,
            if is_group {
                u32::MAX
            } else {
                hits_the_task.into()
            },
            KILLED,
        );
    }

    fn interrupt(&mut self, kind: Interruption) {
        self.note(format_args!("{kind:?}"));
        self.seen.interruption = Some((self.now, kind));
        if self.job.is_active() {
            self.job.record.state = State::Over;
        }
        if kind == Interruption::SrunIsKilled {
            self.srun = None;
            (0..self.nodes.len())
                .for_each(|index| self.plan(self.now, Happening::LinkCloses(index)));
        }
        self.signal_all(TERMINATED);
    }

    fn signal_all(&mut self, status: Status) {
        for index in 0..self.nodes.len() {
            let delay = self.random.below(200);
            if self.nodes[index].ended.is_none() {
                self.plan(self.now + delay, Happening::TasksExit(index, status));
            }
        }
    }

    fn exit_tasks(&mut self, index: usize, most: u32, status: Status) {
        if self.nodes[index].ended.is_some() {
            return;
        }
        for _ in 0..self.nodes[index].running_tasks.min(most) {
            self.nodes[index].running_tasks -= 1;
            let local = self.nodes[index].running_tasks;
            let rank = index as u32 * self.scenario.tasks_per_node + local;
            self.tell_node(
                index,
                Event::TaskExited(Exit {
                    rank,
                    is_leader: local == 0,
                    status,
                    crash: None,
                    may_lack_stack: false,
                }),
            );
        }
        if self.nodes[index].running_tasks == 0 {
            self.nodes[index].ended = Some(self.now);
            self.tell_node(index, Event::AllExited(None));
        }
    }

    /// srun ends once it has heard of every task.
    fn finish(&mut self, index: usize) {
        self.nodes[index].is_finished = true;
        self.finished_nodes += 1;
        if self.finished_nodes == self.nodes.len() {
            self.plan(self.now + 50, Happening::ToSrun(Input::Close));
            // The script ends with its step.
            if self.job.is_active() {
                self.job.record.state = State::Over;
            }
        }
    }

    /// `direction` is 0 towards srun.
    fn send(&mut self, index: usize, direction: usize, message: Happening) {
        let delay = match self.nodes[index].plan.link {
            Link::Silent(since) if since <= self.now => return,
            Link::Slow(longest) => self.random.below(longest),
            _ => self.random.below(5),
        };
        let arrival = self.nodes[index].arrivals[direction].max(self.now + delay);
        self.nodes[index].arrivals[direction] = arrival;
        self.plan(arrival, message);
    }

    fn hang_up(&mut self, index: usize) {
        if std::mem::take(&mut self.nodes[index].is_connected) {
            self.send(index, 0, Happening::ToSrun(Input::Left(index as u64)));
        }
    }

    fn fate(&self) -> JobFate {
        if self.scenario.controller_is_away.contains(&self.now) {
            return JobFate::Other;
        }
        match self.seen.interruption {
            Some((at, Interruption::TimeLimit)) => {
                JobFate::TimedOut(Duration::from_millis(self.now - at))
            }
            Some((at, Interruption::Cancel)) => {
                JobFate::Cancelled(Duration::from_millis(self.now - at))
            }
            Some((_, Interruption::Requeue)) => JobFate::Cancelled(Duration::MAX),
            _ => JobFate::Other,
        }
    }

    fn print(&mut self, who: &str, text: String) {
        self.note(format_args!("{who} prints {text:?}"));
        self.seen.output.push((self.now, text));
    }

    fn tell_srun(&mut self, input: Input) {
        let Some(srun) = &mut self.srun else { return };
        let closes = matches!(input, Input::Close);
        for output in srun.on(input, Duration::from_millis(self.now)) {
            match output {
                Output::Print(text) => self.print("srun", text),
                Output::PassOn(_) => unreachable!("no scenario measures its need"),
                // The simulation has no batch step beside the step.
                Output::Requeue { .. } => {}
                Output::AskFate => self.tell_srun(Input::Fate(self.fate())),
                Output::Send(key, reply) => {
                    if reply != Reply::Heard {
                        self.note(format_args!(
                            "srun says {reply:?} to {}",
                            node::name(key as usize)
                        ));
                    }
                    self.send(
                        key as usize,
                        1,
                        Happening::ToNode(key as usize, Event::Srun(reply)),
                    );
                }
            }
        }
        self.srun.take_if(|_| closes);
        let due = self
            .srun
            .as_ref()
            .and_then(WholeStep::due)
            .map(|due| in_milliseconds(due).max(self.now));
        if let Some(due) = due
            && self.srun_timer != Some(due)
        {
            self.srun_timer = Some(due);
            self.plan(due, Happening::SrunTimer);
        }
    }

    fn tell_node(&mut self, index: usize, event: Event) {
        if self.nodes[index].is_dead {
            return;
        }
        for action in self.nodes[index]
            .machine
            .on(event, Duration::from_millis(self.now))
        {
            self.carry_out(index, action);
        }
        let due = self.nodes[index]
            .machine
            .due()
            .map(|due| in_milliseconds(due).max(self.now));
        if let Some(due) = due
            && self.nodes[index].timer != Some(due)
        {
            self.nodes[index].timer = Some(due);
            self.plan(due, Happening::NodeTimer(index));
        }
    }

    fn carry_out(&mut self, index: usize, action: Action) {
        if !matches!(action, Action::Inspect(_) | Action::Print(_)) && self.nodes.len() <= 20 {
            self.note(format_args!("{} does {action:?}", node::name(index)));
        }
        match action {
            Action::Print(text) => self.print(&node::name(index), text),
            Action::Log(line) => self.seen.log.push((self.now, line)),
            Action::Send(event) => self.send(
                index,
                0,
                Happening::ToSrun(Input::From(index as u64, event)),
            ),
            Action::HangUp => self.hang_up(index),
            Action::KillLocal => {
                self.seen.endings.push(self.now);
                self.plan(self.now, Happening::TasksExit(index, KILLED));
            }
            Action::Inspect(kind) => {
                let answer = self.nodes[index].inspection(&self.scenario, self.now);
                self.plan(
                    self.now + 20,
                    Happening::ToNode(index, Event::Inspected(kind, Some(answer))),
                );
            }
            Action::Sample { .. } => {}
            Action::PassOn(..) => unreachable!("no sample is answered"),
            Action::Call(call) => {
                let result = self.call(&call);
                self.tell_node(index, Event::Called(call, result));
            }
            Action::Requeue(stage) => {
                let delay = self.random.below(300);
                self.plan(self.now + delay, Happening::Stage(index, stage));
            }
            Action::AnswerTask { .. } => self.nodes[index].task_waits = false,
            Action::AskFate => self.tell_node(index, Event::Fate(self.fate())),
            Action::Finish => {
                self.finish(index);
                self.plan(self.now + 10, Happening::ToNode(index, Event::Stop));
            }
        }
    }

    fn run_stage(&mut self, index: usize, stage: &Stage) {
        /// A call to a controller that is away takes this long to fail, at most.
        const MESSAGE_TIMEOUT: Time = 60 * SECOND;
        let was_active = self.job.is_active();
        self.job.ignores_releases = self.flaw == Some(Flaw::HoldIsNeverLifted);
        self.job.is_away = self.scenario.controller_is_away.contains(&self.now);
        let progress = requeue::advance(stage, &self.nodes[index].step, &mut self.job);
        self.note(format_args!("{} gets {progress:?}", node::name(index)));
        if was_active && !self.job.is_active() {
            // A cancel can also come between a finished requeue and the end of its stage.
            let is_finished = self.job.record.restarts > 0
                && matches!(
                    progress,
                    Progress::Requeued | Progress::RequeuedUnchanged(_)
                );
            let is_requeued = self.job.record.state == State::Pending || is_finished;
            self.seen.requeued_at = is_requeued.then_some(self.now);
            self.interrupt(if is_requeued {
                Interruption::Requeue
            } else {
                Interruption::Cancel
            });
        }
        let mut answered = self.now;
        if self.job.is_away && matches!(progress, Progress::Postponed(_)) {
            answered = self
                .scenario
                .controller_is_away
                .end
                .min(self.now + MESSAGE_TIMEOUT);
        }
        self.plan(answered, Happening::ToNode(index, Event::Requeue(progress)));
    }

    fn call(&mut self, call: &Call) -> Result<(), String> {
        if self.scenario.controller_is_away.contains(&self.now) {
            return Err("no answer".into());
        }
        self.seen.calls.push((self.now, call.clone()));
        if *call == Call::EndStep {
            self.seen.endings.push(self.now);
            self.signal_all(KILLED);
        }
        Ok(())
    }
}
