//! In slurmstepd, as root. Nothing here opens a path that the user chose.

use super::{mpirun, options, output, submit};
use crate::os::{Command, Identity, StepCgroup, in_use};
use crate::prepared::{PREPARED, Prepared};
use crate::shared_page::SharedPage;
use crate::slurm::api::{self, Handle};
use crate::watch::{self, Task, WATCH};
use nix::sys::resource::{Resource, getrlimit};
use protocol::finding::MIB;
use protocol::finding::text::excerpt;
use protocol::memory::MemoryRequest;
use protocol::policy::{Flag, Mode, Policy, Site};
use protocol::probe::{InUse, NodeMounts};
use protocol::report::StepId;
use protocol::report::logfmt::Origin;
use protocol::wire::Invitation;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;
use step::facts::Step;
use step::signs::complaints;

const LONGEST_NODE_LIST: usize = 32 << 10;

/// Also when slurmd starts, so that an admin sees a typo before the first job.
pub fn vet_settings(handle: &Handle) {
    read_settings(handle, None);
}

fn read_settings(handle: &Handle, partition: Option<&str>) -> Site {
    let (site, errors) = Site::parse(handle.settings(), partition);
    for error in errors {
        api::log(&format!("preflight: plugstack.conf: {error}"));
    }
    site
}

pub fn prepare(handle: &Handle) {
    let [invitation, task_prolog, step_memory, terminal] =
        submit::PRIVATE_VARIABLES.map(|name| handle.take_variable(name));
    options::take_over(handle);
    let site = read_settings(handle, handle.variable("SLURM_JOB_PARTITION").as_deref());
    // Whatever the settings say, since the extern step does not know its partition.
    if let Some(id) = handle.step_id()
        && id.is_extern()
    {
        watch::log_lender::start(id.job);
    }
    if site.is_disabled {
        return;
    }
    let given = options::given(|name| handle.variable(name), true);
    let policy = Policy::resolve(&site, &given.in_run(handle.number("SLURM_RESTART_COUNT")));
    let step = describe_step(handle, policy, step_memory.as_deref());
    let (Some(mut step), Ok(gid)) = (step, handle.spank.job_gid()) else {
        log::debug!("nothing is checked or watched: Slurm does not give the step's id or its user");
        return;
    };
    step.prints_on_a_terminal = terminal.is_some();
    step.invitation = invitation.as_deref().and_then(Invitation::parse);
    step.is_under_open_mpi = step.invitation.is_some() && mpirun::is_open_mpis(&handle.command());
    let Ok(page) = SharedPage::new() else {
        log::debug!("nothing is checked or watched: there is no memory to share with the tasks");
        return;
    };
    let cgroup = StepCgroup::of_this_stepd();
    let mut in_use = InUse::default();
    if step.policy.mode > Mode::Off && !step.origin.step.is_extern() {
        in_use = in_use::read(cgroup.as_ref().ok(), site.deadline);
    }
    let prepared = PREPARED.get_or_init(|| Prepared {
        started: SystemTime::now(),
        user: Identity {
            uid: step.origin.uid,
            gid,
            groups: handle.groups(),
        },
        command: Command::open(site.command.as_deref(), site.deadline),
        page,
        in_use,
        job_nodes: handle
            .variable("SLURM_JOB_NODELIST")
            .filter(|list| list.len() <= LONGEST_NODE_LIST)
            .unwrap_or_default(),
        // The user can forge this variable, but it only chooses how their own step is ended.
        in_heterogeneous_job: step.is_heterogeneous || handle.variable("SLURM_HET_SIZE").is_some(),
        has_task_prolog: has_task_prolog(task_prolog.as_deref()),
        node_mounts: NodeMounts(NodeMounts::PLACES.map(identity_of)),
        cgroup,
        step,
    });
    if prepared.step.invitation.is_none() && prepared.step.nodes > 1 {
        log::debug!("srun has named no port, so this node decides for itself");
    }
    if prepared.step.origin.step.is_batch() && may_be_requeued(handle, &prepared.step.policy) {
        output::keep_the_earlier_runs(prepared);
    }

    // Started here: under contain_spank, a thread from a later hook would die with that hook.
    if let Err(error) = watch::start(prepared) {
        let step = prepared.step.origin.step;
        api::log(&complaints::oom_watcher_is_off(step, &error));
    }
}

/// `from_srun` is "1" or "0", if srun has told us. In doubt there is one.
fn has_task_prolog(from_srun: Option<&str>) -> bool {
    match api::own_configuration() {
        Some(site) => site.has_task_prolog || from_srun == Some("1"),
        None => from_srun != Some("0"),
    }
}

/// Returns the device and the inode.
fn identity_of(directory: &str) -> Option<(u64, u64)> {
    let metadata = std::fs::metadata(directory).ok()?;
    Some((metadata.dev(), metadata.ino()))
}

fn may_be_requeued(handle: &Handle, policy: &Policy) -> bool {
    policy.oom_requeue.is_some()
        || policy.requeue.is_some()
        || handle.variable(options::SRUN_REQUEUES).is_some()
}

