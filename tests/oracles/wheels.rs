//! Real torch against real builds of libcuda, and Intel MPI under mpi4py.

use crate::run::Run;
use crate::{file_in, installed, isolated};

/// A loaded kernel module, and plain files for the devices of a job with one GPU.
const ONE_GPU: &str = "mount -t tmpfs made-up /sys/module; mkdir /sys/module/nvidia; echo 575.57.08 > /sys/module/nvidia/version
    mkdir dev; touch dev/{null,urandom,nvidia0,nvidiactl,nvidia-uvm}; mkdir dev/shm
    for name in null urandom shm; do mount --bind /dev/$name dev/$name; done; mount --rbind dev /dev
    export SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE=1 CUDA_VISIBLE_DEVICES=0";

fn in_new_directory(script: &str) -> Run {
    isolated(tempfile::tempdir().unwrap().path(), script)
}

/// Python runs `code`, and then has itself checked.
fn checked_while_it_runs(venv: &str, code: &str) -> String {
    let check = "import os; os.system(f\"$preflight check --pid {os.getpid()}\")";
    format!(
        "{}/bin/python -c '{code}; {check}'",
        installed(venv).display()
    )
}

#[test]
fn we_warn_of_the_driver_exactly_if_torch_finds_it_too_old() {
    let python = installed("torch").join("bin/python").display().to_string();
    for (version, is_too_old) in [("575.57.08", true), ("590.48.01", false)] {
        let library = file_in(&installed(&format!("libcuda-{version}")), "**/libcuda.so.1");
        let node = format!(
            "{ONE_GPU}; export LD_LIBRARY_PATH={}",
            library.parent().unwrap().display()
        );
        let real = in_new_directory(&format!(
            "{node}; {python} -c 'import torch; torch.cuda.init()'"
        ));
        real.expect(
            real.text.contains("is too old") == is_too_old,
            "torch's own verdict",
        );
        let before = format!("$preflight check --mode warn -- {python} -c 'import torch'");
        for check in [before, checked_while_it_runs("torch", "import torch")] {
            in_new_directory(&format!("{node}; {check}"))
                .says_times(is_too_old.into(), "torch is built for CUDA 13");
        }
    }
}

#[test]
fn a_stale_interface_for_nccl_is_nothing_to_a_process_on_gloo() {
    let gloo = "import torch.distributed as d; d.init_process_group(\"gloo\", rank=0, world_size=1, store=d.HashStore())";
    in_new_directory(&format!(
        "GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=ib9 {}",
        checked_while_it_runs("torch", gloo)
    ))
    .says("cgroup")
    .never_says("NCCL will not start");
}

#[test]
fn intel_mpi_that_runs_alone_under_mpi4py_is_found() {
    let alone = checked_while_it_runs(
        "intel-mpi",
        "from mpi4py import MPI; print(\"size\", MPI.COMM_WORLD.size)",
    );
    in_new_directory(&format!("SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2 {alone}"))
        .says("size 1")
        .says("FAIL    mpi-bootstrap")
        .says("Intel MPI");
}
