//! `--oom-requeue`: how much memory the next run is to get.

use super::plan::Plan;
use super::refusal::NoRequeue;
use super::stages::Stop;
use crate::controller::{CallError, Change, Controller, LateLimits, Record, TestResult};
use crate::facts::Step;
use crate::memory::kill::{Details, Scope};
use crate::prelude::*;
use protocol::finding::{Finding, GIB, Id, Owner};
use protocol::memory::{MemoryRequest, Per};
use protocol::report::{comment, hostlist};

/// If Slurm turns down twice the memory, it may still accept one of the smaller steps.
const GROWTH_IN_PERCENT: [u64; 3] = [200, 150, 125];
/// No node has a pebibyte.
const IMPOSSIBLE_SIZE: u64 = GIB << 20;
/// Each node costs a call.
const MOST_NODES_MEASURED: usize = 32;

/// What the node can tell by itself, before slurmctld is asked.
pub fn would_help(step: &Step, details: &Details) -> Result<(), NoRequeue> {
    let Some(scope) = details.true_scope(step) else {
        return Err(NoRequeue::UnknownLimit);
    };
    if !matches!(scope, Scope::Step | Scope::Job) {
        return Err(NoRequeue::NotItsLimit);
    }
    if let Some(own) = step.step_request {
        // With the same size as the job's, either limit may be reached first.
        if scope == Scope::Step || step.job_request == Some(own) {
            return Err(NoRequeue::StepsOwnLimit(own.per.option()));
        }
    }
    if details.was_lowered {
        return Err(NoRequeue::NotItsLimit);
    }
    Ok(())
}

pub(super) fn plan(
    step: &Step,
    record: &Record,
    argument: Option<u64>,
    controller: &mut impl Controller,
) -> Result<Plan, Stop> {
    let request = record.request.ok_or(NoRequeue::HasWholeNodes)?;
    if argument_has_grown(record, argument) {
        return Err(NoRequeue::ArgumentGrows.into());
    }
    let present = Size {
        request,
        on_a_node: step.job_memory.max(record.memory_per_node),
    };
    let (size, partition) = Search {
        step,
        record,
        present,
        controller,
    }
    .largest_size()?;
    let next = size.request;

    let message = format!("job {} is requeued with {next}", step.origin.job_name());
    let mut finding = Finding::fail(Id::OomKill, Owner::Job, message)
        .figure("option", next.per.option())
        .figure("had", request.bytes)
        .figure("next", next.bytes)
        .figure("limit", present.on_a_node);
    if let Some(bytes) = argument {
        finding.add_figure("argument", bytes);
    }
    finding.add_figure("run", record.restarts);
    Ok(Plan {
        run: record.restarts,
        change: Change::Memory(next),
        partition,
        note: comment::line("requeued", &step.origin, &finding),
        finding,
        delay: controller.requeue_delay()?,
    })
}

/// As in `sort -S ${SLURM_MEM_PER_NODE}M`, which fills whatever the job gets.
fn argument_has_grown(record: &Record, argument: Option<u64>) -> bool {
    let text = String::from_utf8_lossy(&record.comment);
    let requeues = comment::requeues(&text, record.restarts);
    let earlier: Option<u64> = requeues
        .values()
        .rev()
        .find_map(|line| line.get("argument")?.parse().ok());
    match (earlier, argument) {
        (Some(earlier), Some(now)) => now > earlier,
        _ => false,
    }
}

/// A request, and the memory that it gives the job on a node.
#[derive(Clone, Copy, PartialEq)]
struct Size {
    request: MemoryRequest,
    on_a_node: u64,
}

impl Size {
    fn scaled_to(self, on_a_node: u64) -> Self {
        Self {
            request: self.request.scaled(self.on_a_node, on_a_node),
            on_a_node,
        }
    }

    fn is_more_than(self, other: Self) -> bool {
        self.request.bytes > other.request.bytes
    }
}

struct Search<'a, C> {
    step: &'a Step,
    record: &'a Record,
    present: Size,
    controller: &'a mut C,
}

