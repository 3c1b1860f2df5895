//! The hooks' side of the thread.
//!
//! They only send it requests. Under `contain_spank` they run in a throwaway process that shares
//! nothing but memory, so whatever must last is opened and done by the thread.

use super::user_output::UserOutput;
use crate::os::{FdChannel, TaskFd};
use crate::shared_page::SharedPage;
use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use step::facts::Step;
use step::node::Call;

pub static WATCH: OnceLock<Watch> = OnceLock::new();

/// How long a hook waits for the thread. Later ones do not wait until it has answered again.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A call to Slurm is lost if slurmstepd exits first. This is well below `UnkillableStepTimeout`.
const TIMEOUT_WITH_SLURM: Duration = Duration::from_secs(30);
/// A task sends this on the channel. It is no `TaskFd`, since nothing comes with it.
pub const NODE_IS_AT_FAULT: u8 = u8::MAX;
const NO_ANSWER: &str = "\npreflight: slurmctld has not answered the request to end this step on its other nodes. \
    The request is repeated for some minutes; if the step keeps running, cancel it with scancel\n";

#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub pid: i32,
    pub local_id: u32,
    /// Within its component of a heterogeneous step.
    pub rank: u32,
}

pub enum Request {
    Forked(Task),
    Arm,
    Exited { local_id: u32, status: i32 },
    Stop,
}

/// What the hooks and the thread share. A task never touches it, since it may have been forked while it was locked.
pub struct Mailbox {
    pub requests: VecDeque<Request>,
    /// How many requests have been sent, and how many are done with.
    sent: u64,
    pub served: u64,
    exits: u32,
    /// The thread has not answered, so hooks must not wait for it.
    pub is_away: bool,
    /// The call to slurmctld that it is inside.
    pub call: Option<Call>,
}

static MAILBOX: Mutex<Mailbox> = Mutex::new(Mailbox {
    requests: VecDeque::new(),
    sent: 0,
    served: 0,
    exits: 0,
    is_away: false,
    call: None,
});
static SERVED: Condvar = Condvar::new();

pub fn mailbox() -> MutexGuard<'static, Mailbox> {
    MAILBOX.lock().unwrap_or_else(PoisonError::into_inner)
}

/// In the thread: lets the hook of the oldest request return.
pub fn release_hook() {
    let mut mailbox = mailbox();
    (mailbox.served, mailbox.is_away) = (mailbox.served + 1, false);
    SERVED.notify_all();
}

pub struct Watch(FdChannel);

impl Watch {
    /// Also the thread's end.
    pub(super) fn new() -> io::Result<(Self, FdChannel)> {
        FdChannel::pair().map(|(outside, inside)| (Self(outside), inside))
    }

    pub fn forked(&self, task: Task) {
        post(Request::Forked(task));
    }

    /// Returns once the thread is watching. Call it after the last fork, so that no task inherits root's files.
    pub fn arm(&self) {
        self.ask(Request::Arm, TIMEOUT);
    }

    /// After the last exit the user hears nothing, so that returns only once they have heard everything.
    pub fn exited(&self, local_id: u32, status: i32, step: &Step) {
        let (request, mut state) = (Request::Exited { local_id, status }, mailbox());
        state.exits += 1;
        let (is_last, is_calling, is_away) = (
            state.exits >= step.local_tasks,
            state.call.is_some(),
            state.is_away,
        );
        drop(state);
        if status == 0 && !is_last && local_id != SharedPage::LEADER {
            // Nothing to say, so it can wait until the thread next wakes.
            post(request);
            return;
        }
        // Only the last exit waits for a call.
        let waits = if is_calling { is_last } else { !is_away };
        // The job may end with this exit, and a job that has ended is not requeued.
        let may_requeue = step.policy.oom_requeue.is_some() || step.policy.requeue.is_some();
        let timeout = if is_last && may_requeue {
            TIMEOUT_WITH_SLURM
        } else if waits {
            TIMEOUT
        } else {
            Duration::ZERO
        };
        if !self.ask(request, timeout) && is_last && mailbox().call == Some(Call::EndStep) {
            UserOutput::default().print(NO_ANSWER.into());
        }
    }

    /// Whether the thread has finished its work.
    pub fn stop(&self) -> bool {
        self.ask(Request::Stop, TIMEOUT_WITH_SLURM)
    }

    pub fn send_fd(&self, kind: TaskFd, fd: BorrowedFd<'_>) {
        self.0.send(kind as u8, Some(fd));
    }

    pub fn node_is_at_fault(&self) {
        self.0.send(NODE_IS_AT_FAULT, None);
    }

    pub fn wake(&self) {
        self.0.send(0, None);
    }

    fn ask(&self, request: Request, timeout: Duration) -> bool {
        let number = post(request);
        self.wake();
        let waited =
            SERVED.wait_timeout_while(mailbox(), timeout, |mailbox| mailbox.served < number);
        let (mut mailbox, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        mailbox.is_away |= waited.timed_out() && !timeout.is_zero();
        !waited.timed_out()
    }
}

fn post(request: Request) -> u64 {
    let mut mailbox = mailbox();
    mailbox.requests.push_back(request);
    mailbox.sent += 1;
    mailbox.sent
}

/// Dropped when the thread ends, also by a panic. No hook must wait for it after that.
pub struct ReleaseAll;

impl Drop for ReleaseAll {
    fn drop(&mut self) {
        mailbox().served = u64::MAX / 2;
        SERVED.notify_all();
    }
}
