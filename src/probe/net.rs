//! Network interfaces, in the order in which NCCL meets them.

use crate::files::{Reading, Root, Unreadable};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use serde::{Deserialize, Serialize};

const CLASS: &str = "/sys/class/net";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub running: bool,
    pub ipv4: bool,
    pub ipv6: bool,
    /// One end of a veth pair, or the like, whose other end is in another namespace.
    pub is_tunnel_out: bool,
}

impl Interface {
    pub fn is_loopback(&self) -> bool {
        self.name == "lo"
    }
}

pub fn read(root: &Root) -> Reading<Vec<Interface>> {
    let mut interfaces = if root.is_live() { from_kernel()? } else { from_sysfs(root)? };
    // One real interface settles that the namespace is not bridged, and a host can have hundreds.
    for interface in interfaces.iter_mut().filter(|interface| !interface.is_loopback()) {
        interface.is_tunnel_out = leads_elsewhere(root, &interface.name);
        if !interface.is_tunnel_out {
            break;
        }
    }
    Ok(interfaces)
}

fn from_kernel() -> Reading<Vec<Interface>> {
    let entries: Vec<_> = getifaddrs()
        .map_err(|errno| Unreadable::io("the list of network interfaces", &errno.into()))?
        .collect();
    let mut interfaces: Vec<Interface> = Vec::new();
    let families = |entry: &nix::ifaddrs::InterfaceAddress| match &entry.address {
        Some(address) => (
            address.as_sockaddr_in().is_some(),
            address.as_sockaddr_in6().is_some_and(|v6| !v6.ip().is_loopback()),
        ),
        None => (false, false),
    };
    let (addressed, bare): (Vec<_>, Vec<_>) =
        entries.iter().partition(|entry| families(entry) != (false, false));
    for entry in addressed.into_iter().chain(bare) {
        let known = interfaces.iter().position(|interface| interface.name == entry.interface_name);
        let index = known.unwrap_or_else(|| {
            let running = entry.flags.contains(InterfaceFlags::IFF_RUNNING);
            interfaces.push(Interface {
                name: entry.interface_name.clone(),
                running,
                ..Interface::default()
            });
            interfaces.len() - 1
        });
        let (ipv4, ipv6) = families(entry);
        interfaces[index].ipv4 |= ipv4;
        interfaces[index].ipv6 |= ipv6;
    }
    Ok(interfaces)
}

/// sysfs shows no addresses, so each interface gets the benefit of the doubt.
fn from_sysfs(root: &Root) -> Reading<Vec<Interface>> {
    let interfaces = root.list(CLASS)?.into_iter().map(|name| Interface {
        running: !root.read(format!("{CLASS}/{name}/operstate")).is_ok_and(|state| state.trim() == "down"),
        name,
        ipv4: true,
        ipv6: true,
        is_tunnel_out: false,
    });
    Ok(interfaces.collect())
}

fn leads_elsewhere(root: &Root, name: &str) -> bool {
    let Ok(dir) = root.attributes(format!("{CLASS}/{name}")) else { return false };
    let linked = matches!((dir.number("ifindex"), dir.number("iflink")), (Ok(own), Ok(peer)) if own != peer);
    (linked || name.starts_with("veth")) && !root.exists(dir.path.join("device"))
}
