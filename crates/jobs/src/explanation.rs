//! Joins what Slurm and the output say about one job.

use crate::job_history::{self, Cause, History};
use crate::output_file::{self, Output};
use crate::record::Record;
use crate::{from_comment, from_state, own_limit};
use protocol::finding::text::printable;
use protocol::finding::{Bytes, Id};
use protocol::report::comment;
use serde::Serialize;
use std::path::Path;
use std::time::Instant;

const MOST_LATER_FINDINGS: usize = 3;

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub job: String,
    pub state: String,
    pub nodes: String,
    #[serde(skip)]
    pub headline: String,
    pub ended_badly: bool,
    pub cause: Option<Cause>,
    pub notes: Vec<String>,
    /// The file that our lines were looked for in.
    pub output: Option<String>,
}

/// What the job's output has of ours.
#[derive(Default)]
pub struct Evidence {
    latest: History,
    earlier: Option<History>,
    path: Option<String>,
    /// All of it was read, and it is this job's.
    is_whole: bool,
    own_limit: Option<Cause>,
    notes: Vec<String>,
}

impl Evidence {
    /// `chosen` takes the place of the paths in Slurm's record.
    pub fn read(job: &Record, chosen: Option<&Path>, until: Instant) -> Self {
        let paths = match chosen {
            Some(path) => vec![path.into()],
            None if job.outcome.nodes.is_empty() => return Self::default(),
            None if job.is_batch => output_file::paths(job),
            None => return Self::missing("it was no batch job, so Slurm has kept no output"),
        };
        let mut outputs: Vec<_> = paths
            .iter()
            .map(|path| output_file::read(path, job, until))
            .collect();
        let has_lines = outputs
            .iter()
            .position(|output| output.as_ref().is_ok_and(|output| !output.lines.is_empty()));
        match outputs.swap_remove(has_lines.unwrap_or(0)) {
            Ok(output) => {
                // After `srun app 2>&1`, both files have lines of ours. But only the error file tells runs apart.
                let other = outputs
                    .into_iter()
                    .flatten()
                    .find(|other| !other.lines.is_empty());
                let other = other
                    .filter(|_| job.restarts == 0)
                    .map(|other| Self::of(job, other, false));
                let evidence = other
                    .into_iter()
                    .fold(Self::of(job, output, chosen.is_some()), Self::with);
                // Each task of a large array would cost a call to Slurm.
                let has_time = Instant::now() < until;
                let own_limit = if has_time && evidence.is_whole {
                    own_limit::cause(job, &paths)
                } else {
                    None
                };
                Self {
                    own_limit,
                    ..evidence
                }
            }
            Err(error) if paths.iter().all(|path| path == Path::new("/dev/null")) => {
                Self::missing(&format!("its output went to {}", error.path.display()))
            }
            Err(error) => Self::missing(&format!(
                "its output cannot be read at {}: {}",
                error.path.display(),
                error.why
            )),
        }
    }

    fn with(mut self, mut other: Self) -> Self {
        if self.latest.findings.is_empty() && !other.latest.findings.is_empty() {
            self.path = other.path;
        }
        self.latest.findings.append(&mut other.latest.findings);
        self.latest.remarks.append(&mut other.latest.remarks);
        self.notes.append(&mut other.notes);
        Self {
            is_whole: self.is_whole && other.is_whole,
            ..self
        }
    }

    fn missing(why: &str) -> Self {
        Self {
            notes: vec![format!("{why}; if you have the output, add --output FILE")],
            ..Self::default()
        }
    }

