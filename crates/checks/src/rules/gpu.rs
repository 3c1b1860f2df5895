//! The allocated GPUs are there, and the task can open them.

use super::advice::{Lack, give};
use super::case::{Case, Concern, Concerning, Fault};
use super::gpu_selection::{self, CUDA_VARIABLE, HIP_VARIABLE, ROCR_VARIABLE, Selection};
use crate::files::Access;
use crate::probe::gpu::{Device, Gpus, Lost, Vendor};
use crate::probe::surroundings::Runtime;
use crate::workload::Env;
use protocol::finding::text::{count, excerpt, list};
use protocol::finding::{Finding, Id, Owner, Subject};

const VARIABLES: [&str; 4] = [
    CUDA_VARIABLE,
    ROCR_VARIABLE,
    HIP_VARIABLE,
    "NVIDIA_VISIBLE_DEVICES",
];

pub fn check(case: &Case) -> Vec<Fault> {
    let gpus = &case.facts.gpus;
    let mut faults = Vec::new();
    faults.extend(unmet_need(case, gpus));
    if gpus.are_the_jobs {
        match missing(case, gpus) {
            Some(fault) => faults.push(fault),
            None => faults.extend(gpu_selection::disagreeing_variable(case, gpus)),
        }
        faults.extend(off_the_bus(case, gpus));
    }
    faults.extend(nccl_without_a_gpu(case, gpus));
    if faults.is_empty() {
        faults.push(describe(case, gpus).concerning(Concern::Work));
    }
    faults.extend(gpu_selection::isolated(case, gpus));
    faults
}

fn nccl_without_a_gpu(case: &Case, gpus: &Gpus) -> Option<Fault> {
    let workload = &case.facts.workload;
    // A site without GRES hands out GPUs without a word, so the allocation does not tell.
    let may_have_one = gpus.usable() > 0 || gpus.vendor == Some(Vendor::Other);
    if !workload.needs_a_gpu || may_have_one {
        return None;
    }
    let message = format!(
        "{} uses NCCL, which needs a GPU, but the step has none",
        workload.name
    );
    let finding = Finding::warn(Id::GpuMissing, Owner::Job, message)
        .fix("ask for GPUs, as with --gpus-per-node=1, or use the gloo backend");
    Some(finding.concerning(Concern::Work))
}

fn unmet_need(case: &Case, gpus: &Gpus) -> Option<Fault> {
    let launch = &case.facts.launch;
    let need = case.policy.needs.gpus?;
    // A container or a process title may have cleared Slurm's count. The task had it before the
    // start.
    if launch.is_running() && launch.is_a_steps() && gpus.allocated == 0 {
        return None;
    }
    let have = if gpus.allocated > 0 || launch.is_a_steps() {
        gpus.allocated
    } else {
        gpus.usable()
    };
    if have >= need {
        return None;
    }
    let message = format!(
        "{} required on this node, but {have} can be used",
        count(need, "GPU")
    );
    let finding = if launch.in_slurm() {
        Finding::fail(Id::GpuMissing, Owner::Job, message)
            .fix(format!("ask for --gpus-per-node={need}"))
    } else {
        unprovided(case, message)
    };
    let finding = finding.about(Subject::aspect("need")).figure("gpus", have);
    Some(finding.concerning(Concern::Need))
}

/// Blames whoever provides /dev: the container or the node.
fn unprovided(case: &Case, message: String) -> Finding {
    let surroundings = &case.facts.basics.surroundings;
    if surroundings.has_own_dev {
        return Finding::fail(Id::GpuMissing, Owner::Image, message)
            .fix(give(surroundings, Lack::Gpus));
    }
    Finding::fail(Id::GpuMissing, Owner::Node, message)
        .fix("admins: check the driver, the modes of the device files, and File= in gres.conf")
}

fn off_the_bus(case: &Case, gpus: &Gpus) -> Option<Fault> {
    let mut addresses = Vec::new();
    for lost in &gpus.lost {
        if is_the_jobs(lost, gpus, &case.facts.launch.env) {
            addresses.push(excerpt(&lost.address));
        }
    }
    if addresses.is_empty() {
        return None;
    }
    let places = list(&addresses);
    let mut message = format!("the GPU at {places} has fallen off the PCI bus");
    let mut cause = "it no longer answers, although its device file is still there";
    if addresses.len() > 1 {
        message = format!("the GPUs at {places} have fallen off the PCI bus");
        cause = "they no longer answer, although their device files are still there";
    }
    let finding = Finding::fail(Id::GpuMissing, Owner::Node, message)
        .cause(cause)
        .fix("use other nodes (admins: reboot the node, and look for Xid 79 in the kernel's log)")
        .about(Subject::devices(addresses));
    Some(finding.concerning(Concern::Any))
}

fn is_the_jobs(lost: &Lost, gpus: &Gpus, env: &Env) -> bool {
    // Without a device cgroup, a job can open other jobs' GPUs too.
    let is_confined = gpus.usable() <= gpus.allocated || gpus.allocated == 0;
    let Some(path) = &lost.device else {
        let has_all = gpus.usable() == gpus.devices.len() as u32;
        return is_confined && has_all;
    };
    if is_confined {
        return gpus
            .devices
            .iter()
            .any(|device| device.path == *path && device.access.may_open());
    }
    let listed = env
        .get("SLURM_STEP_GPUS")
        .or(env.get("SLURM_JOB_GPUS"))
        .unwrap_or_default();
    listed
        .split(',')
        .any(|index| *path == format!("/dev/nvidia{index}"))
}

