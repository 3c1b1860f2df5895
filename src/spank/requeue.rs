//! In slurmstepd, as root: requeues the step's own job without some of its own nodes, as its owner could with scontrol.

use super::api;
use super::controller::{self, Job};
use crate::finding::text::{excerpt, printable};
use crate::finding::{Finding, Owner, When};
use crate::policy::{NoRequeue, Requeue, Situation};
use crate::report::{comment, hostlist, logfmt};
use crate::sys::within;
use crate::watch::Step;
use crate::watch::questions::{self, Answer, Wish};
use std::io;
use std::time::{Duration, Instant, SystemTime};

impl From<io::Error> for NoRequeue {
    fn from(error: io::Error) -> Self {
        Self::Slurm(error.to_string())
    }
}

pub fn not_requeued(job: u32, why: &NoRequeue) -> String {
    format!("preflight: job {job} was not requeued: {}\n", printable(&why.to_string()))
}

/// `wish` is the task's word.
pub fn answer(step: &Step, started: SystemTime, wish: &Wish) -> Answer {
    let job = step.origin.step.job;
    let Some(wanted) = step.policy.requeue else { return Answer::default() };
    match requeue(step, wanted, started, wish) {
        Ok(nodes) => Answer {
            is_requeued: true,
            text: format!("preflight: job {job} is requeued, to run without {nodes}\n"),
        },
        Err(why) => {
            let text = not_requeued(job, &why);
            api::log(text.trim_end());
            Answer { is_requeued: false, text }
        }
    }
}

fn requeue(step: &Step, wanted: Requeue, started: SystemTime, wish: &Wish) -> Result<String, NoRequeue> {
    let asked = Instant::now();
    let job = controller::running_job(step.origin.step.job)?
        .ok_or(NoRequeue::Slurm("it is no longer running".into()))?;
    let own_nodes = hostlist::expand(&job.nodes).unwrap_or_default();
    let mut bad = hostlist::expand(&wish.nodes).unwrap_or_default();
    bad.retain(|node| own_nodes.contains(node));
    if bad.is_empty() {
        return Err(NoRequeue::NotTheNodes);
    }
    let situation = Situation {
        had_this_shortage_before: wish.is_a_shortage && was_requeued_for(&job, wish),
        ..situation(step, &job, started, &bad)
    };
    wanted.check(&situation)?;
    let bad = hostlist::compress(bad.iter().map(String::as_str));
    let excluded = if job.excluded.is_empty() { bad.clone() } else { format!("{},{bad}", job.excluded) };
    if !controller::could_run_without(&job, &excluded)? {
        return Err(NoRequeue::NoOtherNodes);
    }
    let finding = Finding::fail(wish.id, Owner::Node, format!("the job is requeued, to run without {bad}"))
        .figure("tries", situation.earlier_tries + 1)
        .figure("run", job.restarts);
    // First, since a job that is being ended takes none. Without it the tries could not be counted.
    let origin = logfmt::Origin { node: excerpt(&bad), ..step.origin.clone() };
    controller::set_comment(
        &job,
        &comment::append(&job.admin_comment, &comment::line("requeued", &origin, &finding)),
    )?;
    // Later, the task may have given up and let the script go on.
    let is_in_time = asked.elapsed() < questions::PATIENCE / 2;
    let called = if is_in_time { controller::requeue(&job) } else { Err(io::ErrorKind::TimedOut.into()) };
    // An error may only mean that another step was quicker, or that the answer was lost.
    if controller::has_restarted(&job).is_ok_and(|has| !has) || !is_in_time {
        let _ = controller::set_comment(&job, &job.admin_comment);
        return Err(called.err().unwrap_or(io::Error::other("it is no longer running")).into());
    }
    api::log(&logfmt::line("requeued", When::Start, &step.origin, &finding.figure("excluded", &*bad)));
    if let Err(error) = controller::exclude(&job, &excluded) {
        api::log(&format!("preflight: job {} is requeued, but may run on {bad} again: {error}", job.id));
    }
    Ok(bad)
}

fn was_requeued_for(job: &Job, wish: &Wish) -> bool {
    let comment = String::from_utf8_lossy(&job.admin_comment);
    comment::parse(&comment).filter(comment::is_a_requeue).any(|line| line.get("id") == Some(&wish.id.name()))
}

fn situation(step: &Step, job: &Job, started: SystemTime, bad: &[String]) -> Situation {
    let (id, comment) = (step.origin.step, String::from_utf8_lossy(&job.admin_comment));
    Situation {
        had_this_shortage_before: false,
        is_batch: job.is_batch,
        may_be_requeued: job.may_be_requeued,
        is_heterogeneous: job.leader != 0,
        earlier_tries: comment::parse(&comment).filter(comment::is_a_requeue).count() as u32,
        had_an_earlier_step: !id.is_shell() && id.step > 0,
        // Before the script itself there was only the Prolog, however slow.
        ran_before_this_step: if id.is_batch() {
            Duration::ZERO
        } else {
            started.duration_since(job.start).unwrap_or_default()
        },
        requires_a_bad_node: hostlist::expand(&job.required)
            .is_none_or(|required| required.iter().any(|node| bad.contains(node))),
    }
}

/// Slurm has truncated the last run's output, so this run says it again. Nothing if it was requeued by someone else.
pub fn why_requeued(step: &Step) -> Answer {
    let id = step.origin.step.job;
    let Ok(Ok(Some(job))) = within(Duration::from_secs(5), move || controller::running_job(id)) else {
        return Answer::default();
    };
    let (comment, last_run) =
        (String::from_utf8_lossy(&job.admin_comment), job.restarts.wrapping_sub(1).to_string());
    let line = comment::parse(&comment)
        .filter(comment::is_a_requeue)
        .find(|line| line.get("run") == Some(&&*last_run));
    let text = line.map(|line| {
        let [id, node, tries] = ["id", "node", "tries"].map(|key| excerpt(line.get(key).unwrap_or(&"?")));
        format!(
            "preflight: this job was requeued (try {tries}), because {node} had the fault {id}. \
             Its script now starts again from its first line, without {node}. For details, run `slurm-preflight explain {id}`\n"
        )
    });
    Answer { is_requeued: false, text: text.unwrap_or_default() }
}
