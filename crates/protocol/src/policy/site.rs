//! The settings on the plugin's `plugstack.conf` line.

use super::needs::Needs;
use super::skips::Skips;
use super::time::{parse_duration, parse_time};
use super::values::{BadValue, Mode, SiteUsage, parse_switch, parse_tries};
use crate::finding::text::excerpt;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// Up to the release of this year and month, the private symbols that `slurm::api` uses were compared with Slurm's source.
pub const NEWEST_CHECKED_SLURM: (u8, u8) = (26, 5);

/// The site's settings for one partition.
#[derive(Clone, Debug)]
pub struct Site {
    /// Options are accepted, and nothing else is done.
    pub is_disabled: bool,
    pub default: Mode,
    pub min: Mode,
    pub needs: Needs,
    pub skips: Skips,
    pub fix: bool,
    pub deadline: Duration,
    pub gate: bool,
    pub gate_wait: Duration,
    pub oom_kill_step: bool,
    pub watch: bool,
    pub comment: bool,
    pub usage: SiteUsage,
    pub requeue: u32,
    pub health_check: bool,
    pub ends_for: Skips,
    pub stall: Duration,
    /// Where `slurm-preflight` is, if not in one of the usual places.
    pub command: Option<PathBuf>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the setting '{}' is ignored: {reason}", excerpt(.setting))]
pub struct BadSetting {
    setting: String,
    reason: BadValue,
}

impl Default for Site {
    fn default() -> Self {
        Self {
            is_disabled: false,
            default: Mode::Warn,
            min: Mode::Off,
            needs: Needs::default(),
            skips: Skips::default(),
            fix: false,
            deadline: Duration::from_secs(2),
            gate: true,
            gate_wait: Duration::from_secs(60),
            oom_kill_step: false,
            watch: true,
            comment: false,
            usage: SiteUsage::Off,
            requeue: 0,
            health_check: false,
            ends_for: Skips::default(),
            stall: Duration::ZERO,
            command: None,
        }
    }
}

/// One word of the line, such as `gpu:default=strict`.
struct Setting<'a> {
    /// The setting holds in all partitions if it names none.
    partition: Option<&'a str>,
    assignment: &'a str,
}

impl<'a> Setting<'a> {
    fn split(word: &'a str) -> Self {
        if let Some((partition, assignment)) = word.split_once(':')
            && !partition.contains('=')
        {
            return Self {
                partition: Some(partition),
                assignment,
            };
        }
        Self {
            partition: None,
            assignment: word,
        }
    }
}

