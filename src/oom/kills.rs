//! Turns the kill counter and the kernel's log into accounts, and keeps a storm short.

use super::explain::{Account, Scope, Victim};
use super::kmsg::{Constraint, KernelLog, Kill, Parser, Usage};
use super::memory::{Hit, JOB, Memory, STEP, read_bytes};
use super::step::Task;
use crate::sys::wait_for;
use nix::poll::PollFlags;
use std::fs::File;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

const REPORTS_PER_STORM: u32 = 3;
/// Each takes one of slurmstepd's descriptors.
const MOST_PEAKS: usize = 512;
const STORM: Duration = Duration::from_secs(600);
/// The kernel counts a kill a moment before it logs the victim's figures.
const LAST_LINE_PATIENCE: Duration = Duration::from_millis(100);
/// A kill frees nothing if files in /dev/shm fill the limit.
const ROOM_PATIENCE: Duration = Duration::from_millis(200);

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

pub struct Kills {
    pub memory: Memory,
    log: Option<KernelLog>,
    parser: Parser,
    numbering: Option<Numbering>,
    /// Each task's rank and `memory.peak`, which outlives it (Linux 5.19 and later).
    peaks: Vec<(u32, File)>,
    storm: (u32, Instant),
    total: u64,
    unreported: u64,
}

impl Kills {
    pub fn new(memory: Memory, tasks: &[Task], reads_log: bool) -> Self {
        let numbering = tasks.last().and_then(|last| match memory.task_number_of(last)? {
            number if number == last.local_id => Some(Numbering::LocalId),
            number => number.checked_sub(last.rank).map(Numbering::RankPlus),
        });
        let peak = |task: &Task| Some((task.rank, memory.open_peak(numbering?.of(task)?)?));
        let log = KernelLog::open();
        if let Err(error) = &log {
            log::debug!("OOM reports will name no victim: the kernel's log cannot be opened: {error}");
        }
        Self {
            peaks: tasks
                .iter()
                .filter(|_| (2..=MOST_PEAKS).contains(&tasks.len()))
                .filter_map(peak)
                .collect(),
            log: log.ok().filter(|_| reads_log),
            parser: Parser::new(&memory.levels[STEP].cgroup, tasks.iter().map(|task| task.pid).collect()),
            memory,
            numbering,
            storm: (0, Instant::now()),
            total: 0,
            unreported: 0,
        }
    }

    pub fn forget_task(&mut self, pid: i32) {
        self.parser.forget_task(pid);
    }

    /// The accounts that are due; `None` if nothing has been killed since the last call.
    pub fn collect(&mut self, tasks: &[Task], rank_offset: u32) -> Option<Vec<Account>> {
        let counted = Some(self.memory.new_kills()).filter(|kills| *kills > 0)?;
        // Before any wait, so that a later kill's limit is left for that kill.
        let hit = self.memory.limit_hit();
        self.memory.await_room(ROOM_PATIENCE);
        // A group kill counts every process of the step, and its one victim twice.
        let mut left = if self.memory.is_group { 1 } else { counted };
        self.total += left;
        if self.storm.0 == 0 || self.storm.1.elapsed() > STORM {
            self.storm = (0, Instant::now());
        }
        self.read_log();
        let mut accounts = Vec::new();
        while left > 0 && self.storm.0 < REPORTS_PER_STORM {
            // Its last line may still be to come, and would make it a new kill.
            let kill = self.parser.kills.pop_front().inspect(|kill| self.parser.forget_task(kill.pid));
            let kills = if kill.is_some() { 1 } else { left };
            accounts.push(Account { kills, ..self.account(kill, hit, tasks, rank_offset) });
            left -= kills;
            self.storm.0 += 1;
        }
        if self.storm.0 >= REPORTS_PER_STORM {
            self.parser.kills.clear();
        }
        self.unreported += left;
        Some(accounts)
    }

    /// The kills without a report so far, and all kills.
    pub fn take_unreported(&mut self) -> Option<(u64, u64)> {
        (self.unreported > 0).then(|| (std::mem::take(&mut self.unreported), self.total))
    }

    fn read_log(&mut self) {
        let Some(log) = &mut self.log else { return };
        let until = Instant::now() + LAST_LINE_PATIENCE;
        log.read_into(&mut self.parser);
        while self.parser.kills.front().is_some_and(|kill| kill.held.is_none())
            && Instant::now() < until
            && wait_for(log.as_fd(), PollFlags::POLLIN, until)
        {
            log.read_into(&mut self.parser);
        }
    }

    fn account(&self, kill: Option<Kill>, counted_hit: Hit, tasks: &[Task], rank_offset: u32) -> Account {
        let memory = &self.memory;
        let hit = match kill.as_ref().and_then(|kill| kill.constraint.as_ref()) {
            Some(Constraint::Cgroup(cgroup)) => memory.level_of(cgroup),
            Some(Constraint::Node) => Hit::Node,
            None => counted_hit,
        };
        let (scope, own_level) = match hit {
            Hit::Level(level @ ..JOB) => (Some(Scope::Step), Some(level)),
            Hit::Level(JOB) => (Some(Scope::Job), Some(JOB)),
            Hit::Level(_) => (Some(Scope::Ancestor), None),
            Hit::Within => (Some(Scope::Inner), None),
            Hit::Node => (Some(Scope::Node), None),
            Hit::Unclear => (None, None),
        };
        let tmpfs = own_level.and_then(|level| memory.stat(level, "shmem"));
        let rank = |task: &Task| task.rank.wrapping_add(rank_offset);
        let peak = |(rank, file): &(u32, File)| Some((rank.wrapping_add(rank_offset), read_bytes(file)?));
        let mut largest: Vec<_> = self.peaks.iter().filter_map(peak).collect();
        largest.sort_by_key(|(_, peak)| std::cmp::Reverse(*peak));
        largest.truncate(3);
        let limit = if let Hit::Level(level) = hit { memory.levels[level].max() } else { None };
        // Linux 7 can log a young cgroup's figures before it has added them up.
        let is_current = |usage: &Usage| usage.total() > limit.unwrap_or(0) / 2;
        Account {
            kills: 1,
            scope,
            limit,
            // The figures of a cgroup above the job's include other people's jobs.
            usage: kill
                .as_ref()
                .and_then(|kill| kill.usage)
                .filter(is_current)
                .filter(|_| matches!(scope, Some(Scope::Step | Scope::Job | Scope::Inner))),
            leftover: tmpfs.zip(memory.stat(STEP, "shmem")).map_or(0, |(all, own)| all.saturating_sub(own)),
            tmpfs,
            largest,
            ends_step: memory.is_group,
            victim: kill.map(|kill| {
                let itself = tasks.iter().find(|task| task.pid == kill.pid);
                let number = kill.cgroup.as_deref().and_then(|cgroup| memory.task_number(cgroup));
                let by_cgroup = || {
                    tasks
                        .iter()
                        .find(|task| number.is_some() && self.numbering.and_then(|by| by.of(task)) == number)
                };
                Victim {
                    rank: itself.or_else(by_cgroup).map(rank),
                    is_task: itself.is_some(),
                    name: kill.name,
                    pid: kill.pid,
                    held: kill.held,
                }
            }),
        }
    }
}
