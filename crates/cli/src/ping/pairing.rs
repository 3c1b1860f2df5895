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

pub struct Pairing {
    token: Token,
    round: Round,
    ring: Ring,
    /// By their key in the server's epoll.
    connections: BTreeMap<u64, Connection>,
    /// Those that have not spoken in this round.
    awaited: HashSet<u64>,
    offered_tasks: u64,
    step_tasks: u64,
    due: Option<Instant>,
}

impl Pairing {
    pub fn new(token: Token) -> Self {
        let (connections, awaited) = Default::default();
        Self {
            token,
            round: Round::Offers,
            ring: Ring(Vec::new()),
            connections,
            awaited,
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

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn add(&mut self, key: u64, stream: TcpStream, offer: Offer) {
        let _ = stream.set_nodelay(true);
        self.offered_tasks += u64::from(offer.local_tasks);
        self.step_tasks = self.step_tasks.max(offer.step_tasks.into());
        self.due = self.due.or(Some(
            Instant::now() + Duration::from_millis(offer.wait_ms).min(LONGEST_WAIT),
        ));
        self.connections.insert(
            key,
            Connection {
                stream,
                received: Vec::new(),
                place: self.ring.0.len(),
            },
        );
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
                (self.ring.0[connection.place].results, connection.received) =
                    (results, Vec::new());
            }
            Frame::Foreign => self.hang_up(key, epoll),
        }
        self.awaited.remove(&key);
    }

    /// `tasks_without` are those of the nodes that went on without a ping.
    pub fn advance(&mut self, tasks_without: u64, epoll: &Epoll) {
        let Some(due) = self.due else { return };
        let has_all = self.awaited.is_empty()
            && (self.round != Round::Offers
                || self.offered_tasks + tasks_without >= self.step_tasks);
        if !has_all && Instant::now() < due {
            return;
        }
        for key in std::mem::take(&mut self.awaited) {
            self.hang_up(key, epoll);
        }
        self.round = match self.round {
            Round::Offers if self.ring.0.len() >= 2 => Round::Connecting,
            Round::Connecting => Round::Sending,
            _ => Round::Over,
        };
        if self.round == Round::Connecting {
            self.order_by_name();
        }
        for Connection { stream, place, .. } in self.connections.values_mut() {
            let message = match self.round {
                Round::Connecting => FromSrun::Partners(self.ring.partners(*place)),
                Round::Sending => FromSrun::Go,
                _ if self.ring.0.len() >= 2 => FromSrun::Findings(self.ring.findings(*place)),
                _ => FromSrun::Findings(Vec::new()),
            };
            // A node that gets no answer says so itself.
            let _ = stream.write_all(&wire::encode(self.token, &message).unwrap_or_default());
        }
        self.awaited = self.connections.keys().copied().collect();
        self.due = Some(Instant::now() + PING_ROUND);
        if self.round == Round::Over {
            std::mem::take(&mut self.awaited)
                .into_iter()
                .for_each(|key| self.hang_up(key, epoll));
            (self.due, self.ring) = (None, Ring(Vec::new()));
        }
    }

    /// So that the same nodes always make the same ring.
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
        self.connections
            .values_mut()
            .for_each(|connection| connection.place = new_places[connection.place]);
    }

    fn hang_up(&mut self, key: u64, epoll: &Epoll) {
        if let Some(connection) = self.connections.remove(&key) {
            let _ = epoll.delete(&connection.stream);
        }
    }
}
