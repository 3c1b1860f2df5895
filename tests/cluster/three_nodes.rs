//! What takes a third node: telling which one is at fault.

use crate::lab::{Lab, N2};
use crate::ping::{ONLY_LARGE, PING, drop_roce, verbs_program_works};

#[test]
#[ignore = "needs a third guest: make test-three"]
fn the_node_that_drops_packets_is_named_and_a_real_program_fails_on_it() {
    let lab = Lab::take();
    lab.run(&format!("srun -N3 {PING} true")).is_left_alone();
    for which in ["", ONLY_LARGE] {
        drop_roce(&lab, N2, which);
        lab.run(&format!("srun -N3 {PING} true"))
            .is_refused("rdma-unreachable on n2:")
            .says_once("FAIL")
            .says("between n2 (rxe0:1) and its neighbours n1 (rxe0:1) and n3 (rxe0:1)")
            .says("--exclude=n2");
        assert!(!verbs_program_works(&lab));
        lab.mend();
    }
    lab.log("n2").says("id=rdma-unreachable").says("owner=node");
    lab.log("n1").never_says("rdma-unreachable");
}

#[test]
#[ignore = "needs a third guest: make test-three"]
fn a_job_on_two_nodes_is_requeued_once_without_the_bad_one() {
    let lab = Lab::take();
    lab.change(
        N2,
        "chmod 600 /dev/infiniband/uverbs0",
        "chmod 666 /dev/infiniband/uverbs0",
    );
    let script =
        "srun --preflight true; echo ran on $SLURM_JOB_NODELIST after $SLURM_RESTART_COUNT";
    lab.run(&format!(
        "sbatch -Q -o /tmp/alice.out -N2 --preflight-requeue --wrap '{script}'
        await '! squeue -h | grep -q .'; cat /tmp/alice.out"
    ))
    .succeeds()
    .says("this job was requeued (try 1), because n2 had the fault rdma-denied")
    .says("ran on n[1,3] after 1");
}

#[test]
#[ignore = "needs a third guest: make test-three"]
fn of_three_nodes_the_odd_one_is_named() {
    let lab = Lab::take();
    lab.add_port(&["n1", "n3"], 1, "up");
    lab.add_port(N2, 1, "up");
    lab.run("srun -N3 --preflight true").is_left_alone();
    lab.admin(N2, "ip link set d1 carrier off");
    lab.run("srun -N3 --preflight true")
        .says_once("node-differs on n2:")
        .says("--exclude=n2");
}
