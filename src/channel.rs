//! The one channel from a node's first task to its watcher. Each message is one datagram of JSON.
//!
//! The task runs as the user, so the watcher trusts nothing in a message, and never waits for the task.

use crate::os::{FdChannel, TaskFd};
use crate::questions::{Answer, Question};
use nix::poll::PollFlags;
use protocol::finding::{Id, Level, Owner};
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

const LONGEST: usize = 64 << 10;

/// All that a task can tell its watcher. It sends none of these after its verdict.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// A descriptor of this kind comes with the message.
    Descriptor(TaskFd),
    /// SPANK counts ranks within a component of a heterogeneous step, and only a task learns the first of them.
    RankOffset(u32),
    /// The task has logged that, so the watcher need not.
    CommandIsUnusable,
    /// These are the numbers of the device files of the step's GPUs.
    Gpus(Vec<u32>),
    /// The checks expect these command lines.
    Commands(Vec<String>),
    /// The user has been told of this before the start.
    Told(Id, Level),
    NodeIsAtFault,
    /// This node is to note the refusal in the job's record.
    Refused(Id, Owner),
    /// Only this message gets a reply.
    Ask(Question),
}

pub fn pair() -> io::Result<(Sender, Receiver)> {
    let (outside, inside) = FdChannel::pair()?;
    Ok((Sender(outside), Receiver(Arc::new(inside))))
}

/// The end that the hooks have, and that each task inherits until it execs.
pub struct Sender(FdChannel);

impl Sender {
    /// If the queue is full, the watcher has enough to wake it.
    pub fn wake(&self) {
        let _ = self.0.send(&[], None);
    }

    /// It never blocks, so that a watcher that is stuck cannot hold the launch up.
    pub fn send(&self, message: &Message, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.0.send(&serde_json::to_vec(message)?, fd)?;
        Ok(())
    }

