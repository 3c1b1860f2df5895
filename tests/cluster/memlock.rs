//! The locked-memory limit, against real registrations.

use crate::lab::{BOTH, Lab, N1, OVER_RXE, has_ucx_verbs};

fn limit_slurmd(lab: &Lab, nodes: &'static [&'static str], limits: &str) {
    let prlimit = "prlimit --pid $(pgrep -xo slurmd) --memlock";
    lab.change(
        nodes,
        &format!("{prlimit}={limits}"),
        &format!("{prlimit}=unlimited"),
    );
}

#[test]
fn a_small_limit_from_the_login_node_refuses_the_step_and_can_be_repaired() {
    let lab = Lab::take();
    let srun = |options: &str| {
        lab.run(&format!(
            "ulimit -l 8192; srun -N2 {options} /lab/register 64"
        ))
    };
    srun("--preflight=off")
        .fails()
        .says("ibv_reg_mr: Cannot allocate memory");
    let refused = srun("--preflight");
    refused.is_refused("memlock-low").never_says("ibv_reg_mr");

    srun("--preflight --preflight-fix")
        .succeeds()
        .says_times(2, "registered")
        .says_once("from 8 MiB to unlimited");
    lab.run("ulimit -l 8192; salloc -Q --preflight-fix sh -c 'srun /lab/register 64; srun /lab/register 64'")
        .says_times(2, "registered")
        .says_once("from 8 MiB to unlimited");
    lab.log("n2")
        .says("event=refused level=fail id=memlock-low");
}

#[test]
fn slurmds_own_limit_is_the_sites_to_mend() {
    let lab = Lab::take();
    limit_slurmd(&lab, N1, "65536");
    lab.run("srun -w n1 /lab/register 64")
        .fails()
        .says("ibv_reg_mr")
        .says("FAIL memlock-low");
    lab.run("srun -w n1 --preflight --preflight-fix /lab/register 64")
        .is_refused("memlock-low")
        .says("LimitMEMLOCK");
    lab.log("n1").says("owner=site");
    lab.as_root("n1", "slurm-preflight doctor")
        .says("slurmd may lock only 64 KiB");
}

#[test]
fn the_predicted_limit_is_what_the_program_gets() {
    let lab = Lab::take();
    let agrees = |before: &str, options: &str, mib: u32| {
        let run = lab.run(&format!(
            "{before}; srun -w n1 --preflight=report {options} bash -c 'echo got $(ulimit -l)'"
        ));
        run.says(&format!("tasks may lock {mib} MiB"))
            .says(&format!("got {}\n", mib * 1024));
    };
    limit_slurmd(&lab, N1, "33554432:67108864");
    agrees("ulimit -l 8192", "--propagate=NONE", 32);
    agrees("ulimit -l 8192", "", 8);
    agrees("ulimit -l 131072", "", 64);
    agrees("ulimit -l 16384", "--propagate=MEMLOCK", 16);
    agrees("ulimit -l 131072", "--propagate=MEMLOCK", 32);
    lab.reconfigure("echo PropagateResourceLimitsExcept=MEMLOCK >> slurm.conf");
    limit_slurmd(&lab, N1, "33554432:67108864");
    agrees("export SLURM_RLIMIT_MEMLOCK=8388608", "", 32);
}

#[test]
fn a_limit_that_the_job_can_live_with_is_not_refused() {
    let lab = Lab::take();
    lab.run("ulimit -l 65536; srun -N2 --preflight /lab/register 32")
        .succeeds()
        .says("WARN memlock-low")
        .says_times(2, "registered");
    lab.run("ulimit -l 8192; srun --preflight hostname")
        .is_left_alone();
    // As on a cluster that has only Ethernet.
    lab.change(
        BOTH,
        "rdma link delete rxe0",
        "rdma link add rxe0 type rxe netdev eth1; udevadm settle",
    );
    lab.run("ulimit -l 8192; srun -N2 --preflight hostname")
        .is_left_alone();
}

#[test]
fn mpich_on_ucx_needs_locked_memory_even_on_one_node() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    let srun = |limit: &str, mode: &str| {
        lab.run(&format!("ulimit -l {limit}; srun -N1 -n2 --mpi=pmi2 --preflight={mode} env UCX_UD_VERBS_ETH_DGID_CHECK=n /lab/ping-mpich"))
    };
    // UCX 1.18 aborts, and 1.13 limps on through hundreds of these.
    srun("8192", "off").says("Please set max locked memory");
    srun("8192", "strict").is_refused("memlock-low");
    lab.run(&format!(
        "{OVER_RXE} srun -N1 -n2 --mpi=pmi2 --preflight /lab/ping-mpich"
    ))
    .is_left_alone()
    .says("rank 1 of 2");
}
