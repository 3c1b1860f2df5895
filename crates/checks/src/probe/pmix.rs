//! Whether the PMIx server is within reach. We look and never connect: it would take us for the task.

use crate::files::Root;
use crate::workload::{Env, Launch};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

/// The state of a listening socket in /proc/net/tcp.
const LISTENING: &str = "0A";
const MOST_BYTES_OF_THE_TABLE: u64 = 1 << 20;

/// What keeps a PMIx client from its server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Obstacle {
    NoAddress,
    OtherNetwork,
    NoStore(PathBuf),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoAddress => f.write_str("no PMIX_SERVER_URI variable names the PMIx server"),
            Self::OtherNetwork => f.write_str(
                "the PMIx server listens on the host's loopback, and this is another network namespace",
            ),
            Self::NoStore(dir) => {
                write!(f, "the PMIx server's files in {} are not visible here", dir.display())
            }
        }
    }
}

/// The first obstacle on the way to the server. A launch without PMIx has none.
pub fn obstacle(
    root: &Root,
    launch: &Launch,
    bundle_has_own_network: Option<bool>,
) -> Option<Obstacle> {
    let env = &launch.env;
    env.get("PMIX_NAMESPACE")?;
    let Some((_, uri)) = env.with_prefix("PMIX_SERVER_URI").last() else {
        return Some(Obstacle::NoAddress);
    };
    let port = uri
        .to_str()
        .and_then(|uri| uri.split_once("tcp4://127.0.0.1:")?.1.parse().ok());
    // The plugin's task is in the host's network unless a container says otherwise, and the table is slow.
    let elsewhere = match bundle_has_own_network {
        Some(has_own_network) => has_own_network,
        None => {
            !launch.in_plugin() && port.is_some_and(|port| is_listening(root, port) == Some(false))
        }
    };
    if elsewhere {
        return Some(Obstacle::OtherNetwork);
    }
    let store = store(env)?;
    if root.list(&store).is_err() {
        return Some(Obstacle::NoStore(store));
    }
    None
}

/// Where a client maps the job's data from, unless it uses the `hash` store.
fn store(env: &Env) -> Option<PathBuf> {
    let stores = env.get("PMIX_MCA_gds").or(env.get("PMIX_GDS_MODULE"))?;
    if stores == "hash" || stores.starts_with('^') {
        return None;
    }
    // PMIx 5 names no path. Slurm's depends on its release and on TmpFS, and a guess would warn for nothing.
    env.raw("PMIX_DSTORE_21_BASE_PATH").map(PathBuf::from)
}

/// The kernel lists listening sockets first, so a busy node's table is not read to its end.
fn is_listening(root: &Root, port: u16) -> Option<bool> {
    let (file, _) = root.open("/proc/net/tcp").ok()?;
    let table = BufReader::new(file.take(MOST_BYTES_OF_THE_TABLE));
    let suffix = format!(":{port:04X}");
    for line in table.lines().skip(1) {
        let line = line.ok()?;
        let fields: Vec<_> = line.split_whitespace().take(4).collect();
        let [_number, local, _remote, LISTENING] = fields[..] else {
            break;
        };
        if local.ends_with(&suffix) {
            return Some(true);
        }
    }
    Some(false)
}
