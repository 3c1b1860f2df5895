//! The options of srun, sbatch and salloc.

use super::needs::Needs;
use super::site::Site;
use super::skips::Skips;
use super::time::parse_time;
use super::values::{BadValue, Mode, parse_size, parse_switch, parse_tries};
use std::time::Duration;

/// One of the options that the plugin adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    Mode,
    Require,
    Skip,
    Fix,
    OomKillStep,
    End,
    Stall,
    Requeue,
    OomRequeue,
    Usage,
}

impl Flag {
    pub const ALL: [Self; 10] = [
        Self::Mode,
        Self::Require,
        Self::Skip,
        Self::Fix,
        Self::OomKillStep,
        Self::End,
        Self::Stall,
        Self::Requeue,
        Self::OomRequeue,
        Self::Usage,
    ];
}

/// Who stated the needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NeedsOrigin {
    #[default]
    OwnOption,
    /// The sbatch or salloc of the step's job.
    OwnJob,
    /// The job with this id, whose environment the step's job has inherited.
    OtherJob(u32),
}

/// What the user has asked for.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub mode: Option<Mode>,
    pub needs: Needs,
    pub needs_origin: NeedsOrigin,
    pub skips: Skips,
    pub fix: bool,
    pub oom_kill_step: Option<bool>,
    pub ends_for: Skips,
    /// Zero turns the site's `stall=` off.
    pub stall: Option<Duration>,
    pub requeue: Option<u32>,
    /// The most memory for each node. Zero is off.
    pub oom_requeue: u64,
    pub usage: bool,
}

impl Options {
    pub fn with_mode(mode: Option<Mode>) -> Self {
        Self {
            mode,
            ..Self::default()
        }
    }

    /// A job that may have grown says at its end what to ask for next time.
    pub fn in_run(mut self, restarts: Option<u32>) -> Self {
        let was_requeued = restarts.unwrap_or(0) > 0;
        if self.oom_requeue > 0 && was_requeued {
            self.usage = true;
        }
        self
    }

    /// A later value replaces an earlier one. The caller adds up lists.
    pub fn set(&mut self, flag: Flag, value: Option<&str>) -> Result<(), BadValue> {
        let value = match value {
            // Inside sbatch, an option without a value comes back as the text "(null)".
            None | Some("(null)") => "",
            Some(value) => value,
        };
        match flag {
            Flag::Mode if value.is_empty() => self.mode = Some(Mode::Strict),
            Flag::Mode => self.mode = Some(Mode::parse_for_user(value)?),
            Flag::Require => self.needs = value.parse()?,
            Flag::Skip => self.skips = value.parse()?,
            Flag::Requeue => self.requeue = Some(parse_tries(value)?),
            Flag::Fix => self.fix = true,
            Flag::Usage => self.usage = true,
            Flag::OomRequeue => self.oom_requeue = parse_size(value)?.bytes().unwrap_or(u64::MAX),
            Flag::End => self.ends_for = value.parse()?,
            Flag::Stall if value.is_empty() => self.stall = Some(Duration::ZERO),
            Flag::Stall => self.stall = Some(parse_time(value)?),
            Flag::OomKillStep if value.is_empty() => self.oom_kill_step = Some(true),
            Flag::OomKillStep => self.oom_kill_step = Some(parse_switch(value)?),
        }
        Ok(())
    }

    /// Says where those of the needs `in_force` come from that the user did not just type, and how to drop them.
    pub fn needs_note(&self, site: &Site, in_force: &Needs) -> Option<String> {
        let mut from_site = in_force.shared_with(&site.needs);
        if !site.is_locked() {
            from_site = from_site.without(&self.needs);
        }
        let from_user = in_force.without(&from_site);

        let mut parts = Vec::new();
        if let Some(note) = note_on_users_needs(&from_user, self.needs_origin) {
            parts.push(note);
        }
        if let Some(note) = note_on_sites_needs(&from_site, site) {
            parts.push(note);
        }
        if parts.is_empty() {
            return None;
        }
        Some(parts.join("; "))
    }

