//! The site's settings and the user's options, taken together.

use super::needs::Needs;
use super::options::Options;
use super::requeue::Requeue;
use super::site::Site;
use super::skips::Skips;
use super::values::{Mode, SiteUsage};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// What holds for one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Policy {
    pub mode: Mode,
    /// The user chose the mode, and did not just get the site's.
    pub user_chose_mode: bool,
    /// The user has asked for a verdict, with `strict` or `report`. A site's setting does not count.
    pub is_asked: bool,
    /// The probe also reads the costly facts that no verdict depends on.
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
    /// Whether the memory that the job needs is measured.
    pub measures_usage: bool,
    /// Whether that need goes into the log.
    pub logs_usage: bool,
    /// Whether the user is told of it.
    pub tells_usage: bool,
    pub runs_health_check: bool,
    /// The findings after the start for which the step is ended.
    pub ends_for: Skips,
    pub stall: Option<Duration>,
    pub user_chose_stall: bool,
}

/// Who has turned the fixes on, if anybody has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fix {
    Off,
    BySite,
    ByUser,
}

impl Policy {
    /// Joins the site's settings and `options`, which already holds what the user's environment asks for.
    pub fn resolve(site: &Site, options: &Options) -> Self {
        let mode = options.mode.unwrap_or(site.default).max(site.min);
        let needs = needs(site, options);
        let stall = stall(site, options);
        let user_watches_for_stall = options.stall.is_some() && stall.is_some();
        let user_wants_inspections = user_watches_for_stall || !options.ends_for.is_empty();
        let gate_wait = if site.gate {
            Some(site.gate_wait)
        } else {
            None
        };
        let oom_requeue = match options.oom_requeue {
            0 => None,
            most => Some(most),
        };
        let logs_usage = options.usage || site.usage != SiteUsage::Off;
        let site_tells_usage = site.usage == SiteUsage::Tell && mode >= Mode::Warn;
        Self {
            mode,
            user_chose_mode: options.mode == Some(mode),
            is_asked: matches!(options.mode, Some(Mode::Report | Mode::Strict)),
            reads_everything: mode == Mode::Report,
            user_may_skip: !site.is_locked(),
            needs_note: options.needs_note(site, &needs),
            needs,
            skips: skips(site, options),
            fix: fix(site, options),
            deadline: site.deadline,
            gate_wait,
            oom_kill_step: options.oom_kill_step.unwrap_or(site.oom_kill_step),
            inspects: site.watch && (mode > Mode::Off || user_wants_inspections),
            comments: site.comment,
            requeue: requeue(site, options),
            oom_requeue,
            measures_usage: logs_usage || oom_requeue.is_some(),
            logs_usage,
            tells_usage: options.usage || site_tells_usage,
            runs_health_check: site.health_check,
            ends_for: ends_for(site, options, mode),
            stall,
            user_chose_stall: options.stall.is_some(),
        }
    }

    /// Says whether the nodes have use for srun's extra port.
    pub fn reports_to_srun(&self) -> bool {
        // Only srun can know that all nodes are stalled.
        let watches_for_stall = self.inspects && self.stall.is_some();
        self.mode >= Mode::Warn || watches_for_stall
    }
}

fn needs(site: &Site, options: &Options) -> Needs {
    if site.is_locked() {
        return options.needs.stricter(&site.needs);
    }
    options.needs.or(&site.needs)
}

fn skips(site: &Site, options: &Options) -> Skips {
    let mut skips = site.skips.clone();
    if !site.is_locked() {
        skips.extend(&options.skips);
    }
    skips
}

fn ends_for(site: &Site, options: &Options, mode: Mode) -> Skips {
    let mut ends_for = options.ends_for.clone();
    // With the checks off, nothing that the site set ends a step.
    if mode > Mode::Off {
        ends_for.extend(&site.ends_for);
    }
    ends_for
}

fn stall(site: &Site, options: &Options) -> Option<Duration> {
    let time = options.stall.unwrap_or(site.stall);
    if time.is_zero() {
        return None;
    }
    Some(time)
}

fn requeue(site: &Site, options: &Options) -> Option<Requeue> {
    let tries = options.requeue.unwrap_or(site.requeue);
    if tries == 0 {
        return None;
    }
    Some(Requeue {
        tries,
        is_the_users: options.requeue.is_some(),
    })
}

fn fix(site: &Site, options: &Options) -> Fix {
    if options.fix {
        Fix::ByUser
    } else if site.fix {
        Fix::BySite
    } else {
        Fix::Off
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
    fn usage_for_the_log_is_told_only_to_a_user_who_asks() {
        let logged = resolve("usage=LOG", &[]);
        assert!(logged.measures_usage && logged.logs_usage && !logged.tells_usage);
        assert!(resolve("usage=log", &[(Flag::Usage, "")]).tells_usage);
        assert!(resolve("usage=log gpu:usage=1", &[]).tells_usage);
        assert!(!resolve("usage=log gpu:usage=0", &[]).measures_usage);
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
