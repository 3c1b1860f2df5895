//! Asks squeue, which knows a job until a few minutes after its end, and sacct, which knows it for good.

use crate::record::{Outcome, Record};
use protocol::finding::text::printable;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::process::{Command, Stdio};
use step::exit::Status;

const SQUEUE: [&str; 18] = [
    "JobArrayID",
    "JobID",
    "State",
    "exit_code",
    "NodeList",
    "TimeLimit",
    "EndTime",
    "UserID",
    "UserName",
    "Name",
    "WorkDir",
    "admin_comment",
    "Comment",
    "Command",
    "STDOUT",
    "STDERR",
    "Reason",
    "RestartCnt",
];
/// In the same order. Before Slurm 24.05, sacct lacks the last two.
const SACCT: [&str; 16] = [
    "JobID",
    "JobIDRaw",
    "State",
    "ExitCode",
    "NodeList",
    "Timelimit",
    "End",
    "UID",
    "User",
    "JobName",
    "WorkDir",
    "AdminComment",
    "Comment",
    "SubmitLine",
    "StdOut",
    "StdErr",
];

pub enum Wanted<'a> {
    Job(&'a str),
    RecentOf(u32),
}

/// The records, or why there are none.
pub fn records(wanted: &Wanted, cluster: Option<&str>) -> Result<Vec<Record>, String> {
    // A job's name or comment may hold anything, but not a text that nobody can foresee.
    let mark = format!("@{:x}@", RandomState::new().hash_one(0));
    // squeue obeys this variable and sacct does not, which would join two different jobs.
    let cluster = cluster.map(String::from).or(std::env::var("SLURM_CLUSTERS")
        .ok()
        .filter(|name| !name.is_empty()));
    let mut selection: Vec<_> = cluster
        .iter()
        .map(|name| format!("--clusters={name}"))
        .collect();
    selection.push(match wanted {
        Wanted::Job(job) => format!("--jobs={job}"),
        Wanted::RecentOf(uid) => format!("--user={uid}"),
    });
    let format = SQUEUE
        .iter()
        .chain(&["BatchFlag"])
        .map(|field| format!("{field}:0{mark}"))
        .collect::<Vec<_>>()
        .join(",");
    let current = ask(
        "squeue",
        selection.iter().chain(&[
            "-ah".into(),
            "--states=all".into(),
            format!("--Format={format}"),
        ]),
    );
    selection.extend(matches!(wanted, Wanted::RecentOf(_)).then(|| "--starttime=now-7days".into()));
    let sacct = |fields: &[&str]| {
        let options = [
            "-nPD".into(),
            format!("--delimiter={mark}"),
            format!("--format={},State", fields.join(",")),
        ];
        ask("sacct", selection.iter().chain(&options))
            .map(|text| from_sacct(&text, &mark, fields.len()))
    };
    let past = sacct(&SACCT).or_else(|why| {
        if why.contains("StdOut") {
            sacct(&SACCT[..14])
        } else {
            Err(why)
        }
    });
    let current = current.map(|text| from_squeue(&text, &mark));
    let excuse = |answer: &Result<_, String>| {
        answer
            .as_ref()
            .err()
            .cloned()
            .unwrap_or("it has no such job".into())
    };
    let excuses = format!("squeue: {}; sacct: {}", excuse(&current), excuse(&past));
    let has_an_answer = current.is_ok() || past.is_ok();
    let all = join(current.unwrap_or_default(), past.unwrap_or_default());
    if all.is_empty() && !(has_an_answer && matches!(wanted, Wanted::RecentOf(_))) {
        Err(excuses)
    } else {
        Ok(all)
    }
}

