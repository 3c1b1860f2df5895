//! `check`: the plugin's checks, on this process's own surroundings or on a saved tree.

use super::{Done, Wishes, exit_code, has_fail, open_root, print, print_json, wants_colour};
use crate::finding::{Bytes, Finding, Id, Level, MIB, Owner};
use crate::inspect::inspect;
use crate::policy::{Mode, Policy};
use crate::probe::{Env, Front, Launch, Root, cgroup, shm};
use crate::report::{self, formats};
use std::ffi::OsString;
use std::path::PathBuf;

/// Three times a container's default /dev/shm.
const TRIAL_WRITE: u64 = 192 * MIB;

#[derive(clap::Parser)]
pub struct Arguments {
    #[command(flatten)]
    wishes: Wishes,
    /// Judge and print as the plugin would in this mode: off, warn, report or strict
    #[arg(long, value_parser = Mode::parse_for_user, conflicts_with = "node")]
    mode: Option<Mode>,
    /// Judge for a job of this many nodes [default: the step's, or 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// How to print the findings
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
    /// Judge the /sys, /proc and /dev below DIR instead
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Only what the node is at fault for, in one line: for NHC and HealthCheckProgram
    #[arg(long)]
    node: bool,
    /// Also write to /dev/shm, within the memory headroom, and clean up
    #[arg(long, conflicts_with = "root")]
    active: bool,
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
    let (root, policy) = (
        open_root(arguments.root.as_deref())?,
        arguments.wishes.policy(arguments.mode.unwrap_or(Mode::Report)),
    );
    // A health check answers for the jobs to come, whoever runs it and from where.
    let env = if arguments.node { Env::default() } else { Env::of_this_process() };
    let mut launch = Launch::new(Front::Command, arguments.program, env);
    launch.for_any_user = arguments.node;
    launch.nodes = arguments.nodes.unwrap_or(if arguments.node { 2 } else { launch.nodes });
    if !root.is_host() {
        launch.cwd = "/".into();
    }

    let mut findings = inspect(&root, &launch, &policy, || ()).findings;
    if arguments.active && !policy.skips.contains(Id::ShmSmall) {
        findings.push(try_shm(&root, &policy));
        findings.sort_by_key(|finding| finding.id);
    }
    if arguments.node {
        findings.retain(|finding| finding.level.is_problem() && finding.owner == Owner::Node);
    }
    findings.retain(|finding| policy.mode.shows(finding));
    match arguments.format {
        Format::Text if arguments.mode.is_some() => print(&as_the_plugin(&findings, &policy))?,
        Format::Text if arguments.node => print(&formats::one_line(&findings))?,
        Format::Text => print(&formats::table(&findings, wants_colour()))?,
        Format::Json => print_json(&formats::json(&findings))?,
        Format::Prometheus => print(&formats::prometheus(&findings))?,
    }
    Ok(exit_code(has_fail(&findings)))
}

fn as_the_plugin(findings: &[Finding], policy: &Policy) -> String {
    let mut text: String = findings.iter().map(|finding| report::for_user(finding, "", &[])).collect();
    let mut ids: Vec<_> =
        findings.iter().filter(|finding| policy.refuses(finding, false)).map(|finding| finding.id).collect();
    ids.dedup();
    if !ids.is_empty() {
        text += &report::refusal("the step", report::Refused::Everywhere, &ids, Some("--skip"));
    }
    text
}

fn try_shm(root: &Root, policy: &Policy) -> Finding {
    let cgroups = cgroup::read(root, None).unwrap_or_default();
    let knows_limits = !cgroups.unreadable.iter().any(|(which, _)| *which == cgroup::Controller::Memory);
    let rooms = [cgroups.headroom().map(|(room, _)| room), cgroup::meminfo(root, "MemAvailable")];
    let Some(room) = rooms.into_iter().flatten().min().filter(|_| knows_limits) else {
        return Finding::unknown(Id::ShmSmall, "wrote nothing to /dev/shm: the free memory is not known");
    };
    // The pages count against the memory limit, and the test must not cause the kill that it is to prevent.
    let wanted = policy.needs.shm.unwrap_or(TRIAL_WRITE);
    let amount = wanted.min(room / 2 / MIB * MIB);
    let limited = if amount < wanted { ", half of the memory that is left" } else { "" };
    match shm::try_writing(amount) {
        Ok(()) => Finding::ok(Id::ShmSmall, format!("wrote {} to /dev/shm{limited}", Bytes(amount))),
        Err((written, why)) => {
            let message = format!("a write of {} to /dev/shm failed after {}", Bytes(amount), Bytes(written));
            let owner = if crate::probe::surroundings::runtime(root, &Launch::default()).is_some() {
                Owner::Job
            } else {
                Owner::Node
            };
            Finding::new(Id::ShmSmall, Level::Fail, owner, message).cause(why)
        }
    }
}
