//! The `slurm-preflight` command: a file per subcommand.

mod check;
mod doctor;
mod exec;
mod explain;
mod generate;
mod limits;
mod log;
mod mpi;
mod pmi;
mod saved;

use crate::files::{Root, Unreadable};
use crate::finding::text::printable;
use crate::finding::{EXIT_REFUSED, Finding, Level};
use crate::policy::{Mode, Policy, Site};
use crate::policy::{Needs, Options, Skips, parse_duration};
use ::log::LevelFilter;
use clap::{Parser, Subcommand, ValueEnum};
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

/// Finds what will break a cluster job, before the job does
#[derive(Parser)]
#[command(name = "slurm-preflight", version, max_term_width = 100)]
#[command(after_help = "Without a command, `check` runs.\n\
    Exit codes: 0 no FAIL, 78 a FAIL, 2 wrong usage, 1 anything else.")]
struct Arguments {
    /// Say what is being read, and why something is left out
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Check /dev/shm, limits, GPUs, RDMA, the network and MPI as this process finds them
    Check(check::Arguments),
    /// Check, then become the program: for use inside a container
    Exec(exec::Arguments),
    /// Tell the symptom, the cause and the fixes of a finding
    Explain(explain::Arguments),
    /// Show how much CPU and memory this job can really use, and which cgroup says so
    Limits(limits::Arguments),
    /// Compute the binds that give a container's MPI the fabric
    Mpi(mpi::Arguments),
    /// Test the PMI bootstrap across all ranks: run it under srun or mpiexec
    Pmi(pmi::Arguments),
    /// Summarise what the plugin refused and what was killed, from slurmd's logs
    Log(log::Arguments),
    /// Tell whether the plugin is installed right on this machine
    Doctor(doctor::Arguments),
    /// Write the man page and the shell completions
    #[command(hide = true)]
    Generate(generate::Arguments),
}

/// What `check` and `exec` share.
#[derive(clap::Args)]
struct Wishes {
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
    fn policy(&self, mode: Mode) -> Policy {
        let mut options = Options::with_mode(Some(mode));
        options.needs = self.require.iter().fold(Needs::default(), |earlier, later| later.or(&earlier));
        self.skip.iter().for_each(|skips| options.skips.extend(skips));
        Policy::resolve(&Site { deadline: self.deadline, ..Site::default() }, &options)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TextOrJson {
    Text,
    Json,
}

/// Why a subcommand could not do its work.
struct Failure {
    code: u8,
    message: String,
}

impl Failure {
    fn usage(message: impl ToString) -> Self {
        Self { code: 2, message: message.to_string() }
    }
}

impl<E: ToString> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { code: 1, message: error.to_string() }
    }
}

/// The exit code.
type Done = Result<u8, Failure>;

fn parse() -> Arguments {
    // Defining all subcommands takes a tenth of the time of `check`. Help and errors go the long way.
    let words = || std::env::args_os().skip(1);
    if words().next().is_some_and(|first| first == "check")
        && let Ok(arguments) = check::Arguments::try_parse_from(words())
    {
        return Arguments { verbose: false, command: Some(Command::Check(arguments)) };
    }
    Arguments::parse()
}

pub fn run_command() -> ExitCode {
    let Arguments { verbose, command } = parse();
    let level = if verbose { LevelFilter::Trace } else { LevelFilter::Error };
    crate::debug::send_to(level, |_, line| note(&format!("slurm-preflight: {line}\n")));
    let done = match command {
        None => check::run(check::Arguments::parse_from(["check"])),
        Some(Command::Check(arguments)) => check::run(arguments),
        Some(Command::Exec(arguments)) => exec::run(arguments),
        Some(Command::Explain(arguments)) => explain::run(arguments),
        Some(Command::Limits(arguments)) => limits::run(arguments),
        Some(Command::Mpi(arguments)) => mpi::run(arguments),
        Some(Command::Pmi(arguments)) => pmi::run(arguments),
        Some(Command::Log(arguments)) => log::run(arguments),
        Some(Command::Doctor(arguments)) => doctor::run(arguments),
        Some(Command::Generate(arguments)) => generate::run(arguments),
    };
    ExitCode::from(done.unwrap_or_else(|Failure { code, message }| {
        note(&format!("slurm-preflight: {}\n", printable(&message)));
        code
    }))
}

/// A reader that has had enough, such as `head`, is no error.
fn print(text: &str) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write the output: {error}").into())
        }
        _ => Ok(()),
    }
}

fn print_json(value: &serde_json::Value) -> Result<(), Failure> {
    print(&format!("{value:#}\n"))
}

fn note(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

fn wants_colour() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    io::stdout().is_terminal()
        && !is_set("NO_COLOR")
        && !std::env::var("TERM").is_ok_and(|term| term == "dumb")
}

fn open_root(dir: Option<&Path>) -> Result<Root, Failure> {
    let Some(dir) = dir else { return Ok(Root::host()) };
    Ok(Root::at(dir).map_err(|error| Unreadable::io(dir, &error))?)
}

fn exit_code(has_fail: bool) -> u8 {
    if has_fail { EXIT_REFUSED } else { 0 }
}

fn has_fail(findings: &[Finding]) -> bool {
    findings.iter().any(|finding| finding.level == Level::Fail)
}
