//! What the plugin and the command must agree on: findings, policy, their messages and the log line. No I/O.

#![forbid(unsafe_code)]

pub mod command;
pub mod finding;
pub mod inspection;
pub mod interpreter;
pub mod memlock;
pub mod memory;
pub mod mpirun;
pub mod policy;
pub mod probe;
pub mod report;
pub mod size_argument;
pub mod sizing;
pub mod timeouts;
pub mod wire;

/// Returns the number after `key`, in one of the kernel's files that have a line for each counter.
pub fn counter(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| counter_in_line(line, key))
}

fn counter_in_line(line: &str, key: &str) -> Option<u64> {
    let rest = line.strip_prefix(key)?.strip_prefix(' ')?;
    let number = rest.split_whitespace().next()?;
    number.parse().ok()
}
