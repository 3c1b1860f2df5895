//! Reads what may explain a task's exit, and what the step has used once the last task is gone.

use super::watcher::Watcher;
use crate::shared_page::SharedPage;
use nix::sys::resource::{UsageWho, getrusage};
use protocol::finding::When;
use protocol::policy::Mode;
use step::exit::{Exit, Status};
use step::node::{Event, PeakMemory};

impl Watcher {
    pub fn task_exited(&mut self, local_id: u32, wait_status: i32) {
        let status = decode(wait_status);
        self.exited_tasks += 1;
        self.was_terminated = status.is_one_of(&["TERM"]);
        // The task may have decided and exited since the channel was last read.
        if !self.has_verdict {
            self.read_channel();
            // That may have taken the wake-up of a requeue's stage too.
            self.read_stage();
        }
        if let Some(place) = self.tasks.iter().position(|task| task.local_id == local_id) {
            self.report_exit(place, status);
        }
        if self.exited_tasks >= self.prepared.step.local_tasks {
            self.last_task_exited();
        } else if local_id == SharedPage::LEADER {
            // Slurm takes the terminal's closing for the end of the output.
            self.output.terminal = None;
        }
    }

    /// `place` is the task's index in `tasks`.
    fn report_exit(&mut self, place: usize, status: Status) {
        let task = self.tasks[place];
        let mut exit = Exit {
            rank: task.rank.wrapping_add(self.rank_offset),
            is_leader: task.local_id == SharedPage::LEADER,
            status,
            crash: None,
            may_lack_stack: false,
        };
        let origin = &self.prepared.step.origin;
        if let Some(report) = self.shm.explain(&exit, &self.directories, origin) {
            self.feed(Event::Found(When::End, report));
        }
        if status != Status::SUCCESS || self.output.terminal.is_some() {
            self.read_kills();
            self.read_kernel_log(When::End);
        }
        if let Some(log) = &mut self.kernel_log {
            log.task_exited(task.pid, &mut exit);
        }
        // A stranger may get its pid.
        self.tasks[place].pid = 0;
        self.feed(Event::TaskExited(exit));
    }

    fn last_task_exited(&mut self) {
        self.read_kills();
        if let Some(notes) = &mut self.step_notes
            && notes.is_a_requeue_under_way()
        {
            self.feed(Event::OtherStepRequeues);
        }
        if self.prepared.step.policy.measures_usage {
            self.sample();
            self.feed(Event::LargestProcess(largest_child()));
            if let Some(notes) = self.step_notes.take() {
                self.feed(Event::OtherSteps(notes.into_other_steps()));
            }
        }
        self.holds_last_exit = true;
        self.feed(Event::AllExited(self.peak_to_report()));
    }

    fn peak_to_report(&self) -> Option<PeakMemory> {
        if self.prepared.step.policy.mode != Mode::Report {
            return None;
        }
        let memory = self.memory.as_ref()?;
        Some(PeakMemory {
            bytes: memory.peak()?,
            limit: memory.limit(),
        })
    }
}

fn decode(wait_status: i32) -> Status {
    if libc::WIFSIGNALED(wait_status) {
        Status::Signal(libc::WTERMSIG(wait_status) as u8)
    } else {
        Status::Code(libc::WEXITSTATUS(wait_status) as u8)
    }
}

/// Returns the most bytes that any one of slurmstepd's reaped descendants has held.
fn largest_child() -> u64 {
    let Ok(children) = getrusage(UsageWho::RUSAGE_CHILDREN) else {
        return 0;
    };
    let kib = children.max_rss().unsigned_abs();
    kib << 10
}
