//! Hears the nodes, tells each finding once, and decides what only all nodes together can.

use super::comparison::Comparison;
use super::ending::{Ends, FirstFailure, Storm};
use super::members::{Member, Members, State};
use super::merged::{Key, Merged};
use crate::history::{Entry, History, Moment, SAME_MOMENT};
use crate::prelude::*;
use alloc::collections::{BTreeMap, BTreeSet};
use protocol::finding::text::{printable, span};
use protocol::finding::{Finding, Id};
use protocol::inspection::Topic;
use protocol::memory::{Need, StepNeed};
use protocol::report::{self, hostlist};
use protocol::wire::{JobFate, NodeEvent, Reply, Stall};

/// Far more than a step has to say. Past it, nodes are heard in their logs only.
const MOST_FINDINGS: usize = 256;
const MOST_REMARKS: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// As in "step 4182.0".
    pub subject: String,
    /// That mpirun kills srun as soon as it loses a rank or a daemon, so what ends a step cannot wait.
    pub is_under_open_mpi: bool,
    /// It runs its own node's ranks in another step, which tells of the job's own faults.
    pub has_local_ranks: bool,
}

#[derive(Debug)]
pub enum Input {
    /// A node will send its events. It is known by `key` from now on.
    Joined {
        key: u64,
        node: String,
        local_tasks: u32,
        step_tasks: u32,
    },
    From(u64, NodeEvent),
    Left(u64),
    LocalRanks {
        have_moved: bool,
    },
    /// The answer to `AskFate`, which must be the next input.
    Fate(JobFate),
    Timer,
    /// The user hears nothing after this.
    Close,
}

#[derive(Debug, PartialEq)]
pub enum Output {
    Print(String),
    Send(u64, Reply),
    AskFate,
    /// Of the fullest node, for the job's batch step, or else for the user.
    PassOn(StepNeed),
}

/// How far a requeue for more memory has come.
#[derive(Clone, Copy, Default, PartialEq)]
enum Requeue {
    #[default]
    NotWanted,
    /// One node has been chosen to ask slurmctld.
    UnderWay,
    Refused,
}

#[derive(Default)]
pub struct WholeStep {
    settings: Settings,
    members: Members,
    history: History,
    storm: Storm,
    first_failure: Option<FirstFailure>,
    ends: Ends,
    comparisons: BTreeMap<Topic, Comparison>,
    /// Findings wait for the same one from other nodes, until `print_at`. So do our own lines.
    waiting: Merged,
    lines: String,
    print_at: Option<Moment>,
    told: BTreeSet<Key>,
    /// Those that are left to the step of mpirun's local ranks, with their nodes.
    held: Vec<(String, Finding)>,
    ends_for: Option<Id>,
    /// When to tell all nodes that the step ends.
    end_at: Option<Moment>,
    has_a_commenter: bool,
    requeue: Requeue,
    remarks: BTreeSet<String>,
    need: Option<Need>,
    measured_nodes: BTreeSet<String>,
    is_closed: bool,
    outputs: Vec<Output>,
}

impl WholeStep {
    pub fn new(settings: Settings) -> Self {
        let local_ranks = settings.has_local_ranks.then_some(Default::default());
        Self {
            settings,
            members: Members {
                local_ranks,
                ..Members::default()
            },
            ..Self::default()
        }
    }

    /// When it wants an `Input::Timer`.
    pub fn due(&self) -> Option<Moment> {
        [self.print_at, self.end_at, self.outlook_due()]
            .into_iter()
            .flatten()
            .min()
            .filter(|_| !self.is_closed)
    }

    /// A step that is being requeued will not keep running.
    fn outlook_due(&self) -> Option<Moment> {
        if self.requeue == Requeue::UnderWay {
            return None;
        }
        self.storm.outlook_due()
    }

    pub fn on(&mut self, input: Input, now: Moment) -> Vec<Output> {
        let mut fate = None;
        match input {
            Input::Joined {
                key,
                node,
                local_tasks,
                step_tasks,
            } => {
                self.members.by_key.insert(
                    key,
                    Member {
                        node,
                        state: State::Running,
                    },
                );
                self.members.tasks_joined += u64::from(local_tasks);
                self.members.step_tasks = self.members.step_tasks.max(step_tasks.into());
            }
            Input::From(key, event) => {
                self.hear(key, event, now);
                // Last, since the node may end once it has this.
                self.reply_to([key], &Reply::Heard);
            }
            Input::Left(key) => self.set_state(key, State::Lost),
            Input::LocalRanks { have_moved } => {
                let since = self
                    .members
                    .local_ranks
                    .filter(|_| !have_moved)
                    .map_or(now, |(since, _)| since);
                self.members.local_ranks = Some((since, now));
            }
            Input::Fate(answer) => fate = Some(answer),
            Input::Timer => {}
            Input::Close => (self.is_closed, self.print_at) = (true, Some(now)),
        }
        self.act_on_time(fate, now);
        core::mem::take(&mut self.outputs)
    }

