//! A job's record from scontrol or sacct, and what it means, in words.

use super::comment::{self, Fields};
use super::explain;
use crate::finding::text::{excerpt, printable};
use crate::finding::{Bytes, Id};
use nix::sys::signal::Signal;

#[derive(Clone, Debug, Default)]
pub struct Record {
    /// As sacct writes it: `4182`, `4182_7`, `4182+1` or `4182.0`.
    pub id: String,
    state: String,
    /// `CODE:SIGNAL`.
    exit: String,
    time_limit: String,
    nodes: String,
    admin_comment: String,
}

impl Record {
    fn state(&self) -> &str {
        self.state.split(' ').next().unwrap_or_default()
    }

    pub fn has_a_story(&self) -> bool {
        let is_well = ["COMPLETED", "PENDING", "RUNNING", "COMPLETING", "SUSPENDED"].contains(&self.state());
        !is_well || comment::parse(&self.admin_comment).any(|line| !comment::is_a_requeue(&line))
    }

    /// The batch step only repeats its job, and a step that is cancelled was often just left running.
    pub fn is_a_bad_step(&self) -> bool {
        self.state() == "OUT_OF_MEMORY"
            || self.is_sruns_step() && ["FAILED", "TIMEOUT", "NODE_FAIL"].contains(&self.state())
    }

    pub fn is_sruns_step(&self) -> bool {
        self.id.split_once('.').is_some_and(|(_, step)| step.starts_with(|c: char| c.is_ascii_digit()))
    }

    fn headline(&self) -> String {
        let kind = if self.id.contains('.') { "step" } else { "job" };
        let on = if ["", "(null)", "None assigned"].contains(&&*self.nodes) {
            String::new()
        } else {
            format!(" on {}", self.nodes)
        };
        format!("{kind} {}: {}{}{on}", self.id, self.state, exit_words(&self.exit))
    }
}

/// What was asked for.
#[derive(Clone, Copy)]
pub enum Focus<'a> {
    /// A script that goes on after a bad step may end as COMPLETED.
    Job { first_bad_step: Option<&'a Record> },
    /// Its name, and its own record if there is one.
    Step(&'a str, Option<&'a Record>),
}

pub fn from_scontrol(text: &str) -> Vec<Record> {
    let blocks = format!("\n{text}");
    let record = |block: &str| {
        // The first line also has the job's name, which may look like anything.
        let (first_line, rest) = block.split_once('\n').unwrap_or((block, ""));
        let ids = first_line.split(" JobName=").next().unwrap_or_default();
        let value = |text: &str, key: &str| {
            text.split_whitespace().find_map(|word| word.strip_prefix(key)).map(String::from)
        };
        let pair = |first, mark, second| Some(format!("{}{mark}{}", value(ids, first)?, value(ids, second)?));
        let field = |key: &str| value(rest, key).unwrap_or_default();
        Record {
            id: pair("ArrayJobId=", '_', "ArrayTaskId=")
                .or(pair("HetJobId=", '+', "HetJobOffset="))
                .unwrap_or_else(|| ids.split(' ').next().unwrap_or_default().into()),
            state: field("JobState="),
            exit: field("ExitCode="),
            time_limit: field("TimeLimit="),
            nodes: field("NodeList="),
            admin_comment: rest
                .split_once("\n   AdminComment=")
                .map_or("", |(_, after)| after.split("\n   ").next().unwrap_or_default())
                .into(),
        }
    };
    blocks.split("\nJobId=").skip(1).map(record).collect()
}

pub fn from_sacct(text: &str) -> Vec<Record> {
    let mut records: Vec<Record> = Vec::new();
    for line in text.lines() {
        match (&line.splitn(6, '|').collect::<Vec<_>>()[..], records.last_mut()) {
            (&[id, state, exit, time_limit, nodes, admin_comment], _)
                if id.starts_with(|c: char| c.is_ascii_digit()) =>
            {
                let [id, state, exit, time_limit, nodes, admin_comment] =
                    [id, state, exit, time_limit, nodes, admin_comment].map(String::from);
                records.push(Record { id, state, exit, time_limit, nodes, admin_comment });
            }
            (_, Some(previous)) => previous.admin_comment += &format!("\n{line}"),
            (_, None) => {}
        }
    }
    records
}

