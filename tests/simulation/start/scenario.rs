//! What is asked for, and what really happens, at one start. Times are in milliseconds.

use crate::scenario::{NEVER, Random, SECOND, Time};
use protocol::policy::{Flag, Options, Policy, Site};

/// What the checks find on a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Good,
    Warning,
    /// A file server hangs, so the checks end at their deadline.
    Unknown,
    /// The node has a FAIL that is its own fault.
    Broken,
    /// The node has a FAIL that is the job's fault.
    WrongJob,
    /// The node looks good by itself, but lacks a port that the good ones have.
    LacksAPort,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    /// Each message takes this long.
    Takes(Time),
    NeverReached,
    /// srun gets the report, but the node never gets the reply.
    LosesTheReply,
}

/// What happens to a node's first task.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leader {
    Lives,
    Dies,
    Hangs,
}

/// What the watcher does if it is asked for a requeue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Watcher {
    Requeues,
    Declines,
    IsSilent,
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// When Slurm forks the node's tasks, which a prolog can delay.
    pub launch: Time,
    pub health: Health,
    pub link: Link,
    pub leader: Leader,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub options: Vec<(Flag, &'static str)>,
    pub settings: &'static str,
    pub is_batch: bool,
    pub nodes: Vec<Plan>,
    /// For how many nodes srun has a descriptor.
    pub room: usize,
    pub srun_dies: Time,
    pub watcher: Watcher,
}

impl Scenario {
    /// The step runs under `strict`.
    pub fn healthy(nodes: usize) -> Self {
        let plan = Plan {
            launch: 0,
            health: Health::Good,
            link: Link::Takes(1),
            leader: Leader::Lives,
        };
        Self {
            seed: 0,
            options: vec![(Flag::Mode, "strict")],
            settings: "",
            is_batch: false,
            nodes: vec![plan; nodes],
            room: nodes,
            srun_dies: NEVER,
            watcher: Watcher::Requeues,
        }
    }

    pub fn policy(&self) -> Policy {
        let mut options = Options::default();
        for (flag, value) in &self.options {
            options.set(*flag, Some(value)).unwrap();
        }
        let (site, errors) = Site::parse(self.settings.split_whitespace(), None);
        assert!(errors.is_empty());
        Policy::resolve(&site, &options)
    }

    /// srun opens no port for a single node.
    pub fn has_gate(&self) -> bool {
        self.nodes.len() > 1 && self.policy().gate_wait.is_some()
    }

    pub fn from_seed(seed: u64) -> Self {
        let random = &mut Random(seed);
        let mut nodes = random.pick(&[1, 1, 2, 2, 3, 4, 20]);
        if random.one_in(200) {
            nodes = random.pick(&[100, 1000]);
        }
        let mut scenario = Self::healthy(nodes);
        scenario.seed = seed;
        scenario.is_batch = nodes == 1 && random.one_in(2);
        scenario.watcher = random.pick(&[Watcher::Requeues, Watcher::Declines, Watcher::IsSilent]);
        scenario.choose_policy(random);
        for plan in &mut scenario.nodes {
            plan.launch = random.below(SECOND);
            plan.link = Link::Takes(1 + random.below(40));
        }
        for _ in 0..random.below(4) {
            scenario.any_node(random).health = random.pick(&[
                Health::Warning,
                Health::Unknown,
                Health::Unknown,
                Health::Broken,
                Health::Broken,
                Health::WrongJob,
                Health::LacksAPort,
            ]);
        }
        for _ in 0..random.pick(&[0, 0, 1, 2]) {
            scenario.add_trouble(random);
        }
        scenario
    }

    fn choose_policy(&mut self, random: &mut Random) {
        self.settings = random.pick(&[
            "",
            "gate_wait=5s health_check=1",
            "default=strict requeue=2",
            "default=strict health_check=1",
            "gate=0",
        ]);
        self.options.clear();
        if !random.one_in(5) {
            let mode = random.pick(&["strict", "strict", "strict", "warn", "report"]);
            self.options.push((Flag::Mode, mode));
        }
        if random.one_in(2) {
            self.options.push((Flag::Requeue, "3"));
        }
    }

    fn any_node(&mut self, random: &mut Random) -> &mut Plan {
        let index = random.below(self.nodes.len() as u64);
        &mut self.nodes[index as usize]
    }

    fn add_trouble(&mut self, random: &mut Random) {
        match random.below(7) {
            0 => self.any_node(random).launch = random.below(120 * SECOND),
            1 => self.any_node(random).link = Link::Takes(random.below(8 * SECOND)),
            2 => self.any_node(random).link = Link::NeverReached,
            3 => self.any_node(random).link = Link::LosesTheReply,
            4 => self.any_node(random).leader = random.pick(&[Leader::Dies, Leader::Hangs]),
            5 => self.room = random.below(self.nodes.len() as u64) as usize,
            _ => self.srun_dies = random.below(3 * SECOND),
        }
    }
}
