//! RDMA ports and their device nodes, from sysfs. No device is opened.

use crate::files::{Access, Attributes, Reading, Root, Unreadable, noted, optional};
use protocol::finding::text::excerpt;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::fmt;

const DEVICES: &str = "/sys/class/infiniband";
const VERBS: &str = "/sys/class/infiniband_verbs";
const MOST_PORTS_OF_A_DEVICE: usize = 2;
const NODE_RNIC: u8 = 4;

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Active,
    /// The cable is in and the link is up, but no subnet manager has set the port up.
    Stuck,
    /// No link, although the port is meant to have one.
    Down,
    /// No cable module is plugged in, or its Ethernet interface was never brought up.
    Unused,
}

#[derive(Clone, Debug)]
pub struct Port {
    pub device: String,
    pub number: u32,
    /// The name of the libibverbs provider that drives it, where that is known.
    pub provider: Option<&'static str>,
    /// The card's model.
    pub page: Option<String>,
    pub is_iwarp: bool,
    pub link: Link,
    pub state: State,
    /// As sysfs has it: `DOWN, Polling`.
    pub state_text: String,
    /// For a port that is not active, only a hint of what the card can do.
    pub rate: Reading<Option<f64>>,
    /// `None` if the kernel offers no verbs interface for the device.
    pub node: Option<String>,
    pub access: Access,
    /// Omni-Path's own device file, through which PSM2 bypasses verbs.
    pub native: Option<(String, Access)>,
    /// For each GID index that the job names: whether the entry is filled in.
    pub gids: BTreeMap<u32, Reading<bool>>,
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.state == State::Active
    }

    pub fn usable(&self) -> bool {
        self.is_active() && self.access.may_open()
    }

    pub fn gbps(&self) -> Option<f64> {
        self.rate.as_ref().ok()?.filter(|_| self.is_active())
    }

    pub fn is_mellanox(&self) -> bool {
        matches!(self.provider, Some("mlx4" | "mlx5"))
    }
}

impl PartialEq for Port {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number && self.device == other.device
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
    /// Each hides a port or a device, which may be the one that a job would miss.
    pub unreadable: Vec<Unreadable>,
    /// How many ports those may hide.
    pub hidden_ports: usize,
}

struct Reader<'a> {
    root: &'a Root,
    for_any_user: bool,
    uverbs_of: HashMap<String, String>,
    /// Why `uverbs_of` may lack a device.
    unmapped: Option<Unreadable>,
    fabric: Fabric,
}

pub fn read(root: &Root, for_any_user: bool) -> Fabric {
    let mut reader = Reader {
        root,
        for_any_user,
        uverbs_of: HashMap::new(),
        unmapped: None,
        fabric: Fabric::default(),
    };
    match optional(root.list(DEVICES)) {
        Ok(Some(devices)) if !devices.is_empty() => {
            reader.map_uverbs();
            devices.iter().for_each(|device| reader.device(device));
        }
        Ok(_) => {}
        Err(error) => reader.hide(error, usize::MAX),
    }
    reader.slingshot();
    reader.fabric
}

pub fn read_gids(root: &Root, fabric: &mut Fabric, index: u32) {
    let parse = |text: &str| {
        text.parse::<std::net::Ipv6Addr>()
            .ok()
            .map(|gid| gid.segments()[4..] != [0; 4])
    };
    for port in fabric
        .ports
        .iter_mut()
        .filter(|port| port.is_active() && port.link == Link::Ethernet)
    {
        let table = root.attributes(format!(
            "{DEVICES}/{}/ports/{}/gids",
            port.device, port.number
        ));
        let is_filled = table
            .and_then(|table| Ok(optional(table.parse(&index.to_string(), parse))? == Some(true)));
        port.gids.insert(index, is_filled);
    }
}