    pub fn of(job: &Record, output: Output, was_chosen: bool) -> Self {
        let (path, mut runs) = (
            output.path.display().to_string(),
            job_history::runs(&output.lines),
        );
        let is_foreign = |step: &Option<String>| {
            step.as_ref()
                .is_some_and(|step| job.own_step(step).is_none())
        };
        let has_others = runs
            .iter()
            .any(|run| run.findings.iter().any(|finding| is_foreign(&finding.step)));
        let numbers: Vec<_> = path
            .split(|c: char| !c.is_ascii_digit())
            .filter_map(|digits| digits.parse::<u32>().ok())
            .collect();
        let names = |number: &str| number.parse().is_ok_and(|number| numbers.contains(&number));
        let is_named = job.array().map_or(names(&job.number), |(array, task)| {
            names(task) && names(array) || array != job.number && names(&job.number)
        });
        // Several jobs may share a file, and a later job may have taken it over.
        let is_own =
            is_named || !has_others && (was_chosen || output.is_untouched && job.array().is_none());
        for run in &mut runs {
            run.findings.retain(|finding| {
                !is_foreign(&finding.step)
                    && (finding.step.is_some() || is_own && job.has_one_of(&finding.nodes))
            });
            run.remarks
                .retain(|(step, _)| !is_foreign(step) && (is_own || step.is_some()));
        }
        let mut notes = Vec::new();
        notes.extend((!is_own || has_others).then(|| {
            format!(
                "other jobs may have written to {path}, so only lines that name this job were used"
            )
        }));
        notes.extend((output.unread_bytes > 0).then(|| {
            format!(
                "{} in the middle of {path} were not read",
                Bytes(output.unread_bytes)
            )
        }));
        Self {
            latest: runs.pop().unwrap_or_default(),
            earlier: runs.pop(),
            path: Some(path),
            is_whole: notes.is_empty(),
            own_limit: None,
            notes,
        }
    }
}

/// `step` is the name of the only step that is asked about.
pub fn explain(job: &Record, step: Option<&str>, mut evidence: Evidence) -> Explanation {
    let own_record = job
        .steps
        .iter()
        .find(|(name, _)| Some(&**name) == step)
        .map(|(_, outcome)| outcome);
    let (outcome, mut notes) = (own_record.unwrap_or(&job.outcome), Vec::new());
    let headline = match step.filter(|_| own_record.is_some()) {
        Some(name) => format!("step {}.{name}: {}", job.id, outcome.words()),
        None => format!("job {}: {}", job.id, outcome.words()),
    };
    notes.extend(step.filter(|_| own_record.is_none()).map(|name| {
        format!("sacct has no record of step {name}, so this is the state of its job")
    }));
    let commented = from_comment::causes(&job.admin_comment, &job.id);
    if evidence.latest.findings.is_empty() {
        evidence.latest.findings.extend(
            commented
                .iter()
                .filter(|(run, _)| *run == job.restarts)
                .map(|(_, cause)| cause.clone()),
        );
    }
    let is_wanted = |named: &Option<String>| {
        step.is_none() || named.as_ref().and_then(|named| job.own_step(named)) == step
    };
    let (explaining, others): (Vec<_>, Vec<_>) = std::mem::take(&mut evidence.latest.findings)
        .into_iter()
        .filter(|finding| finding.step.is_none() || is_wanted(&finding.step))
        .partition(|finding| is_wanted(&finding.step) && may_explain(finding, &outcome.state));
    evidence.latest.findings = explaining;
    evidence
        .latest
        .remarks
        .retain(|(named, _)| is_wanted(named));

    let bad_step = job.first_bad_step().filter(|_| step.is_none());
    notes.extend(bad_step.map(|(name, outcome)| {
        format!(
            "the first step to end badly was step {}.{name}: {}",
            job.id,
            outcome.words()
        )
    }));
    // A script that goes on after a bad step may end in any of these ways.
    let says_more =
        bad_step.filter(|_| ["COMPLETED", "RUNNING", "FAILED"].contains(&&*outcome.state));
    let output = evidence.path.as_deref().filter(|_| evidence.is_whole);
    let by_state = from_state::cause(
        says_more.map_or(outcome, |(_, outcome)| outcome),
        job,
        output,
    );
    let by_state = evidence.own_limit.take().or(by_state);
    let cause = choose(&evidence.latest, by_state, &outcome.state, &mut notes);
    if cause.as_ref().is_some_and(|cause| cause.id.is_none())
        && ["FAILED", "TIMEOUT"].contains(&&*outcome.state)
    {
        let warnings = others
            .iter()
            .chain(&evidence.latest.findings)
            .take(MOST_LATER_FINDINGS);
        notes
            .extend(warnings.map(|warning| format!("it was warned of {}", warning.with_its_fix())));
    }
    notes
        .extend(earlier_run(job, evidence.earlier.as_ref(), &commented).filter(|_| step.is_none()));
    let remarks = evidence.latest.remarks.iter().map(|(_, line)| line);
    notes.extend(
        remarks
            .filter(|line| {
                line.contains(" was not requeued: ")
                    || line.ends_with("without a requeue")
                    || line.contains(" is requeued with ")
                    || line.starts_with("memory: ")
            })
            .cloned(),
    );
    if cause.is_some() || outcome.state == Record::FORGOTTEN {
        notes.append(&mut evidence.notes);
    }
    let (state, nodes) = (outcome.state.clone(), outcome.nodes.clone());
    Explanation {
        job: job.id.clone(),
        state,
        nodes,
        headline,
        ended_badly: cause.is_some(),
        cause,
        notes,
        output: evidence.path,
    }
}

