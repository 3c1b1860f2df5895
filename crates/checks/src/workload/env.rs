//! A process's variables.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// The environment variables of a process, sorted by name.
#[derive(Clone, Debug, Default)]
pub struct Env(BTreeMap<String, OsString>);

impl Env {
    pub fn of_this_process() -> Self {
        std::env::vars_os().collect()
    }

    /// Reads `NAME=value` entries. The first of a name counts, as for getenv.
    pub fn from_entries<'a>(entries: impl DoubleEndedIterator<Item = &'a OsStr>) -> Self {
        entries.rev().filter_map(split_assignment).collect()
    }

    /// The value as it is, whatever its encoding.
    pub fn raw(&self, name: &str) -> Option<&OsStr> {
        self.0.get(name).map(OsString::as_os_str)
    }

    /// The value, if it is UTF-8.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.raw(name)?.to_str()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.trim().parse().ok()
    }

    pub fn with_prefix<'a>(
        &'a self,
        prefix: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a OsStr)> {
        let from_prefix = self.0.range(prefix.to_owned()..);
        from_prefix
            .take_while(move |(name, _)| name.starts_with(prefix))
            .map(|(name, value)| (name.as_str(), value.as_os_str()))
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.with_prefix(prefix).next().is_some()
    }

    /// Whether it tells a task that it is part of a step.
    pub fn places_a_task(&self) -> bool {
        self.has("SLURM_STEP_NUM_TASKS") || self.has_prefix("PMI_") || self.has_prefix("PMIX_")
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &OsStr)> {
        self.with_prefix("")
    }

    pub fn set(&mut self, name: &OsStr, value: &OsStr) {
        self.0
            .insert(name.to_string_lossy().into_owned(), value.into());
    }

    pub fn unset(&mut self, name: &str) {
        self.0.remove(name);
    }
}

impl<N: AsRef<OsStr>, V: AsRef<OsStr>> FromIterator<(N, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut env = Self::default();
        for (name, value) in pairs {
            env.set(name.as_ref(), value.as_ref());
        }
        env
    }
}

/// Splits `NAME=value` at its first `=`.
pub fn split_assignment(entry: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let bytes = entry.as_bytes();
    let equals = memchr::memchr(b'=', bytes)?;
    Some((
        OsStr::from_bytes(&bytes[..equals]),
        OsStr::from_bytes(&bytes[equals + 1..]),
    ))
}

/// Whether launchers, and wrappers that bind ranks, give each rank of one program its own value of
/// this variable.
pub fn only_places_a_rank(name: &str) -> bool {
    const PARTS: &str = "SLURM SRUN PMI MPI PRTE OPAL HYD PALS HWLOC UCX_ FI_ HFI_ PSM NCCL_ OMP_ RANK LOCAL WORLD MASTER_ \
        DEVICE GPU CPU NUMA AFFINITY THREADS HOST NODE LIBRARY PREFIX PRELOAD TMP PWD SHLVL XDG_ SSH_";
    // PYTHONPATH finds software, and INPUT_PATH is a task's own work.
    let finds_software = name.contains("PATH") && !name.contains("_PATH");
    finds_software || PARTS.split_whitespace().any(|part| name.contains(part))
}
