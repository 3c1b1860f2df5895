//! What this job would use of the node, which decides how much a fault weighs.

use super::{nccl, transport, ucx};
use crate::finding::{Audience, Finding, Id, Level, Owner};
use crate::policy::{Mode, Policy};
use crate::probe::program::Sight;
use crate::probe::rdma::{Link, Port};
use crate::probe::settings::{Setting, Settings};
use crate::probe::{Facts, Network};
use serde::{Deserialize, Serialize};

pub struct Scope<'a> {
    pub facts: &'a Facts,
    pub policy: &'a Policy,
    pub fabric_matters: bool,
    /// The job is known to use TCP, whatever the fabric.
    pub uses_tcp: bool,
    /// The ports that the job's settings leave it, whatever their state.
    pub selected: Vec<&'a Port>,
}

/// A node's fabric, as far as it has to agree with the other nodes'.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Summary {
    pub ports: Vec<PortSummary>,
    /// The job counts on every selected port, and not just on some or on none.
    pub counts_on_all: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortSummary {
    pub name: String,
    pub link: Link,
    pub usable: bool,
    pub gbps: Option<u32>,
}

impl<'a> Scope<'a> {
    pub fn new(facts: &'a Facts, policy: &'a Policy) -> Self {
        let mut scope = Self { facts, policy, fabric_matters: false, uses_tcp: false, selected: Vec::new() };
        let Some(network) = &facts.network else { return scope };
        scope.selected = match policy.needs.ports {
            Some(_) if scope.has_unlisted_user(network) => network.fabric.ports.iter().collect(),
            _ => select(network),
        };
        scope.uses_tcp = scope.job_uses_tcp(network);
        let opens_verbs = facts.program.links_directly("libibverbs.")
            || transport::mpi_uses_ucx(facts)
                && facts.program.known_mpi().is_some_and(|mpi| mpi.called_directly)
                && !scope.uses_tcp
                // Without a device, UCX gets by on shared memory.
                && network.fabric.ports.iter().any(Port::usable);
        let has_hardware = network.fabric.ports.iter().any(|port| !port.is_spare_ethernet());
        scope.fabric_matters = policy.needs.fabric() || has_hardware && (scope.spans_nodes() || opens_verbs);
        scope
    }

    /// Under the default mode, only with a sign that the tasks will talk to each other.
    pub fn spans_nodes(&self) -> bool {
        self.facts.launch.nodes > 1 && (self.policy.mode >= Mode::Report || self.facts.communicates())
    }

    /// Whether the library that will move the data may take any port, whatever the other's list says.
    fn has_unlisted_user(&self, network: &Network) -> bool {
        match self.may_use_nccl() {
            true => network.nccl.get("NCCL_IB_HCA").is_none(),
            false => network.ucx.get("UCX_NET_DEVICES").is_none() && transport::mpi_uses_ucx(self.facts),
        }
    }

    fn job_uses_tcp(&self, network: &Network) -> bool {
        let nccl = nccl::choice_of_sockets(&network.nccl).is_some() && self.may_use_nccl();
        let mpi = transport::mpi_tcp_reason(self.facts).is_some();
        let ucx = ucx::choice_of_tcp(network).is_some() && self.may_use_ucx() && !self.facts.shows_nccl();
        nccl || mpi || ucx
    }

    pub fn may_use_nccl(&self) -> bool {
        let facts = self.facts;
        // A site's modules set variables for every job, so what an MPI program links counts for more.
        let by_variable = facts.shows_nccl() && facts.program.known_mpi().is_none();
        facts.links_nccl() || facts.has_gpus() || !facts.program.is_transparent() || by_variable
    }

    pub fn may_use_ucx(&self) -> bool {
        let program = &self.facts.program;
        !program.is_transparent()
            || program.links("libucp.")
            || transport::mpi_uses_ucx(self.facts)
            || self.facts.launch.env.has_prefix("UCX_") && program.known_mpi().is_none()
    }

    pub fn in_container(&self) -> bool {
        self.facts.basics.surroundings.runtime.is_some()
    }

    /// Who installs libraries and creates device nodes here.
    pub fn provisioner(&self) -> Owner {
        if self.in_container() { Owner::Image } else { Owner::Node }
    }