    fn set_state(&mut self, key: u64, state: State) {
        if let Some(member) = self
            .members
            .by_key
            .get_mut(&key)
            .filter(|member| !matches!(member.state, State::Ended(_)))
        {
            member.state = state;
        }
    }

    /// A single node has nobody to wait for.
    fn after_gathering(&self, now: Moment) -> Moment {
        if self.members.by_key.len() > 1 {
            now + SAME_MOMENT
        } else {
            now
        }
    }

    fn hear(&mut self, key: u64, event: NodeEvent, now: Moment) {
        let Some(node) = self
            .members
            .by_key
            .get(&key)
            .map(|member| member.node.clone())
        else {
            return;
        };

        let may_be_the_last_word = matches!(event, NodeEvent::Kills(_) | NodeEvent::Failed(_));
        match event {
            NodeEvent::Finding(finding) => self.hear_finding(node, finding, now),
            NodeEvent::Stalled(stall) => return self.hear_stall(key, stall, now),
            NodeEvent::Suspects(topic, value) => {
                let at_fault = self
                    .comparisons
                    .entry(topic)
                    .or_default()
                    .add(topic, key, value);
                return self.reply_to(at_fault, &Reply::Clashes(topic));
            }
            NodeEvent::Ends(id) => self.hear_end(id, now),
            NodeEvent::Kills(kills) => {
                self.end_at = if kills.ends_step {
                    Some(now)
                } else {
                    self.end_at
                };
                self.history.add(Entry::kill(now));
                self.storm.add(&node, kills, now);
            }
            NodeEvent::Failed(failed)
                if self.first_failure.is_none() && self.ends_for.is_none() =>
            {
                self.history.add(Entry::failure(failed.has_crashed, now));
                self.first_failure = Some(FirstFailure {
                    failed,
                    node,
                    at: now,
                    is_told: false,
                });
            }
            NodeEvent::Over(over) => {
                self.ends.add(&node, over, now);
                return self.set_state(key, State::Ended(now));
            }
            NodeEvent::HasComment if !self.has_a_commenter => {
                self.has_a_commenter = true;
                return self.reply_to([key], &Reply::MayComment);
            }
            NodeEvent::WantsRequeue if self.requeue == Requeue::NotWanted => {
                self.requeue = Requeue::UnderWay;
                return self.reply_to([key], &Reply::MayRequeue);
            }
            NodeEvent::Requeuing(line) => {
                self.add_remark(line);
                // The requeue follows as soon as this is confirmed, and it ends srun.
                return self.print_at = Some(now);
            }
            NodeEvent::NotRequeued { line, fix } => {
                self.requeue = Requeue::Refused;
                self.add_remark(line);
                if let Some(fix) = fix {
                    self.add_remark(format!("  fix: {fix}"));
                }
            }
            NodeEvent::Needed(need) => {
                self.measured_nodes.insert(node);
                return self.need = Some(need.with(self.need.take()));
            }
            NodeEvent::Remark(words) => self.add_remark(words),
            NodeEvent::Failed(_) | NodeEvent::HasComment | NodeEvent::WantsRequeue => return,
        }
        self.print_soon(may_be_the_last_word, now);
    }

    /// Each is printed once, however many nodes say it.
    fn add_remark(&mut self, words: String) {
        if self.remarks.len() < MOST_REMARKS && !self.remarks.contains(&words) {
            self.lines += &format!("preflight: {}\n", printable(&words));
            self.remarks.insert(words);
        }
    }

    fn take_need(&mut self) -> Option<StepNeed> {
        let mut need = self.need.take()?;
        let has_every_task = self.members.tasks_joined >= self.members.step_tasks;
        if !has_every_task || self.measured_nodes.len() < self.members.by_key.len() {
            need.is_complete = false;
        }
        Some(StepNeed {
            need,
            nodes: hostlist::compress(self.measured_nodes.iter().map(String::as_str)),
        })
    }

    fn print_soon(&mut self, may_be_the_last_word: bool, now: Moment) {
        let is_urgent = may_be_the_last_word && self.settings.is_under_open_mpi;
        let at = if is_urgent {
            now
        } else {
            self.after_gathering(now)
        };
        self.print_at = Some(self.print_at.map_or(at, |planned| planned.min(at)));
    }

    fn reply_to(&mut self, keys: impl IntoIterator<Item = u64>, reply: &Reply) {
        self.outputs
            .extend(keys.into_iter().map(|key| Output::Send(key, reply.clone())));
    }

    fn hear_finding(&mut self, node: String, finding: Finding, now: Moment) {
        if finding.id == Id::MpiBootstrap {
            let at_fault = self.comparisons.entry(Topic::Work).or_default().confirm();
            self.reply_to(at_fault, &Reply::Clashes(Topic::Work));
        }
        let is_the_same_everywhere = finding.level.is_problem()
            && finding.owner.is_user()
            && !matches!(finding.id.area(), "oom" | "gpu" | "step");
        if self.settings.has_local_ranks && is_the_same_everywhere {
            self.held.push((node, finding));
            self.held.truncate(MOST_FINDINGS);
        } else {
            self.add_finding(node, finding, now);
        }
    }

