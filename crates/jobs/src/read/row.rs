//! The fields that squeue or sacct prints for one job or step.

use crate::record::{Outcome, OutputPatterns, Record};
use step::exit::Status;

/// In the number that `wait` gives, these bits of the lowest byte are the signal.
const SIGNAL_BITS: u8 = 0x7f;

/// Both commands are asked for their fields in this order. Only squeue is asked for the last three.
#[derive(Clone, Copy)]
pub enum Column {
    Id,
    Number,
    State,
    ExitCode,
    Nodes,
    TimeLimit,
    End,
    Uid,
    User,
    Name,
    WorkDir,
    AdminComment,
    Comment,
    /// squeue gives the script here, and sacct the whole command line.
    Command,
    Stdout,
    Stderr,
    Reason,
    Restarts,
    BatchFlag,
}

/// A row has one field for each `Column` that was asked for.
pub struct Row<'a>(pub &'a [&'a str]);

impl Row<'_> {
    /// Returns the field as it was printed. It is empty if it was not asked for.
    pub fn raw(&self, column: Column) -> &str {
        self.0.get(column as usize).unwrap_or(&"")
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
        // The first field follows the end of the line before, or a cluster's heading.
        let id = self.raw(Column::Id).rsplit('\n').next().unwrap_or_default();
        Record {
            id: id.into(),
            number: self.text(Column::Number),
            outcome: self.outcome(),
            time_limit: self.text(Column::TimeLimit),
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
