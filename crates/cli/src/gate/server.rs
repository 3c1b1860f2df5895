//! The loop that hears the nodes, prints each finding once, and gives the verdict.
//! Nodes that stay are then handed to `Links`.

pub use super::links::Srun;
use super::links::{Joining, Links};
use super::mpirun_local_ranks::MpirunLocalRanks;
use super::tally::Tally;
use crate::ping::pairing::Pairing;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{Shutdown, shutdown};
use protocol::finding::text::count;
use protocol::report::Refused;
use protocol::wire::{self, Blame, Frame, NodeReport, Reply, Token};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use step::whole::{self, Input, WholeStep};
use sys::poll_timeout;

/// Where nobody waits for the verdict, findings are printed this long after the latest report.
const LULL: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);
/// Connections that have not yet shown the token. The oldest makes way for a new one.
const MOST_STRANGERS: usize = 4096;
const ACCEPTS_IN_A_ROW: usize = 256;
const LISTENER: u64 = 0;
const SRUN: u64 = 1;

pub struct Settings {
    pub token: Token,
    /// As in "step 4182.0".
    pub subject: String,
    /// How many descriptors it may open.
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
    epoll.add(stop, EpollEvent::new(EpollFlags::EPOLLIN, SRUN))?;
    Server::new(listener, epoll, settings, srun).run();
    Ok(())
}

struct Waiting {
    node: Joining,
    stays: bool,
}

struct Server {
    /// Closed as soon as every node has been heard.
    listener: Option<TcpListener>,
    links: Links,
    pairing: Pairing,
    epoll: Epoll,
    settings: Settings,
    tally: Tally,
    /// By their key in `epoll`, so oldest first.
    reading: BTreeMap<u64, (TcpStream, Vec<u8>)>,
    next_key: u64,
    waiting: Vec<Waiting>,
    /// A node was sent away for lack of descriptors, and may have started.
    has_dismissed: bool,
    expiry: Option<Instant>,
    lull: Option<Instant>,
    /// Whether the step was refused, once that is decided.
    refused: Option<bool>,
}

impl Server {
    fn new(listener: TcpListener, epoll: Epoll, mut settings: Settings, srun: Srun) -> Self {
        let step = WholeStep::new(whole::Settings {
            subject: settings.subject.clone(),
            is_under_open_mpi: settings.is_under_open_mpi,
            has_local_ranks: settings.local_ranks.is_some(),
        });
        let links = Links::new(settings.token, step, settings.local_ranks.take(), srun);
        Self {
            listener: Some(listener),
            links,
            pairing: Pairing::new(settings.token),
            epoll,
            settings,
            tally: Tally::default(),
            reading: BTreeMap::new(),
            next_key: SRUN + 1,
            waiting: Vec::new(),
            has_dismissed: false,
            expiry: None,
            lull: None,
            refused: None,
        }
    }

    fn run(mut self) {
        let mut events = [EpollEvent::empty(); 256];
        let mut is_over = false;
        while !is_over && (self.listener.is_some() || self.links.connections() > 0) {
            let due = [
                self.expiry.or(self.lull),
                self.links.due(),
                self.pairing.due(),
            ]
            .into_iter()
            .flatten()
            .min();
            let ready = match self.epoll.wait(&mut events, poll_timeout(due)) {
                Err(nix::Error::EINTR) => continue,
                Err(error) => {
                    log::debug!("the gate closes early: {error}");
                    break;
                }
                Ok(ready) => ready,
            };
            let mut is_complete = false;
            for event in &events[..ready] {
                match event.data() {
                    SRUN => is_over = true,
                    LISTENER => is_complete |= self.accept(),
                    key if self.reading.contains_key(&key) => is_complete |= self.read(key),
                    key if self.pairing.has(key) => self.pairing.read(key, &self.epoll),
                    key => self.links.read(key, &self.epoll),
                }
            }
            if is_complete {
                self.close_port();
                self.decide(false);
            }
            self.act_on_time();
        }
        self.decide(false);
        self.links.feed(Input::Close);
    }

    fn act_on_time(&mut self) {
        self.pairing.advance(self.tally.tasks_heard(), &self.epoll);
        match self.expiry.or(self.lull) {
            Some(due) if due > Instant::now() => {}
            Some(_) if self.expiry.is_some() => self.decide(true),
            Some(_) => self.print_findings(),
            None => {}
        }
        self.links.act_on_time();
    }

