//! Sends the packets of a ping from this node to its neighbours.

use super::messages::Passage;
use super::verbs::{Address, QueuePair, WriteStatus};
use std::io;
use std::time::{Duration, Instant};

const SMALL_PACKET: u32 = 8;
/// We wait for an answer a little longer than the adapter tries by itself.
const SILENCE: Duration = Duration::from_millis(1500);
const POLLING: Duration = Duration::from_micros(200);

#[derive(Clone, Copy)]
enum State {
    Connected,
    SmallIsOut,
    LargeIsOut(u32),
    Done(Passage),
}

/// The way from one of our queue pairs to a neighbour's, and how far its test has got.
pub struct Path<'a> {
    pair: &'a QueuePair,
    peer: Option<Address>,
    state: State,
}

impl<'a> Path<'a> {
    /// The path stays untried if it has no peer, or if `until` has passed.
    pub fn connect(pair: &'a QueuePair, peer: Option<Address>, until: Instant) -> Self {
        let mut state = State::Done(Passage::Untried);
        if let Some(peer) = &peer
            && Instant::now() < until
        {
            state = match pair.connect(peer) {
                Ok(()) => State::Connected,
                // RoCE looks the peer up at this point, so a peer that does not answer fails here.
                Err(error) if error.kind() == io::ErrorKind::HostUnreachable => {
                    State::Done(Passage::NoAnswer)
                }
                Err(_) => State::Done(Passage::Untried),
            };
        }
        Self { pair, peer, state }
    }

    /// Returns the result that the path has if nothing more happens.
    pub fn passage(&self) -> Passage {
        match self.state {
            State::Connected => Passage::Untried,
            State::SmallIsOut => Passage::NoAnswer,
            State::LargeIsOut(size) => Passage::TooLarge(size),
            State::Done(passage) => passage,
        }
    }

    fn is_done(&self) -> bool {
        matches!(self.state, State::Done(_))
    }

    /// Polls once, and sends the next packet if it is due. Returns whether it tried to send one.
    fn advance(&mut self) -> bool {
        if self.is_done() {
            return false;
        }
        let Some(peer) = self.peer else {
            return false;
        };
        let full_size = self.pair.address.largest_packet_to(&peer);
        match (self.state, self.pair.poll()) {
            (State::Connected, _) => {
                self.write(&peer, SMALL_PACKET, State::SmallIsOut);
                return true;
            }
            (State::SmallIsOut, WriteStatus::Acknowledged) => {
                self.write(&peer, full_size, State::LargeIsOut(full_size));
                return true;
            }
            (_, WriteStatus::Acknowledged) => self.state = State::Done(Passage::Passes(full_size)),
            (_, WriteStatus::Failed) => self.state = State::Done(self.passage()),
            (_, WriteStatus::Pending) => {}
        }
        false
    }

    fn write(&mut self, peer: &Address, size: u32, next: State) {
        self.state = match self.pair.write(peer, size) {
            Ok(()) => next,
            Err(_) => State::Done(Passage::Untried),
        };
    }
}

/// Sends a small packet and then a full one, on all paths at once.
pub fn send_packets(paths: &mut [Path]) {
    let mut until = Instant::now() + SILENCE;
    while !paths.iter().all(Path::is_done) {
        // The clock is read before polling, so that a process that was not scheduled for a while still sees
        // its completions.
        let is_last_round = Instant::now() >= until;
        let mut has_sent = false;
        for path in paths.iter_mut() {
            has_sent |= path.advance();
        }
        if has_sent {
            until = Instant::now() + SILENCE;
        } else if is_last_round {
            return;
        }
        std::thread::sleep(POLLING);
    }
}
