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
/// Where `tcp_info` has `bytes_acked` and `bytes_received`.
const BYTES_AT: [usize; 2] = [120, 128];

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

#[derive(Clone, Debug)]
pub struct Connection {
    pub inode: u32,
    pub ends: Ends,
    /// The peer dialled it.
    pub was_accepted: bool,
    /// In both directions.
    pub bytes: u64,
}

/// Before Linux 5.8 the kernel names no cgroup, and all of the user's connections count.
pub fn of_cgroups(cgroup_ids: &[u64]) -> io::Result<Vec<Connection>> {
    let (uid, mut connections, mut listening) =
        (nix::unistd::getuid().as_raw(), Vec::new(), Vec::new());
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
        ask(request, NLM_F_DUMP, |response| {
            let (header, id) = (&response.header, &response.header.socket_id);
            let is_the_steps =
                header.uid == uid && cgroup_of(&response).is_none_or(|id| cgroup_ids.contains(&id));
            if !is_the_steps || connections.len() + listening.len() >= MOST_CONNECTIONS {
                return;
            }
            if id.destination_port == 0 {
                return listening.push(id.source_port);
            }
            connections.push(Connection {
                inode: header.inode,
                ends: Ends {
                    own: SocketAddr::new(id.source_address.to_canonical(), id.source_port),
                    peer: SocketAddr::new(
                        id.destination_address.to_canonical(),
                        id.destination_port,
                    ),
                    interface: id.interface_id,
                },
                was_accepted: listening.contains(&id.source_port),
                bytes: bytes_of(&response),
            });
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

/// A connection that has been closed is left out.
pub fn bytes_between(connections: &[Ends]) -> io::Result<Bytes> {
    const ANY_COOKIE: [u8; 8] = [0xff; 8];
    let mut bytes = Bytes::new();
    for ends @ Ends {
        own,
        peer,
        interface,
    } in connections
    {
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
        match ask(request, 0, count) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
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
    let infos = response.nlas.iter().filter_map(|nla| {
        if let Nla::TcpInfo(info) = nla {
            Some(info)
        } else {
            None
        }
    });
    let counts = infos.flat_map(|info| {
        BYTES_AT.map(|at| {
            info.get(at..)?
                .first_chunk()
                .copied()
                .map(u64::from_ne_bytes)
        })
    });
    counts.flatten().sum()
}

/// Without `NLM_F_DUMP` in `flags`, there is one answer.
fn ask(request: InetRequest, flags: u16, mut each: impl FnMut(InetResponse)) -> io::Result<()> {
    let kernel = socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkSockDiag,
    )?;
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags;
    let mut message = NetlinkMessage::new(header, SockDiagMessage::InetRequest(request).into());
    message.finalize();
    let mut buffer = vec![0; 32 << 10];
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
            rest = rest
                .get((message.header.length as usize).next_multiple_of(4).max(4)..)
                .unwrap_or_default();
            match message.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => {
                    each(*response)
                }
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                _ => return Ok(()),
            }
        }
        if flags & NLM_F_DUMP == 0 {
            return Ok(());
        }
    }
}
