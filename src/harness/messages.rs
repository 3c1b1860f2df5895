//! What a user's process can send to root or to srun once the checks are done.

use super::target::{Target, assert_is_text};
use crate::finding::{Finding, Id, Owner};
use crate::gate::account::Account;
use crate::gate::ending::JobFate;
use crate::gate::ping::messages::{Passage, Rail};
use crate::gate::ping::ring::{Member, Ring};
use crate::gate::wire::{Kills, News, Over};
use crate::report::{self, hostlist};
use crate::watch::questions::{Question, Wish};
use std::time::{Duration, Instant};

pub(super) const TARGETS: &[Target] = &[
    Target {
        name: "requeue-request",
        run: request,
        seed: || {
            let wish = Wish { id: Id::RdmaDenied, nodes: "n[1-3],gpu07".into(), is_a_shortage: false };
            serde_json::to_vec(&Question::Requeue(wish)).unwrap()
        },
    },
    Target {
        name: "news",
        run: news,
        seed: || {
            let finding = Finding::fail(Id::OomKill, Owner::Job, "killed").cause("why");
            let kills = Kills {
                report: Some(finding.clone()),
                count: 2,
                outlook: Some("on".into()),
                ends_step: false,
            };
            let news = [
                ("n1", News::Kills(kills.clone())),
                ("n2", News::Kills(kills)),
                ("n1", News::Finding(finding)),
                ("n2", News::Setback("no answer".into())),
                ("n2", News::Over(Over { failed_tasks: 1, ..Over::default() })),
            ];
            serde_json::to_vec(&news).unwrap()
        },
    },
    Target {
        name: "ping-results",
        run: ping,
        seed: || {
            let rails = [Rail { port: "mlx5_0:1".into(), addresses: Default::default() }];
            let results = [[Passage::Passes(4096), Passage::NoAnswer]];
            serde_json::to_vec(&["n1", "n2", "n3"].map(|node| (node, &rails, results))).unwrap()
        },
    },
];

fn request(input: &[u8]) {
    if let Ok(Question::Requeue(wish)) = serde_json::from_slice(input) {
        hostlist::expand(&wish.nodes);
    }
}

fn news(input: &[u8]) {
    let mut account = Account::new("step 1.0", Duration::from_secs(1), Box::new(JobFate::default));
    for (node, news) in serde_json::from_slice::<Vec<(String, News)>>(input).unwrap_or_default() {
        account.add(&node, news, Instant::now());
    }
    assert_is_text(&account.close());
}

fn ping(input: &[u8]) {
    let Ok(nodes) = serde_json::from_slice::<Vec<(String, Vec<Rail>, Vec<[Passage; 2]>)>>(input) else {
        return;
    };
    let ring =
        Ring(nodes.into_iter().map(|(node, rails, results)| Member { node, rails, results }).collect());
    for place in (0..ring.0.len()).filter(|_| ring.0.len() >= 2) {
        ring.partners(place);
        ring.findings(place).iter().for_each(|finding| assert_is_text(&report::for_user(finding, "n1")));
    }
}
