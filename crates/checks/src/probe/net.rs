//! Network interfaces, in the order in which NCCL meets them.

use crate::files::{Reading, Root, Unreadable};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

const CLASS: &str = "/sys/class/net";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub running: bool,
    pub ipv4: bool,
    pub ipv6: bool,
    /// It is one end of a veth pair, or the like, whose other end is in another namespace.
    pub is_tunnel_out: bool,
    /// The list is empty if they are not known, as in a saved tree.
    #[serde(skip)]
    pub addresses: Vec<Address>,
}

#[derive(Clone, Copy, Debug)]
pub struct Address {
    /// Its place in the kernel's list of all addresses.
    pub place: usize,
    pub ip: IpAddr,
    mask: IpAddr,
}

impl Address {
    pub fn shares_a_subnet_with(&self, other: IpAddr) -> bool {
        match (self.ip, self.mask, other) {
            (IpAddr::V4(own), IpAddr::V4(mask), IpAddr::V4(other)) => own & mask == other & mask,
            (IpAddr::V6(own), IpAddr::V6(mask), IpAddr::V6(other)) => own & mask == other & mask,
            _ => false,
        }
    }
}

impl Interface {
    pub fn is_loopback(&self) -> bool {
        self.name == "lo"
    }
}

pub fn read(root: &Root) -> Reading<Vec<Interface>> {
    let mut interfaces = if root.is_live() {
        from_kernel()?
    } else {
        from_sysfs(root)?
    };
    // One real interface settles that the namespace is not bridged, and a host can have hundreds.
    for interface in interfaces
        .iter_mut()
        .filter(|interface| !interface.is_loopback())
    {
        interface.is_tunnel_out = leads_elsewhere(root, &interface.name);
        if !interface.is_tunnel_out {
            break;
        }
    }
    Ok(interfaces)
}

fn from_kernel() -> Reading<Vec<Interface>> {
    let mut entries: Vec<_> = getifaddrs()
        .map_err(|errno| Unreadable::io("the list of network interfaces", &errno.into()))?
        .collect();
    // NCCL sees only the entries with an IP address, so those decide the order. The sort is stable.
    entries.sort_by_key(|entry| ip_of(&entry.address).is_none());

    let mut interfaces: Vec<Interface> = Vec::new();
    for (place, entry) in entries.iter().enumerate() {
        let name = &entry.interface_name;
        let known = interfaces
            .iter()
            .position(|interface| interface.name == *name);
        let index = known.unwrap_or(interfaces.len());
        if known.is_none() {
            interfaces.push(Interface {
                name: name.clone(),
                running: entry.flags.contains(InterfaceFlags::IFF_RUNNING),
                ..Interface::default()
            });
        }
        if let (Some(ip), Some(mask)) = (ip_of(&entry.address), ip_of(&entry.netmask)) {
            let interface = &mut interfaces[index];
            interface.ipv4 |= ip.is_ipv4();
            interface.ipv6 |= ip.is_ipv6();
            interface.addresses.push(Address { place, ip, mask });
        }
    }
    Ok(interfaces)
}

/// The IP address in a socket address. IPv6's loopback does not count as one.
fn ip_of(address: &Option<SockaddrStorage>) -> Option<IpAddr> {
    let address = address.as_ref()?;
    if let Some(v4) = address.as_sockaddr_in() {
        return Some(v4.ip().into());
    }
    let v6 = address.as_sockaddr_in6()?.ip();
    if v6.is_loopback() {
        return None;
    }
    Some(v6.into())
}

/// sysfs shows no addresses, so each interface gets the benefit of the doubt.
fn from_sysfs(root: &Root) -> Reading<Vec<Interface>> {
    let mut names = root.list(CLASS)?;
    names.sort_by_cached_key(|name| {
        let index = root.read(format!("{CLASS}/{name}/ifindex")).ok()?;
        index.trim().parse::<u32>().ok()
    });
    let mut interfaces = Vec::new();
    for name in names {
        let state = root.read(format!("{CLASS}/{name}/operstate"));
        let is_down = state.is_ok_and(|state| state.trim() == "down");
        interfaces.push(Interface {
            name,
            running: !is_down,
            ipv4: true,
            ipv6: true,
            ..Interface::default()
        });
    }
    Ok(interfaces)
}

/// Whether the interface is linked to another one, and has no hardware of its own.
fn leads_elsewhere(root: &Root, name: &str) -> bool {
    let Ok(dir) = root.attributes(format!("{CLASS}/{name}")) else {
        return false;
    };
    let linked = match (dir.number("ifindex"), dir.number("iflink")) {
        (Ok(own), Ok(peer)) => own != peer,
        _ => false,
    };
    (linked || name.starts_with("veth")) && !root.exists(dir.path.join("device"))
}
