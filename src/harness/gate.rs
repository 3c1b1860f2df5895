//! The gate, and made-up nodes to send through it.

use crate::finding::{Finding, Id, Owner};
use crate::forecast::summary::{PortSummary, Summary};
use crate::gate::port;
use crate::gate::server::{Gate, Settings};
use crate::gate::wire::{self, Frame, Invitation, NodeReport, Reply, Token};
use crate::probe::rdma::Link;

/// Opens a gate for as long as `meanwhile` runs, which gets the invitation.
pub fn serve(descriptors: usize, meanwhile: impl FnOnce(&str)) {
    let (listener, token) = (port::open(None, 0).unwrap(), Token::random().unwrap());
    let invitation = Invitation { port: listener.local_addr().unwrap().port(), token };
    let settings = Settings {
        token,
        subject: "step 1.0".into(),
        descriptors,
        print: Box::new(|_| ()),
        has_a_twin: false,
    };
    let gate = Gate::start(listener, settings, || ()).unwrap();
    meanwhile(&invitation.to_string());
    gate.stop();
}

/// Every node has eight ports and a warning. On node 1 a port is down.
pub(super) fn report(node: u32, nodes: u32) -> NodeReport {
    let port = |number| PortSummary {
        name: format!("mlx5_{number}:1"),
        link: Link::InfiniBand,
        gbps: Some(400),
        usable: (node, number) != (1, 3),
    };
    NodeReport {
        node: format!("gpu{node:05}"),
        component: 0,
        local_tasks: 8,
        step_tasks: 8 * nodes,
        wait_ms: Some(60_000),
        shows_differences: true,
        user_may_skip: true,
        findings: vec![Finding::warn(Id::ShmSmall, Owner::Node, format!("/dev/shm has {node} MiB free"))],
        refuses_for: Vec::new(),
        fabric: Some(Summary { ports: (0..8).map(port).collect(), counts_on_all: true }),
        stays: false,
    }
}

pub fn frame(invitation: &str, node: u32, nodes: u32) -> Vec<u8> {
    wire::encode(Invitation::parse(invitation).unwrap().token, &report(node, nodes)).unwrap()
}

pub fn is_unanimous_refusal(invitation: &str, reply: &[u8]) -> bool {
    let reply = wire::decode(Invitation::parse(invitation).unwrap().token, reply);
    matches!(reply, Frame::Whole(Reply::Verdict { refused: true, is_unanimous: true, .. }))
}
