//! Plays one start. It stands in for the tasks' and srun's I/O, and notes all that the machines do.

use super::scenario::{Health, Leader, Link, Plan, Scenario, Watcher};
use crate::node::name;
use crate::scenario::{NEVER, Time};
use checks::forecast::summary::{PortSummary, Summary};
use cli::gate::compare::FabricGroups;
use protocol::finding::{Finding, Id, Level, Owner};
use protocol::policy::{Policy, RequeueRequest};
use protocol::report::StepId;
use protocol::report::logfmt::Origin;
use protocol::timeouts::Patience;
use protocol::wire::{Blame, NodeReport, Reply};
use std::collections::BTreeMap;
use std::time::Duration;
use step::facts::Step;
use step::node::Verdict;
use step::start::{
    self, Action, Event, Gate, GateInput, GateOutput, Next, NodeStart, QUESTION_TO_ROOT,
    Surroundings,
};

const TIME_OF_THE_CHECKS: Time = 5;
const TIME_OF_A_REQUEUE: Time = 50;

/// A fault that is put in on purpose, to show that the invariants find it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    UnknownCountsAsFail,
    GateClosesEarly,
    GateHasNoTimer,
    RefusalIsAlwaysUnanimous,
    EveryNodeActs,
}

#[derive(Debug, Default)]
pub struct Node {
    /// This is what the node's tasks share. The first verdict stands.
    pub verdict: Option<(Time, Verdict)>,
    /// When srun got the node's report.
    pub heard: Option<Time>,
    /// The node had given up on srun before a reply came.
    pub missed_the_reply: bool,
    /// The tasks have started because nobody gave a verdict in time.
    pub has_timed_out: bool,
    pub log: Vec<String>,
    pub has_run_health_check: bool,
    awaits_srun: bool,
}

impl Node {
    pub fn has_started(&self) -> bool {
        matches!(self.verdict, Some((_, Verdict::Start)))
    }
}

/// What really happened.
#[derive(Debug)]
pub struct World {
    pub scenario: Scenario,
    pub nodes: Vec<Node>,
    pub output: String,
    pub requeues: Vec<RequeueRequest>,
}

enum Happening {
    ToNode(usize, Event),
    /// This is a reply, or the end of the node's patience. Only the first of the two counts.
    FromSrun(usize, Event),
    ToGate(usize, NodeReport),
    GateTimer,
    LeaderDies(usize),
    TasksStopWaiting(usize),
}

struct Player<'a> {
    world: World,
    flaw: Option<Flaw>,
    now: Time,
    /// The second number keeps the order of what happens at the same time.
    future: BTreeMap<(Time, u64), Happening>,
    planned: u64,
    starts: Vec<NodeStart<'a>>,
    gate: Gate<FabricGroups>,
    is_port_open: bool,
    connections: usize,
}

impl World {
    pub fn run(scenario: Scenario, flaw: Option<Flaw>) -> Self {
        let policy = scenario.policy();
        let steps: Vec<Step> = (0..scenario.nodes.len())
            .map(|index| step_on(index, &scenario, &policy))
            .collect();
        let surroundings = Surroundings {
            has_gate: scenario.has_gate(),
            has_watcher: true,
            rank_offset: 0,
        };
        let mut player = Player {
            world: Self {
                nodes: steps.iter().map(|_| Node::default()).collect(),
                scenario,
                output: String::new(),
                requeues: Vec::new(),
            },
            flaw,
            now: 0,
            future: BTreeMap::new(),
            planned: 0,
            starts: steps
                .iter()
                .map(|step| NodeStart::new(step, surroundings))
                .collect(),
            gate: Gate::new(
                protocol::report::StepName::plain(7, 0),
                FabricGroups::default(),
            ),
            is_port_open: true,
            connections: 0,
        };
        for index in 0..steps.len() {
            player.launch(index, &policy);
        }
        player.play();
        player.world
    }
}

pub fn millis(time: Duration) -> Time {
    time.as_millis() as Time
}