impl<C: Controller> Search<'_, C> {
    /// The most that any of the job's partitions allows, up to twice what the job has, and that partition.
    fn largest_size(&mut self) -> Result<(Size, String), Stop> {
        let users_most = self.step.policy.oom_requeue.unwrap_or(0);
        let wanted = self
            .present
            .scaled_to(users_most.min(self.present.on_a_node.saturating_mul(2)));
        if !wanted.is_more_than(self.present) {
            return Err(NoRequeue::AtMost(self.present.on_a_node).into());
        }
        let mut best = self.present;
        let mut best_partition = "";
        let mut first_refusal = None;
        for partition in self.step.partitions(&self.record.partition) {
            match self.largest_size_in(partition, wanted.on_a_node) {
                Ok(size) if size == wanted => return Ok((size, partition.into())),
                Ok(size) if size.is_more_than(best) => {
                    best = size;
                    best_partition = partition;
                }
                Ok(_) => {}
                Err(Stop::Refused(why)) => first_refusal = first_refusal.or(Some(why)),
                Err(postponed) => return Err(postponed),
            }
        }
        if best == self.present {
            return Err(first_refusal.unwrap_or(NoRequeue::AtTheSitesLimit).into());
        }
        Ok((best, best_partition.into()))
    }

    fn largest_size_in(&mut self, partition: &str, wanted: u64) -> Result<Size, Stop> {
        let limits = self.controller.late_limits(partition)?;
        let most = wanted.min(self.most_without_more_cpus(limits));
        let mut refusal = NoRequeue::AtTheSitesLimit;
        let mut last_tried = None;
        for percent in GROWTH_IN_PERCENT {
            let size = self
                .present
                .scaled_to(most.min(self.present.on_a_node.saturating_mul(percent) / 100));
            if !size.is_more_than(self.present) || last_tried == Some(size) {
                continue;
            }
            last_tried = Some(size);
            match self.objection_to(size, partition, limits)? {
                Some(why) => refusal = why,
                None => {
                    self.check_that_sizes_are_judged(partition)?;
                    return Ok(size);
                }
            }
        }
        Err(refusal.into())
    }

    /// More CPUs might fit no node or QOS, and the job would then wait for ever.
    fn most_without_more_cpus(&self, limits: LateLimits) -> u64 {
        let Some(per_cpu) = limits.memory_per_cpu else {
            return limits.memory_per_node;
        };
        let cpus = match self.present.request.per {
            Per::Cpu => self.present.on_a_node / self.present.request.bytes,
            Per::Node | Per::Gpu => self.record.cpus_per_node.into(),
        };
        limits.memory_per_node.min(per_cpu.saturating_mul(cpus))
    }

    /// A test job also fails for reasons that pass, such as a draining node. So the size is at fault
    /// only if the job's present size gets another answer.
    fn objection_to(
        &mut self,
        size: Size,
        partition: &str,
        limits: LateLimits,
    ) -> Result<Option<NoRequeue>, CallError> {
        let request = size.request;
        let answer = self
            .controller
            .test_job(partition, Some(&Change::Memory(request)))?;
        let objection = match &answer {
            TestResult::Runs { partition: chosen } if chosen == partition => return Ok(None),
            TestResult::Runs { partition: chosen } => {
                let words = format!("the site sends such a job to the partition {chosen}");
                NoRequeue::SizeRejected { request, words }
            }
            TestResult::NoNodes => NoRequeue::FitsNoNode(request),
            TestResult::Rejected { words } => NoRequeue::SizeRejected {
                request,
                words: words.clone(),
            },
        };
        // Only in its present partition is the job known to be able to run.
        if partition != self.record.partition
            || answer != self.controller.test_job(partition, None)?
        {
            return Ok(Some(objection));
        }
        if size.on_a_node > limits.memory_if_untested {
            return Ok(Some(NoRequeue::AtTheSitesLimit));
        }
        if self.fits_present_nodes(size)? {
            return Ok(None);
        }
        Ok(Some(NoRequeue::FitsNoNode(request)))
    }

    fn fits_present_nodes(&mut self, size: Size) -> Result<bool, CallError> {
        let nodes = hostlist::expand(&self.record.nodes).unwrap_or_default();
        for node in nodes.iter().take(MOST_NODES_MEASURED) {
            if self.controller.node_size(node)?.memory < size.on_a_node {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A job_submit that lowers a request in silence lets every test job pass. Our change would get round it.
    fn check_that_sizes_are_judged(&mut self, partition: &str) -> Result<(), Stop> {
        let impossible = Change::Memory(MemoryRequest {
            bytes: IMPOSSIBLE_SIZE,
            ..self.present.request
        });
        match self.controller.test_job(partition, Some(&impossible))? {
            TestResult::Runs { .. } => Err(NoRequeue::SiteChangesSizes.into()),
            TestResult::NoNodes | TestResult::Rejected { .. } => Ok(()),
        }
    }
}
