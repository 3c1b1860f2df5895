//! `UCX_NET_DEVICES` and `UCX_TLS`, read as UCX reads them.

use crate::probe::rdma::Port;

/// From this version on, a list of devices may begin with `^`, and may leave out port numbers.
const LENIENT_SINCE: (u32, u32) = (1, 21);
/// From this version on, a list of devices may hold ranges such as `eth[0-2]`.
const RANGES_SINCE: (u32, u32) = (1, 22);
const MOST_ITEMS: usize = 128;

const LOCAL_TRANSPORTS: [&str; 17] = [
    "self",
    "sm",
    "shm",
    "mm",
    "posix",
    "sysv",
    "xpmem",
    "knem",
    "cma",
    "cuda",
    "cuda_copy",
    "cuda_ipc",
    "gdr_copy",
    "rocm",
    "rocm_copy",
    "rocm_ipc",
    "ze",
];

/// The value of `UCX_NET_DEVICES`.
pub struct Devices<'a> {
    pub items: Vec<&'a str>,
    pub excludes: bool,
    port_is_optional: bool,
    has_ranges: bool,
}

impl<'a> Devices<'a> {
    /// An unknown version of UCX gets the newest, most lenient syntax.
    pub fn parse(text: &'a str, version: Option<(u32, u32)>) -> Self {
        let is_at_least = |first| version.is_none_or(|version| version >= first);
        let excludes = is_at_least(LENIENT_SINCE) && text.starts_with('^');
        let text = if excludes { &text[1..] } else { text };
        let items = text.split(',').filter(|item| !item.is_empty());
        Self {
            items: items.take(MOST_ITEMS).collect(),
            excludes,
            port_is_optional: is_at_least(LENIENT_SINCE),
            has_ranges: is_at_least(RANGES_SINCE),
        }
    }

    fn item_matches(&self, item: &str, name: &str) -> bool {
        item == name || item == "all" || (self.has_ranges && is_in_range(item, name) == Some(true))
    }

    pub fn item_matches_port(&self, item: &str, port: &Port) -> bool {
        self.item_matches(item, &port.to_string())
            || (self.port_is_optional && self.item_matches(item, &port.device))
    }

    pub fn selects_port(&self, port: &Port) -> bool {
        let is_listed = self
            .items
            .iter()
            .any(|item| self.item_matches_port(item, port));
        is_listed != self.excludes
    }

    pub fn selects_interface(&self, name: &str) -> bool {
        let is_listed = self.items.iter().any(|item| self.item_matches(item, name));
        is_listed != self.excludes
    }
}

/// Returns `None` if `item` is not a range such as `eth[0-2]`, or if `name` has another shape.
fn is_in_range(item: &str, name: &str) -> Option<bool> {
    let (before, rest) = item.split_once('[')?;
    let (range, after) = rest.split_once(']')?;
    let (first, last) = range.split_once('-')?;
    let digits = name.strip_prefix(before)?.strip_suffix(after)?;
    let number: u32 = digits.parse().ok()?;
    Some((first.parse().ok()?..=last.parse().ok()?).contains(&number))
}

/// The ways to another node that `UCX_TLS` leaves.
#[derive(Clone, Copy)]
pub struct Transports {
    pub tcp: bool,
    /// This stands for anything but TCP that reaches another node.
    pub rdma: bool,
}

impl Transports {
    pub const ALL: Self = Self {
        tcp: true,
        rdma: true,
    };

    pub fn parse(list: &str) -> Self {
        if let Some(excluded) = list.strip_prefix('^') {
            let names = transport_names(excluded);
            let has = |name| names.contains(&name);
            let excludes_rdma = has("ib") || (has("rc") && has("ud") && has("dc"));
            return Self {
                tcp: !has("tcp"),
                rdma: !excludes_rdma,
            };
        }
        let names = transport_names(list);
        // The set of transports grows, so a word that we do not know may well be one.
        let may_be_rdma = |name: &&str| *name != "tcp" && !LOCAL_TRANSPORTS.contains(name);
        Self {
            tcp: names.contains(&"tcp") || names.contains(&"all"),
            rdma: names.is_empty() || names.iter().any(may_be_rdma),
        }
    }
}

/// Returns the names in a list, without a backslash before them or a `:suffix` after them.
fn transport_names(list: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for item in list.split(',').filter(|item| !item.is_empty()) {
        let item = item.trim_start_matches('\\');
        names.push(item.split(':').next().unwrap_or(item));
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_syntax_of_device_lists_depends_on_the_version() {
        for (text, minor, selected) in [
            ("eth0", 18, true),
            ("eth", 22, false),
            ("^eth1", 20, false),
            ("^eth1", 21, true),
            ("eth[0-2]", 21, false),
            ("eth[0-2]", 22, true),
        ] {
            assert_eq!(
                Devices::parse(text, Some((1, minor))).selects_interface("eth0"),
                selected,
                "{text} on 1.{minor}"
            );
        }
    }

    /// Returns whether the list leaves TCP, and whether it leaves RDMA.
    fn transports(list: &str) -> (bool, bool) {
        let Transports { tcp, rdma } = Transports::parse(list);
        (tcp, rdma)
    }

    #[test]
    fn an_unknown_transport_gets_the_benefit_of_the_doubt() {
        assert_eq!(transports("tcp,self"), (true, false));
        assert_eq!(transports("sm,self"), (false, false));
        assert_eq!(transports("^ib"), (true, false));
        assert_eq!(transports("^tcp"), (false, true));
        assert_eq!(transports("warp,self"), (false, true));
    }
}
