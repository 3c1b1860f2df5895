//! The fabric and the interface as NCCL will choose them, by NCCL's own rules.

use super::Scope;
use super::net::{slip, slips};
use crate::finding::text::list;
use crate::finding::{Finding, Id, Level};
use crate::probe::Network;
use crate::probe::net::Interface;
use crate::probe::program::Sight;
use crate::probe::rdma::Port;
use crate::probe::settings::{Setting, Settings};

/// The list syntax of `NCCL_IB_HCA` and `NCCL_SOCKET_IFNAME`.
pub struct Filter<'a> {
    excludes: bool,
    exact: bool,
    items: Vec<(&'a str, Option<i64>)>,
}

impl<'a> Filter<'a> {
    fn parse(text: &'a str, most: usize) -> Self {
        let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let items = text.split(',').filter_map(|item| {
            let mut parts = item.split(':');
            let name = parts.next().filter(|name| !name.is_empty())?;
            Some((
                name,
                parts.next().filter(|port| !port.is_empty()).map(leading_integer).filter(|port| *port != -1),
            ))
        });
        Self { excludes, exact, items: items.take(most).collect() }
    }

    pub fn of_adapters(text: &'a str) -> Self {
        Self::parse(text, 32)
    }

    fn selects(&self, name: &str, port: Option<u32>) -> bool {
        let matches = |(item, item_port): &(&str, Option<i64>)| {
            (if self.exact { name == *item } else { name.starts_with(item) })
                && item_port.zip(port).is_none_or(|(wanted, port)| wanted == i64::from(port))
        };
        (self.items.is_empty() || self.items.iter().any(matches)) != self.excludes
    }

    pub fn selects_port(&self, port: &Port) -> bool {
        self.selects(&port.device, Some(port.number))
    }
}

/// As C's atoi: junk is 0.
fn leading_integer(text: &str) -> i64 {
    let text = text.trim_start();
    let length = text
        .char_indices()
        .take_while(|(at, c)| c.is_ascii_digit() || *at == 0 && matches!(c, '-' | '+'))
        .count();
    text[..length].parse().unwrap_or(0)
}

/// What NCCL's own verbs code would select, whatever its state.
pub fn ports(network: &Network) -> Vec<&Port> {
    let filter = Filter::of_adapters(network.nccl.value("NCCL_IB_HCA").unwrap_or_default());
    network
        .fabric
        .ports
        .iter()
        .filter(|port| port.link.is_plain_verbs() && filter.selects_port(port))
        .collect()
}

/// For each item of `NCCL_IB_HCA` that spells out a device, its ports.
pub fn named_ports(network: &Network) -> Vec<Vec<&Port>> {
    let filter = Filter::of_adapters(network.nccl.value("NCCL_IB_HCA").unwrap_or_default());
    let items = filter.items.iter().filter(|_| !filter.excludes);
    let of_item = |(name, number): &(&str, Option<i64>)| {
        network
            .fabric
            .ports
            .iter()
            .filter(|port| {
                port.device == *name && number.is_none_or(|number| number == i64::from(port.number))
            })
            .collect()
    };
    items.map(of_item).collect()
}

pub fn choice_of_sockets(settings: &Settings) -> Option<&Setting> {
    let by_name = settings.get("NCCL_NET").filter(|net| net.value.eq_ignore_ascii_case("socket"));
    by_name.or(settings
        .get("NCCL_IB_DISABLE")
        .filter(|disable| leading_integer(&disable.value) != 0 || disable.value.starts_with("0x1")))
}

