//! Reads the details of each kill from the counters and from the kernel's log.

use super::cgroup::{JOB, Memory, STEP};
use super::counters::read_bytes;
use super::handle::Task;
use super::kernel_log::KernelLog;
use protocol::finding::KIB;
use std::fs::File;
use step::kernel_log::kills::Kill;
use step::memory::kill::{Details, Scope};
use step::signs::kills;
use step::signs::levels::Hit;
use step::signs::room::ROOM_TIMEOUT;
use step::signs::tasks::{Numbering, Roster};

/// Each takes one of slurmstepd's descriptors.
const MOST_PEAKS: usize = 512;

/// A task's `memory.peak`, which outlives the task (Linux 5.19 and later).
struct TaskPeak {
    rank: u32,
    file: File,
}

/// What is learnt and opened beforehand, so that a kill can be read while memory is short.
pub struct KillReader {
    numbering: Option<Numbering>,
    peaks: Vec<TaskPeak>,
}

impl KillReader {
    pub fn new(memory: &Memory, tasks: &[Task]) -> Self {
        let numbering = read_numbering(memory, tasks);
        let mut peaks = Vec::new();
        if let Some(numbering) = numbering
            && (2..=MOST_PEAKS).contains(&tasks.len())
        {
            for task in tasks {
                if let Some(number) = numbering.number_of(task)
                    && let Some(file) = memory.open_peak(number)
                {
                    peaks.push(TaskPeak {
                        rank: task.rank,
                        file,
                    });
                }
            }
        }
        Self { numbering, peaks }
    }

    /// Returns the kills since the last call.
    pub fn read(
        &self,
        memory: &mut Memory,
        mut log: Option<&mut KernelLog>,
        tasks: &[Task],
        rank_offset: u32,
    ) -> Vec<Details> {
        let counted = memory.new_kills();
        if counted == 0 {
            return Vec::new();
        }
        // This comes before any wait, so that a later kill's limit is left for that kill.
        let counted_hit = memory.limit_hit();
        memory.await_room(ROOM_TIMEOUT);
        if let Some(log) = &mut log {
            log.await_kill();
        }
        let roster = Roster {
            tasks,
            numbering: self.numbering,
            step_cgroup: memory.step_cgroup(),
            rank_offset,
            shares_the_kernels_pids: memory.shares_the_kernels_pids,
        };
        let mut found = Vec::new();
        let mut left = kills::number_to_report(counted, memory.is_group);
        while left > 0 {
            let logged = log.as_mut().and_then(|log| log.kills.take());
            // The kills that the log does not name share one report.
            let count = if logged.is_some() { 1 } else { left };
            let mut details = self.details(memory, logged, counted_hit, &roster);
            details.kills = count;
            found.push(details);
            left -= count;
        }
        found
    }

    fn details(
        &self,
        memory: &Memory,
        logged: Option<Kill>,
        counted_hit: Hit,
        roster: &Roster,
    ) -> Details {
        let logged_hit = Hit::by_the_log(logged.as_ref(), |cgroup| memory.level_of(cgroup));
        let mut details = self.read_counters(
            memory,
            logged_hit.unwrap_or(counted_hit),
            roster.rank_offset,
        );
        if let Some(kill) = logged {
            kills::add_logged_figures(&mut details, &kill);
            details.victim = Some(roster.victim_of(kill));
        }
        details
    }

    fn read_counters(&self, memory: &Memory, hit: Hit, rank_offset: u32) -> Details {
        let own_level = hit.own_level().map(|level| &memory.levels[level]);
        let mut details = Details {
            scope: hit.scope(),
            ends_step: memory.is_group,
            ..Details::default()
        };
        let own_tmpfs_before = memory.levels[STEP].stat().shmem;
        details.tmpfs = own_level.and_then(|level| level.stat().shmem);
        for peak in &self.peaks {
            if let Some(bytes) = read_bytes(&peak.file) {
                let rank = peak.rank.wrapping_add(rank_offset);
                kills::rank_by_peak(&mut details.largest, rank, bytes);
            }
        }
        if let Hit::Level(level) = hit {
            details.limit = memory.levels[level].max();
        }
        details.was_lowered = own_level.is_some_and(|level| level.was_lowered());
        match details.scope {
            Some(Scope::Job) => details.of_other_steps = memory.held_by_other_steps(),
            Some(Scope::Node) => details.shared_by_others = shared_by_others(memory),
            _ => {}
        }
        let own_tmpfs_after = memory.levels[STEP].stat().shmem;
        details.leftover = kills::leftover(details.tmpfs, own_tmpfs_before, own_tmpfs_after);
        details
    }
}

fn read_numbering(memory: &Memory, tasks: &[Task]) -> Option<Numbering> {
    let last = tasks.last()?;
    Numbering::infer(last, memory.task_number_of(last)?)
}

/// Returns the node's shared memory and tmpfs files, without the job's own.
fn shared_by_others(memory: &Memory) -> u64 {
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let on_the_node = protocol::counter(&meminfo, "Shmem:").unwrap_or(0) * KIB;
    on_the_node.saturating_sub(memory.levels[JOB].stat().shmem.unwrap_or(0))
}
