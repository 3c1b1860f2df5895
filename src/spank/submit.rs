//! In srun, sbatch and salloc.

use super::api::{self, Context, Handle};
use super::options::{self, arguments};
use super::{controller, fault, mpirun};
use crate::gate::ending::CONTROLLER_PATIENCE;
use crate::gate::port;
use crate::gate::server::{Gate, Settings};
use crate::gate::twin::Twin;
use crate::gate::wire::{Invitation, Token};
use crate::policy::{Mode, Options, Policy, Site};
use crate::report;
use crate::sys::within;
use crate::watch::{self, MemoryRequest, StepNote};
use nix::sys::resource::{Resource, getrlimit};
use std::error::Error;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

/// srun tells slurmstepd through these what SPANK does not.
pub const TASK_PROLOG: &str = "SLURM_PREFLIGHT_TASK_PROLOG";
pub const STEP_MEMORY: &str = "SLURM_PREFLIGHT_STEP_MEMORY";
pub const PRIVATE_VARIABLES: [&str; 3] = [Invitation::VARIABLE, TASK_PROLOG, STEP_MEMORY];

/// Before its allocation, nobody knows how many nodes a heterogeneous step will have.
const ASSUMED_NODES: u32 = 1024;
const SRUNS_OWN_DESCRIPTORS: u64 = 256;

static COMPONENTS: AtomicU32 = AtomicU32::new(0);
static LISTENER: Mutex<Option<(TcpListener, Token)>> = Mutex::new(None);
static GATE: OnceLock<(Gate, u32)> = OnceLock::new();

/// Ends the command if one is wrong.
fn given_options() -> Options {
    options::given(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()), false)
}

/// Runs once for each component of a heterogeneous step.
pub fn options_parsed(handle: &Handle) {
    given_options();
    options::hand_on(handle);
    if handle.context() != Some(Context::Local) {
        return;
    }
    let component = COMPONENTS.fetch_add(1, Ordering::Relaxed);
    if component == 0 {
        PRIVATE_VARIABLES.iter().for_each(|name| api::set_own_variable(name, None));
    }
    if possible_modes(handle).iter().any(|mode| *mode > Mode::Off) && has_task_prolog() {
        api::set_own_variable(TASK_PROLOG, Some("1"));
    }
    // Later components have their environment before `step_created`. Other steps wait until
    // then, so that a queued srun holds no port.
    if component == 1 {
        invite(handle, ASSUMED_NODES);
    }
}

/// Only srun knows where its own arguments end and the program's begin.
fn has_task_prolog() -> bool {
    api::srun_has_option(c"task-prolog").unwrap_or_else(|| {
        log::debug!("srun does not show its options, so --task-prolog is looked for in all arguments");
        let abbreviates = |word: String| {
            let name = word.split('=').next().unwrap_or_default();
            name.starts_with("--task-p") && "--task-prolog".starts_with(name)
        };
        std::env::var_os("SLURM_TASK_PROLOG").is_some() || arguments().any(abbreviates)
    })
}

