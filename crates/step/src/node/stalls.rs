//! A step in which nothing moves. The node proposes a stall, and the whole step confirms it.

use super::state::NodeStep;
use crate::prelude::*;
use protocol::finding::text::span;
use protocol::finding::{Audience, Finding, Id, Owner, When};
use protocol::policy::Mode;
use protocol::wire::{NodeEvent, Stall};

impl NodeStep {
    /// Proposes a stall if nothing has moved for as long as the policy allows.
    pub(super) fn judge_stillness(
        &mut self,
        still: Duration,
        is_coupled: bool,
        has_a_waiting_srun: bool,
    ) {
        // A person at a terminal may think for as long as they like.
        if self.is_interactive || self.is_skipped(Id::StepStalled) {
            return;
        }
        let Some(limit) = self.step.policy.stall else {
            return;
        };
        if still < limit {
            return;
        }
        let finding = self.describe_stall(limit, has_a_waiting_srun);
        let for_the_log = finding
            .clone()
            .figure("seconds", still.as_secs())
            .figure("coupled", u32::from(is_coupled));
        self.inspections.stall = Some(for_the_log);

        let is_told = self.step.policy.mode >= Mode::Warn
            || self.step.policy.user_chose_stall
            || self.calls_for_the_end(&finding);
        self.say(NodeEvent::Stalled(Stall {
            finding: if is_told { Some(finding) } else { None },
            still,
            limit,
            is_coupled,
        }));
    }

    fn describe_stall(&self, limit: Duration, has_a_waiting_srun: bool) -> Finding {
        let id = &self.step.origin;
        let message = format!(
            "step {id} has had no output, file I/O or network traffic for {}",
            span(limit)
        );
        let finding =
            Finding::warn(Id::StepStalled, Owner::Job, message).audience(Audience::Everyone);
        if has_a_waiting_srun {
            return finding
                .cause(
                    "an srun inside this step waits for resources, which this step itself may hold",
                )
                .fix("give the inner srun --overlap, or start the outer program without srun");
        }
        finding
            .cause("its processes may be waiting for each other; a hung MPI still uses all its CPU time")
            .fix("look at a rank with gdb or py-spy, or cancel the step; if it is only computing, raise --preflight-stall")
    }

    pub(super) fn confirm_stall(&mut self, is_certain: bool) {
        let Some(stall) = self.inspections.stall.take() else {
            return;
        };
        if !self.inspections.has_logged_a_stall {
            self.inspections.has_logged_a_stall = true;
            self.log("finding", When::Run, &stall);
        }
        if is_certain && self.calls_for_the_end(&stall) {
            self.end_for(When::Run, &stall);
        }
    }
}
