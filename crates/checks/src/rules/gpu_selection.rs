//! The variables and options that select GPUs agree with the GPUs that the task can use.

use super::case::{Case, Concern, Concerning, Fault};
use crate::probe::gpu::{Gpus, Vendor};
use crate::workload::{Env, Evidence, Stack};
use protocol::finding::text::{count, excerpt};
use protocol::finding::{Finding, Id, Level, Owner, Subject};

pub const CUDA_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
pub const ROCR_VARIABLE: &str = "ROCR_VISIBLE_DEVICES";
pub const HIP_VARIABLE: &str = "HIP_VISIBLE_DEVICES";

/// A variable that lists the GPUs to use.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    name: &'static str,
    pub value: &'a str,
}

impl<'a> Selection<'a> {
    /// Finds the variable that the vendor's runtime reads first.
    pub fn first(env: &'a Env, gpus: &Gpus) -> Option<Self> {
        if gpus.vendor != Some(Vendor::Amd) {
            return Self::named(env, CUDA_VARIABLE);
        }
        let names = [ROCR_VARIABLE, HIP_VARIABLE, CUDA_VARIABLE];
        names.into_iter().find_map(|name| Self::named(env, name))
    }

    fn named(env: &'a Env, name: &'static str) -> Option<Self> {
        let value = env.get(name)?;
        Some(Self { name, value })
    }

    /// The number of entries in the list, whether or not they name a device.
    pub fn entries(self) -> u32 {
        self.value.split(',').count() as u32
    }
}

/// With these options Slurm gives each task its own GPUs, and hides the rest of the step's.
pub fn binds_per_task(env: &Env) -> bool {
    let names_gpus = |name| env.get(name).is_some_and(|value| value.contains("gpu"));
    env.has("SLURM_GPUS_PER_TASK")
        || env.has("SLURM_GPU_BIND")
        || env.has("SLURM_NTASKS_PER_GPU")
        || names_gpus("SLURM_TRES_PER_TASK")
        || names_gpus("SLURM_TRES_BIND")
        || names_gpus("SLURMD_TRES_BIND")
}

/// Reports a variable that selects GPUs which the task does not have.
pub fn disagreeing_variable(case: &Case, gpus: &Gpus) -> Option<Fault> {
    if gpus.usable() == 0 || gpus.is_sliced {
        return None;
    }
    let env = &case.facts.launch.env;
    let first = Selection::first(env, gpus)?;
    if let Some(fault) = disagreement(case, gpus, first, gpus.usable()) {
        return Some(fault);
    }
    if first.name != ROCR_VARIABLE {
        return None;
    }
    // HIP numbers anew what ROCR lets through.
    let second = Selection::named(env, HIP_VARIABLE)?;
    disagreement(case, gpus, second, first.entries())
}

fn names_a_device(entry: &str, offered: u32) -> bool {
    match entry.trim().parse::<u32>() {
        Ok(index) => index < offered,
        Err(_) => entry.contains("GPU-") || entry.contains("MIG-"),
    }
}

fn disagreement(case: &Case, gpus: &Gpus, selection: Selection, offered: u32) -> Option<Fault> {
    let Selection { name, value } = selection;
    // The runtimes stop at the first entry that names no device.
    let valid = value
        .split(',')
        .take_while(|entry| names_a_device(entry, offered))
        .count();
    let listed = value.split(',').filter(|entry| !entry.is_empty()).count();
    if valid == listed && valid > 0 {
        return None;
    }
    let hides_on_purpose = matches!(value, "" | "-1" | "NoDevFiles");
    // One process of a GPU job, such as TensorBoard, may well be kept off the GPUs.
    let needs_none = gpus.allocated == 0 || case.facts.launch.is_running();
    if hides_on_purpose && needs_none {
        return None;
    }
    let message = format!(
        "{name}={} selects {valid} of the {} that the task can use",
        excerpt(value),
        count(offered, "GPU")
    );
    let level = Level::fail_if(valid == 0 && gpus.allocated > 0 && !hides_on_purpose);
    let fault = Finding::new(Id::GpuMissing, level, Owner::Job, message)
        .cause("the usable GPUs are numbered from 0, whatever their numbers on the node")
        .fix(format!("leave {name} as Slurm sets it, or unset it"))
        .about(Subject::Setting(name.into()))
        .concerning(Concern::Any);
    Some(fault.doubtful_if(case.facts.launch.has_task_prolog))
}

/// Reports tasks of one node that may use NCCL, and that cannot see each other's GPUs.
pub fn isolated(case: &Case, gpus: &Gpus) -> Option<Fault> {
    let launch = &case.facts.launch;
    let may_use_nccl = case.facts.workload.evidence(Stack::Nccl) > Some(Evidence::Guessed);
    let sees_part = gpus.usable() > 0 && (gpus.usable() < gpus.allocated || gpus.usable() == 1);
    if !may_use_nccl || launch.local_tasks <= 1 || !binds_per_task(&launch.env) || !sees_part {
        return None;
    }
    let message =
        "each task can see only its own GPU, so NCCL's peer access between the GPUs can fail";
    let finding = Finding::warn(Id::GpuIsolated, Owner::Job, message)
        .cause("--gpus-per-task and --gpu-bind hide the other tasks' GPUs with the device cgroup")
        .fix("add --gpu-bind=none, or request the GPUs with --gpus-per-node");
    Some(finding.concerning(Concern::Setting(Stack::Nccl)))
}
