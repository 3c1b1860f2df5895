//! PMI-1's wire: a line of `key=value` words each way.

use nix::poll::PollFlags;
use protocol::finding::text::excerpt;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};
use sys::wait_for;

/// Servers' own buffers hold 1 KiB to 8 KiB.
const LONGEST_REPLY: usize = 16 << 10;
const CHUNK_SIZE: usize = 1024;

/// Why an exchange with the PMI server failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no {0} within {1:?}{hint}", hint = timeout_hint(.0))]
    Timeout(&'static str, Duration),
    #[error("the server closed the connection instead of sending {0}")]
    Closed(&'static str),
    #[error("the server's reply is longer than {LONGEST_REPLY} bytes")]
    Oversized,
    #[error("expected {0}, and the server sent '{1}'")]
    Malformed(String, String),
    #[error("the server reports an error: '{0}'")]
    Refused(String),
    #[error("{0}")]
    Other(String),
    #[error("cannot talk to the server: {0}")]
    Io(#[from] io::Error),
}

fn timeout_hint(awaited: &str) -> &'static str {
    if awaited == "barrier_out" {
        return ": some rank never reached the barrier";
    }
    ""
}

/// One line from the server.
#[derive(Debug)]
pub struct Reply {
    line: String,
    fields: HashMap<String, String>,
}

impl Reply {
    /// Fails unless the line is the expected `command`, and reports success.
    pub fn parse(line: &[u8], command: &str) -> Result<Self, Error> {
        let line = String::from_utf8_lossy(line);
        // Servers put spaces into `msg`, so a word without `=` is no error.
        let pairs = line
            .split_whitespace()
            .filter_map(|word| word.split_once('='));
        let fields = pairs
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        let reply = Self {
            line: excerpt(&line),
            fields,
        };
        if !reply.text("cmd").is_ok_and(|sent| sent == command) {
            return Err(Error::Malformed(format!("cmd={command}"), reply.line));
        }
        // A reply without a return code counts as a success.
        if reply.text("rc").is_ok_and(|code| code != "0") {
            return Err(Error::Refused(reply.line));
        }
        Ok(reply)
    }

    pub fn text(&self, key: &str) -> Result<&str, Error> {
        let value = self.fields.get(key).map(String::as_str);
        value.ok_or_else(|| Error::Malformed(format!("{key}="), self.line.clone()))
    }

    pub fn number(&self, key: &str) -> Result<u32, Error> {
        self.text(key)?
            .parse()
            .map_err(|_| Error::Malformed(format!("a number in {key}="), self.line.clone()))
    }
}

pub struct Connection {
    socket: File,
    received: Vec<u8>,
    timeout: Duration,
}

impl Connection {
    pub fn new(socket: OwnedFd, timeout: Duration) -> Self {
        Self {
            socket: socket.into(),
            received: Vec::new(),
            timeout,
        }
    }

    /// Sends `request`, and waits for the reply whose command is `answer`.
    pub fn ask(&mut self, request: &str, answer: &'static str) -> Result<Reply, Error> {
        let until = Instant::now() + self.timeout;
        if !wait_for(self.socket.as_fd(), PollFlags::POLLOUT, until) {
            return Err(Error::Timeout(answer, self.timeout));
        }
        match self.socket.write_all(format!("cmd={request}\n").as_bytes()) {
            Ok(()) => self.receive(answer),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Error::Closed(answer)),
            Err(error) => Err(error.into()),
        }
    }

    pub fn receive(&mut self, answer: &'static str) -> Result<Reply, Error> {
        let until = Instant::now() + self.timeout;
        let mut chunk = [0; CHUNK_SIZE];
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.received) {
                let line: Vec<_> = self.received.drain(..=end).collect();
                return Reply::parse(&line[..end], answer);
            }
            if self.received.len() > LONGEST_REPLY {
                return Err(Error::Oversized);
            }
            if Instant::now() > until || !wait_for(self.socket.as_fd(), PollFlags::POLLIN, until) {
                return Err(Error::Timeout(answer, self.timeout));
            }
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(Error::Closed(answer)),
                Ok(length) => self.received.extend_from_slice(&chunk[..length]),
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {
                    return Err(Error::Closed(answer));
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}