/// The command's output, or why there is none.
pub fn ask<T: AsRef<std::ffi::OsStr>>(
    command: &str,
    arguments: impl IntoIterator<Item = T>,
) -> Result<String, String> {
    let mut process = Command::new(command);
    // These would hide records, or change their form.
    for (name, _) in std::env::vars_os() {
        if ["SACCT_", "SQUEUE_"]
            .iter()
            .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        {
            process.env_remove(name);
        }
    }
    process
        .env("SLURM_TIME_FORMAT", "%s")
        .env("SLURM_BITSTR_LEN", "0")
        .args(arguments)
        .stdin(Stdio::null());
    let output = process.output().map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => "it is not on PATH".into(),
        _ => error.to_string(),
    })?;
    if !output.status.success() {
        return Err(printable(
            String::from_utf8_lossy(&output.stderr)
                .lines()
                .last()
                .unwrap_or("it failed")
                .trim(),
        ));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn known(field: &str) -> String {
    if ["(null)", "None assigned", "N/A"].contains(&field) {
        String::new()
    } else {
        field.into()
    }
}

/// `CODE:SIGNAL`, or from an older squeue the number that `wait` gives.
fn status_of(field: &str) -> Option<Status> {
    Some(match field.split_once(':') {
        Some((code, "0")) => Status::Code(code.parse().ok()?),
        Some((_, signal)) => Status::Signal(signal.parse().ok()?),
        None => match field.parse::<u32>().ok()?.to_le_bytes() {
            [0, code, ..] => Status::Code(code),
            [signal, ..] => Status::Signal(signal & 0x7f),
        },
    })
}

/// From the fields that both commands have. The first follows the end of the line before, or a cluster's heading.
fn record(fields: &[&str], status: Option<Status>) -> Record {
    let (state, by) = fields[2].split_once(" by ").unwrap_or((fields[2], ""));
    let text = |index: usize| known(fields.get(index).unwrap_or(&""));
    Record {
        id: fields[0].rsplit('\n').next().unwrap_or_default().into(),
        number: text(1),
        outcome: Outcome {
            state: state.into(),
            status,
            may_lack_128: false,
            nodes: text(4),
            cancelled_by: by.parse().ok(),
        },
        time_limit: text(5),
        end: fields[6].parse().ok(),
        uid: fields[7].parse().ok(),
        user: text(8),
        name: text(9),
        work_dir: text(10),
        admin_comment: text(11),
        comment: text(12),
        output: [text(14), text(15)],
        ..Record::default()
    }
}

pub fn from_squeue(text: &str, mark: &str) -> Vec<Record> {
    let fields: Vec<_> = text.split(mark).collect();
    let job = |fields: &[&str]| {
        let status = status_of(fields[3]);
        let mut job = record(fields, status);
        // During the epilog, only the reason tells how the job has ended.
        match fields[16] {
            _ if job.outcome.state != "COMPLETING" => {}
            "TimeLimit" => job.outcome.state = "TIMEOUT".into(),
            "OutOfMemory" => job.outcome.state = "OUT_OF_MEMORY".into(),
            "NonZeroExitCode" | "JobLaunchFailure" | "RaisedSignal" => {
                job.outcome.state = "FAILED".into()
            }
            _ if status.is_some_and(Status::is_a_failure) => job.outcome.state = "FAILED".into(),
            _ => {}
        }
        Record {
            script: known(fields[13]),
            restarts: fields[17].parse().unwrap_or(0),
            is_batch: fields[18] != "0",
            ..job
        }
    };
    fields.chunks_exact(SQUEUE.len() + 1).map(job).collect()
}

/// `count` fields are wanted. One more follows them, so that each of those ends with `mark`.
pub fn from_sacct(text: &str, mark: &str, count: usize) -> Vec<Record> {
    let (mut jobs, mut places) = (Vec::<Record>::new(), HashMap::<String, usize>::new());
    for fields in text.split(mark).collect::<Vec<_>>().chunks_exact(count) {
        let status = status_of(fields[3]);
        let mut job = Record {
            submit_line: known(fields[13]),
            ..record(fields, status)
        };
        job.outcome.may_lack_128 = true;
        if let Some((id, step)) = job.id.split_once('.') {
            let Some(owner) = places.get(id).map(|place| &mut jobs[*place]) else {
                continue;
            };
            owner.is_batch |= step == "batch";
            owner.steps.push((step.into(), job.outcome));
        } else if let Some(place) = places.get(&job.id) {
            let mut earlier = std::mem::take(&mut jobs[*place]);
            // Slurm's numbers come round again.
            if (earlier.uid, &earlier.submit_line) == (job.uid, &job.submit_line) {
                (job.restarts, job.is_batch, earlier.earlier_run) =
                    (earlier.restarts + 1, earlier.is_batch, None);
                job.earlier_run = Some(earlier.into());
            }
            jobs[*place] = job;
        } else {
            places.insert(job.id.clone(), jobs.len());
            jobs.push(job);
        }
    }
    jobs
}

/// squeue is more up to date, and sacct knows more.
fn join(mut current: Vec<Record>, past: Vec<Record>) -> Vec<Record> {
    let places: HashMap<_, _> = current
        .iter()
        .enumerate()
        .map(|(place, job)| (job.number.clone(), place))
        .collect();
    for old in past {
        let Some(job) = places.get(&old.number).map(|place| &mut current[*place]) else {
            current.push(old);
            continue;
        };
        job.submit_line = old.submit_line.clone();
        // Only sacct tells the components of a heterogeneous job and the unstarted tasks of an array by name.
        if job
            .array()
            .is_none_or(|(_, task)| task.parse::<u32>().is_ok_and(|task| task >= u32::MAX - 1))
        {
            job.id = old.id.clone();
        }
        if old.restarts < job.restarts {
            job.earlier_run = Some(old.into());
        } else {
            if job.outcome.state == "COMPLETING" && old.outcome.is_bad() {
                job.outcome.state = old.outcome.state;
            }
            (job.steps, job.earlier_run, job.outcome.cancelled_by) =
                (old.steps, old.earlier_run, old.outcome.cancelled_by);
        }
    }
    current
}