pub fn check(scope: &Scope) -> Vec<Finding> {
    let Some(network) = &scope.facts.network else { return Vec::new() };
    let settings = &network.nccl;
    let mut findings: Vec<_> =
        settings.unreadable.iter().map(|error| Finding::unknown(Id::NcclEnv, error)).collect();
    findings.extend(transport(scope, network));
    findings.extend(interface(scope, network));
    findings.extend(slips(scope, Id::NcclEnv, settings, "NCCL", &findings));
    if let Some(setting) =
        settings.get("NCCL_IB_DISABLE").filter(|setting| setting.value.starts_with(['t', 'T', 'y', 'Y']))
    {
        let finding = scope.about(
            Id::NcclEnv,
            Level::Warn,
            setting,
            settings,
            format!("{setting} has no effect: NCCL reads only numbers"),
        );
        findings.push(finding.fix("write 1, or unset it"));
    }
    if settings.all().next().is_some() {
        findings.push(Finding::ok(Id::NcclEnv, format!("NCCL's settings: {}", list(settings.all()))));
    }
    findings
}

fn transport(scope: &Scope, network: &Network) -> Option<Finding> {
    let (settings, all) = (&network.nccl, &network.fabric.ports);
    let about = |level, setting, message| scope.about(Id::NcclEnv, level, setting, settings, message);
    let forced = settings.get("NCCL_NET").filter(|net| net.value.eq_ignore_ascii_case("ib"));
    let has_verbs = all.iter().any(|port| port.link.is_plain_verbs());
    let chosen: Vec<_> = ports(network).into_iter().filter(|port| port.usable()).collect();
    // On EFA and Slingshot a plugin moves the data, and NCCL's verbs settings do not concern it.
    let has_plugin_fabric = all.iter().any(|port| !port.link.is_plain_verbs() && port.usable());

    if let Some(forced) = forced.filter(|_| {
        network.fabric.unreadable.is_empty() && (!has_verbs || choice_of_sockets(settings).is_some())
    }) {
        let finding = about(
            Level::fail_if(scope.spans_nodes() || scope.facts.links_nccl()),
            forced,
            format!("{forced} leaves NCCL no network, so it will not start"),
        );
        return Some(
            finding
                .cause(if has_verbs {
                    "NCCL_IB_DISABLE is set as well"
                } else {
                    "there is no InfiniBand or RoCE port"
                })
                .fix("unset NCCL_NET"),
        );
    }
    if let Some(choice) =
        choice_of_sockets(settings).filter(|choice| choice.name == "NCCL_NET" || !has_plugin_fabric)
    {
        let wasted = scope.fabric_matters && scope.may_use_nccl() && all.iter().any(Port::usable);
        let level = if scope.policy.needs.fabric() { Level::Fail } else { Level::Warn };
        return wasted.then(|| {
            about(level, choice, format!("{choice} makes NCCL use TCP, although RDMA works here"))
                .fix(format!("unset {}", choice.name))
        });
    }
    if let Some(hca) = settings.get("NCCL_IB_HCA").filter(|_| {
        has_verbs && !has_plugin_fabric && network.fabric.unreadable.is_empty() && ports(network).is_empty()
    }) {
        let asks_about_machine = matches!(scope.facts.program.sight, Sight::NoProgram);
        let usable: Vec<_> =
            all.iter().filter(|port| port.usable()).map(|port| port.device.as_str()).collect();
        let cause = slip(hca).unwrap_or(
            "NCCL matches the start of an adapter's name, with no wildcards; ib0 and eth0 are interfaces",
        );
        return (scope.fabric_matters || asks_about_machine).then(|| {
            about(
                Level::fail_if(scope.fabric_matters),
                hca,
                format!("{hca} selects no adapter, so NCCL would fall back to TCP"),
            )
            .cause(cause)
            .fix(format!("unset NCCL_IB_HCA, or choose from {}", list(usable)))
        });
    }
    (!chosen.is_empty() && scope.may_use_nccl())
        .then(|| Finding::ok(Id::NcclEnv, format!("NCCL would use {}", list(chosen))))
}

