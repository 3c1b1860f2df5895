//! The options of srun, sbatch and salloc.

use super::site::Site;
use super::values::{
    BadValue, Mode, Needs, Skips, parse_size, parse_switch, parse_time, parse_tries,
};
use std::time::Duration;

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

/// Where a value of a list option stood, weakest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    #[default]
    Inherited,
    Script,
    CommandLine,
}

/// A list option that may be given many times. Values of one source add up, and replace a weaker source's.
#[derive(Debug, Default)]
pub struct GivenList {
    source: Source,
    values: Vec<String>,
    last: String,
}

impl GivenList {
    /// An empty value drops the earlier ones.
    pub fn add(&mut self, source: Source, value: &str) {
        self.last = value.into();
        if source < self.source {
            return;
        }
        if source > self.source || source == Source::Inherited || value.is_empty() {
            self.values.clear();
        }
        // Slurm reads the options again for each component of a heterogeneous job.
        self.values.retain(|earlier| earlier != value);
        self.values.push(value.into());
        self.source = source;
    }

    pub fn sum(&self) -> String {
        self.values.join(",")
    }

    pub fn is_inherited(&self) -> bool {
        self.source == Source::Inherited && !self.sum().is_empty()
    }

    /// Slurm forwards only the last value. This is what else the nodes need, if anything.
    pub fn supplement(&self) -> Option<String> {
        (self.sum() != self.last).then(|| format!("{};{}", self.last, self.sum()))
    }

