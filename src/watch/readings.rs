//! Reads each source, and feeds what it has brought to the state machine. Nothing here may block for long.

use super::cgroup::Memory;
use super::handle::Task;
use super::watcher::Watcher;
use crate::slurm::fault;
use nix::poll::PollFlags;
use protocol::finding::When;
use protocol::wire::{self, Frame};
use std::time::Duration;
use step::memory::kill::Details;
use step::node::Event;
use step::signs::crashes::Whose;
use step::signs::tmpfs::JobFiles;

const FRAMES_IN_A_ROW: usize = 64;
/// Tests hold the watcher up for this long, which is more than srun has to confirm an event.
const INJECTED_HOLD_UP: Duration = Duration::from_secs(4);

impl Watcher {
    pub fn read_srun(&mut self) {
        let Some(invitation) = self.prepared.step.invitation else {
            return;
        };
        for _ in 0..FRAMES_IN_A_ROW {
            let Some((stream, received)) = &mut self.srun else {
                return;
            };
            match wire::receive(invitation.token, &*stream, received) {
                Frame::Lacks(_) => return,
                Frame::Foreign => self.feed(Event::SrunLost),
                Frame::Whole(reply) => {
                    received.clear();
                    self.feed(Event::Srun(reply));
                }
            }
        }
    }

    /// Returns whether there was a kill.
    pub fn read_memory_events(&mut self) -> bool {
        let has_kills = self.read_kills();
        // A file that has never been read counts as changed, so the wake-up alone proves nothing.
        if let Some(memory) = &self.memory
            && memory.limit_touches() > 0
        {
            self.feed(Event::LimitTouched);
        }
        has_kills
    }

    /// Returns whether there was a kill.
    pub fn read_kills(&mut self) -> bool {
        let (Some(reader), Some(memory)) = (&self.kills, &mut self.memory) else {
            return false;
        };
        let kills = reader.read(
            memory,
            self.kernel_log.as_mut(),
            &self.tasks,
            self.rank_offset,
        );
        let has_any = !kills.is_empty();
        for details in kills {
            self.report_kill(details);
        }
        if has_any && fault::point("held-up") {
            std::thread::sleep(INJECTED_HOLD_UP);
        }
        has_any
    }

    fn report_kill(&mut self, mut details: Details) {
        details.holder = self.directories.holder_of(&JobFiles::at(&details));
        if let Some(notes) = &mut self.step_notes {
            details.works_alone = notes.has_heard_no_step();
        }
        // After a group kill the kernel may go on counting, and that is no news.
        if details.ends_step {
            self.kills = None;
        }
        if self.node.wants_ceiling_for(&details) {
            self.learn_ceiling();
        }
        self.feed(Event::OomKill(details));
    }

    pub fn read_pressure(&mut self, ready: PollFlags) {
        let (Some(throttle), Some(memory)) = (&self.throttle, &self.memory) else {
            return;
        };
        if ready.intersects(PollFlags::POLLERR | PollFlags::POLLNVAL) {
            // The kernel has dropped the trigger, with its cgroup.
            self.throttle = None;
        } else if let Some(report) = throttle.diagnose(memory, &self.prepared.step.origin) {
            self.throttle = None;
            self.feed(Event::Found(When::Run, report));
        }
    }

    /// Returns whether the log had a finding for this step.
    pub fn read_kernel_log(&mut self, when: When) -> bool {
        let (Some(log), Some(memory)) = (&mut self.kernel_log, &self.memory) else {
            return false;
        };
        let whose_is = |pid| whose_process(pid, memory, &self.tasks, &self.inspector.threads);
        let findings = log.read(self.prepared, self.gpus, memory, &whose_is);
        let has_any = !findings.is_empty();
        for finding in findings {
            self.feed(Event::Found(when, finding));
        }
        has_any
    }

    /// Returns whether an inspection has ended.
    pub fn read_inspection(&mut self) -> bool {
        let Some((kind, answer)) = self.inspector.advance() else {
            return false;
        };
        let event = match self.inspector.take_waiting() {
            Some(next) => self.inspect(next),
            None => Some(Event::Inspected(kind, answer)),
        };
        if let Some(event) = event {
            self.feed(event);
        }
        true
    }
}

fn whose_process(pid: i32, memory: &Memory, tasks: &[Task], known_threads: &[i32]) -> Whose {
    if !memory.shares_the_kernels_pids {
        return Whose::Foreign;
    }
    if let Some(is_in_the_step) = memory.has_process(pid) {
        return if is_in_the_step {
            Whose::TheSteps
        } else {
            Whose::Foreign
        };
    }
    // The kernel wakes the log's readers late, so the process is mostly gone by now.
    // A task that has exited has the pid 0, and so has a driver's line about no process.
    let is_a_task = pid != 0 && tasks.iter().any(|task| task.pid == pid);
    if is_a_task || known_threads.contains(&pid) {
        return Whose::TheSteps;
    }
    Whose::Unknown
}
