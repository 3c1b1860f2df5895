//! Real PyTorch, and the wheels of mpi4py.

use crate::lab::{BOTH, Lab, N1, OVER_RXE};
use crate::launches::{MPI4PY, assert_predicted_libraries_are_mapped, install};

/// Each item takes `mib` in the worker, and comes to the main process through /dev/shm.
fn loader(mib: u32) -> String {
    format!(
        r#"python3 -c "
import torch
class Items(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return torch.ones({mib} << 20, dtype=torch.uint8)
for batch in torch.utils.data.DataLoader(Items(), num_workers=1): print('got a batch')""#
    )
}

#[test]
#[ignore = "needs guests with PyTorch: make test-torch"]
fn a_worker_that_is_killed_for_memory_is_named() {
    let lab = Lab::take();
    lab.run(&format!("srun -w n1 --mem=800M --preflight {}", loader(8)))
        .is_left_alone()
        .says("got a batch");
    let run = lab.run(&format!("srun -w n1 --mem=800M {}", loader(1000)));
    let pid = run
        .between("DataLoader worker (pid ", ")")
        .trim_start_matches("s) ");
    run.fails()
        .says_once("FAIL oom-kill")
        .says(&format!("(pid {pid}), a child of rank 0"))
        .says("limit: 800 MiB");
}

#[test]
#[ignore = "needs guests with PyTorch: make test-torch"]
fn a_worker_that_finds_shm_full_is_explained() {
    let lab = Lab::take();
    lab.small_shm(N1, "size=64M");
    let run = lab.run(&format!("srun -w n1 --mem=1500M {}", loader(100)));
    run.fails()
        .says("FAIL shm-small")
        .says_once("FAIL shm-exhausted")
        .never_says("oom-kill");
}

/// Debian's torch is built without it.
const NO_LIBUV: &str = "USE_LIBUV=0";
/// As pip's, but its rendezvous must be told separately to do without libuv.
const TORCHRUN: &str = "#!/usr/bin/python3
import functools, torch.distributed.run
from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, static_tcp_rendezvous
for module in c10d_rendezvous_backend, static_tcp_rendezvous:
    module.TCPStore = functools.partial(module.TCPStore, use_libuv=False)
torch.distributed.run.main()";
const GLOO: &str = r#"import datetime, os, torch.distributed as dist
rank = int(os.getenv("RANK", os.getenv("SLURM_PROCID")))
dist.init_process_group("gloo", rank=rank, world_size=2, timeout=datetime.timedelta(seconds=int(os.getenv("PATIENCE", 200))))
dist.barrier()
print(f"met as rank {rank}")"#;

#[test]
#[ignore = "needs guests with PyTorch: make test-torch"]
fn rendezvous_verdicts_agree_with_gloo() {
    let lab = Lab::take();
    let script = install(&lab, "gloo.py", GLOO);
    let srun = |variables: &str, options: &str| {
        lab.run(&format!(
            "{NO_LIBUV} MASTER_ADDR=n1 MASTER_PORT=29500 {variables} srun -N2 {options} python3 {script}"
        ))
    };
    let is_doomed = |variables: &str| {
        srun(variables, "--preflight").is_refused("rendezvous");
        srun(&format!("PATIENCE=20 {variables}"), "-K")
            .fails()
            .says("FAIL rendezvous")
            .never_says("met as rank");
    };
    // Debian's torch links an MPI that it never starts.
    srun("", "--preflight --mpi=none")
        .is_left_alone()
        .says_times(2, "met as rank");
    is_doomed("MASTER_ADDR=localhost");
    is_doomed("GLOO_SOCKET_IFNAME=ib0");
    lab.change(
        BOTH,
        "cp /etc/hosts /root/hosts; sed -i \"s/^10.* $HOSTNAME$/127.0.1.1 $HOSTNAME/\" /etc/hosts",
        "cp /root/hosts /etc/hosts",
    );
    is_doomed("");
}

#[test]
#[ignore = "needs guests with PyTorch: make test-torch"]
fn torchrun_is_refused_only_if_its_nodes_cannot_meet() {
    let lab = Lab::take();
    // A worker starts only once the launchers have met.
    let script = install(
        &lab,
        "worker.py",
        "import os; print('one of', os.environ['WORLD_SIZE'])",
    );
    lab.admin(BOTH, "mkdir /tmp/alice.bin");
    let torchrun = install(&lab, "bin/torchrun", TORCHRUN);
    let srun = |command: &str| {
        lab.run(&format!(
            "{NO_LIBUV} TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 srun -N2 --preflight {command}"
        ))
    };
    let on_two_nodes = "--nnodes=2 --master-addr=n1 --node-rank";
    srun(&format!(
        "python3 -m torch.distributed.run {on_two_nodes}=0 {script}"
    ))
    .is_refused("rendezvous");
    srun(&format!("{torchrun} {on_two_nodes}=0 {script}")).is_refused("rendezvous");
    srun(&format!(
        "bash -c '{torchrun} {on_two_nodes}=$SLURM_NODEID {script}'"
    ))
    .is_left_alone()
    .says_times(2, "one of 2");
    srun(&format!("{torchrun} --standalone {script}"))
        .is_left_alone()
        .says_times(2, "one of 1");
}

#[test]
#[ignore = "needs guests with PyTorch: make test-torch"]
fn a_torch_without_gpus_is_not_expected_to_load_nccl() {
    let lab = Lab::take();
    let script = install(
        &lab,
        "maps.py",
        "import torch.distributed\nprint(open('/proc/self/maps').read())",
    );
    lab.run(&format!(
        "slurm-preflight check --nodes 2 -- python3 {script}; python3 {script}"
    ))
    .says("libtorch_cpu.so")
    .never_says("libnccl")
    .never_says("loads NCCL");
}

#[test]
#[ignore = "needs guests with the wheels: make test-torch"]
fn the_wheels_of_mpi4py_load_what_was_predicted() {
    let lab = Lab::take();
    let script = install(&lab, "x.py", MPI4PY);
    for (venv, family) in [("openmpi", "Open MPI"), ("mpich", "MPICH")] {
        assert_predicted_libraries_are_mapped(
            &lab,
            &format!("/opt/venvs/{venv}/bin/python"),
            &script,
        )
        .says(&format!("loads {family}"))
        .says(&format!("predicted /opt/venvs/{venv}/lib/libmpi."));
    }
    let wrapper = format!("bash -c '. /opt/venvs/mpich/bin/activate; python {script}'");
    lab.run(&format!("{OVER_RXE} srun -N1 -n2 --mpi=none {wrapper}"))
        .says("FAIL mpi-bootstrap")
        .says_times(2, "\nrank 0 of 1");
    lab.run(&format!(
        "{OVER_RXE} srun -N1 -n2 --mpi=pmi2 --preflight {wrapper}"
    ))
    .is_left_alone()
    .says("rank 1 of 2");
}

/// Each rank computes in silence between two small collectives. With `STUCK`, rank 1 never joins the second.
const SLOW: &str = r#"import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
for round in range(12):
    if round == 1 and os.getenv("STUCK") and dist.get_rank() == 1:
        time.sleep(999)
    dist.all_reduce(torch.ones(1))
    time.sleep(5)
print("trained")"#;

fn torchrun_on_both(lab: &Lab) -> impl Fn(&str, &str) -> String {
    lab.admin(BOTH, "mkdir /tmp/alice.bin");
    let (torchrun, script) = (
        install(lab, "bin/torchrun", TORCHRUN),
        install(lab, "slow.py", SLOW),
    );
    move |options, meeting| {
        let variables =
            format!("PREFLIGHT_FAULT=fast {NO_LIBUV} TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1");
        format!(
            "{variables} srun -N2 --mem=2G {options} bash -c '{torchrun} --nnodes=2 {meeting} {script}'"
        )
    }
}

#[test]
#[ignore = "needs guests with PyTorch: make test-torch"]
fn a_stuck_rank_is_found_in_spite_of_the_keep_alives_and_its_slow_twin_is_left_alone() {
    let lab = Lab::take();
    let srun = torchrun_on_both(&lab)(
        "--preflight-stall=20s --preflight-end=step-stalled",
        "--rdzv-backend=c10d --rdzv-endpoint=n1",
    );
    lab.run(&format!("STUCK=1 {srun}"))
        .fails()
        .says_once("WARN step-stalled on n[1-2]");
    lab.run(&srun).is_left_alone().says_times(2, "trained");
}

#[test]
#[ignore = "needs guests with PyTorch: make test-torch"]
fn launchers_that_disagree_are_told_so_while_they_wait() {
    let lab = Lab::take();
    let srun = torchrun_on_both(&lab);
    for (meeting, what) in [
        (
            "--rdzv-backend=c10d --rdzv-endpoint=n1 --rdzv-id=$(hostname)",
            "an --rdzv-id that differs",
        ),
        (
            "--node-rank=$SLURM_NODEID --master-addr=$(hostname -i)",
            "each node's own address in --master-addr",
        ),
        (
            "--node-rank=$(echo 0) --master-addr=n1",
            "the same --node-rank",
        ),
    ] {
        lab.run(&srun("--preflight-end=rendezvous", meeting))
            .fails()
            .says_once("WARN rendezvous")
            .says(what);
    }
}
