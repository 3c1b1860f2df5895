//! The way to the user: through srun if it listens, or else on the step's own stderr.

use super::link::Link;
use crate::gate::account::Account;
use crate::gate::wire::News;
use crate::report::{self, logfmt::Origin};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

/// The user's pipe may be full, and the step must still be ended.
const OUTPUT_PATIENCE: Duration = Duration::from_millis(500);

pub struct Voice {
    node: String,
    pub link: Option<Link>,
    pub terminal: Option<OwnedFd>,
    /// For when this node speaks for itself.
    account: Account,
}

impl Voice {
    pub fn new(origin: &Origin) -> Self {
        let account = Account::new(&format!("step {}", origin.step), Duration::ZERO);
        Self { node: origin.node.clone(), link: None, terminal: None, account }
    }

    pub fn say(&mut self, news: News) {
        match &mut self.link {
            Some(link) => link.send(news),
            None => self.say_here(news),
        }
    }

    pub fn say_here(&mut self, news: News) {
        let now = Instant::now();
        self.account.add(&self.node, news, now);
        let text = self.account.take_due(now);
        self.print(&text);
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
        self.print(&text);
        self.terminal = None;
    }

    pub fn print(&self, text: &str) {
        let stderr = io::stderr();
        report::tell(self.terminal.as_ref().map_or(stderr.as_fd(), AsFd::as_fd), text, OUTPUT_PATIENCE);
    }
}
