//! The need `ping`, against real packets that are really dropped.

use crate::lab::{Lab, N2, STOP};

pub const PING: &str = "--preflight --preflight-require=ping";
/// As a switch with too small an MTU does.
pub const ONLY_LARGE: &str = "match u16 0x0400 0xfc00 at 2";

pub fn drop_roce(lab: &Lab, nodes: &'static [&'static str], which: &str) {
    let roce = "protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff";
    let drop = format!(
        "tc qdisc add dev eth1 ingress; tc filter add dev eth1 ingress {roce} {which} action drop"
    );
    lab.change(nodes, &drop, "tc qdisc delete dev eth1 ingress");
}

/// Whether libibverbs' own test program gets its messages from n1 to n2 and back, or keeps sending them for nothing.
pub fn verbs_program_works(lab: &Lab) -> bool {
    let ranks = format!(
        "[ $SLURM_PROCID = 1 ] && exec ibv_rc_pingpong -g 1 -n 2
        retries() {{ cat /sys/class/infiniband/rxe0/ports/1/hw_counters/completer_retry_err; }}
        before=$(retries); : > {STOP}
        until ibv_rc_pingpong -g 1 -n 2 n2 > {STOP} 2>&1; do sleep 0.2; done &
        until grep -q iters {STOP}; do [ $(retries) -lt $((before + 6)) ] || exit 9; sleep 0.2; done"
    );
    let run = lab.run(&format!("srun -w n1,n2 -N2 -K --preflight sh -c '{ranks}'"));
    run.expect(
        run.code == 0 || run.text.contains("exit code 9"),
        "success or retries",
    )
    .code
        == 0
}

#[test]
fn a_healthy_fabric_prints_nothing_and_the_report_says_what_passed() {
    let lab = Lab::take();
    lab.run(&format!("srun -N2 -n4 {PING} true"))
        .is_left_alone();
    let report = |options: &str| {
        lab.run(&format!(
            "srun {options} --preflight=report --preflight-require=ping true"
        ))
    };
    report("-N2").says_once("OK rdma on n[1-2]: RDMA packets of 1024 bytes pass");
    report("-N1")
        .succeeds()
        .says("SKIP rdma")
        .says("no ping was sent: this step has only one node");
    assert!(verbs_program_works(&lab));
    lab.site_settings("gate=off");
    lab.run(&format!("srun -N2 {PING} true"))
        .succeeds()
        .says("UNKNOWN rdma-unreachable")
        .says("srun is not listening");
}

#[test]
fn dropped_packets_are_refused_and_of_two_nodes_neither_is_blamed() {
    let lab = Lab::take();
    for (which, cause) in [
        ("", "small packets do not pass either"),
        (ONLY_LARGE, "small packets pass, so the MTU"),
    ] {
        drop_roce(&lab, N2, which);
        assert!(!verbs_program_works(&lab));
        lab.run(&format!("srun -N2 {PING} true"))
            .is_refused("rdma-unreachable on n[1-2]")
            .says_once("no answer between n1 (rxe0:1) and n2 (rxe0:1)")
            .says(cause);
        lab.mend();
    }
    lab.log("n2").says("owner=site").never_says("owner=node");
}

#[test]
fn a_node_that_cannot_ping_holds_nobody_up() {
    let lab = Lab::take();
    lab.hide(N2, "/etc/libibverbs.d");
    lab.run(&format!("srun -N2 {PING} echo job-ran"))
        .succeeds()
        .says_times(2, "job-ran")
        .says("UNKNOWN rdma-unreachable")
        .says("no ping was sent");
}
