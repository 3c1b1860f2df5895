//! Tells copies of one MPI rank, each of which runs alone, from a task farm.

use super::census::{Census, Process, command_line, read};
use super::launchers::hash;
use crate::files::Root;
use crate::workload::Launch;
use crate::workload::env::only_places_a_rank;
use crate::workload::python::invocation::{Invocation, is_interpreter};
use crate::workload::python::is_a_running_farm;
use protocol::finding::{Finding, Level};
use protocol::inspection::{Suspicion, Topic};
use std::fs;

pub enum Judgement {
    Fault(Finding),
    /// Only the other nodes can tell.
    Suspected(Suspicion),
    Farm,
    /// Its copies may still start.
    TooEarly,
}

/// What tells the tasks of a farm apart: arguments, directory, a file as input, and numbers in variables.
fn work_of(pid: u32) -> (String, Vec<String>) {
    let text = |name: &str| read(format!("/proc/{pid}/{name}")).unwrap_or_default();
    let link = |name: &str| {
        fs::read_link(format!("/proc/{pid}/{name}"))
            .ok()
            .filter(|path| path.is_absolute() && !path.starts_with("/dev"))
    };
    let is_a_parameter = |entry: &&str| {
        entry.split_once('=').is_some_and(|(name, value)| {
            !only_places_a_rank(name) && value.contains(|c: char| c.is_ascii_digit())
        })
    };
    let mut parameters: Vec<_> = text("environ")
        .split('\0')
        .filter(is_a_parameter)
        .map(String::from)
        .collect();
    parameters.sort_unstable();
    let paths = ["cwd", "fd/0"].map(|name| {
        link(name)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    });
    (
        format!("{}\0{}", text("cmdline"), paths.join("\0")),
        parameters,
    )
}

/// Such tasks look alike from outside.
fn is_python_that_picks_its_own_work(pid: u32, launch: &Launch) -> Option<bool> {
    let words = command_line(pid)?;
    let (_, arguments) = words
        .split_first()
        .filter(|(program, _)| is_interpreter(program))?;
    Some(is_a_running_farm(
        &Root::of_process(pid).ok()?,
        launch,
        &Invocation::parse(arguments),
    ))
}

pub fn judge(census: &Census, pid: u32, launch: &Launch, finding: Finding) -> Judgement {
    if is_python_that_picks_its_own_work(pid, launch) == Some(true) {
        return Judgement::Farm;
    }
    let work = work_of(pid);
    // A forked worker looks just like its parent.
    let is_a_copy = |other: &&Process| work_of(other.pid) == work && work_of(other.parent) != work;
    if census.processes.iter().filter(is_a_copy).nth(1).is_some() {
        return Judgement::Fault(finding);
    }
    if launch.local_tasks > 1 {
        return Judgement::TooEarly;
    }
    if !launch.has_own_launcher {
        return Judgement::Suspected(Suspicion {
            topic: Topic::Work,
            value: hash(work),
            finding,
        });
    }
    // mpirun's ranks may be in two steps, where no srun can compare them.
    let rank = launch
        .env
        .number("OMPI_COMM_WORLD_RANK")
        .or(launch.env.number("PMI_RANK"));
    let mut numbers = work
        .0
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|digits| digits.parse::<u32>().ok());
    match numbers.any(|number| rank.is_some_and(|rank| number == rank || number == rank + 1)) {
        true => Judgement::Farm,
        false => Judgement::Fault(Finding {
            level: Level::Warn,
            ..finding
        }),
    }
}
