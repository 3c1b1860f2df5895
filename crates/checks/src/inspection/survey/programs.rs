//! Runs the ordinary checks on each program that is new in the step.

use super::state::Survey;
use crate::inspection::census::Code;
use crate::inspection::notes::{Known, Notes};
use crate::inspection::program::{self, Judged};
use crate::inspection::singletons::{self, Judgement};
use crate::workload::{Launch, Stack};
use protocol::finding::{Audience, Finding, Id, Level};
use protocol::policy::{Mode, Options, Policy, Site, Skips};
use std::collections::BTreeSet;

/// Reading a process's mappings is the costly part. The largest programs come first, and the rest next time.
const MOST_NEW_PROGRAMS: usize = 6;
/// A lone rank is judged again, since its copies may still start. In a task farm they never do.
const MOST_RETRIES: u32 = 4;
const MOST_PROGRAMS: usize = 32;

impl Survey<'_> {
    /// Judges one process. All findings are wanted, as under `report`, but on evidence alone.
    pub(super) fn judge(&self, pid: u32, skips: Skips) -> Option<Judged> {
        let site = Site {
            default: Mode::Report,
            needs: self.request.needs.clone(),
            skips,
            ..Site::default()
        };
        let policy = Policy {
            reads_everything: false,
            needs_note: None,
            ..Policy::resolve(&site, &Options::default())
        };
        program::judge(pid, Some(self.request), &policy)
            .inspect_err(|error| log::debug!("skipped: {error}"))
            .ok()
    }

    pub(super) fn judge_new_programs(&mut self, notes: &mut Notes) {
        notes.programs.retain(|known| self.is_up_to_date(known));
        for (code, pid) in self.new_programs(&notes.programs) {
            self.judge_program(code, pid, notes);
        }
    }

    /// Whether what was learned of a program still holds.
    fn is_up_to_date(&self, known: &Known) -> bool {
        if known.may_start_gloo && self.request.watches_for_stall {
            return false;
        }
        let mut processes = self.census.processes.iter();
        processes.any(|process| process.pid == known.pid && process.code == known.code)
    }

    /// The code and one pid of each program that is to be judged in this look.
    fn new_programs(&self, programs: &[Known]) -> Vec<(Code, u32)> {
        let mut new = Vec::new();
        for process in &self.census.processes {
            if !programs.iter().any(|known| known.code == process.code) {
                new.push((process.code, process.pid));
            }
        }
        new.sort_by_key(|(code, _)| std::cmp::Reverse(*code));
        new.dedup_by_key(|(code, _)| *code);
        let room = MOST_PROGRAMS.saturating_sub(programs.len());
        new.truncate(MOST_NEW_PROGRAMS.min(room));
        new
    }

    fn judge_program(&mut self, code: Code, pid: u32, notes: &mut Notes) {
        let Judged {
            mut findings,
            mut talker,
            launch,
            gloo_store_port,
            may_start_gloo,
        } = self
            .judge(pid, self.request.skips.clone())
            .unwrap_or_default();
        findings.retain(|finding| {
            finding.level >= Level::Warn && finding.audience != Audience::ReportOnly
        });
        let runs_alone = findings
            .iter()
            .any(|finding| finding.id == Id::MpiBootstrap);
        if runs_alone
            && let Some(talker) = &mut talker
            && talker.stack == Stack::Mpi
        {
            talker.spans_nodes = false;
        }
        let is_settled = self.count_singletons(pid, &launch, &mut findings);
        self.findings.extend(findings);
        if !is_settled {
            notes.retries += 1;
            if notes.retries <= MOST_RETRIES {
                return;
            }
        }
        notes.programs.push(Known {
            code,
            pid,
            since: self.now,
            talker,
            gloo_store_port,
            may_start_gloo,
            has_a_device: false,
            open_ports: BTreeSet::new(),
        });
    }

    /// Keeps the finding that a rank runs alone only if that is a fault.
    /// Returns false if it is too early to tell.
    fn count_singletons(&mut self, pid: u32, launch: &Launch, findings: &mut Vec<Finding>) -> bool {
        let Some(at) = findings
            .iter()
            .position(|finding| finding.id == Id::MpiBootstrap)
        else {
            return true;
        };
        match singletons::judge(&self.census, pid, launch, findings.remove(at)) {
            Judgement::Fault(finding) => findings.push(finding),
            Judgement::Suspected(suspicion) => self.suspicions.push(suspicion),
            Judgement::Farm => {}
            Judgement::TooEarly => return false,
        }
        true
    }
}
