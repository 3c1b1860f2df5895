//! srun's part in the start: it hears the nodes, prints each finding once, and gives one verdict to all.
//!
//! One of the refusing nodes acts for all. A node that refuses without an answer also ends the step on the others.

use super::tally::{Fabrics, Tally};
use crate::prelude::*;
use protocol::finding::text::count;
use protocol::report::{Refused, StepName};
use protocol::wire::{Blame, NodeReport, Reply};

/// Where nobody waits for the verdict, findings are printed this long after the latest report.
const LULL: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

#[derive(Debug)]
pub enum GateInput {
    Report {
        /// It names the connection on which the report came.
        key: u64,
        report: NodeReport,
        /// There are enough descriptors to keep that connection open.
        has_room: bool,
    },
    Timer,
    /// No more reports will come, because all have come or because the port is closed.
    Close,
}

#[derive(Debug, PartialEq)]
pub enum GateOutput {
    Print(String),
    /// Each report gets exactly one reply.
    Reply {
        key: u64,
        reply: Reply,
        /// The connection is kept for the node's events while its tasks run. Otherwise it is closed.
        stays: bool,
    },
}

/// A node that waits for the verdict.
struct Waiting {
    key: u64,
    node: String,
    stays: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    Started,
    Refused,
}

pub struct Gate<F> {
    step: StepName,
    fabrics: F,
    tally: Tally,
    state: State,
    waiting: Vec<Waiting>,
    /// A node was sent away without the verdict, and may have started.
    has_dismissed: bool,
    /// When the first of the waiting nodes has waited long enough.
    expiry: Option<Duration>,
    end_of_lull: Option<Duration>,
    outputs: Vec<GateOutput>,
}

impl<F: Fabrics> Gate<F> {
    pub fn new(step: StepName, fabrics: F) -> Self {
        Self {
            step,
            fabrics,
            tally: Tally::default(),
            state: State::Open,
            waiting: Vec::new(),
            has_dismissed: false,
            expiry: None,
            end_of_lull: None,
            outputs: Vec::new(),
        }
    }

    pub fn on(&mut self, input: GateInput, now: Duration) -> Vec<GateOutput> {
        match input {
            GateInput::Report {
                key,
                report,
                has_room,
            } => self.hear(key, report, has_room, now),
            GateInput::Timer => self.act_on_time(now),
            GateInput::Close => self.close(),
        }
        core::mem::take(&mut self.outputs)
    }

    /// Returns when it next needs a `GateInput::Timer`.
    pub fn due(&self) -> Option<Duration> {
        self.expiry.or(self.end_of_lull)
    }

    pub fn tasks_heard(&self) -> u64 {
        self.tally.tasks_heard()
    }

    /// Ask this after a report. If it is so, close the port and send `GateInput::Close`.
    pub fn has_heard_all(&self) -> bool {
        self.tally.missing_tasks() == 0
    }

    fn hear(&mut self, key: u64, report: NodeReport, has_room: bool, now: Duration) {
        let node = Waiting {
            key,
            node: report.node.clone(),
            stays: report.stays && has_room,
        };
        let wait = report.wait_ms.map(Duration::from_millis);
        let was_refused = self.tally.is_refused();
        self.tally.add(report, &mut self.fabrics);
        self.end_of_lull = Some(now + LULL);
        match (wait, self.state) {
            (Some(wait), State::Open) if has_room => {
                self.expiry.get_or_insert(now + wait.min(LONGEST_WAIT));
                self.waiting.push(node);
            }
            (Some(_), State::Refused) => self.refuse_a_late_node(key),
            _ => self.dismiss(&node, was_refused),
        }
    }

    fn refuse_a_late_node(&mut self, key: u64) {
        let reply = Reply::Verdict {
            refused: true,
            is_unanimous: false,
            differences: Vec::new(),
            blame: Some(Blame::LeftToAnother),
        };
        self.reply(key, reply, false);
    }

    /// The node decides for itself: it does not wait, or is late, or there is no descriptor to spare.
    fn dismiss(&mut self, node: &Waiting, was_refused: bool) {
        self.has_dismissed = true;
        // This node is about to end the step, and srun with it.
        let is_the_first_refusal = self.tally.is_refused() && !was_refused;
        if is_the_first_refusal {
            self.print_findings();
            // While the gate is open, the refusal will be printed with the verdict.
            if self.state != State::Open {
                self.print_refusal(false);
            }
        }
        self.reply(node.key, Reply::Noted, node.stays);
    }

    fn act_on_time(&mut self, now: Duration) {
        let has_come = |time: Option<Duration>| time.is_some_and(|time| time <= now);
        if has_come(self.expiry) {
            let tasks = count(self.tally.missing_tasks(), "task");
            self.give_the_verdict(format!(
                "preflight: no report came from the nodes of {tasks} within gate_wait; deciding without them\n"
            ));
        } else if has_come(self.due()) {
            self.print_findings();
        }
    }

    fn close(&mut self) {
        if self.state == State::Open {
            self.give_the_verdict(String::new());
        } else {
            self.print_findings();
        }
    }

    /// `remark` is printed after the findings.
    fn give_the_verdict(&mut self, remark: String) {
        self.expiry = None;
        let mut differences = self.tally.add_differences(self.fabrics.take_differences());
        let refused = self.tally.is_refused();
        let is_unanimous = self.has_heard_all() && !self.has_dismissed;
        self.print_findings();
        self.print(remark);
        if refused {
            self.state = State::Refused;
            self.print_refusal(is_unanimous);
        } else {
            self.state = State::Started;
        }
        for waiting in core::mem::take(&mut self.waiting) {
            let reply = Reply::Verdict {
                refused,
                is_unanimous,
                differences: differences.remove(&waiting.node).unwrap_or_default(),
                blame: self.tally.blame_for(&waiting.node),
            };
            self.reply(waiting.key, reply, waiting.stays && !refused);
        }
    }

    fn reply(&mut self, key: u64, reply: Reply, stays: bool) {
        self.outputs.push(GateOutput::Reply { key, reply, stays });
    }

    fn print(&mut self, text: String) {
        if !text.is_empty() {
            self.outputs.push(GateOutput::Print(text));
        }
    }

    fn print_findings(&mut self) {
        self.end_of_lull = None;
        let text = self.tally.take_text(&self.step);
        self.print(text);
    }

    /// Unless it is unanimous, a node that was not heard or did not wait may have started its tasks.
    fn print_refusal(&mut self, is_unanimous: bool) {
        let nodes = self.tally.refusing_nodes();
        let refused = if is_unanimous {
            Refused::Everywhere
        } else {
            Refused::On(&nodes)
        };
        self.print(self.tally.refusal(&self.step, refused));
    }
}