/// A fault that was only predicted says nothing about a job that has not failed, and a delay nothing about a failure.
fn may_explain(finding: &Cause, state: &str) -> bool {
    let Some(entry) = finding.entry(0).filter(|_| !finding.was_fatal) else {
        return true;
    };
    match state {
        _ if finding.has_happened() => true,
        "FAILED" => !entry.is_a_delay(),
        // The other faults that can be predicted make a job fail, and not slow.
        "TIMEOUT" => {
            entry.is_a_delay() || ["rdma", "net", "mpi", "step"].contains(&entry.id.area())
        }
        Record::FORGOTTEN => true,
        "RUNNING" | "CANCELLED" => entry.is_a_delay(),
        _ => false,
    }
}

fn choose(
    run: &History,
    by_state: Option<Cause>,
    state: &str,
    notes: &mut Vec<String>,
) -> Option<Cause> {
    let stillness = run
        .remark("at the time limit, ")
        .filter(|_| ["TIMEOUT", Record::FORGOTTEN].contains(&state));
    let Some(first) = run.first_cause() else {
        let Some((step, line)) = stillness else {
            return by_state;
        };
        let fix = "it may have hung, or only computed. Run it again with --preflight-stall=20m, and use gdb or py-spy when the warning appears. If it was computing, raise --time";
        return Some(Cause {
            step: step.clone(),
            ..Cause::plain(line.split(';').next().unwrap_or_default(), fix.to_owned())
        });
    };
    let (mut cause, mut has_hung) = (first.clone(), stillness.is_some());
    let followed = run
        .remarks
        .iter()
        .filter(|(step, line)| *step == first.step && line.starts_with("after "));
    for (_, line) in followed
        .filter(|(_, line)| first.id == Some(Id::TaskFailed) || line.starts_with("after that kill"))
    {
        has_hung |= line.contains(" running");
        cause
            .details
            .extend(line.ends_with("incomplete").then(|| line.clone()));
        if first.id == Some(Id::TaskFailed) {
            let has_advice = !line.contains("more task")
                || !line.contains("kept running")
                || line.contains("--kill-on-bad-exit");
            cause.details.push(if has_advice {
                line.clone()
            } else {
                format!("{line}; srun --kill-on-bad-exit would have ended it")
            });
        }
    }
    if (state == "TIMEOUT" || stillness.is_some()) && has_hung && first.id == Some(Id::OomKill) {
        let hung = if stillness.is_some() {
            "probably hung"
        } else {
            "may have hung"
        };
        cause.details.push(format!("after that kill it kept running, and {hung}, until its time limit; --oom-kill-step would have ended it"));
    }
    if is_the_nodes_fault(first) {
        cause.details.push(format!(
            "this is a fault of {}, and not of the job",
            first.nodes
        ));
        cause.fix = Some(format!(
            "submit the job again with --exclude='{}'; {}",
            first.nodes,
            first.fix.as_deref().unwrap_or_default()
        ));
    }
    let later = run
        .findings
        .iter()
        .filter(|other| other.has_happened() && (other.id, &other.step) != (first.id, &first.step));
    notes.extend(
        later
            .take(MOST_LATER_FINDINGS)
            .map(|other| format!("it also had {}", other.with_its_fix())),
    );
    let is_another_story = match state {
        "OUT_OF_MEMORY" => run
            .findings
            .iter()
            .all(|finding| finding.id != Some(Id::OomKill)),
        "TIMEOUT" => !has_hung && !first.entry(0).is_some_and(|entry| entry.is_a_delay()),
        "CANCELLED" => !first.was_fatal,
        "FAILED" => !first.has_happened() && !first.was_fatal,
        _ => !["COMPLETED", "RUNNING", "COMPLETING"].contains(&state),
    };
    notes.extend(
        by_state
            .filter(|_| is_another_story)
            .map(|end| format!("in the end, {}", end.message)),
    );
    Some(cause)
}

