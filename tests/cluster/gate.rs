//! One verdict for all nodes.

use crate::lab::{BOTH, Lab, N1, N2, Run};

pub const FIRST_ACT: &str = "/usr/bin/touch /tmp/alice.started";

pub fn nothing_started(lab: &Lab) {
    lab.admin(BOTH, "[ ! -e /tmp/alice.started ]");
}

#[test]
fn one_bad_node_starts_no_task_anywhere_however_the_step_is_launched() {
    let lab = Lab::take();
    lab.small_shm(N2, "size=64M");
    for launch in [
        format!("srun -N2 -n4 --preflight {FIRST_ACT}"),
        format!("srun -N2 --preflight --export=NONE {FIRST_ACT}"),
        format!("srun --preflight -w n1 {FIRST_ACT} : --preflight -w n2 {FIRST_ACT}"),
        format!("salloc -Q -N2 srun --preflight -N1 -w n1 {FIRST_ACT} : -N1 -w n2 {FIRST_ACT}"),
    ] {
        lab.run(&launch)
            .is_refused("shm-small on n2")
            .says_once("FAIL");
    }
    for tasks in ["-N2", "-N1 -n2 -w n2"] {
        lab.in_terminal(&format!("srun {tasks} --preflight --pty {FIRST_ACT}"), "")
            .is_refused("shm-small on n2");
    }
    lab.sbatch("-N2", &format!("srun --preflight {FIRST_ACT}"))
        .is_refused("shm-small on n2");
    nothing_started(&lab);
}

#[test]
fn the_others_wait_for_a_late_node_until_srun_gives_up() {
    let lab = Lab::take();
    lab.add_container_plugin();
    lab.small_shm(N2, "size=64M");
    lab.run(&format!("LAB_LATE=n2 srun -N2 --preflight {FIRST_ACT}"))
        .is_refused("shm-small on n2");
    nothing_started(&lab);
    lab.mend();
    lab.site_settings("gate_wait=1s");
    lab.run("LAB_LATE=n2 srun -N2 --preflight hostname")
        .succeeds()
        .says("within gate_wait")
        .says("n1\n")
        .says("n2\n");
}

#[test]
fn a_late_node_that_refuses_does_not_claim_that_nothing_started() {
    let lab = Lab::take();
    lab.add_container_plugin();
    lab.small_shm(N2, "size=64M");
    lab.site_settings("gate_wait=1s");
    // n2 is held back until n1's task has started.
    let task = "sh -c 'touch /tmp/alice.go.n1; exec sleep infinity'";
    lab.admin(N1, "touch /tmp/alice.go");
    in_background(
        &lab,
        &format!("srun -N2 --preflight --preflight-require=shm=100M {task}"),
    );
    lab.admin(N1, "await '[ -e /tmp/alice.go.n1 ]'");
    lab.admin(N2, "touch /tmp/alice.go");
    await_end(&lab)
        .exits(137)
        .says_once("is refused on n2 and is being ended")
        .never_says("was not started");
}

#[test]
fn a_fault_on_both_nodes_is_printed_once_and_logged_by_each() {
    let lab = Lab::take();
    lab.small_shm(BOTH, "size=64M");
    lab.run("srun -N2 -n16 -O --preflight true")
        .is_refused("shm-small on n[1-2]:")
        .says_once("FAIL")
        .says_once("was not started");
    lab.run("srun -N2 --preflight-require=shm=100M true")
        .succeeds()
        .says_once("FAIL shm-small on n[1-2]:");
    for node in BOTH {
        lab.log(node)
            .says_times(2, "event=finding")
            .says_once("event=refused");
    }
}

#[test]
fn a_port_that_is_down_on_one_node_is_found_without_a_requirement() {
    let lab = Lab::take();
    lab.add_port(N1, 1, "up");
    lab.add_port(N2, 1, "down");
    for program in ["hostname", "python3 -S -c pass", "--mpi=pmi2 -n2 /lab/farm"] {
        lab.run(&format!("srun -N2 --preflight {program}"))
            .succeeds()
            .says_once("WARN node-differs on n2");
    }
    lab.run(&format!("NCCL_DEBUG=WARN srun -N2 --preflight {FIRST_ACT}"))
        .is_refused("node-differs on n2")
        .says("rxe1:1")
        .says("--exclude=n2");
    nothing_started(&lab);
    lab.log("n2").says("id=node-differs");
    lab.run("NCCL_IB_HCA=rxe0 srun -N2 --preflight true")
        .is_left_alone();
    lab.run("srun --preflight -w n1 true : --preflight -w n2 true")
        .is_left_alone();
}

