//! Finds the RDMA ports in sysfs, and the device file of each.

use super::port::{DeviceFile, Fabric, Link, Port, State};
use crate::files::{Access, Attributes, Reading, Root, Unreadable, noted, optional};
use protocol::finding::text::excerpt;
use std::collections::{BTreeMap, HashMap};

pub(super) const DEVICES: &str = "/sys/class/infiniband";
const VERBS: &str = "/sys/class/infiniband_verbs";
const MOST_PORTS_OF_A_DEVICE: usize = 2;
/// The `node_type` of an iWARP card.
const NODE_RNIC: u8 = 4;

// These are the numbers in a port's `state` file.
const INIT: u8 = 2;
const ARMED: u8 = 3;
const ACTIVE: u8 = 4;
const ACTIVE_DEFER: u8 = 5;
/// This is a number in a port's `phys_state` file.
const DISABLED: u8 = 3;

/// How the name of a driver or a device starts, and the libibverbs provider that drives it.
const PROVIDERS: [(&str, &str); 17] = [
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

/// What all the ports of one device have in common.
struct Card<'a> {
    name: &'a str,
    /// Its directory in sysfs.
    path: &'a str,
    provider: Option<&'static str>,
    page: Option<String>,
    is_iwarp: bool,
    node: Option<String>,
    access: Access,
    native: Option<DeviceFile>,
}

struct Reader<'a> {
    root: &'a Root,
    for_any_user: bool,
    uverbs_of: HashMap<String, String>,
    /// Why `uverbs_of` may lack a device.
    unmapped: Option<Unreadable>,
    fabric: Fabric,
}

/// Reads all ports. With `for_any_user`, a device file that only its owner may write counts as denied.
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
            for device in &devices {
                reader.add_device(device);
            }
        }
        Ok(_) => {}
        Err(error) => reader.hide(error, usize::MAX),
    }
    reader.add_slingshot();
    reader.fabric
}

