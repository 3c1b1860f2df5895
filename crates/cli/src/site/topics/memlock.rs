//! Can jobs lock enough memory for RDMA?

use crate::site::diagnosis::{Diagnosis, diagnosis};
use crate::site::machine::Machine;
use crate::site::slurm_conf::SlurmConf;
use protocol::finding::{Level, Limit};

const TOPIC: &str = "memlock";

pub fn check(conf: &SlurmConf, machine: &Machine) -> Vec<Diagnosis> {
    // Where the adapters cannot be seen, as on a controller, the cluster may still have them.
    if machine.slurmd.is_some() && !machine.has_rdma {
        let message = "this node has no RDMA device, so the limit does not matter";
        return vec![diagnosis(TOPIC, Level::Skip, message)];
    }
    let mut found = vec![slurmd_limit(machine)];
    if conf.propagates_memlock() {
        let message = "MEMLOCK is propagated, so jobs get the login node's limit, which is often too low for RDMA";
        let fix = "set PropagateResourceLimitsExcept=MEMLOCK in slurm.conf";
        found.push(diagnosis(TOPIC, Level::Warn, message).fix(fix));
    }
    found
}

fn slurmd_limit(machine: &Machine) -> Diagnosis {
    let Some(slurmd) = &machine.slurmd else {
        let message = "no slurmd runs here; run this on a compute node as well";
        return diagnosis(TOPIC, Level::Skip, message);
    };
    match &slurmd.memlock {
        Err(error) => diagnosis(TOPIC, Level::Unknown, error),
        Ok(Limit::Unlimited) => diagnosis(TOPIC, Level::Ok, "slurmd may lock any amount of memory"),
        Ok(limit) => {
            let message =
                format!("slurmd may lock only {limit}, and no job can register more for RDMA");
            diagnosis(TOPIC, Level::Warn, message)
                .fix("set LimitMEMLOCK=infinity in slurmd.service, and restart slurmd")
        }
    }
}
