//! The requirement `ping`: each node exchanges real RDMA packets with its two neighbours in a ring.

pub mod messages;
pub mod node;
pub mod pairing;
pub mod ring;
#[allow(unsafe_code)]
mod verbs;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::fexecve;
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Write};

/// Replaces this process with `program`, which is `main.rs` linked against the system's C library.
pub fn run_program(program: &[u8]) -> io::Result<()> {
    let replace = || -> io::Result<std::convert::Infallible> {
        let mut file = File::from(memfd_create(c"slurm-preflight", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(program)?;
        Ok(fexecve(&file, &[c"slurm-preflight"], &[] as &[&CStr])?)
    };
    let Err(error) = replace();
    node::answer(Err(io::Error::other(format!(
        "a program that loads libibverbs cannot start here ({error})"
    ))))
}
