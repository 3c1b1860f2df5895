//! The loop that serves srun's extra port. It feeds `Gate` with the nodes' reports, and carries out its outputs.
//! Nodes that stay are then handed to `Links`.

use super::compare::FabricGroups;
pub use super::links::Srun;
use super::links::{Joining, Links};
use super::mpirun_local_ranks::MpirunLocalRanks;
use crate::ping::pairing::Pairing;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{Shutdown, shutdown};
use protocol::wire::{self, Frame, NodeReport, Reply, Token};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Instant;
use step::start::{Gate, GateInput, GateOutput};
use step::whole::{self, Input, WholeStep};
use sys::poll_timeout;

/// So many connections may be open that have not yet shown the token. The oldest makes way for a new one.
const MOST_STRANGERS: usize = 4096;
const ACCEPTS_IN_A_ROW: usize = 256;
const EVENTS_AT_ONCE: usize = 256;
// These two are keys in `epoll`. The connections get those that follow.
const LISTENER: u64 = 0;
/// This is the key of the descriptor by which srun says that it has ended.
const STOP: u64 = 1;

pub struct Settings {
    pub token: Token,
    pub step: protocol::report::StepName,
    /// How many descriptors the server may open.
    pub descriptors: usize,
    /// Open MPI's mpirun runs its own node's ranks in another step, which tells of the job's own faults.
    pub local_ranks: Option<MpirunLocalRanks>,
    pub is_under_open_mpi: bool,
}

