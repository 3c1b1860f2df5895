//! How the plugin finds and starts the command: `slurm-preflight for-plugin VERSION ROLE`.
//!
//! The command reads a line of JSON from its standard input, and answers on its standard output.

use crate::finding::{Audience, Finding, Id};
use serde::{Deserialize, Serialize};
use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const SUBCOMMAND: &CStr = c"for-plugin";
/// Raise it with every change to a message. `doctor` looks for this text in the plugin's file.
pub const VERSION: &CStr = c"preflight-protocol-3";
/// The exit code of a command that does not know `VERSION`.
pub const EXIT_OTHER_VERSION: u8 = 2;
pub const EXIT_NOT_STARTED: u8 = 126;
/// A shell gives a signal as this plus the signal's number.
const SHELL_SIGNAL_BASE: u8 = 128;
const COMMAND: &str = "bin/slurm-preflight";

pub const PROBE: &CStr = c"probe";
pub const PING: &CStr = c"ping";
pub const INSPECT: &CStr = c"inspect";
pub const GATE: &CStr = c"gate";

/// Why the command gave no answer, or only part of one.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("is not at {0}")]
    Missing(String),
    #[error("could not be started: {0}")]
    NotStarted(String),
    #[error("is a different version from the plugin")]
    OtherVersion,
    #[error("did not answer within {0:?}")]
    Late(Duration),
    /// It was killed for that, and has not ended.
    #[error("did not answer within {0:?}, and is stuck in the kernel")]
    Stuck(Duration),
    #[error("was killed by signal {0}")]
    Signal(u8),
    #[error("ended with exit code {0}")]
    Exit(u8),
    #[error("gave an answer that cannot be read")]
    Unreadable,
}

impl Failure {
    /// Returns the failure of a process that has ended without a valid answer. `code` is as a shell would give it.
    pub fn of_exit(code: u8) -> Self {
        match code {
            0 => Self::Unreadable,
            EXIT_OTHER_VERSION => Self::OtherVersion,
            EXIT_NOT_STARTED => Self::NotStarted("it cannot be executed".into()),
            code if code > SHELL_SIGNAL_BASE => Self::Signal(code - SHELL_SIGNAL_BASE),
            code => Self::Exit(code),
        }
    }

    /// Only an admin can mend it, and a second try would end the same way.
    pub fn is_of_the_installation(&self) -> bool {
        matches!(
            self,
            Self::Missing(_) | Self::NotStarted(_) | Self::OtherVersion
        )
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::NotStarted(error.to_string())
    }
}

/// The request for the role `GATE`.
///
/// The gate's standard output is a socket. It sends one byte there when it has started, and after
/// that a byte each time that it asks for a `JobFate`. It ends when its standard input does.
#[derive(Debug, Serialize, Deserialize)]
pub struct GateRequest {
    pub invitation: crate::wire::Invitation,
    /// An open descriptor of the socket that the nodes connect to.
    pub listener: i32,
    pub step: crate::report::StepName,
    pub is_under_open_mpi: bool,
    /// That mpirun runs its own node's ranks itself, in another step.
    pub has_local_ranks: bool,
    pub stall: Option<Duration>,
}

/// The request for the role `PING`, which answers with a list of findings.
#[derive(Debug, Serialize, Deserialize)]
pub struct PingRequest {
    pub srun: std::net::IpAddr,
    pub invitation: crate::wire::Invitation,
    pub node: String,
    pub local_tasks: u32,
    pub step_tasks: u32,
    /// How long to wait for the other nodes.
    pub wait: Duration,
    /// The ports, as the probe gave them in `Outcome::ping`.
    pub targets: String,
}

/// Returns the finding that says why no ping was sent.
pub fn no_ping(why: impl ToString) -> Finding {
    Finding::unknown(
        Id::RdmaUnreachable,
        format!("no ping was sent: {}", why.to_string()),
    )
    .audience(Audience::Everyone)
}

/// Where the command may be: where the site says, or else under the plugin's own prefix, or in the usual places.
pub fn places(chosen: Option<&Path>, plugin: Option<&Path>) -> Vec<PathBuf> {
    if let Some(chosen) = chosen {
        return vec![chosen.into()];
    }
    let mut places = Vec::new();
    if let Some(prefix) = plugin.and_then(prefix_of) {
        places.push(prefix.join(COMMAND));
    }
    for prefix in ["/usr", "/usr/local"] {
        let place = Path::new(prefix).join(COMMAND);
        if !places.contains(&place) {
            places.push(place);
        }
    }
    places
}

/// Returns the directory above the `lib` or `lib64` that holds the plugin, if that is a full path.
fn prefix_of(plugin: &Path) -> Option<&Path> {
    let is_library_dir = |dir: &&Path| dir.ends_with("lib") || dir.ends_with("lib64");
    let prefix = plugin.ancestors().find(is_library_dir)?.parent()?;
    if !prefix.is_absolute() {
        return None;
    }
    Some(prefix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plugins_own_prefix_comes_first() {
        let first = |plugin: &str| places(None, Some(plugin.as_ref())).remove(0);
        assert_eq!(
            first("/opt/pf/lib/slurm/spank_preflight.so"),
            Path::new("/opt/pf/bin/slurm-preflight")
        );
        assert_eq!(
            first("/usr/local/lib64/slurm/x.so"),
            Path::new("/usr/local/bin/slurm-preflight")
        );
        assert_eq!(first("/tmp/x.so"), Path::new("/usr/bin/slurm-preflight"));
        assert_eq!(places(Some("/a/b".as_ref()), None), [Path::new("/a/b")]);
    }
}
