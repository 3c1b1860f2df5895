//! Apptainer's flags leave the container the step's environment, its GPUs and its fabric.

use super::case::{Case, Concern, Fault};
use crate::forecast::Role;
use crate::probe::gpu::Vendor;
use crate::workload::Blind;
use crate::workload::apptainer::Apptainer;
use crate::workload::mpi::Bootstrap;
use protocol::finding::text::{count, excerpt, list};
use protocol::finding::{Audience, Finding, Id, Level, Owner, Subject};
use std::path::Path;

const VERBS_DEVICES: &str = "/dev/infiniband";
const FABRIC_DEVICES: [&str; 3] = [VERBS_DEVICES, "/dev/cxi", "/dev/hfi1"];
const GPU_DEVICES: [&str; 3] = ["/dev/nvidia", "/dev/kfd", "/dev/dri"];

pub fn check(case: &Case) -> Vec<Fault> {
    let workload = &case.facts.workload;
    if let Some(Blind::Container {
        checks_itself: true,
        ..
    }) = workload.blind
    {
        return Vec::new();
    }
    let Some(apptainer) = &workload.apptainer else {
        return Vec::new();
    };
    let mut findings = Vec::new();
    findings.extend(cleared_environment(case, apptainer));
    findings.extend(no_gpu_libraries(case, apptainer));
    findings.extend(broken_gpus(case, apptainer));
    findings.extend(lost_fabric(case, apptainer));
    findings.extend(own_network(case, apptainer));
    Concern::Any.for_all(findings)
}

fn cleared_environment(case: &Case, apptainer: &Apptainer) -> Option<Finding> {
    let launch = &case.facts.launch;
    let flag = apptainer.clears_environment.as_ref()?;
    let srun_offers_pmi = Bootstrap::offered(&launch.env) != Bootstrap::None && launch.tasks > 1;
    let is_offered = srun_offers_pmi || launch.has_own_launcher;
    if !is_offered || launch.ranks.is_some() {
        return None;
    }
    let message = "if the container runs MPI, every task would run alone, as rank 0 of 1";
    let cause = format!("{flag} clears the PMI variables through which the tasks find each other");
    let fix = format!("leave out {flag}; if the program has no MPI, add --mpi=none to srun");
    Some(
        Finding::warn(Id::MpiBootstrap, Owner::Job, message)
            .cause(cause)
            .fix(fix),
    )
}

fn no_gpu_libraries(case: &Case, apptainer: &Apptainer) -> Option<Finding> {
    let gpus = &case.facts.gpus;
    if gpus.allocated == 0 || apptainer.has_gpu_libraries {
        return None;
    }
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
    let finding = Finding::warn(Id::GpuDriver, Owner::Job, message)
        .fix(format!("add {flag} after `exec` or `run`"))
        .audience(audience);
    Some(finding)
}

/// Returns the bound devices that begin with one of `prefixes`, and that the bind makes unusable.
///
/// With `--contain` a bind adds the device. Without, it covers the working one with a nodev mount.
fn broken_by_bind<'a>(apptainer: &'a Apptainer, prefixes: &[&str]) -> Vec<&'a String> {
    if apptainer.contains.is_some() {
        return Vec::new();
    }
    let is_meant = |path: &&String| prefixes.iter().any(|prefix| path.starts_with(prefix));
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
    let paths = broken_by_bind(apptainer, &GPU_DEVICES);
    if case.facts.gpus.allocated == 0 || paths.is_empty() {
        return None;
    }
    let consequence = "the container would have no GPU";
    Some(nodev(Id::GpuMissing, Level::Warn, &paths, consequence))
}

fn lost_fabric(case: &Case, apptainer: &Apptainer) -> Option<Finding> {
    let is_needed = case.policy.needs.fabric();
    if !case.facts.launch.spans_nodes() && !is_needed {
        return None;
    }
    let level = Level::fail_if(is_needed);
    let paths = broken_by_bind(apptainer, &FABRIC_DEVICES);
    if !paths.is_empty() {
        let consequence = "traffic would fall back to TCP";
        return Some(nodev(Id::RdmaDenied, level, &paths, consequence));
    }

    let flag = apptainer.contains.as_ref()?;
    let path = fabric_path(case)?;
    let gives_path = |bound: &String| bound.starts_with(path) || Path::new(path).starts_with(bound);
    if apptainer.bound_devices.iter().any(gives_path) {
        return None;
    }
    let message = format!(
        "{flag} gives the container a /dev without {path}, so traffic would fall back to TCP"
    );
    let fix = format!("add --bind {path}, or leave out {flag}");
    Some(Finding::new(Id::RdmaMissing, level, Owner::Job, message).fix(fix))
}

/// The path that a container must have in order to use the fabric.
fn fabric_path<'a>(case: &Case<'a>) -> Option<&'a str> {
    let mut fabric = case.forecast?.ports.with_role(Role::Fabric);
    let port = fabric.find(|port| port.usable())?;
    let file = port.node.as_deref()?;
    if file.starts_with(VERBS_DEVICES) {
        return Some(VERBS_DEVICES);
    }
    Some(file)
}

fn own_network(case: &Case, apptainer: &Apptainer) -> Option<Finding> {
    if !apptainer.has_own_network || !case.facts.launch.spans_nodes() {
        return None;
    }
    let message = "--net gives the container a network of its own, which other nodes cannot reach";
    Some(Finding::warn(Id::NetNamespace, Owner::Job, message).fix("leave out --net"))
}
