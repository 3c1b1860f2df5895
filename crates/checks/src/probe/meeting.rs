//! The names and interfaces by which PyTorch's ranks find each other. Nothing is sent to any of them.

use super::net;
use crate::files::{Root, noted};
use crate::names::{Lookup, look_up};
use crate::workload::Launch;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// Where a host's name leads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reach {
    Loopback,
    Elsewhere,
    NoSuchName,
    /// The name service failed, or was not asked.
    Unknown,
}

/// The host at which the ranks are told to meet.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "(String, String, Reach)", into = "(String, String, Reach)")]
pub struct MeetingAddress {
    /// The option or the variable that names the host.
    pub option: String,
    pub host: String,
    pub reach: Reach,
}

// `check --save` stores an address as a list.
impl From<(String, String, Reach)> for MeetingAddress {
    fn from((option, host, reach): (String, String, Reach)) -> Self {
        Self {
            option,
            host,
            reach,
        }
    }
}

impl From<MeetingAddress> for (String, String, Reach) {
    fn from(address: MeetingAddress) -> Self {
        (address.option, address.host, address.reach)
    }
}

/// What PyTorch's ranks need in order to find each other.
#[derive(Debug, Serialize, Deserialize)]
pub struct Meeting {
    pub address: Option<MeetingAddress>,
    /// The node's own name, and where that leads.
    pub own_name: Option<(String, Reach)>,
    /// The interfaces that have an address. They are read only if `GLOO_SOCKET_IFNAME` is set.
    pub interfaces: Option<Vec<String>>,
}

/// Without `asks_name_service`, names are looked up in /etc/hosts alone, which cannot take long.
pub fn read(root: &Root, launch: &Launch, asks_name_service: bool) -> Meeting {
    let hosts = noted(root.read("/etc/hosts")).unwrap_or_default();
    let mut switch = None;
    if asks_name_service {
        switch = Some(noted(root.read("/etc/nsswitch.conf")).unwrap_or_default());
    }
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
    if address.as_ref().map(|(_, host)| host) == own_name.as_ref() {
        switch = None;
    }
    let interfaces = gloo_interfaces(root, launch);
    let address = address.map(|(option, host)| MeetingAddress {
        reach: reach(&host, &hosts, switch.as_deref()),
        option,
        host,
    });
    let own_name = own_name.map(|name| {
        let leads_to = reach(&name, &hosts, None);
        (name, leads_to)
    });
    Meeting {
        address,
        own_name,
        interfaces,
    }
}

fn gloo_interfaces(root: &Root, launch: &Launch) -> Option<Vec<String>> {
    launch.env.get("GLOO_SOCKET_IFNAME")?;
    let mut names = Vec::new();
    for interface in noted(net::read(root))? {
        if interface.ipv4 || interface.ipv6 {
            names.push(interface.name);
        }
    }
    Some(names)
}

impl Reach {
    fn of(address: IpAddr) -> Self {
        if address.is_loopback() || address.is_unspecified() {
            Self::Loopback
        } else {
            Self::Elsewhere
        }
    }
}

/// The address on the first line of /etc/hosts that has this name.
fn listed_address(name: &str, hosts: &str) -> Option<IpAddr> {
    for line in hosts.lines() {
        let without_comment = line.split('#').next().unwrap_or_default();
        let mut words = without_comment.split_whitespace();
        let Some(address) = words.next() else {
            continue;
        };
        if words.any(|known| known.eq_ignore_ascii_case(name)) {
            return address.parse().ok();
        }
    }
    None
}

/// `switch` is the text of /etc/nsswitch.conf. Without it, the name service is not asked.
fn reach(name: &str, hosts: &str, switch: Option<&str>) -> Reach {
    if let Ok(address) = name.parse() {
        return Reach::of(address);
    }
    if let Some(address) = listed_address(name, hosts) {
        return Reach::of(address);
    }
    if name.eq_ignore_ascii_case("localhost") {
        return Reach::Loopback;
    }
    // Such a name may be the whole of SLURM_JOB_NODELIST, or a variable that was not set.
    if name.is_empty()
        || name.contains(|c: char| !c.is_ascii_alphanumeric() && !"-._%:".contains(c))
    {
        return Reach::NoSuchName;
    }
    let Some(switch) = switch else {
        return Reach::Unknown;
    };
    match look_up(name, switch) {
        Lookup::Found(address) => Reach::of(address),
        Lookup::NoSuchName => Reach::NoSuchName,
        Lookup::Failed => Reach::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_meeting_keeps_its_format() {
        let saved = r#"{"address":["MASTER_ADDR","n1","Elsewhere"],"own_name":["n2","Loopback"],"interfaces":null}"#;
        let meeting: Meeting = serde_json::from_str(saved).unwrap();
        assert_eq!(meeting.address.as_ref().unwrap().host, "n1");
        assert_eq!(serde_json::to_string(&meeting).unwrap(), saved);
    }
}
