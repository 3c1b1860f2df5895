//! The cause if the job's own script has limited its memory.

use crate::cause::{Cause, Fix};
use crate::evidence::OwnLimit;
use protocol::finding::Id;

pub fn cause(limit: &OwnLimit) -> Cause {
    let message = format!(
        "an allocation failed, and the script limits each process's memory with `{}`",
        limit.command
    );
    let fix = Fix::plain(
        "take that `ulimit` out of the script; Slurm already holds the job to what it asked for",
    );
    Cause {
        id: Some(Id::AddressSpaceLow),
        details: vec![limit.error.clone()],
        ..Cause::plain(message, Some(fix))
    }
}
