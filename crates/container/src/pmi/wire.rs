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

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no {0} within {1:?}{hint}", hint = if *.0 == "barrier_out" { ": some rank never reached the barrier" } else { "" })]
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

#[derive(Debug)]
pub struct Reply {
    line: String,
    fields: HashMap<String, String>,
}

impl Reply {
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
        match (reply.text("cmd"), reply.text("rc")) {
            (Ok(sent), Err(_) | Ok("0")) if sent == command => Ok(reply),
            (Ok(sent), _) if sent == command => Err(Error::Refused(reply.line)),
            _ => Err(Error::Malformed(format!("cmd={command}"), reply.line)),
        }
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

    pub fn ask(&mut self, request: &str, answer: &'static str) -> Result<Reply, Error> {
        if !wait_for(
            self.socket.as_fd(),
            PollFlags::POLLOUT,
            Instant::now() + self.timeout,
        ) {
            return Err(Error::Timeout(answer, self.timeout));
        }
        match self.socket.write_all(format!("cmd={request}\n").as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Error::Closed(answer)),
            written => written
                .map_err(Error::from)
                .and_then(|()| self.receive(answer)),
        }
    }

    pub fn receive(&mut self, answer: &'static str) -> Result<Reply, Error> {
        let (until, mut chunk) = (Instant::now() + self.timeout, [0; 1024]);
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
                Ok(length @ 1..) => self.received.extend_from_slice(&chunk[..length]),
                Err(error) if error.kind() != io::ErrorKind::ConnectionReset => {
                    return Err(error.into());
                }
                _ => return Err(Error::Closed(answer)),
            }
        }
    }
}
