//! The ports and GIDs that a ping must try: those that the job would use.

use super::route::{Layer, Route};
use crate::probe::Network;
use crate::probe::rdma::{Link, Port};
use serde::{Deserialize, Serialize};

/// A port for a ping to try.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub device: String,
    pub port: u32,
    /// This is `None` if the job's library would choose by itself.
    pub gid_index: Option<u32>,
}

/// EFA has no reliable connections, iWARP needs a connection manager, and Slingshot has no verbs.
fn can_be_pinged(port: &Port) -> bool {
    matches!(
        port.link,
        Link::InfiniBand | Link::Ethernet | Link::OmniPath
    ) && !port.is_iwarp
}

/// Returns the ports to ping, or the reason why there are none.
///
/// Of several link layers, only that of the first port is tried.
pub fn targets(route: Option<&Route>, network: &Network) -> Result<Vec<Target>, String> {
    let ports = route.map(Route::takes).unwrap_or_default();
    let first = ports.first().ok_or("this node has no usable RDMA port")?;
    let Some(first_to_try) = ports.iter().find(|port| can_be_pinged(port)) else {
        let kind = if first.is_iwarp {
            "iWARP".into()
        } else {
            first.link.to_string()
        };
        return Err(format!("{kind} cannot be tested in this way"));
    };
    let gid_index = gid_index(route, network);
    let mut targets = Vec::new();
    for port in &ports {
        if port.link == first_to_try.link && can_be_pinged(port) {
            targets.push(Target {
                device: port.device.clone(),
                port: port.number,
                gid_index,
            });
        }
    }
    Ok(targets)
}

fn gid_index(route: Option<&Route>, network: &Network) -> Option<u32> {
    let of_ucx = network.ucx.settings.gid_index("UCX_IB_GID_INDEX");
    if route.is_some_and(|route| route.layer == Layer::Ucx) {
        return of_ucx;
    }
    network.nccl.gid_index("NCCL_IB_GID_INDEX").or(of_ucx)
}
