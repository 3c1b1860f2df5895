//! Launches in which the program that matters is not the first word.

use crate::parts::{ACTIVE, gpus};
use crate::pythons::{TRAIN, site};
use crate::run::Run;
use crate::tree::Tree;

pub const STEP: &str =
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_JOB_NUM_NODES=2 SLURM_STEP_NUM_TASKS=2";

pub fn with_mpi4py() -> Tree {
    let tree = Tree::node();
    tree.open_mpi_app(&[])
        .interpreter("usr")
        .mpi4py("usr")
        .file("x.py", "from mpi4py import MPI\n");
    tree
}

pub fn with_torch() -> Tree {
    let tree = Tree::node();
    tree.infiniband(0..4, ACTIVE)
        .nvidia(4)
        .interpreter("usr")
        .torch_wheel("usr")
        .file("train.py", TRAIN);
    tree
}

/// With no `--mpi`, so an MPI program would run as two copies of rank 0.
pub fn srun(tree: &Tree, command: &str) -> Run {
    tree.judge(STEP, &format!("-- {command}"))
}

pub fn srun_on_gpus(tree: &Tree, variables: &str, command: &str) -> Run {
    tree.judge(
        &format!("{STEP} {} {variables}", gpus(4)),
        &format!("-- {command}"),
    )
}

#[test]
fn mpi4py_is_seen_however_python_is_started() {
    let tree = with_mpi4py();
    tree.venv("project/.venv")
        .mpi4py("project/.venv")
        .interpreter("conda")
        .mpi4py("conda");
    tree.file("project/x.py", "import solver.core\n")
        .file("project/solver/core.py", "import mpi4py.MPI\n");
    tree.script(
        "usr/bin/solve",
        "#!/usr/bin/python3\nfrom installed.cli import main\n",
    );
    tree.file(
        &format!("{}/installed/cli.py", site("usr")),
        "from mpi4py import MPI\n",
    );
    tree.file(
        "main.py",
        "Model(initialize=False)\nif __name__ == '__main__':\n\n  import mpi4py.MPI\n",
    );
    tree.file(
        "saved.py",
        "\u{feff}import os\r\n# note\rfrom mpi4py import MPI\r\n",
    );
    for command in [
        "python3 -u /x.py",
        "python3 /saved.py",
        "python3 -c 'from mpi4py import MPI'",
        "python3 -m installed.cli",
        "python3 -m mpi4py /x.py",
        "python3 -m mpi4py.bench helloworld",
        "python3 /main.py",
        "bash -c 'time A=1 python3 /x.py'",
        "solve",
        "/project/.venv/bin/python /project/x.py",
        "/conda/bin/python /x.py",
        "uv run --directory /project x.py",
        "timeout 1h env A=1 python3 /x.py",
    ] {
        srun(&tree, command).finds("FAIL mpi-bootstrap");
    }
}

#[test]
fn an_mpi4py_that_may_never_start_is_not_refused() {
    let tree = with_mpi4py();
    for idle in [
        "import numpy",
        "import mpi4py\nmpi4py.rc.initialize = False\nfrom mpi4py import MPI",
        "'''\nfrom mpi4py import MPI\n'''\n# import mpi4py.MPI",
    ] {
        srun(tree.file("x.py", idle), "python3 /x.py").is_clean();
    }
    for perhaps in [
        "def run():\n    from mpi4py import MPI",
        "if wanted:\n    from mpi4py import MPI",
    ] {
        srun(tree.file("x.py", perhaps), "python3 /x.py").passes();
    }
    // The venv does not see the system's packages.
    srun(tree.venv("venv"), "/venv/bin/python -c 'import mpi4py.MPI'").is_clean();
}

#[test]
fn a_shell_weakens_the_evidence_only_by_what_it_may_change() {
    let tree = with_mpi4py();
    tree.script(
        "wrapper",
        "#!/bin/bash\nset -e\nexport A=1\ncd /bin\nexec \"$@\" 2>&1\n",
    );
    for command in [
        "bash -c 'cd /bin && exec ./app in.dat'",
        "sh -c '/bin/app | tee log'",
        "/wrapper ./app",
    ] {
        srun(&tree, command).finds("FAIL mpi-bootstrap");
    }
    for before in [
        ". ./setup.sh;",
        "module load mpi;",
        "eval $(setup);",
        "[ $SLURM_PROCID = 0 ] &&",
    ] {
        srun(&tree, &format!("bash -c '{before} /bin/app'")).passes();
    }
    srun(&tree, "bash -c 'function usage { exit 1; }; /bin/app'").finds("FAIL mpi-bootstrap");
    srun(&tree, "bash -c '[ $SLURM_PROCID = 0 ] || exit; /bin/app'").passes();
    srun(&tree, "bash -c 'echo /bin/app'").is_clean();
}

