//! GPUs, /dev/shm and cgroup limits.

use crate::tree::{Tree, preflight};

const TWO_GPUS: &str = "SLURM_JOB_ID=1 SLURM_GPUS_ON_NODE=2";

#[test]
fn only_a_container_needs_nvidia_uvm_beforehand() {
    let tree = Tree::node();
    tree.device("dev/nvidia0")
        .device("dev/nvidia1")
        .device("dev/nvidiactl");
    let variables = format!("{TWO_GPUS} CUDA_VISIBLE_DEVICES=0,1");
    tree.check(&variables, "")
        .is_healthy()
        .says("2 NVIDIA GPUs");
    tree.file(".dockerenv", "")
        .check(&variables, "")
        .has_fail("gpu-missing")
        .says("/dev/nvidia-uvm is missing");
    tree.device("dev/nvidia-uvm")
        .check(&variables, "")
        .is_healthy()
        .says("in a container (Docker)");
    tree.check(&format!("{TWO_GPUS} CUDA_VISIBLE_DEVICES=4,5"), "")
        .has_fail("gpu-missing")
        .says("selects 0 of the 2");
    tree.remove("dev/nvidia1")
        .check(&variables, "")
        .has_fail("gpu-missing");
    tree.check(&format!("{TWO_GPUS} CUDA_VISIBLE_DEVICES=MIG-a,MIG-b"), "")
        .is_healthy();
    [1, 2, 66, 67]
        .iter()
        .for_each(|cap| _ = tree.device(&format!("dev/nvidia-caps/nvidia-cap{cap}")));
    tree.check(&variables, "").is_healthy();
}

#[test]
fn amd_gpus_need_their_control_device() {
    let tree = Tree::node();
    tree.device("dev/dri/renderD128")
        .device("dev/dri/renderD129")
        .file("sys/class/kfd/kfd/dev", "");
    let variables = format!("{TWO_GPUS} ROCR_VISIBLE_DEVICES=0,1");
    tree.check(&variables, "")
        .has_fail("gpu-missing")
        .says("/dev/kfd is missing");
    tree.device("dev/kfd")
        .check(&variables, "")
        .is_healthy()
        .says("2 AMD GPUs");
    tree.check(&format!("{variables} HIP_VISIBLE_DEVICES=4,5"), "")
        .has_fail("gpu-missing")
        .says("HIP_VISIBLE");
}

#[test]
fn shm_has_two_thresholds_and_a_need_replaces_them() {
    let tree = Tree::node();
    tree.shm("128m").check("", "").has_fail("shm-small");
    tree.check("", "--require shm=100M").is_healthy();
    tree.shm("2g").check("", "").only_warns("shm-small");
    tree.remove("dev/shm").check("", "").has_fail("shm-missing");
}

#[test]
fn logind_is_noted_only_where_it_would_remove_a_jobs_files() {
    let tree = Tree::node();
    tree.file("run/systemd/seats/.keep", "")
        .file("etc/systemd/logind.conf", "[Login]\nRemoveIPC=yes\n");
    // As in a container that has systemd installed and does not run it.
    tree.check("", "").is_healthy();
    tree.file("run/systemd/system/.keep", "")
        .check("", "")
        .only_warns("shm-remove-ipc");
    tree.file(
        "etc/systemd/logind.conf.d/site.conf",
        "[Login]\nRemoveIPC=no\n",
    )
    .check("", "")
    .is_healthy();
}

fn memory(tree: &Tree, stat: &str) {
    tree.cgroup(
        "job",
        &[
            ("memory.max", "1073741824"),
            ("memory.current", "1073741824"),
            ("memory.stat", stat),
        ],
    );
}

#[test]
fn file_cache_counts_as_headroom_and_tmpfs_does_not() {
    let tree = Tree::node();
    memory(
        &tree,
        "file 1073741824\nshmem 0\ninactive_file 1073741824\n",
    );
    tree.check("", "")
        .is_healthy()
        .says("1 GiB left of 1 GiB (memory.max of /job)");
    memory(
        &tree,
        "file 1073741824\nshmem 1073741824\ninactive_file 0\n",
    );
    tree.check("", "")
        .has_fail("memory-headroom")
        .says("including 1 GiB of files in /dev/shm");
    tree.file("proc/meminfo", "SwapFree: 1048576 kB\n")
        .check("", "")
        .is_healthy()
        .says("with 1 GiB of swap");
}

#[test]
fn the_tightest_ancestor_is_named() {
    let tree = Tree::node();
    tree.cgroup(
        "job",
        &[
            ("cpu.max", "50000 100000"),
            ("cpu.stat", "nr_throttled 7\nthrottled_usec 1500000\n"),
            ("pids.max", "10"),
            ("pids.current", "10"),
        ],
    );
    tree.cgroup(
        "job/step",
        &[("cpu.max", "400000 100000"), ("pids.max", "max")],
    );
    tree.check("", "")
        .has_fail("pids-low")
        .says("0.5 CPU (cpu.max of /job)")
        .says("throttled 7 times so far, for 1.5 s");
}

#[test]
fn cgroup_v1_limits_are_read_too() {
    let tree = Tree::node();
    tree.remove("sys/fs/cgroup")
        .file("proc/self/cgroup", "4:memory:/job\n3:cpu,cpuacct:/job\n");
    tree.cgroup(
        "memory/job",
        &[
            ("memory.limit_in_bytes", "1073741824"),
            ("memory.usage_in_bytes", "1073741824"),
            ("memory.kmem.usage_in_bytes", "1073741824"),
            ("memory.stat", "total_inactive_file 0"),
        ],
    );
    tree.cgroup(
        "cpu,cpuacct/job",
        &[
            ("cpu.cfs_quota_us", "200000"),
            ("cpu.cfs_period_us", "100000"),
        ],
    );
    tree.check("", "")
        .only_warns("cgroup-v1")
        .says("1 GiB left")
        .says("a quota of 2 CPUs");
}

#[test]
fn only_siblings_with_processes_on_the_same_cpus_are_rivals() {
    let tree = Tree::node();
    tree.cgroup(
        "job",
        &[("cpu.weight", "300"), ("cpuset.cpus.effective", "0-3")],
    );
    tree.cgroup(
        "rival",
        &[("cpu.weight", "100"), ("cpuset.cpus.effective", "0-3")],
    );
    tree.cgroup(
        "idle",
        &[("cpu.weight", "100"), ("cgroup.events", "populated 0")],
    );
    tree.cgroup(
        "elsewhere",
        &[("cpu.weight", "100"), ("cpuset.cpus.effective", "4-7")],
    );
    preflight(&format!("limits --root {}", tree.root()))
        .succeeds()
        .says("at least 3 CPUs")
        .says("weight 300 of 400, against 1 competing cgroup");
}

#[test]
fn an_allocation_fits_reclaims_or_is_killed() {
    let tree = Tree::node();
    memory(&tree, "file 536870912\ninactive_file 536870912\n");
    tree.cgroup("job", &[("memory.current", "805306368")]);
    for (size, outcome, code) in [
        ("256M", "fits", 0),
        ("768M", "reclaim", 0),
        ("769M", "kill", 78),
    ] {
        let run = preflight(&format!(
            "limits --root {} --format json --allocate {size}",
            tree.root()
        ));
        assert_eq!(run.exits(code).json()["allocate"]["outcome"], outcome);
    }
}
