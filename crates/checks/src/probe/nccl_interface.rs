//! The interface on which NCCL's ranks first meet, whatever carries their data later.

use super::net::{Address, Interface};
use crate::workload::nccl_list::Filter;
use crate::workload::settings::Settings;
use std::net::IpAddr;

/// From this version on, NCCL passes over interfaces without a link, and takes libvirt's bridge last.
const WANTS_A_LINK: [u32; 3] = [2, 28, 3];
/// NCCL reads no more entries than this from a list of interfaces.
const MOST_ENTRIES: usize = 16;

/// What NCCL makes of the interfaces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice<'a> {
    /// NCCL takes this interface, whose address is given if it is known.
    Takes(&'a str, Option<IpAddr>),
    Nothing,
    /// The choice depends on what the text names.
    Unknown(&'static str),
}

pub const DEPENDS_ON_THE_VERSION: Choice = Choice::Unknown("the version of NCCL");

/// Whether a release of NCCL is older than `WANTS_A_LINK`.
#[derive(Clone, Copy, PartialEq)]
enum Release {
    Old,
    New,
}

/// Predicts the interface that this version of NCCL takes.
pub fn choose<'a>(
    settings: &Settings,
    interfaces: &'a [Interface],
    version: Option<[u32; 3]>,
) -> Choice<'a> {
    if let Some(id) = settings.value("NCCL_COMM_ID") {
        return in_the_subnet_of(id, interfaces);
    }
    let old = by_name(settings, interfaces, Release::Old);
    let new = by_name(settings, interfaces, Release::New);
    match version {
        Some(version) if version < WANTS_A_LINK => old,
        None if old != new => DEPENDS_ON_THE_VERSION,
        _ => new,
    }
}

/// Takes the first address in the subnet of NCCL_COMM_ID, which overrules all other settings.
fn in_the_subnet_of<'a>(id: &str, interfaces: &'a [Interface]) -> Choice<'a> {
    const UNKNOWN: Choice = Choice::Unknown("the address in NCCL_COMM_ID");
    let Some(host) = address_in(id) else {
        return UNKNOWN;
    };
    if interfaces
        .iter()
        .all(|interface| interface.addresses.is_empty())
    {
        return UNKNOWN;
    }
    let mut in_the_subnet = Vec::new();
    for interface in interfaces {
        for address in &interface.addresses {
            if address.shares_a_subnet_with(host) {
                in_the_subnet.push((interface, address));
            }
        }
    }
    match in_the_subnet
        .into_iter()
        .min_by_key(|(_, address)| address.place)
    {
        Some((interface, address)) => Choice::Takes(&interface.name, Some(address.ip)),
        None => Choice::Nothing,
    }
}

/// The address in `10.0.0.1:29500` or `[fe80::1]:29500`.
fn address_in(id: &str) -> Option<IpAddr> {
    let host = match id.strip_prefix('[') {
        Some(rest) => rest.split(']').next()?,
        None => id.split(':').next()?,
    };
    host.parse().ok()
}

fn by_name<'a>(settings: &Settings, interfaces: &'a [Interface], release: Release) -> Choice<'a> {
    let families = Families::allowed_by(settings);
    let first_in = |list: &str| first_in_list(list, interfaces, families, release);
    if let Some(list) = settings.value("NCCL_SOCKET_IFNAME")
        && list.len() > 1
    {
        return first_in(list).unwrap_or(Choice::Nothing);
    }
    let ordinary = match release {
        Release::Old => "^docker,lo",
        Release::New => "^docker,lo,virbr",
    };
    let default_lists = ["ib", ordinary, "docker", "lo", "virbr"];
    default_lists
        .into_iter()
        .find_map(first_in)
        .unwrap_or(Choice::Nothing)
}

/// Of the usable interfaces that `list` selects, takes the one whose address the kernel lists first.
fn first_in_list<'a>(
    list: &str,
    interfaces: &'a [Interface],
    families: Families,
    release: Release,
) -> Option<Choice<'a>> {
    let filter = Filter::parse(list, MOST_ENTRIES);
    let usable = interfaces.iter().filter(|interface| {
        families.are_offered_by(interface)
            && (interface.running || release == Release::Old)
            && filter.selects(&interface.name, None)
    });
    let first = usable.min_by_key(|interface| {
        families
            .first_address(interface)
            .map(|address| address.place)
    })?;
    let address = families.first_address(first).map(|address| address.ip);
    Some(Choice::Takes(&first.name, address))
}

/// The kinds of address that NCCL may use.
#[derive(Clone, Copy)]
struct Families {
    ipv4: bool,
    ipv6: bool,
}

impl Families {
    fn allowed_by(settings: &Settings) -> Self {
        let family = settings.value("NCCL_SOCKET_FAMILY");
        Self {
            ipv4: family != Some("AF_INET6"),
            ipv6: family != Some("AF_INET"),
        }
    }

    fn are_offered_by(self, interface: &Interface) -> bool {
        (self.ipv4 && interface.ipv4) || (self.ipv6 && interface.ipv6)
    }

    fn first_address(self, interface: &Interface) -> Option<&Address> {
        interface.addresses.iter().find(|address| match address.ip {
            IpAddr::V4(_) => self.ipv4,
            IpAddr::V6(_) => self.ipv6,
        })
    }
}
