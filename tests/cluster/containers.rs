//! Containers that a plugin enters, that Slurm starts, and that the command starts.

use crate::binds::make_root;
use crate::lab::{Lab, N1, release};

#[test]
fn after_a_container_plugin_the_container_is_judged() {
    let lab = Lab::take();
    lab.add_container_plugin();
    make_root(&lab, "hog", "cat");
    // Container runtimes make this link. Older kernels with TOMOYO need it to run a descriptor.
    lab.admin(N1, "ln -s /proc/self/fd /image/dev/fd");
    let mounts = "mkdir /image/dev/shm; mount -t tmpfs -o size=64M shm /image/dev/shm; mount --bind /proc /image/proc; mount --bind /sys /image/sys";
    lab.change(N1, mounts, "umount /image/dev/shm /image/proc /image/sys");
    let srun = |options: &str| lab.run(&format!("LAB_ROOT=/image srun -w n1 --mem=100M {options}"));
    let refused = srun("--preflight --preflight-require=rdma,shm=200M /hog 1");
    refused
        .is_refused("shm-small")
        .says("64 MiB")
        .says("the container lacks /dev/infiniband/uverbs0")
        .says("memory limit of 100 MiB");
    lab.log("n1").says("event=refused");
    srun("--preflight=report /hog 200")
        .says("in a container")
        .says("killed: hog");
}

#[test]
fn what_a_container_shares_with_the_node_is_the_nodes_to_fix() {
    let lab = Lab::take();
    lab.add_container_plugin();
    make_root(&lab, "register", "cat");
    lab.small_shm(N1, "size=64M");
    lab.hide(N1, "/dev/infiniband");
    let mounts = "for dir in dev proc sys; do mount --rbind /$dir /image/$dir; mount --make-rslave /image/$dir; done";
    lab.change(N1, mounts, "umount -Rl /image/dev /image/proc /image/sys");
    lab.run("LAB_ROOT=/image srun -w n1 --preflight /register 1")
        .is_refused("shm-small")
        .says("FAIL rdma-missing")
        .never_says("give the container");
    lab.log("n1")
        .says_times(3, "owner=node")
        .never_says("owner=job");
}

#[test]
fn slurms_own_container_is_judged_by_its_bundle() {
    let lab = Lab::take();
    make_root(&lab, "hog", "cat");
    let runtime = "crun --rootless=true --cgroup-manager=disabled --root=/tmp/alice.crun";
    let id = "%n.%u.%j.%s.%t";
    let conf = format!(
        "RunTimeQuery=\"{runtime} state {id}\"\nRunTimeKill=\"{runtime} kill -a {id}\"\nRunTimeDelete=\"{runtime} delete --force {id}\"\nRunTimeRun=\"{runtime} run --bundle %b {id}\""
    );
    lab.change(
        N1,
        &format!("echo '{conf}' > /etc/slurm/oci.conf"),
        "rm /etc/slurm/oci.conf",
    );
    // Made here, or the runtime's first call, which is root's, would make it.
    lab.run(
        "mkdir /tmp/alice.{crun,bundle}; cd /tmp/alice.bundle; crun spec --rootless; ln -s /image rootfs",
    )
    .succeeds();
    let srun = |options: &str| {
        lab.run(&format!(
            "srun -w n1 --container /tmp/alice.bundle {options}"
        ))
    };
    srun("--preflight --preflight-require=rdma /hog 1")
        .is_refused("shm-small")
        .says("64 MiB")
        .says("FAIL rdma-missing");
    srun("--preflight=off /slurm-preflight check --require rdma")
        .says("shm-small: /dev/shm has 64 MiB")
        .says("rdma-missing");
    // A hook of the runtime may still add them.
    srun("--gres=gpu:1 --preflight --preflight-skip=shm /hog 1")
        .says("WARN gpu-missing")
        .never_says("FAIL");
    if release() != "22.05" {
        lab.admin(
            N1,
            "echo IgnoreFileConfigJson=true >> /etc/slurm/oci.conf; rm /tmp/alice.bundle/config.json",
        );
        srun("--preflight --preflight-require=ports=2 /hog 1")
            .is_refused("rdma-missing")
            .says("UNKNOWN container-unchecked");
    }
}

#[test]
fn a_container_that_the_command_starts_is_not_taken_for_the_host() {
    let lab = Lab::take();
    let bwrap = "bwrap --dev-bind / / --size 67108864 --tmpfs /dev/shm";
    lab.run(&format!("srun --preflight {bwrap} true"))
        .succeeds()
        .says("UNKNOWN container-unchecked")
        .says("slurm-preflight exec");
    lab.run(&format!(
        "srun --preflight {bwrap} slurm-preflight exec -- true"
    ))
    .is_refused("shm-small")
    .never_says("UNKNOWN");
}

#[test]
fn the_command_runs_in_an_empty_root() {
    let lab = Lab::take();
    let run = lab.as_root("n1", "mkdir /tmp/alice.root; cp /usr/bin/slurm-preflight /tmp/alice.root; chroot /tmp/alice.root /slurm-preflight check");
    run.exits(78).says("shm-missing").says("UNKNOWN");
}
