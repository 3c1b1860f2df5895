//! What a batch script asks for in its `#SBATCH` lines, and which of those lines sbatch has never read.

use super::shell::syntax;
use protocol::finding::text::{count, excerpt, span};
use protocol::finding::{Bytes, Finding, Id, Owner};
use protocol::memory::{MemoryRequest, Per};
use protocol::policy::parse_time;
use serde::{Deserialize, Serialize};
use std::time::Duration;

const MARK: &str = "#SBATCH";

/// The resources that some of sbatch's options ask for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Asked {
    pub memory: Option<MemoryRequest>,
    pub time: Option<Duration>,
    pub cpus_per_task: Option<u32>,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    /// Each node gets at least this many.
    pub gpus: Option<u32>,
}

/// Returns the value of the last of `words` that is the option `long`, or its `short` form.
pub fn value_of<'a>(words: &'a [String], long: &str, short: Option<&str>) -> Option<&'a str> {
    let mut value = None;
    for (place, word) in words.iter().enumerate() {
        if word == long || Some(word.as_str()) == short {
            value = words.get(place + 1).map(String::as_str);
        } else if let Some(joined) = word
            .strip_prefix(long)
            .and_then(|rest| rest.strip_prefix('='))
        {
            value = Some(joined);
        } else if let Some(joined) = short.and_then(|short| word.strip_prefix(short)) {
            value = Some(joined);
        }
    }
    value
}

impl Asked {
    /// Reads sbatch's options. Of two that ask for the same thing, the later one counts.
    pub fn among(words: &[String]) -> Self {
        let number = |long, short| value_of(words, long, short)?.parse().ok();
        let time = value_of(words, "--time", Some("-t"));
        Self {
            memory: MemoryRequest::among(words),
            time: time.and_then(|time| parse_time(time).ok()),
            cpus_per_task: number("--cpus-per-task", Some("-c")),
            tasks: number("--ntasks", Some("-n")),
            tasks_per_node: number("--ntasks-per-node", None),
            gpus: gpus_among(words),
        }
    }

    pub fn names(&self, resource: Resource) -> bool {
        match resource {
            Resource::Memory => self.memory.is_some(),
            Resource::Time => self.time.is_some(),
            Resource::Cpus => self
                .cpus_per_task
                .or(self.tasks)
                .or(self.tasks_per_node)
                .is_some(),
            Resource::Gpus => self.gpus.is_some(),
        }
    }
}

fn gpus_among(words: &[String]) -> Option<u32> {
    // A count is the last part of `2`, `a100:2` or `gpu:a100:2`, and is 1 if it is left out.
    let count_in = |value: &str| value.rsplit(':').next()?.parse().ok().or(Some(1));
    let resources = value_of(words, "--gres", None).unwrap_or_default();
    if let Some(gpus) = resources.split(',').find(|name| name.starts_with("gpu")) {
        return count_in(gpus);
    }
    if let Some(value) = value_of(words, "--gpus-per-node", None) {
        return count_in(value);
    }
    let elsewhere =
        value_of(words, "--gpus", Some("-G")).or(value_of(words, "--gpus-per-task", None));
    Some(count_in(elsewhere?)?.min(1))
}

fn words_of(directive: &str) -> Vec<String> {
    shlex::split(directive.trim_end()).unwrap_or_default()
}

fn is_a_command(line: &str) -> bool {
    let text = line.trim_start();
    !text.is_empty() && !text.starts_with('#')
}

/// Returns the options that sbatch takes from a script. It stops reading at the first command.
pub fn options_in(script: &str) -> Vec<String> {
    let header = script.lines().take_while(|line| !is_a_command(line));
    let directives = header.filter_map(|line| line.strip_prefix(MARK));
    directives.flat_map(words_of).collect()
}

/// This is an `#SBATCH` line after the script's first command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LateDirective {
    /// Both lines are counted from 1.
    pub line: usize,
    pub first_command: usize,
    pub asked: Asked,
}

pub fn late_directives(script: &str) -> Vec<LateDirective> {
    let lines: Vec<&str> = script.lines().collect();
    let Some(first_command) = lines.iter().position(|line| is_a_command(line)) else {
        return Vec::new();
    };
    if !lines[first_command..]
        .iter()
        .any(|line| line.starts_with(MARK))
    {
        return Vec::new();
    }
    // A line in a here-document or in quotes is text for another script.
    let comments = syntax::lines_with_comments(script).unwrap_or_default();
    let mut late = Vec::new();
    for place in comments {
        if place > first_command
            && let Some(directive) = lines.get(place).and_then(|line| line.strip_prefix(MARK))
        {
            late.push(LateDirective {
                line: place + 1,
                first_command: first_command + 1,
                asked: Asked::among(&words_of(directive)),
            });
        }
    }
    late
}

/// What a job has got on its first node. What is not known is never found lacking.
#[derive(Debug, Default)]
pub struct Granted {
    pub memory: Option<u64>,
    pub time: Option<Duration>,
    pub cpus: Option<u32>,
    pub has_one_node: bool,
    pub gpus: Option<u32>,
}

