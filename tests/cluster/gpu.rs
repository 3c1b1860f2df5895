//! GPU device nodes under Slurm's real device cgroup. There is no driver behind them.

use crate::lab::{Lab, N1};

#[test]
fn other_jobs_gpus_are_denied_and_that_is_healthy() {
    let lab = Lab::take();
    lab.run("srun --gres=gpu:1 --preflight sh -c 'cat /dev/nvidia1 || true'")
        .is_left_alone()
        .says("not permitted");
    lab.run("srun --gres=gpu:1 --preflight --preflight-require=gpus=2 true")
        .is_refused("gpu-missing")
        .says("--gpus-per-node=2");
}

#[test]
fn an_allocated_gpu_that_cannot_be_opened_is_refused() {
    let lab = Lab::take();
    lab.change(N1, "chmod 600 /dev/nvidia1", "chmod 666 /dev/nvidia1");
    lab.run("srun -w n1 --gres=gpu:2 --preflight true")
        .is_refused("gpu-missing")
        .says("/dev/nvidia1 has mode 600");
}

#[test]
fn nccl_tasks_that_are_shut_in_with_one_gpu_are_warned() {
    let lab = Lab::take();
    lab.run("NCCL_DEBUG=WARN srun -N1 -n2 --gpus-per-task=1 --preflight true")
        .succeeds()
        .says_once("WARN gpu-isolated");
    lab.run("NCCL_DEBUG=WARN srun -N1 -n2 --gpus-per-node=2 --preflight true")
        .is_left_alone();
}
