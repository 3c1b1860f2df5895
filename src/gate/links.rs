//! srun's side of the connections that stay for as long as the nodes' tasks run.

use super::account::Account;
use super::copies::Copies;
use super::ending::AskFate;
use super::twin::Twin;
use super::wire::{self, Frame, News, Over, Reply, Token};
use crate::finding::{Finding, Id};
use nix::sys::epoll::Epoll;
use std::collections::BTreeMap;
use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

/// Nodes look at the same moment of the wall clock, so their findings come close together.
const GATHERING: Duration = Duration::from_secs(1);
/// A node that floods us must leave room for the others.
const FRAMES_IN_A_ROW: usize = 64;

const MOST_HELD: usize = 64;

struct Link {
    stream: TcpStream,
    node: String,
    received: Vec<u8>,
    since: Instant,
    has_said_it_is_over: bool,
}

pub struct Links {
    token: Token,
    /// Both are by their key in the server's epoll.
    links: BTreeMap<u64, Link>,
    stalled: BTreeMap<u64, Finding>,
    /// The step made progress until a node's tasks ended, so the others' stall counts from then.
    last_left: Option<Instant>,
    opened: Instant,
    copies: Copies,
    twin: Option<Twin>,
    /// The findings that are left to the twin, with their nodes.
    held: Vec<(String, Finding)>,
    /// A node runs without a connection, so we cannot speak for the whole step.
    pub lacks_a_node: bool,
    /// Open MPI's mpirun kills srun as soon as it loses a rank or a daemon.
    pub is_under_open_mpi: bool,
    has_a_commenter: bool,
    /// When to tell all nodes that the step ends.
    ends_at: Option<Instant>,
    has_ended: bool,
    pub account: Account,
}

impl Links {
    pub fn new(token: Token, subject: &str, twin: Option<Twin>, ask_fate: AskFate) -> Self {
        let account = Account::new(subject, GATHERING, ask_fate);
        Self {
            token,
            links: BTreeMap::new(),
            stalled: BTreeMap::new(),
            last_left: None,
            opened: Instant::now(),
            copies: Copies::default(),
            held: Vec::new(),
            lacks_a_node: twin.is_some(),
            twin,
            is_under_open_mpi: false,
            has_a_commenter: false,
            ends_at: None,
            has_ended: false,
            account,
        }
    }

    pub fn len(&self) -> usize {
        self.links.len()
    }

    pub fn add(&mut self, key: u64, stream: TcpStream, node: String) {
        let _ = stream.set_nodelay(true);
        self.links.insert(
            key,
            Link { stream, node, received: Vec::new(), since: Instant::now(), has_said_it_is_over: false },
        );
    }

    pub fn read(&mut self, key: u64, epoll: &Epoll) {
        for _ in 0..FRAMES_IN_A_ROW {
            let Some(link) = self.links.get_mut(&key) else { break };
            let news = match wire::receive(self.token, &link.stream, &mut link.received) {
                Frame::Lacks(_) => break,
                Frame::Whole(news) => news,
                // Its tasks have ended. If not, it has had no answer and speaks for itself.
                Frame::Foreign => {
                    let _ = epoll.delete(&link.stream);
                    if !link.has_said_it_is_over {
                        let over = Over { life: link.since.elapsed(), ..Over::default() };
                        self.account.add(&link.node, News::Over(over), Instant::now());
                    }
                    self.links.remove(&key);
                    if self.stalled.remove(&key).is_none() {
                        self.last_left = Some(Instant::now());
                    }
                    break;
                }
            };
            link.received = Vec::new();
            link.has_said_it_is_over |= matches!(news, News::Over(_));
            if news == News::HasComment && !std::mem::replace(&mut self.has_a_commenter, true) {
                send(self.token, link, &Reply::MayComment);
            }
            send(self.token, link, &Reply::Heard);
            let node = link.node.clone();
            self.hear(key, node, news);
        }
    }

