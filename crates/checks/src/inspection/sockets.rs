//! The user's open TCP connections and their bytes, from the kernel's sock_diag.

use super::launchers::hash;
use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload, Nla as _,
};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_ESTABLISHED};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

const MOST_CONNECTIONS: usize = 8192;
const INET_DIAG_CGROUP_ID: u16 = 21;
// These are the offsets of two counters in the kernel's `tcp_info`.
const BYTES_ACKED_AT: usize = 120;
const BYTES_RECEIVED_AT: usize = 128;
const BUFFER_SIZE: usize = 32 << 10;
const NETLINK_ALIGNMENT: usize = 4;

/// How many sockets a request asks for.
#[derive(Clone, Copy, PartialEq)]
enum Asked {
    One,
    All,
}

/// The addresses by which the kernel finds a connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ends {
    pub own: SocketAddr,
    pub peer: SocketAddr,
    pub interface: u32,
}

impl Ends {
    fn key(&self) -> u32 {
        hash((self.own, self.peer)) as u32
    }
}

/// An established TCP connection.
#[derive(Clone, Debug)]
pub struct Connection {
    pub inode: u32,
    pub ends: Ends,
    /// The peer dialled it.
    pub was_accepted: bool,
    /// This counts both directions.
    pub bytes: u64,
}

impl Connection {
    fn of(response: &InetResponse, listening_ports: &[u16]) -> Self {
        let id = &response.header.socket_id;
        Self {
            inode: response.header.inode,
            ends: Ends {
                own: SocketAddr::new(id.source_address.to_canonical(), id.source_port),
                peer: SocketAddr::new(id.destination_address.to_canonical(), id.destination_port),
                interface: id.interface_id,
            },
            was_accepted: listening_ports.contains(&id.source_port),
            bytes: bytes_of(response),
        }
    }

    /// Whether either end has this port.
    pub fn uses_port(&self, port: u16) -> bool {
        self.ends.own.port() == port || self.ends.peer.port() == port
    }
}

/// Lists the user's connections that belong to one of these cgroups.
/// Before Linux 5.8 the kernel names no cgroup, and all of the user's connections count.
pub fn of_cgroups(cgroup_ids: &[u64]) -> io::Result<Vec<Connection>> {
    let uid = nix::unistd::getuid().as_raw();
    let mut connections = Vec::new();
    let mut listening = Vec::new();
    for (family, socket_id) in [
        (AF_INET, SocketId::new_v4()),
        (AF_INET6, SocketId::new_v6()),
    ] {
        let states = StateFlags::ESTABLISHED | StateFlags::LISTEN;
        let request = InetRequest {
            family,
            protocol: IPPROTO_TCP,
            extensions: ExtensionFlags::INFO,
            states,
            socket_id,
        };
        // The kernel lists listening sockets first.
        ask(request, Asked::All, |response| {
            let is_the_steps = response.header.uid == uid
                && cgroup_of(&response).is_none_or(|id| cgroup_ids.contains(&id));
            if !is_the_steps || connections.len() + listening.len() >= MOST_CONNECTIONS {
                return;
            }
            let id = &response.header.socket_id;
            if id.destination_port == 0 {
                listening.push(id.source_port);
            } else {
                connections.push(Connection::of(&response, &listening));
            }
        })?;
    }
    Ok(connections)
}

/// The bytes of each connection, by a short name for its ends.
pub type Bytes = BTreeMap<u32, u64>;

pub fn bytes_of_each(connections: &[Connection]) -> Bytes {
    connections
        .iter()
        .map(|connection| (connection.ends.key(), connection.bytes))
        .collect()
}

/// Asks for each connection by its ends. One that has been closed is left out.
pub fn bytes_between(connections: &[Ends]) -> io::Result<Bytes> {
    const ANY_COOKIE: [u8; 8] = [0xff; 8];
    let mut bytes = Bytes::new();
    for ends in connections {
        let Ends {
            own,
            peer,
            interface,
        } = ends;
        let request = InetRequest {
            family: if own.is_ipv4() { AF_INET } else { AF_INET6 },
            protocol: IPPROTO_TCP,
            extensions: ExtensionFlags::INFO,
            states: StateFlags::ESTABLISHED,
            socket_id: SocketId {
                source_address: own.ip(),
                source_port: own.port(),
                destination_address: peer.ip(),
                destination_port: peer.port(),
                interface_id: *interface,
                cookie: ANY_COOKIE,
            },
        };
        // A lookup by name ignores `states`.
        let count = |response: InetResponse| {
            if response.header.state == TCP_ESTABLISHED {
                bytes.insert(ends.key(), bytes_of(&response));
            }
        };
        if let Err(error) = ask(request, Asked::One, count)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(bytes)
}

fn cgroup_of(response: &InetResponse) -> Option<u64> {
    let nla = response
        .nlas
        .iter()
        .find(|nla| nla.kind() == INET_DIAG_CGROUP_ID && nla.value_len() == 8)?;
    let mut id = [0; 8];
    nla.emit_value(&mut id);
    Some(u64::from_ne_bytes(id))
}

fn bytes_of(response: &InetResponse) -> u64 {
    let mut bytes = 0;
    for nla in &response.nlas {
        if let Nla::TcpInfo(info) = nla {
            bytes += number_at(info, BYTES_ACKED_AT).unwrap_or(0);
            bytes += number_at(info, BYTES_RECEIVED_AT).unwrap_or(0);
        }
    }
    bytes
}

fn number_at(info: &[u8], offset: usize) -> Option<u64> {
    let bytes = info.get(offset..)?.first_chunk()?;
    Some(u64::from_ne_bytes(*bytes))
}

/// Sends a request to the kernel, and calls `each` for every socket in the answer.
fn ask(request: InetRequest, asked: Asked, mut each: impl FnMut(InetResponse)) -> io::Result<()> {
    let kernel = socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkSockDiag,
    )?;
    let mut header = NetlinkHeader::default();
    header.flags = match asked {
        Asked::One => NLM_F_REQUEST,
        Asked::All => NLM_F_REQUEST | NLM_F_DUMP,
    };
    let mut message = NetlinkMessage::new(header, SockDiagMessage::InetRequest(request).into());
    message.finalize();
    let mut buffer = vec![0; BUFFER_SIZE];
    message.serialize(&mut buffer[..message.buffer_len()]);
    send(
        kernel.as_raw_fd(),
        &buffer[..message.buffer_len()],
        MsgFlags::empty(),
    )?;
    loop {
        let length = recv(kernel.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let message =
                NetlinkMessage::<SockDiagMessage>::deserialize(rest).map_err(io::Error::other)?;
            let padded_length = (message.header.length as usize)
                .next_multiple_of(NETLINK_ALIGNMENT)
                .max(NETLINK_ALIGNMENT);
            rest = rest.get(padded_length..).unwrap_or_default();
            match message.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => {
                    each(*response)
                }
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                _ => return Ok(()),
            }
        }
        if asked == Asked::One {
            return Ok(());
        }
    }
}
