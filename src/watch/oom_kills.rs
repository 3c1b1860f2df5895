//! The source for `memory.events`. It turns the kill counter and the kernel's log into reports.

use super::cgroup::{Hit, JOB, Memory, ROOM_PATIENCE, STEP};
use super::context::Context;
use super::counters::read_bytes;
use super::errands::Errand;
use super::oom_words::{self, Details, Scope, Victim};
use super::sources::{Notice, Source, Woke};
use super::step::Task;
use crate::finding::{Finding, Owner, When};
use crate::gate::wire::{self, News};
use crate::kernel_log::KernelLog;
use crate::kernel_log::kills::{Constraint, Kill, Usage};
use crate::sys::wait_for;
use nix::poll::PollFlags;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// The total of a storm must not wait for the end of a step that hangs.
const END_OF_STORM: Duration = Duration::from_secs(10);
const REPORTS_PER_STORM: u32 = 3;
/// Each takes one of slurmstepd's descriptors.
const MOST_PEAKS: usize = 512;
const STORM: Duration = Duration::from_secs(600);
/// The kernel counts a kill a moment before it logs the victim's figures.
const LAST_LINE_PATIENCE: Duration = Duration::from_millis(100);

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
    numbering: Option<Numbering>,
    /// Each task's rank and `memory.peak`, which outlives it (Linux 5.19 and later).
    peaks: Vec<(u32, File)>,
    storm: (u32, Instant),
    total: u64,
    unreported: u64,
    /// Of the last report, which stands for the kills that get none.
    owner: Owner,
    total_due: Option<Instant>,
    /// Doubles with each total, so that a slow storm stays short too.
    end_of_storm: Duration,
    /// After a group kill the kernel may go on counting, and that is no news.
    is_over: bool,
}

impl Source for Kills {
    fn interest<'a>(&'a self, context: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((context.memory.as_ref().filter(|_| !self.is_over)?.events.as_fd(), PollFlags::POLLPRI))
    }

    fn due(&self, _: &Context) -> Option<Instant> {
        self.total_due
    }

    /// A job that churns file cache at its limit changes `memory.events` a hundred times a second.
    fn wake(&mut self, _: PollFlags, context: &mut Context) -> Woke {
        if self.total_due.is_some_and(|due| due <= Instant::now()) {
            self.report_total(context);
        }
        if self.report_kills(context) { Woke::Usefully } else { Woke::InVain }
    }

    fn hear(&mut self, notice: Notice, context: &mut Context) {
        let Notice::TaskExited(exit) = notice else {
            self.report_kills(context);
            return self.report_total(context);
        };
        if exit.status != 0 || context.voice.terminal.is_some() {
            self.report_kills(context);
        }
        if let Some(log) = &mut context.kernel_log {
            log.kills.forget_task(exit.task.pid);
        }
    }
}

