//! Apptainer's flags leave the container the step's environment, its GPUs and its fabric.

use super::case::{Case, Concern, Concerning, Fault};
use crate::forecast::Role;
use crate::probe::gpu::Vendor;
use crate::workload::Blind;
use crate::workload::apptainer::Apptainer;
use crate::workload::mpi::Bootstrap;
use protocol::finding::text::{count, excerpt, list};
use protocol::finding::{Audience, Finding, Id, Level, Owner, Subject};
use std::path::Path;

pub fn check(case: &Case) -> Vec<Fault> {
    let workload = &case.facts.workload;
    let checks_itself = matches!(
        workload.blind,
        Some(Blind::Container {
            checks_itself: true,
            ..
        })
    );
    let Some(apptainer) = workload.apptainer.as_ref().filter(|_| !checks_itself) else {
        return Vec::new();
    };
    let checks = [
        cleared_environment,
        no_gpu_libraries,
        broken_gpus,
        lost_fabric,
        own_network,
    ];
    checks
        .iter()
        .filter_map(|check| check(case, apptainer))
        .map(|finding| finding.concerning(Concern::Any))
        .collect()
}

fn cleared_environment(case: &Case, apptainer: &Apptainer) -> Option<Finding> {
    let (launch, flag) = (&case.facts.launch, apptainer.clears_environment.as_ref()?);
    let is_offered = Bootstrap::offered(&launch.env) != Bootstrap::None && launch.tasks > 1
        || launch.has_own_launcher;
    (is_offered && launch.ranks.is_none()).then(|| {
        Finding::warn(
            Id::MpiBootstrap,
            Owner::Job,
            "if the container runs MPI, every task would run alone, as rank 0 of 1",
        )
        .cause(format!(
            "{flag} clears the PMI variables through which the tasks find each other"
        ))
        .fix(format!(
            "leave out {flag}; if the program has no MPI, add --mpi=none to srun"
        ))
    })
}

fn no_gpu_libraries(case: &Case, apptainer: &Apptainer) -> Option<Finding> {
    let gpus = &case.facts.gpus;
    // ROCm's images often bring their own runtime.
    let (flag, audience) = match gpus.vendor? {
        Vendor::Nvidia => ("--nv", Audience::ByLevel),
        Vendor::Amd if apptainer.contains.is_some() => ("--rocm", Audience::ByLevel),
        Vendor::Amd => ("--rocm", Audience::StrictAndReport),
        Vendor::Other => return None,
    };
    let message = format!(
        "the job has {}, and the container will not get the driver's libraries",
        count(gpus.allocated, "GPU")
    );
    (gpus.allocated > 0 && !apptainer.has_gpu_libraries).then(|| {
        Finding::warn(Id::GpuDriver, Owner::Job, message)
            .fix(format!("add {flag} after `exec` or `run`"))
            .audience(audience)
    })
}

/// With `--contain` a bind adds the device. Without, it covers the working one with a nodev mount.
fn broken_by_bind<'a>(apptainer: &'a Apptainer, starts: &[&str]) -> Vec<&'a String> {
    let is_meant = |path: &&String| {
        apptainer.contains.is_none() && starts.iter().any(|start| path.starts_with(start))
    };
    apptainer.bound_devices.iter().filter(is_meant).collect()
}

fn nodev(id: Id, level: Level, paths: &[&String], consequence: &str) -> Finding {
    Finding::new(
        id,
        level,
        Owner::Job,
        format!(
            "--bind {} makes those devices unusable, so {consequence}",
            list(paths.iter().map(|path| excerpt(path)))
        ),
    )
    .cause("Apptainer mounts a --bind as nodev")
    .fix("leave out that --bind: the container already has the node's /dev")
    .about(Subject::devices(paths))
}

fn broken_gpus(case: &Case, apptainer: &Apptainer) -> Option<Finding> {
    let paths = broken_by_bind(apptainer, &["/dev/nvidia", "/dev/kfd", "/dev/dri"]);
    (case.facts.gpus.allocated > 0 && !paths.is_empty()).then(|| {
        nodev(
            Id::GpuMissing,
            Level::Warn,
            &paths,
            "the container would have no GPU",
        )
    })
}

fn lost_fabric(case: &Case, apptainer: &Apptainer) -> Option<Finding> {
    const DEVICES: [&str; 3] = ["/dev/infiniband", "/dev/cxi", "/dev/hfi1"];
    let is_needed = case.policy.needs.fabric();
    if !case.facts.launch.spans_nodes() && !is_needed {
        return None;
    }
    let paths = broken_by_bind(apptainer, &DEVICES);
    if !paths.is_empty() {
        return Some(nodev(
            Id::RdmaDenied,
            Level::fail_if(is_needed),
            &paths,
            "traffic would fall back to TCP",
        ));
    }
    let flag = apptainer.contains.as_ref()?;
    let file = case
        .forecast?
        .ports
        .with_role(Role::Fabric)
        .find(|port| port.usable())?
        .node
        .as_deref()?;
    let path = if file.starts_with(DEVICES[0]) {
        DEVICES[0]
    } else {
        file
    };
    let message = format!(
        "{flag} gives the container a /dev without {path}, so traffic would fall back to TCP"
    );
    let finding = Finding::new(
        Id::RdmaMissing,
        Level::fail_if(is_needed),
        Owner::Job,
        message,
    )
    .fix(format!("add --bind {path}, or leave out {flag}"));
    (!apptainer
        .bound_devices
        .iter()
        .any(|bound| bound.starts_with(path) || Path::new(path).starts_with(bound)))
    .then_some(finding)
}

fn own_network(case: &Case, apptainer: &Apptainer) -> Option<Finding> {
    (apptainer.has_own_network && case.facts.launch.spans_nodes()).then(|| {
        Finding::warn(
            Id::NetNamespace,
            Owner::Job,
            "--net gives the container a network of its own, which other nodes cannot reach",
        )
        .fix("leave out --net")
    })
}
