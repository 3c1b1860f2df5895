//! The node's tasks, and which of them an OOM kill has hit.

use crate::kernel_log::kills::Kill;
use crate::memory::kill::Victim;

/// One of the step's tasks on this node.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub pid: i32,
    pub local_id: u32,
    /// The rank counts within the task's component of a heterogeneous step.
    pub rank: u32,
}

/// How Slurm numbers the cgroups `task_N`, which differs by release.
#[derive(Clone, Copy)]
pub enum Numbering {
    LocalId,
    RankPlus(u32),
}

impl Numbering {
    /// Infers the numbering from one task and the number of its cgroup.
    pub fn infer(task: &Task, number: u32) -> Option<Self> {
        if number == task.local_id {
            return Some(Self::LocalId);
        }
        Some(Self::RankPlus(number.checked_sub(task.rank)?))
    }

    pub fn number_of(self, task: &Task) -> Option<u32> {
        match self {
            Self::LocalId => Some(task.local_id),
            Self::RankPlus(offset) => task.rank.checked_add(offset),
        }
    }
}

/// Returns the N of the step's `task_N` that `cgroup` lies in.
pub fn task_number(cgroup: &str, step_cgroup: &str) -> Option<u32> {
    let rest = cgroup.strip_prefix(step_cgroup)?.strip_prefix("/task_")?;
    rest.split('/').next()?.parse().ok()
}

/// All that is needed to tie a process in the kernel's log to a rank.
pub struct Roster<'a> {
    pub tasks: &'a [Task],
    pub numbering: Option<Numbering>,
    pub step_cgroup: &'a str,
    pub rank_offset: u32,
    /// Without this, the pids in the kernel's log are not those of `tasks`.
    pub shares_the_kernels_pids: bool,
}

impl Roster<'_> {
    pub fn victim_of(&self, kill: Kill) -> Victim {
        let mut itself = None;
        let mut is_task = None;
        if self.shares_the_kernels_pids {
            itself = self.tasks.iter().find(|task| task.pid == kill.pid);
            is_task = Some(itself.is_some());
        }
        let task = itself.or_else(|| self.task_in(kill.cgroup.as_deref()?));
        Victim {
            rank: task.map(|task| task.rank.wrapping_add(self.rank_offset)),
            is_task,
            name: kill.name,
            pid: kill.pid,
            held: kill.held,
        }
    }

    fn task_in(&self, cgroup: &str) -> Option<&Task> {
        let number = task_number(cgroup, self.step_cgroup)?;
        let numbering = self.numbering?;
        self.tasks
            .iter()
            .find(|task| numbering.number_of(task) == Some(number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TASK: Task = Task {
        pid: 50,
        local_id: 1,
        rank: 5,
    };

    fn victim(pid: i32, cgroup: &str, shares_the_kernels_pids: bool) -> Victim {
        let roster = Roster {
            tasks: &[TASK],
            numbering: Some(Numbering::LocalId),
            step_cgroup: "/user",
            rank_offset: 100,
            shares_the_kernels_pids,
        };
        roster.victim_of(Kill {
            pid,
            cgroup: Some(cgroup.into()),
            ..Kill::default()
        })
    }

    #[test]
    fn the_numbering_is_inferred_from_one_task() {
        assert!(matches!(
            Numbering::infer(&TASK, 1),
            Some(Numbering::LocalId)
        ));
        assert!(matches!(
            Numbering::infer(&TASK, 7),
            Some(Numbering::RankPlus(2))
        ));
        assert!(Numbering::infer(&TASK, 3).is_none());
    }

    #[test]
    fn a_tasks_child_is_found_by_its_cgroup() {
        let child = victim(51, "/user/task_1/inner", true);
        assert_eq!(child.rank, Some(105));
        assert_eq!(child.is_task, Some(false));
    }

    #[test]
    fn a_pid_counts_only_in_the_kernels_namespace() {
        assert_eq!(victim(50, "/elsewhere", true).rank, Some(105));
        assert_eq!(victim(50, "/elsewhere", false).rank, None);
        assert_eq!(victim(50, "/elsewhere", false).is_task, None);
    }
}
