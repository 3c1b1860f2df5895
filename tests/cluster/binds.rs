//! The computed binds, against a ping-pong in a bare root.

use crate::lab::{BOTH, Lab, OVER_ANY, OVER_RXE, has_pmix, has_ucx_verbs};

/// A root with nothing but `program`, the command, and those of the program's libraries that `filter` lets through.
pub fn make_root(lab: &Lab, program: &str, filter: &str) {
    let script = format!(
        "mkdir -p /image/{{tmp,etc,proc,sys,dev}}; cd /image; cp /etc/{{hosts,passwd}} etc; ln /lab/{program} /usr/bin/slurm-preflight .
        for library in $(ldd {program} | grep -o '/[^ ]*' | {filter}); do
            [ -d .${{library%/*}} ] || mkdir -p .${{library%/*}}; ln -L $library .$library
        done; find . -type d -exec chown alice {{}} +"
    );
    lab.change(BOTH, &script, "rm -rf /image");
}

const ONLY_LIBC: &str = "grep -E 'ld-linux|libc.so|libm.so'";

/// `edit` changes the flags with sed. The prediction comes from inside, just before the program starts.
fn ping(lab: &Lab, model: &str, edit: &str) -> (crate::lab::Run, bool) {
    lab.over_rdma(&format!(
        "export {OVER_ANY}; flags=$(slurm-preflight mpi --image /image --model {model} --format bwrap /ping-mpich | sed '{edit}')
        srun -N2 --mpi=pmi2 bwrap --bind /image / $flags /slurm-preflight exec --mode warn -- /ping-mpich"
    ))
}

#[test]
fn the_hybrid_model_brings_the_hosts_mpi_into_a_bare_root() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    make_root(&lab, "ping-mpich", ONLY_LIBC);
    let (run, over_rdma) = ping(&lab, "hybrid", "");
    run.is_left_alone()
        .says("the pmi model cannot work")
        .says("(recommended)")
        .says("transport: rdma")
        .expect(over_rdma, "RDMA");
    let (run, over_rdma) = ping(
        &lab,
        "hybrid",
        "s,--dev-bind /dev/infiniband /dev/infiniband,,",
    );
    run.says("FAIL rdma-missing").expect(!over_rdma, "TCP");
}

#[test]
fn the_pmi_model_lends_only_what_the_image_lacks_of_verbs() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    make_root(&lab, "ping-mpich", "cat");
    lab.run("slurm-preflight mpi --image /image --model pmi")
        .exits(78)
        .says("libuct_ib.so.0 is missing")
        .says("transport: tcp\n");
    lab.admin(BOTH, "cd /lib/x86_64-linux-gnu; mkdir /image$PWD/ucx; ln -L ucx/libuct_ib.so.0 /image$PWD/ucx; ln -L libmlx5.so.1 /image$PWD");
    let (run, over_rdma) = ping(&lab, "pmi", "");
    run.is_left_alone()
        .says("transport: rdma")
        .expect(over_rdma, "RDMA");
    lab.run("slurm-preflight mpi --image /image --format apptainer 2>/dev/null")
        .says("librxe-rdmav")
        .never_says("libmpich");
    // The mount point that the first run left.
    lab.admin(BOTH, "find /image -name 'librxe*' -delete");
    let (run, over_rdma) = ping(&lab, "pmi", "s,--ro-bind [^ ]*librxe[^ ]* [^ ]*,,");
    run.says("FAIL rdma-provider").expect(!over_rdma, "TCP");
}

#[test]
fn the_hybrid_model_works_for_open_mpi_over_pmix() {
    if !has_pmix() {
        return;
    }
    let lab = Lab::take();
    make_root(&lab, "ping-openmpi", ONLY_LIBC);
    let (run, over_rdma) = lab.over_rdma(&format!(
        "{OVER_RXE} srun -N2 --mpi=pmix bwrap --bind /image / $(slurm-preflight mpi --image /image --format bwrap /ping-openmpi) /ping-openmpi"
    ));
    run.succeeds()
        .says("srun --mpi=pmix")
        .says("transport: rdma")
        .expect(over_rdma, "RDMA");
}
