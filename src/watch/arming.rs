//! Opens all that the watcher will need, once the tasks exist and before memory can run out.

use super::cgroup::Memory;
use super::kernel_log::KernelLog;
use super::oom_kills::KillReader;
use super::step_notes::StepNotes;
use super::throttle::Throttle;
use super::watcher::Watcher;
use crate::slurm::{api, fault};
use std::fmt::Display;
use std::hint::black_box;
use std::time::Duration;
use step::signs::complaints::{self, CgroupError};
use step::signs::duties;

const HEAP_TO_TOUCH: usize = 48 << 10;
const STACK_TO_TOUCH: usize = 32 << 10;

impl Watcher {
    pub fn arm(&mut self) {
        fault::point("watcher");
        let step = &self.prepared.step;
        let memory = match self.open_memory() {
            Ok(memory) => memory,
            Err(why) => {
                self.go_unwatched(&why);
                return;
            }
        };
        if !fault::point("no-kmsg") {
            self.open_kernel_log(&memory);
        }
        if memory.counts_the_tasks_kills() && !fault::point("old-kernel") {
            self.kills = Some(KillReader::new(&memory, &self.tasks));
        } else {
            self.go_unwatched(&complaints::KILLS_ARE_NOT_COUNTED);
        }
        self.throttle = Throttle::arm(&memory, step.origin.step);
        self.memory = Some(memory);
        if duties::hears_other_steps(step) {
            self.listen_to_other_steps();
        }
        if step.policy.measures_usage {
            self.sample();
        }
        // Heap and stack that this thread has once had are not charged again at the worst moment.
        drop(black_box(vec![1u8; HEAP_TO_TOUCH]));
        black_box([1u8; STACK_TO_TOUCH]);
    }

    fn open_memory(&self) -> Result<Memory, CgroupError> {
        let cgroup = self.prepared.cgroup.as_ref().map_err(CgroupError::clone)?;
        let mut memory = Memory::open(cgroup, duties::sets_oom_group(&self.prepared.step))?;
        // The kernel makes a file's buffer at the first read, which must not wait for a kill.
        memory.await_room(Duration::ZERO);
        if fault::point("own-pids") {
            memory.shares_the_kernels_pids = false;
        }
        Ok(memory)
    }

    fn open_kernel_log(&mut self, memory: &Memory) {
        let job = self.prepared.step.origin.step.job;
        match KernelLog::open(job, memory, &self.tasks) {
            Ok(log) => self.kernel_log = Some(log),
            Err(error) => {
                log::debug!(
                    "reports will name no process: the kernel's log cannot be opened: {error}"
                );
            }
        }
    }

    fn listen_to_other_steps(&mut self) {
        let origin = &self.prepared.step.origin;
        match StepNotes::start(origin.step.job, origin.uid) {
            Ok(notes) => self.step_notes = Some(notes),
            Err(error) => self.complain(&complaints::other_steps_are_unheard(&error)),
        }
    }

    fn go_unwatched(&self, why: &dyn Display) {
        self.prepared.page.set_unwatched();
        let step = self.prepared.step.origin.step;
        api::log(&complaints::oom_watcher_is_off(step, why));
    }
}