    fn add_finding(&mut self, node: String, finding: Finding, now: Moment) {
        self.history.add(Entry::of(&finding, now));
        let key = Key::of(&finding);
        if !self.told.contains(&key) && self.told.len() + self.waiting.count() < MOST_FINDINGS {
            self.waiting.add(key, finding, &[node]);
        }
    }

    fn hear_end(&mut self, id: Id, now: Moment) {
        for (node, finding) in core::mem::take(&mut self.held)
            .into_iter()
            .filter(|(_, finding)| finding.id == id)
        {
            self.add_finding(node, finding, now);
        }
        if self.ends_for.is_none() {
            (self.ends_for, self.end_at) = (Some(id), Some(self.after_gathering(now)));
            let subject = &self.settings.subject;
            self.lines += &format!(
                "preflight: ending {subject} because of {id}, as --preflight-end or the site's end= asks\n"
            );
        }
    }

    fn hear_stall(&mut self, key: u64, stall: Stall, now: Moment) {
        self.set_state(key, State::Stalled(stall.clone(), now));
        let Some(is_certain) = self.members.have_stalled(&stall, now) else {
            return;
        };
        let mut stalled = Vec::new();
        for (key, member) in &mut self.members.by_key {
            if let State::Stalled(stall, _) = &member.state {
                stalled.push((*key, member.node.clone(), stall.finding.clone()));
                member.state = State::Running;
            }
        }
        for (key, node, finding) in stalled {
            if let Some(mut finding) = finding {
                finding.details.extend(
                    (!is_certain).then(|| "nothing is known of the step's other nodes".into()),
                );
                self.add_finding(node, finding, now);
            }
            self.reply_to([key], &Reply::Stalled { is_certain });
        }
        self.print_soon(true, now);
    }

    fn act_on_time(&mut self, fate: Option<JobFate>, now: Moment) {
        let mut text = String::new();
        if self.print_at.is_some_and(|at| at <= now) {
            let asks =
                self.has_a_failure_to_tell() || self.is_closed && self.ends.stillness().is_some();
            let Some(fate) = fate.or((!asks).then_some(JobFate::Other)) else {
                return self.outputs.push(Output::AskFate);
            };
            text = self.take_text(fate, now);
        }
        if !self.is_closed && self.outlook_due().is_some_and(|at| at <= now) {
            text += &self.storm.take_outlook();
        }
        // The program may be in the middle of a line, as a progress bar always is.
        // Before the replies, since what a node says in return must follow this.
        self.outputs.splice(
            ..0,
            (!text.is_empty()).then(|| Output::Print(format!("\n{text}"))),
        );
        if self.is_closed
            && let Some(need) = self.take_need()
        {
            self.outputs.push(Output::PassOn(need));
        }
        if self.end_at.take_if(|at| *at <= now).is_some() {
            self.reply_to(self.members.connected().collect::<Vec<_>>(), &Reply::End);
        }
    }

    fn has_a_failure_to_tell(&self) -> bool {
        let is_news = |first: &FirstFailure| {
            first.failed.has_crashed
                || self.ends_for == Some(Id::TaskFailed)
                || self.is_closed && self.ends_for.is_none() && self.ends.have_suffered_from(first)
        };
        self.first_failure
            .as_ref()
            .is_some_and(|first| !first.is_told && is_news(first))
            && !self.history.explains_failures()
    }

    fn take_text(&mut self, fate: JobFate, now: Moment) -> String {
        let (mut text, subject) = (String::new(), &self.settings.subject);
        self.print_at = None;
        if self.has_a_failure_to_tell() {
            let first = self
                .first_failure
                .as_mut()
                .filter(|first| !first.follows(fate, now));
            if let Some(first) = first {
                first.is_told = true;
                text += &report::for_user(&first.failed.finding, &first.node);
            } else {
                self.first_failure = None;
            }
        }
        text += &self.storm.take_report();
        for (key, lines) in self.waiting.take() {
            self.told.insert(key);
            text += &lines;
        }
        text += &core::mem::take(&mut self.lines);
        if !self.is_closed {
            return text;
        }
        let first = self.first_failure.as_ref().filter(|first| first.is_told);
        text.extend(
            self.storm
                .total(subject)
                .or_else(|| Some(self.ends.after(first?, subject))),
        );
        if let (Some(still), JobFate::TimedOut(_)) = (self.ends.stillness(), fate) {
            text += &format!(
                "preflight: at the time limit, {subject} had shown no output, file I/O or network traffic for at least {}; \
                 --preflight-stall=TIME reports this sooner\n",
                span(still)
            );
        }
        text
    }
}