/// Ends when `stop` has something to read, or once every node has been heard and none has stayed.
pub fn serve(
    listener: TcpListener,
    settings: Settings,
    srun: Srun,
    stop: BorrowedFd<'_>,
) -> io::Result<()> {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    listener.set_nonblocking(true)?;
    epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
    epoll.add(stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
    Server::new(listener, epoll, settings, srun).run();
    Ok(())
}

/// A connection whose first frame is not whole yet.
struct Caller {
    stream: TcpStream,
    received: Vec<u8>,
}

struct Server {
    /// It is closed as soon as every node has been heard.
    listener: Option<TcpListener>,
    /// All nodes have been heard, or no more can be. The port closes after this round of events.
    is_done_listening: bool,
    epoll: Epoll,
    settings: Settings,
    started: Instant,
    gate: Gate<FabricGroups>,
    /// They are sorted by their key in `epoll`, so the oldest is first.
    callers: BTreeMap<u64, Caller>,
    next_key: u64,
    /// These nodes have reported, and the gate has not replied yet.
    waiting: BTreeMap<u64, Joining>,
    links: Links,
    pairing: Pairing,
}

impl Server {
    fn new(listener: TcpListener, epoll: Epoll, mut settings: Settings, srun: Srun) -> Self {
        let step = WholeStep::new(whole::Settings {
            step: settings.step.clone(),
            is_under_open_mpi: settings.is_under_open_mpi,
            has_local_ranks: settings.local_ranks.is_some(),
        });
        Self {
            listener: Some(listener),
            is_done_listening: false,
            epoll,
            started: Instant::now(),
            gate: Gate::new(settings.step.clone(), FabricGroups::default()),
            callers: BTreeMap::new(),
            next_key: STOP + 1,
            waiting: BTreeMap::new(),
            links: Links::new(settings.token, step, settings.local_ranks.take(), srun),
            pairing: Pairing::new(settings.token),
            settings,
        }
    }

    fn run(mut self) {
        let mut events = [EpollEvent::empty(); EVENTS_AT_ONCE];
        let mut srun_has_ended = false;
        while !srun_has_ended && (self.listener.is_some() || self.links.connections() > 0) {
            let ready = match self.epoll.wait(&mut events, poll_timeout(self.due())) {
                Ok(ready) => ready,
                Err(nix::Error::EINTR) => continue,
                Err(error) => {
                    log::debug!("the gate closes early: {error}");
                    break;
                }
            };
            for event in &events[..ready] {
                match event.data() {
                    STOP => srun_has_ended = true,
                    LISTENER => self.accept(),
                    key => self.read(key),
                }
            }
            if self.is_done_listening && self.listener.is_some() {
                self.close_port();
                self.feed(GateInput::Close);
            }
            self.pairing.advance(self.gate.tasks_heard(), &self.epoll);
            self.feed(GateInput::Timer);
            self.links.act_on_time();
        }
        self.feed(GateInput::Close);
        self.links.feed(Input::Close);
    }

    fn due(&self) -> Option<Instant> {
        let gate = self.gate.due().map(|due| self.started + due);
        let times = [gate, self.links.due(), self.pairing.due()];
        times.into_iter().flatten().min()
    }

    fn accept(&mut self) {
        for _ in 0..ACCEPTS_IN_A_ROW {
            let Some(listener) = &self.listener else {
                return;
            };
            match listener.accept() {
                Ok((stream, _)) => self.add_caller(stream),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // The nodes that are left decide for themselves.
                Err(error) if is_out_of_descriptors(&error) => {
                    log::debug!("the gate closes early: {error}");
                    self.is_done_listening = true;
                }
                Err(_) => {}
            }
            if self.is_done_listening {
                return;
            }
            self.drop_a_caller_if_crowded();
        }
    }

    fn add_caller(&mut self, stream: TcpStream) {
        let key = self.next_key;
        self.next_key += 1;
        if stream.set_nonblocking(true).is_err() || !self.listen_to(&stream, key) {
            return;
        }
        let received = Vec::new();
        self.callers.insert(key, Caller { stream, received });
        self.read_caller(key);
    }

    fn listen_to(&self, stream: &TcpStream, key: u64) -> bool {
        let interest = EpollEvent::new(EpollFlags::EPOLLIN, key);
        self.epoll.add(stream, interest).is_ok()
    }

    fn drop_a_caller_if_crowded(&mut self) {
        let free_descriptors = self
            .settings
            .descriptors
            .saturating_sub(self.descriptors_in_use());
        if self.callers.len() <= MOST_STRANGERS.min(free_descriptors) {
            return;
        }
        // A caller that has sent a whole header has shown the token, so it goes last.
        let mut callers = self.callers.iter();
        let stranger = callers.find(|(_, caller)| caller.received.len() < wire::HEADER);
        if let Some((&key, _)) = stranger.or(self.callers.first_key_value()) {
            self.callers.remove(&key);
        }
    }

    fn read(&mut self, key: u64) {
        if self.callers.contains_key(&key) {
            self.read_caller(key);
        } else if self.pairing.has(key) {
            self.pairing.read(key, &self.epoll);
        } else {
            self.links.read(key, &self.epoll);
        }
    }

    fn read_caller(&mut self, key: u64) {
        let Some(mut caller) = self.callers.remove(&key) else {
            return;
        };
        match wire::receive(self.settings.token, &caller.stream, &mut caller.received) {
            Frame::Lacks(_) => {
                self.callers.insert(key, caller);
            }
            Frame::Whole(report) => self.hear(key, caller.stream, report),
            Frame::Foreign => self.take_an_offer_to_ping(key, caller),
        }
    }

    fn take_an_offer_to_ping(&mut self, key: u64, caller: Caller) {
        if let Frame::Whole(offer) = wire::decode(self.settings.token, &caller.received)
            && self.pairing.takes_offers()
            && self.can_keep_a_node()
        {
            self.pairing.add(key, caller.stream, offer);
            return;
        }
        let _ = self.epoll.delete(&caller.stream);
        log::debug!("the gate drops a connection that sent no valid report");
    }

    fn hear(&mut self, key: u64, stream: TcpStream, report: NodeReport) {
        let _ = self.epoll.delete(&stream);
        let has_room = self.can_keep_a_node();
        if !has_room {
            log::debug!("there is no descriptor to spare for {}", report.node);
        }
        let node = Joining {
            stream,
            node: report.node.clone(),
            local_tasks: report.local_tasks,
            step_tasks: report.step_tasks,
        };
        self.waiting.insert(key, node);
        self.feed(GateInput::Report {
            key,
            report,
            has_room,
        });
        self.is_done_listening |= self.gate.has_heard_all();
    }

    fn feed(&mut self, input: GateInput) {
        for output in self.gate.on(input, self.started.elapsed()) {
            match output {
                GateOutput::Print(text) => (self.links.srun.print)(&text),
                GateOutput::Reply { key, reply, stays } => self.reply(key, &reply, stays),
            }
        }
    }

    fn reply(&mut self, key: u64, reply: &Reply, stays: bool) {
        let Some(mut node) = self.waiting.remove(&key) else {
            return;
        };
        let frame = wire::encode(self.settings.token, reply).unwrap_or_default();
        // A new connection's buffer takes the whole frame. If not, the node decides for itself.
        if let Err(error) = node.stream.write_all(&frame) {
            log::debug!("the gate cannot answer a node: {error}");
        }
        if stays && self.listen_to(&node.stream, key) {
            self.links.add(key, node);
        }
    }

    /// An eighth of the descriptors stays free, for hearing the nodes that are left.
    fn can_keep_a_node(&self) -> bool {
        self.descriptors_in_use() < self.settings.descriptors - self.settings.descriptors / 8
    }

    /// Callers do not count, since one can be dropped to make room.
    fn descriptors_in_use(&self) -> usize {
        self.waiting.len() + self.links.connections() + self.pairing.connections()
    }

    /// A helper that srun has forked may hold a copy of the listener, on which nodes would wait for nothing.
    fn close_port(&mut self) {
        if let Some(listener) = self.listener.take() {
            let _ = self.epoll.delete(&listener);
            let _ = shutdown(listener.as_raw_fd(), Shutdown::Both);
        }
        for stranger in std::mem::take(&mut self.callers).into_values() {
            let _ = self.epoll.delete(&stranger.stream);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.close_port();
    }
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM)
    )
}

#[cfg(test)]
mod tests;
