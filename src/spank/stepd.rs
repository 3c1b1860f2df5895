//! In slurmstepd, as root. Nothing here opens a path that the user chose.

use super::api::{self, Handle};
use super::{controller, fault, health, options, requeue, submit};
use crate::files::Root;
use crate::finding::text::excerpt;
use crate::finding::{Id, MIB};
use crate::gate::ending::JobFate;
use crate::gate::wire::Invitation;
use crate::gate::{Board, NodeVerdict, turn_to_end};
use crate::policy::{Policy, Site, parse_size};
use crate::probe::cgroup::StepCgroup;
use crate::probe::surroundings::NodeMounts;
use crate::report::logfmt::Origin;
use crate::report::{self, Refused};
use crate::sys::{Identity, Outside};
use crate::watch::questions::{Answer, Question};
use crate::watch::{self, MemoryRequest, Task, Watch};
use std::io;
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;

const LONGEST_NODE_LIST: usize = 32 << 10;

/// Made before the tasks are forked, so that each has a copy.
pub struct Prepared {
    pub policy: Policy,
    pub step: watch::Step,
    pub board: Board,
    pub watch: Option<Watch>,
    pub invitation: Option<Invitation>,
    pub has_users_task_prolog: bool,
    pub node_mounts: NodeMounts,
    /// Taken by the task that probes, in its own copy.
    pub cgroup: Mutex<Option<StepCgroup>>,
}

impl Prepared {
    /// In a refused task, just before it exits. Its exit makes slurmstepd end the step on all nodes,
    /// unless another node has done that by then.
    pub fn await_turn_to_end(&self, local_id: u32) {
        if local_id != Board::LEADER || self.board.verdict() != Some(NodeVerdict::RefusedAlone) {
            return;
        }
        let nodes = if fault::point("many-nodes") { u32::MAX } else { self.step.nodes };
        std::thread::sleep(turn_to_end(self.step.node_index, nodes));
    }

    /// The last line of a node that refuses without an answer from the gate.
    pub fn own_refusal(&self, ids: &[Id], skip_option: Option<&str>) -> String {
        let origin = &self.step.origin;
        let refused = if self.step.nodes > 1 { Refused::On(&origin.node) } else { Refused::Everywhere };
        report::refusal(&format!("step {}", origin.step), refused, ids, skip_option)
    }
}

pub static PREPARED: OnceLock<Prepared> = OnceLock::new();

struct Stepd {
    step: watch::Step,
    started: SystemTime,
}

impl watch::Slurm for Stepd {
    fn log(&self, line: &str) {
        api::log(line);
    }

    fn end_step(&self) -> io::Result<()> {
        controller::end_step(self.step.origin.step, self.step.in_heterogeneous_job)
    }

    fn comment_once(&self, line: &str) -> io::Result<()> {
        controller::comment_once(self.step.origin.step.job, line)
    }

    fn fate(&self) -> JobFate {
        controller::fate(self.step.origin.step.job)
    }

    fn answer(&self, question: Question) -> Answer {
        match question {
            Question::WhyRequeued => requeue::why_requeued(&self.step),
            Question::Requeue(wish) => requeue::answer(&self.step, self.started, &wish),
        }
    }

    fn run_health_check(&self, outside: &Outside) -> io::Result<Option<String>> {
        health::run(&self.step.origin.node, outside)
    }

    fn fault(&self, place: &str) -> bool {
        fault::point(place)
    }
}

/// Also when slurmd starts, so that an admin sees a typo before the first job.
pub fn vet_settings(handle: &Handle) {
    read_settings(handle, None);
}

fn read_settings(handle: &Handle, partition: Option<&str>) -> Site {
    let (site, errors) = Site::parse(handle.settings(), partition);
    errors.iter().for_each(|error| api::log(&format!("preflight: plugstack.conf: {error}")));
    site
}

pub fn prepare(handle: &Handle) {
    let [invitation, task_prolog, step_memory] =
        submit::PRIVATE_VARIABLES.map(|name| handle.take_variable(name));
    options::take_over(handle);
    let site = read_settings(handle, handle.variable("SLURM_JOB_PARTITION").as_deref());
    if site.is_disabled {
        return;
    }
    let policy = Policy::resolve(&site, &options::given(|name| handle.variable(name), true));
    let Some(mut step) = describe_step(handle, &site, &policy, step_memory.as_deref()) else {
        return log::debug!("nothing is checked or watched: Slurm does not give the step's id or its user");
    };
    let board = match Board::new() {
        Ok(board) => board,
        Err(error) => {
            return log::debug!("nothing is checked or watched: no page to share with tasks: {error}");
        }
    };
    let id = step.origin.step;
    let invitation = invitation.as_deref().and_then(Invitation::parse);
    step.token = invitation.map(|invitation| invitation.token);
    // Started here: under contain_spank, a thread from a later hook would die with that hook.
    let watch = Watch::start(step.clone(), board, Stepd { step: step.clone(), started: SystemTime::now() });
    if let Err(error) = &watch {
        api::log(&format!("preflight: the OOM watcher is off for step {id}: {error}"));
    }
    let cgroup = StepCgroup::of_this_stepd();
    if let Err(why) = &cgroup {
        log::debug!("the step's cgroup cannot be opened for its tasks: {why}");
    }
    if invitation.is_none() && step.nodes > 1 {
        log::debug!("srun has named no gate, so this node decides for itself");
    }
    let _ = PREPARED.set(Prepared {
        watch: watch.ok(),
        invitation,
        has_users_task_prolog: task_prolog.is_some(),
        node_mounts: NodeMounts::of(&Root::host()),
        cgroup: Mutex::new(cgroup.ok()),
        policy,
        step,
        board,
    });
}

