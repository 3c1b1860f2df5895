//! A thread in slurmstepd that reports OOM kills and the quieter ways to die, and ends the step.
//!
//! Hooks only send it requests. Under `contain_spank` they run in a throwaway process that shares
//! nothing but memory, so whatever must last is opened and done by the thread.

mod explain;
mod kills;
pub mod kmsg;
mod memory;
mod shm;
mod throttle;
mod watcher;

pub use shm::listen_for_closes;

use crate::gate::Board;
use crate::policy::Skips;
use crate::report::logfmt::Origin;
use crate::sys::{Doorbell, spawn_deaf};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// How long a hook waits for the thread. Later ones do not wait until it has answered again.
const PATIENCE: Duration = Duration::from_secs(5);
/// A call to Slurm is lost if slurmstepd exits first. This is well below `UnkillableStepTimeout`.
const PATIENCE_WITH_SLURM: Duration = Duration::from_secs(30);

/// All that the watcher needs of Slurm.
pub trait Slurm: Send {
    /// To slurmd's log only.
    fn log(&self, line: &str);
    /// On every node. Can block for a minute when memory is short.
    fn end_step(&self) -> io::Result<()>;
    /// A place at which a test build can be made to fail. Returns whether it was asked to.
    fn fault(&self, place: &str) -> bool;
}

/// How the user asked for memory: `--mem-per-cpu` and `2G`.
#[derive(Clone, Debug, PartialEq)]
pub struct MemoryRequest {
    pub option: &'static str,
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub origin: Origin,
    pub nodes: u32,
    pub tasks: u32,
    pub local_tasks: u32,
    pub is_heterogeneous: bool,
    /// In a heterogeneous job, but not its first component. Slurm lets only the first end the others.
    pub is_later_job_component: bool,
    pub tells_user: bool,
    /// The user does not hear of these. They are still logged, and still end the step.
    pub skips: Skips,
    /// Slurm has `--oom-kill-step`, which sees a kill if it comes before the node's first exit.
    pub slurm_has_option: bool,
    /// Slurm lacks it, and we were asked to stand in for it.
    pub sets_oom_group: bool,
    pub job_request: Option<MemoryRequest>,
    pub step_request: Option<MemoryRequest>,
}

#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub pid: i32,
    pub local_id: u32,
    /// Within its component of a heterogeneous step.
    pub rank: u32,
}

/// What a task can hand to the watcher before it execs.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Gift {
    /// Under `--pty`, slurmstepd's own stderr does not reach the user.
    Terminal = 1,
    /// The task's /dev/shm, which need not be the host's.
    Shm = 2,
    /// What `listen_for_closes` returns.
    ShmCloses = 3,
}

enum Request {
    Forked(Task),
    Arm,
    Exited { local_id: u32, status: i32 },
    Stop,
}

type Envelope = (Request, Option<mpsc::SyncSender<()>>);

pub struct Watch {
    requests: mpsc::Sender<Envelope>,
    doorbell: Doorbell,
    local_tasks: u32,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// The thread is inside a call to Slurm, or stuck, so hooks must not wait for it.
    is_away: AtomicBool,
    /// How many tasks' exit hooks have returned to Slurm.
    exits: AtomicU32,
}

impl Watch {
    pub fn start(step: Step, board: Board, slurm: impl Slurm + 'static) -> io::Result<Self> {
        let (doorbell, inside) = Doorbell::pair()?;
        let (requests, inbox) = mpsc::channel();
        let (shared, local_tasks) = (Arc::<Shared>::default(), step.local_tasks);
        let its_copy = Arc::clone(&shared);
        spawn_deaf("preflight", move || {
            watcher::Watcher::new(step, board, Box::new(slurm), its_copy).run(&inside, &inbox)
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

    /// After the last exit the user hears nothing, so that returns only once they have heard of every kill.
    pub fn exited(&self, local_id: u32, status: i32) {
        let request = Request::Exited { local_id, status };
        let is_last = self.shared.exits.load(Ordering::SeqCst) + 1 >= self.local_tasks;
        if status == 0 && !is_last && local_id != Board::LEADER {
            // Nothing to say, so it can wait until the thread next wakes.
            let _ = self.requests.send((request, None));
        } else {
            self.ask(
                request,
                if self.shared.is_away.load(Ordering::Acquire) { Duration::ZERO } else { PATIENCE },
            );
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

    fn ask(&self, request: Request, patience: Duration) -> bool {
        let (done, wait) = mpsc::sync_channel(1);
        let _ = self.requests.send((request, Some(done)));
        self.doorbell.ring(0, None);
        let answer = wait.recv_timeout(patience);
        if answer.is_err() && !patience.is_zero() {
            log::debug!(
                "the OOM watcher has not answered within {patience:?}, so the hooks go on without it"
            );
            self.shared.is_away.store(true, Ordering::Release);
        }
        answer != Err(mpsc::RecvTimeoutError::Timeout)
    }
}
