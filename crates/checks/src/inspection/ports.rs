//! The RDMA ports that the step has open: what they carry, and whether their links hold.

use super::census::{entries_of, open_files, read};
use crate::clock::time_of_day;
use protocol::finding::text::{count, excerpt};
use protocol::finding::{Audience, Finding, Id, Owner, Subject};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// InfiniBand's own limit for a healthy link.
const SYMBOL_ERRORS_IN_AN_HOUR: u64 = 120;
/// Drivers name them differently. The first pair that exists counts.
const PACKET_COUNTERS: [[&str; 2]; 3] = [
    ["counters/port_xmit_packets", "counters/port_rcv_packets"],
    ["hw_counters/sent_pkts", "hw_counters/rcvd_pkts"],
    ["hw_counters/tx_pkts", "hw_counters/rx_pkts"],
];
/// A subnet manager and an idle file system send a few packets too.
const IDLE_PACKETS_IN_A_SECOND: u64 = 2;
/// A shorter time between two looks counts as this many seconds.
const SHORTEST_INTERVAL: u64 = 5;
const SECONDS_IN_AN_HOUR: u64 = 3600;
/// The numbers with which sysfs starts the states ACTIVE and ACTIVE_DEFER.
const ACTIVE_STATES: [char; 2] = ['4', '5'];
/// The names of the device files of Slingshot and PSM2 start with one of these.
const UNCOUNTED_DEVICES: [&str; 3] = ["hfi1", "cxi", "ipath"];

/// The times of the last look and of this one, in seconds since 1970.
#[derive(Clone, Copy)]
pub struct Interval {
    pub then: u64,
    pub now: u64,
}

impl Interval {
    pub fn seconds(self) -> u64 {
        self.now.saturating_sub(self.then)
    }
}

/// What a process has open of the fabric.
#[derive(Debug, Default)]
pub struct Opened {
    /// Each is named as in `mlx5_0:1`.
    pub ports: BTreeSet<String>,
    pub has_a_device: bool,
    /// The device is Slingshot's or PSM2's, whose traffic passes the verbs counters by.
    pub has_an_uncounted_device: bool,
}

impl Opened {
    pub fn by(pid: u32) -> Self {
        let mut opened = Self::default();
        let device_files: BTreeSet<_> = open_files(pid)
            .filter(|file| file.starts_with("/dev/"))
            .collect();
        for file in device_files {
            let name = file.rsplit('/').next().unwrap_or_default();
            if UNCOUNTED_DEVICES
                .iter()
                .any(|start| name.starts_with(start))
            {
                opened.has_an_uncounted_device = true;
                opened.has_a_device = true;
            }
            if name.starts_with("uverbs") {
                opened.has_a_device = true;
            }
            if let Some(device) = read(format!("/sys/class/infiniband_verbs/{name}/ibdev")) {
                opened.add_ports_of(device.trim());
            }
        }
        opened
    }

