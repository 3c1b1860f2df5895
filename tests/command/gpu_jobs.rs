//! PyTorch, jax and CuPy as people write them. `tests/oracles` has the real libraries.

use crate::launches::{STEP, srun, srun_on_gpus, with_mpi4py, with_torch};
use crate::parts::{POLLING, gpus};
use crate::pythons::site;
use crate::tree::Tree;

const TORCHRUN: &str = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint 10.1.0.1";

#[test]
fn a_wheel_that_is_too_new_for_the_driver_is_named_with_the_one_to_install() {
    let tree = with_torch();
    let site = site("usr");
    tree.file(&format!("{site}/jax_cuda13_plugin/x"), "")
        .file(&format!("{site}/cupy/x"), "")
        .file(&format!("{site}/cupy_cuda13x-14.0.dist-info/x"), "");
    let import = |variables: &str, name: &str| {
        tree.judge_on(
            1,
            &format!("{} {variables}", gpus(4)),
            &format!("--mode warn -- python3 -c 'import {name}'"),
        )
    };
    tree.torch_for_cuda("usr", 13)
        .driver_library("compat", "libcuda", "580.65.06");
    for (name, wheel) in [
        ("torch", "CUDA 12 (cu12"),
        ("jax", "jax[cuda12]"),
        ("cupy", "install cupy-cuda12x"),
    ] {
        import("", name).finds("WARN gpu-driver").says(wheel);
        import("LD_LIBRARY_PATH=/compat", name).is_clean();
    }
    import("", "numpy").is_clean();
    tree.torch_for_cuda("usr", 12);
    import("", "torch").is_clean();
}

#[test]
fn gpus_on_several_nodes_and_a_cuda_torch_are_evidence_of_nccl_unless_gloo_is_chosen() {
    let tree = with_torch();
    (0..4).for_each(|port| _ = tree.state(&format!("mlx5_{port}"), POLLING));
    let run = |launcher: &str, source: &str, arguments: &str| {
        srun_on_gpus(
            tree.verbs(&["mlx5"]).file("x.py", source),
            "",
            &format!("{launcher} /x.py {arguments}"),
        )
    };
    let quietly = |launcher, source| {
        tree.file("x.py", source).judge(
            &format!("{STEP} {}", gpus(4)),
            &format!("--mode warn -- {launcher} /x.py"),
        )
    };
    tree.verbs(&["mlx5"]);
    for (launcher, source) in [
        (TORCHRUN, "import trainer"),
        (
            TORCHRUN,
            "from accelerate import Accelerator\nAccelerator()",
        ),
        (
            "python3",
            "import torch\ndist.init_process_group()\ndist.new_group(\n  list(range(2)), backend='gloo')",
        ),
        ("python3", "import torch\ninit_device_mesh('cuda', (8,))"),
        ("python3", "import lightning as L\nL.Trainer(num_nodes=2)"),
        ("python3", "import deepspeed\ndeepspeed.initialize()"),
    ] {
        quietly(launcher, source).finds("FAIL rdma-port-down");
    }
    quietly(
        TORCHRUN,
        "import torch\ninit_process_group('gloo')\nnew_group([0])",
    )
    .is_clean();
    quietly("python3", "import accelerate").passes();
    run(
        TORCHRUN,
        "import torch\ninit_process_group(args.backend or 'nccl')",
        "--backend=gloo",
    )
    .never_finds("FAIL");
}

#[test]
fn a_wheel_is_judged_in_a_batch_script_without_srun() {
    let tree = with_torch();
    tree.torch_for_cuda("usr", 13)
        .script("job.sh", "#!/bin/bash\nnvidia-smi\npython3 /train.py\n");
    let batch = format!("SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=1 {}", gpus(4));
    tree.judge(&batch, "--mode warn -- /job.sh")
        .finds("WARN gpu-driver");
}

#[test]
fn one_task_that_names_nccl_may_never_start_it() {
    let tree = with_torch();
    tree.file(
        "x.py",
        "import torch\nif args.distributed:\n  init_process_group('nccl')",
    );
    let step = format!(
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 NCCL_SOCKET_IFNAME=gone0 {}",
        gpus(4)
    );
    tree.judge_on(1, &step, "--mode warn -- python3 /x.py")
        .never_finds("FAIL");
}

