//! Turns the kill counter of `memory.events` and the kernel's log into the details of each kill.

use super::cgroup::{Hit, JOB, Memory, ROOM_TIMEOUT, STEP};
use super::counters::read_bytes;
use super::handle::Task;
use super::kernel_log::KernelLog;
use protocol::finding::KIB;
use std::fs::File;
use step::kernel_log::kills::{Constraint, Kill, Usage};
use step::memory::kill::{Details, Scope, Victim};

/// Each takes one of slurmstepd's descriptors.
const MOST_PEAKS: usize = 512;

/// How Slurm numbers `task_N`, which differs by release.
#[derive(Clone, Copy)]
enum Numbering {
    LocalId,
    RankPlus(u32),
}

impl Numbering {
    fn of(self, task: &Task) -> Option<u32> {
        match self {
            Self::LocalId => Some(task.local_id),
            Self::RankPlus(offset) => task.rank.checked_add(offset),
        }
    }
}

pub struct KillReader {
    numbering: Option<Numbering>,
    /// Each task's rank and `memory.peak`, which outlives it (Linux 5.19 and later).
    peaks: Vec<(u32, File)>,
}

impl KillReader {
    pub fn new(memory: &Memory, tasks: &[Task]) -> Self {
        let numbering = tasks
            .last()
            .and_then(|last| match memory.task_number_of(last)? {
                number if number == last.local_id => Some(Numbering::LocalId),
                number => number.checked_sub(last.rank).map(Numbering::RankPlus),
            });
        let peak = |task: &Task| Some((task.rank, memory.open_peak(numbering?.of(task)?)?));
        Self {
            peaks: tasks
                .iter()
                .filter(|_| (2..=MOST_PEAKS).contains(&tasks.len()))
                .filter_map(peak)
                .collect(),
            numbering,
        }
    }

    /// The kills since the last call.
    pub fn read(
        &self,
        memory: &mut Memory,
        mut log: Option<&mut KernelLog>,
        tasks: &[Task],
        rank_offset: u32,
    ) -> Vec<Details> {
        let (counted, mut found) = (memory.new_kills(), Vec::new());
        if counted == 0 {
            return found;
        }
        // Before any wait, so that a later kill's limit is left for that kill.
        let hit = memory.limit_hit();
        memory.await_room(ROOM_TIMEOUT);
        log.iter_mut().for_each(|log| log.await_kill());
        // A group kill counts every process of the step, and its one victim twice.
        let mut left = if memory.is_group { 1 } else { counted };
        while left > 0 {
            let kill = log.as_mut().and_then(|log| log.kills.take());
            let kills = if kill.is_some() { 1 } else { left };
            found.push(Details {
                kills,
                ..self.details(memory, kill, hit, tasks, rank_offset)
            });
            left -= kills;
        }
        found
    }

    fn details(
        &self,
        memory: &Memory,
        kill: Option<Kill>,
        counted_hit: Hit,
        tasks: &[Task],
        rank_offset: u32,
    ) -> Details {
        let hit = match kill.as_ref().and_then(|kill| kill.constraint.as_ref()) {
            Some(Constraint::Cgroup(cgroup)) => memory.level_of(cgroup),
            Some(Constraint::Node | Constraint::Numa) => Hit::Node,
            None => counted_hit,
        };
        let (scope, own_level) = match hit {
            Hit::Level(level @ ..JOB) => (Some(Scope::Step), Some(level)),
            Hit::Level(JOB) => (Some(Scope::Job), Some(JOB)),
            Hit::Level(_) => (Some(Scope::Ancestor), None),
            Hit::Within => (Some(Scope::Inner), None),
            Hit::Node
                if kill
                    .as_ref()
                    .is_some_and(|kill| kill.constraint == Some(Constraint::Numa)) =>
            {
                (Some(Scope::Numa), None)
            }
            Hit::Node => (Some(Scope::Node), None),
            Hit::Unclear => (None, None),
        };
        // The victim frees its shared memory meanwhile, so the step's is read on both sides of the job's.
        let own_tmpfs_before = memory.levels[STEP].stat().shmem;
        let tmpfs = own_level.and_then(|level| memory.levels[level].stat().shmem);
        let rank = |task: &Task| task.rank.wrapping_add(rank_offset);
        let peak =
            |(rank, file): &(u32, File)| Some((rank.wrapping_add(rank_offset), read_bytes(file)?));
        let mut largest: Vec<(u32, u64)> = Vec::new();
        for (rank, peak) in self.peaks.iter().filter_map(peak) {
            largest.insert(
                largest.partition_point(|(_, other)| *other >= peak),
                (rank, peak),
            );
            largest.truncate(3);
        }
        let limit = if let Hit::Level(level) = hit {
            memory.levels[level].max()
        } else {
            None
        };
        // Linux 7 can log a young cgroup's figures before it has added them up.
        let is_current = |usage: &Usage| usage.total() > limit.unwrap_or(0) / 2;
        // The figures of a cgroup above the job's include other people's jobs.
        let own = kill
            .as_ref()
            .filter(|_| matches!(scope, Some(Scope::Step | Scope::Job | Scope::Inner)));
        Details {
            kills: 1,
            scope,
            limit,
            was_lowered: own_level.is_some_and(|level| memory.levels[level].was_lowered()),
            usage: own.and_then(|kill| kill.usage).filter(is_current),
            holders: own.map(|kill| kill.holders.clone()).unwrap_or_default(),
            asker: own.and_then(|kill| kill.asker.clone()),
            of_other_steps: if scope == Some(Scope::Job) {
                memory.held_by_other_steps()
            } else {
                0
            },
            shared_by_others: if scope == Some(Scope::Node) {
                shared_by_others(memory)
            } else {
                0
            },
            leftover: tmpfs
                .zip(memory.levels[STEP].stat().shmem.max(own_tmpfs_before))
                .map_or(0, |(all, own)| all.saturating_sub(own)),
            tmpfs,
            largest,
            ends_step: memory.is_group,

            victim: kill.map(|kill| {
                let itself = tasks
                    .iter()
                    .find(|task| task.pid == kill.pid && memory.shares_the_kernels_pids);
                let number = kill
                    .cgroup
                    .as_deref()
                    .and_then(|cgroup| memory.task_number(cgroup));
                let by_cgroup = || {
                    tasks.iter().find(|task| {
                        number.is_some() && self.numbering.and_then(|by| by.of(task)) == number
                    })
                };
                Victim {
                    rank: itself.or_else(by_cgroup).map(rank),
                    is_task: memory.shares_the_kernels_pids.then_some(itself.is_some()),
                    name: kill.name,
                    pid: kill.pid,
                    held: kill.held,
                }
            }),
            ..Details::default()
        }
    }
}

/// The node's shared memory and tmpfs files, without the job's own.
fn shared_by_others(memory: &Memory) -> u64 {
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let on_the_node = protocol::counter(&meminfo, "Shmem:").unwrap_or(0) * KIB;
    on_the_node.saturating_sub(memory.levels[JOB].stat().shmem.unwrap_or(0))
}
