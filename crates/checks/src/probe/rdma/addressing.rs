//! The tables of GIDs and partition keys, by which a port is addressed.

use super::port::{Fabric, Link, Port};
use super::sysfs::DEVICES;
use crate::files::{Attributes, Reading, Root, optional};
use std::cmp::Reverse;
use std::net::Ipv6Addr;

const MOST_GIDS: u32 = 32;
const MOST_KEYS: u16 = 16;
/// A partition key has this bit if the port is a full member.
const FULL_MEMBER: u16 = 0x8000;

/// Notes for each active RoCE port whether its GID at `index` is filled in.
pub fn read_gids(root: &Root, fabric: &mut Fabric, index: u32) {
    for port in &mut fabric.ports {
        if port.is_active() && port.link == Link::Ethernet {
            let is_filled = has_gid(root, port, index);
            port.gids.insert(index, is_filled);
        }
    }
}

fn has_gid(root: &Root, port: &Port, index: u32) -> Reading<bool> {
    let table = root.attributes(format!(
        "{DEVICES}/{}/ports/{}/gids",
        port.device, port.number
    ))?;
    let gid = optional(table.parse(&index.to_string(), |text| text.parse::<Ipv6Addr>().ok()))?;
    // An empty entry may still have the subnet's prefix in its first half.
    Ok(gid.is_some_and(|gid| gid.segments()[4..] != [0; 4]))
}

/// How good a GID is. The fields are compared in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    is_ipv4: bool,
    is_routable: bool,
    index: Reverse<u32>,
}

/// The index that NCCL and UCX choose on RoCE: version 2, and if possible an IPv4 address. On InfiniBand it is 0.
pub fn usual_gid_index(root: &Root, device: &str, port: u32) -> u32 {
    let Ok(dir) = root.attributes(format!("{DEVICES}/{device}/ports/{port}")) else {
        return 0;
    };
    let best = (0..MOST_GIDS).filter_map(|index| merit(&dir, index)).max();
    best.map_or(0, |best| best.index.0)
}

/// Returns `None` for any entry but one of RoCE version 2.
fn merit(port: &Attributes, index: u32) -> Option<Merit> {
    let kind = port.text(&format!("gid_attrs/types/{index}")).ok()?;
    if kind != "RoCE v2" {
        return None;
    }
    let gid: Ipv6Addr = port.text(&format!("gids/{index}")).ok()?.parse().ok()?;
    Some(Merit {
        is_ipv4: gid.to_ipv4_mapped().is_some(),
        is_routable: !gid.is_unicast_link_local(),
        index: Reverse(index),
    })
}

/// The first partition of which the port is a full member. Two limited members cannot talk to each other.
pub fn usual_key_index(root: &Root, device: &str, port: u32) -> u16 {
    let Ok(dir) = root.attributes(format!("{DEVICES}/{device}/ports/{port}/pkeys")) else {
        return 0;
    };
    let key = |index: u16| {
        dir.parse(&index.to_string(), |text| {
            u16::from_str_radix(text.strip_prefix("0x")?, 16).ok()
        })
    };
    (0..MOST_KEYS)
        .find(|index| key(*index).is_ok_and(|key| key > FULL_MEMBER))
        .unwrap_or(0)
}
