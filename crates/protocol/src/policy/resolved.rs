//! The site's settings and the user's options, taken together.

use super::options::Options;
use super::requeue::Requeue;
use super::site::Site;
use super::values::{Mode, Needs, Skips};
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Policy {
    pub mode: Mode,
    /// The user chose the mode, and did not just get the site's.
    pub user_chose_mode: bool,
    /// The user has asked for a verdict, with `strict` or `report`. A site's setting does not count.
    pub is_asked: bool,
    /// Also the costly facts that no verdict depends on.
    pub reads_everything: bool,
    pub user_may_skip: bool,
    pub needs: Needs,
    /// Where a need comes from that the user did not just type, and how to drop it.
    pub needs_note: Option<String>,
    pub skips: Skips,
    pub fix: Fix,
    pub deadline: Duration,
    /// How long nodes wait for each other; `None` if the site has turned the gate off.
    pub gate_wait: Option<Duration>,
    pub oom_kill_step: bool,
    /// Whether the running step is inspected.
    pub inspects: bool,
    /// Whether a bad ending goes into the job's AdminComment.
    pub comments: bool,
    pub requeue: Option<Requeue>,
    /// The most memory for each node with which the job may be requeued.
    pub oom_requeue: Option<u64>,
    /// Whether the memory that the job needs is measured and logged, and whether the user is told.
    pub measures_usage: bool,
    pub logs_usage: bool,
    pub tells_usage: bool,
    pub runs_health_check: bool,
    /// The findings after the start for which the step is ended.
    pub ends_for: Skips,
    pub stall: Option<Duration>,
    pub user_chose_stall: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fix {
    Off,
    BySite,
    ByUser,
}

impl Policy {
    /// `options` already holds what the user's environment asks for.
    pub fn resolve(site: &Site, options: &Options) -> Self {
        let locked = site.min > Mode::Off;
        let mode = options.mode.unwrap_or(site.default).max(site.min);
        let mut skips = site.skips.clone();
        if !locked {
            skips.extend(&options.skips);
        }
        let needs = if locked {
            options.needs.stricter(&site.needs)
        } else {
            options.needs.or(&site.needs)
        };
        let mut ends_for = site.ends_for.clone();
        ends_for.extend(&options.ends_for);
        let stall = Some(options.stall.unwrap_or(site.stall)).filter(|time| !time.is_zero());
        let tries = options.requeue.unwrap_or(site.requeue);
        let user_wants_inspections =
            !options.ends_for.is_empty() || options.stall.is_some() && stall.is_some();
        Self {
            inspects: site.watch && (mode > Mode::Off || user_wants_inspections),
            // With the checks off, nothing that the site set ends a step.
            ends_for: if mode > Mode::Off {
                ends_for
            } else {
                options.ends_for.clone()
            },
            stall,
            requeue: (tries > 0).then_some(Requeue {
                tries,
                is_the_users: options.requeue.is_some(),
            }),
            oom_requeue: Some(options.oom_requeue).filter(|most| *most > 0),
            measures_usage: options.usage || site.usage || options.oom_requeue > 0,
            logs_usage: options.usage || site.usage,
            tells_usage: options.usage || site.usage && mode >= Mode::Warn,
            runs_health_check: site.health_check,
            comments: site.comment,
            user_chose_stall: options.stall.is_some(),
            mode,
            user_chose_mode: options.mode == Some(mode),
            is_asked: options.mode >= Some(Mode::Report),
            reads_everything: mode == Mode::Report,
            user_may_skip: !locked,
            needs_note: options.needs_note(site, &needs),
            needs,
            skips,
            fix: match (options.fix, site.fix) {
                (true, _) => Fix::ByUser,
                (false, true) => Fix::BySite,
                (false, false) => Fix::Off,
            },
            deadline: site.deadline,
            gate_wait: site.gate.then_some(site.gate_wait),
            oom_kill_step: options.oom_kill_step.unwrap_or(site.oom_kill_step),
        }
    }

    /// Whether the nodes have use for srun's extra port. Only srun can know that all of them are stalled.
    pub fn reports_to_srun(&self) -> bool {
        self.mode >= Mode::Warn || self.inspects && self.stall.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::Id;
    use crate::policy::Flag;

    fn resolve(site: &str, flags: &[(Flag, &str)]) -> Policy {
        let (site, errors) = Site::parse(site.split_whitespace(), Some("gpu"));
        assert_eq!(errors, []);
        let mut options = Options::default();
        for (flag, value) in flags {
            options.set(*flag, Some(value)).unwrap();
        }
        Policy::resolve(&site, &options)
    }

    #[test]
    fn an_option_beats_the_default_but_not_the_minimum() {
        assert_eq!(resolve("", &[]).mode, Mode::Warn);
        assert_eq!(
            resolve("default=strict", &[(Flag::Mode, "off")]).mode,
            Mode::Off
        );
        assert_eq!(resolve("min=warn", &[(Flag::Mode, "off")]).mode, Mode::Warn);
    }

    #[test]
    fn a_users_need_replaces_the_sites_unless_there_is_a_minimum() {
        let user = [(Flag::Require, "ports=2"), (Flag::Skip, "shm")];
        let free = resolve("require=ports=8,rate=400", &user);
        assert_eq!((free.needs.ports, free.needs.rate), (Some(2), Some(400)));
        assert!(free.skips.contains(Id::ShmSmall));
        let locked = resolve("min=strict require=ports=8", &user);
        assert_eq!(locked.needs.ports, Some(8));
        assert!(!locked.skips.contains(Id::ShmSmall));
    }
}
