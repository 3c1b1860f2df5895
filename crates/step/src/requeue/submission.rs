//! What sbatch's arguments and its script say that bears on a requeue. SPANK shows neither.

use crate::prelude::*;
use protocol::finding::Bytes;
use protocol::memory::MemoryRequest;

/// Each of sbatch's variables that matter here, with the option that it stands for.
const VARIABLES: [(&str, &str); 6] = [
    ("SBATCH_MEM_PER_NODE", "--mem"),
    ("SBATCH_MEM_PER_CPU", "--mem-per-cpu"),
    ("SBATCH_MEM_PER_GPU", "--mem-per-gpu"),
    ("SBATCH_NO_REQUEUE", "--no-requeue"),
    ("SBATCH_REQUEUE", "--requeue"),
    ("SBATCH_PARTITION", "--partition"),
];

/// Why `--oom-requeue` cannot work for a job.
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("only a batch job can be requeued, so give this option to sbatch")]
    NotABatchJob,
    #[error("it cannot work with --no-requeue")]
    NoRequeue,
    #[error("add --requeue, since this site has JobRequeue=0")]
    NeedsRequeue,
    #[error("a heterogeneous job cannot be requeued with more memory")]
    Heterogeneous,
    #[error("{} 0 already asks for all the memory of each node", .0.per.option())]
    HasWholeNodes(MemoryRequest),
    #[error(
        "{} must be larger than {request}; give the most that the job may get, as in --oom-requeue={}",
        Bytes(*.most),
        Bytes(.request.bytes.saturating_mul(4)).slurm_syntax()
    )]
    NoRoomToGrow { most: u64, request: MemoryRequest },
}

/// A script on standard input is not seen here. What is missed is told at the kill.
pub struct Submission<'a> {
    arguments: &'a [String],
    script: Option<String>,
    /// These are sbatch's options from the script, from the variables and from the arguments. Later ones win.
    options: Vec<String>,
    is_for_another_cluster: bool,
}

