//! A node's part in the start: from its findings to its verdict, in the node's first task.

use super::blame::{fails, is_a_shortage, is_at_fault, own_blame};
use crate::facts::Step;
use crate::node::Verdict;
use crate::prelude::*;
use crate::requeue::NoRequeue;
use protocol::finding::{Audience, Finding, Id, Level, Owner, When};
use protocol::policy::{Decision, Mode, RequeueRequest, decide};
use protocol::report::{self, Refused, logfmt};
use protocol::wire::{Blame, NodeReport, Reply};

/// What the first task knows, beyond the `Step`.
#[derive(Clone, Copy, Debug)]
pub struct Surroundings {
    /// srun has said where its gate listens.
    pub has_gate: bool,
    pub has_watcher: bool,
    /// The first rank of this component of a heterogeneous step.
    pub rank_offset: u32,
}

#[derive(Debug)]
pub enum Event {
    /// The checks are over, or have run out of time. This is always the first event.
    Checked {
        findings: Vec<Finding>,
        fabric: Option<String>,
    },
    SrunReplied(Reply),
    /// srun could not be reached or has not answered, so it may not have the report.
    SrunIsSilent,
    /// The watcher has requeued the job, and has told the user.
    Requeued,
    /// The watcher has told the user why not.
    NotRequeued,
    WatcherIsSilent,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// The text is for the step's stderr.
    Print(String),
    /// The line is for slurmd's log.
    Log(String),
    /// The watcher must not tell the user of this again.
    NoteTold(Id, Level),
    /// The watcher is to note this refusal in the job's record.
    NoteRefusal(Id, Owner),
    RunHealthCheck,
}

/// What the task does once it has carried out the actions. Each question is answered by one `Event`.
#[derive(Debug)]
pub enum Next {
    AskSrun(NodeReport),
    AskToRequeue(RequeueRequest),
    Decide(Verdict),
}

#[derive(Debug)]
pub struct Turn {
    pub actions: Vec<Action>,
    pub next: Next,
}

pub struct NodeStart<'a> {
    step: &'a Step,
    surroundings: Surroundings,
    findings: Vec<Finding>,
    decision: Decision,
    /// This is the verdict so far. The requeue of a batch script that was not refused overrides it.
    verdict: Verdict,
    /// Of the nodes that refuse a step, only one acts on that refusal.
    acts_on_the_refusal: bool,
    actions: Vec<Action>,
}

impl<'a> NodeStart<'a> {
    pub fn new(step: &'a Step, surroundings: Surroundings) -> Self {
        Self {
            step,
            surroundings,
            findings: Vec::new(),
            decision: Decision::default(),
            verdict: Verdict::Start,
            acts_on_the_refusal: false,
            actions: Vec::new(),
        }
    }

    pub fn on(&mut self, event: Event) -> Turn {
        let next = match event {
            Event::Checked { findings, fabric } => self.checked(findings, fabric),
            Event::SrunReplied(reply) => self.follow_sruns_reply(reply),
            Event::SrunIsSilent => self.print_and_decide_alone(),
            Event::Requeued => self.requeued(),
            Event::NotRequeued => self.finish(),
            Event::WatcherIsSilent => self.finish_without_a_requeue(&NoRequeue::NoAnswer),
        };
        Turn {
            actions: core::mem::take(&mut self.actions),
            next,
        }
    }

    fn checked(&mut self, findings: Vec<Finding>, fabric: Option<String>) -> Next {
        self.tell_the_admins(&findings);
        let is_shell = self.step.origin.step.is_shell();
        self.decision = decide(&findings, &self.step.policy, is_shell);
        self.findings = findings;
        for finding in &self.decision.shown {
            self.actions
                .push(Action::NoteTold(finding.id, finding.level));
        }
        if !self.decision.refuses_for.is_empty() {
            self.verdict = Verdict::RefusedAlone;
        }
        if !self.surroundings.has_gate {
            return self.print_and_decide_alone();
        }
        // A node with nothing to say reports too, since srun keeps its port until it has heard every node.
        Next::AskSrun(self.report(fabric))
    }

    fn tell_the_admins(&mut self, findings: &[Finding]) {
        for finding in findings {
            if finding.level.is_problem() && finding.audience != Audience::ReportOnly {
                self.log("finding", finding);
            }
        }
        let is_broken = fails(findings).any(|finding| finding.owner == Owner::Node);
        if is_broken && self.step.policy.runs_health_check {
            self.actions.push(Action::RunHealthCheck);
        }
    }

    fn log(&mut self, event: &str, finding: &Finding) {
        let line = logfmt::line(event, When::Start, &self.step.origin, finding);
        self.actions.push(Action::Log(line));
    }

    fn report(&self, fabric: Option<String>) -> NodeReport {
        let policy = &self.step.policy;
        let mut report = NodeReport {
            node: self.step.origin.node.clone(),
            component: self.surroundings.rank_offset,
            local_tasks: self.step.local_tasks,
            step_tasks: self.step.tasks,
            wait_ms: None,
            shows_differences: policy.mode >= Mode::Report,
            user_may_skip: policy.user_may_skip,
            findings: self.decision.shown.clone(),
            refuses_for: self.decision.refused_ids(),
            fabric: None,
            stays: self.surroundings.has_watcher && policy.reports_to_srun(),
            is_at_fault: is_at_fault(&self.decision.refuses_for),
        };
        if policy.mode >= Mode::Warn {
            report.fabric = fabric;
        }
        if policy.mode == Mode::Strict {
            report.wait_ms = policy.gate_wait.map(|wait| wait.as_millis() as u64);
        }
        report
    }

