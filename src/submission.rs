//! In sbatch, as the user: what its arguments and its script say against `--oom-requeue`. SPANK shows neither.

use protocol::finding::Bytes;
use protocol::memory::MemoryRequest;
use std::fs::File;
use std::io::Read;

const LONGEST_HEADER: u64 = 64 << 10;

/// What is missed here, as in a script on standard input, is told at the kill.
pub fn obstacle_to_oom_requeue(arguments: &[String], most: u64, requeues_by_default: bool) -> Option<String> {
    let (command, arguments) = arguments.split_first()?;
    if command.ends_with("salloc") || command.ends_with("srun") && std::env::var_os("SLURM_JOB_ID").is_none()
    {
        return Some("only a batch job can be requeued, so give this option to sbatch".into());
    }
    let script = arguments.iter().enumerate().find_map(|(at, word)| Some((at, header_of(word)?)));
    // A wrong guess at where the options end must not reject a job, and nor must another cluster's setting.
    let has = |start: &str| arguments.iter().any(|word| word.starts_with(start));
    let is_elsewhere = has("-M") || has("--cluster") || std::env::var_os("SBATCH_CLUSTERS").is_some();
    let needs_requeue =
        !requeues_by_default && (script.is_some() || has("--wrap")) && !has("--req") && !is_elsewhere;
    let (end, header) = script.unwrap_or((arguments.len(), String::new()));
    let from_variable = |(name, option)| Some(format!("{option}={}", std::env::var(name).ok()?));
    let variables = [
        ("SBATCH_MEM_PER_NODE", "--mem"),
        ("SBATCH_MEM_PER_CPU", "--mem-per-cpu"),
        ("SBATCH_MEM_PER_GPU", "--mem-per-gpu"),
        ("SBATCH_NO_REQUEUE", "--no-requeue"),
        ("SBATCH_REQUEUE", "--requeue"),
    ];
    let words = options_in(&header).chain(variables.into_iter().filter_map(from_variable));
    let words: Vec<_> = words.chain(arguments[..end].iter().cloned()).collect();
    obstacle(&words, most, needs_requeue).filter(|_| command.ends_with("sbatch"))
}

fn header_of(path: &str) -> Option<String> {
    // Reading a pipe would take the script away from sbatch.
    std::fs::metadata(path).ok().filter(|file| file.is_file())?;
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(LONGEST_HEADER).read_to_end(&mut bytes).ok()?;
    bytes.starts_with(b"#!").then(|| String::from_utf8_lossy(&bytes).into_owned())
}

/// sbatch reads no further than the first command.
fn options_in(script: &str) -> impl Iterator<Item = String> {
    let header =
        script.lines().take_while(|line| line.trim().is_empty() || line.trim_start().starts_with('#'));
    let lines = header.filter_map(|line| line.strip_prefix("#SBATCH")?.split('#').next());
    // Quoted text with spaces is a comment or a name.
    let unquoted = |line: &str| {
        let parts =
            line.split(['"', '\'']).enumerate().filter(|(at, part)| at % 2 == 0 || !part.contains(' '));
        parts.map(|(_, part)| part).collect::<String>()
    };
    lines.flat_map(move |line| unquoted(line).split_whitespace().map(String::from).collect::<Vec<_>>())
}

/// Later words win.
fn obstacle(words: &[String], most: u64, needs_requeue: bool) -> Option<String> {
    let requeue = words.iter().rfind(|word| word.starts_with("--req") || word.starts_with("--no-requeue"));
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
        Some(request) if request.bytes == 0 => {
            Some(format!("{} 0 already asks for all the memory of each node", request.per.option()))
        }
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
    fn only_what_sbatch_itself_will_read_is_an_obstacle() {
        let is_rejected =
            |script: &str| obstacle(&options_in(script).collect::<Vec<_>>(), 1 << 30, false).is_some();
        for lines in [
            "--mem=1G",
            "--mem 2g\r",
            "--mem='0'",
            "--no-requeue",
            "-n1\n\n#SBATCH hetjob",
            "--mem-per-cpu=4G",
        ] {
            assert!(is_rejected(&format!("#!/bin/sh\n#SBATCH {lines}\n")), "{lines}");
        }
        for lines in [
            "--mem=1023",
            "--comment='a : b --mem=4G'",
            "--mem=1M # --mem=4G",
            "--no-requeue --requeue",
            "-n1\ndate\n#SBATCH --mem=4G",
            "-n1\n##SBATCH --mem=4G",
        ] {
            assert!(!is_rejected(&format!("#!/bin/sh\n#SBATCH {lines}\n")), "{lines}");
        }
    }
}
