use super::*;
use protocol::finding::{Finding, Id, Owner};
use protocol::report::fields;
use protocol::wire::{Blame, Invitation};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use sys::srun_client as client;

struct Step {
    srun: Mutex<Option<(io::PipeWriter, JoinHandle<()>)>>,
    invitation: Invitation,
    printed: Arc<Mutex<String>>,
    nodes: u32,
}

const START: Option<Reply> = Some(Reply::Verdict {
    refused: false,
    is_unanimous: true,
    differences: Vec::new(),
    blame: None,
});
const REFUSED: Option<Reply> = Some(Reply::Verdict {
    refused: true,
    is_unanimous: true,
    differences: Vec::new(),
    blame: Some(Blame::LeftToAnother),
});

impl Step {
    fn new(nodes: u32, descriptors: usize) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let invitation = Invitation {
            port: listener.local_addr().unwrap().port(),
            token: Token([7; 16]),
        };
        let printed = Arc::new(Mutex::new(String::new()));
        let sink = Arc::clone(&printed);
        let print = Box::new(move |text: &str| sink.lock().unwrap().push_str(text));
        let settings = Settings {
            token: invitation.token,
            step: protocol::report::StepName::plain(7, 0),
            descriptors,
            local_ranks: None,
            is_under_open_mpi: false,
        };
        let outside = Srun {
            print,
            ask_fate: Box::new(Default::default),
            pass_on: Box::new(drop),
            tell_of_a_requeue: Box::new(drop),
        };
        let (inside, srun) = io::pipe().unwrap();
        let server =
            thread::spawn(move || serve(listener, settings, outside, inside.as_fd()).unwrap());
        Self {
            srun: Mutex::new(Some((srun, server))),
            invitation,
            printed,
            nodes,
        }
    }

    /// As when srun ends.
    fn stop(&self) {
        if let Some((srun, server)) = self.srun.lock().unwrap().take() {
            drop(srun);
            server.join().unwrap();
        }
    }

    fn report(&self, node: u32, wait_ms: Option<u64>, fault: Option<&str>) -> NodeReport {
        NodeReport {
            node: format!("gpu{node:02}"),
            component: 0,
            local_tasks: 8,
            step_tasks: 8 * self.nodes,
            wait_ms,
            shows_differences: true,
            user_may_skip: true,
            findings: fault
                .iter()
                .map(|message| Finding::fail(Id::ShmSmall, Owner::Node, *message))
                .collect(),
            refuses_for: fault
                .and(wait_ms)
                .map(|_| Id::ShmSmall)
                .into_iter()
                .collect(),
            fabric: None,
            stays: false,
            is_at_fault: fault.is_some(),
        }
    }

    fn node(
        &self,
        node: u32,
        wait_ms: Option<u64>,
        fault: Option<&str>,
    ) -> JoinHandle<Option<Reply>> {
        let (invitation, report) = (self.invitation, self.report(node, wait_ms, fault));
        thread::spawn(move || {
            client::report(Ipv4Addr::LOCALHOST.into(), invitation, &report).map(|(reply, _)| reply)
        })
    }

    fn connect(&self) -> TcpStream {
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.invitation.port)).unwrap()
    }

    fn printed(self) -> String {
        self.stop();
        self.printed.lock().unwrap().clone()
    }
}

const LONG: Option<u64> = Some(60_000);

#[test]
fn one_fault_on_many_nodes_is_printed_once_and_refuses_all() {
    let step = Step::new(4, 100);
    let nodes = [
        step.node(1, LONG, Some("has 1 MiB free")),
        step.node(2, LONG, Some("has 900 KiB free")),
        step.node(3, LONG, None),
        step.node(4, LONG, Some("has 1 MiB free")),
    ];
    let replies = nodes.map(|node| node.join().unwrap());
    assert!(matches!(
        replies[0],
        Some(Reply::Verdict { refused: true, is_unanimous: true, blame: Some(Blame::Nodes(ref nodes)), .. }) if nodes == "gpu[01-02,04]"));
    assert_eq!(replies[1..], [REFUSED; 3]);
    let printed = step.printed();
    assert_eq!(
        fields::removed_from(&printed).lines().count(),
        2,
        "{printed}"
    );
    assert!(
        printed.starts_with("preflight: FAIL shm-small on gpu[01-02,04]: has")
            && printed.contains("step 7.0 was not started")
    );
}

