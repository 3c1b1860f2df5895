//! A cause that lies in the job's own script: a limit that it has set, or a request that sbatch has never read.

use super::ulimit::ulimit_in;
use crate::cause::Cause;
use crate::record::Record;
use crate::state::State;
use checks::workload::sbatch::{self, Asked, Granted, Resource};
use protocol::finding::Id;
use std::time::Duration;

/// Returns a cause that goes deeper than `cause`, if the script has one.
pub fn behind(cause: &Cause, job: &Record) -> Option<Cause> {
    if cause.id == Some(Id::AllocationFailed) {
        return own_limit(job);
    }
    let lacking = match cause.id {
        Some(Id::OomKill | Id::MemoryThrashing) => Resource::Memory,
        None if job.outcome.state == State::Timeout => Resource::Time,
        _ => return None,
    };
    let mut deeper = ignored_directive(job, Some(lacking))?;
    deeper
        .details
        .push(format!("as a result, {}", cause.message));
    Some(deeper)
}

fn own_limit(job: &Record) -> Option<Cause> {
    let command = ulimit_in(job.script_text.as_deref()?)?;
    let message = format!(
        "an allocation failed, and the script limits each process's memory with `{command}`"
    );
    let fix =
        "take that `ulimit` out of the script; Slurm already holds the job to what it asked for";
    Some(Cause::with_fix(message, fix).known_as(Id::AddressSpaceLow))
}

/// Returns the first ignored line that asks for more of `wanted`, or of anything, than the job has got.
pub fn ignored_directive(job: &Record, wanted: Option<Resource>) -> Option<Cause> {
    let granted = granted(job);
    let typed = Asked::among(&job.typed_options());
    for late in sbatch::late_directives(job.script_text.as_deref()?) {
        let mut lacks = late.lacks(&granted);
        // The command line would override the line wherever it stood.
        lacks.retain(|lack| !typed.names(lack.resource));
        let Some(lack) = lacks
            .iter()
            .find(|lack| wanted.is_none_or(|wanted| wanted == lack.resource))
        else {
            continue;
        };
        let finding = late.finding(lack);
        let cause = Cause {
            level: finding.level,
            details: Vec::from_iter(finding.cause),
            ..Cause::with_fix(finding.message, &finding.fix?)
        };
        return Some(cause.known_as(finding.id));
    }
    None
}

fn granted(job: &Record) -> Granted {
    let given = &job.allocated;
    let if_known = |count: u32| Some(count).filter(|count| *count > 0);
    let mut gpus = if_known(given.gpus.div_ceil(given.nodes.max(1)));
    // Many sites do not record GPUs, but a job that has asked for none has none.
    if job.has_started() && Asked::among(&job.sbatch_options()).gpus.is_none() {
        gpus.get_or_insert(0);
    }
    Granted {
        memory: job.memory_limit(),
        time: job.time_limit.map(Duration::from_secs),
        cpus: if_known(given.cpus_per_node()),
        has_one_node: given.nodes == 1,
        gpus,
    }
}
