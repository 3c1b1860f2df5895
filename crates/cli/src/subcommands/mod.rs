//! A file for each subcommand.

mod check;
mod common;
mod doctor;
mod exec;
mod explain;
mod for_plugin;
mod generate;
mod job_options;
mod limits;
mod log;
mod mpi;
mod owner;
mod pmi;
mod progress;
mod saved;
mod since;
mod usage;
mod why;

use ::log::LevelFilter;
use clap::{CommandFactory, Parser, Subcommand};
use common::{Failure, note};
use protocol::finding::text::printable;
use std::process::ExitCode;

/// Finds faults in a Slurm job early, explains why it died, and says what to request
///
/// With the plugin, `srun --preflight=strict` refuses a doomed step, each kill for lack of memory is explained in the
/// job's output, and `--oom-kill-step` ends the step after such a kill.
///
/// `why` and `usage` need no plugin and no root.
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
    /// Show why a job failed or does not start, and what to do about it
    Why(why::Arguments),
    /// Show what jobs asked for and used, and what to request next time
    Usage(usage::Arguments),
    /// Check /dev/shm, limits, GPUs, RDMA, the network and MPI as this process sees them
    Check(check::Arguments),
    /// Run the checks, then run the program. For use inside a container
    Exec(exec::Arguments),
    /// Explain the symptom, the cause and the fixes of a finding
    Explain(explain::Arguments),
    /// Show how much CPU and memory this job can really use, and which cgroup sets each limit
    Limits(limits::Arguments),
    /// Compute the bind mounts that let a container's MPI use the fabric
    Mpi(mpi::Arguments),
    /// Test the PMI bootstrap across all ranks: run it under srun or mpiexec
    Pmi(pmi::Arguments),
    /// Summarise what the plugin refused and what was killed, from slurmd's logs
    Log(log::Arguments),
    /// Check that the plugin is installed correctly on this machine
    Doctor(doctor::Arguments),
    /// Write the man page and the shell completions
    #[command(hide = true)]
    Generate(generate::Arguments),
}

fn parse() -> Arguments {
    // Defining all subcommands takes a tenth of the time of `check`. Help and errors go the long way.
    let words = || std::env::args_os().skip(1);
    if words().next().is_some_and(|first| first == "check")
        && let Ok(arguments) = check::Arguments::try_parse_from(words())
    {
        return Arguments {
            verbose: false,
            command: Some(Command::Check(arguments)),
        };
    }
    Arguments::parse()
}

/// This is the command's `main`. A static build passes in the program that loads libibverbs for it.
pub fn run_command(ping_program: Option<&[u8]>) -> ExitCode {
    if let Some(code) = for_plugin::run(ping_program) {
        return code;
    }
    let Arguments { verbose, command } = parse();
    let level = if verbose {
        LevelFilter::Trace
    } else {
        LevelFilter::Error
    };
    sys::debug::send_to(level, |_, line| note(&format!("slurm-preflight: {line}\n")));
    let done = match command {
        None => check::run(check::Arguments::parse_from(["check"])),
        Some(Command::Check(arguments)) => check::run(arguments),
        Some(Command::Exec(arguments)) => exec::run(arguments),
        Some(Command::Explain(arguments)) => explain::run(arguments),
        Some(Command::Limits(arguments)) => limits::run(arguments),
        Some(Command::Mpi(arguments)) => mpi::run(arguments),
        Some(Command::Pmi(arguments)) => pmi::run(arguments),
        Some(Command::Why(arguments)) => why::run(arguments),
        Some(Command::Usage(arguments)) => usage::run(arguments),
        Some(Command::Log(arguments)) => log::run(arguments),
        Some(Command::Doctor(arguments)) => doctor::run(arguments),
        Some(Command::Generate(arguments)) => generate::run(arguments, Arguments::command()),
    };
    match done {
        Ok(code) => ExitCode::from(code),
        Err(Failure { code, message }) => {
            note(&format!("slurm-preflight: {}\n", printable(&message)));
            ExitCode::from(code)
        }
    }
}