impl Site {
    /// Returns the settings that hold in `partition`, and the wrong ones of any partition.
    pub fn parse<'a>(
        settings: impl IntoIterator<Item = &'a str>,
        partition: Option<&str>,
    ) -> (Self, Vec<BadSetting>) {
        // Before Slurm 24.11.3, SLURM_JOB_PARTITION is the job's whole list, with the one in use first.
        let partition = partition.and_then(|list| list.split(',').next());
        let (general, of_partitions): (Vec<_>, Vec<_>) = settings
            .into_iter()
            .partition(|word| Setting::split(word).partition.is_none());
        let mut site = Self::default();
        // The settings of other partitions go here, so that their errors are found too.
        let mut elsewhere = Self::default();
        let mut errors = Vec::new();
        // A partition's setting wins wherever it stands on the line.
        for word in general.into_iter().chain(of_partitions) {
            let setting = Setting::split(word);
            let applies = setting.partition.is_none() || setting.partition == partition;
            let target = if applies { &mut site } else { &mut elsewhere };
            if let Err(reason) = target.set(setting.assignment) {
                errors.push(BadSetting {
                    setting: word.into(),
                    reason,
                });
            }
        }
        (site, errors)
    }

    /// Returns the settings of each partition that has its own, and under `None` those of all others.
    pub fn by_partition<'a>(settings: &[&'a str]) -> BTreeMap<Option<&'a str>, Self> {
        let mut sites = BTreeMap::new();
        sites.insert(None, Self::of_partition(settings, None));
        for word in settings {
            if let Some(name) = Setting::split(word).partition {
                sites.insert(Some(name), Self::of_partition(settings, Some(name)));
            }
        }
        sites
    }

    fn of_partition(settings: &[&str], partition: Option<&str>) -> Self {
        let (site, _errors) = Self::parse(settings.iter().copied(), partition);
        site
    }

    /// This can be asked before the partition is known.
    pub fn is_disabled_everywhere(settings: &[&str]) -> bool {
        if !Self::of_partition(settings, None).is_disabled {
            return false;
        }
        Self::by_partition(settings)
            .values()
            .all(|site| site.is_disabled)
    }

    /// Under a minimum mode, users can neither skip checks nor weaken the site's needs.
    pub(super) fn is_locked(&self) -> bool {
        self.min > Mode::Off
    }

    fn set(&mut self, assignment: &str) -> Result<(), BadValue> {
        let (key, value) = assignment.split_once('=').unwrap_or((assignment, ""));
        match key.to_ascii_lowercase().as_str() {
            "disable" => self.is_disabled = parse_switch(value)?,
            "default" => self.default = Mode::parse_for_site(value)?,
            "min" => self.min = Mode::parse_for_site(value)?,
            "require" => self.needs = value.parse::<Needs>()?.or(&self.needs),
            "skip" => self.skips.extend(&value.parse()?),
            "fix" => self.fix = parse_switch(value)?,
            "deadline" => self.deadline = parse_duration(value)?,
            "gate" => self.gate = parse_switch(value)?,
            "gate_wait" => self.gate_wait = parse_duration(value)?,
            "oom_kill_step" => self.oom_kill_step = parse_switch(value)?,
            "watch" => self.watch = parse_switch(value)?,
            "usage" => self.usage = SiteUsage::parse(value)?,
            "comment" => self.comment = parse_switch(value)?,
            "requeue" => self.requeue = parse_tries(value)?,
            "health_check" => self.health_check = parse_switch(value)?,
            "end" => self.ends_for.extend(&value.parse()?),
            "stall" => self.stall = parse_time(value)?,
            "command" if value.starts_with('/') => self.command = Some(value.into()),
            "command" => return Err(BadValue::Path(excerpt(value))),
            _ => return Err(BadValue::Setting(excerpt(key))),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partitions_setting_wins_there_and_only_there() {
        let line = [
            "gpu:default=strict",
            "default=log",
            "gpu:require=ports=8,rate=400",
        ];
        let (gpu, _) = Site::parse(line, Some("gpu"));
        assert_eq!((gpu.default, gpu.needs.ports), (Mode::Strict, Some(8)));
        let (cpu, _) = Site::parse(line, Some("cpu"));
        assert_eq!((cpu.default, cpu.needs.ports), (Mode::Log, None));
    }

    #[test]
    fn a_wrong_setting_is_named_and_the_rest_hold() {
        let (site, errors) =
            Site::parse(["defualt=strict", "gpu:min=hard", "deadline=500ms"], None);
        assert_eq!(
            (site.default, site.deadline),
            (Mode::Warn, Duration::from_millis(500))
        );
        assert_eq!(errors.len(), 2);
        assert!(
            errors[0]
                .to_string()
                .starts_with("the setting 'defualt=strict' is ignored")
        );
    }

    #[test]
    fn one_enabled_partition_keeps_the_plugin_on() {
        assert!(Site::is_disabled_everywhere(&[
            "gpu:default=strict",
            "DISABLE=yes"
        ]));
        assert!(!Site::is_disabled_everywhere(&[
            "disable=1",
            "test:disable=0"
        ]));
        assert!(!Site::is_disabled_everywhere(&["gpu:disable=1"]));
    }

    #[test]
    fn the_first_name_of_a_list_is_the_partition() {
        let mode = |list| Site::parse(["gpu:default=strict"], Some(list)).0.default;
        assert_eq!(
            (mode("gpu,long"), mode("long,gpu")),
            (Mode::Strict, Mode::Warn)
        );
    }
}
