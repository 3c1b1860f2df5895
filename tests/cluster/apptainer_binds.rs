//! The computed flags, against a ping-pong in real Apptainer.

use crate::lab::{Lab, OVER_ANY, Run};

/// It has MPICH, UCX and libibverbs, and no verbs provider.
const SIF: &str = "/lab-images/mpich.sif";

fn flags(model: &str) -> String {
    format!("$(slurm-preflight mpi --image {SIF} --model {model} --format apptainer /ping-mpich)")
}

/// The prediction comes from inside, just before the program starts.
fn ping(lab: &Lab, flags: &str) -> (Run, bool) {
    lab.over_rdma(&format!(
        "export {OVER_ANY}; srun -N2 --mpi=pmi2 apptainer exec {flags} --bind /usr/bin/slurm-preflight:/preflight \
         {SIF} /preflight exec --mode warn --deadline 60s -- /ping-mpich"
    ))
}

#[test]
#[ignore = "needs guests with Apptainer: make test-apptainer"]
fn the_flags_of_both_models_give_rdma() {
    let lab = Lab::take();
    for model in ["pmi", "hybrid"] {
        let (run, over_rdma) = ping(&lab, &flags(model));
        run.is_left_alone()
            .says(&format!("model: {model}"))
            .says("transport: rdma")
            .expect(over_rdma, "RDMA");
        // With TCP forbidden, no part of the data can have taken it.
        let only_rdma = format!(
            "{} --env UCX_TLS=ud,self --env UCX_NET_DEVICES=rxe0:1",
            flags(model)
        );
        let (run, over_rdma) = ping(&lab, &only_rdma);
        run.succeeds().expect(over_rdma, "RDMA");
    }
}

#[test]
#[ignore = "needs guests with Apptainer: make test-apptainer"]
fn without_the_flags_the_image_falls_back_to_tcp() {
    let lab = Lab::take();
    let (run, over_rdma) = ping(&lab, "");
    run.succeeds()
        .says("FAIL rdma-provider")
        .expect(!over_rdma, "TCP");
}

#[test]
#[ignore = "needs guests with Apptainer: make test-apptainer"]
fn a_bind_of_the_devices_switches_rdma_off() {
    let lab = Lab::take();
    let (run, over_rdma) = ping(&lab, &format!("{} --bind /dev/infiniband", flags("pmi")));
    run.succeeds()
        .says("FAIL rdma-denied")
        .says("nodev")
        .expect(!over_rdma, "TCP");
}
