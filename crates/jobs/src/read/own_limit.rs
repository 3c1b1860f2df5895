//! Looks for a `ulimit -v` that the job's own script has set.
//!
//! It is no fault in itself, and is named only after an allocation has failed.

use super::command::ask;
use crate::evidence::OwnLimit;
use crate::record::Record;
use crate::state::State;
use checks::files::Root;
use protocol::finding::text::excerpt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// Python, C++, C, Fortran, R, Rust and Java say this when they get no more memory. It is in lower case here.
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
const COMMAND_SEPARATORS: [char; 7] = [';', '&', '|', '(', ')', '\'', '"'];

pub fn find(job: &Record, outputs: &[PathBuf]) -> Option<OwnLimit> {
    if job.outcome.state != State::Failed {
        return None;
    }
    let error = outputs
        .iter()
        .find_map(|path| failed_allocation(&end_of(path)?))?;
    let command = ulimit_in(&script_of(job)?)?;
    Some(OwnLimit { command, error })
}

fn end_of(path: &Path) -> Option<String> {
    let (file, metadata) = Root::host().open(path).ok()?;
    let mut bytes = vec![0; metadata.size().min(MOST_BYTES_READ) as usize];
    let offset = metadata.size().saturating_sub(MOST_BYTES_READ);
    file.read_exact_at(&mut bytes, offset).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn failed_allocation(output: &str) -> Option<String> {
    let line = output
        .lines()
        .rfind(|line| tells_of_a_failed_allocation(line))?;
    Some(excerpt(line.trim()))
}

fn tells_of_a_failed_allocation(line: &str) -> bool {
    let line = line.to_lowercase();
    FAILED_ALLOCATIONS.iter().any(|words| line.contains(words))
}

/// slurmctld has the script as it ran. Once it has forgotten the job, the file or the `--wrap` is all that is left.
fn script_of(job: &Record) -> Option<String> {
    if let Ok(script) = ask("scontrol", ["write", "batch_script", &job.number, "-"])
        && script.starts_with("#!")
    {
        return Some(script);
    }
    if let Some((_, wrapped)) = job.submit_line.split_once("--wrap") {
        return Some(wrapped.trim_start_matches('=').into());
    }
    for word in job.submit_line.split(' ').skip(1) {
        if let Some(text) = end_of(&Path::new(&job.work_dir).join(word))
            && text.starts_with("#!")
        {
            return Some(text);
        }
    }
    None
}

/// Returns the last command that gives the address space or the data segment a finite size.
fn ulimit_in(script: &str) -> Option<String> {
    let code = script
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    let mut found = None;
    for command in code.flat_map(|line| line.split(COMMAND_SEPARATORS)) {
        let Some(start) = command.find("ulimit ") else {
            continue;
        };
        let words: Vec<&str> = command[start..].split_whitespace().collect();
        match last_memory_limit(&words) {
            Some("unlimited" | "hard") => found = None,
            Some(_) => found = Some(excerpt(&words.join(" "))),
            None => {}
        }
    }
    found
}

/// Returns the value of the last `-v` or `-d` among the words of a `ulimit` command.
fn last_memory_limit<'a>(words: &[&'a str]) -> Option<&'a str> {
    for pair in words.windows(2).rev() {
        if let [option, value] = pair
            && option.starts_with('-')
            && option.ends_with(['v', 'd'])
        {
            return Some(value);
        }
    }
    None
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