fn describe_step(handle: &Handle, policy: Policy, step_memory: Option<&str>) -> Option<Step> {
    let spank = &handle.spank;
    let id = handle.step_id()?;
    let number = |name| handle.number(name);
    let whole = |variable, own| in_all_components(handle, id, variable, own);
    let uid = spank.job_uid().ok()?;
    let own_tasks = spank.job_total_task_count().unwrap_or(1).max(1);
    let tasks = whole("SLURM_STEP_NUM_TASKS", own_tasks);
    let job_memory = spank.job_alloc_mem().unwrap_or(0).saturating_mul(MIB);
    let stated = [
        "SLURM_MEM_PER_GPU",
        "SLURM_MEM_PER_CPU",
        "SLURM_MEM_PER_NODE",
    ]
    .map(|name| u64::from(number(name).unwrap_or(0)) * MIB);
    let step_request = step_memory
        .and_then(|given| MemoryRequest::among(&[given.into()]))
        .filter(|request| request.bytes > 0);
    Some(Step {
        origin: Origin {
            step: id,
            array_task: handle.array_task(),
            uid,
            node: node_name(),
        },
        nodes: whole("SLURM_STEP_NUM_NODES", spank.job_nnodes().unwrap_or(1)),
        tasks,
        local_tasks: spank.job_local_task_count().unwrap_or(1),
        is_heterogeneous: tasks > own_tasks,
        // The user can forge this variable, so it may choose words and never a job to signal.
        is_later_job_component: tasks > own_tasks
            && number("SLURM_JOB_ID").is_some_and(|job| job != id.job),
        node_index: spank.job_nodeid().unwrap_or(0),
        invitation: None,
        is_under_open_mpi: false,
        prints_on_a_terminal: false,
        asks_for_usage_itself: options::is_new_in_this_step(handle, Flag::Usage),
        policy,
        slurm_has_option: api::HAS_OOM_KILL_STEP,
        job_request: MemoryRequest::explaining(job_memory, stated, step_request),
        job_memory,
        job_nodes: number("SLURM_JOB_NUM_NODES").unwrap_or(1),
        submitted_partitions: handle
            .variable(options::PARTITIONS)
            .map(|list| excerpt(&list))
            .unwrap_or_default(),
        ceiling: None,
        node_memory: nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |node| node.ram_total()),
        stack_limit: stack_limit(handle),
        step_request,
    })
}

/// SPANK counts within one component of a heterogeneous step. `variable` has the count of the whole step.
fn in_all_components(handle: &Handle, id: StepId, variable: &str, own: u32) -> u32 {
    if id.is_shell() || id.is_extern() {
        return 1;
    }
    handle.number(variable).unwrap_or(own).max(own)
}

/// Returns the tasks' limit, which Slurm copies from the shell that submitted the step.
fn stack_limit(handle: &Handle) -> Option<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_STACK).ok()?;
    let copied = handle.variable("SLURM_RLIMIT_STACK").unwrap_or_default();
    // A `U` marks the user's own --propagate.
    let limit = match copied.trim_start_matches('U').parse::<u64>() {
        Ok(copied) => copied.min(hard),
        Err(_) => soft,
    };
    if limit == libc::RLIM_INFINITY {
        return None;
    }
    Some(limit)
}

/// slurmd puts its node's name into its own environment, where no user can change it.
fn node_name() -> String {
    let name = std::env::var_os("SLURMD_NODENAME")
        .or_else(|| nix::unistd::gethostname().ok())
        .unwrap_or_default();
    excerpt(&name.to_string_lossy())
}

pub fn task_forked(handle: &Handle) {
    let (Some(Prepared { step, .. }), Some(watch)) = (PREPARED.get(), WATCH.get()) else {
        return;
    };
    let (Some(local_id), Ok(pid), Ok(rank)) = (
        handle.local_task_id(),
        handle.spank.task_pid(),
        handle.spank.task_global_id(),
    ) else {
        // The extern step has no task.
        return watch.arm();
    };
    watch.forked(Task {
        local_id,
        pid,
        rank,
    });
    if local_id + 1 == step.local_tasks {
        watch.arm();
    }
}

pub fn task_exited(handle: &Handle) {
    let (Some(prepared), Some(local_id)) = (PREPARED.get(), handle.local_task_id()) else {
        return;
    };
    prepared.page.task_exited(local_id);
    if let Some(watch) = WATCH.get() {
        watch.exited(
            local_id,
            handle.spank.task_exit_status().unwrap_or(0),
            &prepared.step,
        );
    }
}

pub fn exit(_: &Handle) {
    let (Some(prepared), Some(watch)) = (PREPARED.get(), WATCH.get()) else {
        return;
    };
    let has_finished = watch.stop();
    if !has_finished {
        let step = prepared.step.origin.step;
        api::log(&complaints::watcher_is_still_busy(step));
    }
}
