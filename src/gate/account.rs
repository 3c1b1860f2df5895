//! What the user is told after the start. srun keeps one for all nodes, and a node without srun its own.

use super::ending::{AskFate, Ending};
use super::merged::{Key, Merged};
use super::wire::News;
use crate::finding::Id;
use crate::finding::text::printable;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// Far more than a step has to say. Past it, nodes are heard in their logs only.
const MOST_FINDINGS: usize = 256;

pub struct Account {
    /// As in "step 4182.0".
    subject: String,
    /// How long a finding waits for the same one from other nodes.
    gathers: Duration,
    waiting: Merged,
    known: BTreeSet<Key>,
    told: BTreeSet<Key>,
    ending: Ending,
    setback: Option<String>,
    has_had_a_setback: bool,
    ends_for: Option<Id>,
    has_told_the_end: bool,
    due: Option<Instant>,
}

impl Account {
    pub fn new(subject: &str, gathers: Duration, ask_fate: AskFate) -> Self {
        Self {
            subject: subject.into(),
            gathers,
            waiting: Merged::default(),
            known: BTreeSet::new(),
            told: BTreeSet::new(),
            ending: Ending::new(subject, ask_fate),
            setback: None,
            has_had_a_setback: false,
            ends_for: None,
            has_told_the_end: false,
            due: None,
        }
    }

    pub fn add(&mut self, node: &str, news: News, now: Instant) {
        match news {
            News::Finding(finding) | News::Stalled(finding) => {
                if finding.id == Id::ShmExhausted {
                    self.ending.note_cause();
                }
                let key = Key::of(&finding);
                if self.told.contains(&key) || self.known.len() >= MOST_FINDINGS && !self.known.contains(&key)
                {
                    return;
                }
                self.known.insert(key.clone());
                self.waiting.add(key, finding, &[node.into()]);
            }
            News::Ends(id) => {
                self.ends_for = self.ends_for.or(Some(id));
                if id != Id::TaskFailed {
                    self.ending.note_cause();
                }
            }
            News::Kills(kills) => self.ending.add_kills(node, kills, now),
            News::Failed(failed) => self.ending.add_failure(node, failed, now),
            News::Over(over) => return self.ending.add_end(node, over, now),
            News::Setback(words) if !self.has_had_a_setback => {
                (self.setback, self.has_had_a_setback) = (Some(words), true)
            }
            News::Moving | News::LoneRank(_) | News::HasComment | News::Setback(_) => return,
        }
        self.due = self.due.or(Some(now + self.gathers));
    }

    pub fn stop_gathering(&mut self, now: Instant) {
        self.due = self.due.map(|due| due.min(now));
    }

    pub fn due(&self) -> Option<Instant> {
        [self.due, self.ending.due()].into_iter().flatten().min()
    }

    pub fn take_due(&mut self, now: Instant) -> String {
        let text = if self.due.is_some_and(|due| due <= now) { self.take() } else { String::new() };
        on_a_new_line(text + &self.ending.take_outlook(now))
    }

    /// All that is left to say when the step is over.
    pub fn close(&mut self) -> String {
        on_a_new_line(self.take() + &self.ending.close(Instant::now()))
    }

    fn take(&mut self) -> String {
        self.due = None;
        let mut text = self.ending.take_cause();
        for (key, lines) in self.waiting.take() {
            self.told.insert(key);
            text += &lines;
        }
        if let Some(id) = self.ends_for.filter(|_| !self.has_told_the_end) {
            self.has_told_the_end = true;
            text += &format!(
                "preflight: ending {} because of {id}, as --preflight-end or the site's end= asks\n",
                self.subject
            );
        }
        text.extend(self.setback.take().map(|words| format!("preflight: {}\n", printable(&words))));
        text
    }
}

/// The program may be in the middle of a line, as a progress bar always is.
fn on_a_new_line(text: String) -> String {
    if text.is_empty() { text } else { format!("\n{text}") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::{Finding, Owner};

    const SECOND: Duration = Duration::from_secs(1);

    fn fault() -> News {
        News::Finding(Finding::fail(Id::MpiBootstrap, Owner::Job, "alone"))
    }

    #[test]
    fn a_finding_waits_for_other_nodes_and_is_told_once() {
        let (mut account, start) =
            (Account::new("step 7.0", SECOND, Box::new(Default::default)), Instant::now());
        account.add("n1", fault(), start);
        assert_eq!(account.take_due(start), "");
        account.add("n2", fault(), start + SECOND / 2);
        assert_eq!(account.take_due(start + SECOND), "\npreflight: FAIL mpi-bootstrap on n[1-2]: alone\n");
        account.add("n3", fault(), start + 2 * SECOND);
        assert_eq!((account.due(), account.close()), (None, String::new()));
    }

    #[test]
    fn the_highest_peak_speaks_for_all_nodes() {
        let mut account = Account::new("step 7.0", SECOND, Box::new(Default::default));
        for (node, peak) in [("n1", 5u64), ("n2", 9), ("n3", 7)] {
            let finding = Finding::ok(Id::MemoryHeadroom, format!("peak {peak}")).figure("peak", peak);
            account.add(node, News::Finding(finding), Instant::now());
        }
        assert_eq!(account.close(), "\npreflight: OK cgroup on n[1-3]: peak 9 (figures from n2)\n");
    }
}
