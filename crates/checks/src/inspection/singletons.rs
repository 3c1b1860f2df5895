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

/// What a rank that runs alone turns out to be.
pub enum Judgement {
    Fault(Finding),
    /// Only the other nodes can tell.
    Suspected(Suspicion),
    Farm,
    /// Its copies may still start.
    TooEarly,
}

/// What tells the tasks of a farm apart.
#[derive(Hash, PartialEq)]
struct Work {
    /// The arguments, the directory, and a file as input.
    command: String,
    /// The variables that hold numbers, sorted.
    parameters: Vec<String>,
}

impl Work {
    fn of(pid: u32) -> Self {
        let environment = read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let mut parameters: Vec<_> = environment
            .split('\0')
            .filter(|entry| is_a_parameter(entry))
            .map(String::from)
            .collect();
        parameters.sort_unstable();
        let directory = linked_file(pid, "cwd");
        let input = linked_file(pid, "fd/0");
        let arguments = read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        Self {
            command: format!("{arguments}\0{directory}\0{input}"),
            parameters,
        }
    }

    /// Whether the command holds the rank's number, counted from 0 or from 1.
    fn names_the_rank(&self, rank: u32) -> bool {
        self.command
            .split(|c: char| !c.is_ascii_digit())
            .filter_map(|digits| digits.parse::<u32>().ok())
            .any(|number| number == rank || rank.checked_add(1) == Some(number))
    }
}

fn is_a_parameter(entry: &str) -> bool {
    let Some((name, value)) = entry.split_once('=') else {
        return false;
    };
    !only_places_a_rank(name) && value.contains(|c: char| c.is_ascii_digit())
}

/// Where a link in /proc leads. The text is empty for a device, a pipe or a socket.
fn linked_file(pid: u32, link: &str) -> String {
    let path = fs::read_link(format!("/proc/{pid}/{link}")).unwrap_or_default();
    if !path.is_absolute() || path.starts_with("/dev") {
        return String::new();
    }
    path.to_string_lossy().into_owned()
}

/// Such tasks look alike from outside.
fn is_python_that_picks_its_own_work(pid: u32, launch: &Launch) -> Option<bool> {
    let words = command_line(pid)?;
    let (program, arguments) = words.split_first()?;
    if !is_interpreter(program) {
        return None;
    }
    Some(is_a_running_farm(
        &Root::of_process(pid).ok()?,
        launch,
        &Invocation::parse(arguments),
    ))
}

/// Decides whether `finding`, which says that the process runs alone, is a fault.
pub fn judge(census: &Census, pid: u32, launch: &Launch, finding: Finding) -> Judgement {
    if is_python_that_picks_its_own_work(pid, launch) == Some(true) {
        return Judgement::Farm;
    }
    let work = Work::of(pid);
    // A forked worker looks just like its parent.
    let is_a_copy =
        |other: &&Process| Work::of(other.pid) == work && Work::of(other.parent) != work;
    let copies = census.processes.iter().filter(is_a_copy);
    let has_two_copies = copies.take(2).count() == 2;
    if has_two_copies {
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
    if rank.is_some_and(|rank| work.names_the_rank(rank)) {
        return Judgement::Farm;
    }
    Judgement::Fault(Finding {
        level: Level::Warn,
        ..finding
    })
}
