//! Finds a port for the gate that srun will not miss.

use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, bind, listen, setsockopt, socket,
    sockopt,
};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};

/// For `--pty`, PMI, and the next srun on this machine.
const SPARE_PORTS: usize = 8;

/// Returns how many ports of `SrunPortRange` must stay free. srun opens two for every 48 nodes.
pub fn reserve(nodes: u32) -> usize {
    2 * nodes.div_ceil(48) as usize + SPARE_PORTS
}

/// Listens within `range`, if at least `reserve` more ports are free there; anywhere if there is no range.
pub fn open(range: Option<RangeInclusive<u16>>, reserve: usize) -> Option<TcpListener> {
    let Some(range) = range else {
        let listener = bound(0).and_then(start_listening);
        return listener
            .inspect_err(|error| log::debug!("the gate cannot listen: {error}"))
            .ok();
    };
    // The search does not begin at the start of the range, where every srun on this machine would meet.
    let first = usize::from(*range.start());
    let offset = std::process::id() as usize;
    let ports = (0..range.len()).map(|step| (first + (offset + step) % range.len()) as u16);
    // A socket that is bound but does not listen keeps nobody else from the port.
    let listener = ports
        .flat_map(bound)
        .skip(reserve)
        .flat_map(start_listening)
        .next();
    if listener.is_none() {
        log::debug!(
            "SrunPortRange {range:?} has no free port beyond the {reserve} that srun may need"
        );
    }
    listener
}

fn bound(port: u16) -> nix::Result<OwnedFd> {
    let new = |family| {
        socket(
            family,
            SockType::Stream,
            SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
            None,
        )
    };
    let dual = new(AddressFamily::Inet6)
        .ok()
        .filter(|socket| setsockopt(socket, sockopt::Ipv6V6Only, &false).is_ok());
    let (socket, address) = match dual {
        Some(socket) => (socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port))),
        None => (
            new(AddressFamily::Inet)?,
            SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)),
        ),
    };
    setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    bind(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
    Ok(socket)
}

fn start_listening(socket: OwnedFd) -> nix::Result<TcpListener> {
    listen(&socket, Backlog::MAXALLOWABLE)?;
    Ok(socket.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_with_no_port_to_spare_is_left_to_srun() {
        let taken = open(None, 0).unwrap();
        let port = taken.local_addr().unwrap().port();
        assert!(open(Some(port..=port), 0).is_none());
        assert!(open(Some(port - 4..=port), reserve(2)).is_none());
        let found = open(Some(port - 500..=port), reserve(2)).unwrap();
        assert!((port - 500..port).contains(&found.local_addr().unwrap().port()));
    }
}