    fn add_ports_of(&mut self, device: &str) {
        for entry in entries_of(format!("/sys/class/infiniband/{device}/ports")) {
            let number = entry.file_name();
            self.ports.insert(format!("{device}:{}", number.display()));
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Counters {
    is_active: bool,
    packets: Option<u64>,
    times_down: Option<u64>,
    symbol_errors: Option<u64>,
}

impl Counters {
    fn of(port: &str) -> Self {
        let (device, number) = port.rsplit_once(':').unwrap_or_default();
        let dir = Path::new("/sys/class/infiniband")
            .join(device)
            .join("ports")
            .join(number);
        let number = |name: &str| read(dir.join(name))?.trim().parse::<u64>().ok();
        Self {
            is_active: read(dir.join("state"))
                .is_some_and(|state| state.starts_with(ACTIVE_STATES)),
            packets: PACKET_COUNTERS
                .iter()
                .find_map(|[sent, got]| Some(number(sent)?.wrapping_add(number(got)?))),
            times_down: number("counters/link_downed")
                .or_else(|| number("hw_counters/link_downed")),
            symbol_errors: number("counters/symbol_error"),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Watched {
    since: u64,
    first: Counters,
    last: Counters,
    /// It has carried more than an idle port does.
    is_used: bool,
}

/// The ports that are followed from one look to the next.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ports {
    watched: BTreeMap<String, Watched>,
    /// The packets that each used port has carried while the step had it open.
    pub packets: BTreeMap<String, u64>,
    /// A port has carried something since the last look, or that cannot be told.
    pub have_moved: bool,
    /// The step cannot do without the fabric, so its only port counts even before it has carried anything.
    pub are_needed: bool,
}

impl Ports {
    /// Reads the counters, and reports links in trouble. `open` are the ports of the step's programs now.
    pub fn update(&mut self, open: &BTreeSet<String>, interval: Interval) -> Vec<Finding> {
        self.update_with(open, interval, Counters::of)
    }

    fn update_with(
        &mut self,
        open: &BTreeSet<String>,
        interval: Interval,
        read: impl Fn(&str) -> Counters,
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        let is_the_only_one = self.are_needed && self.watched.len() == 1;
        let idle_packets = IDLE_PACKETS_IN_A_SECOND * interval.seconds().max(SHORTEST_INTERVAL);
        // The counters are the whole node's, so beside a step that may not need the fabric they may be another job's.
        let audience = if self.are_needed {
            Audience::Everyone
        } else {
            Audience::StrictAndReport
        };
        self.have_moved = false;
        for (port, watched) in &mut self.watched {
            let counters = read(port);
            match rise(watched.last.packets, counters.packets) {
                Some(packets) if packets > idle_packets => {
                    watched.is_used = true;
                    self.have_moved = true;
                    *self.packets.entry(port.clone()).or_default() += packets;
                }
                Some(_) => {}
                None => self.have_moved = true,
            }
            if (watched.is_used || is_the_only_one)
                && let Some(finding) = trouble(port, watched, &counters, interval)
            {
                findings.push(finding.audience(audience));
            }
            watched.last = counters;
        }
        self.watch_only(open, interval.now, read);
        findings
    }

    /// Forgets the ports that were closed, and starts to watch the new ones that are active.
    fn watch_only(&mut self, open: &BTreeSet<String>, now: u64, read: impl Fn(&str) -> Counters) {
        self.watched.retain(|port, _| open.contains(port));
        for port in open {
            if self.watched.contains_key(port) {
                continue;
            }
            let first = read(port);
            if !first.is_active {
                continue;
            }
            let watched = Watched {
                since: now,
                first,
                last: first,
                is_used: false,
            };
            self.watched.insert(port.clone(), watched);
            self.have_moved = true;
        }
    }
}

/// A counter that an admin has cleared has not risen.
fn rise(before: Option<u64>, after: Option<u64>) -> Option<u64> {
    Some(after?.saturating_sub(before?))
}

fn trouble(
    port: &str,
    watched: &Watched,
    counters: &Counters,
    Interval { then, now }: Interval,
) -> Option<Finding> {
    let name = excerpt(port);
    let when = format!("between {} and {}", time_of_day(then), time_of_day(now));
    let errors = rise(watched.first.symbol_errors, counters.symbol_errors).unwrap_or(0);
    let times_down = rise(watched.last.times_down, counters.times_down).unwrap_or(0);
    let hours = now
        .saturating_sub(watched.since)
        .div_ceil(SECONDS_IN_AN_HOUR)
        .max(1);
    let finding = if watched.last.is_active && !counters.is_active {
        let message = format!("{name}, which this step uses, went down {when}");
        Finding::fail(Id::RdmaLinkLost, Owner::Node, message)
    } else if watched.last.is_active && times_down > 0 {
        let message = format!("{name}, which this step uses, went down and came back {when}");
        Finding::warn(Id::RdmaLinkLost, Owner::Node, message)
    } else if errors > SYMBOL_ERRORS_IN_AN_HOUR * hours {
        let message = format!(
            "{name}, which this step uses, has had {} since {}",
            count(errors, "link error"),
            time_of_day(watched.since)
        );
        Finding::warn(Id::RdmaLinkLost, Owner::Node, message)
    } else {
        return None;
    };
    let fix = "if the step hangs or fails, run it again without this node (admins: check the cable and the switch port)";
    Some(
        finding
            .fix(fix)
            .about(Subject::devices([&name]))
            .figure("port", &*name),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const UP: Counters = Counters {
        is_active: true,
        packets: Some(0),
        times_down: Some(3),
        symbol_errors: Some(900),
    };
    const FIRST: Interval = Interval { then: 0, now: 10 };
    const SECOND: Interval = Interval { then: 10, now: 20 };

    /// What is said after `a:1` and `b:1` were both up, and then are like this.
    fn said(a: Counters, b: Counters) -> Vec<String> {
        let mut ports = Ports::default();
        let open = BTreeSet::from(["a:1".into(), "b:1".into()]);
        assert_eq!(ports.update_with(&open, FIRST, |_| UP), []);
        let findings = ports.update_with(&open, SECOND, |port| if port == "a:1" { a } else { b });
        findings
            .into_iter()
            .map(|finding| finding.message)
            .collect()
    }

    #[test]
    fn a_lost_link_is_certain_news_only_for_a_step_that_needs_the_fabric() {
        let audience = |are_needed| {
            let mut ports = Ports {
                are_needed,
                ..Ports::default()
            };
            let open = BTreeSet::from(["a:1".into()]);
            let down = Counters {
                is_active: false,
                packets: Some(9000),
                ..UP
            };
            ports.update_with(&open, FIRST, |_| UP);
            ports.update_with(&open, SECOND, |_| down)[0].audience
        };
        assert_eq!(
            [true, false].map(audience),
            [Audience::Everyone, Audience::StrictAndReport]
        );
    }

    #[test]
    fn only_a_port_that_carries_the_steps_traffic_counts_and_only_what_rose() {
        let busy = Counters {
            packets: Some(9000),
            ..UP
        };
        let idle_and_down = Counters {
            is_active: false,
            ..UP
        };
        let cleared = Counters {
            symbol_errors: Some(1000),
            times_down: Some(0),
            ..busy
        };
        let down = Counters {
            is_active: false,
            ..busy
        };
        let back = Counters {
            times_down: Some(4),
            ..busy
        };
        let noisy = Counters {
            symbol_errors: Some(1100),
            ..busy
        };
        assert!(said(busy, idle_and_down).is_empty());
        assert!(said(cleared, UP).is_empty());
        assert!(said(down, UP)[0].starts_with("a:1, which this step uses, went down between"));
        assert!(said(back, UP)[0].contains("and came back"));
        assert!(said(noisy, UP)[0].contains("200 link errors"));
    }
}