    /// Fills in from `SLURM_PREFLIGHT` and `SLURM_OOM_KILL_STEP` what no option has set.
    pub fn fall_back_on(
        &mut self,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<(), BadValue> {
        if self.oom_kill_step.is_none()
            && let Some(value) = variable("SLURM_OOM_KILL_STEP")
        {
            self.oom_kill_step = parse_switch(&value).ok();
        }
        if self.mode.is_none()
            && let Some(value) = variable("SLURM_PREFLIGHT")
            && !value.is_empty()
        {
            self.mode = Some(Mode::parse_for_user(&value)?);
        }
        Ok(())
    }
}

fn note_on_users_needs(needs: &Needs, origin: NeedsOrigin) -> Option<String> {
    if *needs == Needs::default() {
        return None;
    }
    match origin {
        NeedsOrigin::OwnOption => None,
        NeedsOrigin::OwnJob => Some(format!(
            "the requirement {needs} comes from this job's sbatch or salloc; to drop it for one step, add --preflight-require=\"\" to srun"
        )),
        NeedsOrigin::OtherJob(job) => Some(format!(
            "this job inherited the requirement {needs} from job {job}; to drop it, add --preflight-require=\"\" to sbatch or salloc"
        )),
    }
}

fn note_on_sites_needs(needs: &Needs, site: &Site) -> Option<String> {
    if *needs == Needs::default() {
        return None;
    }
    let remedy = if site.is_locked() {
        "only the admins can drop it".into()
    } else {
        format!(
            "to leave out its checks, add --preflight-skip={}",
            needs.areas()
        )
    };
    Some(format!(
        "the requirement {needs} comes from the site's plugstack.conf; {remedy}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_no_value_means_strict() {
        for value in [None, Some(""), Some("(null)")] {
            let mut options = Options::default();
            options.set(Flag::Mode, value).unwrap();
            assert_eq!(options.mode, Some(Mode::Strict));
        }
    }

    #[test]
    fn an_option_beats_the_variable() {
        let variable = |name: &str| match name {
            "SLURM_PREFLIGHT" => Some("report".to_owned()),
            _ => None,
        };
        let mut options = Options::default();
        options.fall_back_on(variable).unwrap();
        assert_eq!(options.mode, Some(Mode::Report));
        options.set(Flag::Mode, Some("off")).unwrap();
        options.fall_back_on(variable).unwrap();
        assert_eq!(options.mode, Some(Mode::Off));
    }

    #[test]
    fn the_note_names_each_need_that_the_user_did_not_type() {
        let note = |site: &str, needs: &str, needs_origin| {
            let options = Options {
                needs: needs.parse().unwrap(),
                needs_origin,
                ..Options::default()
            };
            crate::policy::Policy::resolve(&Site::parse(site.split_whitespace(), None).0, &options)
                .needs_note
        };
        assert_eq!(
            note("require=shm=8G", "shm=8G", NeedsOrigin::OwnOption),
            None
        );
        assert_eq!(note("", "", NeedsOrigin::OwnJob), None);
        for (site, needs, origin, expected) in [
            (
                "",
                "shm=600M,rdma",
                NeedsOrigin::OtherJob(7),
                "the requirement rdma,shm=600M from job 7",
            ),
            (
                "",
                "memlock=inf",
                NeedsOrigin::OwnJob,
                "memlock=unlimited comes from this job's sbatch",
            ),
            (
                "require=shm=8G,gpus=8",
                "shm=1G",
                NeedsOrigin::OwnOption,
                "requirement gpus=8 comes from the site's",
            ),
            (
                "require=ports=2,rate=400,gpus=8",
                "",
                NeedsOrigin::OwnOption,
                "--preflight-skip=rdma,gpu",
            ),
            (
                "min=warn require=gpus=8",
                "gpus=1",
                NeedsOrigin::OwnJob,
                "only the admins",
            ),
        ] {
            let note = note(site, needs, origin).unwrap();
            assert!(
                note.contains(expected) && note.matches("the requirement").count() == 1,
                "{note}"
            );
        }
    }
}