    fn hear(&mut self, key: u64, node: String, news: News) {
        let now = Instant::now();
        let ends_in = match &news {
            News::Kills(kills) if kills.ends_step => Some(Duration::ZERO),
            News::Ends(_) => Some(GATHERING),
            _ => None,
        };
        self.ends_at = self.ends_at.or(ends_in.filter(|_| !self.has_ended).map(|time| now + time));
        if let News::Ends(id) = news {
            for (node, finding) in self.held.extract_if(.., |(_, finding)| finding.id == id) {
                self.account.add(&node, News::Finding(finding), now);
            }
        }
        self.look_for_copies(key, &news);
        let may_be_the_last_word = match news {
            News::Kills(_) | News::Failed(_) => true,
            // Several nodes wait for our word, but a single one ends at once.
            News::Ends(_) => self.links.len() <= 1,
            _ => false,
        };
        match news {
            News::Stalled(finding) => _ = self.stalled.insert(key, finding),
            News::Moving => _ = self.stalled.remove(&key),
            News::Finding(finding) if self.twin.is_some() && is_the_same_everywhere(&finding) => {
                self.held.push((node, finding));
                self.held.truncate(MOST_HELD);
            }
            news => self.account.add(&node, news, now),
        }
        if may_be_the_last_word {
            self.speak_before_mpirun_ends();
        }
    }

    fn speak_before_mpirun_ends(&mut self) {
        if self.is_under_open_mpi {
            self.account.stop_gathering(Instant::now());
        }
    }

    fn look_for_copies(&mut self, key: u64, news: &News) {
        let at_fault = match news {
            News::LoneRank(work) => self.copies.add(key, *work),
            News::Finding(finding) if finding.id == Id::MpiBootstrap => self.copies.confirm(),
            _ => return,
        };
        for link in at_fault.iter().filter_map(|key| self.links.get(key)) {
            send(self.token, link, &Reply::RankHasCopies);
        }
    }

    pub fn due(&self) -> Option<Instant> {
        [self.ends_at, self.stall_due(), self.twin.as_ref().and_then(Twin::due), self.account.due()]
            .into_iter()
            .flatten()
            .min()
    }

    /// What there is to print by now.
    pub fn take_due(&mut self) -> String {
        if self.ends_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.has_ended = true;
            self.links.values().for_each(|link| send(self.token, link, &Reply::End));
        }
        let has_come = |due: Option<Instant>| due.is_some_and(|due| due <= Instant::now());
        let seems_stalled = has_come(self.stall_due());
        if let Some(twin) = self.twin.as_mut().filter(|twin| seems_stalled || has_come(twin.due())) {
            twin.sample();
        }
        if seems_stalled && has_come(self.stall_due()) {
            self.confirm_stall();
        }
        self.account.take_due(Instant::now())
    }

    fn stall_due(&self) -> Option<Instant> {
        let (_, stall) = self.stalled.first_key_value().filter(|_| self.stalled.len() == self.links.len())?;
        if self.lacks_a_node && stall.number("coupled") != Some(1) {
            return None;
        }
        let time = Duration::from_secs(stall.number("seconds").unwrap_or(0));
        let moved_at = self.last_left.max(self.twin.as_ref().map(|twin| twin.moved_at));
        moved_at.map_or(Some(self.opened), |at| at.checked_add(time))
    }

    fn confirm_stall(&mut self) {
        for (key, finding) in std::mem::take(&mut self.stalled) {
            if let Some(link) = self.links.get(&key) {
                self.account.add(&link.node, News::Stalled(finding), Instant::now());
                send(self.token, link, &Reply::AllStalled);
            }
        }
        self.speak_before_mpirun_ends();
    }
}

fn is_the_same_everywhere(finding: &Finding) -> bool {
    finding.level.is_problem()
        && finding.owner.is_user()
        && !matches!(finding.id.area(), "oom" | "gpu" | "step")
}

fn send(token: Token, link: &Link, reply: &Reply) {
    if let Err(error) = (&link.stream).write_all(&wire::encode(token, reply).unwrap_or_default()) {
        log::debug!("the gate cannot answer {}: {error}", link.node);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::Owner;

    fn links(is_under_open_mpi: bool) -> Links {
        let links = Links::new(Token::random().unwrap(), "step 7.0", None, Box::new(Default::default));
        Links { is_under_open_mpi, ..links }
    }

    fn kills() -> News {
        let report = Some(Finding::fail(Id::OomKill, Owner::Job, "killed"));
        News::Kills(wire::Kills { report, count: 1, outlook: None, ends_step: false })
    }

    #[test]
    fn under_open_mpi_what_ends_the_step_is_not_held_back() {
        for (news, words) in
            [(kills(), "FAIL oom-kill on n2"), (News::Ends(Id::TcpFallback), "ending step 7.0")]
        {
            let mut links = links(true);
            links.hear(0, "n2".into(), news);
            assert!(links.take_due().contains(words), "{words}");
        }
    }

    #[test]
    fn otherwise_a_kill_waits_for_the_other_nodes() {
        let (mut links, start) = (links(false), Instant::now());
        links.hear(0, "n2".into(), kills());
        assert!(links.due() >= Some(start + GATHERING));
    }
}