/// As NCCL and UCX choose on RoCE: version 2, and if possible an IPv4 address. On InfiniBand it is 0.
pub fn usual_gid_index(root: &Root, device: &str, port: u32) -> u32 {
    const MOST_GIDS: u32 = 32;
    let Ok(dir) = root.attributes(format!("{DEVICES}/{device}/ports/{port}")) else {
        return 0;
    };
    let merit = |index: u32| {
        dir.text(&format!("gid_attrs/types/{index}"))
            .ok()
            .filter(|kind| kind == "RoCE v2")?;
        let gid: std::net::Ipv6Addr = dir.text(&format!("gids/{index}")).ok()?.parse().ok()?;
        Some((
            gid.to_ipv4_mapped().is_some(),
            !gid.is_unicast_link_local(),
            std::cmp::Reverse(index),
        ))
    };
    (0..MOST_GIDS)
        .filter_map(merit)
        .max()
        .map_or(0, |(.., index)| index.0)
}

/// The first partition of which the port is a full member. Two limited members cannot talk to each other.
pub fn usual_key_index(root: &Root, device: &str, port: u32) -> u16 {
    const FULL_MEMBER: u16 = 0x8000;
    let Ok(dir) = root.attributes(format!("{DEVICES}/{device}/ports/{port}/pkeys")) else {
        return 0;
    };
    let key = |index: u16| {
        dir.parse(&index.to_string(), |text| {
            u16::from_str_radix(text.strip_prefix("0x")?, 16).ok()
        })
    };
    (0..16)
        .find(|index| key(*index).is_ok_and(|key| key > FULL_MEMBER))
        .unwrap_or(0)
}

