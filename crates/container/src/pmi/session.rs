//! Reaches the PMI server that the environment names.

use super::wire::{Connection, Error};
use checks::workload::Env;
use protocol::finding::text::excerpt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

/// A connection to the server, with this process's rank and the number of ranks.
pub struct Session {
    pub server: Connection,
    pub rank: u32,
    pub size: u32,
}

pub fn connect(env: &Env, timeout: Duration) -> Result<Session, Error> {
    if env.has("PMI_FD") {
        by_descriptor(env, timeout)
    } else {
        by_port(env, timeout)
    }
}

fn by_descriptor(env: &Env, timeout: Duration) -> Result<Session, Error> {
    let descriptor = i32::try_from(number(env, "PMI_FD")?).ok();
    let Some(socket) = descriptor.and_then(sys::inherited_socket) else {
        let why = "PMI_FD is set, but that descriptor is not an open socket: a wrapper or a container closed it";
        return Err(Error::Other(why.into()));
    };
    Ok(Session {
        server: Connection::new(socket, timeout),
        rank: number(env, "PMI_RANK")?,
        size: number(env, "PMI_SIZE")?,
    })
}

fn by_port(env: &Env, timeout: Duration) -> Result<Session, Error> {
    let port = env.get("PMI_PORT").unwrap_or_default();
    let Some(address) = resolve(port) else {
        let why = format!("PMI_PORT={} is not a known HOST:PORT", excerpt(port));
        return Err(Error::Other(why));
    };
    let stream = TcpStream::connect_timeout(&address, timeout)?;
    let mut server = Connection::new(stream.into(), timeout);
    let id = number(env, "PMI_ID")?;
    server.ask(&format!("initack pmiid={id}"), "initack")?;
    let size = server.receive("set")?.number("size")?;
    let rank = server.receive("set")?.number("rank")?;
    // The third setting is a debug flag, which we do not need.
    server.receive("set")?;
    Ok(Session { server, rank, size })
}

fn number(env: &Env, name: &str) -> Result<u32, Error> {
    env.number(name)
        .ok_or_else(|| Error::Other(format!("{name} is not set to a number")))
}

/// A static program cannot use the system's resolver, and the server is nearly always on this node.
fn resolve(host_and_port: &str) -> Option<SocketAddr> {
    let (host, port) = host_and_port.rsplit_once(':')?;
    let own = nix::unistd::gethostname().ok()?;
    let is_own = host == "localhost" || own.to_str()?.split('.').next() == host.split('.').next();
    let ip = if let Ok(ip) = host.parse() {
        ip
    } else if is_own {
        Ipv4Addr::LOCALHOST.into()
    } else {
        find_in_etc_hosts(host)?
    };
    Some(SocketAddr::new(ip, port.parse().ok()?))
}

fn find_in_etc_hosts(host: &str) -> Option<IpAddr> {
    let hosts = std::fs::read_to_string("/etc/hosts").ok()?;
    for line in hosts.lines() {
        let entry = line.split('#').next().unwrap_or_default();
        let mut words = entry.split_whitespace();
        if let Some(address) = words.next()
            && words.any(|name| name == host)
        {
            return address.parse().ok();
        }
    }
    None
}
