//! The one way through, for the plugin and the command: probe and judge, within a deadline.

use crate::checks::{self, Outcome};
use crate::finding::{Finding, Id};
use crate::policy::Policy;
use crate::probe::{Basics, Facts, Launch, Root, bundle};
use crate::sys::{Ending, isolate};
use serde::{Deserialize, Serialize};
use std::io::Write;
use std::os::fd::AsFd;
use std::rc::Rc;

/// The probe answers twice, so that a stalled home directory does not hide a full /dev/shm.
#[derive(Serialize, Deserialize)]
enum Answer {
    Basics(Vec<Finding>),
    Whole(Outcome),
}

/// `first` runs in the probe's process, before anything else.
pub fn inspect(root: &Root, launch: &Launch, policy: &Policy, first: impl FnOnce()) -> Outcome {
    let keep = launch.step_cgroup.as_ref().map(|step| step.location.mount.dir.as_fd());
    let result = isolate(policy.deadline, keep, |pipe| {
        first();
        probe(root, launch.clone(), policy, |answer| {
            let mut line = serde_json::to_vec(&answer).unwrap_or_default();
            line.push(b'\n');
            let _ = pipe.write_all(&line);
        });
    });
    let (lines, why) = match result {
        Ok((lines, Ending::Exited)) => (lines, "the probe crashed".to_owned()),
        Ok((lines, Ending::Killed)) => {
            (lines, format!("a file system or a driver did not answer within {:?}", policy.deadline))
        }
        Err(error) => (Vec::new(), format!("the probe could not be started: {error}")),
    };
    let (mut findings, unchecked) =
        match lines.rsplit(|byte| *byte == b'\n').find_map(|line| serde_json::from_slice(line).ok()) {
            Some(Answer::Whole(outcome)) => return outcome,
            Some(Answer::Basics(findings)) => (findings, "only /dev/shm and the cgroup were checked"),
            None => (Vec::new(), "nothing was checked"),
        };
    if !policy.skips.contains(Id::ProbeFailed) {
        findings.insert(0, Finding::unknown(Id::ProbeFailed, format!("{unchecked}: {why}")));
    }
    Outcome { findings, fabric: None }
}

fn probe(root: &Root, mut launch: Launch, policy: &Policy, mut answer: impl FnMut(Answer)) {
    let named = launch.env.raw("SLURM_CONTAINER").filter(|dir| launch.in_plugin() && !dir.is_empty());
    let bundle = match named.map(|dir| bundle::read(&launch.cwd.join(dir))).transpose() {
        Ok(bundle) => bundle.map(Rc::new),
        Err(error) => {
            let findings = vec![Finding::unknown(
                Id::ContainerUnchecked,
                format!("the container was not checked: {error}"),
            )];
            return answer(Answer::Whole(Outcome { findings, fabric: None }));
        }
    };
    launch.bundle.clone_from(&bundle);
    let root = bundle.as_ref().map_or(root, |bundle| &bundle.root);

    let basics = Basics::gather(root, &launch, policy);
    answer(Answer::Basics(checks::judge_basics(&basics, &launch, policy)));
    answer(Answer::Whole(checks::judge(&Facts::gather(root, launch, policy, basics), policy)));
}
