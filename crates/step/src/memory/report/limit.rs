//! The lines of a kill's report that say which limit was reached, and what filled it.

use crate::facts::Step;
use crate::memory::kill::{Details, Scope};
use crate::prelude::*;
use protocol::finding::text::list;
use protocol::finding::{Bytes, Finding, MIB};

const THE_DEFAULT: &str = "the site's default, since the job named no memory";

/// One use of the memory.
struct Part<'a> {
    /// Its name in the log.
    figure: &'static str,
    bytes: u64,
    /// Its name for the user.
    words: &'a str,
}

/// Adds these lines and their figures to `report`, if the scope of the kill is known.
pub fn add(step: &Step, details: &Details, report: &mut Finding) {
    let Some(scope) = details.scope else {
        return;
    };
    report.add_figure("scope", name_in_the_log(scope, details));
    let mut line = String::from("limit: ");
    if let Some(limit) = details.limit {
        report.add_figure("limit", limit);
        line += &format!("{}, ", Bytes(limit));
    }
    line += &whose_limit(step, scope, details);

    let files = words_for_files(details);
    let mut notable = Vec::new();
    for part in parts(details, &files) {
        report.add_figure(part.figure, part.bytes);
        if is_notable(part.bytes, details) {
            notable.push(format!("{} {}", Bytes(part.bytes), part.words));
        }
    }
    if !notable.is_empty() {
        let caveat = match details.usage {
            Some(_) => "",
            None => ", among other things",
        };
        line += &format!("; in use{caveat}: {}", list(notable));
    }
    report.details.push(line);
    add_share_of_other_steps(details, report);
}

fn name_in_the_log(scope: Scope, details: &Details) -> &'static str {
    match scope {
        Scope::Step if details.was_lowered => "job",
        Scope::Step => "step",
        Scope::Job => "job",
        Scope::Inner => "inner",
        Scope::Ancestor => "ancestor",
        Scope::Cap => "cap",
        Scope::Numa => "numa",
        Scope::Node => "node",
    }
}

fn whose_limit(step: &Step, scope: Scope, details: &Details) -> String {
    let option = match details.request(step) {
        Some(request) => request.per.option(),
        None => "--mem",
    };
    let is_the_default = step
        .ceiling
        .is_some_and(|ceiling| ceiling.is_default_request);
    match scope {
        Scope::Job | Scope::Step if details.was_lowered => {
            "the job's own limit, which was lowered while it ran".into()
        }
        Scope::Step if is_the_default && step.step_request.is_none() => THE_DEFAULT.into(),
        Scope::Step => format!("the step's {option}"),
        Scope::Job if is_the_default => THE_DEFAULT.into(),
        Scope::Job => format!("the job's {option}"),
        Scope::Inner => "set on a cgroup inside the step, such as a container's".into(),
        Scope::Ancestor => "which the site has set for all jobs on the node together".into(),
        Scope::Cap => format!(
            "the site's cap (MaxRAMPercent or AllowedRAMSpace), although the job has {}",
            Bytes(step.job_memory)
        ),
        Scope::Numa => {
            "the job did not reach its own limit; the NUMA nodes that it is bound to ran out of memory"
                .into()
        }
        Scope::Node => "the job did not reach its own limit; the node ran out of memory".into(),
    }
}

fn words_for_files(details: &Details) -> String {
    if details.is_shared_memory() {
        return "shared memory that processes have mapped".into();
    }
    format!("files in {}", details.place_of_files())
}

fn parts<'a>(details: &Details, files: &'a str) -> Vec<Part<'a>> {
    let part = |figure, bytes, words| Part {
        figure,
        bytes,
        words,
    };
    if let Some(usage) = details.usage {
        let cache = usage.file.saturating_sub(usage.shmem);
        return vec![
            part("anon", usage.anon, "process memory"),
            part("shmem", usage.shmem, files),
            part("cache", cache, "file cache"),
            part("kernel", usage.kernel, "kernel memory"),
            part("sockets", usage.sockets, "socket buffers"),
        ];
    }
    // Without the kernel's own figures, only the files are known, since they outlast the kill.
    match details.tmpfs {
        Some(bytes) => vec![part("shmem", bytes, files)],
        None => Vec::new(),
    }
}

fn add_share_of_other_steps(details: &Details, report: &mut Finding) {
    if let Some(limit) = details.limit
        && details.of_other_steps >= (limit / 10).max(16 * MIB)
    {
        report.details.push(format!(
            "other steps of the job hold {} of that, since all its steps share the limit",
            Bytes(details.of_other_steps)
        ));
    }
    if is_notable(details.leftover, details) {
        report.details.push(format!(
            "of those files, {} come from earlier or other steps of the job",
            Bytes(details.leftover)
        ));
        report.add_figure("leftover", details.leftover);
    }
}

fn is_notable(bytes: u64, details: &Details) -> bool {
    let least = (details.limit.unwrap_or(0) / 20).max(MIB);
    bytes >= least
}
