//! What follows from a step's findings, for the plugin and for `exec` alike.

use super::resolved::Policy;
use super::values::Mode;
use crate::finding::{Audience, Finding, Id, Level};

/// Which findings the user is shown, and for which the step is refused.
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

/// Decides on a launch. `in_shell` says that the step is a batch script or an interactive shell.
pub fn decide(findings: &[Finding], policy: &Policy, in_shell: bool) -> Decision {
    let mut decision = Decision::default();
    let mut lesser = Vec::new();
    for finding in findings {
        if shows(policy.mode, finding) {
            match finding.level {
                Level::Fail => decision.shown.push(finding.clone()),
                _ => lesser.push(finding.clone()),
            }
        }
        if refuses(policy, finding, in_shell) {
            decision.refuses_for.push(finding.clone());
        }
    }
    // The FAILs come first.
    decision.shown.extend(lesser);
    decision
}

fn refuses(policy: &Policy, finding: &Finding, in_shell: bool) -> bool {
    if policy.mode != Mode::Strict || finding.level != Level::Fail {
        return false;
    }
    // Under a site-wide default, one bad node would fail batch job after batch job.
    let is_spared = in_shell && !finding.owner.is_user() && !policy.user_chose_mode;
    !is_spared
}

/// Says whether the user sees `finding` in this mode.
pub fn shows(mode: Mode, finding: &Finding) -> bool {
    if finding.audience == Audience::Everyone {
        return true;
    }
    match mode {
        Mode::Off | Mode::Log => false,
        Mode::Warn => finding.audience == Audience::ByLevel && matters_to_the_user(finding),
        Mode::Report => true,
        Mode::Strict => finding.audience != Audience::ReportOnly && finding.level.is_problem(),
    }
}

fn matters_to_the_user(finding: &Finding) -> bool {
    match finding.level {
        Level::Fail => true,
        // A user can avoid a full /tmp, whoever has filled it.
        Level::Warn => finding.owner.is_user() || finding.id == Id::DiskFull,
        Level::Unknown | Level::Ok | Level::Skip => false,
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
