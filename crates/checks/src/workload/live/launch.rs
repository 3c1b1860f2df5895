//! Tells from a running process's variables how it was launched.

use super::Live;
use crate::files::{Reading, Root, Unreadable};
use crate::workload::env::Env;
use crate::workload::launch::{Front, Launch};
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

const ENVIRON: &str = "/proc/self/environ";
const LONGEST_ENVIRONMENT: u64 = 512 << 10;

/// The size of a step, as Slurm has told the plugin.
#[derive(Clone, Copy)]
pub struct StepSize {
    pub nodes: u32,
    pub tasks: u32,
    pub local_tasks: u32,
}

/// The number of all ranks and of this node's, as a launcher gives them.
#[derive(Clone, Copy)]
struct RankCount {
    all: u32,
    local: u32,
}

impl RankCount {
    fn from_variables(env: &Env, all: &str, local: &str) -> Option<Self> {
        Some(Self {
            all: env.number(all)?,
            local: env.number(local)?,
        })
    }

    fn of_mpirun(env: &Env) -> Option<Self> {
        Self::from_variables(env, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
            .or_else(|| Self::from_variables(env, "PMI_SIZE", "MPI_LOCALNRANKS"))
    }

    fn of_torchrun(env: &Env) -> Option<Self> {
        Self::from_variables(env, "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    }

    fn nodes(self) -> u32 {
        self.all.div_ceil(self.local.max(1)).max(1)
    }
}

impl Live {
    /// Reconstructs the process's launch. `step` is `None` unless the plugin asks.
    pub fn launch(&self, root: &Root, step: Option<StepSize>) -> Reading<Launch> {
        let environ = read_environ(root)?;
        let mut env = Env::from_entries(environ.split(|byte| *byte == 0).map(OsStr::from_bytes));
        // This variable is about the task, whose CPUs this process may share with others.
        env.unset("SLURM_CPUS_PER_TASK");
        let front = Front::Running {
            in_step: step.is_some(),
        };
        let mut launch = Launch::new(front, vec![self.executable.clone().into()], env);
        launch.cwd = root.link_target("/proc/self/cwd").unwrap_or("/".into());
        set_size(&mut launch, step);
        // Without its variables, nothing is known of how it was launched.
        if is_overwritten(&environ) {
            launch.tasks = 1;
            launch.local_tasks = 1;
        }
        launch.lost_its_environment =
            launch.tasks > 1 && !launch.has_own_launcher && !launch.env.places_a_task();
        // Otherwise MPI would have stopped. It also closes the descriptor when it is done.
        launch.pmi_fd_is_open = true;
        // A program with fewer threads than it is told to have does not obey the variable.
        let wanted_threads = launch.env.number("OMP_NUM_THREADS");
        launch.rebinds_cpus = wanted_threads.is_none_or(|wanted| self.threads < wanted as usize);
        Ok(launch)
    }
}

fn read_environ(root: &Root) -> Reading<Vec<u8>> {
    let (file, _) = root.open(ENVIRON)?;
    let mut bytes = Vec::new();
    file.take(LONGEST_ENVIRONMENT)
        .read_to_end(&mut bytes)
        .map_err(|error| Unreadable::io(ENVIRON, &error))?;
    Ok(bytes)
}

/// setproctitle writes over a process's variables.
fn is_overwritten(environ: &[u8]) -> bool {
    environ.ends_with(b"\0\0") || (!environ.is_empty() && !environ.contains(&b'='))
}

/// A launcher's own count of the ranks comes before the step's.
fn set_size(launch: &mut Launch, step: Option<StepSize>) {
    if let Some(step) = step {
        launch.nodes = step.nodes;
        launch.tasks = step.tasks;
        launch.local_tasks = step.local_tasks;
    } else if !launch.env.has("SLURM_STEP_NUM_NODES") {
        launch.nodes = 1;
    }
    if let Some(ranks) = RankCount::of_mpirun(&launch.env) {
        launch.nodes = ranks.nodes();
        launch.tasks = ranks.all;
        launch.local_tasks = ranks.local;
        launch.has_own_launcher = true;
    }
    if let Some(ranks) = RankCount::of_torchrun(&launch.env) {
        launch.nodes = ranks.nodes();
    }
}
