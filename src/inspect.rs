//! The one way through, for the plugin and the command: probe and judge, within a deadline.

use crate::checks::{self, Outcome};
use crate::debug;
use crate::files::Root;
use crate::finding::{Finding, Id};
use crate::forecast::Forecast;
use crate::policy::Policy;
use crate::probe::meeting::Reach;
use crate::probe::{Basics, Facts, Vantage, bundle};
use crate::sys::{Ending, isolate};
use crate::workload::mpi::Banner;
use crate::workload::program::Program;
use crate::workload::walk;
use crate::workload::{Blind, Change, Launch};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Stage {
    Basics,
    Node,
    Program,
}

impl Stage {
    fn what_is_left(self) -> &'static str {
        match self {
            Self::Basics => "only /dev/shm and the cgroup were checked",
            Self::Node => "the node was checked, but not the program",
            Self::Program => "the name of the ranks' rendezvous host was not resolved",
        }
    }
}

/// The probe answers as it goes, so that a stalled home directory does not hide a full /dev/shm or a dead port.
#[derive(Serialize, Deserialize)]
enum Answer {
    Partial(Stage, Outcome),
    Whole(Outcome),
    /// A line for the log, with its level as a number. The probe has closed the log's descriptors.
    Log(usize, String),
}

/// `meanwhile` runs in the probe's process, once all has been read.
pub fn inspect(
    vantage: &Vantage,
    launch: &Launch,
    policy: &Policy,
    meanwhile: impl FnOnce(&Facts),
) -> Outcome {
    let keep = vantage.step_cgroup.as_ref().map(|step| step.location.mount.dir.as_fd());
    let result = isolate(policy.deadline, keep, |pipe| {
        if log::max_level() > log::LevelFilter::Off
            && let Ok(pipe) = pipe.try_clone()
        {
            debug::send_to(log::max_level(), move |level, line| {
                send(&pipe, &Answer::Log(level as usize, line.into()))
            });
        }
        let facts = gather(vantage, launch.clone(), policy, |stage, outcome| {
            send(pipe, &Answer::Partial(stage, outcome))
        });
        meanwhile(&facts);
        send(pipe, &Answer::Whole(judge(&facts, policy)));
    });
    // The admin must learn of this whatever is skipped, since Slurm may drain the node for it.
    let is_stuck = matches!(result, Ok((_, Ending::Stuck)));
    let (lines, why) = match result {
        Ok((lines, Ending::Exited)) => (lines, "the probe crashed".to_owned()),
        Ok((lines, Ending::Killed)) => {
            (lines, format!("a file system or a driver did not answer within {:?}", policy.deadline))
        }
        Ok((lines, Ending::Stuck)) => (
            lines,
            format!(
                "a file system or a driver did not answer within {:?}, and the probe is stuck in the kernel. \
                 If it is still there when the step ends, Slurm may drain this node",
                policy.deadline
            ),
        ),
        Err(error) => (Vec::new(), format!("the probe could not be started: {error}")),
    };
    let (mut outcome, mut unchecked) = (Outcome::default(), "nothing was checked");
    for answer in lines.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
        match answer {
            Answer::Whole(outcome) => return outcome,
            Answer::Partial(stage, partial) => (outcome, unchecked) = (partial, stage.what_is_left()),
            Answer::Log(level, line) => {
                log::log!(
                    log::Level::iter().find(|known| *known as usize == level).unwrap_or(log::Level::Debug),
                    "{line}"
                );
            }
        }
    }
    if is_stuck || !policy.skips.contains(Id::ProbeFailed) {
        outcome.findings.insert(0, Finding::unknown(Id::ProbeFailed, format!("{unchecked}: {why}")));
    }
    outcome
}

fn send(mut pipe: &File, answer: &Answer) {
    let mut line = serde_json::to_vec(answer).unwrap_or_default();
    line.push(b'\n');
    let _ = pipe.write_all(&line);
}

pub fn judge(facts: &Facts, policy: &Policy) -> Outcome {
    checks::judge(facts, Forecast::new(facts, &policy.needs).as_ref(), policy)
}

/// `so_far` gets what can be said before each step that may stall.
pub fn gather(
    vantage: &Vantage,
    launch: Launch,
    policy: &Policy,
    mut so_far: impl FnMut(Stage, Outcome),
) -> Facts {
    let named = launch.env.raw("SLURM_CONTAINER").filter(|dir| launch.in_plugin() && !dir.is_empty());
    let (bundle, unread) = match named.map(|dir| bundle::read(&launch.cwd.join(dir))).transpose() {
        Ok(bundle) => (bundle, None),
        // As under IgnoreFileConfigJson. The node is still worth checking.
        Err(error) => {
            log::debug!("the container is not checked: {error}");
            (None, Some(Blind::Container { launcher: "srun --container".into(), checks_itself: false }))
        }
    };
    let root = bundle.as_ref().map_or(&vantage.root, |bundle| &bundle.root);
    let basics = Basics::gather(root, vantage, bundle.as_ref(), &launch, policy);
    let unseen = unread.clone().or(walk::container_launcher(&launch.argv)).unwrap_or(Blind::NotFound);
    let mut facts = Facts::basic(launch, Program::blind(unseen).workload, basics);
    // Until the program has been read, anything may lie between us and it.
    let change = std::mem::replace(&mut facts.launch.change, Change::Possible);
    so_far(Stage::Basics, Outcome { findings: checks::judge_basics(&facts, policy), ..Outcome::default() });
    if facts.add_node(root, policy) && !facts.launch.argv.is_empty() {
        let mut outcome = judge(&facts, policy);
        outcome.findings.retain(|finding| finding.id != Id::MpiAbi);
        so_far(Stage::Node, Outcome { fabric: None, ..outcome });
    }
    facts.launch.change = change;

    let program = unread.map_or_else(|| read_program(root, &mut facts.launch, policy), Program::blind);
    facts.add_program(root, program, policy);
    let address = facts.meeting.as_ref().and_then(|meeting| meeting.address.as_ref());
    if facts.launch.in_plugin() && address.is_some_and(|(_, _, reach)| *reach == Reach::Unknown) {
        so_far(Stage::Program, judge(&facts, policy));
        facts.add_meeting(root, true);
    }
    facts
}

fn read_program(root: &Root, launch: &mut Launch, policy: &Policy) -> Program {
    let banner = if policy.reads_everything { Banner::ForItsName } else { Banner::IfNeeded };
    let mut closure = None;
    let workload = root.answer("workload", || {
        let program = walk::read(root, launch, banner);
        closure = program.closure;
        program.workload
    });
    Program { workload, closure }
}
