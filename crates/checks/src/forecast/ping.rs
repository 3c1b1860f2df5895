//! The ports and GIDs that a ping must try: those that the job would use.

use super::route::{Layer, Route};
use crate::probe::Network;
use crate::probe::rdma::{Link, Port};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub device: String,
    pub port: u32,
    /// `None` if the job's library would choose by itself.
    pub gid_index: Option<u32>,
}

/// EFA has no reliable connections, iWARP needs a connection manager, and Slingshot has no verbs.
fn can_be_pinged(port: &Port) -> bool {
    matches!(
        port.link,
        Link::InfiniBand | Link::Ethernet | Link::OmniPath
    ) && !port.is_iwarp
}

/// Or why there are none. Of several link layers, only that of the first port is tried.
pub fn targets(route: Option<&Route>, network: &Network) -> Result<Vec<Target>, String> {
    let ports = route.map(Route::takes).unwrap_or_default();
    let first = ports.first().ok_or("this node has no usable RDMA port")?;
    let Some(link) = ports
        .iter()
        .find(|port| can_be_pinged(port))
        .map(|port| port.link)
    else {
        let kind = if first.is_iwarp {
            "iWARP".into()
        } else {
            first.link.to_string()
        };
        return Err(format!("{kind} cannot be tested in this way"));
    };
    let (nccl, ucx) = (
        network.nccl.gid_index("NCCL_IB_GID_INDEX"),
        network.ucx.settings.gid_index("UCX_IB_GID_INDEX"),
    );
    let gid_index = if route.is_some_and(|route| route.layer == Layer::Ucx) {
        ucx
    } else {
        nccl.or(ucx)
    };
    let tried = ports
        .iter()
        .filter(|port| port.link == link && can_be_pinged(port));
    Ok(tried
        .map(|port| Target {
            device: port.device.clone(),
            port: port.number,
            gid_index,
        })
        .collect())
}