#[test]
fn nccl_without_a_gpu_is_warned_of_unless_there_is_another_way() {
    let tree = Tree::node();
    tree.interpreter("usr").torch_wheel("usr");
    let run = |backend: &str| {
        srun(
            tree.file(
                "x.py",
                format!("import torch\ninit_process_group({backend})"),
            ),
            "python3 /x.py",
        )
    };
    run("'nccl'").finds("WARN gpu-missing");
    run("'nccl' if gpus else 'gloo'").is_clean();
    tree.nvidia(1);
    run("'nccl'").is_clean();
}

#[test]
fn nodes_that_would_each_train_alone_or_share_a_rank_are_warned() {
    let tree = with_torch();
    tree.verbs(&["mlx5"])
        .file("two.yaml", "machine_rank: 0\r\nnum_machines: 2 # both\r\n");
    let accelerate = "accelerate launch --config_file /two.yaml";
    for doomed in [
        "torchrun --nproc-per-node 4 /train.py",
        "bash -c 'torchrun --node_rank=$SLURM_NODEID /train.py'",
        &format!("{accelerate} /train.py"),
    ] {
        srun_on_gpus(&tree, "", doomed).finds("WARN rendezvous");
    }
    tree.file("hf/accelerate/default_config.yaml", "num_machines: 1\n");
    srun_on_gpus(&tree, "HF_HOME=/hf", "accelerate launch /train.py")
        .finds("WARN rendezvous")
        .says("--num_machines");
    for healthy in [
        "torchrun /train.py --seed",
        "accelerate launch /train.py --seed",
        &format!("{accelerate} --machine_rank"),
    ] {
        srun_on_gpus(
            &tree,
            "",
            &format!("bash -c '{healthy} $SLURM_NODEID /train.py'"),
        )
        .is_clean();
    }
}

#[test]
fn an_interface_that_stays_on_the_node_is_warned_of() {
    let tree = with_torch();
    tree.verbs(&["mlx5"])
        .interface("docker0", 2, 2)
        .interface("eth0", 3, 3);
    srun_on_gpus(&tree, "", "python3 /train.py").is_clean();
    srun_on_gpus(&tree, "NCCL_SOCKET_IFNAME=^lo", "python3 /train.py")
        .finds("WARN net-interface")
        .says("==eth0");
}

#[test]
fn environments_and_wrappers_are_followed_or_the_report_says_where_it_stopped() {
    let tree = with_mpi4py();
    tree.venv(".venv")
        .mpi4py(".venv")
        .interpreter("mamba/envs/sim")
        .mpi4py("mamba/envs/sim");
    tree.file(
        ".venv/bin/activate",
        "VIRTUAL_ENV=/.venv\nexport VIRTUAL_ENV\nexport PATH\n",
    );
    let sourced = "bash -c 'source /.venv/bin/activate; python /x.py'";
    for command in [
        sourced,
        "env MAMBA_ROOT_PREFIX=/mamba micromamba run -n sim python /x.py",
        "uv run --directory / -m x",
        "nsys profile -t cuda --stats=true -o out python3 /x.py",
    ] {
        srun(&tree, command).finds("FAIL mpi-bootstrap");
    }
    srun(
        tree.file(".venv/bin/activate", "export PATH\nmodule load mpi\n"),
        sourced,
    )
    .passes();
    srun(
        tree.executable("usr/bin/tracer", &[]),
        "tracer -v python3 /x.py",
    )
    .says("the checks stopped there");
    let tree = with_torch();
    for options in ["--new-switch --nnodes 2", "--nnodes 2 --new-switch"] {
        let command =
            format!("torchrun --rdzv-backend c10d --rdzv-endpoint 10.1.0.1 {options} /train.py");
        srun_on_gpus(tree.verbs(&["mlx5"]), "", &command)
            .is_clean()
            .says("train.py loads NCCL");
    }
}
