//! What `WholeStep` makes of each event that a node sends.

use super::ending::FirstFailure;
use super::machine::{HeldFinding, Output, Requeue, WholeStep};
use super::members::{StallVerdict, State};
use super::merged::Key;
use crate::history::{Entry, Moment, SAME_MOMENT};
use crate::prelude::*;
use protocol::finding::text::printable;
use protocol::finding::{Area, Finding, Id};
use protocol::inspection::Topic;
use protocol::report::fields;
use protocol::wire::{Failed, Kills, NodeEvent, Reply, Stall};

/// This is far more than a step has to say. Past it, nodes are heard in their logs only.
const MOST_FINDINGS: usize = 256;
const MOST_REMARKS: usize = 8;

impl WholeStep {
    pub(super) fn hear(&mut self, key: u64, event: NodeEvent, now: Moment) {
        let Some(member) = self.members.by_key.get(&key) else {
            return;
        };
        let node = member.node.clone();

        match event {
            NodeEvent::Finding(finding) => self.hear_finding(node, finding, now),
            NodeEvent::Stalled(stall) => self.hear_stall(key, stall, now),
            NodeEvent::Suspects(topic, value) => {
                let comparison = self.comparisons.entry(topic).or_default();
                let at_fault = comparison.add(topic, key, value);
                self.confirm_clash(topic, at_fault);
            }
            NodeEvent::Ends(id) => self.hear_end(id, now),
            NodeEvent::Kills(kills) => self.hear_kills(&node, kills, now),
            NodeEvent::Failed(failed) => self.hear_failure(node, failed, now),
            NodeEvent::Over(over) => {
                self.ends.add(&node, over, now);
                self.members.set_state(key, State::Ended(now));
            }
            NodeEvent::HasComment => {
                if !self.has_a_commenter {
                    self.has_a_commenter = true;
                    self.reply_to(key, Reply::MayComment);
                }
            }
            NodeEvent::WantsRequeue => {
                if self.requeue == Requeue::NotWanted {
                    self.requeue = Requeue::UnderWay;
                    self.tell_batch_step(Output::Requeue { is_under_way: true });
                    self.reply_to(key, Reply::MayRequeue);
                }
            }
            NodeEvent::Requeuing(line) => {
                self.add_remark(line);
                // The requeue follows as soon as this is confirmed, and it ends srun.
                self.print_at = Some(now);
            }
            NodeEvent::NotRequeued { line, advice } => {
                if self.requeue == Requeue::UnderWay {
                    self.tell_batch_step(Output::Requeue {
                        is_under_way: false,
                    });
                }
                self.requeue = Requeue::Refused;
                self.add_remark(line);
                if let Some(advice) = advice {
                    self.add_advice(&advice);
                }
                self.print_soon(now);
            }
            NodeEvent::Needed(need) => {
                self.measured_nodes.insert(node);
                self.need = Some(need.with(self.need.take()));
            }
            NodeEvent::Remark(words) => {
                self.add_remark(words);
                self.print_soon(now);
            }
        }
    }

    /// A script waits for its srun, and srun waits for the requeue. Only Open MPI's mpirun does not wait.
    fn tell_batch_step(&mut self, of_the_requeue: Output) {
        if self.settings.is_under_open_mpi {
            self.outputs.push(of_the_requeue);
        }
    }

    fn hear_finding(&mut self, node: String, finding: Finding, now: Moment) {
        if finding.id == Id::MpiBootstrap {
            let at_fault = self.comparisons.entry(Topic::Work).or_default().confirm();
            self.confirm_clash(Topic::Work, at_fault);
        }
        if self.settings.has_local_ranks && is_the_same_everywhere(&finding) {
            self.held.push(HeldFinding { node, finding });
            self.held.truncate(MOST_FINDINGS);
        } else {
            self.add_finding(node, finding, now);
        }
        self.print_soon(now);
    }

    fn hear_end(&mut self, id: Id, now: Moment) {
        for held in core::mem::take(&mut self.held) {
            if held.finding.id == id {
                self.add_finding(held.node, held.finding, now);
            }
        }
        if self.ends_for.is_none() {
            self.ends_for = Some(id);
            self.end_at = Some(self.after_gathering(now));
            let step = &self.settings.step;
            self.lines += &format!(
                "preflight: ending step {step} because of {id}, as --preflight-end or the site's end= asks\n"
            );
            self.lines += &fields::Line::new(fields::ENDED, step).ids(&[id]).end();
        }
        self.print_soon(now);
    }

