//! Jobs that look like a fault and work, each beside the fault itself.

use crate::launches::{STEP, srun, srun_on_gpus, with_mpi4py, with_torch};
use crate::parts::{ACTIVE, APP, MIB_8};
use crate::tree::Tree;

#[test]
fn a_task_farm_is_no_fault_but_copies_of_one_rank_are() {
    let tree = with_mpi4py();
    let bash = |script: &str| srun(&tree, &format!("bash -c '{script}'"));
    for farm in [
        "/bin/app in.$SLURM_PROCID",
        "cd run$SLURM_PROCID && /bin/app",
        "/bin/app < in.${SLURM_PROCID}",
        "echo $SLURM_PROCID |\n /bin/app",
        "n=$((SLURM_PROCID + 1)); /bin/app $n",
        "SEED=$SLURM_PROCID /bin/app",
    ] {
        bash(farm).is_clean();
    }
    for copies in [
        "/bin/app in > out.$SLURM_PROCID",
        "export CUDA_VISIBLE_DEVICES=$SLURM_LOCALID; /bin/app in",
    ] {
        bash(copies).finds("FAIL mpi-bootstrap");
    }
}

#[test]
fn python_that_takes_its_task_from_slurm_is_a_farm_unless_it_also_joins_the_others() {
    let tree = with_mpi4py();
    let python = |rest: &str| {
        srun(
            tree.file("main.py", format!("import os, x\n{rest}")),
            "python3 /main.py",
        )
    };
    python("x.solve(int(os.environ['SLURM_PROCID']))").is_clean();
    for copies in [
        "# SLURM_PROCID",
        "print(os.getenv('SLURM_PROCID'), x.MPI.COMM_WORLD.rank)",
    ] {
        python(copies).finds("FAIL mpi-bootstrap");
    }
    tree.file(
        "x.py",
        "from mpi4py import MPI\nlog = os.getenv('SLURM_PROCID')",
    );
    python("x.solve()").finds("FAIL mpi-bootstrap");
    tree.file("x.py", "from mpi4py import MPI\nMPI.COMM_WORLD.barrier()");
    python("open('out.' + os.environ['SLURM_PROCID'])").finds("FAIL mpi-bootstrap");
    tree.file(
        "main.py",
        "import os, mpi4py.MPI\nos.getenv('SLURM_PROCID', 0)",
    );
    srun(&tree, "python3 -m mpi4py /main.py").is_clean();
    srun(&tree, "env -i /usr/bin/python3 /main.py").finds("FAIL mpi-bootstrap");
}

#[test]
fn one_rank_needs_little_locked_memory() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .verbs(&["mlx5"])
        .ucx()
        .mpich_app("ch4:ucx", &["libucp.so.0"])
        .memlock(MIB_8);
    let ranks = |count: u32| {
        tree.judge_on(
            1,
            &format!("SLURM_JOB_ID=7 PMI_PORT=n:1 SLURM_STEP_NUM_TASKS={count}"),
            &format!("--mode warn {APP}"),
        )
    };
    ranks(1).is_clean();
    ranks(2).finds("FAIL memlock-low");
}

#[test]
fn python_that_starts_no_threads_and_shares_no_memory_hears_of_neither() {
    let tree = Tree::node();
    tree.interpreter("usr").shm("64m");
    let python = |code: &str| {
        tree.judge_on(
            1,
            "OMP_NUM_THREADS=99",
            &format!("--mode warn -- python3 -c '{code}'"),
        )
    };
    python("import os, json; print(1)").is_clean();
    python("import sys, numpy; print(sys.executable)")
        .finds("WARN cpu-affinity")
        .never_says("shm-small");
    python("import torch")
        .finds("WARN cpu-affinity")
        .finds("FAIL shm-small");
}

#[test]
fn a_directory_that_is_not_known_and_an_export_that_is_lost_change_nothing() {
    let tree = with_torch();
    tree.verbs(&["mlx5"])
        .ucx()
        .mpich_app("ch4:ucx", &["libucp.so.0"]);
    tree.judge(
        &format!("{STEP} PMI_PORT=n:1"),
        "-- bash -c 'cd $(pwd); /bin/app'",
    )
    .is_clean()
    .never_finds("UNKNOWN");
    for lost in [
        "export NCCL_SOCKET_IFNAME=x9 | cat;",
        "true | export NCCL_SOCKET_IFNAME=x9;",
        "export NCCL_SOCKET_IFNAME=x9 &",
    ] {
        srun_on_gpus(&tree, "", &format!("bash -c '{lost} python3 /train.py'")).is_clean();
    }
}

#[test]
fn intel_mpi_speaks_pmix_only_through_a_library_that_it_is_given() {
    let tree = Tree::node();
    tree.intel_mpi_app().library("libpmix.so", &[]);
    let step = format!("{STEP} PMIX_NAMESPACE=a PMIX_SERVER_URI4=b I_MPI_PMI=pmix");
    tree.judge(&step, APP)
        .finds("FAIL mpi-bootstrap")
        .says("I_MPI_PMI_LIBRARY");
    tree.judge(
        &format!("{step} I_MPI_PMI_LIBRARY=/usr/lib/libpmix.so"),
        APP,
    )
    .is_clean();
}
