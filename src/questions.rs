//! What a task asks of root before it starts, over a socket that it hands to the watcher.

use protocol::policy::RequeueRequest;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// Several calls to slurmctld.
pub const TIMEOUT: Duration = Duration::from_secs(40);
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
    read_whole(own)
}

/// Never waits for the task.
pub fn serve(socket: OwnedFd, answer: impl FnOnce(Question) -> Answer) -> io::Result<()> {
    let socket = UnixStream::from(socket);
    socket.set_nonblocking(true)?;
    let answer = serde_json::to_vec(&answer(read_whole(&socket)?))?;
    nix::sys::socket::send(socket.as_raw_fd(), &answer, nix::sys::socket::MsgFlags::MSG_NOSIGNAL)?;
    socket.shutdown(Shutdown::Both)
}

fn read_whole<T: serde::de::DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    let mut bytes = Vec::new();
    socket.take(LONGEST).read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_is_answered_and_a_task_that_asks_nothing_is_not_waited_for() {
        let echo =
            |question| Answer { must_not_start: false, text: format!("{question:?}"), ..Answer::default() };
        let (own, watchers) = pose(&Question::WhyRequeued).unwrap();
        serve(watchers.into(), echo).unwrap();
        assert_eq!(await_answer(&own).unwrap().text, "WhyRequeued");
        let (_silent, watchers) = UnixStream::pair().unwrap();
        assert!(serve(watchers.into(), echo).is_err());
    }
}
