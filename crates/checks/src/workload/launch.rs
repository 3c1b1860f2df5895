//! What is about to be started, as told by Slurm or by the command line.

use super::env::Env;
use super::options::{is_unknown, starts_with_any};
use super::ranks::Ranks;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;

/// Who asks for the checks, and when.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Front {
    /// A user runs the command.
    #[default]
    Command,
    /// `check --node`, which runs as root and answers for the jobs to come.
    HealthCheck,
    /// The plugin asks in `task_init`: the tasks exist, and Slurm has yet to set their limits.
    Plugin,
    /// A live process, for the plugin or for `check --pid`.
    Running { in_step: bool },
}

/// What may happen between our look and the start of the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Change {
    #[default]
    None,
    /// A script does something that we do not follow.
    Possible,
    /// It loads a module or an environment, so other programs and libraries will probably be found.
    Likely,
}

impl Change {
    /// What it means that a variable will have a value that we do not know.
    fn of_unknown_variable(name: &str) -> Self {
        const JUDGED: &[&str] = &["NCCL_", "UCX_", "OMPI_", "FI_", "I_MPI_", "PMI", "MPI4PY_"];
        let finds_software = name.ends_with("PATH") || name == "LD_PRELOAD";
        if finds_software {
            Self::Likely
        } else if starts_with_any(name, JUDGED) {
            Self::Possible
        } else {
            Self::None
        }
    }
}

/// A command that is about to start, with its surroundings.
///
/// The fields that serde skips may be private, so a saved tree does not get them.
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
    /// Whether `PMI_FD` names an open socket. This is asked early, as the probe closes its
    /// descriptors.
    pub pmi_fd_is_open: bool,
    /// This is one of several tasks of a step, although the environment no longer says so.
    pub lost_its_environment: bool,
    /// Its components may have different command lines.
    pub is_heterogeneous: bool,
    pub change: Change,
    /// A script may start the program in some of its tasks only, or in none.
    pub may_not_start: bool,
    /// A script may give each task arguments, input or a directory of its own, as in a task farm.
    pub differs_by_task: bool,
    /// A script calls `ulimit`.
    pub sets_limits: bool,
    /// The letters of those calls, as in `v` for `ulimit -v`.
    pub ulimits: BTreeSet<char>,
    /// Variables that a script or the program itself may set to something that we do not know.
    pub overridden: BTreeSet<String>,
    /// mpirun starts the program, and not srun.
    pub has_own_launcher: bool,
    /// How torchrun or a similar launcher will start its workers.
    pub ranks: Option<Ranks>,
}

impl Launch {
    /// Takes the size of the step from Slurm's variables; without them it is one task.
    pub fn new(front: Front, argv: Vec<OsString>, env: Env) -> Self {
        let nodes = env
            .number("SLURM_STEP_NUM_NODES")
            .or(env.number("SLURM_JOB_NUM_NODES"));
        let tasks = env.number("SLURM_STEP_NUM_TASKS");
        let local_tasks = env
            .get("SLURM_GTIDS")
            .map(|ranks| ranks.split(',').count() as u32);
        let pmi_fd = env.get("PMI_FD").and_then(|number| number.parse().ok());
        let at_least_one = |count: Option<u32>| count.unwrap_or(1).max(1);
        Self {
            front,
            argv,
            cwd: std::env::current_dir().unwrap_or("/".into()),
            nodes: at_least_one(nodes),
            tasks: at_least_one(tasks),
            local_tasks: at_least_one(local_tasks),
            pmi_fd_is_open: pmi_fd.and_then(sys::inherited_socket).is_some(),
            env,
            ..Self::default()
        }
    }

    /// Records a change, unless a greater one is known.
    pub fn note_change(&mut self, change: Change) {
        self.change = self.change.max(change);
    }

    /// Records that some of the tasks may never start the program.
    pub fn note_uncertain_start(&mut self) {
        self.may_not_start = true;
        self.note_change(Change::Possible);
    }

    /// Takes out the variables whose values only the running shell will know.
    pub fn forget_unknown_values(&mut self) {
        let unknown: Vec<_> = self
            .env
            .iter()
            .filter(|(_, value)| is_unknown(value))
            .map(|(name, _)| name.to_owned())
            .collect();
        for name in unknown {
            self.note_change(Change::of_unknown_variable(&name));
            self.env.unset(&name);
            self.overridden.insert(name);
        }
    }

    /// Whether its processes talk to those on other nodes, if they talk at all.
    pub fn spans_nodes(&self) -> bool {
        self.nodes > 1 && !self.ranks.as_ref().is_some_and(Ranks::stays_on_its_node)
    }

    pub fn in_plugin(&self) -> bool {
        self.front == Front::Plugin
    }

    pub fn is_running(&self) -> bool {
        matches!(self.front, Front::Running { .. })
    }

    /// Whether the plugin has asked, before the start or after it.
    pub fn is_a_steps(&self) -> bool {
        matches!(self.front, Front::Plugin | Front::Running { in_step: true })
    }

    pub fn is_health_check(&self) -> bool {
        self.front == Front::HealthCheck
    }

    pub fn in_slurm(&self) -> bool {
        self.is_a_steps() || self.env.has("SLURM_JOB_ID")
    }

    /// Spells the option with which the user of this front leaves a finding out, or states a need.
    pub fn option(&self, name: &str) -> String {
        if self.is_a_steps() {
            format!("--preflight-{name}")
        } else {
            format!("--{name}")
        }
    }

    pub fn home(&self) -> Option<PathBuf> {
        self.env
            .raw("HOME")
            .filter(|home| !home.is_empty())
            .map(PathBuf::from)
    }
}
