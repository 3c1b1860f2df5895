//! What is asked for, and what really happens, in one run. Times are in milliseconds.

use crate::controller::{JobSubmit, Rules};
use protocol::finding::MIB;
use protocol::policy::{Flag, Options, Policy, Site};
use std::ops::Range;

pub type Time = u64;
pub const SECOND: Time = 1000;
pub const NEVER: Time = u64::MAX / 4;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, end: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % end
    }

    pub fn one_in(&mut self, number: u64) -> bool {
        self.below(number) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    fn period(&mut self, latest_start: Time, longest: Time) -> Range<Time> {
        let start = self.below(latest_start);
        start..start + self.below(longest)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Of a task's child, or of the task. The kernel's log may not say whose limit it was.
    Kill {
        hits_the_task: bool,
        has_a_limit: bool,
    },
    Crash,
    Exit,
    LinkFalls,
    NodeDies,
    /// The node refuses the step for a fault of its own, and srun lets it ask for a requeue.
    BadNode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Good,
    /// Each message takes up to so long.
    Slow(Time),
    NeverReached,
    Closed(Time),
    /// From then on messages vanish, and neither side is told.
    Silent(Time),
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub link: Link,
    /// When nothing moves on the node.
    pub still: Range<Time>,
    /// When its tasks would exit with 0.
    pub end: Time,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interruption {
    Cancel,
    Requeue,
    TimeLimit,
    SrunIsKilled,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub options: Vec<(Flag, &'static str)>,
    pub settings: &'static str,
    pub nodes: Vec<Plan>,
    pub tasks_per_node: u32,
    /// MPI ties the nodes together, so they are still at the same times.
    pub is_coupled: bool,
    pub slurm_has_option: bool,
    pub is_under_open_mpi: bool,
    pub has_a_terminal: bool,
    /// How long the checks take on each node. The tasks other than the first do not wait for them.
    pub checks_take: Time,
    /// Each with its time and its node, in the order of time.
    pub faults: Vec<(Time, usize, Fault)>,
    pub interruption: (Time, Interruption),
    pub controller_is_away: Range<Time>,
    pub suspended: Range<Time>,
    pub rules: Rules,
    /// The list that sbatch was given.
    pub partitions: &'static str,
    /// The list that the job really has, which its owner or the site may have changed.
    pub partitions_now: &'static str,
}

impl Scenario {
    /// They work for 200 s, and have 400.
    pub fn healthy(nodes: usize) -> Self {
        Self {
            seed: 0,
            options: Vec::new(),
            settings: "",
            nodes: vec![
                Plan {
                    link: Link::Good,
                    still: 0..0,
                    end: 200 * SECOND
                };
                nodes
            ],
            tasks_per_node: 1,
            is_coupled: false,
            slurm_has_option: false,
            is_under_open_mpi: false,
            has_a_terminal: false,
            checks_take: 0,
            faults: Vec::new(),
            interruption: (400 * SECOND, Interruption::TimeLimit),
            controller_is_away: 0..0,
            suspended: 0..0,
            rules: Rules::GENEROUS,
            partitions: "",
            partitions_now: "main",
        }
    }

    pub fn policy(&self) -> Policy {
        let mut options = Options::default();
        self.options
            .iter()
            .for_each(|(flag, value)| options.set(*flag, Some(value)).unwrap());
        Policy::resolve(
            &Site::parse(self.settings.split_whitespace(), None).0,
            &options,
        )
    }

    pub fn from_seed(seed: u64) -> Self {
        let random = &mut Random(seed);
        let nodes = if random.one_in(400) {
            1000
        } else {
            random.pick(&[1, 1, 2, 2, 2, 3, 4, 20])
        };
        let mut scenario = Self {
            seed,
            settings: random.pick(&["", "comment=1", "health_check=1"]),
            tasks_per_node: random.pick(&[1, 2]),
            is_coupled: random.one_in(3),
            slurm_has_option: random.one_in(2),
            ..Self::healthy(nodes)
        };
        let options = [
            (Flag::Stall, random.pick(&["15s", "1m"])),
            (
                Flag::End,
                random.pick(&["step-stalled", "step-stalled", "step", "oom", "rdma"]),
            ),
            (Flag::OomKillStep, "1"),
        ];
        for option in options {
            if random.one_in(2) {
                scenario.options.push(option);
            }
        }
        scenario.choose_work_and_links(random);
        scenario.choose_faults(random);
        if random.one_in(4) {
            use Interruption::*;
            scenario.interruption = (
                random.below(200 * SECOND),
                random.pick(&[Cancel, Requeue, SrunIsKilled]),
            );
        }
        if random.one_in(4) {
            scenario.controller_is_away = random.period(150 * SECOND, 90 * SECOND);
        }
        if random.one_in(6) {
            scenario.suspended = random.period(100 * SECOND, 100 * SECOND);
        }
        if random.one_in(3) {
            scenario
                .options
                .push((Flag::OomRequeue, random.pick(&["100M", "150M", "1G", "1G"])));
            scenario.choose_rules(random);
        } else if random.one_in(8) {
            scenario.options.push((Flag::Requeue, "2"));
            scenario.faults = vec![(
                random.below(150 * SECOND),
                random.below(nodes as u64) as usize,
                Fault::BadNode,
            )];
            scenario.choose_rules(random);
        }
        scenario
    }

    fn choose_rules(&mut self, random: &mut Random) {
        let cap = random.pick(&[100, 130, 170]) * MIB;
        let mut rules = Rules {
            node_memory: random.pick(&[110, 160, 1000, 1000]) * MIB,
            late_limit: random.pick(&[100, 120, 1000, 1000]) * MIB,
            spare_nodes: random.pick(&[0, 1000]),
            own_nodes_are_draining: random.one_in(4),
            is_at_submit_limit: random.one_in(8),
            comment_length: random.pick(&[0, 0, 0, 0, 0, 20, 1000]),
            runs_on_a_sibling: random.one_in(20),
            refuses_late: random.one_in(10),
            loses_answers: random.one_in(4),
            ..Rules::GENEROUS
        };
        if random.one_in(4) {
            rules.job_submit = random.pick(&[JobSubmit::Rejects(cap), JobSubmit::RefusesChanges]);
        } else if random.one_in(4) && !rules.own_nodes_are_draining && !rules.is_at_submit_limit {
            // These two rules show only in a test job that passes.
            rules.job_submit = random.pick(&[
                JobSubmit::LowersInSilence(cap),
                JobSubmit::SendsElsewhere(cap),
            ]);
        }
        if random.one_in(5) {
            rules.is_cancelled_at_call = Some(random.below(16) as u32);
        } else if random.one_in(4) {
            rules.is_suspended_at_call = Some(random.below(16) as u32);
        }
        self.rules = rules;
    }

    fn choose_work_and_links(&mut self, random: &mut Random) {
        let (hang, has_bad_links) = (
            random.one_in(4).then(|| random.below(100 * SECOND)),
            random.one_in(2),
        );
        for plan in &mut self.nodes {
            match hang {
                Some(start) => (plan.still, plan.end) = (start..NEVER, NEVER),
                None if self.is_coupled => {}
                None => {
                    plan.end = 20 * SECOND + random.below(200 * SECOND);
                    let pause = random.period(100 * SECOND, 100 * SECOND);
                    plan.still = [0..0, 0..NEVER, pause][random.below(3) as usize].clone();
                }
            }
            if has_bad_links {
                let (time, delay) = (random.below(100 * SECOND), random.pick(&[200, 2500, 5000]));
                let bad = [
                    Link::Slow(delay),
                    Link::NeverReached,
                    Link::Closed(time),
                    Link::Silent(time),
                ];
                plan.link = if random.one_in(2) {
                    random.pick(&bad)
                } else {
                    Link::Good
                };
            }
        }
    }

    /// Different faults are far enough apart that it is clear which came first.
    fn choose_faults(&mut self, random: &mut Random) {
        let (mut time, nodes) = (0, self.nodes.len());
        for _ in 0..random.pick(&[0, 0, 1, 1, 2]) {
            time += 15 * SECOND + random.below(60 * SECOND);
            let kill = Fault::Kill {
                hits_the_task: random.one_in(2),
                has_a_limit: !random.one_in(4),
            };
            let fault = random.pick(&[
                kill,
                kill,
                kill,
                Fault::Crash,
                Fault::Exit,
                Fault::LinkFalls,
                Fault::NodeDies,
            ]);
            let first = random.below(nodes as u64) as usize;
            let hit = if random.one_in(3) {
                0..nodes
            } else {
                first..first + 1
            };
            self.faults
                .extend(hit.map(|node| (time + random.below(500), node, fault)));
        }
        self.faults.sort_by_key(|(time, ..)| *time);
    }
}
