//! A fault counts only for a job that it would harm.

use crate::lab::{BOTH, Lab};

#[test]
fn a_plain_program_hears_nothing_whatever_its_variables() {
    let lab = Lab::take();
    let variables = "ulimit -l 8192; NCCL_DEBUG=INFO OMP_NUM_THREADS=8 NCCL_SOCKET_IFNAME=ib9";
    lab.run(&format!("{variables} srun -N2 hostname"))
        .is_left_alone();
    lab.run("OMP_NUM_THREADS=8 srun python3 -c 'print(1)'")
        .is_left_alone();
    lab.run(&format!("{variables} srun -N2 python3 -S -c pass"))
        .succeeds()
        .says("WARN memlock-low")
        .never_says("FAIL");
    lab.run(&format!("{variables} srun -N2 --preflight hostname"))
        .is_refused("memlock-low")
        .says("FAIL net-interface");
}

#[test]
fn a_sites_strict_default_refuses_only_on_evidence() {
    let lab = Lab::take();
    lab.site_settings("default=strict");
    lab.run("ulimit -l 8192; srun -N2 /lab/register 64")
        .is_refused("memlock-low");
    lab.run("ulimit -l 8192; SLURM_PREFLIGHT=strict srun -N2 mkdir -p /tmp/alice.dir")
        .is_refused("memlock-low");
    lab.small_shm(BOTH, "size=64M");
    lab.run("ulimit -l 8192; srun -N2 mkdir -p /tmp/alice.dir")
        .is_left_alone();
}

#[test]
fn gpu_variables_from_the_submitting_step_are_no_allocation() {
    let lab = Lab::take();
    let inherited = "--export=ALL,SLURM_STEP_GPUS=0,SLURM_JOB_GPUS=0,CUDA_VISIBLE_DEVICES=0";
    lab.sbatch(
        &format!("--preflight {inherited}"),
        "srun printenv SLURM_JOB_GPUS",
    )
    .is_left_alone()
    .says("0\n");
}