pub fn step_created(handle: &Handle) {
    let is_heterogeneous = COMPONENTS.load(Ordering::Relaxed) > 1;
    let nodes = if is_heterogeneous { ASSUMED_NODES } else { handle.spank.job_nnodes().unwrap_or(1) };
    let command = handle.command();
    let mpiruns_stderr = mpirun::stderr_of_open_mpi(&command);
    let job_nodes = std::env::var("SLURM_JOB_NUM_NODES").ok().and_then(|number| number.parse().ok());
    let is_under_open_mpi = mpiruns_stderr.is_some();
    let has_a_twin = is_under_open_mpi && job_nodes > Some(nodes);
    if let Some(step) = handle.step_id().filter(|_| job_nodes > Some(1)) {
        watch::tell_batch_step(step.job, StepNote::HasNodes(nodes));
    }
    if !is_heterogeneous {
        api::set_own_variable(STEP_MEMORY, memory_option(command.len()).as_deref());
        // The node's own way to the user would end in one task's file.
        let is_redirected =
            || [c"error", c"output"].iter().any(|name| api::srun_has_option(name) == Some(true));
        if nodes > 1 || is_under_open_mpi || may_print(handle) && is_redirected() {
            invite(handle, nodes);
        }
    }
    if mpirun::is_hydras(&command) && possible_modes(handle).contains(&Mode::Strict) {
        mpirun::end_mpiexec_if_refused();
    }
    let Some((listener, token)) = LISTENER.lock().unwrap_or_else(PoisonError::into_inner).take() else {
        return;
    };
    let Some(step) = handle.step_id() else {
        log::debug!("there is no gate: srun does not give the step's id");
        return api::set_own_variable(Invitation::VARIABLE, None);
    };
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
    // srun keeps a connection to each node for output, and opens another for each message.
    let spare =
        limit.saturating_sub(SRUNS_OWN_DESCRIPTORS).saturating_sub(2 * u64::from(nodes)).max(limit / 16);
    let print = Box::new(move |text: &str| {
        let own = std::io::stderr();
        report::tell(mpiruns_stderr.as_ref().map_or(own.as_fd(), AsFd::as_fd), text, Duration::from_secs(5))
    });
    let ask_fate =
        Box::new(move || within(CONTROLLER_PATIENCE, move || controller::fate(step.job)).unwrap_or_default());
    let settings = Settings {
        token,
        subject: format!("step {step}"),
        descriptors: spare as usize,
        print,
        twin: has_a_twin
            .then(|| Twin::new(possible_policies(handle).iter().filter_map(|policy| policy.stall).min())),
        is_under_open_mpi,
        ask_fate,
    };
    match Gate::start(listener, settings, || _ = fault::point("gate")) {
        Ok(gate) => _ = GATE.set((gate, std::process::id())),
        Err(error) => {
            log::debug!("there is no gate: its thread cannot start: {error}");
            api::set_own_variable(Invitation::VARIABLE, None);
        }
    }
}

pub fn exit(_: &Handle) {
    // srun's forked helpers run its exit handlers too, without its threads.
    if let Some((gate, _)) = GATE.get().filter(|(_, owner)| *owner == std::process::id()) {
        gate.stop();
    }
}

/// Without an invitation, each node decides for itself.
fn invite(handle: &Handle, nodes: u32) {
    match open_port(handle, nodes) {
        Ok((listener, invitation)) => {
            *LISTENER.lock().unwrap_or_else(PoisonError::into_inner) = Some((listener, invitation.token));
            api::set_own_variable(Invitation::VARIABLE, Some(&invitation.to_string()));
        }
        Err(why) => log::debug!("there is no gate, so each node decides for itself: {why}"),
    }
}

fn open_port(handle: &Handle, nodes: u32) -> Result<(TcpListener, Invitation), Box<dyn Error>> {
    let partition = std::env::var("SLURM_JOB_PARTITION").ok();
    let (site, _) = Site::parse(handle.settings(), partition.as_deref());
    if !site.gate || site.is_disabled {
        return Err("plugstack.conf turns it off".into());
    }
    if !may_print(handle) {
        return Err("this mode prints nothing".into());
    }
    let range = api::srun_port_range().ok_or("srun does not show its SrunPortRange")?;
    let listener = port::open(range, port::reserve(nodes)).ok_or("no port is free")?;
    let invitation = Invitation { port: listener.local_addr()?.port(), token: Token::random()? };
    Ok((listener, invitation))
}

fn may_print(handle: &Handle) -> bool {
    possible_modes(handle).iter().any(|mode| *mode >= Mode::Warn)
}

fn possible_modes(handle: &Handle) -> Vec<Mode> {
    possible_policies(handle).iter().map(|policy| policy.mode).collect()
}

/// srun may not know the partition yet.
fn possible_policies(handle: &Handle) -> Vec<Policy> {
    let options = given_options();
    let sites = Site::by_partition(&handle.settings());
    sites.values().filter(|site| !site.is_disabled).map(|site| Policy::resolve(site, &options)).collect()
}

/// As `--mem=32M`. The environment shows only how the job asked for memory, not how the step did.
fn memory_option(command_length: usize) -> Option<String> {
    let words: Vec<_> = arguments().take(arguments().len().saturating_sub(command_length)).collect();
    words.iter().enumerate().rev().find_map(|(at, word)| {
        let (option, value) = word.split_once('=').or_else(|| Some((word, words.get(at + 1)?)))?;
        (MemoryRequest::OPTIONS.contains(&option) && value.len() < 32).then(|| format!("{option}={value}"))
    })
}
