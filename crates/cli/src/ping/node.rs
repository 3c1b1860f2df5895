//! A node's side, as the user and in a process of its own, since it loads libibverbs and opens devices.

use super::messages::{FromNode, FromSrun, Offer, Passage, Rail};
use super::verbs::{Address, QueuePair, Verbs};
use checks::files::Root;
use checks::forecast::ping::Target;
use checks::probe::rdma;
use protocol::command::{PingRequest, no_ping};
use protocol::finding::Finding;
use protocol::timeouts::{GRACE, LONG_CONNECT, PING_ROUND as ROUND};
use protocol::wire::{self, Invitation};
use serde::Serialize;
use std::io::{self, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};
use sys::srun_client::await_frame;

const SMALL_PACKET: u32 = 8;
/// A little longer than the adapter tries by itself.
const SILENCE: Duration = Duration::from_millis(1500);
const POLLING: Duration = Duration::from_micros(200);

/// Serves a `PingRequest`.
pub fn run() -> io::Result<()> {
    answer(exchange(serde_json::from_reader(io::stdin().lock())?))
}

pub(super) fn answer(result: io::Result<Vec<Finding>>) -> io::Result<()> {
    let findings = result.unwrap_or_else(|error| vec![no_ping(error)]);
    // A line of its own, since libibverbs prints its warnings to the same pipe.
    writeln!(io::stdout(), "\n{}", serde_json::to_string(&findings)?)
}

fn exchange(request: PingRequest) -> io::Result<Vec<Finding>> {
    let PingRequest {
        srun,
        invitation,
        node,
        local_tasks,
        step_tasks,
        wait,
        targets,
    } = request;
    let targets: Vec<Target> = serde_json::from_str(&targets)?;
    let mut offer = Offer {
        node,
        local_tasks,
        step_tasks,
        wait_ms: wait.as_millis() as u64,
        rails: Vec::new(),
    };
    let (verbs, mut pairs) = (Verbs::load()?, Vec::new());
    for Target {
        device,
        port,
        gid_index,
    } in &targets
    {
        let gid_index =
            gid_index.unwrap_or_else(|| rdma::usual_gid_index(&Root::host(), device, *port));
        let opened = verbs.open(
            device,
            *port as u8,
            gid_index as u8,
            rdma::usual_key_index(&Root::host(), device, *port),
        );
        let both = opened
            .map_err(|error| io::Error::other(format!("{device} cannot be used ({error})")))?;
        offer.rails.push(Rail {
            port: format!("{device}:{port}"),
            addresses: [both[0].address, both[1].address],
        });
        pairs.push(both);
    }
    let no_srun =
        |error| io::Error::other(format!("srun did not pair this node with others ({error})"));
    let stream = TcpStream::connect_timeout(&(srun, invitation.port).into(), LONG_CONNECT)
        .map_err(no_srun)?;
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)?;
    let srun = Srun { stream, invitation };
    let FromSrun::Partners(partners) = srun
        .ask(&offer, Duration::from_millis(offer.wait_ms) + GRACE)
        .map_err(no_srun)?
    else {
        return Err(io::Error::other(
            "no other node of the step could take part",
        ));
    };
    let paths: Vec<_> = pairs
        .iter()
        .flatten()
        .zip(partners.into_iter().flatten())
        .collect();
    // Each peer that cannot be looked up takes a second, and srun must still hear of the first ones.
    let until = Instant::now() + ROUND / 3;
    let mut states: Vec<_> = paths
        .iter()
        .map(|(pair, peer)| connect(pair, peer.as_ref().filter(|_| Instant::now() < until)))
        .collect();
    srun.ask(&FromNode::Ready, 2 * ROUND).map_err(no_srun)?;
    send(&paths, &mut states);
    let results = states
        .chunks_exact(2)
        .map(|both| [both[0], both[1]].map(State::passage))
        .collect();
    // The queue pairs must live until the neighbours are done too.
    match srun
        .ask(&FromNode::Results(results), 2 * ROUND)
        .map_err(no_srun)?
    {
        FromSrun::Findings(findings) => Ok(findings),
        _ => Err(io::Error::other("srun's answer is not valid")),
    }
}

struct Srun {
    stream: TcpStream,
    invitation: Invitation,
}

impl Srun {
    fn ask(&self, message: &impl Serialize, timeout: Duration) -> io::Result<FromSrun> {
        (&self.stream)
            .write_all(&wire::encode(self.invitation.token, message).unwrap_or_default())?;
        await_frame(&self.stream, self.invitation.token, timeout)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Connected,
    SmallIsOut,
    LargeIsOut(u32),
    Done(Passage),
}

impl State {
    /// If nothing more happens.
    fn passage(self) -> Passage {
        match self {
            Self::Connected => Passage::Untried,
            Self::SmallIsOut => Passage::NoAnswer,
            Self::LargeIsOut(size) => Passage::TooLarge(size),
            Self::Done(passage) => passage,
        }
    }
}

fn connect(pair: &QueuePair, peer: Option<&Address>) -> State {
    match peer.map(|peer| pair.connect(peer)) {
        Some(Ok(())) => State::Connected,
        // RoCE looks the peer up at this point, so a peer that does not answer fails here.
        Some(Err(error)) if error.kind() == io::ErrorKind::HostUnreachable => {
            State::Done(Passage::NoAnswer)
        }
        _ => State::Done(Passage::Untried),
    }
}

/// On all paths at once: a small packet, and then a full one.
fn send(paths: &[(&QueuePair, Option<Address>)], states: &mut [State]) {
    let mut until = Instant::now() + SILENCE;
    while states.iter().any(|state| !matches!(state, State::Done(_))) {
        // Before polling, so that a process that was not scheduled for a while still sees its completions.
        let is_last_round = Instant::now() >= until;
        let mut has_sent = false;
        for ((pair, peer), state) in paths.iter().zip(&mut *states) {
            let Some(peer) = peer.filter(|_| !matches!(state, State::Done(_))) else {
                continue;
            };
            let mut write = |size, next| {
                has_sent = true;
                pair.write(&peer, size)
                    .map_or(State::Done(Passage::Untried), |()| next)
            };
            let full = pair.address.largest_packet_to(&peer);
            *state = match (*state, pair.is_acknowledged()) {
                (State::Connected, _) => write(SMALL_PACKET, State::SmallIsOut),
                (State::SmallIsOut, Some(true)) => write(full, State::LargeIsOut(full)),
                (_, Some(true)) => State::Done(Passage::Passes(full)),
                (state, Some(false)) => State::Done(state.passage()),
                (state, None) => state,
            };
        }
        if has_sent {
            until = Instant::now() + SILENCE;
        } else if is_last_round {
            return;
        }
        std::thread::sleep(POLLING);
    }
}