fn step_on(index: usize, scenario: &Scenario, policy: &Policy) -> Step {
    let origin = Origin {
        step: StepId {
            job: 7,
            step: if scenario.is_batch { StepId::BATCH } else { 0 },
        },
        array_task: None,
        uid: 1000,
        node: name(index),
    };
    let nodes = scenario.nodes.len() as u32;
    Step {
        nodes,
        tasks: 2 * nodes,
        local_tasks: 2,
        node_index: index as u32,
        ..Step::alone(origin, policy.clone())
    }
}

fn finding_of(health: Health) -> Option<Finding> {
    match health {
        Health::Good | Health::LacksAPort => None,
        Health::Warning => Some(Finding::warn(Id::CpuAffinity, Owner::Job, "crowded")),
        Health::Unknown => Some(Finding::unknown(Id::ProbeFailed, "no answer")),
        Health::Broken => Some(Finding::fail(Id::ShmSmall, Owner::Node, "full")),
        Health::WrongJob => Some(Finding::fail(Id::MemlockLow, Owner::Job, "low")),
    }
}

fn fabric_of(health: Health) -> Option<String> {
    if health == Health::Unknown {
        return None;
    }
    let port = |name: &str, usable: bool| PortSummary {
        name: name.into(),
        link: checks::probe::rdma::Link::InfiniBand,
        usable,
        gbps: Some(400),
    };
    let summary = Summary {
        ports: vec![port("a", true), port("b", health != Health::LacksAPort)],
        counts_on_all: true,
    };
    Some(serde_json::to_string(&summary).unwrap())
}