#[test]
fn a_wrappers_own_variables_are_the_ones_that_are_judged() {
    let tree = with_torch();
    tree.verbs(&["mlx5"]);
    let python = |before: &str| format!("bash -c '{before} python3 /train.py'");
    srun_on_gpus(&tree, "", &python("export NCCL_SOCKET_IFNAME=bond0;")).finds("FAIL");
    srun_on_gpus(&tree, "", &python("NCCL_SOCKET_IFNAME=bond0;")).is_clean();
    for repair in [
        "NCCL_SOCKET_IFNAME=eth0",
        "unset NCCL_SOCKET_IFNAME;",
        "export NCCL_SOCKET_IFNAME=$(pick);",
    ] {
        srun_on_gpus(&tree, "NCCL_SOCKET_IFNAME=bond0", &python(repair)).is_clean();
    }
}

#[test]
fn torch_and_jax_need_libibverbs() {
    let tree = with_torch();
    tree.file("fit.py", "import jax\njax.distributed.initialize()\n");
    for script in ["/train.py", "/fit.py"] {
        srun_on_gpus(&tree, "", &format!("python3 {script}")).finds("FAIL rdma-library");
    }
    srun_on_gpus(&tree, "", "python3 -c 'import torch'")
        .passes()
        .finds("WARN rdma-library");
    srun_on_gpus(&tree, "", "torchrun --standalone /train.py").is_clean();
    srun_on_gpus(tree.verbs(&["mlx5"]), "", "python3 /train.py").is_clean();
    tree.check(&gpus(4), "-- /usr/bin/python3 /train.py")
        .says("train.py loads NCCL from")
        .says("nvidia/nccl/lib/libnccl.so.2");
}

#[test]
fn launchers_whose_nodes_cannot_meet_are_refused() {
    let tree = with_torch();
    tree.verbs(&["mlx5"]);
    let c10d = "torchrun --nnodes 2 --nproc_per_node 4 --rdzv_backend c10d --rdzv_endpoint";
    let accelerate = "accelerate launch --num_machines 2 --main_process_ip 10.1.0.1 --machine_rank";
    for doomed in [
        &format!("{c10d} 127.0.1.1:29500 /train.py"),
        &format!("{c10d} 'n[1-2]:29500' /train.py"),
        "torchrun --rdzv_backend c10d --rdzv_endpoint n1 /train.py",
        "torchrun --nnodes=2 --node_rank=0 --master_addr=10.1.0.1 /train.py",
        "python3 -m torch.distributed.run --nnodes=4 --rdzv-backend=c10d --rdzv-endpoint=n1 /train.py",
        &format!("{accelerate} 0 /train.py"),
        "deepspeed --no_ssh --num_nodes 2 --node_rank 0 --master_addr 10.1.0.1 /train.py",
    ] {
        srun_on_gpus(&tree, "", doomed).finds("FAIL rendezvous");
    }
    for healthy in [
        &format!("{c10d} 10.1.0.1:29500 /train.py"),
        "bash -c 'torchrun --nnodes=2 --node_rank=$SLURM_NODEID --master_addr=n1 /train.py'",
        &format!("bash -c '{accelerate} $SLURM_PROCID /train.py'"),
    ] {
        srun_on_gpus(&tree, "MASTER_ADDR=localhost", healthy).is_clean();
    }
}

#[test]
fn master_addr_counts_unless_the_program_sets_its_own() {
    let tree = with_torch();
    tree.verbs(&["mlx5"]);
    srun_on_gpus(&tree, "MASTER_ADDR=localhost", "python3 /train.py").finds("FAIL rendezvous");
    tree.file(
        "train.py",
        format!("import os\nos.environ['MASTER_ADDR'] = first_node()\n{TRAIN}"),
    );
    srun_on_gpus(&tree, "MASTER_ADDR=localhost", "python3 /train.py").is_clean();
    tree.file(
        "train.py",
        format!("import os\nprint(os.environ['MASTER_ADDR'])\n{TRAIN}"),
    );
    srun_on_gpus(&tree, "MASTER_ADDR=localhost", "python3 /train.py").finds("FAIL rendezvous");
    tree.file("etc/hosts", "127.0.1.1 n1\n")
        .file("proc/sys/kernel/hostname", "n1\n");
    srun(&tree, "python3 -c 'import torch'").never_finds("FAIL|WARN rendezvous");
}

