//! A thread in slurmstepd that watches the running step, explains a bad ending, and ends the step if asked.
//!
//! Hooks only send it requests. Under `contain_spank` they run in a throwaway process that shares
//! nothing but memory, so whatever must last is opened and done by the thread.

mod cgroup;
mod context;
mod counters;
mod directories;
mod errands;
mod failures;
mod gifts;
mod growth;
mod kernel_news;
mod limiter;
mod link;
pub mod looker;
mod looks;
mod oom_kills;
mod oom_words;
pub mod questions;
mod replies;
mod requests;
mod schedule;
mod shm;
mod sources;
mod step;
mod stragglers;
mod throttle;
mod used_nodes;
mod voice;
mod watcher;

use context::Context;
pub use gifts::Gift;
use requests::{Envelope, NODE_IS_AT_FAULT, Request, Shared};
pub use shm::listen_for_closes;
pub use step::{MemoryRequest, Slurm, Step, Task};
pub use used_nodes::{StepNote, tell_batch_step};

use crate::gate::Board;
use crate::report;
use crate::sys::{Doorbell, spawn_deaf};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// How long a hook waits for the thread. Later ones do not wait until it has answered again.
const PATIENCE: Duration = Duration::from_secs(5);
/// A call to Slurm is lost if slurmstepd exits first. This is well below `UnkillableStepTimeout`.
const PATIENCE_WITH_SLURM: Duration = Duration::from_secs(30);

const NO_ANSWER: &str = "\npreflight: slurmctld has not answered the request to end this step on its other nodes. \
    The request is repeated for some minutes; if the step keeps running, cancel it with scancel\n";

pub struct Watch {
    requests: mpsc::Sender<Envelope>,
    doorbell: Doorbell,
    local_tasks: u32,
    shared: Arc<Shared>,
}

impl Watch {
    pub fn start(step: Step, board: Board, slurm: impl Slurm + 'static) -> io::Result<Self> {
        let (doorbell, inside) = Doorbell::pair()?;
        let (requests, inbox) = mpsc::channel();
        let (shared, local_tasks) = (Arc::<Shared>::default(), step.local_tasks);
        let its_copy = Arc::clone(&shared);
        spawn_deaf("preflight", move || {
            watcher::Watcher::new(Context::new(step, board, Arc::new(slurm), its_copy)).run(&inside, &inbox)
        })?;
        Ok(Self { requests, doorbell, local_tasks, shared })
    }

    pub fn forked(&self, task: Task) {
        let _ = self.requests.send((Request::Forked(task), None));
    }

    /// Returns once the thread is watching. Call it after the last fork, so that no task inherits root's files.
    pub fn arm(&self) {
        self.ask(Request::Arm, PATIENCE);
    }

    /// After the last exit the user hears nothing, so that returns only once they have heard everything.
    pub fn exited(&self, local_id: u32, status: i32) {
        let request = Request::Exited { local_id, status };
        let is_last = self.shared.exits.load(Ordering::SeqCst) + 1 >= self.local_tasks;
        if status == 0 && !is_last && local_id != Board::LEADER {
            // Nothing to say, so it can wait until the thread next wakes.
            let _ = self.requests.send((request, None));
        } else {
            let is_set = |flag: &AtomicBool| flag.load(Ordering::Acquire);
            let is_calling = || is_set(&self.shared.is_calling);
            let waits = if is_last {
                is_calling() || !is_set(&self.shared.is_away)
            } else {
                !is_calling() && !is_set(&self.shared.is_away)
            };
            let has_answered = self.ask(request, if waits { PATIENCE } else { Duration::ZERO });
            if is_last && !has_answered && is_calling() && is_set(&self.shared.is_ending_step) {
                report::tell(io::stderr().as_fd(), NO_ANSWER, Duration::from_secs(1));
            }
        }
        self.shared.exits.fetch_add(1, Ordering::SeqCst);
    }

    /// Whether the thread has finished its work.
    pub fn stop(&self) -> bool {
        self.ask(Request::Stop, PATIENCE_WITH_SLURM)
    }

    pub fn give(&self, gift: Gift, fd: BorrowedFd<'_>) {
        self.doorbell.ring(gift as u8, Some(fd));
    }

    pub fn node_is_at_fault(&self) {
        self.doorbell.ring(NODE_IS_AT_FAULT, None);
    }

    fn ask(&self, request: Request, patience: Duration) -> bool {
        let (done, wait) = mpsc::sync_channel(1);
        let _ = self.requests.send((request, Some(done)));
        self.doorbell.ring(0, None);
        let answer = wait.recv_timeout(patience);
        if answer.is_err() && !patience.is_zero() {
            log::debug!("the watcher has not answered within {patience:?}, so the hooks go on without it");
            self.shared.is_away.store(true, Ordering::Release);
        }
        answer != Err(mpsc::RecvTimeoutError::Timeout)
    }
}
