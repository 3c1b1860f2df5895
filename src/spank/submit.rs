//! In srun, sbatch and salloc.

use super::gate::Gate;
use super::options::{self, arguments};
use super::{hand_on, mpirun};
use crate::os::{Command, port};
use crate::slurm::api::{self, Context, Handle};
use crate::slurm::controller;
use protocol::command::GateRequest;
use protocol::memory::MemoryRequest;
use protocol::policy::{Mode, Options, Policy, Site};
use protocol::report::StepName;
use protocol::wire::{Invitation, StepNote, Token};
use std::error::Error;
use std::ffi::CStr;
use std::fs::File;
use std::io::{IsTerminal, Read};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// srun tells slurmstepd through these what SPANK does not.
pub const TASK_PROLOG: &str = "SLURM_PREFLIGHT_TASK_PROLOG";
pub const STEP_MEMORY: &str = "SLURM_PREFLIGHT_STEP_MEMORY";
const TERMINAL: &str = "SLURM_PREFLIGHT_TERMINAL";
pub const PRIVATE_VARIABLES: [&str; 4] = [Invitation::VARIABLE, TASK_PROLOG, STEP_MEMORY, TERMINAL];

/// Before its allocation, nobody knows how many nodes a heterogeneous step will have.
const ASSUMED_NODES: u32 = 1024;

static COMPONENTS: AtomicU32 = AtomicU32::new(0);
static LISTENER: Mutex<Option<(TcpListener, Invitation)>> = Mutex::new(None);
static GATE: Mutex<Option<Gate>> = Mutex::new(None);

fn lock<T>(value: &Mutex<T>) -> MutexGuard<'_, T> {
    value.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It ends the command if an option is wrong.
fn given_options() -> Options {
    options::given(
        |name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()),
        false,
    )
}

/// Runs once for each component of a heterogeneous step.
pub fn options_parsed(handle: &Handle) {
    given_options();
    hand_on::all(handle);
    if handle.context() != Some(Context::Local) {
        return;
    }
    let component = COMPONENTS.fetch_add(1, Ordering::Relaxed);
    if component == 0 {
        for name in PRIVATE_VARIABLES {
            api::set_own_variable(name, None);
        }
        if std::io::stderr().is_terminal() {
            api::set_own_variable(TERMINAL, Some("1"));
        }
    }
    if possible_modes(handle).iter().any(|mode| *mode > Mode::Off) {
        // In doubt there is one, which makes strict more lenient.
        let has_one = std::env::var(TASK_PROLOG).is_ok_and(|earlier| earlier == "1")
            || has_option(c"task-prolog", &["--task-p"], "SLURM_TASK_PROLOG")
            || controller::configuration().is_none_or(|site| site.has_task_prolog);
        api::set_own_variable(TASK_PROLOG, Some(if has_one { "1" } else { "0" }));
    }
    // Later components have their environment before `step_created`. Other steps wait until
    // then, so that a queued srun holds no port.
    if component == 1 {
        invite(handle, ASSUMED_NODES);
    }
}

/// Without Slurm's private symbols, the program's own arguments count too. That errs on the safe side.
fn has_option(name: &CStr, starts: &[&str], variable: &str) -> bool {
    let is_typed = |word: String| starts.iter().any(|start| word.starts_with(start));
    api::srun_has_option(name)
        .unwrap_or_else(|| std::env::var_os(variable).is_some() || arguments().any(is_typed))
}

pub fn step_created(handle: &Handle) {
    let is_heterogeneous = COMPONENTS.load(Ordering::Relaxed) > 1;
    let nodes = if is_heterogeneous {
        ASSUMED_NODES
    } else {
        handle.spank.job_nnodes().unwrap_or(1)
    };
    let job_nodes = own_number("SLURM_JOB_NUM_NODES").unwrap_or(1);
    let command = handle.command();
    let mpiruns_stderr = mpirun::stderr_of_open_mpi(&command);
    if job_nodes > 1
        && let Some(step) = handle.step_id()
    {
        sys::job_socket::tell_batch_step(step.job, &StepNote::HasNodes(nodes));
    }
    if !is_heterogeneous {
        api::set_own_variable(STEP_MEMORY, memory_option(command.len()).as_deref());
        if nodes > 1 || mpiruns_stderr.is_some() || one_node_needs_a_gate(handle, job_nodes) {
            invite(handle, nodes);
        }
    }
    if mpirun::is_hydras(&command) && possible_modes(handle).contains(&Mode::Strict) {
        mpirun::end_mpiexec_if_refused();
    }
    if let Err(why) = start_gate(handle, mpiruns_stderr, job_nodes > nodes) {
        log::debug!("there is no gate: {why}");
        api::set_own_variable(Invitation::VARIABLE, None);
    }
}