impl Reader<'_> {
    /// Notes an error that may hide so many ports.
    fn hide(&mut self, error: Unreadable, ports: usize) {
        self.fabric.unreadable.push(error);
        self.fabric.hidden_ports = self.fabric.hidden_ports.saturating_add(ports);
    }

    /// Learns which `uverbsN` belongs to which device. The numbers of `uverbsN` and `mlx5_N` need not agree.
    fn map_uverbs(&mut self) {
        let names = match optional(self.root.list(VERBS)) {
            Ok(names) => names.unwrap_or_default(),
            Err(error) => {
                self.unmapped = Some(error);
                return;
            }
        };
        for name in names {
            if !name.starts_with("uverbs") {
                continue;
            }
            let dir = self.root.attributes(format!("{VERBS}/{name}"));
            match dir.and_then(|dir| dir.parse("ibdev", parse_device_name)) {
                Ok(device) => {
                    self.uverbs_of.insert(device, name);
                }
                Err(error) => self.unmapped = Some(error),
            }
        }
    }

    fn add_device(&mut self, device: &str) {
        let path = format!("{DEVICES}/{device}");
        let dir = match self.root.attributes(&path) {
            Ok(dir) => dir,
            Err(error) => return self.hide(error, MOST_PORTS_OF_A_DEVICE),
        };
        let numbers = match self.root.list(format!("{path}/ports")) {
            Ok(numbers) => numbers,
            Err(error) => return self.hide(error, MOST_PORTS_OF_A_DEVICE),
        };
        let card = self.read_card(device, &path, &dir);
        for number in numbers.iter().filter_map(|name| name.parse::<u32>().ok()) {
            match self.read_port(&card, &dir, number) {
                Ok(port) => self.fabric.ports.push(port),
                Err(error) => self.hide(error, 1),
            }
        }
    }

    fn read_card<'a>(&self, name: &'a str, path: &'a str, dir: &Attributes) -> Card<'a> {
        let provider = self.provider(name, path);
        let native = match provider {
            Some("hfi1verbs") => Some(self.try_file(format!("/dev/{name}"))),
            _ => None,
        };
        let (node, access) = self.device_node(name, native.as_ref());
        let page = noted(dir.text("board_id"));
        let is_iwarp =
            noted(dir.parse("node_type", parse_state)).is_some_and(|(kind, _)| kind == NODE_RNIC);
        Card {
            name,
            path,
            provider,
            page,
            is_iwarp,
            node,
            access,
            native,
        }
    }

    fn read_port(&self, card: &Card, card_dir: &Attributes, number: u32) -> Reading<Port> {
        let dir = card_dir.subdir(&format!("ports/{number}"))?;
        let link = read_link(&dir, card.provider)?;
        let (state, state_text) = read_state(&dir, || self.has_interface_up(card, link))?;
        let mut rate = optional(dir.parse("rate", parse_rate));
        // The kernel has no rate for some links that are down.
        if state != State::Active && rate.is_err() {
            rate = Ok(None);
        }
        Ok(Port {
            device: card.name.into(),
            number,
            provider: card.provider,
            page: card.page.clone(),
            is_iwarp: card.is_iwarp,
            link,
            state,
            state_text,
            rate,
            node: card.node.clone(),
            access: card.access.clone(),
            native: card.native.clone(),
            gids: BTreeMap::new(),
        })
    }

    /// Whether somebody has brought the card's Ethernet interface up. Returns `None` if it shows none.
    fn has_interface_up(&self, card: &Card, link: Link) -> Option<bool> {
        if link != Link::Ethernet {
            return None;
        }
        let path = card.path;
        let own = noted(self.root.list(format!("{path}/device/net"))).unwrap_or_default();
        let mut dirs: Vec<_> = own
            .iter()
            .map(|name| format!("{path}/device/net/{name}"))
            .collect();
        // A software device runs on top of another interface.
        if matches!(card.provider, Some("rxe" | "siw"))
            && let Some(parent) = noted(self.root.read(format!("{path}/parent")))
        {
            dirs.push(format!("/sys/class/net/{}", parent.trim()));
        }
        dirs.iter().filter_map(|dir| self.is_up(dir)).max()
    }

    fn is_up(&self, interface_dir: &str) -> Option<bool> {
        let text = noted(self.root.read(format!("{interface_dir}/flags")))?;
        let flags = u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()?;
        Some(flags & libc::IFF_UP as u32 != 0)
    }

    /// udev renames devices, so the driver counts before the name.
    fn provider(&self, device: &str, path: &str) -> Option<&'static str> {
        let driver = self.root.link_target(format!("{path}/device/driver"));
        let name = driver
            .as_deref()
            .and_then(|driver| driver.file_name()?.to_str())
            .unwrap_or(device);
        PROVIDERS
            .iter()
            .find(|(prefix, _)| name.starts_with(prefix))
            .map(|(_, provider)| *provider)
    }

    fn try_file(&self, path: String) -> DeviceFile {
        let access = self.root.access(&path, self.for_any_user);
        DeviceFile { path, access }
    }

    /// The first of the device's files that can be opened, or else its usual one.
    fn device_node(&self, device: &str, native: Option<&DeviceFile>) -> (Option<String>, Access) {
        let uverbs = self.uverbs_of.get(device);
        let usual = uverbs.map(|name| self.try_file(format!("/dev/infiniband/{name}")));
        for file in [usual.as_ref(), native].into_iter().flatten() {
            if matches!(file.access, Access::Granted) {
                return (Some(file.path.clone()), Access::Granted);
            }
        }
        // libibverbs itself falls back on /dev/char.
        if let Some(uverbs) = uverbs
            && let Some(file) = self.try_by_numbers(uverbs)
            && matches!(file.access, Access::Granted)
        {
            return (Some(file.path), Access::Granted);
        }
        if let Some(file) = usual {
            return (Some(file.path), file.access);
        }
        match &self.unmapped {
            Some(error) => (None, Access::Unknown(error.clone())),
            None => (None, Access::Missing),
        }
    }

    fn try_by_numbers(&self, uverbs: &str) -> Option<DeviceFile> {
        let numbers = noted(self.root.read(format!("{VERBS}/{uverbs}/dev")))?;
        if !numbers.contains(':') {
            return None;
        }
        Some(self.try_file(format!("/dev/char/{}", numbers.trim())))
    }

    /// Slingshot has no verbs, and publishes no port state where verbs devices do.
    fn add_slingshot(&mut self) {
        let is_device = |name: &String| {
            name.strip_prefix("cxi")
                .is_some_and(|number| number.parse::<u32>().is_ok())
        };
        let mut listed = self.root.list("/sys/class/cxi");
        if listed.is_err() && self.root.exists("/dev/cxi0") {
            listed = self.root.list("/dev");
        }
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

fn parse_device_name(text: &str) -> Option<String> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return None;
    }
    Some(text.to_owned())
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
    let (logical, text) = port.parse("state", parse_state)?;
    if matches!(logical, ACTIVE | ACTIVE_DEFER) {
        return Ok((State::Active, text));
    }
    let physical = noted(port.parse("phys_state", parse_state));
    // An Ethernet port calls itself disabled whenever it has no link, so its interface knows better.
    let is_unused = match has_interface_up() {
        Some(is_up) => !is_up,
        None => matches!(physical, Some((DISABLED, _))),
    };
    let state = if matches!(logical, INIT | ARMED) {
        State::Stuck
    } else if is_unused {
        State::Unused
    } else {
        State::Down
    };
    match physical {
        Some((_, physical)) => Ok((state, format!("{text}, {physical}"))),
        None => Ok((state, text)),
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

/// The number in a text such as `400 Gb/sec (4X NDR)`.
pub fn parse_rate(text: &str) -> Option<f64> {
    const PLAUSIBLE_GBPS: std::ops::Range<f64> = 0.0..1e6;
    let (number, _) = text.split_once(" Gb/sec")?;
    number
        .parse()
        .ok()
        .filter(|gbps| PLAUSIBLE_GBPS.contains(gbps))
}