    /// Whether the gate is complete, or can go on no longer.
    fn accept(&mut self) -> bool {
        for _ in 0..ACCEPTS_IN_A_ROW {
            let Some(listener) = &self.listener else {
                break;
            };
            let stream = match listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // Out of descriptors: the nodes decide for themselves.
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM)
                    ) =>
                {
                    log::debug!("the gate closes early: {error}");
                    return true;
                }
                Err(_) => continue,
            };
            let key = self.next_key;
            self.next_key += 1;
            if stream.set_nonblocking(true).is_ok()
                && self
                    .epoll
                    .add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, key))
                    .is_ok()
            {
                self.reading.insert(key, (stream, Vec::new()));
                if self.read(key) {
                    return true;
                }
            }
            if self.reading.len()
                > MOST_STRANGERS.min(self.settings.descriptors.saturating_sub(self.held()))
            {
                let stranger = self
                    .reading
                    .iter()
                    .find(|(_, (_, received))| received.len() < wire::HEADER);
                let oldest = stranger
                    .or(self.reading.first_key_value())
                    .map(|(key, _)| *key);
                oldest.iter().for_each(|key| drop(self.reading.remove(key)));
            }
        }
        false
    }

    /// Whether the gate is complete.
    fn read(&mut self, key: u64) -> bool {
        let Some((stream, received)) = self.reading.get_mut(&key) else {
            return false;
        };
        let frame = wire::receive(self.settings.token, &*stream, received);
        if matches!(frame, Frame::Lacks(_)) {
            return false;
        }
        let Some((stream, received)) = self.reading.remove(&key) else {
            return false;
        };
        if frame == Frame::Foreign
            && let Frame::Whole(offer) = wire::decode(self.settings.token, &received)
            && self.pairing.takes_offers()
            && self.has_room()
        {
            self.pairing.add(key, stream, offer);
            return false;
        }
        let _ = self.epoll.delete(&stream);
        let Frame::Whole(report) = frame else {
            log::debug!("the gate drops a connection that sent no valid report");
            return false;
        };
        self.hear(stream, report);
        self.tally.missing_tasks() == 0
    }

    fn hear(&mut self, stream: TcpStream, report: NodeReport) {
        let (node, wait) = (
            report.node.clone(),
            report
                .wait_ms
                .map(|wait| Duration::from_millis(wait).min(LONGEST_WAIT)),
        );
        let (was_refused, now) = (self.tally.is_refused(), Instant::now());
        let stays = report.stays;
        let (local_tasks, step_tasks) = (report.local_tasks, report.step_tasks);
        self.tally.add(report);
        self.lull = Some(now + LULL);
        let has_room = self.has_room();
        match (wait, self.refused) {
            (Some(wait), None) if has_room => {
                self.expiry = self.expiry.or(Some(now + wait));
                self.waiting.push(Waiting {
                    node: Joining {
                        stream,
                        node,
                        local_tasks,
                        step_tasks,
                    },
                    stays,
                });
            }
            (Some(_), Some(true)) => self.reply(
                &stream,
                &Reply::Verdict {
                    refused: true,
                    is_unanimous: false,
                    differences: Vec::new(),
                    blame: Some(Blame::LeftToAnother),
                },
            ),
            _ => {
                if wait.is_some() {
                    log::debug!(
                        "{node} decides for itself: it is late, or there is no descriptor to spare"
                    );
                }
                self.has_dismissed = true;
                // This node is about to end the step, and srun with it.
                if self.tally.is_refused() && !was_refused {
                    self.print_findings();
                    if self.refused.is_some() {
                        self.print_refusal(false);
                    }
                }
                self.reply(&stream, &Reply::Noted);
                if stays && has_room {
                    self.keep(Joining {
                        stream,
                        node,
                        local_tasks,
                        step_tasks,
                    });
                }
            }
        }
    }

    /// Some descriptors stay free, for hearing the rest.
    fn has_room(&self) -> bool {
        self.held() < self.settings.descriptors - self.settings.descriptors / 8
    }

    fn held(&self) -> usize {
        self.waiting.len() + self.links.connections() + self.pairing.connections()
    }

    fn keep(&mut self, node: Joining) {
        self.next_key += 1;
        if self
            .epoll
            .add(
                &node.stream,
                EpollEvent::new(EpollFlags::EPOLLIN, self.next_key - 1),
            )
            .is_ok()
        {
            self.links.add(self.next_key - 1, node);
        }
    }

    /// A helper that srun has forked may hold a copy of the listener, on which nodes would wait for nothing.
    fn close_port(&mut self) {
        if let Some(listener) = self.listener.take() {
            let _ = self.epoll.delete(&listener);
            let _ = shutdown(listener.as_raw_fd(), Shutdown::Both);
        }
        for (stranger, _) in std::mem::take(&mut self.reading).into_values() {
            let _ = self.epoll.delete(&stranger);
        }
    }

    fn print(&self, text: &str) {
        if !text.is_empty() {
            (self.links.srun.print)(text);
        }
    }

    fn reply(&self, mut stream: &TcpStream, reply: &Reply) {
        // A new connection's buffer takes the whole frame. If not, the node decides by itself.
        if let Err(error) =
            stream.write_all(&wire::encode(self.settings.token, reply).unwrap_or_default())
        {
            log::debug!("the gate cannot answer a node: {error}");
        }
    }

    fn print_findings(&mut self) {
        self.lull = None;
        let text = self.tally.take_text();
        self.print(&text);
    }

    /// A node that has not been heard, or did not wait, may have started its tasks.
    fn print_refusal(&self, is_unanimous: bool) {
        let nodes = self.tally.refusing_nodes();
        let refused = if is_unanimous {
            Refused::Everywhere
        } else {
            Refused::On(&nodes)
        };
        (self.links.srun.print)(&self.tally.refusal(&self.settings.subject, refused));
    }

    fn decide(&mut self, has_expired: bool) {
        self.expiry = None;
        if self.refused.is_some() {
            return self.print_findings();
        }
        let mut differences = self.tally.compare_nodes();
        let (refused, missing) = (self.tally.is_refused(), self.tally.missing_tasks());
        self.refused = Some(refused);
        self.print_findings();
        if has_expired {
            let tasks = count(missing, "task");
            (self.links.srun.print)(&format!(
                "preflight: no report came from the nodes of {tasks} within gate_wait; deciding without them\n"
            ));
        }
        let is_unanimous = missing == 0 && !self.has_dismissed;
        if refused {
            self.print_refusal(is_unanimous);
        }
        for Waiting { node, stays } in std::mem::take(&mut self.waiting) {
            self.reply(
                &node.stream,
                &Reply::Verdict {
                    refused,
                    is_unanimous,
                    differences: differences.remove(&node.node).unwrap_or_default(),
                    blame: self.tally.blame_for(&node.node),
                },
            );
            if stays && !refused {
                self.keep(node);
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.close_port();
    }
}

#[cfg(test)]
mod tests;
