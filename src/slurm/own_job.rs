//! In slurmstepd, as root: the calls behind `step::requeue`, for the step's own job and no other.

use super::api::{self, slurm};
use super::cluster::{self, Settings};
use super::error::SlurmError;
use super::job::{Job, Records, Request};
use super::{controller, fault, limits, test_job};
use crate::prepared::Prepared;
use protocol::memory::{MemoryRequest, Per};
use std::ffi::CString;
use std::time::Duration;
use step::controller::{
    CallError, Change, Controller, Hold, LateLimits, NodeSize, Record, State, TestResult,
};

pub struct OwnJob<'a> {
    prepared: &'a Prepared,
    /// The answer to the latest call of `record`.
    records: Option<Records>,
    settings: Option<Settings>,
}

impl<'a> OwnJob<'a> {
    pub fn of(prepared: &'a Prepared) -> Self {
        Self {
            prepared,
            records: None,
            settings: None,
        }
    }

    fn id(&self) -> u32 {
        self.prepared.step.origin.step.job
    }

    fn job(&self) -> Result<Job<'_>, CallError> {
        let job = self
            .records
            .as_ref()
            .and_then(|records| records.find(self.id()));
        job.ok_or(CallError::Refused("it knows no such job".into()))
    }

    fn request_of(&self, job: Job) -> Option<MemoryRequest> {
        job.request(
            self.prepared
                .step
                .job_request
                .map_or(Per::Node, |request| request.per),
        )
    }

    fn settings(&mut self) -> Result<Settings, SlurmError> {
        if let Some(known) = self.settings {
            return Ok(known);
        }
        Ok(*self.settings.insert(cluster::settings()?))
    }

    /// For the test of a suspend that comes just after our last look.
    fn await_a_suspend(&mut self) -> Result<(), CallError> {
        api::log("preflight: the requeue waits for a suspend");
        while self.record()?.state == State::Running {
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(())
    }
}

fn state_of(job: Job) -> State {
    match job.state() {
        slurm::C_JOB_RUNNING => State::Running,
        slurm::C_JOB_SUSPENDED => State::Suspended,
        slurm::C_JOB_PENDING => State::Pending,
        _ => State::Over,
    }
}

fn hold_of(job: Job) -> Hold {
    if job.0.priority != 0 {
        return Hold::None;
    }
    // The field is narrower in older releases.
    #[allow(clippy::useless_conversion)]
    let reason = u32::from(job.0.state_reason);
    if matches!(reason, slurm::C_WAIT_HELD | slurm::C_WAIT_HELD_USER)
        || state_of(job) == State::Running
    {
        return Hold::OnPurpose;
    }
    Hold::LeftBySuspend
}

impl Controller for OwnJob<'_> {
    fn record(&mut self) -> Result<Record, CallError> {
        self.records = Some(Records::load(self.id())?);
        let job = self.job()?;
        let origin = job.bytes(|record| record.fed_origin_str);
        Ok(Record {
            state: state_of(job),
            hold: hold_of(job),
            restarts: job.0.restart_cnt.into(),
            is_batch: job.0.batch_flag != 0,
            may_be_requeued: job.0.requeue != 0,
            is_heterogeneous: job.0.het_job_id != 0,
            runs_on_a_sibling: !origin.is_empty() && origin != job.bytes(|record| record.cluster),
            ran_before_this_step: self
                .prepared
                .started
                .duration_since(job.start())
                .unwrap_or_default(),
            comment: job.bytes(|record| record.comment).into(),
            partition: job.text(|record| record.partition),
            nodes: job.text(|record| record.nodes),
            required_nodes: job.text(|record| record.req_nodes),
            excluded_nodes: job.text(|record| record.exc_nodes),
            request: self.request_of(job),
            is_default_request: job.has_default_memory(),
            memory_per_node: job.allocated_memory() / u64::from(job.nodes()),
            cpus_per_node: job.0.num_cpus / job.nodes(),
            cpus_per_task: job.0.cpus_per_task.into(),
        })
    }

    fn late_limits(&mut self, partition: &str) -> Result<LateLimits, CallError> {
        let settings = self.settings()?;
        Ok(limits::read(
            self.job()?,
            &cluster::partition(partition)?,
            settings,
        )?)
    }

    fn node_size(&mut self, node: &str) -> Result<NodeSize, CallError> {
        Ok(cluster::node_size(node)?)
    }

    fn nodes_of(&mut self, partition: &str) -> Result<String, CallError> {
        Ok(cluster::partition(partition)?.nodes)
    }

    fn requeue_delay(&mut self) -> Result<Duration, CallError> {
        Ok(self.settings()?.requeue_delay)
    }

    fn test_job(
        &mut self,
        partition: &str,
        change: Option<&Change>,
    ) -> Result<TestResult, CallError> {
        let job = self.job()?;
        test_job::run(
            job,
            self.request_of(job),
            partition,
            change,
            &self.prepared.user,
        )
    }

    /// Slurm has no such call. But it checks the lengths of a request's texts right after job_submit has
    /// seen the request, and before it changes anything. So a text that is too long stops it just there.
    fn rehearse(&mut self, change: &Change) -> Result<(), CallError> {
        const TOO_LONG: [u8; 2048] = [b'x'; 2048];
        let job = self.job()?;
        let mut request = Request::by_owner(job);
        request.set(change, job);
        request.fields.network = request.keep(&TOO_LONG);
        match request.update_job() {
            Ok(())
            | Err(SlurmError {
                code: slurm::C_ESLURM_PATHNAME_TOO_LONG,
            }) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn set_comment(&mut self, comment: &[u8]) -> Result<(), CallError> {
        let mut request = Request::by_owner(self.job()?);
        request.fields.comment = request.keep(comment);
        Ok(request.update_job()?)
    }

    fn add_admin_comment(&mut self, line: &str) -> Result<(), CallError> {
        Ok(controller::add_admin_comment(self.job()?, line)?)
    }

    fn requeue(&mut self) -> Result<(), CallError> {
        if fault::point("late-suspend") {
            self.await_a_suspend()?;
        }
        let name = CString::new(self.job()?.name()).unwrap_or_default();
        let mut per_task = std::ptr::null_mut();
        // SAFETY: both pointers are valid for the call, and Slurm only reads the name.
        let result = unsafe {
            slurm::slurm_requeue2(
                name.as_ptr().cast_mut(),
                slurm::C_JOB_RUNNING,
                &mut per_task,
            )
        };
        SlurmError::check_unless_over(result)?;
        if !per_task.is_null() {
            // SAFETY: it is Slurm's answer, and is not used again.
            unsafe { slurm::slurm_free_job_array_resp(per_task) };
        }
        Ok(())
    }

    /// It sets no start time. The old run is still completing, so slurmdbd would take that time for the old
    /// run's own, and then leave that run's hours out of its sums.
    fn apply(&mut self, change: &Change) -> Result<(), CallError> {
        let job = self.job()?;
        let mut request = Request::by_owner(job);
        request.set(change, job);
        Ok(request.update_job()?)
    }

    /// Slurm takes the hold that a suspend has left for an admin's, so the owner could not lift it.
    fn release(&mut self) -> Result<(), CallError> {
        let mut request = Request::by_root(self.job()?);
        request.fields.priority = slurm::C_INFINITE;
        Ok(request.update_job()?)
    }
}
