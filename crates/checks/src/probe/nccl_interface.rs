//! The interface on which NCCL's ranks first meet, whatever carries their data later.

use super::net::Interface;
use crate::workload::nccl_list::Filter;
use crate::workload::settings::Settings;
use std::net::IpAddr;

/// From this version on, NCCL passes over interfaces without a link, and takes libvirt's bridge last.
const WANTS_A_LINK: [u32; 3] = [2, 28, 3];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice<'a> {
    /// With its address, if that is known.
    Takes(&'a str, Option<IpAddr>),
    Nothing,
    /// With what it depends on.
    Unknown(&'static str),
}

pub const DEPENDS_ON_THE_VERSION: Choice = Choice::Unknown("the version of NCCL");

pub fn choose<'a>(
    settings: &Settings,
    interfaces: &'a [Interface],
    version: Option<[u32; 3]>,
) -> Choice<'a> {
    if let Some(id) = settings.value("NCCL_COMM_ID") {
        return in_the_subnet_of(id, interfaces);
    }
    let [old, new] = [false, true].map(|is_new| by_name(settings, interfaces, is_new));
    match version {
        Some(version) if version < WANTS_A_LINK => old,
        None if old != new => DEPENDS_ON_THE_VERSION,
        _ => new,
    }
}

/// This overrules all other settings.
fn in_the_subnet_of<'a>(id: &str, interfaces: &'a [Interface]) -> Choice<'a> {
    let host = id
        .strip_prefix('[')
        .map_or(id.split(':').next(), |rest| rest.split(']').next());
    let addresses = || {
        interfaces.iter().flat_map(|interface| {
            interface
                .addresses
                .iter()
                .map(move |address| (interface, address))
        })
    };
    let Some(host) = host
        .and_then(|host| host.parse::<IpAddr>().ok())
        .filter(|_| addresses().next().is_some())
    else {
        return Choice::Unknown("the address in NCCL_COMM_ID");
    };
    let first = addresses()
        .filter(|(_, address)| address.shares_a_subnet_with(host))
        .min_by_key(|(_, address)| address.place);
    first.map_or(Choice::Nothing, |(interface, address)| {
        Choice::Takes(&interface.name, Some(address.ip))
    })
}

fn by_name<'a>(settings: &Settings, interfaces: &'a [Interface], is_new: bool) -> Choice<'a> {
    let family = settings.value("NCCL_SOCKET_FAMILY");
    let (allows_v4, allows_v6) = (family != Some("AF_INET6"), family != Some("AF_INET"));
    let first = |list: &str| {
        let filter = Filter::parse(list, 16);
        let usable = interfaces.iter().filter(|interface| {
            let has_address = allows_v4 && interface.ipv4 || allows_v6 && interface.ipv6;
            has_address && (interface.running || !is_new) && filter.selects(&interface.name, None)
        });
        let with_address = usable.map(|interface| {
            (
                interface,
                interface.addresses.iter().find(|address| {
                    if address.ip.is_ipv4() {
                        allows_v4
                    } else {
                        allows_v6
                    }
                }),
            )
        });
        with_address.min_by_key(|(_, address)| address.map(|address| address.place))
    };
    let found = match settings
        .value("NCCL_SOCKET_IFNAME")
        .filter(|list| list.len() > 1)
    {
        Some(list) => first(list),
        None => [
            "ib",
            if is_new {
                "^docker,lo,virbr"
            } else {
                "^docker,lo"
            },
            "docker",
            "lo",
            "virbr",
        ]
        .into_iter()
        .find_map(first),
    };
    found.map_or(Choice::Nothing, |(interface, address)| {
        Choice::Takes(&interface.name, address.map(|address| address.ip))
    })
}
