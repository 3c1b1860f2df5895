//! Slurm's releases, which are named by year and month.

use log::debug;
use std::fmt;
use std::process::{Command, Stdio};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    year: u8,
    month: u8,
}

impl Release {
    pub const fn new(year: u8, month: u8) -> Self {
        Self { year, month }
    }

    /// Neither program loads SPANK plugins for `-V`, so a broken plugin cannot keep us from the answer.
    pub fn installed() -> Option<Self> {
        Self::of_program("sinfo").or_else(|| Self::of_program("slurmd"))
    }

    fn of_program(program: &str) -> Option<Self> {
        let output = Command::new(program)
            .arg("-V")
            .stdin(Stdio::null())
            .output();
        let output = output
            .inspect_err(|error| debug!("cannot run {program} -V: {error}"))
            .ok()?;
        if output.status.success()
            && let Some(release) = Self::parse(&String::from_utf8_lossy(&output.stdout))
        {
            return Some(release);
        }
        debug!("{program} -V printed no Slurm release: {output:?}");
        None
    }

    /// Reads a line such as `slurm 24.11.5`.
    fn parse(line: &str) -> Option<Self> {
        let mut numbers = line.split_whitespace().nth(1)?.split('.');
        let year = numbers.next()?.parse().ok()?;
        let month = numbers.next()?.parse().ok()?;
        Some(Self::new(year, month))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.year, self.month)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_as_numbers() {
        let release = |line| Release::parse(line).unwrap();
        assert!(release("slurm 25.5.1") < release("slurm-wlm 25.11.0-0rc1"));
        assert!(release("slurm 2.6.9") < release("slurm 100.02.0"));
        assert_eq!(release("slurm 26.5.0").to_string(), "26.05");
        assert_eq!(Release::parse("slurm unknown"), None);
    }
}
