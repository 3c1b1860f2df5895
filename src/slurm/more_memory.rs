//! In slurmstepd, as root: the calls behind `step::memory::requeue`, for the step's own job.

use super::controller::{self, Job, MEMORY_PER_CPU, Memory, PENDING, RUNNING, SlurmError};
use super::limits;
use crate::prepared::Prepared;
use protocol::finding::{Finding, MIB};
use protocol::memory::{MemoryRequest, Per};
use protocol::policy::NoRequeue;
use protocol::report::comment;
use std::ffi::CString;
use std::io;
use step::memory::requeue::{CallError, Controller, Record, State};

// From slurm_errno.h, whose numbers stay from one release to the next.
const INVALID_TASK_MEMORY: i32 = 2044;
const JOB_NOT_PENDING: i32 = 2073;
const EXTERN_ONLY: i32 = 2186;

pub struct OwnJob<'a> {
    prepared: &'a Prepared,
    /// From the latest call of `record`.
    job: Option<Job>,
}

fn code_of(error: &io::Error) -> Option<i32> {
    Some(error.get_ref()?.downcast_ref::<SlurmError>()?.code)
}

fn call_error(error: io::Error) -> CallError {
    // EAGAIN, the errors of a connection to slurmctld, its being in standby, and a timeout.
    match code_of(&error) {
        None | Some(libc::EAGAIN | 1001..=1004 | 1800..=1804 | 2027 | 5004 | 5005) => {
            CallError::NoAnswer(error.to_string())
        }
        Some(_) => CallError::Refused(error.to_string()),
    }
}

/// The text before the size of `--mem-per-gpu`, and that size.
fn per_gpu(memory: &Memory) -> Option<(&str, u64)> {
    let (name, mib) = memory.per_gpu.as_ref()?.to_str().ok()?.rsplit_once([':', '='])?;
    Some((name, mib.parse().ok()?))
}

/// `None` for all of each node.
pub fn request_of(job: &Job) -> Option<MemoryRequest> {
    let (per, mib) = match (per_gpu(&job.needs.memory), job.needs.memory.mib) {
        (Some((_, mib)), _) => (Per::Gpu, mib),
        (None, mib) if mib & MEMORY_PER_CPU != 0 => (Per::Cpu, mib & !MEMORY_PER_CPU),
        (None, mib) => (Per::Node, mib),
    };
    Some(MemoryRequest { per, bytes: mib.checked_mul(MIB).filter(|bytes| *bytes > 0)? })
}

impl<'a> OwnJob<'a> {
    pub fn new(prepared: &'a Prepared) -> Self {
        Self { prepared, job: None }
    }

    fn with_job<T>(&self, call: impl FnOnce(&Job) -> io::Result<T>) -> Result<T, CallError> {
        call(self.job.as_ref().ok_or(CallError::Refused("it knows no such job".into()))?).map_err(call_error)
    }
}

fn in_slurms_form(job: &Job, request: MemoryRequest) -> Memory {
    let mib = request.bytes / MIB;
    Memory {
        mib: if request.per == Per::Cpu { mib | MEMORY_PER_CPU } else { mib },
        per_gpu: per_gpu(&job.needs.memory).and_then(|(name, _)| CString::new(format!("{name}:{mib}")).ok()),
    }
}

impl Controller for OwnJob<'_> {
    fn record(&mut self) -> Result<Record, CallError> {
        self.job = controller::load_one(self.prepared.step.origin.step.job).map_err(call_error)?;
        self.with_job(|job| {
            let obstacles = [
                (!job.is_batch, NoRequeue::NotBatch),
                (!job.may_be_requeued, NoRequeue::Forbidden),
                (job.leader != 0, NoRequeue::Heterogeneous),
            ];
            let (request, cpus) = (request_of(job), job.needs.all_cpus.div_ceil(job.needs.nodes.max(1)));
            Ok(Record {
                state: match job.state {
                    RUNNING => State::Running,
                    PENDING => State::Pending,
                    _ => State::Over,
                },
                restarts: job.restarts,
                obstacle: obstacles.into_iter().find_map(|(applies, obstacle)| applies.then_some(obstacle)),
                on_a_node: request.map_or(0, |request| {
                    request.bytes.saturating_mul(if request.per == Per::Cpu { cpus.into() } else { 1 })
                }),
                request,
            })
        })
    }

    fn allowed(&mut self) -> Result<u64, CallError> {
        self.with_job(|job| limits::most_memory(&job.needs))
    }

    fn could_run(&mut self, request: MemoryRequest, on_a_node: u64) -> Result<bool, CallError> {
        let answer = self.with_job(|job| {
            controller::could_run(job, &in_slurms_form(job, request), &job.excluded, &self.prepared.user)
        })?;
        // Sites keep some of a node's memory from jobs.
        Ok(answer.unwrap_or(on_a_node <= self.prepared.step.node_memory / 5 * 4))
    }

    fn note(&mut self, note: Option<&Finding>) -> Result<(), CallError> {
        self.with_job(|job| {
            let rest = comment::without_requeues_for_memory(&job.comment);
            let line = note.map(|note| comment::line("requeued", &self.prepared.step.origin, note));
            controller::set_comment(job, line.map_or(rest.clone(), |line| comment::append(&rest, &line)))
        })
    }

    fn requeue(&mut self) -> Result<(), CallError> {
        self.with_job(controller::requeue)
    }

    fn resize(&mut self, request: MemoryRequest) -> Result<(), CallError> {
        // Slurm checks the site's rules first, and gives these errors after them.
        let is_only_too_early = |error: &io::Error| match code_of(error) {
            Some(JOB_NOT_PENDING) => true,
            // From 26.05 a running job can shrink, and these say that it cannot grow.
            Some(INVALID_TASK_MEMORY | EXTERN_ONLY) => cfg!(slurm_loads_by_step_id),
            _ => false,
        };
        self.with_job(|job| match controller::resize(job, &in_slurms_form(job, request)) {
            Err(error) if job.state == RUNNING && is_only_too_early(&error) => Ok(()),
            result => result,
        })
    }

    fn cancel(&mut self) -> Result<(), CallError> {
        self.with_job(controller::cancel)
    }
}
