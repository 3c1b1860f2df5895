//! The one way through, for the plugin and the command: probe and judge, within a deadline.

use crate::checks::{self, Outcome};
use crate::debug;
use crate::files::Root;
use crate::finding::{Finding, Id};
use crate::forecast::Forecast;
use crate::policy::Policy;
use crate::probe::{Basics, Facts, Vantage, bundle};
use crate::sys::{Ending, isolate};
use crate::workload::command::{self, Command};
use crate::workload::mpi::Banner;
use crate::workload::program::Program;
use crate::workload::{Blind, Launch};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;

/// The probe answers twice, so that a stalled home directory does not hide a full /dev/shm.
#[derive(Serialize, Deserialize)]
enum Answer {
    Basics(Vec<Finding>),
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
        let facts = gather(vantage, launch.clone(), policy, |findings| send(pipe, &Answer::Basics(findings)));
        meanwhile(&facts);
        send(pipe, &Answer::Whole(judge(&facts, policy)));
    });
    let (lines, why) = match result {
        Ok((lines, Ending::Exited)) => (lines, "the probe crashed".to_owned()),
        Ok((lines, Ending::Killed)) => {
            (lines, format!("a file system or a driver did not answer within {:?}", policy.deadline))
        }
        Err(error) => (Vec::new(), format!("the probe could not be started: {error}")),
    };
    let (mut findings, mut unchecked) = (Vec::new(), "nothing was checked");
    for answer in lines.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
        match answer {
            Answer::Whole(outcome) => return outcome,
            Answer::Basics(basics) => {
                (findings, unchecked) = (basics, "only /dev/shm and the cgroup were checked")
            }
            Answer::Log(level, line) => {
                log::log!(
                    log::Level::iter().find(|known| *known as usize == level).unwrap_or(log::Level::Debug),
                    "{line}"
                );
            }
        }
    }
    if !policy.skips.contains(Id::ProbeFailed) {
        findings.insert(0, Finding::unknown(Id::ProbeFailed, format!("{unchecked}: {why}")));
    }
    Outcome { findings, fabric: None }
}

fn send(mut pipe: &File, answer: &Answer) {
    let mut line = serde_json::to_vec(answer).unwrap_or_default();
    line.push(b'\n');
    let _ = pipe.write_all(&line);
}

pub fn judge(facts: &Facts, policy: &Policy) -> Outcome {
    checks::judge(facts, Forecast::new(facts, &policy.needs).as_ref(), policy)
}

/// `early` gets what can be said before any path of the user's has been touched.
pub fn gather(vantage: &Vantage, launch: Launch, policy: &Policy, early: impl FnOnce(Vec<Finding>)) -> Facts {
    let named = launch.env.raw("SLURM_CONTAINER").filter(|dir| launch.in_plugin() && !dir.is_empty());
    let bundle = named.map(|dir| bundle::read(&launch.cwd.join(dir)));
    let is_unread_bundle = matches!(bundle, Some(Err(_)));
    let (bundle, container) = match (bundle.transpose(), command::container_launcher(&launch.argv)) {
        (Ok(None), Some(Command::Container { launcher, checks_itself })) => {
            (None, Some(Blind::Container { launcher, checks_itself }))
        }
        (Ok(bundle), _) => (bundle, None),
        // As under IgnoreFileConfigJson. The node is still worth checking.
        (Err(error), _) => {
            log::debug!("the container is not checked: {error}");
            (None, Some(Blind::Container { launcher: "srun --container".into(), checks_itself: false }))
        }
    };
    let root = bundle.as_ref().map_or(&vantage.root, |bundle| &bundle.root);
    let basics = Basics::gather(root, vantage, bundle.as_ref(), &launch, policy);
    let unseen = Program::blind(container.clone().unwrap_or(Blind::NotFound));
    let mut facts = Facts::basic(launch, unseen.workload, basics);
    early(checks::judge_basics(&facts, policy));

    let program = match container {
        Some(container) if is_unread_bundle => Program::blind(container),
        _ => read_program(root, &mut facts.launch, policy),
    };
    facts.add_program(root, program, policy);
    facts
}

fn read_program(root: &Root, launch: &mut Launch, policy: &Policy) -> Program {
    let banner = if policy.reads_everything { Banner::ForItsName } else { Banner::IfNeeded };
    let mut closure = None;
    let workload = root.answer("workload", || {
        let program = Program::read(root, launch, banner);
        closure = program.closure;
        program.workload
    });
    Program { workload, closure }
}
