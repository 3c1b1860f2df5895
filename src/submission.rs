//! In sbatch, as the user: what its arguments and its script say that bears on a requeue. SPANK shows neither.

use protocol::finding::Bytes;
use protocol::memory::MemoryRequest;
use std::fs::File;
use std::io::Read;

const LONGEST_HEADER: u64 = 64 << 10;

/// A script on standard input is not seen here. What is missed is told at the kill.
pub struct Submission<'a> {
    arguments: &'a [String],
    script: Option<String>,
    /// sbatch's options from the script, from the variables and from the arguments. Later ones win.
    options: Vec<String>,
}

impl<'a> Submission<'a> {
    /// Returns `None` unless `command_line` is sbatch's.
    pub fn of(command_line: &'a [String]) -> Option<Self> {
        const VARIABLES: [(&str, &str); 6] = [
            ("SBATCH_MEM_PER_NODE", "--mem"),
            ("SBATCH_MEM_PER_CPU", "--mem-per-cpu"),
            ("SBATCH_MEM_PER_GPU", "--mem-per-gpu"),
            ("SBATCH_NO_REQUEUE", "--no-requeue"),
            ("SBATCH_REQUEUE", "--requeue"),
            ("SBATCH_PARTITION", "--partition"),
        ];
        let (command, arguments) = command_line.split_first()?;
        if command.ends_with("srun") || command.ends_with("salloc") {
            return None;
        }
        let mut script = None;
        let mut own_arguments = arguments;
        // The words after the script are the script's own.
        for (place, word) in arguments.iter().enumerate() {
            script = header_of(word);
            if script.is_some() {
                own_arguments = &arguments[..place];
                break;
            }
        }
        let mut options: Vec<String> = options_in(script.as_deref().unwrap_or_default()).collect();
        for (variable, option) in VARIABLES {
            if let Ok(value) = std::env::var(variable) {
                options.push(format!("{option}={value}"));
            }
        }
        options.extend_from_slice(own_arguments);
        Some(Self {
            arguments,
            script,
            options,
        })
    }

    pub fn obstacle_to_oom_requeue(&self, most: u64, requeues_by_default: bool) -> Option<String> {
        // A wrong guess at where the options end must not reject a job, and nor must another cluster's setting.
        let has = |start: &str| self.arguments.iter().any(|word| word.starts_with(start));
        let is_elsewhere =
            has("-M") || has("--cluster") || std::env::var_os("SBATCH_CLUSTERS").is_some();
        let has_seen_all_options = self.script.is_some() || has("--wrap");
        let needs_requeue =
            !requeues_by_default && has_seen_all_options && !has("--req") && !is_elsewhere;
        obstacle(&self.options, most, needs_requeue)
    }

    pub fn several_partitions(&self) -> Option<String> {
        last_partition_option(&self.options)
            .filter(|list| list.contains(','))
            .map(String::from)
    }

    pub fn has_an_srun_that_requeues(&self) -> bool {
        let requeues =
            |text: &String| text.contains("--preflight-requeue") || text.contains("--oom-requeue");
        self.arguments.iter().chain(&self.script).any(requeues)
    }
}

/// For `--oom-requeue` as an option of srun or salloc.
pub fn obstacle_outside_sbatch(in_srun: bool) -> Option<String> {
    if in_srun && std::env::var_os("SLURM_JOB_ID").is_some() {
        return None;
    }
    Some("only a batch job can be requeued, so give this option to sbatch".into())
}

fn last_partition_option(words: &[String]) -> Option<&str> {
    let mut found = None;
    for (place, word) in words.iter().enumerate() {
        if word == "-p" || word == "--partition" {
            found = words.get(place + 1).map(String::as_str);
        } else if let Some(list) = word
            .strip_prefix("--partition=")
            .or(word.strip_prefix("-p"))
        {
            found = Some(list);
        }
    }
    found
}

fn header_of(path: &str) -> Option<String> {
    // Reading a pipe would take the script away from sbatch.
    std::fs::metadata(path).ok().filter(|file| file.is_file())?;
    let mut bytes = Vec::new();
    File::open(path)
        .ok()?
        .take(LONGEST_HEADER)
        .read_to_end(&mut bytes)
        .ok()?;
    bytes
        .starts_with(b"#!")
        .then(|| String::from_utf8_lossy(&bytes).into_owned())
}

/// sbatch reads no further than the first command.
fn options_in(script: &str) -> impl Iterator<Item = String> {
    let header = script
        .lines()
        .take_while(|line| line.trim().is_empty() || line.trim_start().starts_with('#'));
    let lines = header.filter_map(|line| line.strip_prefix("#SBATCH")?.split('#').next());
    // Quoted text with spaces is a comment or a name.
    let unquoted = |line: &str| {
        let parts = line
            .split(['"', '\''])
            .enumerate()
            .filter(|(at, part)| at % 2 == 0 || !part.contains(' '));
        parts.map(|(_, part)| part).collect::<String>()
    };
    lines.flat_map(move |line| {
        unquoted(line)
            .split_whitespace()
            .map(String::from)
            .collect::<Vec<_>>()
    })
}

/// Later words win.
fn obstacle(words: &[String], most: u64, needs_requeue: bool) -> Option<String> {
    let requeue = words
        .iter()
        .rfind(|word| word.starts_with("--req") || word.starts_with("--no-requeue"));
    match MemoryRequest::among(words) {
        _ if requeue.is_some_and(|word| word.starts_with("--no-")) => {
            Some("it cannot work with --no-requeue".into())
        }
        _ if needs_requeue && requeue.is_none() => {
            Some("add --requeue, since this site has JobRequeue=0".into())
        }
        _ if words.iter().any(|word| word == ":" || word == "hetjob") => {
            Some("a heterogeneous job cannot be requeued with more memory".into())
        }
        Some(request) if request.bytes == 0 => Some(format!(
            "{} 0 already asks for all the memory of each node",
            request.per.option()
        )),
        Some(request) if request.bytes >= most => Some(format!(
            "{} must be larger than {request}; give the most that the job may get, as in --oom-requeue={}",
            Bytes(most),
            Bytes(request.bytes.saturating_mul(4)).slurm_syntax()
        )),
        _ => None,
    }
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
        let is_rejected = |script: &str| {
            obstacle(&options_in(script).collect::<Vec<_>>(), 1 << 30, false).is_some()
        };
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