    /// With any reply, srun has taken over the printing of this node's findings.
    fn follow_sruns_reply(&mut self, reply: Reply) -> Next {
        let Reply::Verdict {
            refused,
            is_unanimous,
            differences,
            blame,
        } = reply
        else {
            return self.decide_alone();
        };
        self.tell_the_admins(&differences);
        if !refused {
            return self.act_without_a_refusal();
        }
        self.decision
            .refuses_for
            .extend(fails(&differences).cloned());
        self.verdict = if is_unanimous {
            Verdict::RefusedEverywhere
        } else {
            Verdict::RefusedAlone
        };
        self.act_on_the_verdict(blame.unwrap_or(Blame::LeftToAnother))
    }

    fn print_and_decide_alone(&mut self) -> Next {
        let origin = &self.step.origin;
        let mut text = String::new();
        for finding in &self.decision.shown {
            text += &report::with_fields(finding, &origin.step_name(), &origin.node);
        }
        if !self.decision.refuses_for.is_empty() {
            text += &self.own_refusal();
        }
        if !text.is_empty() {
            self.actions
                .push(Action::Print(self.step.for_its_reader(text)));
        }
        self.decide_alone()
    }

    fn own_refusal(&self) -> String {
        let refused = if self.step.nodes > 1 {
            Refused::On(&self.step.origin.node)
        } else {
            Refused::Everywhere
        };
        let step = self.step.origin.step_name();
        let skip_option = super::tally::skip_option(self.step.policy.user_may_skip);
        report::refusal_with_fields(&step, refused, &self.decision.refused_ids(), skip_option)
    }

    fn decide_alone(&mut self) -> Next {
        self.act_on_the_verdict(own_blame(self.step, &self.decision.refuses_for))
    }

    fn act_on_the_verdict(&mut self, blame: Blame) -> Next {
        self.log_refusal();
        if self.decision.refuses_for.is_empty() {
            return self.act_without_a_refusal();
        }
        if blame == Blame::LeftToAnother {
            return self.finish();
        }
        self.acts_on_the_refusal = true;
        self.requeue_or_finish(blame)
    }

    /// A node can be at fault and still refuse nothing: outside `strict`, or under a site's default for a script.
    fn act_without_a_refusal(&mut self) -> Next {
        if !is_at_fault(&self.findings) {
            return self.finish();
        }
        if self.step.policy.mode != Mode::Strict {
            // No step is refused, so the user's `--preflight-requeue` has nothing to act on.
            return self.explain_if_the_user_asked(&NoRequeue::NotStrict);
        }
        if self.step.origin.step.is_batch() {
            // A site's default never refuses a batch script. But the node is at fault, so the job is requeued if it may be.
            return self.requeue_or_finish(own_blame(self.step, &self.findings));
        }
        self.finish()
    }

    fn log_refusal(&mut self) {
        let Some(first) = self.decision.refuses_for.first() else {
            return;
        };
        let ids = self.decision.refused_ids();
        let names: Vec<&str> = ids.iter().map(|id| id.name()).collect();
        let mut refusal = first.clone();
        refusal.figures.clear();
        self.log("refused", &refusal.figure("ids", names.join(",").as_str()));
    }

    /// These are the findings that a requeue would get the job away from.
    fn faults(&self) -> &[Finding] {
        if self.acts_on_the_refusal {
            &self.decision.refuses_for
        } else {
            &self.findings
        }
    }

    fn requeue_or_finish(&mut self, blame: Blame) -> Next {
        if self.step.policy.requeue.is_none() {
            return self.finish();
        }
        let Some(id) = fails(self.faults()).next().map(|finding| finding.id) else {
            return self.finish();
        };
        match blame {
            Blame::Nodes(nodes) => Next::AskToRequeue(RequeueRequest {
                id,
                nodes,
                is_a_shortage: fails(self.faults()).all(is_a_shortage),
            }),
            Blame::LeftToAnother => self.finish(),
            Blame::NotTheNodes => self.explain_if_the_user_asked(&NoRequeue::NotTheNodes),
            Blame::Shared => self.finish_without_a_requeue(&NoRequeue::Shared),
            Blame::Unknown => self.finish_without_a_requeue(&NoRequeue::NoGate),
        }
    }

    fn requeued(&mut self) -> Next {
        if self.acts_on_the_refusal {
            return Next::Decide(self.verdict);
        }
        // The batch script was spared, but it must not run on in a job that is requeued.
        Next::Decide(Verdict::RefusedEverywhere)
    }

    /// A site's setting need not be explained to a user who has not asked for a requeue.
    fn explain_if_the_user_asked(&mut self, why: &NoRequeue) -> Next {
        let requeue = self.step.policy.requeue;
        if requeue.is_some_and(|requeue| requeue.is_the_users) {
            return self.finish_without_a_requeue(why);
        }
        self.finish()
    }

    fn finish_without_a_requeue(&mut self, why: &NoRequeue) -> Next {
        let line = why.line(&self.step.origin.job_name());
        self.actions
            .push(Action::Print(format!("preflight: {line}\n")));
        self.finish()
    }

    fn finish(&mut self) -> Next {
        if self.acts_on_the_refusal
            && let Some(first) = self.decision.refuses_for.first()
        {
            self.actions
                .push(Action::NoteRefusal(first.id, first.owner));
        }
        Next::Decide(self.verdict)
    }
}
