//! The RDMA ports that the step has open: what they carry, and whether their links hold.

use super::census::{open_files, read};
use crate::clock::time_of_day;
use protocol::finding::text::{count, excerpt};
use protocol::finding::{Audience, Finding, Id, Owner, Subject};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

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

/// What a process has open of the fabric.
#[derive(Debug, Default)]
pub struct Opened {
    /// As in `mlx5_0:1`.
    pub ports: BTreeSet<String>,
    pub has_a_device: bool,
    /// Slingshot's, or PSM2's. Their traffic passes the verbs counters by.
    pub has_an_uncounted_device: bool,
}

impl Opened {
    pub fn by(pid: u32) -> Self {
        let mut opened = Self::default();
        for file in open_files(pid)
            .filter(|file| file.starts_with("/dev/"))
            .collect::<BTreeSet<_>>()
        {
            let name = file.rsplit('/').next().unwrap_or_default();
            opened.has_an_uncounted_device |= ["hfi1", "cxi", "ipath"]
                .iter()
                .any(|start| name.starts_with(start));
            opened.has_a_device |= opened.has_an_uncounted_device || name.starts_with("uverbs");
            if let Some(device) = read(format!("/sys/class/infiniband_verbs/{name}/ibdev")) {
                let ports =
                    std::fs::read_dir(format!("/sys/class/infiniband/{}/ports", device.trim()));
                let numbers = ports
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.file_name());
                opened.ports.extend(
                    numbers.map(|number| format!("{}:{}", device.trim(), number.display())),
                );
            }
        }
        opened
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
        let dir: PathBuf = Path::new("/sys/class/infiniband")
            .join(device)
            .join("ports")
            .join(number);
        let number = |name: &str| read(dir.join(name))?.trim().parse::<u64>().ok();
        Self {
            is_active: read(dir.join("state")).is_some_and(|state| state.starts_with(['4', '5'])),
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

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ports {
    watched: BTreeMap<String, Watched>,
    /// By each port that was used, while the step had it open.
    pub packets: BTreeMap<String, u64>,
    /// Since the last look. Also if that cannot be told.
    pub have_moved: bool,
    /// The step cannot do without the fabric, so its only port counts even before it has carried anything.
    pub are_needed: bool,
}

impl Ports {
    /// `open` are the ports of the step's programs now, and `between` the times of the last look and this one.
    pub fn update(&mut self, open: &BTreeSet<String>, between: (u64, u64)) -> Vec<Finding> {
        self.update_with(open, between, Counters::of)
    }

    fn update_with(
        &mut self,
        open: &BTreeSet<String>,
        (then, now): (u64, u64),
        read: impl Fn(&str) -> Counters,
    ) -> Vec<Finding> {
        let (mut findings, is_the_only_one) =
            (Vec::new(), self.are_needed && self.watched.len() == 1);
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
                Some(packets)
                    if packets > IDLE_PACKETS_IN_A_SECOND * now.saturating_sub(then).max(5) =>
                {
                    (watched.is_used, self.have_moved) = (true, true);
                    *self.packets.entry(port.clone()).or_default() += packets;
                }
                Some(_) => {}
                None => self.have_moved = true,
            }
            if watched.is_used || is_the_only_one {
                findings.extend(
                    trouble(port, watched, &counters, (then, now))
                        .map(|found| found.audience(audience)),
                );
            }
            watched.last = counters;
        }
        self.watched.retain(|port, _| open.contains(port));
        for port in open {
            if !self.watched.contains_key(port)
                && let first @ Counters {
                    is_active: true, ..
                } = read(port)
            {
                self.watched.insert(
                    port.clone(),
                    Watched {
                        since: now,
                        first,
                        last: first,
                        is_used: false,
                    },
                );
                self.have_moved = true;
            }
        }
        findings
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
    (then, now): (u64, u64),
) -> Option<Finding> {
    let (name, when) = (
        excerpt(port),
        format!("between {} and {}", time_of_day(then), time_of_day(now)),
    );
    let errors = rise(watched.first.symbol_errors, counters.symbol_errors).unwrap_or(0);
    let hours = now.saturating_sub(watched.since).div_ceil(3600).max(1);
    let finding = if watched.last.is_active && !counters.is_active {
        Finding::fail(
            Id::RdmaLinkLost,
            Owner::Node,
            format!("{name}, which this step uses, went down {when}"),
        )
    } else if watched.last.is_active && rise(watched.last.times_down, counters.times_down) > Some(0)
    {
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

    /// What is said after `a:1` and `b:1` were both up, and then are like this.
    fn said(a: Counters, b: Counters) -> Vec<String> {
        let (mut ports, open) = (
            Ports::default(),
            BTreeSet::from(["a:1".into(), "b:1".into()]),
        );
        assert_eq!(ports.update_with(&open, (0, 10), |_| UP), []);
        let findings = ports.update_with(&open, (10, 20), |port| if port == "a:1" { a } else { b });
        findings
            .into_iter()
            .map(|finding| finding.message)
            .collect()
    }

    #[test]
    fn a_lost_link_is_certain_news_only_for_a_step_that_needs_the_fabric() {
        let audience = |are_needed| {
            let (mut ports, open) = (
                Ports {
                    are_needed,
                    ..Ports::default()
                },
                BTreeSet::from(["a:1".into()]),
            );
            ports.update_with(&open, (0, 10), |_| UP);
            ports.update_with(&open, (10, 20), |_| Counters {
                is_active: false,
                packets: Some(9000),
                ..UP
            })[0]
                .audience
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
        assert!(
            said(
                busy,
                Counters {
                    is_active: false,
                    ..UP
                }
            )
            .is_empty()
        );
        assert!(
            said(
                Counters {
                    symbol_errors: Some(1000),
                    times_down: Some(0),
                    ..busy
                },
                UP
            )
            .is_empty()
        );
        assert!(
            said(
                Counters {
                    is_active: false,
                    ..busy
                },
                UP
            )[0]
            .starts_with("a:1, which this step uses, went down between")
        );
        assert!(
            said(
                Counters {
                    times_down: Some(4),
                    ..busy
                },
                UP
            )[0]
            .contains("and came back")
        );
        assert!(
            said(
                Counters {
                    symbol_errors: Some(1100),
                    ..busy
                },
                UP
            )[0]
            .contains("200 link errors")
        );
    }
}