pub fn tell(job: &Record, focus: Focus) -> String {
    let (mut lines, record) = match focus {
        Focus::Step(_, Some(step)) => (vec![step.headline()], step),
        Focus::Step(name, None) => {
            let excuse = format!("  sacct has no record of step {name}, so this is the state of its job");
            (vec![job.headline(), excuse], job)
        }
        Focus::Job { first_bad_step: None } => (vec![job.headline()], job),
        Focus::Job { first_bad_step: Some(step) } => {
            let says_more = ["COMPLETED", "RUNNING", "FAILED"].contains(&job.state());
            let lines = vec![job.headline(), format!("  the first to end badly was {}", step.headline())];
            (lines, if says_more { step } else { job })
        }
    };
    let is_wanted = |fields: &Fields| match focus {
        Focus::Step(name, _) => fields.get("step") == Some(&name),
        Focus::Job { .. } => true,
    };
    let notes: Vec<_> = comment::parse(&job.admin_comment).filter(is_wanted).collect();
    lines.extend(notes.iter().flat_map(from_our_line));
    let has_a_note = !notes.iter().all(comment::is_a_requeue);
    let state_is_explained = match record.state() {
        "OUT_OF_MEMORY" => notes.iter().any(|note| note.get("id") == Some(&Id::OomKill.name())),
        "FAILED" | "CANCELLED" => has_a_note,
        _ => false,
    };
    match from_the_state(record, job).filter(|_| !state_is_explained) {
        Some((cause, fix)) => lines.extend([format!("  cause: {cause}"), format!("  fix: {fix}")]),
        None if has_a_note => {}
        None => lines.push("  nothing is known to have gone wrong".into()),
    }
    if !has_a_note && record.has_a_story() {
        lines.push("  the job's AdminComment has no note from the plugin; it writes one only if the site has set comment=1".into());
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn signal_name(number: &str) -> String {
    number
        .parse::<i32>()
        .ok()
        .and_then(|number| Signal::try_from(number).ok())
        .map_or(format!("signal {number}"), |signal| signal.to_string())
}

fn exit_words(exit: &str) -> String {
    match exit.split_once(':') {
        // Slurm uses 125 as a mark for OUT_OF_MEMORY.
        Some(("0", "0" | "125")) | None => String::new(),
        Some((code, "0")) => format!(" with exit code {code}"),
        Some((_, signal)) => format!(" by {}", signal_name(signal)),
    }
}

fn from_the_state(record: &Record, job: &Record) -> Option<(String, &'static str)> {
    Some(match record.state() {
        "OUT_OF_MEMORY" => (
            "the kernel killed a process for lack of memory".into(),
            "use less memory, or request more with --mem",
        ),
        "TIMEOUT" => (
            match job.state() {
                "TIMEOUT" => format!("it reached its time limit of {}", job.time_limit),
                // Slurm does not record a step's own limit.
                _ => "the step reached the time limit that its srun had set".into(),
            },
            "request more time with --time; if it may have hung, add --preflight-stall=20m to find out sooner",
        ),
        "NODE_FAIL" | "BOOT_FAIL" => {
            ("one of its nodes failed".into(), "submit it again, and tell the admins")
        }
        "PREEMPTED" => (
            "it had to make room for another job".into(),
            "submit it again, or choose a partition without preemption",
        ),
        "DEADLINE" => {
            ("it could not finish before its --deadline".into(), "submit it again with a later deadline")
        }
        "CANCELLED" => ("it was cancelled".into(), "if you did not cancel it, ask the admins"),
        "FAILED" if record.exit.starts_with("78:") => (
            "78 is the exit code of a step that the checks refused".into(),
            "read the lines that start with `preflight:` in the job's output",
        ),
        "FAILED" => ("the program or the script failed".into(), "read the end of the job's output"),
        _ => return None,
    })
}

fn from_our_line(fields: &Fields) -> Vec<String> {
    let field = |key: &str| fields.get(key).map_or("?".into(), |value| excerpt(value));
    let bytes = |key: &str| fields.get(key)?.parse().ok().filter(|bytes| *bytes > 0).map(Bytes);
    let (name, step, node) = (field("id"), field("step"), field("node"));
    let rank = fields
        .get("rank")
        .filter(|_| step.parse::<u32>().is_ok())
        .map_or(String::new(), |rank| format!(", rank {rank}"));
    let what = match fields["event"] {
        "refused" => "was refused",
        "requeued" => {
            return vec![format!(
                "  note: it was requeued (try {}), because {node} had the fault {name}",
                field("tries")
            )];
        }
        "ended" => "was ended, as asked,",
        _ => "had a fault",
    };
    let Some(id) = Id::from_name(&name) else {
        return vec![format!(
            "  cause: step {step} {what} on {node}: {name}, which only a newer slurm-preflight can explain"
        )];
    };
    let (mut cause, mut fix) = (explain::headline(id).to_owned(), explain::first_fix(id));
    if let Some(limit) = bytes("limit") {
        let whose = match &*field("scope") {
            "cap" => "a cap that the site has set".into(),
            "ancestor" => "shared by all jobs on the node".into(),
            "inner" => "set for a container".into(),
            scope => format!("set for the {scope}"),
        };
        cause += &format!(" The limit was {limit}, {whose}.");
        cause.extend(
            bytes("shmem")
                .filter(|files| files.0 >= limit.0 / 4)
                .map(|files| format!(" Files in memory used {files} of it.")),
        );
    }
    cause.extend(fields.get("signal").map(|number| format!(" It was killed by {}.", signal_name(number))));
    cause.extend(fields.get("xid").map(|xid| format!(" It was Xid {xid}.")));
    if let Some(more) = bytes("try") {
        let place = if field("scope") == "step" {
            "for that srun, and for the job if it has less"
        } else {
            "in place of the job's memory option"
        };
        fix = format!("Use less memory, or request more. First try: --mem={}, {place}.", more.slurm_syntax());
    } else if fields.contains_key("stack") {
        fix = "It ran out of stack. Run `ulimit -s unlimited` before srun, or look for endless recursion."
            .into();
    } else if field("owner") == "node" {
        fix = format!("The node was at fault. Run the job again with --exclude={node}, and tell the admins.");
    } else if field("scope") == "numa" {
        fix = "The NUMA nodes that the job was bound to ran out of memory. Remove --membind or --mem-bind."
            .into();
    } else if id == Id::OomKill && field("owner") == "site" {
        fix = "The site has set this limit, so requesting more may not help. Use less memory, or ask the admins."
            .into();
    }
    vec![
        format!("  cause: step {step} {what} on {node}{rank}: {id}. {cause}"),
        format!("  fix: {fix}"),
        format!("  for details, run `slurm-preflight explain {id}`"),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(sacct: &str) -> String {
        let records = from_sacct(sacct);
        tell(&records[0], Focus::Job { first_bad_step: records.iter().find(|record| record.is_a_bad_step()) })
    }

    #[test]
    fn a_job_that_went_on_after_a_bad_step_gets_no_all_clear() {
        let job = "7|COMPLETED|0:0|1:00|n1|\n7.batch|COMPLETED|0:0||n1|\n7.0|CANCELLED|0:15||n1|";
        assert!(told(job).contains("nothing is known to have gone wrong"));
        let text = told(&format!("{job}\n7.1|OUT_OF_MEMORY|0:125||n1|\n7.2|FAILED|1:0||n1|"));
        assert!(
            text.contains(
                "the first to end badly was step 7.1: OUT_OF_MEMORY on n1\n  cause: the kernel killed"
            ),
            "{text}"
        );
    }

    #[test]
    fn a_steps_time_limit_is_not_taken_for_its_jobs() {
        let text = told("7|COMPLETED|0:0|1:00:00|n1|\n7.0|TIMEOUT|0:15||n1|");
        assert!(text.contains("that its srun had set") && !text.contains("1:00:00"), "{text}");
    }

    #[test]
    fn a_note_about_another_fault_does_not_hide_an_oom() {
        let noted =
            |id| told(&format!("7|OUT_OF_MEMORY|0:125|1:00|n1|preflight: event=finding id={id} step=0"));
        assert_eq!(["oom-kill", "task-failed"].map(|id| noted(id).matches("  cause: ").count()), [1, 2]);
    }

    #[test]
    fn a_steps_own_limit_is_raised_for_that_step() {
        let text =
            told("7|FAILED|1:0|1:00|n1|preflight: event=oom id=oom-kill step=0 scope=step try=134217728");
        assert!(text.contains("--mem=128M, for that srun"), "{text}");
    }
}