fn describe_step(
    handle: &Handle,
    site: &Site,
    policy: &Policy,
    step_memory: Option<&str>,
) -> Option<watch::Step> {
    let (spank, id) = (&handle.spank, handle.step_id()?);
    let number = |name| handle.variable(name)?.parse::<u32>().ok();
    // SPANK counts within one component of a heterogeneous step.
    let whole = |name, own: u32| {
        if id.is_shell() || id.is_extern() { 1 } else { number(name).unwrap_or(own).max(own) }
    };
    let uid = spank.job_uid().ok()?;
    let own_tasks = spank.job_total_task_count().unwrap_or(1).max(1);
    let tasks = whole("SLURM_STEP_NUM_TASKS", own_tasks);
    let job_memory = spank.job_alloc_mem().unwrap_or(0).saturating_mul(MIB);
    let stated = ["SLURM_MEM_PER_GPU", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_NODE"]
        .map(|name| u64::from(number(name).unwrap_or(0)) * MIB);
    let step_request = step_memory.and_then(|given| {
        let (name, size) = given.split_once('=')?;
        let bytes = parse_size(size).ok()?.bytes().filter(|bytes| *bytes > 0)?;
        Some(MemoryRequest {
            option: MemoryRequest::OPTIONS.into_iter().find(|option| *option == name)?,
            bytes,
        })
    });
    Some(watch::Step {
        origin: Origin { step: id, array_task: handle.array_task(), uid, node: node_name() },
        nodes: whole("SLURM_STEP_NUM_NODES", spank.job_nnodes().unwrap_or(1)),
        tasks,
        local_tasks: spank.job_local_task_count().unwrap_or(1),
        is_heterogeneous: tasks > own_tasks,
        // The user can forge this variable, so it may choose words and never a job to signal.
        is_later_job_component: tasks > own_tasks && number("SLURM_JOB_ID").is_some_and(|job| job != id.job),
        // The user can forge this variable, but it only chooses how their own step is ended.
        in_heterogeneous_job: tasks > own_tasks || handle.variable("SLURM_HET_SIZE").is_some(),
        node_index: spank.job_nodeid().unwrap_or(0),
        job_nodes: handle
            .variable("SLURM_JOB_NODELIST")
            .filter(|list| list.len() <= LONGEST_NODE_LIST)
            .unwrap_or_default(),
        user: Identity { uid, gid: spank.job_gid().ok()?, groups: handle.groups() },
        policy: policy.clone(),
        command: site.command.clone(),
        token: None,
        slurm_has_option: api::HAS_OOM_KILL_STEP,
        sets_oom_group: policy.oom_kill_step && !api::HAS_OOM_KILL_STEP && !id.is_extern(),
        job_request: MemoryRequest::explaining(job_memory, stated, step_request.as_ref()),
        job_memory,
        copied_stack_limit: handle
            .variable("SLURM_RLIMIT_STACK")
            .and_then(|limit| limit.trim_start_matches('U').parse().ok()),
        step_request,
    })
}

/// slurmd puts its node's name into its own environment, where no user can change it.
fn node_name() -> String {
    let name =
        std::env::var_os("SLURMD_NODENAME").or_else(|| nix::unistd::gethostname().ok()).unwrap_or_default();
    excerpt(&name.to_string_lossy())
}

pub fn task_forked(handle: &Handle) {
    let Some(Prepared { watch: Some(watch), step, .. }) = PREPARED.get() else { return };
    let (Some(local_id), Ok(pid), Ok(rank)) =
        (handle.local_task_id(), handle.spank.task_pid(), handle.spank.task_global_id())
    else {
        // The extern step has no task.
        return watch.arm();
    };
    watch.forked(Task { local_id, pid, rank });
    if local_id + 1 == step.local_tasks {
        watch.arm();
    }
}

pub fn task_exited(handle: &Handle) {
    let Some((prepared, local_id)) = PREPARED.get().zip(handle.local_task_id()) else { return };
    prepared.board.task_exited(local_id);
    if let Some(watch) = &prepared.watch {
        watch.exited(local_id, handle.spank.task_exit_status().unwrap_or(0));
    }
}

pub fn exit(_: &Handle) {
    if let Some(prepared) = PREPARED.get()
        && prepared.watch.as_ref().is_some_and(|watch| !watch.stop())
    {
        let step = prepared.step.origin.step;
        api::log(&format!(
            "preflight: the watcher of step {step} is still busy, so the step may keep running on other nodes"
        ));
    }
}
