//! `check`: the plugin's checks, on this process's own surroundings or on a saved tree.

mod trial_write;

use super::common::{
    Done, Failure, Wishes, exit_code, has_fail, note, open_root, print, print_json, wants_colour,
};
use super::saved::Saved;
use crate::report::formats;
use checks::files::{Journal, Reading, Root, Unreadable};
use checks::inspection;
use checks::pipeline::{isolate, run_checks};
use checks::probe::{Facts, Vantage};
use checks::workload::{Env, Front, Launch};
use protocol::finding::text::printable;
use protocol::finding::{Finding, Id, Owner, When};
use protocol::policy::{Mode, Policy, decide};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(clap::Parser)]
pub struct Arguments {
    #[command(flatten)]
    wishes: Wishes,
    /// Check and print as the plugin would in this mode: off, warn, report or strict
    #[arg(long, value_parser = Mode::parse_for_user, conflicts_with = "node")]
    mode: Option<Mode>,
    /// Check for a job with this many nodes [default: the step's, or 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// How to print the findings
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
    /// Check the /sys, /proc and /dev below DIR instead. A directory from --save also supplies the saved
    /// program, variables and requirements
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Also save what was read into DIR, for a bug report. Your own files and unrelated variables are
    /// not saved
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    /// Report only faults of the node, in one line, for NHC and HealthCheckProgram
    #[arg(long)]
    node: bool,
    /// Also test writing to /dev/shm, within the free memory, and remove the test data
    #[arg(long, conflicts_with = "root")]
    active: bool,
    /// Check this running process instead, with its own root directory, variables and limits
    #[arg(long, value_name = "PID", conflicts_with_all = ["root", "save", "node", "nodes", "active", "program"])]
    pid: Option<u32>,
    /// A program whose libraries and MPI are checked too. It is not run
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Prometheus,
}

pub fn run(arguments: Arguments) -> Done {
    let root = open_root(arguments.root.as_deref())?;
    let saved = if root.is_host() {
        None
    } else {
        Saved::read(&root)?
    };
    let mode = chosen_mode(&arguments, saved.as_ref());
    let mut policy = arguments.wishes.policy(mode.unwrap_or(Mode::Report));
    let launch = choose_launch(&arguments, &root, saved.as_ref())?;
    if let Some(saved) = &saved {
        policy.needs = policy.needs.or(&saved.needs);
        policy.skips.extend(&saved.skips);
    }
    let mut findings = if policy.mode == Mode::Off {
        Vec::new()
    } else if let Some(pid) = arguments.pid {
        judge_process(pid, &policy)?
    } else {
        judge(&arguments, root, saved, &launch, &mut policy)?
    };
    if arguments.active && !policy.skips.contains(Id::ShmSmall) {
        findings.push(trial_write::try_shm(&Root::host(), &launch, &policy));
    }
    if launch.is_health_check() {
        findings.retain(|finding| finding.level.is_problem() && finding.owner == Owner::Node);
    }
    let decision = decide(&findings, &policy, false);
    let mut findings = decision.shown.clone();
    findings.sort_by_key(|finding| finding.id);
    match arguments.format {
        Format::Text if mode.is_some() => {
            print(&formats::verdict(&decision, "", "the step", Some("--skip")))?
        }
        Format::Text if launch.is_health_check() => print(&formats::one_line(&findings))?,
        Format::Text => print(&formats::table(&findings, wants_colour()))?,
        Format::Json => {
            let when = match arguments.pid {
                Some(_) => When::Run,
                None => When::Start,
            };
            print_json(&formats::json(&findings, when))?
        }
        Format::Prometheus => print(&formats::prometheus(&findings))?,
    }
    Ok(exit_code(has_fail(&findings)))
}

/// Returns the plugin's mode to imitate. `None` stands for the command's own table.
fn chosen_mode(arguments: &Arguments, saved: Option<&Saved>) -> Option<Mode> {
    if arguments.mode.is_some() {
        return arguments.mode;
    }
    // A check without --mode is saved as `Report`.
    match saved?.mode {
        Mode::Report => None,
        mode => Some(mode),
    }
}

