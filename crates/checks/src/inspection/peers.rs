//! Whether the other end of a connection is another node of the job.
//!
//! So TCP traffic counts only on open connections, to peers whose names match the job's nodes.

use super::sockets::Connection;
use crate::names::name_of;
use protocol::inspection::Request;
use protocol::report::hostlist;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// Each may cost a question to the name service.
const MOST_NEW_IN_A_LOOK: usize = 16;
const TIME_FOR_NAMES: Duration = Duration::from_secs(1);
const MOST_REMEMBERED: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Peer {
    OtherNode,
    Stranger,
    Nameless,
}

/// What is known of the addresses that the step has connections with.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Peers(BTreeMap<IpAddr, Peer>);

impl Peers {
    /// Keeps the connections with the job's other nodes. Of many new peers, only the busiest are known at first.
    pub fn keep_the_jobs(&mut self, connections: &mut Vec<Connection>, request: &Request) {
        connections.retain(|connection| {
            let peer = connection.ends.peer.ip();
            !peer.is_loopback() && peer != connection.ends.own.ip()
        });
        connections.sort_by_key(|connection| std::cmp::Reverse(connection.bytes));
        self.look_up_new_peers(connections, request);
        connections.retain(|connection| self.leads_to_another_node(connection));
    }

    fn look_up_new_peers(&mut self, connections: &[Connection], request: &Request) {
        let most = MOST_REMEMBERED.min(self.0.len() + MOST_NEW_IN_A_LOOK);
        let started = Instant::now();
        let mut job_nodes = None;
        for connection in connections {
            if self.0.len() >= most || started.elapsed() >= TIME_FOR_NAMES {
                return;
            }
            let address = connection.ends.peer.ip();
            if self.0.contains_key(&address) {
                continue;
            }
            let nodes = job_nodes
                .get_or_insert_with(|| hostlist::expand(&request.job_nodes).unwrap_or_default());
            let peer = place(name_of(address), nodes, &request.node);
            self.0.insert(address, peer);
        }
    }

    fn leads_to_another_node(&self, connection: &Connection) -> bool {
        let peer = connection.ends.peer.ip();
        match self.0.get(&peer) {
            Some(Peer::OtherNode) => true,
            // A fabric's addresses often have no names. No server dials a rank, but other ranks do.
            Some(Peer::Nameless) => {
                connection.was_accepted && are_neighbours(connection.ends.own.ip(), peer)
            }
            Some(Peer::Stranger) | None => false,
        }
    }
}

fn place(name: Option<String>, nodes: &[String], own_node: &str) -> Peer {
    let Some(name) = name else {
        return Peer::Nameless;
    };
    // The longest name counts, since `gpu-1` also has the word `gpu`.
    let matching = nodes.iter().filter(|node| names(&name, node));
    match matching.max_by_key(|node| node.len()) {
        Some(node) if node != own_node => Peer::OtherNode,
        _ => Peer::Stranger,
    }
}

/// `gpu01`, `gpu01.cluster`, `gpu01-ib0`, `gpu01ib` and `ib-gpu01` all name gpu01, and `gpu011` does not.
fn names(host: &str, node: &str) -> bool {
    let first_label = |name: &str| {
        name.split('.')
            .next()
            .unwrap_or_default()
            .to_ascii_lowercase()
    };
    let host = first_label(host);
    let node = first_label(node);
    if let Some(suffix) = host.strip_prefix(&node) {
        let suffix = suffix.trim_start_matches(['-', '_']);
        if !suffix.starts_with(|c: char| c.is_ascii_digit()) {
            return true;
        }
    }
    host.strip_suffix(&node)
        .is_some_and(|prefix| prefix.ends_with('-'))
}

/// Whether both lie in one /16 network, or in one /64 network for IPv6.
fn are_neighbours(own: IpAddr, peer: IpAddr) -> bool {
    match (own, peer) {
        (IpAddr::V4(own), IpAddr::V4(peer)) => own.octets()[..2] == peer.octets()[..2],
        (IpAddr::V6(own), IpAddr::V6(peer)) => own.segments()[..4] == peer.segments()[..4],
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_known_by_the_names_of_all_its_interfaces() {
        let nodes = ["gpu01".to_owned(), "gpu02".to_owned()];
        let peer = |name: &str| place(Some(name.into()), &nodes, "gpu01");
        for name in [
            "gpu02",
            "GPU02.cluster.org",
            "gpu02-ib0",
            "gpu02ib",
            "ib-gpu02",
        ] {
            assert_eq!(peer(name), Peer::OtherNode, "{name}");
        }
        for name in ["gpu01-ib0", "gpu021", "gpu02-1", "biggpu02", "s3.gpu02.org"] {
            assert_eq!(peer(name), Peer::Stranger, "{name}");
        }
    }
}