impl<'a> Submission<'a> {
    /// Returns `None` unless `command_line` is sbatch's. `script_at` returns the start of a file that is a script.
    pub fn of(
        command_line: &'a [String],
        script_at: impl Fn(&str) -> Option<String>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Option<Self> {
        let (command, arguments) = command_line.split_first()?;
        if command.ends_with("srun") || command.ends_with("salloc") {
            return None;
        }
        let mut script = None;
        let mut own_arguments = arguments;
        // The words after the script are the script's own.
        for (place, word) in arguments.iter().enumerate() {
            script = script_at(word);
            if script.is_some() {
                own_arguments = &arguments[..place];
                break;
            }
        }
        let mut options = options_in(script.as_deref().unwrap_or_default());
        for (name, option) in VARIABLES {
            if let Some(value) = variable(name) {
                options.push(format!("{option}={value}"));
            }
        }
        options.extend_from_slice(own_arguments);
        let is_for_another_cluster = has_option(arguments, "-M")
            || has_option(arguments, "--cluster")
            || variable("SBATCH_CLUSTERS").is_some();
        Some(Self {
            arguments,
            script,
            options,
            is_for_another_cluster,
        })
    }

    pub fn obstacle_to_oom_requeue(
        &self,
        most: u64,
        requeues_by_default: bool,
    ) -> Option<Obstacle> {
        // A wrong guess at where the options end must not reject a job, and nor must another cluster's setting.
        let has_seen_all_options = self.script.is_some() || has_option(self.arguments, "--wrap");
        let needs_requeue = !requeues_by_default
            && has_seen_all_options
            && !has_option(self.arguments, "--req")
            && !self.is_for_another_cluster;
        obstacle(&self.options, most, needs_requeue)
    }

    pub fn several_partitions(&self) -> Option<&str> {
        last_partition_option(&self.options).filter(|list| list.contains(','))
    }

    pub fn has_an_srun_that_requeues(&self) -> bool {
        let mut texts = self.arguments.iter().chain(&self.script);
        texts.any(|text| text.contains("--preflight-requeue") || text.contains("--oom-requeue"))
    }
}

/// Slurm accepts any start of an option's name that is unique.
fn has_option(words: &[String], start: &str) -> bool {
    words.iter().any(|word| word.starts_with(start))
}

fn last_partition_option(words: &[String]) -> Option<&str> {
    let mut found = None;
    for (place, word) in words.iter().enumerate() {
        if word == "-p" || word == "--partition" {
            found = words.get(place + 1).map(String::as_str);
        } else if let Some(list) = word.strip_prefix("--partition=") {
            found = Some(list);
        } else if let Some(list) = word.strip_prefix("-p") {
            found = Some(list);
        }
    }
    found
}

fn options_in(script: &str) -> Vec<String> {
    let mut options = Vec::new();
    for line in script.lines() {
        // sbatch reads no further than the first command.
        if !line.trim().is_empty() && !line.trim_start().starts_with('#') {
            break;
        }
        if let Some(directive) = line.strip_prefix("#SBATCH") {
            let before_a_comment = directive.split('#').next().unwrap_or_default();
            let unquoted = without_quotes(before_a_comment);
            options.extend(unquoted.split_whitespace().map(String::from));
        }
    }
    options
}

/// Quoted text with spaces is a comment or a name, so it is left out.
fn without_quotes(line: &str) -> String {
    let mut kept = String::new();
    let mut is_quoted = false;
    for part in line.split(['"', '\'']) {
        if !(is_quoted && part.contains(' ')) {
            kept += part;
        }
        is_quoted = !is_quoted;
    }
    kept
}

/// Later words win.
fn obstacle(words: &[String], most: u64, needs_requeue: bool) -> Option<Obstacle> {
    let requeue_option = words
        .iter()
        .rfind(|word| word.starts_with("--req") || word.starts_with("--no-requeue"));
    if requeue_option.is_some_and(|word| word.starts_with("--no-")) {
        return Some(Obstacle::NoRequeue);
    }
    if needs_requeue && requeue_option.is_none() {
        return Some(Obstacle::NeedsRequeue);
    }
    if words.iter().any(|word| word == ":" || word == "hetjob") {
        return Some(Obstacle::Heterogeneous);
    }
    let request = MemoryRequest::among(words)?;
    if request.bytes == 0 {
        return Some(Obstacle::HasWholeNodes(request));
    }
    if request.bytes >= most {
        return Some(Obstacle::NoRoomToGrow { most, request });
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_partition_option_counts_in_each_of_its_forms() {
        for options in [
            "-p a,b",
            "-pa,b",
            "--partition a,b",
            "-p c --partition=a,b --parsable",
        ] {
            let words: Vec<_> = options.split(' ').map(String::from).collect();
            assert_eq!(last_partition_option(&words), Some("a,b"), "{options}");
        }
    }

    #[test]
    fn only_what_sbatch_itself_will_read_is_an_obstacle() {
        let is_rejected = |script: &str| obstacle(&options_in(script), 1 << 30, false).is_some();
        for lines in [
            "--mem=1G",
            "--mem 2g\r",
            "--mem='0'",
            "--no-requeue",
            "-n1\n\n#SBATCH hetjob",
            "--mem-per-cpu=4G",
        ] {
            assert!(
                is_rejected(&format!("#!/bin/sh\n#SBATCH {lines}\n")),
                "{lines}"
            );
        }
        for lines in [
            "--mem=1023",
            "--comment='a : b --mem=4G'",
            "--mem=1M # --mem=4G",
            "--no-requeue --requeue",
            "-n1\ndate\n#SBATCH --mem=4G",
            "-n1\n##SBATCH --mem=4G",
        ] {
            assert!(
                !is_rejected(&format!("#!/bin/sh\n#SBATCH {lines}\n")),
                "{lines}"
            );
        }
    }
}
