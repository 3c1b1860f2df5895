//! Runs one of Slurm's commands, or `id`.

use protocol::finding::text::printable;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::process::{Command, Stdio};

/// Returns the command's output, or why there is none.
pub fn ask<T: AsRef<OsStr>>(
    command: &str,
    arguments: impl IntoIterator<Item = T>,
) -> Result<String, String> {
    let mut process = Command::new(command);
    for (name, _) in std::env::vars_os() {
        if changes_the_records(&name) {
            process.env_remove(name);
        }
    }
    process
        .env("SLURM_TIME_FORMAT", "%s")
        .env("SLURM_BITSTR_LEN", "0")
        .args(arguments)
        .stdin(Stdio::null());
    let output = process.output().map_err(|error| match error.kind() {
        ErrorKind::NotFound => "it is not on PATH".into(),
        _ => error.to_string(),
    })?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let last_error = errors.lines().last().unwrap_or("it failed");
        return Err(printable(last_error.trim()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Such a variable would hide records, or change their form.
fn changes_the_records(variable: &OsStr) -> bool {
    let name = variable.as_encoded_bytes();
    name.starts_with(b"SACCT_") || name.starts_with(b"SQUEUE_")
}