fn one_node_needs_a_gate(handle: &Handle, job_nodes: u32) -> bool {
    // The step's need is passed on to the batch step, and only srun is sure to be on that node.
    let policies = possible_policies(handle);
    if job_nodes > 1 && policies.iter().any(|policy| policy.tells_usage) {
        return true;
    }
    if !policies.iter().any(Policy::reports_to_srun) {
        return false;
    }
    // If the output is redirected, the node's own way to the user would end in one task's file.
    has_option(c"error", &["-e", "--er"], "SRUN_ERROR")
        || has_option(c"output", &["-o", "--ou"], "SRUN_OUTPUT")
}

/// It does nothing unless the nodes have been invited.
fn start_gate(
    handle: &Handle,
    mpiruns_stderr: Option<File>,
    job_has_more_nodes: bool,
) -> Result<(), Box<dyn Error>> {
    let Some((listener, invitation)) = lock(&LISTENER).take() else {
        return Ok(());
    };
    let step = handle.step_id().ok_or("srun does not give the step's id")?;
    let is_under_open_mpi = mpiruns_stderr.is_some();
    let policies = possible_policies(handle);
    let request = GateRequest {
        invitation,
        listener: listener.as_raw_fd(),
        step: StepName {
            id: step,
            array_task: array_task(step.job),
        },
        is_under_open_mpi,
        has_local_ranks: is_under_open_mpi && job_has_more_nodes,
        stall: policies.iter().filter_map(|policy| policy.stall).min(),
    };
    let site = site(handle);
    let command = Command::open(site.command.as_deref(), site.deadline);
    let gate = Gate::start(command, listener, &request, mpiruns_stderr, site.deadline)?;
    *lock(&GATE) = Some(gate);
    Ok(())
}

fn own_number(variable: &str) -> Option<u32> {
    mpirun::job_variable(variable)?.parse().ok()
}

/// An srun inside an array's task has that task's variables, unless it has made a job of its own.
fn array_task(job: u32) -> Option<String> {
    if own_number("SLURM_JOB_ID") == Some(job)
        && let Some(array) = own_number("SLURM_ARRAY_JOB_ID")
        && let Some(task) = own_number("SLURM_ARRAY_TASK_ID")
    {
        return Some(format!("{array}_{task}"));
    }
    None
}

pub fn exit(_: &Handle) {
    if let Some(gate) = lock(&GATE).take() {
        gate.stop();
    }
}

/// Without an invitation, each node decides for itself.
fn invite(handle: &Handle, nodes: u32) {
    match open_port(handle, nodes) {
        Ok((listener, invitation)) => {
            *lock(&LISTENER) = Some((listener, invitation));
            api::set_own_variable(Invitation::VARIABLE, Some(&invitation.to_string()));
        }
        Err(why) => log::debug!("there is no gate, so each node decides for itself: {why}"),
    }
}

fn open_port(handle: &Handle, nodes: u32) -> Result<(TcpListener, Invitation), Box<dyn Error>> {
    let site = site(handle);
    if !site.gate || site.is_disabled {
        return Err("plugstack.conf turns it off".into());
    }
    if !nodes_may_report(handle) {
        return Err("this mode prints nothing".into());
    }
    let range = controller::configuration()
        .ok_or("slurmctld does not tell the SrunPortRange")?
        .srun_ports;
    let listener = port::open(range, port::reserve(nodes)).ok_or("no port is free")?;
    let mut invitation = Invitation {
        port: listener.local_addr()?.port(),
        token: Token([0; 16]),
    };
    File::open("/dev/urandom")?.read_exact(&mut invitation.token.0)?;
    Ok((listener, invitation))
}

fn site(handle: &Handle) -> Site {
    let partition = mpirun::job_variable("SLURM_JOB_PARTITION");
    let (site, _errors) = Site::parse(handle.settings(), partition.as_deref());
    site
}

fn nodes_may_report(handle: &Handle) -> bool {
    possible_policies(handle)
        .iter()
        .any(Policy::reports_to_srun)
}

fn possible_modes(handle: &Handle) -> Vec<Mode> {
    possible_policies(handle)
        .iter()
        .map(|policy| policy.mode)
        .collect()
}

/// Returns the policy of each partition, since srun may not know its own yet.
fn possible_policies(handle: &Handle) -> Vec<Policy> {
    let options = given_options().in_run(own_number("SLURM_RESTART_COUNT"));
    let sites = Site::by_partition(&handle.settings());
    sites
        .values()
        .filter(|site| !site.is_disabled)
        .map(|site| Policy::resolve(site, &options))
        .collect()
}

/// Returns an option such as `--mem=32M`. The environment shows only how the job asked for memory, not how the step did.
fn memory_option(command_length: usize) -> Option<String> {
    let words: Vec<_> = arguments()
        .take(arguments().len().saturating_sub(command_length))
        .collect();
    MemoryRequest::among(&words).map(|request| request.to_string())
}
