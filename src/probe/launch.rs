//! What is about to be started, as told by Slurm or by the command line.

use super::cgroup::StepCgroup;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

#[derive(Clone, Debug, Default)]
pub struct Env(BTreeMap<String, OsString>);

impl Env {
    pub fn of_this_process() -> Self {
        std::env::vars_os().collect()
    }

    /// From `NAME=value` entries. The first of a name counts, as for getenv.
    pub fn from_entries<'a>(entries: impl DoubleEndedIterator<Item = &'a OsStr>) -> Self {
        entries.rev().filter_map(split_assignment).collect()
    }

    pub fn raw(&self, name: &str) -> Option<&OsStr> {
        self.0.get(name).map(OsString::as_os_str)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.raw(name)?.to_str()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.trim().parse().ok()
    }

    pub fn with_prefix<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a OsStr)> {
        let from_prefix = self.0.range(prefix.to_owned()..);
        from_prefix
            .take_while(move |(name, _)| name.starts_with(prefix))
            .map(|(name, value)| (&**name, &**value))
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.with_prefix(prefix).next().is_some()
    }

    /// Whether it tells a task that it is part of a step.
    pub fn places_a_task(&self) -> bool {
        self.has("SLURM_STEP_NUM_TASKS") || self.has_prefix("PMI_") || self.has_prefix("PMIX_")
    }

    pub fn set(&mut self, name: &OsStr, value: &OsStr) {
        self.0.insert(name.to_string_lossy().into_owned(), value.into());
    }

    pub fn unset(&mut self, name: &str) {
        self.0.remove(name);
    }
}

impl<N: AsRef<OsStr>, V: AsRef<OsStr>> FromIterator<(N, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut env = Self::default();
        pairs.into_iter().for_each(|(name, value)| env.set(name.as_ref(), value.as_ref()));
        env
    }
}

pub fn split_assignment(entry: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let bytes = entry.as_bytes();
    let equals = memchr::memchr(b'=', bytes)?;
    Some((OsStr::from_bytes(&bytes[..equals]), OsStr::from_bytes(&bytes[equals + 1..])))
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Front {
    #[default]
    Command,
    /// In `task_init`: the tasks exist, and Slurm has yet to set their limits.
    Plugin { propagates_memlock: bool },
}

#[derive(Clone, Debug, Default)]
pub struct Launch {
    pub front: Front,
    pub argv: Vec<OsString>,
    pub env: Env,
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
    /// Judge permissions for an ordinary user, although a health check runs as root.
    pub for_any_user: bool,
    /// Whether `PMI_FD` names an open socket. Asked early, as the probe closes its descriptors.
    pub pmi_fd_is_open: bool,
    /// This is one of several tasks of a step, although the environment no longer says so.
    pub lost_its_environment: bool,
    pub step_cgroup: Option<Rc<StepCgroup>>,
    /// The OCI bundle of `srun --container`.
    pub bundle: Option<Rc<super::bundle::Bundle>>,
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
        self.front != Front::Command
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