    pub fn ask(&self, question: &Question, timeout: Duration) -> io::Result<Answer> {
        let until = Instant::now() + timeout;
        self.send(&Message::Ask(question.clone()), None)?;
        while sys::wait_for(self.0.as_fd(), PollFlags::POLLIN, until)
            && let Some(reply) = next_datagram(&self.0)
        {
            if let Some(answer) = reply.bytes.strip_prefix(&[mark_of(question)]) {
                return Ok(serde_json::from_slice(answer)?);
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

/// A reply starts with this byte, so that a late one is not taken for the reply to the next question.
/// A task asks each question at most once.
fn mark_of(question: &Question) -> u8 {
    match question {
        Question::WhyRequeued => b'w',
        Question::Requeue(_) => b'r',
    }
}

/// The watcher's end.
pub struct Receiver(Arc<FdChannel>);

pub struct Received {
    /// It is `None` for a mere wake-up, and for what cannot be read.
    pub message: Option<Message>,
    pub fd: Option<OwnedFd>,
}

impl Receiver {
    /// Returns `None` if nothing is waiting.
    pub fn receive(&self) -> Option<Received> {
        let Datagram { bytes, fd } = next_datagram(&self.0)?;
        let mut message = None;
        if !bytes.is_empty() {
            match serde_json::from_slice(&bytes) {
                Ok(read) => message = Some(read),
                // The error would quote what the user has sent.
                Err(_) => log::debug!("a task's message cannot be read"),
            }
        }
        Some(Received { message, fd })
    }

    pub fn asker_of(&self, question: &Question) -> Asker {
        Asker {
            channel: Arc::clone(&self.0),
            reply: vec![mark_of(question)],
        }
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A task that waits for its answer.
pub struct Asker {
    channel: Arc<FdChannel>,
    reply: Vec<u8>,
}

impl Asker {
    pub fn answer(mut self, answer: &Answer) {
        let _ = serde_json::to_writer(&mut self.reply, answer);
    }
}

/// The reply is sent here, so that the task stops waiting even if the watcher ends without an answer.
impl Drop for Asker {
    fn drop(&mut self) {
        if let Err(error) = self.channel.send(&self.reply, None) {
            log::debug!("a task's question was not answered: {error}");
        }
    }
}

struct Datagram {
    bytes: Vec<u8>,
    fd: Option<OwnedFd>,
}

/// The length is asked first, so that a wake-up allocates nothing. One may come when the job has no memory left.
fn next_datagram(channel: &FdChannel) -> Option<Datagram> {
    let length = channel.next_length()?;
    let mut bytes = vec![0; length.min(LONGEST)];
    let fd = channel.receive(&mut bytes);
    Some(Datagram { bytes, fd })
}

#[cfg(test)]
mod tests {
    use super::*;
    use protocol::policy::RequeueRequest;
    use std::thread;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn await_question(receiver: &Receiver) -> Question {
        sys::wait_for(
            receiver.as_fd(),
            PollFlags::POLLIN,
            Instant::now() + PATIENCE,
        );
        match receiver.receive().unwrap().message {
            Some(Message::Ask(question)) => question,
            other => panic!("{other:?}"),
        }
    }

    fn answer_with_the_question(receiver: &Receiver) {
        let question = await_question(receiver);
        receiver.asker_of(&question).answer(&Answer {
            text: format!("{question:?}"),
            ..Answer::default()
        });
    }

    #[test]
    fn a_question_is_answered_and_a_task_that_asks_nothing_is_not_waited_for() {
        let (sender, receiver) = pair().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| answer_with_the_question(&receiver));
            let answer = sender.ask(&Question::WhyRequeued, PATIENCE);
            assert_eq!(answer.unwrap().text, "WhyRequeued");
        });
        assert!(receiver.receive().is_none());
    }

    #[test]
    fn a_late_answer_is_not_taken_for_the_next() {
        let (sender, receiver) = pair().unwrap();
        assert!(sender.ask(&Question::WhyRequeued, Duration::ZERO).is_err());
        answer_with_the_question(&receiver);
        let next = Question::Requeue(RequeueRequest {
            id: Id::ProbeFailed,
            nodes: "n1".into(),
            is_a_shortage: false,
        });
        thread::scope(|scope| {
            scope.spawn(|| answer_with_the_question(&receiver));
            let answer = sender.ask(&next, PATIENCE).unwrap();
            assert_eq!(answer.text, format!("{next:?}"));
        });
    }

    #[test]
    fn a_task_does_not_wait_for_a_watcher_that_has_dropped_its_question() {
        let (sender, receiver) = pair().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| drop(receiver.asker_of(&await_question(&receiver))));
            let error = sender.ask(&Question::WhyRequeued, PATIENCE).unwrap_err();
            assert_ne!(error.kind(), io::ErrorKind::TimedOut);
        });
    }

    #[test]
    fn wake_ups_and_bad_messages_do_not_hide_the_next_message() {
        let (sender, receiver) = pair().unwrap();
        sender.wake();
        sender.0.send(b"{\"Told\":[7", None).unwrap();
        let too_long = Message::Commands(vec!["x".repeat(LONGEST)]);
        sender.send(&too_long, None).unwrap();
        let dir = sys::Dir::open("/".as_ref()).unwrap();
        let cwd = Message::Descriptor(TaskFd::Cwd);
        sender.send(&cwd, Some(dir.as_fd())).unwrap();
        for _ in 0..3 {
            assert!(receiver.receive().unwrap().message.is_none());
        }
        let last = receiver.receive().unwrap();
        assert!(matches!(
            last.message,
            Some(Message::Descriptor(TaskFd::Cwd))
        ));
        assert!(TaskFd::Cwd.is(&last.fd.unwrap()));
    }

    #[test]
    fn neither_end_waits_for_room() {
        let (sender, receiver) = pair().unwrap();
        while sender.send(&Message::NodeIsAtFault, None).is_ok() {}
        sender.wake();
        for _ in 0..10_000 {
            let asker = receiver.asker_of(&Question::WhyRequeued);
            asker.answer(&Answer::default());
        }
    }
}