#[test]
fn strangers_garbage_and_slow_senders_change_nothing() {
    let step = Step::new(2, 16);
    let _silent: Vec<_> = (0..100).map(|_| step.connect()).collect();
    let lie = step.report(9, LONG, Some("forged"));
    let mut other_version = wire::encode(step.invitation.token, &lie).unwrap();
    other_version[7] ^= 1;
    let frames = [
        b"GET / HTTP/1.0\r\n\r\n".repeat(9),
        wire::encode(Token([8; 16]), &lie).unwrap(),
        other_version,
        b"PFG".to_vec(),
    ];
    let _talkers = frames.map(|frame| {
        let mut stream = step.connect();
        let _ = stream.write_all(&frame);
        stream
    });
    assert_eq!(
        [step.node(1, LONG, None), step.node(2, LONG, None)].map(|node| node.join().unwrap()),
        [START; 2]
    );
    assert_eq!(step.printed(), "");
}

#[test]
fn a_node_that_never_reports_is_given_up_and_a_late_fault_is_still_printed() {
    let step = Step::new(2, 100);
    assert_eq!(
        step.node(1, Some(1), None).join().unwrap(),
        Some(Reply::Verdict {
            refused: false,
            is_unanimous: false,
            differences: Vec::new(),
            blame: None
        })
    );
    assert_eq!(
        step.node(2, LONG, Some("late")).join().unwrap(),
        Some(Reply::Noted)
    );
    let printed = step.printed();
    assert!(
        printed.contains("no report came from the nodes of 8 tasks")
            && printed.contains("on gpu02: late"),
        "{printed}"
    );
    assert_eq!(
        printed
            .matches("step 7.0 is refused on gpu02 and is being ended")
            .count(),
        1,
        "{printed}"
    );
    assert!(!printed.contains("was not started"), "{printed}");
}

#[test]
fn a_refusal_does_not_speak_for_a_node_that_was_not_heard() {
    let step = Step::new(2, 100);
    step.node(1, Some(1), Some("small")).join().unwrap();
    let printed = step.printed();
    assert!(
        printed.contains("refused on gpu01") && printed.contains("may already have started"),
        "{printed}"
    );
}

#[test]
fn a_node_that_dies_after_its_report_holds_nobody_up() {
    let step = Step::new(2, 100);
    step.connect()
        .write_all(&wire::encode(step.invitation.token, &step.report(1, LONG, None)).unwrap())
        .unwrap();
    assert_eq!(step.node(2, LONG, None).join().unwrap(), START);
}

#[test]
fn without_strict_nobody_waits_and_no_finding_is_lost() {
    let step = Step::new(3, 100);
    let mut stream = step.connect();
    stream
        .write_all(
            &wire::encode(step.invitation.token, &step.report(1, None, Some("small"))).unwrap(),
        )
        .unwrap();
    assert_eq!(
        wire::receive(step.invitation.token, &stream, &mut Vec::new()),
        Frame::Whole(Reply::Noted)
    );
    assert_eq!(
        step.printed(),
        "preflight: FAIL shm-small on gpu01: small\n\
         preflight: event=finding job=7 step=0 level=fail id=shm-small owner=node node=gpu01\n"
    );
}

#[test]
fn nodes_beyond_sruns_descriptors_decide_for_themselves() {
    let step = Step::new(20, 16);
    let streams: Vec<_> = (0..20)
        .map(|node| {
            let mut stream = step.connect();
            stream
                .write_all(
                    &wire::encode(step.invitation.token, &step.report(node, LONG, None)).unwrap(),
                )
                .unwrap();
            stream
        })
        .collect();
    let replies = streams
        .iter()
        .map(|stream| wire::receive(step.invitation.token, stream, &mut Vec::new()));
    assert_eq!(
        replies
            .filter(|reply| *reply == Frame::Whole(Reply::Noted))
            .count(),
        6
    );
}