    /// A finding about one setting. It refuses only if the settings were read in full and would be used.
    pub fn about(&self, id: Id, level: Level, setting: &Setting, all: &Settings, message: String) -> Finding {
        let used = if setting.name.contains("NCCL_") {
            self.may_use_nccl()
        } else {
            // Most Python jobs move their data through NCCL.
            self.may_use_ucx() && !self.facts.program.is_python
        };
        let overridable = setting.file.is_some() && !all.unreadable.is_empty();
        let finding = Finding::new(id, level, setting.owner(self.in_container()), message);
        finding.at_most(Level::fail_if(used && !overridable))
    }

    /// A library that does not resolve yet may do so by the time that the program starts.
    pub fn unresolved(&self, finding: Finding, is_certain: bool) -> Finding {
        if self.facts.launch.has_task_prolog || !self.facts.program.is_transparent() {
            let fix = "a TaskProlog or a script may still supply it; to check after them, run `slurm-preflight exec -- PROGRAM`";
            return finding.at_most(Level::Warn).fix(fix);
        }
        finding.at_most(Level::fail_if(is_certain))
    }

    /// Lowers a finding about something that this job will not depend on.
    pub fn weigh(&self, mut finding: Finding) -> Finding {
        let (facts, needs) = (self.facts, &self.policy.needs);
        let is_needed = match finding.id.area() {
            "rdma" => needs.fabric(),
            "memlock" => needs.fabric() || needs.memlock.is_some(),
            "shm" => needs.shm.is_some(),
            _ => false,
        };
        if let Some(note) = &self.policy.needs_note
            && finding.level == Level::Fail
            && (is_needed || finding.id == Id::GpuMissing && needs.gpus.is_some())
        {
            finding.fix = Some(finding.fix.map_or(note.clone(), |fix| format!("{fix}; {note}")));
        }
        if finding.id == Id::ShmSmall
            && !(is_needed || facts.communicates() || facts.has_gpus() || facts.program.is_python)
        {
            finding.audience = Audience::StrictAndReport;
        }
        let starts_container = matches!(facts.program.sight, Sight::Container { .. });
        match finding.id.area() {
            // The container may get its own of these, so the host's prove nothing either way.
            "shm" | "net" if starts_container && finding.level == Level::Ok => {
                Finding::skip(finding.id, format!("on the host, {}", finding.message))
            }
            "shm" | "net" if starts_container => finding.at_most(Level::Warn),
            "rdma" | "memlock" if self.uses_tcp && !is_needed => finding.at_most(Level::Warn),
            _ => finding,
        }
    }

    pub fn summary(&self) -> Option<Summary> {
        let network = self.facts.network.as_ref().filter(|network| network.fabric.unreadable.is_empty())?;
        let ports = self.selected.iter().map(|port| PortSummary {
            name: port.to_string(),
            link: port.link,
            usable: port.usable(),
            gbps: port.gbps.filter(|_| port.usable()).map(|gbps| gbps as u32),
        });
        (self.spans_nodes() && !self.policy.skips.contains(Id::NodeDiffers)).then(|| Summary {
            ports: ports.collect(),
            counts_on_all: !self.uses_tcp
                && self.policy.needs.ports.is_none()
                && network.nccl.unreadable.is_empty(),
        })
    }
}

fn select(network: &Network) -> Vec<&Port> {
    let ports = &network.fabric.ports;
    let by_nccl = network.nccl.value("NCCL_IB_HCA").map(nccl::Filter::of_adapters);
    let by_ucx =
        network.ucx.value("UCX_NET_DEVICES").map(|list| ucx::Devices::parse(list, network.ucx_version));
    let chosen = |port: &&Port| {
        port.link.is_plain_verbs()
            && (by_nccl.as_ref().is_some_and(|filter| filter.selects_port(port))
                || by_ucx.as_ref().is_some_and(|devices| devices.selects_port(port)))
    };
    let selected: Vec<_> = ports.iter().filter(chosen).collect();
    // A setting that selects nothing is a finding of its own.
    if selected.is_empty() {
        return ports.iter().collect();
    }
    selected.into_iter().chain(ports.iter().filter(|port| !port.link.is_plain_verbs())).collect()
}
