//! RDMA ports and their device nodes, from sysfs. No device is opened.

use super::root::{Access, Attributes, optional};
use super::{Reading, Root, Unreadable};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

const DEVICES: &str = "/sys/class/infiniband";
const VERBS: &str = "/sys/class/infiniband_verbs";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Link {
    InfiniBand,
    Ethernet,
    Efa,
    OmniPath,
    Slingshot,
    Other,
}

impl Link {
    /// The kinds that NCCL's and UCX's own verbs code can drive.
    pub fn is_plain_verbs(self) -> bool {
        matches!(self, Self::InfiniBand | Self::Ethernet | Self::OmniPath)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "RoCE",
            Self::Efa => "EFA",
            Self::OmniPath => "Omni-Path",
            Self::Slingshot => "Slingshot",
            Self::Other => "RDMA",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Port {
    pub device: String,
    pub number: u32,
    /// The name of the libibverbs provider that drives it, where that is known.
    pub provider: Option<&'static str>,
    pub link: Link,
    pub active: bool,
    /// As sysfs has it: `DOWN, Polling`.
    pub state: String,
    pub gbps: Option<f64>,
    /// `None` if the kernel offers no verbs interface for the device.
    pub node: Option<String>,
    pub access: Access,
    /// For each GID index that the job names: whether the entry is filled in.
    pub gids: BTreeMap<u32, bool>,
}

impl Port {
    /// Many ordinary Ethernet adapters have an RDMA function. One without a link is no sign of a fabric.
    pub fn is_spare_ethernet(&self) -> bool {
        !self.active && matches!(self.provider, Some("irdma" | "bnxt_re" | "qedr" | "cxgb4"))
    }

    pub fn usable(&self) -> bool {
        self.active && matches!(self.access, Access::Granted | Access::Unknown(_))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Fabric {
    pub ports: Vec<Port>,
    /// With any of these, a missing port proves nothing.
    pub unreadable: Vec<Unreadable>,
}

struct Reader<'a> {
    root: &'a Root,
    for_any_user: bool,
    gid_indexes: BTreeSet<u32>,
    uverbs_of: HashMap<String, String>,
    fabric: Fabric,
}

pub fn read(root: &Root, for_any_user: bool, gid_indexes: BTreeSet<u32>) -> Fabric {
    let mut reader =
        Reader { root, for_any_user, gid_indexes, uverbs_of: HashMap::new(), fabric: Fabric::default() };
    let devices = reader.note(optional(root.list(DEVICES))).flatten().unwrap_or_default();
    let mapped = devices.is_empty() || reader.map_uverbs();
    for device in devices {
        let read = reader.device(&device, mapped);
        reader.note(read);
    }
    reader.slingshot();
    reader.fabric
}

impl Reader<'_> {
    fn note<T>(&mut self, reading: Reading<T>) -> Option<T> {
        reading.map_err(|error| self.fabric.unreadable.push(error)).ok()
    }

    /// Whether every entry could be read. The numbers of `uverbsN` and `mlx5_N` need not agree.
    fn map_uverbs(&mut self) -> bool {
        let names = self.note(optional(self.root.list(VERBS))).flatten().unwrap_or_default();
        for name in names.into_iter().filter(|name| name.starts_with("uverbs")) {
            let is_name = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
            let device = (self.root.attributes(format!("{VERBS}/{name}")))
                .and_then(|dir| dir.parse("ibdev", |text| is_name(text).then(|| text.to_owned())));
            if let Some(device) = self.note(device) {
                self.uverbs_of.insert(device, name);
            }
        }
        self.fabric.unreadable.is_empty()
    }

    fn device(&mut self, device: &str, mapped: bool) -> Reading<()> {
        let path = format!("{DEVICES}/{device}");
        let provider = self.provider(device, &path);
        let (node, access) = match self.device_node(device, provider) {
            (None, _) if !mapped => {
                (None, Access::Unknown(format!("cannot tell the device node of {device}")))
            }
            found => found,
        };
        let numbers = self.root.list(format!("{path}/ports"))?;
        for number in numbers.iter().filter_map(|name| name.parse::<u32>().ok()) {
            let port = self.root.attributes(format!("{path}/ports/{number}")).and_then(|dir| {
                let (active, state) = read_state(&dir)?;
                let link = read_link(&dir, provider)?;
                let gids = if active && link == Link::Ethernet { self.gids(&dir) } else { BTreeMap::new() };
                // The kernel has no rate for some links that are down.
                let gbps =
                    if active { self.note(optional(dir.parse("rate", parse_rate))).flatten() } else { None };
                Ok(Port {
                    device: device.into(),
                    number,
                    provider,
                    link,
                    active,
                    state,
                    gbps,
                    node: node.clone(),
                    access: access.clone(),
                    gids,
                })
            });
            let port = self.note(port);
            self.fabric.ports.extend(port);
        }
        Ok(())
    }

    /// udev renames devices, so the driver counts before the name.
    fn provider(&self, device: &str, path: &str) -> Option<&'static str> {
        const BY_PREFIX: [(&str, &str); 17] = [
            ("mlx5", "mlx5"),
            ("mlx4", "mlx4"),
            ("efa", "efa"),
            ("hfi1", "hfi1verbs"),
            ("bnxt", "bnxt_re"),
            ("irdma", "irdma"),
            ("ice", "irdma"),
            ("i40e", "irdma"),
            ("qed", "qedr"),
            ("cxgb4", "cxgb4"),
            ("erdma", "erdma"),
            ("mana", "mana"),
            ("hns", "hns"),
            ("ionic", "ionic"),
            ("rxe", "rxe"),
            ("siw", "siw"),
            ("rdmap", "efa"),
        ];
        let driver = self.root.link_target(format!("{path}/device/driver"));
        let name = driver.as_deref().and_then(|driver| driver.file_name()?.to_str()).unwrap_or(device);
        BY_PREFIX.iter().find(|(prefix, _)| name.starts_with(prefix)).map(|(_, provider)| *provider)
    }

    fn device_node(&self, device: &str, provider: Option<&str>) -> (Option<String>, Access) {
        let uverbs = self.uverbs_of.get(device);
        let node = uverbs.map(|name| format!("/dev/infiniband/{name}"));
        let access = node.as_ref().map_or(Access::Missing, |node| self.root.access(node, self.for_any_user));
        if access == Access::Granted {
            return (node, access);
        }
        // PSM2 bypasses verbs, and libibverbs itself falls back on /dev/char.
        let psm2 = (provider == Some("hfi1verbs")).then(|| format!("/dev/{device}"));
        let numbers = uverbs.and_then(|name| self.root.read(format!("{VERBS}/{name}/dev")).ok());
        let mut others =
            psm2.into_iter().chain(numbers.map(|numbers| format!("/dev/char/{}", numbers.trim())));
        match others.find(|other| {
            !other.ends_with('/') && self.root.access(other, self.for_any_user) == Access::Granted
        }) {
            Some(other) => (Some(other), Access::Granted),
            None => (node, access),
        }
    }

    fn gids(&mut self, port: &Attributes) -> BTreeMap<u32, bool> {
        let parse =
            |text: &str| text.parse::<std::net::Ipv6Addr>().ok().map(|gid| gid.segments()[4..] != [0; 4]);
        let mut gids = BTreeMap::new();
        for index in self.gid_indexes.clone() {
            let filled =
                port.subdir("gids").and_then(|table| optional(table.parse(&index.to_string(), parse)));
            gids.extend(self.note(filled).map(|filled| (index, filled == Some(true))));
        }
        gids
    }

    /// Slingshot has no verbs, and publishes no port state where verbs devices do.
    fn slingshot(&mut self) {
        let is_device =
            |name: &String| name.strip_prefix("cxi").is_some_and(|number| number.parse::<u32>().is_ok());
        let listed = match self.root.list("/sys/class/cxi") {
            Err(_) if self.root.exists("/dev/cxi0") => self.root.list("/dev"),
            listed => listed,
        };
        for device in listed.unwrap_or_default().into_iter().filter(is_device) {
            let node = format!("/dev/{device}");
            self.fabric.ports.push(Port {
                access: self.root.access(&node, self.for_any_user),
                node: Some(node),
                device,
                number: 1,
                provider: None,
                link: Link::Slingshot,
                active: true,
                state: "present".into(),
                gbps: None,
                gids: BTreeMap::new(),
            });
        }
    }
}

/// `4: ACTIVE` gives the number and the word.
fn parse_state(text: &str) -> Option<(u8, String)> {
    let (number, word) = text.split_once(": ")?;
    Some((number.parse().ok()?, crate::finding::text::excerpt(word)))
}

fn read_state(port: &Attributes) -> Reading<(bool, String)> {
    match port.parse("state", parse_state)? {
        (4 | 5, state) => Ok((true, state)),
        (_, state) => match port.parse("phys_state", parse_state) {
            Ok((_, physical)) => Ok((false, format!("{state}, {physical}"))),
            Err(_) => Ok((false, state)),
        },
    }
}

fn read_link(port: &Attributes, provider: Option<&str>) -> Reading<Link> {
    port.parse("link_layer", |text| match (provider, text) {
        (Some("efa"), "Unknown" | "Unspecified" | "unspecified") => Some(Link::Efa),
        (Some("hfi1verbs"), _) => Some(Link::OmniPath),
        (_, "InfiniBand") => Some(Link::InfiniBand),
        (_, "Ethernet") => Some(Link::Ethernet),
        (_, "Unknown" | "Unspecified" | "unspecified") => Some(Link::Other),
        _ => None,
    })
}

/// `400 Gb/sec (4X NDR)`.
pub fn parse_rate(text: &str) -> Option<f64> {
    text.split_once(" Gb/sec")?.0.parse().ok().filter(|gbps| (0.0..1e6).contains(gbps))
}