/// The interface on which the ranks first meet, whatever carries their data later.
pub fn pick_interface<'a>(settings: &Settings, interfaces: &'a [Interface]) -> Option<&'a Interface> {
    let has_address = |interface: &Interface| match settings.value("NCCL_SOCKET_FAMILY") {
        Some("AF_INET") => interface.ipv4,
        Some("AF_INET6") => interface.ipv6,
        _ => interface.ipv4 || interface.ipv6,
    };
    let first = |list: &str| {
        let filter = Filter::parse(list, 16);
        interfaces.iter().find(|interface| {
            interface.running && has_address(interface) && filter.selects(&interface.name, None)
        })
    };
    match settings.value("NCCL_SOCKET_IFNAME").filter(|list| list.len() > 1) {
        Some(list) => first(list),
        None => ["ib", "^docker,lo,virbr", "docker", "lo", "virbr"].into_iter().find_map(first),
    }
}

fn interface(scope: &Scope, network: &Network) -> Option<Finding> {
    let (settings, interfaces) = (&network.nccl, network.interfaces.as_ref().ok()?);
    let picked = pick_interface(settings, interfaces);
    let fine = picked.filter(|_| scope.may_use_nccl()).map(|interface| {
        Finding::ok(Id::NetInterface, format!("NCCL's ranks would meet on {}", interface.name))
    });
    let Some(setting) = settings.get("NCCL_SOCKET_IFNAME").filter(|setting| setting.value.len() > 1) else {
        return fine;
    };
    let (level, consequence) = match picked {
        Some(interface) if interface.is_loopback() && scope.spans_nodes() => {
            (Level::Fail, "selects the loopback interface, which other nodes cannot reach")
        }
        Some(_) => return fine,
        None if scope.spans_nodes()
            || scope.facts.links_nccl()
            || matches!(scope.facts.program.sight, Sight::NoProgram) =>
        {
            (Level::Fail, "selects no interface, so NCCL will not start")
        }
        None if scope.facts.has_gpus() => (Level::Warn, "selects no interface, so NCCL would not start"),
        None => return None,
    };
    let candidates = interfaces.iter().filter(|interface| {
        interface.running && (interface.ipv4 || interface.ipv6) && !interface.is_loopback()
    });
    let mut finding =
        scope.about(Id::NetInterface, level, setting, settings, format!("{setting} {consequence}"));
    finding.cause = slip(setting).map(String::from);
    Some(finding.fix(format!(
        "unset NCCL_SOCKET_IFNAME, or choose from {}",
        list(candidates.map(|interface| &interface.name))
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adapter_lists_match_as_in_nccl() {
        const ALL: &[&str] = &["mlx5_0", "mlx5_1", "mlx5_10"];
        for (lists, expected) in [
            (&["", "mlx5"][..], ALL),
            (&["mlx5_1", "mlx5_1:1", "mlx5_1:"], &["mlx5_1", "mlx5_10"]),
            (&["=mlx5_1"], &["mlx5_1"]),
            (&["^mlx5_1", "mlx5_0,mlx5_7", "mlx5_0, mlx5_1", "=mlx5_0,=mlx5_1"], &["mlx5_0"]),
            (&["^=mlx5_1"], &["mlx5_0", "mlx5_10"]),
            (&["^", "=^mlx5_1", "mlx5_0:2", "mlx5_0:x", "mlx5_*", "ib0", "MLX5"], &[]),
        ] {
            for text in lists {
                let filter = Filter::of_adapters(text);
                let selected: Vec<_> =
                    ALL.iter().copied().filter(|name| filter.selects(name, Some(1))).collect();
                assert_eq!(selected, expected, "{text}");
            }
        }
    }

    #[test]
    fn without_a_setting_the_first_tier_with_an_address_wins() {
        let interface =
            |name: &str, ipv4| Interface { name: name.into(), running: true, ipv4, ..Interface::default() };
        let mut interfaces = vec![
            interface("lo", true),
            interface("docker0", true),
            interface("ib0", false),
            interface("eth0", true),
        ];
        assert_eq!(pick_interface(&Settings::default(), &interfaces).unwrap().name, "eth0");
        interfaces[2].ipv4 = true;
        assert_eq!(pick_interface(&Settings::default(), &interfaces).unwrap().name, "ib0");
    }
}
