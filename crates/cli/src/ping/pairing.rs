//! srun's side: it takes all nodes through the rounds of a ping together.

use super::messages::{FromNode, FromSrun, Offer};
use super::ring::{Member, Ring};
use nix::sys::epoll::Epoll;
use protocol::timeouts::PING_ROUND;
use protocol::wire::{self, Frame, Token};
use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, Default, PartialEq)]
enum Round {
    #[default]
    Offers,
    Connecting,
    Sending,
    Over,
}

struct Connection {
    stream: TcpStream,
    received: Vec<u8>,
    place: usize,
}

/// The state of one step's ping in srun.
pub struct Pairing {
    token: Token,
    round: Round,
    ring: Ring,
    /// The keys are those of the server's epoll.
    connections: BTreeMap<u64, Connection>,
    /// These connections have not spoken in this round.
    awaited: HashSet<u64>,
    offered_tasks: u64,
    step_tasks: u64,
    due: Option<Instant>,
}

impl Pairing {
    pub fn new(token: Token) -> Self {
        Self {
            token,
            round: Round::Offers,
            ring: Ring(Vec::new()),
            connections: BTreeMap::new(),
            awaited: HashSet::new(),
            offered_tasks: 0,
            step_tasks: 0,
            due: None,
        }
    }

    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    pub fn has(&self, key: u64) -> bool {
        self.connections.contains_key(&key)
    }

    pub fn takes_offers(&self) -> bool {
        self.round == Round::Offers
    }

    /// Returns the time at which the current round ends, even if some nodes are silent.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn add(&mut self, key: u64, stream: TcpStream, offer: Offer) {
        let _ = stream.set_nodelay(true);
        self.offered_tasks += u64::from(offer.local_tasks);
        self.step_tasks = self.step_tasks.max(offer.step_tasks.into());
        if self.due.is_none() {
            let wait = Duration::from_millis(offer.wait_ms).min(LONGEST_WAIT);
            self.due = Some(Instant::now() + wait);
        }
        let connection = Connection {
            stream,
            received: Vec::new(),
            place: self.ring.0.len(),
        };
        self.connections.insert(key, connection);
        self.ring.0.push(Member {
            node: offer.node,
            rails: offer.rails,
            results: Vec::new(),
        });
    }

    pub fn read(&mut self, key: u64, epoll: &Epoll) {
        let Some(connection) = self.connections.get_mut(&key) else {
            return;
        };
        match wire::receive(self.token, &connection.stream, &mut connection.received) {
            Frame::Lacks(_) => return,
            Frame::Whole(FromNode::Ready) => connection.received = Vec::new(),
            Frame::Whole(FromNode::Results(results)) => {
                self.ring.0[connection.place].results = results;
                connection.received = Vec::new();
            }
            Frame::Foreign => self.hang_up(key, epoll),
        }
        self.awaited.remove(&key);
    }

    /// Starts the next round if every node has spoken, or if the time is up.
    ///
    /// `tasks_without` counts the tasks of the nodes that went on without a ping.
    pub fn advance(&mut self, tasks_without: u64, epoll: &Epoll) {
        let Some(due) = self.due else { return };
        if !self.has_heard_all(tasks_without) && Instant::now() < due {
            return;
        }
        self.hang_up_on_awaited(epoll);
        self.round = match self.round {
            Round::Offers if self.has_enough_nodes() => Round::Connecting,
            Round::Connecting => Round::Sending,
            _ => Round::Over,
        };
        if self.round == Round::Connecting {
            self.order_by_name();
        }
        self.announce_round();
        self.awaited = self.connections.keys().copied().collect();
        self.due = Some(Instant::now() + PING_ROUND);
        if self.round == Round::Over {
            self.hang_up_on_awaited(epoll);
            self.due = None;
            self.ring = Ring(Vec::new());
        }
    }

    fn has_heard_all(&self, tasks_without: u64) -> bool {
        if !self.awaited.is_empty() {
            return false;
        }
        self.round != Round::Offers || self.offered_tasks + tasks_without >= self.step_tasks
    }

    fn has_enough_nodes(&self) -> bool {
        self.ring.0.len() >= 2
    }

    fn announce_round(&self) {
        for connection in self.connections.values() {
            let message = self.message_for(connection.place);
            let frame = wire::encode(self.token, &message).unwrap_or_default();
            // A node that gets no answer says so itself.
            let _ = (&connection.stream).write_all(&frame);
        }
    }

    fn message_for(&self, place: usize) -> FromSrun {
        match self.round {
            Round::Connecting => FromSrun::Partners(self.ring.partners(place)),
            Round::Sending => FromSrun::Go,
            Round::Offers | Round::Over => {
                if !self.has_enough_nodes() {
                    return FromSrun::Findings(Vec::new());
                }
                FromSrun::Findings(self.ring.findings(place))
            }
        }
    }

    /// Sorts the members, so that the same nodes always make the same ring.
    fn order_by_name(&mut self) {
        let mut members: Vec<_> = std::mem::take(&mut self.ring.0)
            .into_iter()
            .enumerate()
            .collect();
        members.sort_by(|(_, a), (_, b)| a.node.cmp(&b.node));
        let mut new_places = vec![0; members.len()];
        for (place, (old_place, member)) in members.into_iter().enumerate() {
            new_places[old_place] = place;
            self.ring.0.push(member);
        }
        for connection in self.connections.values_mut() {
            connection.place = new_places[connection.place];
        }
    }

    fn hang_up_on_awaited(&mut self, epoll: &Epoll) {
        for key in std::mem::take(&mut self.awaited) {
            self.hang_up(key, epoll);
        }
    }

    fn hang_up(&mut self, key: u64, epoll: &Epoll) {
        if let Some(connection) = self.connections.remove(&key) {
            let _ = epoll.delete(&connection.stream);
        }
    }
}
