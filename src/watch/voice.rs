//! The way to the user: through srun if it listens, or else on the step's own stderr.

use super::link::Link;
use crate::gate::account::Account;
use crate::gate::ending::AskFate;
use crate::gate::wire::News;
use crate::report::{self, logfmt::Origin};
use crate::sys::within;
use nix::fcntl::{FcntlArg, fcntl};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

/// The user's pipe may be full, and the step must still be ended.
const OUTPUT_PATIENCE: Duration = Duration::from_millis(500);
const MOST_LATE_WRITES: u32 = 4;

pub struct Voice {
    node: String,
    pub link: Option<Link>,
    pub terminal: Option<OwnedFd>,
    /// For when this node speaks for itself.
    account: Account,
    /// Each may have left a thread behind.
    late_writes: u32,
}

impl Voice {
    pub fn new(origin: &Origin, ask_fate: AskFate) -> Self {
        let account = Account::new(&format!("step {}", origin.step), Duration::ZERO, ask_fate);
        Self { node: origin.node.clone(), link: None, terminal: None, account, late_writes: 0 }
    }

    pub fn say(&mut self, news: News) {
        match &mut self.link {
            Some(link) => link.send(news),
            None => self.say_here(news),
        }
    }

    pub fn say_here(&mut self, news: News) {
        self.account.add(&self.node, news, Instant::now());
        self.print_what_is_due();
    }

    pub fn due(&self) -> Option<Instant> {
        self.account.due()
    }

    pub fn print_what_is_due(&mut self) {
        let text = self.account.take_due(Instant::now());
        self.print(text);
    }

    /// Whatever srun has not confirmed is said here.
    pub fn hang_up(&mut self) {
        for news in self.link.take().into_iter().flat_map(Link::into_unheard) {
            // Whoever sent a stall says it again, since it must also be logged.
            if !matches!(news, News::Stalled(_)) {
                self.say_here(news);
            }
        }
    }

    /// The user hears nothing after this.
    pub fn close(&mut self) {
        self.hang_up();
        let text = self.account.close();
        self.print(text);
        self.terminal = None;
    }

    fn print(&mut self, text: String) {
        if text.is_empty() || self.late_writes >= MOST_LATE_WRITES {
            return;
        }
        let to_stderr = |text: &str| report::tell(io::stderr().as_fd(), text, OUTPUT_PATIENCE);
        if let Some(terminal) = &self.terminal {
            report::tell(terminal.as_fd(), &text, OUTPUT_PATIENCE);
        } else if fcntl(io::stderr(), FcntlArg::F_GETPIPE_SZ).is_ok() {
            to_stderr(&text);
        } else {
            // A file is always ready to be written, and then blocks if its server does not answer.
            let its_copy = text.clone();
            match within(OUTPUT_PATIENCE, move || to_stderr(&its_copy)) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::TimedOut => self.late_writes += 1,
                // With memory at its worst, there may be none for a thread.
                Err(_) => to_stderr(&text),
            }
        }
    }
}
