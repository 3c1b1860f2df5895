//! What the subcommands share: options, failures and output.

use checks::files::{Root, Unreadable};
use clap::ValueEnum;
use protocol::finding::text::is_unprintable;
use protocol::finding::{EXIT_REFUSED, Finding, Level};
use protocol::policy::{Mode, Needs, Options, Policy, Site, Skips, parse_duration};
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

pub const EXIT_ERROR: u8 = 1;
const EXIT_USAGE: u8 = 2;

/// What `check` and `exec` share.
#[derive(clap::Args)]
pub struct Wishes {
    /// What the job needs: rdma, ports=8, rate=400, shm=16G, memlock=unlimited, gpus=8
    #[arg(long, value_name = "LIST")]
    require: Vec<Needs>,
    /// Findings (memlock-low) or areas (rdma) to leave out
    #[arg(long, value_name = "LIST")]
    skip: Vec<Skips>,
    /// How long a file system or a driver may take to answer
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    deadline: Duration,
}

impl Wishes {
    pub fn policy(&self, mode: Mode) -> Policy {
        let mut options = Options::with_mode(Some(mode));
        options.needs = Needs::default();
        // A later --require wins over an earlier one.
        for needs in &self.require {
            options.needs = needs.or(&options.needs);
        }
        for skips in &self.skip {
            options.skips.extend(skips);
        }
        let site = Site {
            deadline: self.deadline,
            ..Site::default()
        };
        Policy::resolve(&site, &options)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum TextOrJson {
    Text,
    Json,
}

/// Why a subcommand could not do its work.
pub struct Failure {
    pub code: u8,
    pub message: String,
}

impl Failure {
    pub fn usage(message: impl ToString) -> Self {
        Self {
            code: EXIT_USAGE,
            message: message.to_string(),
        }
    }
}

impl<E: ToString> From<E> for Failure {
    fn from(error: E) -> Self {
        Self {
            code: EXIT_ERROR,
            message: error.to_string(),
        }
    }
}

/// A subcommand that could do its work returns its exit code.
pub type Done = Result<u8, Failure>;

pub fn print(text: &str) -> Result<(), Failure> {
    print_with(|stdout| stdout.write_all(text.as_bytes()))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<(), Failure> {
    print(&json_text(value)?)
}

/// JSON may hold characters that move a terminal's cursor or reorder its text, so those are written as numbers.
pub fn json_text(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string_pretty(value)?;
    let mut text = String::with_capacity(json.len() + 1);
    for character in json.chars() {
        if character != '\n' && is_unprintable(character) {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    Ok(text + "\n")
}

/// A reader that has had enough, such as `head`, is no error.
fn print_with(write: impl FnOnce(&mut io::StdoutLock) -> io::Result<()>) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write the output: {error}").into())
        }
        _ => Ok(()),
    }
}

/// Writes to standard error, and ignores a failure.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

pub fn wants_colour() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    io::stdout().is_terminal()
        && !is_set("NO_COLOR")
        && !std::env::var("TERM").is_ok_and(|term| term == "dumb")
}

/// Opens the tree below `dir`, or else the real one.
pub fn open_root(dir: Option<&Path>) -> Result<Root, Failure> {
    let Some(dir) = dir else {
        return Ok(Root::host());
    };
    Ok(Root::at(dir).map_err(|error| Unreadable::io(dir, &error))?)
}

pub fn exit_code(has_fail: bool) -> u8 {
    if has_fail { EXIT_REFUSED } else { 0 }
}

pub fn has_fail(findings: &[Finding]) -> bool {
    findings.iter().any(|finding| finding.level == Level::Fail)
}