impl Reader<'_> {
    fn hide(&mut self, error: Unreadable, ports: usize) {
        self.fabric.unreadable.push(error);
        self.fabric.hidden_ports = self.fabric.hidden_ports.saturating_add(ports);
    }

    /// The numbers of `uverbsN` and `mlx5_N` need not agree.
    fn map_uverbs(&mut self) {
        let names = optional(self.root.list(VERBS)).map_err(|error| self.unmapped = Some(error));
        for name in names
            .ok()
            .flatten()
            .into_iter()
            .flatten()
            .filter(|name| name.starts_with("uverbs"))
        {
            let is_name =
                |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
            let dir = self.root.attributes(format!("{VERBS}/{name}"));
            match dir
                .and_then(|dir| dir.parse("ibdev", |text| is_name(text).then(|| text.to_owned())))
            {
                Ok(device) => _ = self.uverbs_of.insert(device, name),
                Err(error) => self.unmapped = Some(error),
            }
        }
    }

    fn device(&mut self, device: &str) {
        let path = format!("{DEVICES}/{device}");
        let found = self
            .root
            .attributes(&path)
            .and_then(|dir| Ok((dir, self.root.list(format!("{path}/ports"))?)));
        let (dir, numbers) = match found {
            Ok(found) => found,
            Err(error) => return self.hide(error, MOST_PORTS_OF_A_DEVICE),
        };
        let provider = self.provider(device, &path);
        let native =
            (provider == Some("hfi1verbs")).then(|| self.try_file(format!("/dev/{device}")));
        let (node, access) = self.device_node(device, native.as_ref());
        let page = noted(dir.text("board_id"));
        let is_iwarp =
            noted(dir.parse("node_type", parse_state)).is_some_and(|(kind, _)| kind == NODE_RNIC);
        for number in numbers.iter().filter_map(|name| name.parse::<u32>().ok()) {
            let port = dir.subdir(&format!("ports/{number}")).and_then(|dir| {
                let link = read_link(&dir, provider)?;
                let (state, state_text) =
                    read_state(&dir, || self.has_interface_up(&path, link, provider))?;
                let rate = optional(dir.parse("rate", parse_rate));
                Ok(Port {
                    device: device.into(),
                    number,
                    provider,
                    page: page.clone(),
                    is_iwarp,
                    link,
                    state,
                    state_text,
                    // The kernel has no rate for some links that are down.
                    rate: if state == State::Active {
                        rate
                    } else {
                        Ok(rate.unwrap_or_default())
                    },
                    node: node.clone(),
                    access: access.clone(),
                    native: native.clone(),
                    gids: BTreeMap::new(),
                })
            });
            match port {
                Ok(port) => self.fabric.ports.push(port),
                Err(error) => self.hide(error, 1),
            }
        }
    }

    /// Whether somebody has brought the card's Ethernet interface up. `None` if it shows none.
    fn has_interface_up(&self, path: &str, link: Link, provider: Option<&str>) -> Option<bool> {
        if link != Link::Ethernet {
            return None;
        }
        let own = noted(self.root.list(format!("{path}/device/net"))).unwrap_or_default();
        let own = own.iter().map(|name| format!("{path}/device/net/{name}"));
        let parent = provider
            .filter(|name| ["rxe", "siw"].contains(name))
            .and_then(|_| noted(self.root.read(format!("{path}/parent"))));
        let dirs = own.chain(parent.map(|name| format!("/sys/class/net/{}", name.trim())));
        let is_up = |dir: String| {
            let flags = noted(self.root.read(format!("{dir}/flags")))?;
            Some(
                u32::from_str_radix(flags.trim().strip_prefix("0x")?, 16).ok()?
                    & libc::IFF_UP as u32
                    != 0,
            )
        };
        dirs.filter_map(is_up).max()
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
        let name = driver
            .as_deref()
            .and_then(|driver| driver.file_name()?.to_str())
            .unwrap_or(device);
        BY_PREFIX
            .iter()
            .find(|(prefix, _)| name.starts_with(prefix))
            .map(|(_, provider)| *provider)
    }

    fn try_file(&self, path: String) -> (String, Access) {
        let access = self.root.access(&path, self.for_any_user);
        (path, access)
    }

    fn device_node(
        &self,
        device: &str,
        native: Option<&(String, Access)>,
    ) -> (Option<String>, Access) {
        let uverbs = self.uverbs_of.get(device);
        let usual = uverbs.map(|name| self.try_file(format!("/dev/infiniband/{name}")));
        // libibverbs itself falls back on /dev/char.
        let by_numbers = std::iter::once_with(|| {
            let numbers = noted(self.root.read(format!("{VERBS}/{}/dev", uverbs?)))?;
            numbers
                .contains(':')
                .then(|| self.try_file(format!("/dev/char/{}", numbers.trim())))
        });
        let mut all = usual
            .clone()
            .into_iter()
            .chain(native.cloned())
            .chain(by_numbers.flatten());
        match all.find(|(_, access)| *access == Access::Granted).or(usual) {
            Some((node, access)) => (Some(node), access),
            None => (
                None,
                self.unmapped
                    .clone()
                    .map_or(Access::Missing, Access::Unknown),
            ),
        }
    }

    /// Slingshot has no verbs, and publishes no port state where verbs devices do.
    fn slingshot(&mut self) {
        let is_device = |name: &String| {
            name.strip_prefix("cxi")
                .is_some_and(|number| number.parse::<u32>().is_ok())
        };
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
                page: None,
                is_iwarp: false,
                link: Link::Slingshot,
                state: State::Active,
                state_text: "present".into(),
                rate: Ok(None),
                native: None,
                gids: BTreeMap::new(),
            });
        }
    }
}

/// `4: ACTIVE` gives the number and the word.
fn parse_state(text: &str) -> Option<(u8, String)> {
    let (number, word) = text.split_once(": ")?;
    Some((number.parse().ok()?, excerpt(word)))
}

fn read_state(
    port: &Attributes,
    has_interface_up: impl FnOnce() -> Option<bool>,
) -> Reading<(State, String)> {
    const DISABLED: u8 = 3;
    let (logical, text) = port.parse("state", parse_state)?;
    if matches!(logical, 4 | 5) {
        return Ok((State::Active, text));
    }
    let physical = noted(port.parse("phys_state", parse_state));
    // An Ethernet port calls itself disabled whenever it has no link, so its interface knows better.
    let is_unused =
        has_interface_up().map_or(matches!(physical, Some((DISABLED, _))), |is_up| !is_up);
    let state = match logical {
        2 | 3 => State::Stuck,
        _ if is_unused => State::Unused,
        _ => State::Down,
    };
    Ok((
        state,
        physical.map_or(text.clone(), |(_, physical)| format!("{text}, {physical}")),
    ))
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
    text.split_once(" Gb/sec")?
        .0
        .parse()
        .ok()
        .filter(|gbps| (0.0..1e6).contains(gbps))
}
