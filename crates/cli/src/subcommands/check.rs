//! `check`: the plugin's checks, on this process's own surroundings or on a saved tree.

use super::common::{
    Done, Failure, Wishes, exit_code, has_fail, note, open_root, print, print_json, wants_colour,
};
use super::saved::Saved;
use crate::report::formats;
use checks::files::{Journal, Reading, Root};
use checks::inspection;
use checks::pipeline::isolate;
use checks::pipeline::run_checks;
use checks::probe::{Facts, Vantage, cgroup, shm, surroundings};
use checks::workload::{Env, Front, Launch};
use protocol::finding::text::printable;
use protocol::finding::{Bytes, Finding, Id, Level, MIB, Owner, Subject, When};
use protocol::policy::{Mode, Policy, decide};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

/// Three times a container's default /dev/shm.
const TRIAL_WRITE: u64 = 192 * MIB;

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
    let saved_mode = saved
        .as_ref()
        .map(|saved| saved.mode)
        .filter(|mode| *mode != Mode::Report);
    let mode = arguments.mode.or(saved_mode);
    let mut policy = arguments.wishes.policy(mode.unwrap_or(Mode::Report));
    let launch = choose_launch(&arguments, &root, saved.as_ref())?;
    if let Some(saved) = &saved {
        policy.needs = policy.needs.or(&saved.needs);
        policy.skips.extend(&saved.skips);
    }
    let mut findings = match policy.mode {
        Mode::Off => Vec::new(),
        _ if arguments.pid.is_some() => judge_process(arguments.pid.unwrap_or_default(), &policy)?,
        _ => judge(&arguments, root, saved, &launch, &mut policy)?,
    };
    if arguments.active && !policy.skips.contains(Id::ShmSmall) {
        findings.push(try_shm(&Root::host(), &launch, &policy));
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
        Format::Json => print_json(&formats::json(
            &findings,
            if arguments.pid.is_some() {
                When::Run
            } else {
                When::Start
            },
        ))?,
        Format::Prometheus => print(&formats::prometheus(&findings))?,
    }
    Ok(exit_code(has_fail(&findings)))
}

fn choose_launch(
    arguments: &Arguments,
    root: &Root,
    saved: Option<&Saved>,
) -> Result<Launch, Failure> {
    let mut launch = match saved {
        Some(saved) if arguments.node && !saved.launch().is_health_check() => {
            return Err(Failure::usage(
                "this tree was saved as a job sees the node; for --node, save it with --node too",
            ));
        }
        // A health check answers for the jobs to come, whoever runs it and from where.
        None if arguments.node => Launch {
            nodes: 2,
            ..Launch::new(
                Front::HealthCheck,
                arguments.program.clone(),
                Env::default(),
            )
        },
        Some(saved) => {
            if !arguments.program.is_empty() {
                note(
                    "slurm-preflight: this tree was saved with its program, so the saved program is checked\n",
                );
            }
            saved.launch()
        }
        None => Launch::new(
            Front::Command,
            arguments.program.clone(),
            Env::of_this_process(),
        ),
    };
    launch.nodes = arguments.nodes.unwrap_or(launch.nodes);
    if !root.is_host() {
        launch.cwd = "/".into();
    }
    Ok(launch)
}

fn judge(
    arguments: &Arguments,
    root: Root,
    saved: Option<Saved>,
    launch: &Launch,
    policy: &mut Policy,
) -> Result<Vec<Finding>, Failure> {
    if saved.is_none() && arguments.save.is_none() {
        return Ok(run_checks(
            &Vantage {
                root,
                ..Vantage::default()
            },
            launch,
            policy,
            |_| (),
        )
        .findings);
    }
    let journal = Arc::new(Journal::new(
        saved.map(|saved| saved.answers).unwrap_or_default(),
        arguments.save.clone(),
    ));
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
        return Err(format!(
            "{} is not complete; -v shows how far the checks got",
            dir.display()
        )
        .into());
    }
    note(&format!(
        "slurm-preflight: saved; `slurm-preflight check --root {}` repeats this check anywhere\n",
        printable(&dir.to_string_lossy())
    ));
    Ok(findings)
}

fn judge_process(pid: u32, policy: &Policy) -> Result<Vec<Finding>, Failure> {
    let judge = |pipe| {
        let judged = inspection::program::judge(
            pid,
            None,
            &Policy {
                is_asked: false,
                ..policy.clone()
            },
        );
        let _ = serde_json::to_writer(pipe, &judged.map(|judged| judged.findings));
    };
    let (answer, _) = isolate(policy.deadline, judge);
    match serde_json::from_slice::<Reading<_>>(&answer) {
        Ok(Ok(findings)) => Ok(findings),
        Ok(Err(error)) if error.is_absent() => {
            Err(format!("no process {pid} is running on this machine").into())
        }
        Ok(Err(error)) if error.is_denied() => Err(format!(
            "process {pid} belongs to another user, or does not let other processes inspect it"
        )
        .into()),
        Ok(Err(error)) => Err(error.into()),
        Err(_) => Err(format!(
            "the files of process {pid} could not be read within {:?}",
            policy.deadline
        )
        .into()),
    }
}

fn try_shm(root: &Root, launch: &Launch, policy: &Policy) -> Finding {
    let cgroups = cgroup::read(root, None).unwrap_or_default();
    let knows_limits = !cgroups
        .unreadable
        .iter()
        .any(|(which, _)| *which == cgroup::Controller::Memory);
    let rooms = [
        cgroups.headroom().map(|(room, _)| room),
        cgroup::meminfo(root, "MemAvailable"),
    ];
    let Some(room) = rooms.into_iter().flatten().min().filter(|_| knows_limits) else {
        return Finding::unknown(
            Id::ShmSmall,
            "wrote nothing to /dev/shm: the free memory is not known",
        );
    };
    // The pages count against the memory limit, and the test must not cause the kill that it is to prevent.
    let wanted = policy.needs.shm.unwrap_or(TRIAL_WRITE);
    let amount = wanted.min(room / 2 / MIB * MIB);
    let limited = if amount < wanted {
        ", half of the memory that is left"
    } else {
        ""
    };
    match shm::try_writing(amount) {
        Ok(()) => Finding::ok(
            Id::ShmSmall,
            format!("wrote {} to /dev/shm{limited}", Bytes(amount)),
        )
        .about(Subject::aspect("write")),
        Err((written, why)) => {
            let message = format!(
                "a write of {} to /dev/shm failed after {}",
                Bytes(amount),
                Bytes(written)
            );
            let is_the_jobs = surroundings::read(root, launch, None, None, false).has_own_shm;
            // Whether the node is at fault, and not a running job, is for the finding about its room to say.
            let owner = if is_the_jobs { Owner::Job } else { Owner::Site };
            Finding::new(Id::ShmSmall, Level::Fail, owner, message)
                .cause(why.to_string())
                .about(Subject::aspect("write"))
        }
    }
}