impl Kills {
    pub fn new(memory: &Memory, tasks: &[Task]) -> Self {
        let numbering = tasks.last().and_then(|last| match memory.task_number_of(last)? {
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
            storm: (0, Instant::now()),
            total: 0,
            unreported: 0,
            owner: Owner::Job,
            total_due: None,
            end_of_storm: END_OF_STORM,
            is_over: false,
        }
    }

    /// Whether there was one.
    fn report_kills(&mut self, context: &mut Context) -> bool {
        let unreported_before = self.unreported;
        let Some(accounts) = self.collect(context) else { return false };
        let ends_step = context.memory.as_ref().is_some_and(|memory| memory.is_group);
        context.has_a_cause = true;
        for mut details in accounts {
            details.growth = context.growth.steady();
            let own_files = details.files().saturating_sub(details.leftover);
            details.holder = context.directories.holder_of(own_files, details.leftover);
            let report = oom_words::kill(&context.step, &details);
            self.owner = report.owner;
            tell(report, oom_words::outlook(&context.step, &details), ends_step, context);
        }
        if let count @ 1.. = self.unreported - unreported_before {
            context.voice.say(News::Kills(wire::Kills {
                report: None,
                count,
                outlook: None,
                ends_step: false,
            }));
        }
        if ends_step {
            self.is_over = true;
            context.kill_here();
            // Slurm looks after the first exit hook, and then ends a plain step by itself.
            let slurm_will = context.step.slurm_has_option
                && !context.step.is_heterogeneous
                && context.shared.exits.load(Ordering::SeqCst) == 0;
            if context.step.nodes > 1 && !slurm_will {
                context.errands.plan(Errand::EndStep, Instant::now());
            }
        }
        self.total_due = Instant::now().checked_add(self.end_of_storm);
        true
    }

    fn report_total(&mut self, context: &mut Context) {
        self.total_due = None;
        if self.unreported > 0 {
            let unreported = std::mem::take(&mut self.unreported);
            context.log(
                "oom",
                When::End,
                &oom_words::total(&context.step, self.owner, unreported, self.total),
            );
            self.end_of_storm = self.end_of_storm.saturating_mul(2);
        }
    }

    /// The accounts that are due; `None` if nothing has been killed since the last call.
    fn collect(&mut self, context: &mut Context) -> Option<Vec<Details>> {
        let memory = context.memory.as_mut().filter(|_| !self.is_over)?;
        let counted = Some(memory.new_kills()).filter(|kills| *kills > 0)?;
        // Before any wait, so that a later kill's limit is left for that kill.
        let hit = memory.limit_hit();
        memory.await_room(ROOM_PATIENCE);
        // A group kill counts every process of the step, and its one victim twice.
        let mut left = if memory.is_group { 1 } else { counted };
        self.total += left;
        if self.storm.0 == 0 || self.storm.1.elapsed() > STORM {
            self.storm = (0, Instant::now());
        }
        let mut log = context.kernel_log.as_mut().map(await_last_line);
        let mut accounts = Vec::new();
        while left > 0 && self.storm.0 < REPORTS_PER_STORM {
            let kill = log.as_mut().and_then(|log| log.kills.take());
            let kills = if kill.is_some() { 1 } else { left };
            let account = self.account(memory, kill, hit, &context.tasks, context.board.rank_offset());
            accounts.push(Details { kills, ..account });
            left -= kills;
            self.storm.0 += 1;
        }
        if let Some(log) = log.filter(|_| self.storm.0 >= REPORTS_PER_STORM) {
            log.kills.kills.clear();
        }
        self.unreported += left;
        Some(accounts)
    }

    fn account(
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
            Hit::Node if kill.as_ref().is_some_and(|kill| kill.constraint == Some(Constraint::Numa)) => {
                (Some(Scope::Numa), None)
            }
            Hit::Node => (Some(Scope::Node), None),
            Hit::Unclear => (None, None),
        };
        let tmpfs = own_level.and_then(|level| memory.levels[level].stat().shmem);
        let rank = |task: &Task| task.rank.wrapping_add(rank_offset);
        let peak = |(rank, file): &(u32, File)| Some((rank.wrapping_add(rank_offset), read_bytes(file)?));
        let mut largest: Vec<_> = self.peaks.iter().filter_map(peak).collect();
        largest.sort_by_key(|(_, peak)| std::cmp::Reverse(*peak));
        largest.truncate(3);
        let limit = if let Hit::Level(level) = hit { memory.levels[level].max() } else { None };
        // Linux 7 can log a young cgroup's figures before it has added them up.
        let is_current = |usage: &Usage| usage.total() > limit.unwrap_or(0) / 2;
        Details {
            kills: 1,
            scope,
            limit,
            // The figures of a cgroup above the job's include other people's jobs.
            usage: kill
                .as_ref()
                .and_then(|kill| kill.usage)
                .filter(is_current)
                .filter(|_| matches!(scope, Some(Scope::Step | Scope::Job | Scope::Inner))),
            leftover: tmpfs
                .zip(memory.levels[STEP].stat().shmem)
                .map_or(0, |(all, own)| all.saturating_sub(own)),
            tmpfs,
            largest,
            ends_step: memory.is_group,
            node_memory: nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |node| node.ram_total()),
            holder: None,
            growth: None,
            victim: kill.map(|kill| {
                let itself = tasks.iter().find(|task| task.pid == kill.pid && memory.shares_the_kernels_pids);
                let number = kill.cgroup.as_deref().and_then(|cgroup| memory.task_number(cgroup));
                let by_cgroup = || {
                    tasks
                        .iter()
                        .find(|task| number.is_some() && self.numbering.and_then(|by| by.of(task)) == number)
                };
                Victim {
                    rank: itself.or_else(by_cgroup).map(rank),
                    is_task: memory.shares_the_kernels_pids.then_some(itself.is_some()),
                    name: kill.name,
                    pid: kill.pid,
                    held: kill.held,
                }
            }),
        }
    }
}

fn await_last_line(log: &mut KernelLog) -> &mut KernelLog {
    let until = Instant::now() + LAST_LINE_PATIENCE;
    log.catch_up();
    while log.kills.kills.front().is_some_and(|kill| kill.held.is_none())
        && Instant::now() < until
        && wait_for(log.as_fd(), PollFlags::POLLIN, until)
    {
        log.catch_up();
    }
    log
}

/// A kill that ends the step is told in every mode.
fn tell(report: Finding, outlook: Option<String>, ends_step: bool, context: &mut Context) {
    context.log("oom", When::End, &report);
    let step = &context.step;
    let is_skipped = step.policy.skips.contains(report.id) || step.origin.step.is_extern();
    let is_asked_to_end = !ends_step && context.calls_for_the_end(&report);
    let is_told = context.is_for_the_user(&report) || (ends_step || is_asked_to_end) && !is_skipped;
    let kills = wire::Kills {
        count: report.number("kills").unwrap_or(1),
        report: Some(report.clone()).filter(|_| is_told),
        outlook: outlook.filter(|_| !is_asked_to_end),
        // As Slurm's own option does.
        ends_step: ends_step && !step.is_later_job_component,
    };
    context.voice.say(News::Kills(kills));
    context.note_cause("oom", &report);
    if is_asked_to_end {
        context.end_for(When::End, &report);
    }
}
