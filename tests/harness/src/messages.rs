//! What a user's process can send to root or to srun once the checks are done.

use super::target::{Target, assert_is_text};
use cli::ping::messages::{Passage, Rail};
use cli::ping::ring::{Member, Ring};
use protocol::finding::{Finding, Id, Owner};
use protocol::policy::RequeueRequest;
use protocol::report::{self, hostlist};
use protocol::wire::{Kills, NodeEvent, Over};

pub(super) const TARGETS: &[Target] = &[
    Target {
        name: "requeue-request",
        run: request,
        seed: || {
            let request = RequeueRequest {
                id: Id::RdmaDenied,
                nodes: "n[1-3],gpu07".into(),
                is_a_shortage: false,
            };
            serde_json::to_vec(&request).unwrap()
        },
    },
    Target {
        name: "news",
        run: event,
        seed: || {
            let finding = Finding::fail(Id::OomKill, Owner::Job, "killed").cause("why");
            let kills = Kills {
                report: Some(finding.clone()),
                count: 2,
                outlook: Some("on".into()),
                ends_step: false,
            };
            let event = [
                ("n1", NodeEvent::Kills(kills.clone())),
                ("n2", NodeEvent::Kills(kills)),
                ("n1", NodeEvent::Finding(finding)),
                ("n2", NodeEvent::Remark("no answer".into())),
                (
                    "n2",
                    NodeEvent::Over(Over {
                        failed_tasks: 1,
                        ..Over::default()
                    }),
                ),
            ];
            serde_json::to_vec(&event).unwrap()
        },
    },
    Target {
        name: "ping-results",
        run: ping,
        seed: || {
            let rails = [Rail {
                port: "mlx5_0:1".into(),
                addresses: Default::default(),
            }];
            let results = [[Passage::Passes(4096), Passage::NoAnswer]];
            serde_json::to_vec(&["n1", "n2", "n3"].map(|node| (node, &rails, results))).unwrap()
        },
    },
];

fn request(input: &[u8]) {
    if let Ok(request) = serde_json::from_slice::<RequeueRequest>(input) {
        hostlist::expand(&request.nodes);
    }
}

fn event(input: &[u8]) {
    let (nodes, events): (Vec<String>, Vec<NodeEvent>) =
        serde_json::from_slice::<Vec<(String, NodeEvent)>>(input)
            .unwrap_or_default()
            .into_iter()
            .unzip();
    assert_is_text(&super::gate::printed_for(
        nodes.into_iter(),
        (0..).zip(events),
    ));
}

fn ping(input: &[u8]) {
    let Ok(nodes) = serde_json::from_slice::<Vec<(String, Vec<Rail>, Vec<[Passage; 2]>)>>(input)
    else {
        return;
    };
    let ring = Ring(
        nodes
            .into_iter()
            .map(|(node, rails, results)| Member {
                node,
                rails,
                results,
            })
            .collect(),
    );
    for place in (0..ring.0.len()).filter(|_| ring.0.len() >= 2) {
        ring.partners(place);
        ring.findings(place)
            .iter()
            .for_each(|finding| assert_is_text(&report::for_user(finding, "n1")));
    }
}
