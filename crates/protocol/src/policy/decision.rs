//! What follows from a step's findings, for the plugin and for `exec` alike.

use super::resolved::Policy;
use super::values::Mode;
use crate::finding::{Audience, Finding, Id, Level};

#[derive(Debug, Default)]
pub struct Decision {
    /// What the user is told.
    pub shown: Vec<Finding>,
    /// The step starts if there is none.
    pub refuses_for: Vec<Finding>,
}

impl Decision {
    pub fn refused_ids(&self) -> Vec<Id> {
        let mut ids: Vec<_> = self.refuses_for.iter().map(|finding| finding.id).collect();
        ids.dedup();
        ids
    }
}

/// `in_shell`: the step is a batch script or an interactive shell.
pub fn decide(findings: &[Finding], policy: &Policy, in_shell: bool) -> Decision {
    let refuses = |finding: &&Finding| {
        // Under a site-wide default, one bad node would fail batch job after batch job.
        let is_spared = in_shell && !finding.owner.is_user() && !policy.user_chose_mode;
        policy.mode == Mode::Strict && finding.level == Level::Fail && !is_spared
    };
    let mut shown: Vec<_> = findings
        .iter()
        .filter(|finding| shows(policy.mode, finding))
        .cloned()
        .collect();
    shown.sort_by_key(|finding| finding.level != Level::Fail);
    Decision {
        shown,
        refuses_for: findings.iter().filter(refuses).cloned().collect(),
    }
}

pub fn shows(mode: Mode, finding: &Finding) -> bool {
    match (mode, finding.audience) {
        (Mode::Report, _) | (_, Audience::Everyone) => true,
        (Mode::Off | Mode::Log, _) | (_, Audience::ReportOnly) => false,
        (Mode::Strict, _) => finding.level.is_problem(),
        (Mode::Warn, Audience::StrictAndReport) => false,
        (Mode::Warn, Audience::ByLevel) => {
            finding.level == Level::Fail || finding.level == Level::Warn && finding.owner.is_user()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::Owner;
    use crate::policy::{Options, Site};

    fn policy(default: Mode, chosen: Option<Mode>) -> Policy {
        Policy::resolve(
            &Site {
                default,
                ..Site::default()
            },
            &Options::with_mode(chosen),
        )
    }

    #[test]
    fn a_bad_node_refuses_a_batch_script_only_if_the_user_asked() {
        let fault = [Finding::fail(Id::ShmSmall, Owner::Node, "")];
        let refuses = |policy, in_shell| !decide(&fault, &policy, in_shell).refuses_for.is_empty();
        assert!(!refuses(policy(Mode::Strict, None), true));
        assert!(refuses(policy(Mode::Strict, None), false));
        assert!(refuses(policy(Mode::Warn, Some(Mode::Strict)), true));
        assert!(!refuses(policy(Mode::Warn, Some(Mode::Report)), false));
    }

    #[test]
    fn the_default_mode_shows_only_what_matters_to_the_user_and_fails_first() {
        let findings = [
            Finding::unknown(Id::ProbeFailed, ""),
            Finding::warn(Id::CpuQuota, Owner::Site, ""),
            Finding::warn(Id::CpuAffinity, Owner::Job, ""),
            Finding::fail(Id::RdmaDenied, Owner::Node, ""),
        ];
        let shown = |mode| {
            decide(&findings, &policy(mode, None), false)
                .shown
                .iter()
                .map(|finding| finding.id)
                .collect::<Vec<_>>()
        };
        assert_eq!(shown(Mode::Warn), [Id::RdmaDenied, Id::CpuAffinity]);
        assert_eq!(shown(Mode::Log), []);
    }
}