fn each_node_decides_for_itself(lab: &Lab, run: fn(&Lab, &str) -> Run) {
    run(lab, "srun -N2 --preflight hostname")
        .is_left_alone()
        .says("n1\n")
        .says("n2\n");
    lab.small_shm(N2, "size=64M");
    // srun prefers the SIGKILL of n1's task to the 78 of n2's.
    run(lab, "srun -N2 --preflight sleep infinity")
        .exits(137)
        .says("FAIL shm-small on n2")
        .says("Exited with exit code 78")
        .says_once("is refused on n2 and is being ended; tasks may already have started")
        .never_says("was not started");
    lab.mend();
}

/// On each node, the tasks are held back until /tmp/alice.go exists.
fn in_background(lab: &Lab, srun: &str) {
    lab.run(&format!(
        "(LAB_HOLD=/tmp/alice.go {srun}; echo $? > /tmp/alice.code) &>/tmp/alice.out &"
    ))
    .succeeds();
}

fn await_end(lab: &Lab) -> Run {
    lab.run("await '[ -s /tmp/alice.code ]'; cat /tmp/alice.out; exit $(cat /tmp/alice.code)")
}

/// Holds the tasks back until the gate's port is known, and blocked. It is srun's only IPv6 listener.
fn behind_a_firewall(lab: &Lab, srun: &str) -> Run {
    lab.admin(BOTH, "rm -f /tmp/alice.*");
    in_background(lab, srun);
    let rules = "table inet lab { chain in { type filter hook input priority 0; tcp dport $port counter drop; }; }";
    let find_port = r"await 'port=$(ss -H6ltnp | grep srun | grep -Po \\*:\\K[0-9]+)'";
    lab.change(
        N1,
        &format!("{find_port}; nft \"{rules}\""),
        "nft delete table inet lab",
    );
    lab.admin(BOTH, "touch /tmp/alice.go");
    let run = await_end(lab);
    lab.as_root("n1", "nft list table inet lab")
        .says("counter packets")
        .never_says("packets 0 ");
    lab.mend();
    run
}

#[test]
fn a_firewall_keeps_no_healthy_step_from_starting() {
    let lab = Lab::take();
    lab.add_container_plugin();
    each_node_decides_for_itself(&lab, behind_a_firewall);
}

#[test]
fn a_port_range_with_nothing_to_spare_is_left_to_srun() {
    let lab = Lab::take();
    lab.reconfigure("echo SrunPortRange=60001-60005 >> slurm.conf");
    each_node_decides_for_itself(&lab, Lab::run);
}

#[test]
fn without_the_gate_or_without_the_plugin_on_one_node_the_step_still_runs() {
    let lab = Lab::take();
    lab.site_settings("gate=off");
    each_node_decides_for_itself(&lab, Lab::run);
    lab.mend();
    lab.site_settings("gate_wait=1s");
    lab.edit_line(N2, "d");
    lab.run("SLURM_PREFLIGHT=strict srun -N2 hostname")
        .succeeds()
        .says("n1\n")
        .says("n2\n");
}

#[test]
fn nodes_that_refuse_without_the_gate_take_turns_to_call_slurmctld() {
    let lab = Lab::take();
    lab.site_settings("gate=off");
    let calls = || -> u32 {
        lab.admin(BOTH, "await '! pgrep -f \"slurmstepd: .[0-9]\"'");
        let count =
            r"sdiag | grep -m1 REQUEST_CANCEL_JOB_STEP | grep -Po 'count:\K[0-9]+' || echo 0";
        lab.as_root("n1", count).text.trim().parse().unwrap()
    };
    // The fault gives n2 the turn that it would have in a huge step.
    let srun = "PREFLIGHT_FAULT=many-nodes srun -N2 --preflight sleep infinity";
    lab.small_shm(N2, "size=64M");
    let before = calls();
    lab.run(srun).exits(137).says("is refused on n2");
    let for_one_node = calls() - before;
    assert!(for_one_node > 0);
    lab.small_shm(N1, "size=64M");
    lab.run(srun).fails().says("is refused on n1");
    assert_eq!(calls() - before, 2 * for_one_node);
}

#[test]
fn the_token_and_the_port_do_not_outlive_the_start() {
    let lab = Lab::take();
    lab.add_container_plugin();
    let task = "sh -c 'env; until [ -e /tmp/alice.over ]; do sleep 0.2; done'";
    in_background(&lab, &format!("srun -N2 --preflight {task}"));
    // The gate's is srun's only IPv6 listener.
    let port = "ss -H6ltnp | grep srun";
    lab.admin(N1, &format!("await '{port}'"));
    lab.admin(BOTH, "touch /tmp/alice.go");
    lab.admin(N1, &format!("await '! {port}'; pgrep -x srun"));
    lab.admin(BOTH, "touch /tmp/alice.over");
    await_end(&lab)
        .is_left_alone()
        .says_times(2, "SLURM_PROCID=")
        .never_says("SLURM_PREFLIGHT_");
}
