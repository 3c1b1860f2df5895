//! The names and interfaces by which PyTorch's ranks find each other. Nothing is sent to any of them.

use super::net;
use crate::files::{Root, noted};
use crate::names::{Lookup, look_up};
use crate::workload::Launch;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reach {
    Loopback,
    Elsewhere,
    NoSuchName,
    /// The name service failed, or was not asked.
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Meeting {
    /// The option or the variable that names the host, the host, and where that leads.
    pub address: Option<(String, String, Reach)>,
    pub own_name: Option<(String, Reach)>,
    /// Read only if `GLOO_SOCKET_IFNAME` is set.
    pub interfaces: Option<Vec<String>>,
}

/// Without `asks_name_service`, names are looked up in /etc/hosts alone, which cannot take long.
pub fn read(root: &Root, launch: &Launch, asks_name_service: bool) -> Meeting {
    let hosts = noted(root.read("/etc/hosts")).unwrap_or_default();
    let switch =
        asks_name_service.then(|| noted(root.read("/etc/nsswitch.conf")).unwrap_or_default());
    // A launcher sets MASTER_ADDR itself.
    let address = match &launch.ranks {
        Some(ranks) => ranks.address.clone(),
        None => launch
            .env
            .get("MASTER_ADDR")
            .map(|host| ("MASTER_ADDR".into(), host.into())),
    };
    let own_name = noted(root.read("/proc/sys/kernel/hostname")).map(|name| name.trim().to_owned());
    // nss-myhostname knows this name, so it is never missing for certain.
    let switch = switch.filter(|_| address.as_ref().map(|(_, host)| host) != own_name.as_ref());
    let interfaces = launch
        .env
        .get("GLOO_SOCKET_IFNAME")
        .and_then(|_| noted(net::read(root)));
    let has_address = |interface: &net::Interface| interface.ipv4 || interface.ipv6;
    Meeting {
        address: address.map(|(option, host)| {
            (
                option,
                host.clone(),
                reach(&host, &hosts, switch.as_deref()),
            )
        }),
        own_name: own_name.map(|name| (name.clone(), reach(&name, &hosts, None))),
        interfaces: interfaces.map(|all| {
            all.into_iter()
                .filter(has_address)
                .map(|interface| interface.name)
                .collect()
        }),
    }
}

fn reach(name: &str, hosts: &str, switch: Option<&str>) -> Reach {
    let of = |address: IpAddr| {
        if address.is_loopback() || address.is_unspecified() {
            Reach::Loopback
        } else {
            Reach::Elsewhere
        }
    };
    let mut entries = hosts.lines().map(|line| {
        line.split('#')
            .next()
            .unwrap_or_default()
            .split_whitespace()
    });
    let listed = || {
        entries
            .find(|words| {
                words
                    .clone()
                    .skip(1)
                    .any(|known| known.eq_ignore_ascii_case(name))
            })?
            .next()?
            .parse()
            .ok()
    };
    if let Some(address) = name.parse().ok().or_else(listed) {
        return of(address);
    }
    if name.eq_ignore_ascii_case("localhost") {
        return Reach::Loopback;
    }
    // As the whole of SLURM_JOB_NODELIST, or a variable that was not set.
    if name.is_empty()
        || name.contains(|c: char| !c.is_ascii_alphanumeric() && !"-._%:".contains(c))
    {
        return Reach::NoSuchName;
    }
    match switch.map(|switch| look_up(name, switch)) {
        Some(Lookup::Found(address)) => of(address),
        Some(Lookup::NoSuchName) => Reach::NoSuchName,
        Some(Lookup::Failed) | None => Reach::Unknown,
    }
}