#[test]
fn what_a_script_may_set_or_leave_out_is_not_judged() {
    let tree = with_torch();
    tree.verbs(&["mlx5"]);
    let torchrun = "torchrun --nnodes 2 --master_addr n1 --node_rank";
    for healthy in [
        "[ $SITE = b ] && export NCCL_SOCKET_IFNAME=hsn0; python3 /train.py",
        &format!(
            "if [ $SLURM_NODEID = 0 ]; then {torchrun} 0 /train.py; else {torchrun} 1 /train.py; fi"
        ),
        &format!("[ $SLURM_NODEID = 0 ] && exec {torchrun} 0 /train.py; {torchrun} 1 /train.py"),
        &format!("R=0; ((R += SLURM_NODEID)); {torchrun} $R /train.py"),
        &format!("R=0; source env.sh; {torchrun} $R /train.py"),
        &format!(": ${{R:=$SLURM_NODEID}}; {torchrun} ${{R:-0}} /train.py"),
        &format!(
            "apptainer exec -eB/data --nv --env R=$SLURM_NODEID i.sif bash -c '{torchrun} ${{R:-0}} x.py'"
        ),
        "MASTER_ADDR=localhost apptainer exec --nv --env MASTER_ADDR=n1 i.sif python3 x.py",
        "apptainer exec --nv -c --mount type=bind,src=/dev/infiniband,dst=/dev/infiniband i.sif ./x",
        "apptainer exec --nv i.sif python3 x.py; apptainer exec i.sif python3 plot.py",
    ] {
        srun_on_gpus(tree.file("job.sh", healthy), "", "bash /job.sh").is_clean();
    }
}

#[test]
fn a_launcher_in_each_of_a_nodes_tasks_is_refused() {
    let tree = with_torch();
    let torchrun =
        "torchrun --nnodes 2 --nproc_per_node 4 --rdzv_backend c10d --rdzv_endpoint n1 /train.py";
    srun_on_gpus(tree.verbs(&["mlx5"]), "SLURM_STEP_NUM_TASKS=8", torchrun)
        .finds("FAIL launch-shape")
        .says("--ntasks-per-node=1");
}

#[test]
fn torch_and_jax_are_warned_of_a_gpu_for_each_task() {
    let tree = Tree::node();
    tree.nvidia(1).interpreter("usr").torch_wheel("usr");
    let bound = format!("{} SLURM_GTIDS=0,1 SLURM_GPUS_PER_TASK=1", gpus(1));
    let python = |code: &str| tree.judge_on(1, &bound, &format!("-- python3 -c '{code}'"));
    python("import torch").finds("WARN gpu-isolated");
    python("import jax").finds("WARN gpu-isolated");
    python("import numpy").is_clean();
}

#[test]
fn many_ranks_need_many_open_files() {
    let tree = with_torch();
    let limits = "Max open files 1024 131072 files\nMax locked memory unlimited unlimited bytes\n";
    tree.verbs(&["mlx5"]).file("proc/self/limits", limits);
    srun_on_gpus(&tree, "SLURM_STEP_NUM_TASKS=64", "python3 /train.py")
        .passes()
        .finds("WARN files-low");
    srun_on_gpus(
        &tree,
        "SLURM_STEP_NUM_TASKS=64",
        "bash -c 'ulimit -n hard; python3 /train.py'",
    )
    .is_clean();
    srun_on_gpus(&tree, "", "python3 /train.py").is_clean();
}

#[test]
fn a_limit_is_the_sites_if_the_hard_one_is_too_low_as_well() {
    let tree = with_torch();
    tree.verbs(&["mlx5"]).cgroup(
        "job",
        &[
            ("memory.max", "68719476736"),
            ("memory.current", "0"),
            ("memory.stat", "file 0\nshmem 0\ninactive_file 0\n"),
        ],
    );
    for (limit, finding) in [
        ("open files 1024 131072", "files-low owner=job"),
        ("open files 1024 1024", "files-low owner=site"),
        ("open files 1024 2048", "files-low owner=site"),
        (
            "address space 1000000 unlimited",
            "address-space-low owner=job",
        ),
        (
            "address space 1000000 2000000",
            "address-space-low owner=site",
        ),
        ("cpu time 10 unlimited", "cpu-time-low owner=job"),
        ("cpu time 10 20", "cpu-time-low owner=site"),
    ] {
        let limits = format!("Max {limit}\nMax locked memory unlimited unlimited bytes\n");
        tree.file("proc/self/limits", limits);
        srun_on_gpus(&tree, "SLURM_STEP_NUM_TASKS=64", "python3 /train.py")
            .finds(&format!("WARN {finding}"));
    }
}

