//! What the watcher asks of a look on its standard input, and what it gets on its standard output.

use crate::finding::Finding;
use crate::policy::{Needs, Skips};
use serde::{Deserialize, Serialize};
use std::ffi::CStr;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

/// It rises only if a field changes its meaning, since a running step may meet a newer command.
pub const VERSION: u32 = 1;
pub const SUBCOMMAND: &CStr = c"look";
pub const LARGEST_ANSWER: usize = 64 << 10;
const COMMAND: &str = "bin/slurm-preflight";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub version: u32,
    /// The directory of the step's cgroup.
    pub cgroup: PathBuf,
    pub node: String,
    pub job_nodes: String,
    pub nodes: u32,
    pub tasks: u32,
    pub local_tasks: u32,
    pub is_shell: bool,
    pub needs: Needs,
    pub skips: Skips,
    pub wants_carrier: bool,
    /// A stall is reported and may end the step, so no connection may be missed.
    pub watches_for_stall: bool,
    /// Given once, when all nodes should be in use.
    pub used_nodes: Option<Usage>,
    /// A task has failed, and only what may explain that is wanted.
    pub after_failure: bool,
    /// Then also open descriptors: of TMPDIR, and of the working directory.
    pub directories: [Option<RawFd>; 2],
    pub notes: String,
}

/// A batch job's steps so far.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// The sum of their numbers of nodes.
    pub everywhere: u32,
    /// How many ran on the batch script's own node.
    pub here: u32,
}

impl Usage {
    pub fn elsewhere(self) -> u32 {
        self.everywhere.saturating_sub(self.here)
    }
}

/// A node's only rank, which runs alone. That is a fault only if another node runs the same work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoneRank {
    /// A hash of its arguments and its directory.
    pub work: u64,
    pub finding: Finding,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub findings: Vec<Finding>,
    #[serde(default)]
    pub lone_rank: Option<LoneRank>,
    /// What has carried the step's traffic so far.
    pub carried: Option<Finding>,
    /// For how long nothing has moved.
    pub still_seconds: u64,
    /// MPI or NCCL ties its nodes together, so one that stalls stalls all.
    #[serde(default)]
    pub is_coupled: bool,
    #[serde(default)]
    pub runs_srun: bool,
    /// For the next look.
    pub notes: String,
}

/// Where the command may be: where the site says, or else under the plugin's own prefix, or in the usual places.
pub fn places(chosen: Option<&Path>, plugin: Option<&Path>) -> Vec<PathBuf> {
    if let Some(chosen) = chosen {
        return vec![chosen.into()];
    }
    let is_library_dir = |dir: &&Path| dir.ends_with("lib") || dir.ends_with("lib64");
    let prefix = plugin.and_then(|plugin| plugin.ancestors().find(is_library_dir)?.parent());
    let mut places = Vec::new();
    for prefix in
        prefix.filter(|prefix| prefix.is_absolute()).into_iter().chain(["/usr", "/usr/local"].map(Path::new))
    {
        if !places.contains(&prefix.join(COMMAND)) {
            places.push(prefix.join(COMMAND));
        }
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plugins_own_prefix_comes_first() {
        let first = |plugin: &str| places(None, Some(plugin.as_ref())).remove(0);
        assert_eq!(first("/opt/pf/lib/slurm/spank_preflight.so"), Path::new("/opt/pf/bin/slurm-preflight"));
        assert_eq!(first("/usr/local/lib64/slurm/x.so"), Path::new("/usr/local/bin/slurm-preflight"));
        assert_eq!(first("/tmp/x.so"), Path::new("/usr/bin/slurm-preflight"));
        assert_eq!(places(Some("/a/b".as_ref()), None), [Path::new("/a/b")]);
    }
}
