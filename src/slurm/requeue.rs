//! In slurmstepd, as root: requeues the step's own job without some of its own nodes, as its owner could with scontrol.
//!
//! The job's Comment, which belongs to its owner, carries the reason to the next run.

use super::api;
use super::controller::{self, Job};
use super::more_memory::request_of;
use crate::os::with_timeout;
use crate::prepared::Prepared;
use crate::questions::{self, Answer};
use protocol::finding::text::{excerpt, printable};
use protocol::finding::{Finding, MIB, Owner, When};
use protocol::memory::Per;
use protocol::policy::{NoRequeue, Requeue, RequeueRequest, Situation};
use protocol::report::{comment, hostlist, logfmt};
use std::io;
use std::time::{Duration, Instant};

pub fn not_requeued(job: u32, why: &NoRequeue) -> String {
    format!("preflight: {}\n", printable(&why.line(job)))
}

/// `request` is the task's word.
pub fn answer(prepared: &Prepared, request: &RequeueRequest) -> Answer {
    let step = &prepared.step;
    let job = step.origin.step.job;
    let Some(wanted) = step.policy.requeue else { return Answer::default() };
    match requeue(prepared, wanted, request) {
        Ok(nodes) => Answer {
            must_not_start: true,
            text: format!("preflight: job {job} is requeued, to run without {nodes}\n"),
            ..Answer::default()
        },
        Err(why) => {
            let text = not_requeued(job, &why);
            api::log(text.trim_end());
            Answer { text, ..Answer::default() }
        }
    }
}

fn requeue(prepared: &Prepared, wanted: Requeue, request: &RequeueRequest) -> Result<String, NoRequeue> {
    let step = &prepared.step;
    let asked = Instant::now();
    let job = controller::running_job(step.origin.step.job)?
        .ok_or(NoRequeue::Slurm("it is no longer running".into()))?;
    let own_nodes = hostlist::expand(&job.nodes).unwrap_or_default();
    let mut bad = hostlist::expand(&request.nodes).unwrap_or_default();
    bad.retain(|node| own_nodes.contains(node));
    if bad.is_empty() {
        return Err(NoRequeue::NotTheNodes);
    }
    let text = String::from_utf8_lossy(&job.comment);
    let mut earlier = comment::requeues(&text, job.restarts);
    earlier.retain(|_, line| comment::requests(line).is_none());
    let had_this_fault = earlier.values().any(|line| line.get("id") == Some(&request.id.name()));
    let situation = Situation {
        had_this_shortage_before: request.is_a_shortage && had_this_fault,
        earlier_tries: earlier.len() as u32,
        ..situation(prepared, &job, &bad)
    };
    wanted.check(&situation)?;
    let bad = hostlist::compress(bad.iter().map(String::as_str));
    let excluded = if job.excluded.is_empty() { bad.clone() } else { format!("{},{bad}", job.excluded) };
    if !could_run_without(prepared, &job, &excluded)? {
        return Err(NoRequeue::NoOtherNodes);
    }
    let finding =
        Finding::fail(request.id, Owner::Node, format!("the job is requeued, to run without {bad}"))
            .figure("tries", situation.earlier_tries + 1)
            .figure("run", job.restarts);
    // First, since a job that is being ended takes none, and the tries could not be counted without it.
    let origin = logfmt::Origin { node: excerpt(&bad), ..step.origin.clone() };
    let line = comment::line("requeued", &origin, &finding);
    controller::set_comment(&job, comment::append(&job.comment, &line))?;
    if step.policy.comments {
        controller::add_admin_comment(&job, &line)?;
    }
    // Later, the task may have given up and let the script go on.
    let is_in_time = asked.elapsed() < questions::TIMEOUT / 2;
    let called = if is_in_time { controller::requeue(&job) } else { Err(io::ErrorKind::TimedOut.into()) };
    // An error may only mean that another step was quicker, or that the answer was lost.
    if controller::has_restarted(&job).is_ok_and(|has| !has) || !is_in_time {
        return Err(called.err().unwrap_or(io::Error::other("it is no longer running")).into());
    }
    api::log(&logfmt::line("requeued", When::Start, &step.origin, &finding.figure("excluded", &*bad)));
    if let Err(error) = controller::exclude(&job, &excluded) {
        api::log(&format!("preflight: job {} is requeued, but may run on {bad} again: {error}", job.id));
    }
    Ok(bad)
}

/// If Slurm has another objection to such a job, only the size of the partition tells.
fn could_run_without(prepared: &Prepared, job: &Job, excluded: &str) -> io::Result<bool> {
    if let Some(answer) = controller::could_run(job, &job.needs.memory, excluded, &prepared.user)? {
        return Ok(answer);
    }
    let nodes = controller::partition(&job.needs.partition_account_and_qos()[0])?.nodes;
    let [nodes, excluded] =
        [&nodes.to_string_lossy(), excluded].map(|list| hostlist::expand(list).unwrap_or_default());
    Ok(nodes.iter().filter(|node| !excluded.contains(node)).count() >= job.needs.nodes as usize)
}

fn situation(prepared: &Prepared, job: &Job, bad: &[String]) -> Situation {
    let id = prepared.step.origin.step;
    Situation {
        is_batch: job.is_batch,
        may_be_requeued: job.may_be_requeued,
        is_heterogeneous: job.leader != 0,
        had_an_earlier_step: !id.is_shell() && id.step > 0,
        // Before the script itself there was only the Prolog, however slow.
        ran_before_this_step: if id.is_batch() {
            Duration::ZERO
        } else {
            prepared.started.duration_since(job.start).unwrap_or_default()
        },
        requires_a_bad_node: hostlist::expand(&job.required)
            .is_none_or(|required| required.iter().any(|node| bad.contains(node))),
        ..Situation::default()
    }
}

/// Slurm has truncated the last run's output, so this run says it again. Nothing if it was requeued by someone else.
pub fn why_requeued(prepared: &Prepared) -> Answer {
    let id = prepared.step.origin.step.job;
    let Ok(Ok(Some(job))) = with_timeout(Duration::from_secs(5), move || controller::running_job(id)) else {
        return Answer::default();
    };
    let comment = String::from_utf8_lossy(&job.comment);
    let Some(line) = comment::requeues(&comment, job.restarts).remove(&job.restarts.wrapping_sub(1)) else {
        return Answer::default();
    };
    let (reason, field) = (comment::reason(&line), |key| excerpt(line.get(key).unwrap_or(&"?")));
    let Some((had, next)) = comment::requests(&line) else {
        let [id, node, tries] = ["id", "node", "tries"].map(field);
        let text = format!(
            "preflight: this job was requeued (try {tries}), because {reason}. \
             Its script now starts again from its first line, without {node}. For details, run `slurm-preflight explain {id}`\n"
        );
        return Answer { text, ..Answer::default() };
    };
    let now = request_of(&job).unwrap_or(next);
    // A site's rules may have given it more CPUs instead.
    let must_not_start =
        now == had && field("limit").parse().is_ok_and(|limit| prepared.step.job_memory <= limit);
    let rest = match must_not_start {
        true => format!("Slurm has not raised that, so its script is not run again. Submit it with {next}"),
        false => format!("Its script now starts again from its first line, with {now}"),
    };
    let text = format!("preflight: this job was requeued, because {reason}. {rest}\n");
    Answer { text, must_not_start, memory_per_gpu: (now.per == Per::Gpu).then_some(now.bytes / MIB) }
}