#[test]
fn apptainer_needs_a_flag_for_gpus_unless_something_else_supplies_them() {
    let tree = with_torch();
    let exec = |variables: &str, flags: &str| {
        srun_on_gpus(
            &tree,
            variables,
            &format!("apptainer exec {flags} image.sif python3 /train.py"),
        )
    };
    exec("", "").passes().finds("WARN gpu-driver");
    exec("", "--nv").never_finds("WARN gpu-driver");
    exec("APPTAINER_NV=1", "").never_finds("WARN gpu-driver");
    tree.file("etc/apptainer/apptainer.conf", "always use nv = yes\n");
    exec("", "").never_finds("WARN gpu-driver");
}

#[test]
fn a_container_that_checks_itself_is_not_called_unchecked() {
    let tree = Tree::node();
    srun(
        &tree,
        "apptainer exec -B /usr/bin/slurm-preflight:/preflight i.sif /preflight exec -- ./app",
    )
    .never_finds("UNKNOWN");
    srun(
        &tree,
        "apptainer exec --pwd /home/slurm-preflight i.sif ./app",
    )
    .finds("UNKNOWN container-unchecked");
}

#[test]
fn a_script_that_cannot_be_read_is_skipped_with_the_reason() {
    let tree = with_mpi4py();
    let huge = format!("{}/bin/app\n", "echo\n".repeat(20_000));
    for (text, reason) in [
        (huge.as_bytes(), "longer than 64 KiB"),
        (
            format!("A=a\n{}{}", "A=$A$A\n".repeat(14), "x $A\n".repeat(99)).as_bytes(),
            "grow too large",
        ),
        (b"\0\x01/bin/app", "not text"),
        (b"echo 'never closed\n/bin/app", "a quote"),
        (b"if true; then\n/bin/app", "an if"),
        (b"bash /job.sh\nbash /job.sh\n", "nested"),
    ] {
        tree.file("job.sh", text)
            .check(STEP, "-- bash /job.sh")
            .is_healthy()
            .says("SKIP")
            .says(reason);
    }
    tree.file("x.py", b"\0\x7fELF")
        .check(STEP, "-- python3 /x.py")
        .is_healthy()
        .says("not Python source");
    nix::unistd::mkfifo(&tree.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    for command in ["bash /pipe", "python3 /pipe"] {
        tree.check(STEP, &format!("-- {command}"))
            .is_healthy()
            .says("cannot read /pipe");
    }
}

#[test]
fn a_comment_in_another_encoding_changes_nothing() {
    let tree = with_mpi4py();
    srun(
        tree.file("job.sh", b"# caf\xe9\n/bin/app\n"),
        "bash /job.sh",
    )
    .finds("FAIL mpi-bootstrap");
    srun(
        tree.file("x.py", b"# caf\xe9\nimport x, mpi4py.MPI\n"),
        "python3 /x.py",
    )
    .finds("FAIL mpi-bootstrap");
}

/// pip and uv write this when the interpreter's path is long.
#[test]
fn python_behind_a_first_line_for_sh_is_still_python() {
    let start = "#!/bin/sh\n'''exec' /usr/bin/python3 \"$0\" \"$@\"\n' '''\n";
    let tree = with_mpi4py();
    tree.script("usr/bin/solve", &format!("{start}from mpi4py import MPI\n"));
    srun(&tree, "solve").finds("FAIL mpi-bootstrap");

    let tree = with_torch();
    tree.verbs(&["mlx5"]).script(
        "usr/bin/torchrun",
        &format!("{start}from torch.distributed.run import main\n"),
    );
    tree.judge("UCX_NET_DEVICES=mlx4_0:1", "-- torchrun /train.py")
        .passes();
}

/// Cloud vendors' recipes do this on purpose: MPI only starts the ranks, and NCCL has the fabric.
#[test]
fn ucx_on_tcp_beside_torchs_nccl_is_healthy() {
    let variables = "NCCL_SOCKET_IFNAME=eth0 NCCL_IB_HCA=mlx5 UCX_TLS=tcp UCX_NET_DEVICES=eth0";
    srun_on_gpus(
        with_torch().verbs(&["mlx5"]),
        variables,
        "python3 /train.py",
    )
    .is_clean();
}
