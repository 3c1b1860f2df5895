//! Keeps a panic of ours away from Slurm.

use crate::slurm::fault;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Never fails: an error from a hook of a batch step drains the node.
pub fn guard(name: &str, body: impl FnOnce()) -> c_int {
    let _ = catch_unwind(AssertUnwindSafe(|| {
        fault::point(name);
        body();
    }));
    0
}
