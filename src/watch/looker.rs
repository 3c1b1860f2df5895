//! One look, from its start until its process is gone. Its answer is the user's word, and is distrusted.

use crate::finding::{Figure, Finding, Id};
use crate::look::protocol::{self, Answer, Request};
use crate::sys::{Fate, Helper, Identity};
use nix::poll::PollFlags;
use std::ffi::CString;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

const MOST_FINDINGS: usize = 16;
const MOST_LINES: usize = 4;
const LONGEST_DEATH: Duration = Duration::from_secs(5);
/// The only figures that reach the log. Any other name could pass for one of root's own fields.
const FIGURES: [&str; 9] = ["bytes", "packets", "port", "memlock", "size", "free", "cpus", "value", "nodes"];

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("could not be started: {0}")]
    Start(#[from] io::Error),
    #[error("did not answer within {0:?}")]
    Late(Duration),
    #[error("ended without an answer, so it may be a different version from the plugin")]
    OtherVersion,
    #[error("gave an answer that cannot be read")]
    Rubbish,
    #[error("{0}")]
    Ended(Fate),
}

pub struct Looker {
    helper: Helper,
    received: Vec<u8>,
    started: Instant,
    patience: Duration,
    /// `None` once it has been let go.
    deadline: Option<Instant>,
    gone_by: Option<Instant>,
    is_late: bool,
}

impl Looker {
    pub fn start(
        programs: &[CString],
        user: &Identity,
        request: &Request,
        patience: Duration,
    ) -> io::Result<Self> {
        let helper = Helper::start(
            programs,
            protocol::SUBCOMMAND,
            &serde_json::to_vec(request)?,
            request.directories,
            user,
        )?;
        Ok(Self {
            helper,
            received: Vec::new(),
            started: Instant::now(),
            patience,
            deadline: Some(Instant::now() + patience),
            gone_by: None,
            is_late: false,
        })
    }

    pub fn interest(&self) -> (BorrowedFd<'_>, PollFlags) {
        (
            if self.deadline.is_some() { self.helper.output.as_fd() } else { self.helper.leash() },
            PollFlags::POLLIN,
        )
    }

    pub fn due(&self) -> Option<Instant> {
        self.deadline.or(self.gone_by)
    }

    /// Far slower than any healthy look.
    pub fn is_slow(&self) -> bool {
        self.started.elapsed() > Duration::from_secs(1)
    }

    /// True once, if it was killed long ago and is still there. A step that ends cannot wait that long.
    pub fn has_become_stuck(&mut self, is_last_chance: bool) -> bool {
        let is_overdue = is_last_chance && self.is_slow();
        self.gone_by.take_if(|time| is_overdue || *time <= Instant::now()).is_some()
    }

    pub fn was_let_go(&self) -> bool {
        self.deadline.is_none()
    }

    pub fn let_go(&mut self) {
        if self.deadline.take().is_some() {
            self.gone_by = Some(Instant::now() + LONGEST_DEATH);
        }
        self.helper.let_go();
    }

    /// Whether its process is gone, so that `finish` will not block.
    pub fn advance(&mut self) -> bool {
        let Some(deadline) = self.deadline else { return self.helper.is_gone() };
        let room = (protocol::LARGEST_ANSWER - self.received.len()) as u64;
        let read = (&self.helper.output).take(room).read_to_end(&mut self.received);
        let has_more = read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        self.is_late = has_more && deadline <= Instant::now();
        if !has_more || self.is_late {
            self.let_go();
        }
        false
    }

    pub fn finish(self) -> Result<Answer, Failure> {
        const WRONG_USAGE: Fate = Fate(2);
        match (vet(&self.received), self.helper.reap()) {
            (Some(answer), _) => Ok(answer),
            _ if self.is_late => Err(Failure::Late(self.patience)),
            _ if !self.received.is_empty() => Err(Failure::Rubbish),
            (None, WRONG_USAGE) => Err(Failure::OtherVersion),
            (None, fate) => Err(Failure::Ended(fate)),
        }
    }
}

pub fn vet(received: &[u8]) -> Option<Answer> {
    let mut answer: Answer = serde_json::from_slice(received).ok()?;
    answer.findings.truncate(MOST_FINDINGS);
    answer.lone_rank.take_if(|lone| lone.finding.id != Id::MpiBootstrap);
    let lone = answer.lone_rank.iter_mut().map(|lone| &mut lone.finding);
    answer.findings.iter_mut().chain(&mut answer.carried).chain(lone).for_each(trim);
    // Only the kernel's own word counts for these.
    answer.findings.retain(|finding| finding.id.area() != "oom" && finding.level.is_problem());
    answer.carried.take_if(|carried| carried.level.is_problem());
    Some(answer)
}

fn trim(finding: &mut Finding) {
    finding.details.truncate(MOST_LINES);
    finding.figures.retain(|(name, figure)| {
        FIGURES.contains(&name.as_str()) && !matches!(figure, Figure::Text(text) if text.len() > 256)
    });
    finding.figures.truncate(MOST_LINES);
}