/// The output does not name a finding's owner, but only these can be a single node's, and their fix is then the admins'.
fn is_the_nodes_fault(finding: &Cause) -> bool {
    use Id::*;
    let ids = [
        ShmMissing,
        ShmUnwritable,
        ShmSmall,
        GpuMissing,
        GpuDriver,
        RdmaMissing,
        RdmaDenied,
        RdmaPortDown,
    ];
    finding.id.is_some_and(|id| ids.contains(&id))
        && !finding.nodes.is_empty()
        && finding
            .fix
            .as_ref()
            .is_some_and(|fix| fix.starts_with("admins: "))
}

fn earlier_run(
    job: &Record,
    in_output: Option<&History>,
    commented: &[(u32, Cause)],
) -> Option<String> {
    let last = job.restarts.checked_sub(1)?;
    let requeued = [&job.comment, &job.admin_comment]
        .into_iter()
        .find_map(|text| comment::requeues(text, job.restarts).remove(&last));
    let by_state = || {
        let run = job.earlier_run.as_ref()?;
        let bad_step = run.first_bad_step().map(|(_, outcome)| outcome);
        Some(format!(
            "it ended as {}",
            bad_step.unwrap_or(&run.outcome).words()
        ))
    };
    let told = in_output.and_then(History::first_cause).or(commented
        .iter()
        .find(|(run, _)| *run == last)
        .map(|(_, cause)| cause));
    let what = requeued
        .map(|line| format!("it was requeued, because {}", comment::reason(&line)))
        .or(told.map(|cause| format!("it had {}", cause.summary())))
        .or_else(by_state)
        .unwrap_or("it ended in a way that is no longer known".into());
    Some(format!(
        "this is run {}. In run {}, {what}",
        job.restarts + 1,
        job.restarts
    ))
}

impl Cause {
    fn with_its_fix(&self) -> String {
        self.fix
            .as_ref()
            .map_or(self.summary(), |fix| format!("{}; {fix}", self.summary()))
    }

    pub fn summary(&self) -> String {
        let on = if self.nodes.is_empty() {
            String::new()
        } else {
            format!(" on {}", self.nodes)
        };
        self.id.map_or(self.message.clone(), |id| {
            format!("{id}{on}: {}", self.message)
        })
    }
}

impl Explanation {
    pub fn text(&self) -> String {
        let mut lines = vec![self.headline.clone()];
        match &self.cause {
            Some(cause) => {
                lines.push(format!("  cause: {}", cause.summary()));
                lines.extend(cause.details.iter().map(|line| format!("    {line}")));
                lines.extend(cause.fix.iter().map(|fix| format!("  fix: {fix}")));
            }
            None => lines.push("  nothing is known to have gone wrong".into()),
        }
        lines.extend(self.notes.iter().map(|note| format!("  note: {note}")));
        if let Some(id) = self.cause.as_ref().and_then(|cause| cause.id) {
            let read = self
                .output
                .as_ref()
                .map_or(String::new(), |path| format!("read {path}, or "));
            lines.push(format!(
                "  for details, {read}run `slurm-preflight explain {id}`"
            ));
        }
        lines.iter().map(|line| printable(line) + "\n").collect()
    }
}
