//! The options of srun, sbatch and salloc.

use super::values::{BadValue, Mode, Needs, Skips, parse_switch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    Mode,
    Require,
    Skip,
    Fix,
    OomKillStep,
}

impl Flag {
    pub const ALL: [Self; 5] = [Self::Mode, Self::Require, Self::Skip, Self::Fix, Self::OomKillStep];
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub mode: Option<Mode>,
    pub needs: Needs,
    pub skips: Skips,
    pub fix: bool,
    pub oom_kill_step: Option<bool>,
}

impl Options {
    /// A later value replaces an earlier one: Slurm hands over inherited options first.
    pub fn set(&mut self, flag: Flag, value: Option<&str>) -> Result<(), BadValue> {
        // Inside sbatch, an option without a value comes back as the text "(null)".
        let value = value.filter(|value| !matches!(*value, "" | "(null)"));
        match flag {
            Flag::Mode => self.mode = Some(value.map_or(Ok(Mode::Strict), Mode::parse_for_user)?),
            Flag::Require => self.needs = value.unwrap_or_default().parse()?,
            Flag::Skip => self.skips = value.unwrap_or_default().parse()?,
            Flag::Fix => self.fix = true,
            Flag::OomKillStep => self.oom_kill_step = Some(value.map_or(Ok(true), parse_switch)?),
        }
        Ok(())
    }

    /// Fills in from `SLURM_PREFLIGHT` and `SLURM_OOM_KILL_STEP` what no option has set.
    pub fn fall_back_on(&mut self, variable: impl Fn(&str) -> Option<String>) -> Result<(), BadValue> {
        if self.oom_kill_step.is_none() {
            self.oom_kill_step = variable("SLURM_OOM_KILL_STEP").and_then(|value| parse_switch(&value).ok());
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
}
