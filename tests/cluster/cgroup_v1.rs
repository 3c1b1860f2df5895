//! Guests that were booted with cgroup v1.

use crate::lab::Lab;

#[test]
#[ignore = "needs guests on cgroup v1: make test-all"]
fn the_checks_work_and_the_watcher_says_that_it_is_off() {
    let lab = Lab::take();
    lab.run("srun -N2 --preflight true").is_left_alone();
    lab.log("n1")
        .says("the OOM watcher is off")
        .says("cgroup v1");
    lab.run("srun --mem=200M --preflight --preflight-require=shm=1G true")
        .is_refused("shm-over-memory");
    lab.run("srun --oom-kill-step true")
        .succeeds()
        .says("WARN oom-unwatched");
    lab.sbatch(
        "-w n1 --mem=64M --oom-requeue=1G --preflight-usage",
        "srun true",
    )
    .says_once("--oom-requeue has no effect, --preflight-usage has no effect");
    assert_eq!(
        lab.run("srun --mem=200M slurm-preflight limits --format json")
            .json()["memory"]["limit"],
        200 << 20
    );
    lab.as_root("n1", "slurm-preflight doctor")
        .says("the node uses cgroup v1");
}
