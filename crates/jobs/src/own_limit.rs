//! A `ulimit -v` that the job's own script has set. It is no fault in itself, and is named only after an allocation has failed.

use crate::job_history::Cause;
use crate::record::Record;
use crate::slurm::ask;
use checks::files::Root;
use protocol::finding::Id;
use protocol::finding::text::excerpt;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// What Python, C++, C, Fortran, R, Rust and Java say when they get no more memory, in lower case.
const FAILED_ALLOCATIONS: [&str; 9] = [
    "memoryerror",
    "bad_alloc",
    "cannot allocate",
    "could not allocate",
    "failed to allocate",
    "memory exhausted",
    "memory allocation of",
    "allocation would exceed",
    "could not reserve enough space",
];
const MOST_BYTES_READ: u64 = 64 << 10;

pub fn cause(job: &Record, outputs: &[impl AsRef<Path>]) -> Option<Cause> {
    if job.outcome.state != "FAILED" {
        return None;
    }
    let error = outputs
        .iter()
        .find_map(|path| failed_allocation(&end_of(path.as_ref())?))?;
    let ulimit = ulimit_in(&script_of(job))?;
    let message = format!(
        "an allocation failed, and the script limits each process's memory with `{ulimit}`"
    );
    let fix =
        "take that `ulimit` out of the script; Slurm already holds the job to what it asked for";
    Some(Cause {
        id: Some(Id::AddressSpaceLow),
        details: vec![error],
        ..Cause::plain(message, fix.to_owned())
    })
}

fn end_of(path: &Path) -> Option<String> {
    let (file, metadata) = Root::host().open(path).ok()?;
    let mut bytes = vec![0; metadata.size().min(MOST_BYTES_READ) as usize];
    file.read_exact_at(&mut bytes, metadata.size().saturating_sub(MOST_BYTES_READ))
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn failed_allocation(output: &str) -> Option<String> {
    let has_failed = |line: &&str| {
        FAILED_ALLOCATIONS
            .iter()
            .any(|words| line.to_lowercase().contains(words))
    };
    output
        .lines()
        .rfind(has_failed)
        .map(|line| excerpt(line.trim()))
}

/// slurmctld has the script as it ran. Once it has forgotten the job, the file or the `--wrap` is all that is left.
fn script_of(job: &Record) -> String {
    if let Ok(script) = ask("scontrol", ["write", "batch_script", &job.number, "-"])
        && script.starts_with("#!")
    {
        return script;
    }
    if let Some((_, wrapped)) = job.submit_line.split_once("--wrap") {
        return wrapped.trim_start_matches('=').into();
    }
    let files = job
        .submit_line
        .split(' ')
        .skip(1)
        .filter_map(|word| end_of(&Path::new(&job.work_dir).join(word)));
    files
        .into_iter()
        .find(|text| text.starts_with("#!"))
        .unwrap_or_default()
}

/// Returns the last command that gives the address space or the data segment a finite size.
fn ulimit_in(script: &str) -> Option<String> {
    let code = script
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    let commands = code.flat_map(|line| line.split([';', '&', '|', '(', ')', '\'', '"']));
    let mut found = None;
    for command in commands {
        let Some(start) = command.find("ulimit ") else {
            continue;
        };
        let words: Vec<&str> = command[start..].split_whitespace().collect();
        for pair in words.windows(2) {
            if pair[0].starts_with('-') && pair[0].ends_with(['v', 'd']) {
                let is_finite = !["unlimited", "hard"].contains(&pair[1]);
                found = is_finite.then(|| excerpt(&words.join(" ")));
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finite_limit_on_memory_that_still_holds_is_named() {
        assert_eq!(
            ulimit_in("cd x; ulimit -Sv 4000 && ./a").as_deref(),
            Some("ulimit -Sv 4000")
        );
        for script in [
            "ulimit -s 8192",
            "ulimit -v",
            "# ulimit -v 9",
            "ulimit -v 9\nulimit -v unlimited",
        ] {
            assert_eq!(ulimit_in(script), None, "{script}");
        }
    }
}
