//! `--preflight-requeue`: whether the job can run without the nodes that have refused it.

use super::plan::Plan;
use super::refusal::NoRequeue;
use super::stages::Stop;
use crate::controller::{CallError, Change, Controller, Record, TestResult};
use crate::facts::Step;
use crate::prelude::*;
use protocol::finding::text::excerpt;
use protocol::finding::{Finding, Owner};
use protocol::policy::RequeueRequest;
use protocol::report::logfmt::Origin;
use protocol::report::{comment, hostlist};

/// A script that has run for longer before the step may have done real work.
const NO_REAL_WORK_WITHIN: Duration = Duration::from_secs(60);

/// `request` is only a task's word, so nodes that are not the job's are left out of it.
pub(super) fn plan(
    step: &Step,
    record: &Record,
    request: &RequeueRequest,
    controller: &mut impl Controller,
) -> Result<Plan, Stop> {
    let own_nodes = names_in(&record.nodes);
    let mut bad_nodes = names_in(&request.nodes);
    bad_nodes.retain(|node| own_nodes.contains(node));
    if bad_nodes.is_empty() {
        return Err(NoRequeue::NotTheNodes.into());
    }
    if names_in(&record.required_nodes)
        .iter()
        .any(|node| bad_nodes.contains(node))
    {
        return Err(NoRequeue::Required.into());
    }
    let tries = count_this_try(step, record, request)?;

    let bad_nodes = hostlist::compress(bad_nodes.iter().map(String::as_str));
    let mut excluded = bad_nodes.clone();
    if !record.excluded_nodes.is_empty() {
        excluded = format!("{},{bad_nodes}", record.excluded_nodes);
    }
    let partition =
        partition_without(&excluded, step, record, controller)?.ok_or(NoRequeue::NoOtherNodes)?;

    let message = format!(
        "job {} is requeued, to run without {bad_nodes}",
        step.origin.job_name()
    );
    let finding = Finding::fail(request.id, Owner::Node, message)
        .figure("tries", tries)
        .figure("run", record.restarts)
        .figure("excluded", bad_nodes.as_str());
    let blamed = Origin {
        node: excerpt(&bad_nodes),
        ..step.origin.clone()
    };
    Ok(Plan {
        run: record.restarts,
        change: Change::Exclude(excluded),
        partition,
        note: comment::line("requeued", &blamed, &finding),
        finding,
        delay: controller.requeue_delay()?,
    })
}

fn names_in(list: &str) -> Vec<String> {
    hostlist::expand(list).unwrap_or_default()
}

/// Returns the number of this try, if the job may have it.
fn count_this_try(
    step: &Step,
    record: &Record,
    request: &RequeueRequest,
) -> Result<u32, NoRequeue> {
    let allowed = step.policy.requeue.ok_or(NoRequeue::OutOfTries(0))?;
    let text = String::from_utf8_lossy(&record.comment);
    let mut earlier = comment::requeues(&text, record.restarts);
    earlier.retain(|_, line| comment::requests(line).is_none());

    let had_this_fault = earlier
        .values()
        .any(|line| line.get("id") == Some(&request.id.name()));
    if request.is_a_shortage && had_this_fault {
        return Err(NoRequeue::RequiresTooMuch);
    }
    let tries = earlier.len() as u32 + 1;
    if tries > allowed.tries {
        return Err(NoRequeue::OutOfTries(allowed.tries));
    }
    if !allowed.is_the_users && may_have_done_real_work(step, record) {
        return Err(NoRequeue::HasWorked);
    }
    Ok(tries)
}

fn may_have_done_real_work(step: &Step, record: &Record) -> bool {
    let id = step.origin.step;
    // Before the script itself there was only the Prolog, however slow.
    if id.is_batch() {
        return false;
    }
    let had_an_earlier_step = !id.is_shell() && id.step > 0;
    had_an_earlier_step || record.ran_before_this_step > NO_REAL_WORK_WITHIN
}

/// Returns a partition in which the job could run without the excluded nodes.
fn partition_without(
    excluded: &str,
    step: &Step,
    record: &Record,
    controller: &mut impl Controller,
) -> Result<Option<String>, CallError> {
    let change = Change::Exclude(excluded.into());
    for partition in step.partitions(&record.partition) {
        let answer = controller.test_job(partition, Some(&change))?;
        match &answer {
            TestResult::Runs { partition: chosen } if chosen == partition => {
                return Ok(Some(partition.into()));
            }
            TestResult::NoNodes => continue,
            TestResult::Runs { .. } | TestResult::Rejected { .. } => {}
        }
        // If the job as it is gets the same answer, as at a limit on submitted jobs, only a count can tell.
        if partition == record.partition && answer == controller.test_job(partition, None)? {
            let excluded = names_in(excluded);
            let mut others = names_in(&controller.nodes_of(partition)?);
            others.retain(|node| !excluded.contains(node));
            if others.len() >= names_in(&record.nodes).len() {
                return Ok(Some(partition.into()));
            }
        }
    }
    Ok(None)
}