/// Something that a line asks for and that the job has not got.
pub struct Lack {
    pub resource: Resource,
    asked: String,
    got: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Memory,
    Time,
    Cpus,
    Gpus,
}

impl LateDirective {
    pub fn lacks(&self, granted: &Granted) -> Vec<Lack> {
        let lacks = [
            self.lacking_memory(granted),
            self.lacking_time(granted),
            self.lacking_cpus(granted),
            self.lacking_gpus(granted),
        ];
        lacks.into_iter().flatten().collect()
    }

    fn lacking_memory(&self, granted: &Granted) -> Option<Lack> {
        let request = self.asked.memory?;
        let units = match request.per {
            Per::Node => 1,
            Per::Cpu => granted.cpus?,
            Per::Gpu => granted.gpus?.max(1),
        };
        let memory = granted.memory?;
        if request.bytes.saturating_mul(units.into()) <= memory {
            return None;
        }
        Some(Lack {
            resource: Resource::Memory,
            asked: request.to_string(),
            got: Bytes(memory).to_string(),
        })
    }

    fn lacking_time(&self, granted: &Granted) -> Option<Lack> {
        let asked = self.asked.time?;
        let got = granted.time?;
        // Slurm counts a limit in whole minutes.
        if asked.as_secs().div_ceil(60) <= got.as_secs().div_ceil(60) {
            return None;
        }
        Some(Lack {
            resource: Resource::Time,
            asked: format!("a time limit of {}", span(asked)),
            got: span(got),
        })
    }

    fn lacking_cpus(&self, granted: &Granted) -> Option<Lack> {
        let mut tasks = self.asked.tasks_per_node;
        if granted.has_one_node {
            tasks = tasks.max(self.asked.tasks);
        }
        let cpus_per_task = self.asked.cpus_per_task.unwrap_or(1);
        let asked = cpus_per_task.saturating_mul(tasks.unwrap_or(1));
        let got = granted.cpus?;
        if asked <= got {
            return None;
        }
        Some(Lack {
            resource: Resource::Cpus,
            asked: count(asked, "CPU"),
            got: count(got, "CPU"),
        })
    }

    fn lacking_gpus(&self, granted: &Granted) -> Option<Lack> {
        let asked = self.asked.gpus?;
        let got = granted.gpus?;
        if asked <= got {
            return None;
        }
        Some(Lack {
            resource: Resource::Gpus,
            asked: count(asked, "GPU"),
            got: count(got, "GPU"),
        })
    }

    pub fn finding(&self, lack: &Lack) -> Finding {
        let Self {
            line,
            first_command,
            ..
        } = self;
        let message = format!(
            "the #SBATCH in line {line} of the script was ignored: it asks for {}, and the job has {}",
            excerpt(&lack.asked),
            lack.got
        );
        Finding::warn(Id::SbatchIgnored, Owner::Job, message)
            .cause(format!(
                "sbatch stops reading at the first command, which is in line {first_command}"
            ))
            .fix(format!("move all #SBATCH lines above line {first_command}"))
            .figure("line", *line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use protocol::finding::GIB;

    fn lacking(script: &str) -> Vec<(usize, Resource)> {
        let granted = Granted {
            memory: Some(GIB),
            time: Some(Duration::from_secs(3600)),
            cpus: Some(2),
            has_one_node: true,
            gpus: Some(0),
        };
        let mut found = Vec::new();
        for late in late_directives(script) {
            found.extend(
                late.lacks(&granted)
                    .iter()
                    .map(|lack| (late.line, lack.resource)),
            );
        }
        found
    }

    #[test]
    fn a_late_line_counts_if_it_asks_for_more_than_the_job_got() {
        for (options, resource) in [
            ("--mem=1500M", Resource::Memory),
            ("--mem-per-cpu 600 # each", Resource::Memory),
            ("-t 1-0", Resource::Time),
            ("-J 'a b' --time=01:01:00\r", Resource::Time),
            ("-c4", Resource::Cpus),
            ("-n 2 --cpus-per-task 2", Resource::Cpus),
            ("--gres=nic,gpu:a100", Resource::Gpus),
            ("-G 2", Resource::Gpus),
        ] {
            let script = format!("#!/bin/sh\n\nset -e # first\n#SBATCH {options}\n./run\n");
            assert_eq!(lacking(&script), [(4, resource)], "{options}");
        }
    }

    #[test]
    fn other_lines_are_left_alone() {
        for script in [
            "#!/bin/sh\n  # note\n\n#SBATCH --mem=9G\n./run",
            "set -e\n#SBATCH --mem=1G -t 60 -c2 -J name --gpus=0 --time-min=900",
            "set -e\n##SBATCH --mem=9G\n# SBATCH --mem=9G",
            "sbatch <<-'END'\n#!/bin/sh\n#SBATCH --mem=9G\nEND\n",
            "echo \"#!/bin/sh\n#SBATCH --mem=9G\n\" > next.sh",
            "x=$(cat <<END\n#SBATCH --mem=9G\nEND\n)",
        ] {
            assert_eq!(lacking(script), [], "{script}");
        }
    }
}