fn missing(case: &Case, gpus: &Gpus) -> Option<Fault> {
    let env = &case.facts.launch.env;
    let surroundings = &case.facts.basics.surroundings;
    // Without a variable that selects devices, the site's GPUs may be a mere count.
    let has_files = gpus.vendor.is_some() || VARIABLES.iter().any(|name| env.has(name));
    if gpus.vendor == Some(Vendor::Other) || !has_files {
        return None;
    }
    let fault = if gpus.usable() < expected_devices(env, gpus) {
        too_few(case, gpus)
    } else {
        unusable_controls(case, gpus)?
    };
    // nvidia-container-runtime adds the devices after our hook.
    let may_be_added = surroundings.runtime == Some(Runtime::Bundle);
    Some(fault.doubtful_if(may_be_added))
}

/// The least number of device files that the task should be able to open.
fn expected_devices(env: &Env, gpus: &Gpus) -> u32 {
    // Several MIG slices, or shares of a GPU, lie behind one device file.
    let are_whole = Selection::first(env, gpus).is_some_and(|selection| {
        !selection.value.contains("MIG-") && selection.entries() == gpus.allocated
    });
    if are_whole && !gpus.is_sliced && !gpu_selection::binds_per_task(env) {
        gpus.allocated
    } else {
        1
    }
}

fn too_few(case: &Case, gpus: &Gpus) -> Fault {
    let message = format!(
        "{} allocated, but the task can use {}",
        count(gpus.allocated, "GPU"),
        gpus.usable()
    );
    if gpus.vendor.is_none() && !case.facts.basics.surroundings.in_container() {
        let finding = Finding::fail(Id::GpuMissing, Owner::Site, message)
            .cause("this node has no GPU driver");
        // slurmd does not start without the files of its GPUs, so the variable must come from
        // elsewhere: a cluster without GresTypes passes it on from the job that submitted this one.
        if case.facts.launch.is_a_steps() {
            return finding.concerning(Concern::GpuLibrary).doubtful_if(true);
        }
        return finding.concerning(Concern::Any);
    }
    let troubles: Vec<_> = gpus.devices.iter().filter_map(trouble).collect();
    let cause = if troubles.is_empty() {
        format!("/dev has {}", count(gpus.devices.len(), "GPU device file"))
    } else {
        list(troubles)
    };
    unprovided(case, message)
        .cause(cause)
        .figure("gpus", gpus.usable())
        .concerning(Concern::Any)
}

fn unusable_controls(case: &Case, gpus: &Gpus) -> Option<Fault> {
    let in_container = case.facts.basics.surroundings.in_container();
    let mut troubles = Vec::new();
    for device in &gpus.controls {
        // On a host, CUDA has a setuid helper create this file.
        let appears_on_demand =
            device.path.ends_with("-uvm") && device.access == Access::Missing && !in_container;
        if !appears_on_demand {
            troubles.extend(trouble(device));
        }
    }
    if troubles.is_empty() {
        return None;
    }
    let runtime = if gpus.vendor == Some(Vendor::Amd) {
        "ROCm"
    } else {
        "CUDA"
    };
    let message = format!("{runtime} cannot start without its control devices");
    let finding = unprovided(case, message)
        .cause(list(&troubles))
        .about(Subject::aspect("controls"));
    let is_wanted = gpus.allocated > 0 || case.policy.needs.gpus.is_some() || in_container;
    Some(finding.concerning(Concern::Any).doubtful_if(!is_wanted))
}

/// Says why a device file cannot be opened.
fn trouble(node: &Device) -> Option<String> {
    let why = match node.access {
        Access::Granted | Access::Unknown(_) => return None,
        Access::Missing => "is missing".into(),
        Access::NoDev => "is on a nodev mount, such as Apptainer's --bind creates".into(),
        Access::Denied { mode } => format!("has mode {mode:o}"),
        Access::Filtered | Access::ReadOnly => "is denied by the device cgroup".into(),
    };
    Some(format!("{} {why}", node.path))
}

fn describe(case: &Case, gpus: &Gpus) -> Finding {
    let launch = &case.facts.launch;
    let surroundings = &case.facts.basics.surroundings;
    let mut variables = String::new();
    for name in VARIABLES {
        if let Some(value) = launch.env.get(name) {
            variables += &format!("; {name}={}", excerpt(value));
        }
    }
    let none_to_use = Finding::skip(
        Id::GpuMissing,
        format!("no NVIDIA or AMD GPU to use{variables}"),
    );
    let noun = match gpus.vendor {
        Some(Vendor::Nvidia) => "NVIDIA GPU",
        Some(Vendor::Amd) => "AMD GPU",
        Some(Vendor::Other) | None => return none_to_use,
    };
    if gpus.usable() == 0 {
        if !surroundings.has_own_dev || launch.in_slurm() {
            return none_to_use;
        }
        let message =
            format!("the host has a GPU driver, but this container has no GPU{variables}");
        return Finding::warn(Id::GpuMissing, Owner::Job, message)
            .fix(give(surroundings, Lack::Gpus));
    }

    let usable = gpus
        .devices
        .iter()
        .filter(|device| trouble(device).is_none());
    let names = list(usable.map(|device| device.path.trim_start_matches("/dev/")));
    let mut models = String::new();
    for model in &gpus.models {
        models += &format!(" ({})", excerpt(model));
    }
    let message = format!("{}{models}: {names}{variables}", count(gpus.usable(), noun));
    Finding::ok(Id::GpuMissing, message)
}
