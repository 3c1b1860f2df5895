//! One whole look: new programs are judged, and what goes on is compared with the last look's notes.

mod cpus;
mod movement;
mod network;
mod programs;
mod state;
mod waiting;

use super::census::{Census, Process, command_line};
use super::disks;
use super::notes::Notes;
use super::ports::Interval;
use super::traffic;
use crate::workload::command;
use protocol::inspection::{Answer, Request};
use protocol::interpreter::is_an_interpreter;
use state::Survey;
use std::collections::BTreeSet;
use std::time::SystemTime;

/// Takes one look at a running step.
pub fn inspect(request: &Request) -> Answer {
    let mut notes: Notes = serde_json::from_str(&request.notes).unwrap_or_default();
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs();
    let then = notes.last_inspection.replace(now).unwrap_or(now);
    let interval = Interval { then, now };
    if request.after_failure {
        return inspect_after_failure(request, &mut notes, interval);
    }
    let mut survey = Survey::start(request, now);
    let runs_srun = survey.census.has_one_named(&["srun"]);
    let has_a_waiting_srun = survey.set_launchers_aside(&mut notes);
    if !request.only_progress {
        survey.judge_new_programs(&mut notes);
    }
    let fabric_has_moved = survey.follow_ports(&mut notes, interval);
    if !request.only_progress {
        survey.follow_tcp(&mut notes);
        survey.find_idle_nodes(&mut notes);
        survey.follow_crowding(&mut notes);
    }
    survey.follow_progress(&mut notes, interval, fabric_has_moved);

    let mut answer = Answer {
        findings: survey.findings,
        suspicions: survey.suspicions,
        carried: None,
        is_coupled: notes.has_a_talker_that_spans_nodes(),
        runs_srun,
        has_a_waiting_srun,
        commands: Vec::new(),
        still_seconds: notes.progress.still_seconds,
        notes: serde_json::to_string(&notes).unwrap_or_default(),
    };
    answer
        .findings
        .retain(|finding| !request.skips.contains(finding.id));
    answer
        .suspicions
        .retain(|suspicion| !request.skips.contains(suspicion.finding.id));
    if request.wants_carrier && notes.has_talked {
        answer.carried = Some(traffic::carrier(&notes.ports, notes.most_tcp_bytes));
    }
    if !request.only_progress {
        answer.commands = commands_of(&survey.census);
    }
    answer
}

/// Looks only for what may have made a task fail: a lost link or a full disk.
fn inspect_after_failure(request: &Request, notes: &mut Notes, interval: Interval) -> Answer {
    let mut findings = notes.ports.update(&BTreeSet::new(), interval);
    findings.extend(disks::full(request.directories));
    findings.retain(|finding| !request.skips.contains(finding.id));
    Answer {
        findings,
        ..Answer::default()
    }
}

/// The pids and commands that the report of a kill needs, when the process is gone.
fn commands_of(census: &Census) -> Vec<(i32, String)> {
    const MOST_READ: usize = 16;
    const MOST_KEPT: usize = 8;
    let mut names = BTreeSet::new();
    let mut wanted: Vec<&Process> = census.processes.iter().collect();
    // Each of an interpreter's processes may run something else. Of other programs, one process is enough.
    wanted.retain(|process| is_an_interpreter(&process.name) || names.insert(&process.name));
    let command = |process: &Process| {
        let words = command_line(process.pid)?;
        Some((process.pid as i32, command::for_a_report(&words)?))
    };
    wanted
        .into_iter()
        .take(MOST_READ)
        .filter_map(command)
        .take(MOST_KEPT)
        .collect()
}