    fn hear_kills(&mut self, node: &str, kills: Kills, now: Moment) {
        if kills.ends_step {
            self.end_at = Some(now);
        }
        self.history.add(Entry::kill(now));
        self.storm.add(node, kills, now);
        self.print_before_srun_is_killed(now);
    }

    fn hear_failure(&mut self, node: String, failed: Failed, now: Moment) {
        if self.first_failure.is_some() || self.ends_for.is_some() {
            return;
        }
        self.history.add(Entry::failure(failed.has_crashed, now));
        self.first_failure = Some(FirstFailure {
            failed,
            node,
            at: now,
            is_told: false,
        });
        self.print_before_srun_is_killed(now);
    }

    fn hear_stall(&mut self, key: u64, stall: Stall, now: Moment) {
        self.members
            .set_state(key, State::Stalled(stall.clone(), now));
        let is_certain = match self.members.judge_stall(&stall, now) {
            StallVerdict::NotStalled => return,
            StallVerdict::Likely => false,
            StallVerdict::Certain => true,
        };
        for stalled in self.members.take_stalls() {
            if let Some(mut finding) = stalled.finding {
                if !is_certain {
                    let doubt = "nothing is known of the step's other nodes";
                    finding.details.push(doubt.into());
                }
                self.add_finding(stalled.node, finding, now);
            }
            self.reply_to(stalled.key, Reply::Stalled { is_certain });
        }
        self.print_before_srun_is_killed(now);
    }

    /// Tells the nodes with these keys that what they suspect is a fault.
    fn confirm_clash(&mut self, topic: Topic, at_fault: Vec<u64>) {
        for key in at_fault {
            self.reply_to(key, Reply::Clashes(topic));
        }
    }

    fn add_finding(&mut self, node: String, finding: Finding, now: Moment) {
        self.history.add(Entry::of(&finding, now));
        let key = Key::of(&finding);
        let has_room = self.told.len() + self.waiting.count() < MOST_FINDINGS;
        if has_room && !self.told.contains(&key) {
            self.waiting.add(key, finding, &[node]);
        }
    }

    /// A remark is printed once, however many nodes say it. Returns whether this one is.
    fn add_remark(&mut self, words: String) -> bool {
        if self.remarks.len() >= MOST_REMARKS || self.remarks.contains(&words) {
            return false;
        }
        self.lines += &format!("preflight: {}\n", printable(&words));
        self.remarks.insert(words);
        true
    }

    fn add_advice(&mut self, advice: &Finding) {
        let Some(fix) = &advice.fix else {
            return;
        };
        if self.add_remark(format!("  fix: {fix}")) {
            self.lines += &fields::Line::new(fields::ADVICE, &self.settings.step)
                .text("id", advice.id.name())
                .figures_of(advice)
                .end();
        }
    }

    /// Returns the moment by which the other nodes will have said the same.
    fn after_gathering(&self, now: Moment) -> Moment {
        // A single node has nobody to wait for.
        if self.members.by_key.len() <= 1 {
            return now;
        }
        now + SAME_MOMENT
    }

    fn print_soon(&mut self, now: Moment) {
        self.print_no_later_than(self.after_gathering(now));
    }

    /// This is for news that may be the step's last word, since Open MPI's mpirun then kills srun at once.
    fn print_before_srun_is_killed(&mut self, now: Moment) {
        if self.settings.is_under_open_mpi {
            self.print_no_later_than(now);
        } else {
            self.print_soon(now);
        }
    }

    fn print_no_later_than(&mut self, latest: Moment) {
        let planned = self.print_at.unwrap_or(latest);
        self.print_at = Some(planned.min(latest));
    }
}

/// Such a fault lies in the job itself, so every node of the job has it.
fn is_the_same_everywhere(finding: &Finding) -> bool {
    finding.level.is_problem()
        && finding.owner.is_user()
        && !matches!(finding.id.area(), Area::Oom | Area::Gpu | Area::Step)
}
