//! The fields that squeue or sacct prints for one job or step.

use crate::clock;
use crate::record::{Outcome, OutputPatterns, Record, Step};
use crate::resources::{Resources, StepUse, bytes_in, item_of};
use crate::state::State;
use step::exit::Status;

/// In the number that `wait` gives, these bits of the lowest byte are the signal.
const SIGNAL_BITS: u8 = 0x7f;

/// These are the fields that squeue or sacct can be asked for. Each has its own names for them.
#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    Id,
    Number,
    State,
    ExitCode,
    Nodes,
    TimeLimit,
    Elapsed,
    Start,
    End,
    Uid,
    User,
    Name,
    Partition,
    WorkDir,
    AdminComment,
    Comment,
    /// squeue gives the script here, and sacct the whole command line.
    Command,
    Stdout,
    Stderr,
    Allocated,
    Requested,
    Reason,
    Dependency,
    Restarts,
    BatchFlag,
    Tasks,
    TotalCpu,
    MaxRss,
    TotalUse,
}

/// This is a column, and a command's name for it.
pub type Field = (Column, &'static str);

/// A row has one value for each field that was asked for.
pub struct Row<'a> {
    fields: &'a [Field],
    values: &'a [&'a str],
}

impl<'a> Row<'a> {
    /// Cuts the values of a whole answer into rows.
    pub fn all(fields: &'a [Field], values: &'a [&'a str]) -> impl Iterator<Item = Self> {
        let rows = values.chunks_exact(fields.len());
        rows.map(move |values| Self { fields, values })
    }

    /// Returns the field as it was printed. It is empty if it was not asked for.
    pub fn raw(&self, column: Column) -> &'a str {
        let place = self.fields.iter().position(|(asked, _)| *asked == column);
        place.map_or("", |place| self.values[place])
    }

    /// The first field follows the end of the line before, or a cluster's heading.
    pub fn id(&self) -> &'a str {
        self.raw(Column::Id).rsplit('\n').next().unwrap_or_default()
    }

    fn seconds(&self, column: Column) -> Option<u64> {
        clock::seconds_in(self.raw(column)).map(|seconds| seconds as u64)
    }

    /// Returns the field, which is empty if it has one of Slurm's words for nothing.
    pub fn text(&self, column: Column) -> String {
        match self.raw(column) {
            "(null)" | "None assigned" | "N/A" => String::new(),
            field => field.into(),
        }
    }

    /// Makes a record of the fields that both commands have.
    pub fn record(&self) -> Record {
        let mut outcome = self.outcome();
        let was_rejected = outcome.state == State::Failed && outcome.nodes.is_empty();
        if was_rejected {
            // slurmctld makes up a status, which reads as SIGHUP or as exit code 1.
            outcome.status = None;
        }
        Record {
            id: self.id().into(),
            number: self.text(Column::Number),
            outcome,
            was_rejected,
            time_limit: self.seconds(Column::TimeLimit),
            elapsed: self.seconds(Column::Elapsed),
            start: self.raw(Column::Start).parse().ok(),
            allocated: Resources::parse(self.raw(Column::Allocated)),
            requested: Resources::parse(self.raw(Column::Requested)),
            partition: self.text(Column::Partition),
            end: self.raw(Column::End).parse().ok(),
            uid: self.raw(Column::Uid).parse().ok(),
            user: self.text(Column::User),
            name: self.text(Column::Name),
            work_dir: self.text(Column::WorkDir),
            admin_comment: self.text(Column::AdminComment),
            comment: self.text(Column::Comment),
            output: OutputPatterns {
                stdout: self.text(Column::Stdout),
                stderr: self.text(Column::Stderr),
            },
            ..Record::default()
        }
    }

    pub fn step(&self, name: &str) -> Step {
        Step {
            name: name.into(),
            outcome: self.outcome(),
            start: self.raw(Column::Start).parse().ok(),
            end: self.raw(Column::End).parse().ok(),
            allocated: Resources::parse(self.raw(Column::Allocated)),
            used: self.step_use(),
        }
    }

    /// A site that gathers nothing has no MaxRSS, and a CPU time of 0.
    fn step_use(&self) -> Option<StepUse> {
        let largest_task = bytes_in(self.raw(Column::MaxRss))?;
        let totals = self.raw(Column::TotalUse);
        // TotalCPU lacks the processes that were killed, and the samples lack the last seconds.
        let counted = clock::seconds_in(self.raw(Column::TotalCpu));
        let sampled = item_of(totals, "cpu").and_then(clock::seconds_in);
        Some(StepUse {
            cpu_seconds: counted.unwrap_or(0.0).max(sampled.unwrap_or(0.0)),
            largest_task,
            all_tasks: item_of(totals, "mem").and_then(bytes_in).unwrap_or(0),
            tasks: self.raw(Column::Tasks).parse().unwrap_or(1),
            nodes: Resources::parse(self.raw(Column::Allocated)).nodes,
        })
    }

    fn outcome(&self) -> Outcome {
        // sacct writes `CANCELLED by 1000`.
        let field = self.raw(Column::State);
        let (state, uid) = field.split_once(" by ").unwrap_or((field, ""));
        Outcome {
            state: state.into(),
            status: status(self.raw(Column::ExitCode)),
            may_lack_128: false,
            nodes: self.text(Column::Nodes),
            cancelled_by: uid.parse().ok(),
        }
    }
}

/// Reads `CODE:SIGNAL`, or from an older squeue the number that `wait` gives.
fn status(field: &str) -> Option<Status> {
    let status = match field.split_once(':') {
        Some((code, "0")) => Status::Code(code.parse().ok()?),
        Some((_, signal)) => Status::Signal(signal.parse().ok()?),
        None => wait_status(field.parse().ok()?),
    };
    Some(status)
}

fn wait_status(number: u32) -> Status {
    match number.to_le_bytes() {
        [0, code, ..] => Status::Code(code),
        [signal, ..] => Status::Signal(signal & SIGNAL_BITS),
    }
}
