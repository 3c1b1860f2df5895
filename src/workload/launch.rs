//! What is about to be started, as told by Slurm or by the command line.

use super::env::Env;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Front {
    #[default]
    Command,
    /// `check --node`, which runs as root and answers for the jobs to come.
    HealthCheck,
    /// In `task_init`: the tasks exist, and Slurm has yet to set their limits.
    Plugin { propagates_memlock: bool },
}

/// What is skipped here may be private, so a saved tree does not get it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    pub front: Front,
    #[serde(skip)]
    pub argv: Vec<OsString>,
    #[serde(skip)]
    pub env: Env,
    #[serde(skip)]
    pub cwd: PathBuf,
    pub nodes: u32,
    pub tasks: u32,
    pub local_tasks: u32,
    /// A batch script or an interactive shell, which only launches the real work.
    pub is_shell: bool,
    /// A TaskProlog runs after us, and may change the environment.
    pub has_task_prolog: bool,
    /// A wrapper such as taskset changes the affinity after us.
    pub rebinds_cpus: bool,
    /// Whether `PMI_FD` names an open socket. Asked early, as the probe closes its descriptors.
    pub pmi_fd_is_open: bool,
    /// This is one of several tasks of a step, although the environment no longer says so.
    pub lost_its_environment: bool,
}

impl Launch {
    /// Takes the size of the step from Slurm's variables; without them it is one task.
    pub fn new(front: Front, argv: Vec<OsString>, env: Env) -> Self {
        let at_least_one = |count: Option<u32>| count.unwrap_or(1).max(1);
        let pmi_fd = env.get("PMI_FD").and_then(|number| number.parse().ok());
        Self {
            front,
            argv,
            cwd: std::env::current_dir().unwrap_or("/".into()),
            nodes: at_least_one(env.number("SLURM_STEP_NUM_NODES").or(env.number("SLURM_JOB_NUM_NODES"))),
            tasks: at_least_one(env.number("SLURM_STEP_NUM_TASKS")),
            local_tasks: at_least_one(env.get("SLURM_GTIDS").map(|ranks| ranks.split(',').count() as u32)),
            pmi_fd_is_open: pmi_fd.and_then(crate::sys::inherited_socket).is_some(),
            env,
            ..Self::default()
        }
    }

    pub fn in_plugin(&self) -> bool {
        matches!(self.front, Front::Plugin { .. })
    }

    pub fn is_health_check(&self) -> bool {
        self.front == Front::HealthCheck
    }

    pub fn in_slurm(&self) -> bool {
        self.in_plugin() || self.env.has("SLURM_JOB_ID")
    }

    /// How the user of this front leaves a finding out, or states a need.
    pub fn option(&self, name: &str) -> String {
        if self.in_plugin() { format!("--preflight-{name}") } else { format!("--{name}") }
    }

    pub fn home(&self) -> Option<PathBuf> {
        self.env.raw("HOME").filter(|home| !home.is_empty()).map(PathBuf::from)
    }
}
