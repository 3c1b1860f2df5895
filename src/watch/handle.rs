//! The hooks' side of the thread.
//!
//! They only send it requests. Under `contain_spank` they run in a throwaway process that shares
//! nothing but memory, so whatever must last is opened and done by the thread.

use super::user_output::UserOutput;
use crate::channel::{self, Message, Receiver, Sender};
use crate::os::TaskFd;
use crate::questions::{Answer, Question};
use crate::shared_page::SharedPage;
use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use step::facts::Step;
use step::node::Call;
use step::signs::complaints;
use step::signs::waits::{AtExit, TIMEOUT, TIMEOUT_WITH_SLURM};
use step::start::QUESTION_TO_ROOT;

pub use step::signs::tasks::Task;

pub static WATCH: OnceLock<Watch> = OnceLock::new();

/// What a hook tells the thread.
pub enum Request {
    Forked(Task),
    Arm,
    Exited { local_id: u32, status: i32 },
    Stop,
}

/// What the hooks and the thread share. A task never touches it, since it may have been forked while it was locked.
pub struct Mailbox {
    pub requests: VecDeque<Request>,
    /// These two count the requests that have been sent, and those that are done with.
    sent: u64,
    pub served: u64,
    exits: u32,
    /// The thread has not answered, so hooks must not wait for it.
    pub is_away: bool,
    /// The thread is inside this call to slurmctld.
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

/// The thread calls this to let the hook of the oldest request return.
pub fn release_hook() {
    let mut mailbox = mailbox();
    mailbox.served += 1;
    mailbox.is_away = false;
    SERVED.notify_all();
}

pub struct Watch(Sender);

impl Watch {
    /// Returns the hooks' side, and the thread's end of the channel.
    pub(super) fn new() -> io::Result<(Self, Receiver)> {
        channel::pair().map(|(outside, inside)| (Self(outside), inside))
    }

    pub fn forked(&self, task: Task) {
        post(Request::Forked(task));
    }

    /// Returns once the thread is watching. Call it after the last fork, so that no task inherits root's files.
    pub fn arm(&self) {
        self.request(Request::Arm, TIMEOUT);
    }

    /// After the last exit the user hears nothing, so that returns only once they have heard everything.
    pub fn exited(&self, local_id: u32, status: i32, step: &Step) {
        let request = Request::Exited { local_id, status };
        let exit = count_exit(step);
        if status == 0 && !exit.is_last && local_id != SharedPage::LEADER {
            // There is nothing to say, so the request can wait until the thread next wakes.
            post(request);
            return;
        }
        let is_served = self.request(request, exit.timeout(&step.policy));
        if !is_served && exit.is_last && mailbox().call == Some(Call::EndStep) {
            UserOutput::default().print(complaints::END_IS_UNANSWERED.into());
        }
    }

    /// Tells the thread to stop, and returns whether it has finished its work.
    pub fn stop(&self) -> bool {
        self.request(Request::Stop, TIMEOUT_WITH_SLURM)
    }

    /// Only a task calls this, and the next two.
    pub fn tell(&self, message: &Message, fd: Option<BorrowedFd<'_>>) {
        if let Err(error) = self.0.send(message, fd) {
            log::debug!("a message to the watcher is lost: {error}");
        }
    }

    pub fn send_fd(&self, kind: TaskFd, fd: BorrowedFd<'_>) {
        self.tell(&Message::Descriptor(kind), Some(fd));
    }

    pub fn ask(&self, question: &Question) -> io::Result<Answer> {
        self.0.ask(question, QUESTION_TO_ROOT)
    }

    pub fn wake(&self) {
        self.0.wake();
    }

    /// Sends a request, and returns whether the thread has served it in time.
    fn request(&self, request: Request, timeout: Duration) -> bool {
        let number = post(request);
        self.wake();
        let waited =
            SERVED.wait_timeout_while(mailbox(), timeout, |mailbox| mailbox.served < number);
        let (mut mailbox, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        if waited.timed_out() && !timeout.is_zero() {
            mailbox.is_away = true;
        }
        !waited.timed_out()
    }
}

fn count_exit(step: &Step) -> AtExit {
    let mut mailbox = mailbox();
    mailbox.exits += 1;
    AtExit {
        is_last: mailbox.exits >= step.local_tasks,
        is_calling: mailbox.call.is_some(),
        is_away: mailbox.is_away,
    }
}

/// Queues a request without waking the thread, and returns its number.
fn post(request: Request) -> u64 {
    let mut mailbox = mailbox();
    mailbox.requests.push_back(request);
    mailbox.sent += 1;
    mailbox.sent
}

/// This is dropped when the thread ends, also by a panic. No hook must wait for it after that.
pub struct ReleaseAll;

impl Drop for ReleaseAll {
    fn drop(&mut self) {
        // This is above any request's number, and leaves room for `release_hook` to count on.
        mailbox().served = u64::MAX / 2;
        SERVED.notify_all();
    }
}
