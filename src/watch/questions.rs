//! What a task asks of root before it starts, over a socket that it hands to the watcher.

use crate::finding::Id;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// Several calls to slurmctld.
pub const PATIENCE: Duration = Duration::from_secs(40);
const LONGEST: u64 = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum Question {
    /// In a job that has run before.
    WhyRequeued,
    Requeue(Wish),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Wish {
    pub id: Id,
    /// A host list.
    pub nodes: String,
    /// Nothing is broken, so the job may just require more than any node has.
    pub is_a_shortage: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub is_requeued: bool,
    /// For the user.
    pub text: String,
}

/// The task's end, and the one to give to the watcher, which then finds the whole question in it.
pub fn pose(question: &Question) -> io::Result<(UnixStream, UnixStream)> {
    let (mut own, watchers) = UnixStream::pair()?;
    own.set_write_timeout(Some(PATIENCE))?;
    own.write_all(&serde_json::to_vec(question)?)?;
    own.shutdown(Shutdown::Write)?;
    Ok((own, watchers))
}

pub fn await_answer(own: &UnixStream) -> io::Result<Answer> {
    own.set_read_timeout(Some(PATIENCE))?;
    read_whole(own)
}

/// Never waits for the task.
pub fn serve(socket: OwnedFd, answer: impl FnOnce(Question) -> Answer) -> io::Result<()> {
    let mut socket = UnixStream::from(socket);
    socket.set_nonblocking(true)?;
    let answer = answer(read_whole(&socket)?);
    socket.write_all(&serde_json::to_vec(&answer)?)?;
    socket.shutdown(Shutdown::Both)
}

fn read_whole<T: serde::de::DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    let mut bytes = Vec::new();
    socket.take(LONGEST).read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}
