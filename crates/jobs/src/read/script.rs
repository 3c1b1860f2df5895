//! Finds the script that a job has run.

use super::command::ask;
use super::slurm::Slurm;
use crate::record::Record;
use checks::files::Root;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

const LONGEST_SCRIPT: u64 = 256 << 10;
/// The script is one of the first words of a command line, and each costs a look at a file.
const MOST_WORDS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    AsItRan,
    /// For the next run, a file that has been edited since is as good.
    Any,
}

/// Gives each of `jobs` the script of the first. They must all have been submitted together.
pub fn add_to(jobs: &mut [Record], slurm: &Slurm, version: Version) {
    let Some(first) = jobs.first() else {
        return;
    };
    let file = file_of(first);
    let path = match &file {
        Some(file) if first.script.is_empty() => file.word.clone(),
        _ => first.script.clone(),
    };
    let usable = file.filter(|file| !file.was_edited || version == Version::Any);
    let text = as_it_ran(first, slurm).or(usable.map(|file| file.text));
    let text: Option<Arc<str>> = text.or_else(|| wrapped(first)).map(Arc::from);
    for job in jobs {
        job.script.clone_from(&path);
        job.script_text.clone_from(&text);
    }
}

/// slurmctld has the script for a few minutes after the job's end, and some sites keep it in slurmdbd.
fn as_it_ran(job: &Record, slurm: &Slurm) -> Option<String> {
    if job.is_forgotten || (job.has_started() && !job.is_batch) {
        return None;
    }
    let answer = |command, arguments: &[&str]| {
        let arguments: Vec<String> = arguments.iter().map(|word| word.to_string()).collect();
        let text = ask(command, slurm.with_cluster(&arguments)).ok()?;
        // sacct puts a heading in front.
        let script = &text[text.find("#!")?..];
        if script.len() as u64 > LONGEST_SCRIPT {
            return None;
        }
        Some(script.to_owned())
    };
    answer("scontrol", &["write", "batch_script", &job.number, "-"])
        .or_else(|| answer("sacct", &["--batch-script", "--jobs", &job.number]))
}

struct ScriptFile {
    /// This word of the command line names it.
    word: String,
    text: String,
    /// It has been edited since the job started.
    was_edited: bool,
}

fn file_of(job: &Record) -> Option<ScriptFile> {
    let words = job.submit_line.split(' ').skip(1).take(MOST_WORDS);
    let mut names = words.take_while(|word| !word.starts_with("--wrap"));
    names.find_map(|word| script_named(word, job))
}

fn script_named(word: &str, job: &Record) -> Option<ScriptFile> {
    let (file, metadata) = Root::host().open(job.path_of(word)).ok()?;
    if metadata.size() > LONGEST_SCRIPT {
        return None;
    }
    let mut bytes = Vec::new();
    (&file).take(LONGEST_SCRIPT).read_to_end(&mut bytes).ok()?;
    if !bytes.starts_with(b"#!") {
        return None;
    }
    let edited = file.metadata().ok()?.mtime().unsigned_abs();
    Some(ScriptFile {
        word: word.into(),
        text: String::from_utf8_lossy(&bytes).into_owned(),
        was_edited: job.start.is_some_and(|start| edited > start),
    })
}

fn wrapped(job: &Record) -> Option<String> {
    let (_, command) = job.submit_line.split_once(" --wrap")?;
    Some(command.trim_start_matches(['=', ' ']).into())
}
