//! The requirement `ping`: each node exchanges real RDMA packets with its two neighbours in a ring.

pub mod messages;
pub mod node;
pub mod pairing;
mod paths;
pub mod ring;
#[allow(unsafe_code)]
mod verbs;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::fexecve;
use std::convert::Infallible;
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Write};

/// Replaces this process with `program`, which is `main.rs` linked against the system's C library.
pub fn run_program(program: &[u8]) -> io::Result<()> {
    let Err(error) = exec_from_memory(program);
    node::answer(Err(io::Error::other(format!(
        "a program that loads libibverbs cannot start here ({error})"
    ))))
}

fn exec_from_memory(program: &[u8]) -> io::Result<Infallible> {
    let mut file = File::from(memfd_create(c"slurm-preflight", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(program)?;
    let environment: &[&CStr] = &[];
    Ok(fexecve(&file, &[c"slurm-preflight"], environment)?)
}