fn choose_launch(
    arguments: &Arguments,
    root: &Root,
    saved: Option<&Saved>,
) -> Result<Launch, Failure> {
    let mut launch = match saved {
        Some(saved) => saved_launch(arguments, saved)?,
        None => own_launch(arguments),
    };
    launch.nodes = arguments.nodes.unwrap_or(launch.nodes);
    if !root.is_host() {
        launch.cwd = "/".into();
    }
    Ok(launch)
}

fn saved_launch(arguments: &Arguments, saved: &Saved) -> Result<Launch, Failure> {
    let launch = saved.launch();
    if arguments.node && !launch.is_health_check() {
        return Err(Failure::usage(
            "this tree was saved as a job sees the node; for --node, save it with --node too",
        ));
    }
    if !arguments.program.is_empty() {
        note(
            "slurm-preflight: this tree was saved with its program, so the saved program is checked\n",
        );
    }
    Ok(launch)
}

fn own_launch(arguments: &Arguments) -> Launch {
    let program = arguments.program.clone();
    if !arguments.node {
        return Launch::new(Front::Command, program, Env::of_this_process());
    }
    // A health check answers for the jobs to come, whoever runs it and from where.
    Launch {
        nodes: 2,
        ..Launch::new(Front::HealthCheck, program, Env::default())
    }
}

fn judge(
    arguments: &Arguments,
    root: Root,
    saved: Option<Saved>,
    launch: &Launch,
    policy: &mut Policy,
) -> Result<Vec<Finding>, Failure> {
    if saved.is_none() && arguments.save.is_none() {
        let vantage = Vantage {
            root,
            ..Vantage::default()
        };
        return Ok(run_checks(&vantage, launch, policy, |_| ()).findings);
    }
    let answers = saved.map(|saved| saved.answers).unwrap_or_default();
    let journal = Arc::new(Journal::new(answers, arguments.save.clone()));
    let vantage = Vantage {
        root: root.with_journal(Arc::clone(&journal)),
        ..Vantage::default()
    };
    let Some(dir) = &arguments.save else {
        return Ok(run_checks(&vantage, launch, policy, |_| ()).findings);
    };
    Saved::make_room(dir)?;
    policy.reads_everything = true;
    let write = |facts: &Facts| {
        if let Err(why) = Saved::write(dir, facts, policy, &journal) {
            log::error!("cannot save {why}");
        }
    };
    let findings = run_checks(&vantage, launch, policy, write).findings;
    if !Saved::is_in(dir) {
        let dir = dir.display();
        return Err(format!("{dir} is not complete; -v shows how far the checks got").into());
    }
    note(&format!(
        "slurm-preflight: saved; `slurm-preflight check --root {}` repeats this check anywhere\n",
        printable(&dir.to_string_lossy())
    ));
    Ok(findings)
}

fn judge_process(pid: u32, policy: &Policy) -> Result<Vec<Finding>, Failure> {
    let judge = |pipe| {
        let policy = Policy {
            is_asked: false,
            ..policy.clone()
        };
        let judged = inspection::program::judge(pid, None, &policy);
        let _ = serde_json::to_writer(pipe, &judged.map(|judged| judged.findings));
    };
    let (answer, _) = isolate(policy.deadline, judge);
    let Ok(reading) = serde_json::from_slice::<Reading<_>>(&answer) else {
        let deadline = policy.deadline;
        return Err(
            format!("the files of process {pid} could not be read within {deadline:?}").into(),
        );
    };
    reading.map_err(|error| cannot_inspect(pid, &error).into())
}

fn cannot_inspect(pid: u32, error: &Unreadable) -> String {
    if error.is_absent() {
        return format!("no process {pid} is running on this machine");
    }
    if error.is_denied() {
        return format!(
            "process {pid} belongs to another user, or does not let other processes inspect it"
        );
    }
    error.to_string()
}