impl Player<'_> {
    fn plan_of(&self, index: usize) -> Plan {
        self.world.scenario.nodes[index]
    }

    fn at(&mut self, time: Time, happening: Happening) {
        self.planned += 1;
        self.future.insert((time, self.planned), happening);
    }

    fn launch(&mut self, index: usize, policy: &Policy) {
        let plan = self.plan_of(index);
        let deadline = plan.launch + millis(start::longest_wait(policy));
        self.at(deadline, Happening::TasksStopWaiting(index));
        let mut checked = plan.launch + TIME_OF_THE_CHECKS;
        if plan.health == Health::Unknown {
            checked = plan.launch + millis(policy.deadline);
        }
        let mut findings = Vec::from_iter(finding_of(plan.health));
        if self.flaw == Some(Flaw::UnknownCountsAsFail) && plan.health == Health::Unknown {
            findings[0].level = Level::Fail;
        }
        let fabric = fabric_of(plan.health);
        match plan.leader {
            Leader::Lives => {
                let event = Event::Checked { findings, fabric };
                self.at(checked, Happening::ToNode(index, event));
            }
            Leader::Dies => self.at(checked, Happening::LeaderDies(index)),
            Leader::Hangs => {}
        }
    }

    fn play(&mut self) {
        while let Some(((now, _), happening)) = self.future.pop_first() {
            self.now = now;
            match happening {
                Happening::ToNode(index, event) => self.feed_node(index, event),
                Happening::FromSrun(index, event) => self.hear_from_srun(index, event),
                Happening::ToGate(index, report) => self.report(index, report),
                Happening::GateTimer => self.feed_gate(GateInput::Timer),
                Happening::LeaderDies(index) => self.decide(index, Verdict::Start),
                Happening::TasksStopWaiting(index) => {
                    let node = &mut self.world.nodes[index];
                    node.has_timed_out = node.verdict.is_none();
                    self.decide(index, Verdict::Start);
                }
            }
        }
        self.feed_gate(GateInput::Close);
    }

    fn decide(&mut self, index: usize, verdict: Verdict) {
        let shared = &mut self.world.nodes[index].verdict;
        shared.get_or_insert((self.now, verdict));
    }

    fn feed_node(&mut self, index: usize, event: Event) {
        let turn = self.starts[index].on(event);
        let node = &mut self.world.nodes[index];
        for action in turn.actions {
            match action {
                Action::Print(text) => self.world.output += &text,
                Action::Log(line) => node.log.push(line),
                Action::RunHealthCheck => node.has_run_health_check = true,
                Action::NoteTold(..) | Action::NoteRefusal(..) => {}
            }
        }
        match turn.next {
            Next::AskSrun(report) => self.ask_srun(index, report),
            Next::AskToRequeue(request) => self.ask_to_requeue(index, request),
            Next::Decide(verdict) => self.decide(index, verdict),
        }
    }

    fn ask_to_requeue(&mut self, index: usize, request: RequeueRequest) {
        self.world.requeues.push(request);
        let (delay, event) = match self.world.scenario.watcher {
            Watcher::Requeues => (TIME_OF_A_REQUEUE, Event::Requeued),
            Watcher::Declines => (TIME_OF_A_REQUEUE, Event::NotRequeued),
            Watcher::IsSilent => (millis(QUESTION_TO_ROOT), Event::WatcherIsSilent),
        };
        self.at(self.now + delay, Happening::ToNode(index, event));
    }

    fn delay_of(&self, index: usize) -> Time {
        match self.plan_of(index).link {
            Link::Takes(delay) => delay,
            Link::LosesTheReply => 1,
            Link::NeverReached => NEVER,
        }
    }

    fn ask_srun(&mut self, index: usize, report: NodeReport) {
        self.world.nodes[index].awaits_srun = true;
        let patience = Patience::of(report.wait_ms);
        let delay = self.delay_of(index);
        let silence = Happening::FromSrun(index, Event::SrunIsSilent);
        // Connecting takes a message in each direction.
        if 2 * delay > millis(patience.to_connect) {
            return self.at(self.now + millis(patience.to_connect), silence);
        }
        let connected = self.now + 2 * delay;
        self.at(connected + millis(patience.for_the_reply), silence);
        self.at(connected + delay, Happening::ToGate(index, report));
    }

    fn hear_from_srun(&mut self, index: usize, event: Event) {
        let node = &mut self.world.nodes[index];
        if !node.awaits_srun {
            return;
        }
        node.awaits_srun = false;
        node.missed_the_reply = matches!(event, Event::SrunIsSilent);
        self.feed_node(index, event);
    }

    fn report(&mut self, index: usize, report: NodeReport) {
        if !self.is_port_open || self.now >= self.world.scenario.srun_dies {
            let refused = Happening::FromSrun(index, Event::SrunIsSilent);
            return self.at(self.now + self.delay_of(index), refused);
        }
        self.world.nodes[index].heard = Some(self.now);
        let has_room = self.connections < self.world.scenario.room;
        self.connections += 1;
        self.feed_gate(GateInput::Report {
            key: index as u64,
            report,
            has_room,
        });
        if self.gate.has_heard_all() || self.flaw == Some(Flaw::GateClosesEarly) {
            self.is_port_open = false;
            self.feed_gate(GateInput::Close);
        }
    }

    fn feed_gate(&mut self, input: GateInput) {
        if self.now >= self.world.scenario.srun_dies {
            return;
        }
        let was_due = self.gate.due();
        for output in self.gate.on(input, Duration::from_millis(self.now)) {
            match output {
                GateOutput::Print(text) => self.world.output += &text,
                GateOutput::Reply { key, reply, stays } => self.reply(key as usize, reply, stays),
            }
        }
        let is_new = self.gate.due() != was_due && self.flaw != Some(Flaw::GateHasNoTimer);
        if is_new && let Some(due) = self.gate.due() {
            self.at(millis(due), Happening::GateTimer);
        }
    }

    fn reply(&mut self, index: usize, mut reply: Reply, stays: bool) {
        if !stays {
            self.connections -= 1;
        }
        if let Reply::Verdict {
            is_unanimous,
            blame,
            ..
        } = &mut reply
        {
            *is_unanimous |= self.flaw == Some(Flaw::RefusalIsAlwaysUnanimous);
            if blame.is_some() && self.flaw == Some(Flaw::EveryNodeActs) {
                *blame = Some(Blame::Nodes(name(index)));
            }
        }
        if let Link::Takes(delay) = self.plan_of(index).link {
            let event = Event::SrunReplied(reply);
            self.at(self.now + delay, Happening::FromSrun(index, event));
        }
    }
}
