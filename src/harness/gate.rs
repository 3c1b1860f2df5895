//! The gate, and made-up nodes to send through it.

use crate::finding::{Finding, Id, Owner};
use crate::forecast::summary::{PortSummary, Summary};
use crate::gate::account::Account;
use crate::gate::ending::JobFate;
use crate::gate::ping::messages::{FromNode, FromSrun, Offer, Passage, Rail};
use crate::gate::port;
use crate::gate::server::{Gate, Settings};
use crate::gate::wire::{self, Frame, Invitation, Kills, News, NodeReport, Over, Reply, Token};
use crate::probe::rdma::Link;
use std::time::{Duration, Instant};

/// Opens a gate for as long as `meanwhile` runs, which gets the invitation.
pub fn serve(descriptors: usize, meanwhile: impl FnOnce(&str)) {
    let (listener, token) = (port::open(None, 0).unwrap(), Token::random().unwrap());
    let invitation = Invitation { port: listener.local_addr().unwrap().port(), token };
    let settings = Settings {
        token,
        subject: "step 1.0".into(),
        descriptors,
        print: Box::new(|_| ()),
        twin: None,
        is_under_open_mpi: false,
        ask_fate: Box::new(JobFate::default),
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
        is_at_fault: false,
    }
}

pub fn frame(invitation: &str, node: u32, nodes: u32) -> Vec<u8> {
    wire::encode(Invitation::parse(invitation).unwrap().token, &report(node, nodes)).unwrap()
}

pub fn is_unanimous_refusal(invitation: &str, reply: &[u8]) -> bool {
    let reply = wire::decode(Invitation::parse(invitation).unwrap().token, reply);
    matches!(reply, Frame::Whole(Reply::Verdict { refused: true, is_unanimous: true, .. }))
}

/// What srun prints when every node has had an OOM kill, from the frames that they would send.
pub fn account_of_kills(nodes: u32) -> (String, Duration) {
    let token = Token::random().unwrap();
    let mut report = Finding::fail(Id::OomKill, Owner::Job, "step tasks have been OOM Killed in step 1.0");
    report.details =
        vec!["killed: python3 (pid 81724), a child of rank 5, holding 11 GiB of memory".into(); 4];
    let news = [
        News::Kills(Kills {
            report: Some(report),
            count: 8,
            outlook: Some("it runs on".into()),
            ends_step: false,
        }),
        News::Over(Over { failed_tasks: 8, ..Over::default() }),
    ];
    let (frames, start) = (news.map(|news| wire::encode(token, &news).unwrap()), Instant::now());
    let mut account = Account::new("step 1.0", Duration::from_secs(1), Box::new(JobFate::default));
    for (node, frame) in (0..nodes).flat_map(|node| frames.iter().map(move |frame| (node, frame))) {
        let Frame::Whole(news) = wire::decode(token, frame) else { panic!("a frame cannot be read back") };
        account.add(&format!("gpu{node:05}"), news, start);
    }
    (account.close(), start.elapsed())
}

/// The frames with which a made-up node of eight ports goes through a ping. On node 1 nothing passes.
pub fn ping_frames(invitation: &str, node: u32, nodes: u32) -> [Vec<u8>; 3] {
    let token = Invitation::parse(invitation).unwrap().token;
    let rails = (0..8)
        .map(|number| Rail { port: format!("mlx5_{number}:1"), addresses: Default::default() })
        .collect();
    let offer = Offer {
        node: format!("gpu{node:05}"),
        local_tasks: 8,
        step_tasks: 8 * nodes,
        wait_ms: 60_000,
        rails,
    };
    let passage = if node == 1 { Passage::NoAnswer } else { Passage::Passes(4096) };
    let later = [FromNode::Ready, FromNode::Results(vec![[passage; 2]; 8])]
        .map(|message| wire::encode(token, &message).unwrap());
    let [ready, results] = later;
    [wire::encode(token, &offer).unwrap(), ready, results]
}

/// Reads one of srun's answers. Whether it has a FAIL.
pub fn is_ping_failure(invitation: &str, stream: &std::net::TcpStream) -> bool {
    let Frame::Whole(answer) =
        wire::receive(Invitation::parse(invitation).unwrap().token, stream, &mut Vec::new())
    else {
        panic!("srun has not answered")
    };
    matches!(answer, FromSrun::Findings(findings) if findings.iter().any(|finding| finding.level.is_problem()))
}
