//! The connections that stay for as long as the nodes' tasks run. It feeds `WholeStep`, and carries out its outputs.

use super::mpirun_local_ranks::MpirunLocalRanks;
use nix::sys::epoll::Epoll;
use protocol::memory::StepNeed;
use protocol::wire::{self, Frame, JobFate, Token};
use std::collections::BTreeMap;
use std::io::Write;
use std::net::TcpStream;
use std::time::Instant;
use step::whole::{Input, Output, WholeStep};

/// A node that floods us must leave room for the others.
const FRAMES_IN_A_ROW: usize = 64;

/// What only srun can do.
pub struct Srun {
    pub print: Box<dyn Fn(&str) + Send>,
    pub ask_fate: Box<dyn Fn() -> JobFate + Send>,
    pub pass_on: Box<dyn Fn(StepNeed) + Send>,
    /// It is told whether the requeue is under way.
    pub tell_of_a_requeue: Box<dyn Fn(bool) + Send>,
}

/// A node that will send events.
pub struct Joining {
    pub stream: TcpStream,
    pub node: String,
    pub local_tasks: u32,
    pub step_tasks: u32,
}

struct Link {
    stream: TcpStream,
    /// What has come of the next frame.
    received: Vec<u8>,
}

pub struct Links {
    token: Token,
    /// Each is under its key in the server's epoll.
    links: BTreeMap<u64, Link>,
    step: WholeStep,
    started: Instant,
    local_ranks: Option<MpirunLocalRanks>,
    pub srun: Srun,
}

impl Links {
    pub fn new(
        token: Token,
        step: WholeStep,
        local_ranks: Option<MpirunLocalRanks>,
        srun: Srun,
    ) -> Self {
        Self {
            token,
            links: BTreeMap::new(),
            step,
            started: Instant::now(),
            local_ranks,
            srun,
        }
    }

    pub fn connections(&self) -> usize {
        self.links.len()
    }

    pub fn add(&mut self, key: u64, joining: Joining) {
        let _ = joining.stream.set_nodelay(true);
        let link = Link {
            stream: joining.stream,
            received: Vec::new(),
        };
        self.links.insert(key, link);
        self.feed(Input::Joined {
            key,
            node: joining.node,
            local_tasks: joining.local_tasks,
            step_tasks: joining.step_tasks,
        });
    }

    pub fn read(&mut self, key: u64, epoll: &Epoll) {
        for _ in 0..FRAMES_IN_A_ROW {
            let Some(Link { stream, received }) = self.links.get_mut(&key) else {
                break;
            };
            match wire::receive(self.token, &*stream, received) {
                Frame::Lacks(_) => break,
                Frame::Whole(event) => {
                    *received = Vec::new();
                    self.feed(Input::From(key, event));
                }
                Frame::Foreign => {
                    let _ = epoll.delete(&*stream);
                    self.links.remove(&key);
                    self.feed(Input::Left(key));
                }
            }
        }
    }

    pub fn due(&self) -> Option<Instant> {
        let own = self.step.due().map(|due| self.started + due);
        own.into_iter()
            .chain(self.local_ranks.as_ref().and_then(MpirunLocalRanks::due))
            .min()
    }

    pub fn act_on_time(&mut self) {
        if let Some(ranks) = &mut self.local_ranks
            && ranks.due().is_some_and(|due| due <= Instant::now())
        {
            let have_moved = ranks.have_moved();
            return self.feed(Input::LocalRanks { have_moved });
        }
        self.feed(Input::Timer);
    }

    pub fn feed(&mut self, input: Input) {
        for output in self.step.on(input, self.started.elapsed()) {
            match output {
                Output::Print(text) => (self.srun.print)(&text),
                Output::PassOn(need) => (self.srun.pass_on)(need),
                Output::Requeue { is_under_way } => (self.srun.tell_of_a_requeue)(is_under_way),
                Output::AskFate => self.feed(Input::Fate((self.srun.ask_fate)())),
                Output::Send(key, reply) => {
                    let frame = wire::encode(self.token, &reply).unwrap_or_default();
                    // A node that gets no answer speaks for itself.
                    if let Some(link) = self.links.get_mut(&key) {
                        let _ = link.stream.write_all(&frame);
                    }
                }
            }
        }
    }
}
