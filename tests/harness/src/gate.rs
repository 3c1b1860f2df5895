//! The gate, and made-up nodes to send through it.

use checks::forecast::summary::{PortSummary, Summary};
use checks::probe::rdma::Link;
use cli::gate::server::{self, Settings, Srun};
use cli::ping::messages::{FromNode, FromSrun, Offer, Passage, Rail};
use protocol::finding::{Finding, Id, Owner};
use protocol::wire::{self, Frame, Invitation, Kills, NodeEvent, NodeReport, Over, Reply, Token};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use step::whole::{Input, Output, WholeStep};

const TOKEN: Token = Token([7; 16]);

/// Opens a gate for as long as `meanwhile` runs, which gets the invitation.
pub fn serve(descriptors: usize, meanwhile: impl FnOnce(&str)) {
    let (listener, token) = (listen(), TOKEN);
    let invitation = Invitation {
        port: listener.local_addr().unwrap().port(),
        token,
    };
    let settings = Settings {
        token,
        step: protocol::report::StepName::plain(1, 0),
        descriptors,
        local_ranks: None,
        is_under_open_mpi: false,
    };
    let outside = Srun {
        print: Box::new(|_| ()),
        ask_fate: Box::new(Default::default),
        pass_on: Box::new(drop),
        tell_of_a_requeue: Box::new(drop),
    };
    let (inside, srun) = std::io::pipe().unwrap();
    let server = std::thread::spawn(move || {
        server::serve(listener, settings, outside, inside.as_fd()).unwrap()
    });
    meanwhile(&invitation.to_string());
    drop(srun);
    server.join().unwrap();
}

fn listen() -> TcpListener {
    let listener = TcpListener::bind("0.0.0.0:0").unwrap();
    nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXALLOWABLE).unwrap();
    listener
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
        findings: vec![Finding::warn(
            Id::ShmSmall,
            Owner::Node,
            format!("/dev/shm has {node} MiB free"),
        )],
        refuses_for: Vec::new(),
        fabric: serde_json::to_string(&Summary {
            ports: (0..8).map(port).collect(),
            counts_on_all: true,
        })
        .ok(),
        stays: false,
        is_at_fault: false,
    }
}

pub fn frame(invitation: &str, node: u32, nodes: u32) -> Vec<u8> {
    wire::encode(
        Invitation::parse(invitation).unwrap().token,
        &report(node, nodes),
    )
    .unwrap()
}

pub fn is_unanimous_refusal(invitation: &str, reply: &[u8]) -> bool {
    let reply = wire::decode(Invitation::parse(invitation).unwrap().token, reply);
    matches!(
        reply,
        Frame::Whole(Reply::Verdict {
            refused: true,
            is_unanimous: true,
            ..
        })
    )
}

/// What srun prints when every node has had an OOM kill, from the frames that they would send.
pub fn account_of_kills(nodes: u32) -> (String, Duration) {
    let token = TOKEN;
    let mut report = Finding::fail(
        Id::OomKill,
        Owner::Job,
        "step tasks have been OOM Killed in step 1.0",
    );
    report.details =
        vec!["killed: python3 (pid 81724), a child of rank 5, holding 11 GiB of memory".into(); 4];
    let event = [
        NodeEvent::Kills(Kills {
            report: Some(report),
            count: 8,
            outlook: Some("it runs on".into()),
            ends_step: false,
        }),
        NodeEvent::Over(Over {
            failed_tasks: 8,
            ..Over::default()
        }),
    ];
    let (frames, start) = (
        event.map(|event| wire::encode(token, &event).unwrap()),
        Instant::now(),
    );
    let events = (0..nodes)
        .flat_map(|node| frames.iter().map(move |frame| (node, frame)))
        .map(|(node, frame)| {
            let Frame::Whole(event) = wire::decode(token, frame) else {
                panic!("a frame cannot be read back")
            };
            (node.into(), event)
        });
    (
        printed_for((0..nodes).map(|node| format!("gpu{node:05}")), events),
        start.elapsed(),
    )
}

/// All that srun prints, if these come at the same moment.
pub(super) fn printed_for(
    nodes: impl Iterator<Item = String>,
    events: impl Iterator<Item = (u64, NodeEvent)>,
) -> String {
    let joins = (0..).zip(nodes).map(|(key, node)| Input::Joined {
        key,
        node,
        local_tasks: 1,
        step_tasks: 1,
    });
    let inputs = joins.chain(events.map(|(key, event)| Input::From(key, event)));
    let mut step = WholeStep::default();
    let outputs = inputs
        .chain([Input::Close, Input::Fate(Default::default())])
        .flat_map(|input| step.on(input, Duration::ZERO));
    outputs
        .filter_map(|output| {
            if let Output::Print(text) = output {
                Some(text)
            } else {
                None
            }
        })
        .collect()
}

/// The frames with which a made-up node of eight ports goes through a ping. On node 1 nothing passes.
pub fn ping_frames(invitation: &str, node: u32, nodes: u32) -> [Vec<u8>; 3] {
    let token = Invitation::parse(invitation).unwrap().token;
    let rails = (0..8)
        .map(|number| Rail {
            port: format!("mlx5_{number}:1"),
            addresses: Default::default(),
        })
        .collect();
    let offer = Offer {
        node: format!("gpu{node:05}"),
        local_tasks: 8,
        step_tasks: 8 * nodes,
        wait_ms: 60_000,
        rails,
    };
    let passage = if node == 1 {
        Passage::NoAnswer
    } else {
        Passage::Passes(4096)
    };
    let later = [FromNode::Ready, FromNode::Results(vec![[passage; 2]; 8])]
        .map(|message| wire::encode(token, &message).unwrap());
    let [ready, results] = later;
    [wire::encode(token, &offer).unwrap(), ready, results]
}

/// Reads one of srun's answers. Whether it has a FAIL.
pub fn is_ping_failure(invitation: &str, stream: &std::net::TcpStream) -> bool {
    let Frame::Whole(answer) = wire::receive(
        Invitation::parse(invitation).unwrap().token,
        stream,
        &mut Vec::new(),
    ) else {
        panic!("srun has not answered")
    };
    matches!(answer, FromSrun::Findings(findings) if findings.iter().any(|finding| finding.level.is_problem()))
}
