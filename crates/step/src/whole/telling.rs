//! What `WholeStep` prints and sends when its time has come.

use super::machine::{Output, Requeue, WholeStep};
use crate::history::Moment;
use crate::prelude::*;
use protocol::finding::Id;
use protocol::finding::text::span;
use protocol::memory::StepNeed;
use protocol::report::{self, fields, hostlist};
use protocol::wire::{JobFate, Reply};

fn has_come(due: Option<Moment>, now: Moment) -> bool {
    due.is_some_and(|due| due <= now)
}

impl WholeStep {
    /// Does all that is due. `fate` is slurmctld's answer, if that has just arrived.
    pub(super) fn act_on_time(&mut self, fate: Option<JobFate>, now: Moment) {
        let mut text = String::new();
        if has_come(self.print_at, now) {
            if fate.is_none() && self.text_depends_on_fate() {
                self.outputs.push(Output::AskFate);
                return;
            }
            text = self.take_text(fate.unwrap_or(JobFate::Other), now);
        }
        if !self.is_closed && has_come(self.outlook_due(), now) {
            text += &self.storm.take_outlook();
        }
        if !text.is_empty() {
            // The program may be in the middle of a line, as a progress bar always is.
            let print = Output::Print(format!("\n{text}"));
            // The text goes before the replies, since what a node says in return must follow it.
            self.outputs.insert(0, print);
        }
        if self.is_closed
            && let Some(need) = self.take_need()
        {
            self.outputs.push(Output::PassOn(need));
        }
        if has_come(self.end_at, now) {
            self.end_at = None;
            for key in self.members.connected() {
                self.outputs.push(Output::Send(key, Reply::End));
            }
        }
    }

    /// Returns when to say that the step has survived its kills.
    pub(super) fn outlook_due(&self) -> Option<Moment> {
        // A step that is being requeued will not keep running.
        if self.requeue == Requeue::UnderWay {
            return None;
        }
        self.storm.outlook_due()
    }

    fn text_depends_on_fate(&self) -> bool {
        if self.has_a_failure_to_tell() {
            return true;
        }
        self.is_closed && self.ends.stillness().is_some()
    }

    fn has_a_failure_to_tell(&self) -> bool {
        let Some(first) = &self.first_failure else {
            return false;
        };
        if first.is_told || self.history.explains_failures() {
            return false;
        }
        if first.failed.has_crashed || self.ends_for == Some(Id::TaskFailed) {
            return true;
        }
        // An exit code is news only if the step's end shows that other tasks have suffered from it.
        self.is_closed && self.ends_for.is_none() && self.ends.have_suffered_from(first)
    }

    fn take_text(&mut self, fate: JobFate, now: Moment) -> String {
        self.print_at = None;
        let mut text = String::new();
        if self.has_a_failure_to_tell() {
            text += &self.take_first_failure(fate, now);
        }
        text += &self.storm.take_report(&self.settings.step);
        for (key, lines) in self.waiting.take(&self.settings.step) {
            self.told.insert(key);
            text += &lines;
        }
        text += &core::mem::take(&mut self.lines);
        if self.is_closed {
            text += &self.consequences();
            text += &self.stillness_at_the_time_limit(fate);
        }
        text
    }

    /// Returns the report of the first failure, or forgets it if the job's own end has caused it.
    fn take_first_failure(&mut self, fate: JobFate, now: Moment) -> String {
        let Some(first) = &mut self.first_failure else {
            return String::new();
        };
        if first.follows(fate, now) {
            self.first_failure = None;
            return String::new();
        }
        first.is_told = true;
        report::with_fields(&first.failed.finding, &self.settings.step, &first.node)
    }

    /// Returns the line that says what has followed from the first kill or failure, if anything has.
    fn consequences(&self) -> String {
        let step = &self.settings.step;
        if let Some(total) = self.storm.total(step) {
            return total;
        }
        match &self.first_failure {
            Some(first) if first.is_told => self.ends.after(first, step),
            _ => String::new(),
        }
    }

    fn stillness_at_the_time_limit(&self, fate: JobFate) -> String {
        let Some(still) = self.ends.stillness() else {
            return String::new();
        };
        if !matches!(fate, JobFate::TimedOut(_)) {
            return String::new();
        }
        let step = &self.settings.step;
        let fields = fields::Line::new(fields::STILL, step)
            .number("seconds", still.as_secs())
            .end();
        format!(
            "preflight: at the time limit, step {step} had shown no output, file I/O or network traffic for at least {}; \
             --preflight-stall=TIME reports this sooner\n{fields}",
            span(still)
        )
    }

    fn take_need(&mut self) -> Option<StepNeed> {
        let mut need = self.need.take()?;
        let has_every_node = self.measured_nodes.len() >= self.members.by_key.len();
        if !self.members.has_every_task() || !has_every_node {
            need.is_complete = false;
        }
        let nodes = hostlist::compress(self.measured_nodes.iter().map(String::as_str));
        Some(StepNeed { need, nodes })
    }
}
