//! What an admin can find out, and send, when a verdict looks wrong.

use crate::lab::{Lab, N1, Run, release};
use assert_cmd::cargo::CommandCargoExt;
use std::process::Command;

#[test]
fn a_tree_that_was_saved_in_a_step_gives_the_same_findings_elsewhere() {
    let lab = Lab::take();
    lab.small_shm(N1, "size=64M");
    lab.add_port(N1, 1, "down");
    let check = "slurm-preflight check --nodes 2 --format json --require gpus=2 --save /tmp/alice.saved -- /lab/ping-mpich private-word";
    let there = lab.run(&format!(
        "ulimit -l 8192; TOKEN=private-word NCCL_DEBUG=INFO UCX_NET_DEVICES=rxe1:1 srun -w n1 --gres=gpu:1 --preflight=off {check} 2>/dev/null"
    ));
    // Slurm 26.05 names the cgroup after the job's SLUID.
    let jobs_cgroup = if release() == "26.05" {
        "slurmstepd.scope/s"
    } else {
        "slurmstepd.scope/job_"
    };
    there
        .says("memlock-low")
        .says("rdma-port-down")
        .says("shm-small")
        .says("MPICH")
        .says("2 GPUs required")
        .says(jobs_cgroup);

    let dir = tempfile::tempdir().unwrap();
    let fetch = format!(
        "ssh -F {} root@n1 tar -c -C /tmp/alice.saved . | tar -x; grep -r private-word",
        lab.ssh_config().display()
    );
    Run::of(
        Command::new("sh").args(["-c", &fetch]).current_dir(&dir),
        &fetch,
    )
    .exits(1);
    let mut replay = Command::cargo_bin("slurm-preflight").unwrap();
    let here = Run::of(
        replay
            .args(["check", "--format=json", "--root"])
            .arg(dir.path()),
        "check --root",
    );
    assert_eq!(here.exits(78).json(), there.json());
}

#[test]
fn debug_lines_say_why_something_was_left_out() {
    let lab = Lab::take();
    let left_out = "the fabric is not read";
    lab.run("srun -N2 -vv hostname")
        .says(&format!("preflight: debug on n2: {left_out}"));
    lab.log("n2").never_says("preflight");
    lab.run("slurm-preflight check -v")
        .says("reading /sys/class/infiniband/rxe0/ports/1/state");
    lab.reconfigure("echo SlurmdDebug=debug >> slurm.conf");
    lab.run("srun -N2 hostname").is_left_alone();
    lab.log("n2").says(&format!("preflight: {left_out}"));
}
