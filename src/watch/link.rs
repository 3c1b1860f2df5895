//! A node's end of its connection to srun. The other end is the user's, so nothing here waits for it.

use crate::gate::wire::{self, Frame, News, Reply, Token};
use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// After this long without an answer, srun is stopped or out of reach.
const PATIENCE: Duration = Duration::from_secs(3);
const FRAMES_IN_A_ROW: usize = 64;

pub struct Link {
    stream: TcpStream,
    token: Token,
    received: Vec<u8>,
    /// What srun has not confirmed, with the time by which it must.
    unheard: VecDeque<(News, Instant)>,
    is_broken: bool,
}

impl Link {
    pub fn new(socket: OwnedFd, token: Token) -> io::Result<Self> {
        let stream = TcpStream::from(socket);
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, token, received: Vec::new(), unheard: VecDeque::new(), is_broken: false })
    }

    pub fn send(&mut self, news: News) {
        let frame = wire::encode(self.token, &news);
        self.is_broken = self.is_broken || frame.is_none_or(|frame| self.stream.write_all(&frame).is_err());
        self.unheard.push_back((news, Instant::now() + PATIENCE));
    }

    /// What srun has said, but for its confirmations.
    pub fn listen(&mut self) -> Vec<Reply> {
        let mut replies = Vec::new();
        for _ in 0..FRAMES_IN_A_ROW {
            match wire::receive(self.token, &self.stream, &mut self.received) {
                Frame::Lacks(_) => break,
                Frame::Foreign => {
                    self.is_broken = true;
                    break;
                }
                Frame::Whole(Reply::Heard) => _ = self.unheard.pop_front(),
                Frame::Whole(reply) => replies.push(reply),
            }
            self.received.clear();
        }
        replies
    }

    /// When to give srun up. `None` while it has confirmed everything.
    pub fn due(&self) -> Option<Instant> {
        if self.is_broken {
            Some(Instant::now() - Duration::from_millis(1))
        } else {
            self.unheard.front().map(|(_, due)| *due)
        }
    }

    pub fn awaits(&self, news: &News) -> bool {
        self.unheard.iter().any(|(unheard, _)| unheard == news)
    }

    pub fn into_unheard(self) -> impl Iterator<Item = News> {
        self.unheard.into_iter().map(|(news, _)| news)
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
