//! What a task asks of root before it starts, over a socket that it hands to the watcher.

use nix::sys::socket::{MsgFlags, recv, send};
use protocol::policy::RequeueRequest;
use protocol::timeouts::QUESTION_TO_ROOT as TIMEOUT;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

const LONGEST: u64 = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum Question {
    /// In a job that has run before.
    WhyRequeued,
    Requeue(RequeueRequest),
    /// `Outcome::commands`. It needs no answer.
    Commands(Vec<String>),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    /// The task must not start, since the job is requeued or has not got the memory that it was requeued for.
    pub must_not_start: bool,
    /// In MiB, if a requeue has raised it. sbatch has put the old one into the job's variables.
    pub memory_per_gpu: Option<u64>,
    /// For the user.
    pub text: String,
}

/// The task's end, and the one to give to the watcher, which then finds the whole question in it.
pub fn pose(question: &Question) -> io::Result<(UnixStream, UnixStream)> {
    let (mut own, watchers) = UnixStream::pair()?;
    own.set_write_timeout(Some(TIMEOUT))?;
    own.write_all(&serde_json::to_vec(question)?)?;
    own.shutdown(Shutdown::Write)?;
    Ok((own, watchers))
}

pub fn await_answer(own: &UnixStream) -> io::Result<Answer> {
    own.set_read_timeout(Some(TIMEOUT))?;
    let mut message = Vec::new();
    own.take(LONGEST).read_to_end(&mut message)?;
    Ok(serde_json::from_slice(&message)?)
}

/// A task that waits for its answer. Root never waits for the task.
pub struct Asker(UnixStream);

pub fn receive(socket: OwnedFd) -> io::Result<(Question, Asker)> {
    let socket = UnixStream::from(socket);
    // The task has written the whole question before it handed the socket over.
    let mut message = vec![0; LONGEST as usize];
    let length = recv(socket.as_raw_fd(), &mut message, MsgFlags::MSG_DONTWAIT)?;
    Ok((serde_json::from_slice(&message[..length])?, Asker(socket)))
}

impl Asker {
    pub fn answer(self, answer: &Answer) {
        let message = serde_json::to_vec(answer).unwrap_or_default();
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        if let Err(error) = send(self.0.as_raw_fd(), &message, flags) {
            log::debug!("a task's question was not answered: {error}");
        }
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_is_answered_and_a_task_that_asks_nothing_is_not_waited_for() {
        let (own, watchers) = pose(&Question::WhyRequeued).unwrap();
        let (question, asker) = receive(watchers.into()).unwrap();
        asker.answer(&Answer {
            text: format!("{question:?}"),
            ..Answer::default()
        });
        assert_eq!(await_answer(&own).unwrap().text, "WhyRequeued");
        let (_silent, watchers) = UnixStream::pair().unwrap();
        assert!(receive(watchers.into()).is_err());
    }
}
