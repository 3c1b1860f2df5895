//! A node's side, as the user and in a process of its own, since it loads libibverbs and opens devices.

use super::messages::{FromNode, FromSrun, Offer, Rail};
use super::paths::{self, Path};
use super::verbs::{QueuePair, Verbs};
use checks::files::Root;
use checks::forecast::ping::Target;
use checks::probe::rdma;
use protocol::command::{PingRequest, no_ping};
use protocol::finding::Finding;
use protocol::timeouts::{GRACE, LONG_CONNECT, PING_ROUND as ROUND};
use protocol::wire::{self, Invitation};
use serde::Serialize;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};
use sys::srun_client::await_frame;

/// Serves the `PingRequest` on standard input.
pub fn run() -> io::Result<()> {
    let request = serde_json::from_reader(io::stdin().lock())?;
    answer(exchange(request))
}

pub(super) fn answer(result: io::Result<Vec<Finding>>) -> io::Result<()> {
    let findings = result.unwrap_or_else(|error| vec![no_ping(error)]);
    // The answer gets a line of its own, since libibverbs prints its warnings to the same pipe.
    writeln!(io::stdout(), "\n{}", serde_json::to_string(&findings)?)
}

fn exchange(request: PingRequest) -> io::Result<Vec<Finding>> {
    let targets: Vec<Target> = serde_json::from_str(&request.targets)?;
    let mut offer = Offer {
        node: request.node,
        local_tasks: request.local_tasks,
        step_tasks: request.step_tasks,
        wait_ms: request.wait.as_millis() as u64,
        rails: Vec::new(),
    };
    let verbs = Verbs::load()?;
    let mut queue_pairs = Vec::new();
    for target in &targets {
        let both = open(&verbs, target)?;
        offer.rails.push(Rail {
            port: format!("{}:{}", target.device, target.port),
            addresses: both.each_ref().map(|pair| pair.address),
        });
        queue_pairs.extend(both);
    }

    let srun = Srun::connect(request.srun, request.invitation)?;
    let wait = Duration::from_millis(offer.wait_ms) + GRACE;
    let FromSrun::Partners(partners) = srun.ask(&offer, wait)? else {
        return Err(io::Error::other(
            "no other node of the step could take part",
        ));
    };

    // Each peer that cannot be looked up takes a second, and srun must still hear of the first ones.
    let until = Instant::now() + ROUND / 3;
    let mut paths = Vec::new();
    for (pair, peer) in queue_pairs.iter().zip(partners.into_iter().flatten()) {
        paths.push(Path::connect(pair, peer, until));
    }
    srun.ask(&FromNode::Ready, 2 * ROUND)?;

    paths::send_packets(&mut paths);
    let results = paths
        .chunks_exact(2)
        .map(|both| [both[0].passage(), both[1].passage()])
        .collect();
    // The queue pairs must live until the neighbours are done too.
    match srun.ask(&FromNode::Results(results), 2 * ROUND)? {
        FromSrun::Findings(findings) => Ok(findings),
        _ => Err(io::Error::other("srun's answer is not valid")),
    }
}

fn open(verbs: &Verbs, target: &Target) -> io::Result<[QueuePair; 2]> {
    let device = &target.device;
    let gid_index = match target.gid_index {
        Some(index) => index,
        None => rdma::usual_gid_index(&Root::host(), device, target.port),
    };
    let key_index = rdma::usual_key_index(&Root::host(), device, target.port);
    verbs
        .open(device, target.port as u8, gid_index as u8, key_index)
        .map_err(|error| io::Error::other(format!("{device} cannot be used ({error})")))
}

/// The connection to srun, which pairs the nodes.
struct Srun {
    stream: TcpStream,
    invitation: Invitation,
}

impl Srun {
    fn connect(host: IpAddr, invitation: Invitation) -> io::Result<Self> {
        let address = SocketAddr::new(host, invitation.port);
        let stream = TcpStream::connect_timeout(&address, LONG_CONNECT).map_err(not_paired)?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, invitation })
    }

    fn ask(&self, message: &impl Serialize, timeout: Duration) -> io::Result<FromSrun> {
        let frame = wire::encode(self.invitation.token, message).unwrap_or_default();
        (&self.stream).write_all(&frame).map_err(not_paired)?;
        await_frame(&self.stream, self.invitation.token, timeout).map_err(not_paired)
    }
}

fn not_paired(error: io::Error) -> io::Error {
    io::Error::other(format!("srun did not pair this node with others ({error})"))
}