    /// On a node, the sum in `supplement`. An older srun may pass on one that was made for another step.
    pub fn sum_in<'a>(&self, supplement: &'a str) -> Option<&'a str> {
        let (last, sum) = supplement.split_once(';')?;
        (!self.values.is_empty() && last == self.last).then_some(sum)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub mode: Option<Mode>,
    pub needs: Needs,
    pub needs_origin: NeedsOrigin,
    pub skips: Skips,
    pub fix: bool,
    pub oom_kill_step: Option<bool>,
    pub ends_for: Skips,
    /// Zero turns the site's off.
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
    pub fn in_run(self, restarts: Option<u32>) -> Self {
        Self {
            usage: self.usage || self.oom_requeue > 0 && restarts > Some(0),
            ..self
        }
    }

    /// A later value replaces an earlier one. `GivenList` adds up lists.
    pub fn set(&mut self, flag: Flag, value: Option<&str>) -> Result<(), BadValue> {
        // Inside sbatch, an option without a value comes back as the text "(null)".
        let value = value.filter(|value| !matches!(*value, "" | "(null)"));
        match flag {
            Flag::Mode => self.mode = Some(value.map_or(Ok(Mode::Strict), Mode::parse_for_user)?),
            Flag::Require => self.needs = value.unwrap_or_default().parse()?,
            Flag::Skip => self.skips = value.unwrap_or_default().parse()?,
            Flag::Requeue => self.requeue = Some(parse_tries(value.unwrap_or_default())?),
            Flag::Fix => self.fix = true,
            Flag::Usage => self.usage = true,
            Flag::OomRequeue => {
                self.oom_requeue = parse_size(value.unwrap_or_default())?
                    .bytes()
                    .unwrap_or(u64::MAX)
            }
            Flag::End => self.ends_for = value.unwrap_or_default().parse()?,
            Flag::Stall => self.stall = Some(value.map_or(Ok(Duration::ZERO), parse_time)?),
            Flag::OomKillStep => self.oom_kill_step = Some(value.map_or(Ok(true), parse_switch)?),
        }
        Ok(())
    }

    /// Where those of the needs `in_force` come from that the user did not just type, and how to drop them.
    pub fn needs_note(&self, site: &Site, in_force: &Needs) -> Option<String> {
        let is_locked = site.min > Mode::Off;
        let from_site = in_force.shared_with(&site.needs);
        let from_site = if is_locked {
            from_site
        } else {
            from_site.without(&self.needs)
        };
        let from_user = in_force.without(&from_site);
        let mut parts = Vec::new();
        match self.needs_origin {
            _ if from_user == Needs::default() => {}
            NeedsOrigin::OwnOption => {}
            NeedsOrigin::OwnJob => parts.push(format!(
                "the requirement {from_user} comes from this job's sbatch or salloc; to drop it for one step, add --preflight-require=\"\" to srun"
            )),
            NeedsOrigin::OtherJob(job) => parts.push(format!(
                "this job inherited the requirement {from_user} from job {job}; to drop it, add --preflight-require=\"\" to sbatch or salloc"
            )),
        }
        if from_site != Needs::default() {
            let remedy = match is_locked {
                true => "only the admins can drop it".into(),
                false => format!(
                    "to leave out its checks, add --preflight-skip={}",
                    from_site.areas()
                ),
            };
            parts.push(format!(
                "the requirement {from_site} comes from the site's plugstack.conf; {remedy}"
            ));
        }
        (!parts.is_empty()).then(|| parts.join("; "))
    }

    /// Fills in from `SLURM_PREFLIGHT` and `SLURM_OOM_KILL_STEP` what no option has set.
    pub fn fall_back_on(
        &mut self,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<(), BadValue> {
        if self.oom_kill_step.is_none() {
            self.oom_kill_step =
                variable("SLURM_OOM_KILL_STEP").and_then(|value| parse_switch(&value).ok());
        }
        if self.mode.is_none()
            && let Some(value) = variable("SLURM_PREFLIGHT").filter(|value| !value.is_empty())
        {
            self.mode = Some(Mode::parse_for_user(&value)?);
        }
        Ok(())
    }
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
        let variable = |name: &str| (name == "SLURM_PREFLIGHT").then(|| "report".to_owned());
        let mut options = Options::default();
        options.fall_back_on(variable).unwrap();
        assert_eq!(options.mode, Some(Mode::Report));
        options.set(Flag::Mode, Some("off")).unwrap();
        options.fall_back_on(variable).unwrap();
        assert_eq!(options.mode, Some(Mode::Off));
    }

    fn list(values: &[(Source, &str)]) -> GivenList {
        let mut list = GivenList::default();
        values
            .iter()
            .for_each(|(source, value)| list.add(*source, value));
        list
    }

    #[test]
    fn values_of_one_source_add_up_and_replace_a_weaker_sources() {
        use Source::{CommandLine, Inherited, Script};
        assert_eq!(
            list(&[(Inherited, "a"), (CommandLine, "b"), (CommandLine, "c")]).sum(),
            "b,c"
        );
        assert_eq!(
            list(&[(Script, "a"), (Script, "b"), (Inherited, "c")]).sum(),
            "a,b"
        );
        assert_eq!(list(&[(Script, "a"), (CommandLine, "b")]).sum(), "b");
        assert_eq!(
            list(&[(Script, "a"), (Script, "b"), (Script, "a")]).sum(),
            "b,a"
        );
        assert_eq!(list(&[(CommandLine, "a"), (CommandLine, "")]).sum(), "");
        assert!(list(&[(Inherited, "a")]).is_inherited());
        assert!(!list(&[(Inherited, "")]).is_inherited());
        assert!(!list(&[(Inherited, "a"), (Script, "a")]).is_inherited());
        let needs: Needs = list(&[(Script, "gpus=8,rdma"), (Script, "gpus=2")])
            .sum()
            .parse()
            .unwrap();
        assert_eq!((needs.gpus, needs.rdma), (Some(2), true));
    }

    #[test]
    fn a_node_takes_only_the_sum_that_belongs_to_the_forwarded_value() {
        let own = Source::CommandLine;
        assert_eq!(list(&[(own, "a")]).supplement(), None);
        let supplement = list(&[(own, "a"), (own, "b")]).supplement().unwrap();
        assert_eq!(list(&[(own, "b")]).sum_in(&supplement), Some("a,b"));
        assert_eq!(list(&[(own, "c")]).sum_in(&supplement), None);
        assert_eq!(list(&[]).sum_in(&supplement), None);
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
