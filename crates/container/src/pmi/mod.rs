//! A PMI-1 client that goes through a real bootstrap. Slurm's pmi2 plugin and MPICH's mpiexec serve it.

pub mod wire;

use checks::workload::Env;
use protocol::finding::text::excerpt;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};
use wire::{Connection, Error};

/// The longest key, value and KVS name that the server takes.
#[derive(Debug)]
pub struct Maxes {
    pub key: u32,
    pub value: u32,
    pub kvs_name: u32,
}

#[derive(Debug)]
pub struct Bootstrap {
    pub rank: u32,
    pub size: u32,
    pub maxes: Maxes,
    /// The ranks on each node. Only rank 0 gathers all of them.
    pub layout: BTreeMap<String, Vec<u64>>,
    pub took: Duration,
}

pub fn is_offered(env: &Env) -> bool {
    env.has("PMI_FD") || env.has("PMI_PORT")
}

/// Every rank puts its node's name, meets the others at the barrier, and gets its neighbour's.
pub fn bootstrap(env: &Env, node: &str, timeout: Duration) -> Result<Bootstrap, Error> {
    let start = Instant::now();
    let (mut server, rank, size) = connect(env, timeout)?;
    if rank >= size {
        return Err(Error::Other(format!(
            "this is rank {rank} of {size}, which is impossible"
        )));
    }
    server.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
    let reply = server.ask("get_maxes", "maxes")?;
    let maxes = Maxes {
        key: reply.number("keylen_max")?,
        value: reply.number("vallen_max")?,
        kvs_name: reply.number("kvsname_max")?,
    };
    let kvs = server
        .ask("get_my_kvsname", "my_kvsname")?
        .text("kvsname")?
        .to_owned();
    let node: String = node
        .chars()
        .filter(|c| c.is_ascii_graphic() && *c != '=')
        .collect();
    let (key, value) = (format!("preflight-{rank}"), format!("{rank}@{node}"));
    // The limits count a final NUL.
    for (what, text, most) in [
        ("key", &key, maxes.key),
        ("value", &value, maxes.value),
        ("KVS name", &kvs, maxes.kvs_name),
    ] {
        if text.len() >= most as usize {
            return Err(Error::Other(format!(
                "the {what} '{}' exceeds the server's limit of {most}",
                excerpt(text)
            )));
        }
    }
    server.ask(
        &format!("put kvsname={kvs} key={key} value={value}"),
        "put_result",
    )?;
    server.ask("barrier_in", "barrier_out")?;

    let mut layout = BTreeMap::<_, Vec<_>>::new();
    let neighbour = (rank + 1) % size;
    for other in if rank == 0 {
        0..size
    } else {
        neighbour..neighbour + 1
    } {
        let reply = server.ask(
            &format!("get kvsname={kvs} key=preflight-{other}"),
            "get_result",
        )?;
        let value = reply.text("value")?;
        let node = value.strip_prefix(&format!("{other}@"));
        let node = node.ok_or_else(|| {
            Error::Malformed(format!("the value of rank {other}"), excerpt(value))
        })?;
        layout.entry(excerpt(node)).or_default().push(other.into());
    }
    // Past this one, rank 0 knows that every rank got its value.
    server.ask("barrier_in", "barrier_out")?;
    let took = start.elapsed();
    server.ask("finalize", "finalize_ack")?;
    Ok(Bootstrap {
        rank,
        size,
        maxes,
        layout,
        took,
    })
}

/// The connection, this process's rank, and the number of ranks.
fn connect(env: &Env, timeout: Duration) -> Result<(Connection, u32, u32), Error> {
    let number = |name| {
        env.number(name)
            .ok_or_else(|| Error::Other(format!("{name} is not set to a number")))
    };
    if env.has("PMI_FD") {
        let socket = i32::try_from(number("PMI_FD")?)
            .ok()
            .and_then(sys::inherited_socket);
        let socket = socket.ok_or_else(|| {
            Error::Other("PMI_FD is set, but that descriptor is not an open socket: a wrapper or a container closed it".into())
        })?;
        return Ok((
            Connection::new(socket, timeout),
            number("PMI_RANK")?,
            number("PMI_SIZE")?,
        ));
    }
    let port = env.get("PMI_PORT").unwrap_or_default();
    let address = address(port).ok_or_else(|| {
        Error::Other(format!(
            "PMI_PORT={} is not a known HOST:PORT",
            excerpt(port)
        ))
    })?;
    let mut server = Connection::new(
        TcpStream::connect_timeout(&address, timeout)?.into(),
        timeout,
    );
    server.ask(&format!("initack pmiid={}", number("PMI_ID")?), "initack")?;
    let (size, rank) = (
        server.receive("set")?.number("size")?,
        server.receive("set")?.number("rank")?,
    );
    server.receive("set")?;
    Ok((server, rank, size))
}

/// A static program cannot use the system's resolver, and the server is nearly always on this node.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.rsplit_once(':')?;
    let own = nix::unistd::gethostname().ok()?;
    let is_own = host == "localhost" || own.to_str()?.split('.').next() == host.split('.').next();
    let listed = || {
        let hosts = std::fs::read_to_string("/etc/hosts").ok()?;
        let mut entries = hosts.lines().map(|line| {
            line.split('#')
                .next()
                .unwrap_or_default()
                .split_whitespace()
        });
        entries
            .find(|words| words.clone().skip(1).any(|name| name == host))?
            .next()?
            .parse()
            .ok()
    };
    let ip: IpAddr = host
        .parse()
        .ok()
        .or(is_own.then_some([127, 0, 0, 1].into()))
        .or_else(listed)?;
    Some((ip, port.parse().ok()?).into())
}
