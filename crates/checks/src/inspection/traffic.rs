//! What really carries the step's data between nodes.

use super::ports::Ports;
use super::program::Talker;
use crate::files::Root;
use crate::forecast::{self, Role};
use crate::probe::rdma;
use crate::workload::Stack;
use protocol::finding::text::{count, list};
use protocol::finding::{Bytes, Finding, Id, KIB, Level, MIB, Owner, Subject};
use protocol::policy::Needs;

/// Ranks that only meet over TCP send far less, and so does a trickle that goes on for days.
const REAL_TRAFFIC: u64 = 8 * MIB;
const REAL_TRAFFIC_IN_A_SECOND: u64 = 32 * KIB;
/// The findings that can explain TCP, the most direct first.
const CAUSES: [Id; 10] = [
    Id::MpiTransport,
    Id::RdmaLibrary,
    Id::RdmaProvider,
    Id::RdmaMissing,
    Id::RdmaDenied,
    Id::UcxEnv,
    Id::NcclEnv,
    Id::RdmaGid,
    Id::RdmaPortDown,
    Id::MemlockLow,
];

/// Whether so many bytes in this time are the program's data.
pub fn is_real(bytes: u64, seconds: u64) -> bool {
    bytes >= REAL_TRAFFIC.max(seconds.saturating_mul(REAL_TRAFFIC_IN_A_SECOND))
}

/// Whether a port of the fabric works on the node itself, whatever a container hides.
pub fn rdma_works(needs: &Needs) -> bool {
    let fabric = rdma::read(&Root::host(), false);
    let ports = forecast::Ports::new(&fabric.ports);
    ports
        .all()
        .any(|port| port.usable() && (needs.fabric() || ports.role(port) == Role::Fabric))
}

/// Reports that a program uses TCP. `findings` are the checks' verdict on the same program.
pub fn fallback(talker: &Talker, bytes: u64, findings: &[Finding], needs: &Needs) -> Finding {
    let stack = if talker.stack == Stack::Nccl {
        "NCCL"
    } else {
        "MPI"
    };
    let message = format!(
        "{stack} in {} uses TCP, although RDMA works here: at least {} so far to and from the job's other nodes",
        talker.name,
        Bytes(bytes)
    );
    let finding = Finding::new(
        Id::TcpFallback,
        Level::fail_if(needs.fabric()),
        Owner::Job,
        message,
    )
    .figure("bytes", bytes);
    let with_id = |id: &Id| {
        findings
            .iter()
            .find(|finding| finding.id == *id && finding.level >= Level::Warn)
    };
    let Some(cause) = CAUSES.iter().find_map(with_id) else {
        let fix = if talker.stack == Stack::Nccl {
            "run it with NCCL_DEBUG=INFO"
        } else {
            "run it with UCX_LOG_LEVEL=info or FI_LOG_LEVEL=info"
        };
        return finding
            .cause("the checks found no cause, so the program may have chosen TCP itself")
            .fix(format!("to learn why, {fix}"));
    };
    let why = match (&cause.cause, cause.id) {
        (Some(why), Id::MpiTransport) => why.clone(),
        (Some(why), _) => format!("{} ({why})", cause.message),
        (None, _) => cause.message.clone(),
    };
    let owner = if cause.owner == Owner::Image {
        Owner::Image
    } else {
        Owner::Job
    };
    Finding {
        owner,
        fix: cause.fix.clone(),
        ..finding.cause(format!("{}: {why}", cause.id))
    }
}

/// Says what carried the traffic, for the end of a step under `report`.
/// A port's counters also count other jobs' packets.
pub fn carrier(ports: &Ports, tcp_bytes: u64) -> Finding {
    let packets: u64 = ports.packets.values().sum();
    let over_tcp = format!("{} to and from the job's other nodes", Bytes(tcp_bytes));
    let has_tcp = tcp_bytes >= MIB;
    let finding = |kind: &str, message: String| {
        Finding::ok(Id::TcpFallback, message).about(Subject::aspect(kind))
    };
    if packets == 0 && has_tcp {
        let message =
            format!("TCP carried the step's traffic: at least {over_tcp}, and nothing over RDMA");
        return finding("tcp", message);
    }
    if packets == 0 {
        let message = format!(
            "little traffic between nodes was seen: TCP carried {over_tcp}, and RDMA carried nothing"
        );
        return finding("little", message);
    }
    let over_rdma = format!(
        "{} on {}",
        count(packets, "packet"),
        list(ports.packets.keys())
    );
    let amounts = format!("at least {over_rdma}; TCP carried {over_tcp}");
    if has_tcp {
        return finding(
            "both",
            format!("RDMA and TCP carried the step's traffic: {amounts}"),
        );
    }
    finding(
        "rdma",
        format!("RDMA carried the step's traffic: {amounts}"),
    )
}
