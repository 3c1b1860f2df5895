//! The allocated GPUs are there, and the variables that select them agree.

use super::Scope;
use crate::finding::text::{count, excerpt, list};
use crate::finding::{Finding, Id, Level, Owner};
use crate::probe::Env;
use crate::probe::gpu::{Gpus, Node, Vendor};
use crate::probe::root::Access;

const VARIABLES: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"];

pub fn check(scope: &Scope) -> Vec<Finding> {
    let gpus = &scope.facts.gpus;
    let problem = unmet_need(scope, gpus)
        .or_else(|| missing(scope, gpus))
        .or_else(|| disagreeing_variable(scope, gpus));
    [Some(problem.unwrap_or_else(|| describe(scope, gpus))), isolated(scope, gpus)]
        .into_iter()
        .flatten()
        .collect()
}

fn unmet_need(scope: &Scope, gpus: &Gpus) -> Option<Finding> {
    let need = scope.policy.needs.gpus?;
    let have =
        if gpus.allocated > 0 || scope.facts.launch.in_plugin() { gpus.allocated } else { gpus.usable() };
    let finding = Finding::fail(
        Id::GpuMissing,
        Owner::Job,
        format!("{} required on this node, and there are {have}", count(need, "GPU")),
    );
    (have < need).then(|| match scope.facts.launch.in_slurm() {
        true => finding.fix(format!("ask for --gpus-per-node={need}")),
        false => Finding { owner: scope.provisioner(), ..finding }.fix(provide(scope)),
    })
}

fn provide(scope: &Scope) -> &'static str {
    if scope.in_container() {
        "give the container the GPUs: --nv or --rocm (Apptainer), --gpus all (Docker), NVIDIA_VISIBLE_DEVICES=all (enroot)"
    } else {
        "admins: check the driver, the modes of the device nodes, and File= in gres.conf"
    }
}

/// Slurm gives each task its own GPUs, and hides the rest of the step's.
fn binds_per_task(env: &Env) -> bool {
    let names_gpus = |name| env.get(name).is_some_and(|value| value.contains("gpu"));
    env.has("SLURM_GPUS_PER_TASK")
        || env.has("SLURM_GPU_BIND")
        || env.has("SLURM_NTASKS_PER_GPU")
        || ["SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURMD_TRES_BIND"].into_iter().any(names_gpus)
}

fn selection<'a>(env: &'a Env, gpus: &Gpus) -> Option<(&'static str, &'a str)> {
    let names = if gpus.vendor == Some(Vendor::Amd) {
        &["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"][..]
    } else {
        &VARIABLES[..1]
    };
    names.iter().find_map(|name| Some((*name, env.get(name)?)))
}

fn missing(scope: &Scope, gpus: &Gpus) -> Option<Finding> {
    let env = &scope.facts.launch.env;
    // Without a variable that selects devices, the site's GPUs may be a mere count.
    let has_files = gpus.vendor.is_some() || VARIABLES.iter().any(|name| env.has(name));
    if gpus.vendor == Some(Vendor::Other) || !has_files || gpus.allocated == 0 && gpus.usable() == 0 {
        return None;
    }
    // Several MIG slices, or shares of a GPU, lie behind one device node.
    let selected = selection(env, gpus).map(|(_, value)| value);
    let is_whole = selected
        .is_some_and(|value| !value.contains("MIG-") && value.split(',').count() as u32 == gpus.allocated);
    let expected = if is_whole && !gpus.is_sliced && !binds_per_task(env) { gpus.allocated } else { 1 };
    let fail = |message: String, cause: String| {
        Finding::fail(Id::GpuMissing, scope.provisioner(), message).cause(cause).fix(provide(scope))
    };
    if gpus.usable() < expected {
        let message =
            format!("{} allocated, and the task can use {}", count(gpus.allocated, "GPU"), gpus.usable());
        let unusable: Vec<_> = gpus.devices.iter().filter_map(trouble).collect();
        let cause = if unusable.is_empty() {
            format!("/dev has {}", count(gpus.devices.len(), "GPU device node"))
        } else {
            list(unusable)
        };
        return Some(fail(message, cause));
    }
    // On a host, CUDA has a setuid helper create this node.
    let appears_on_demand =
        |node: &Node| node.path.ends_with("-uvm") && node.access == Access::Missing && !scope.in_container();
    let troubles: Vec<_> =
        gpus.controls.iter().filter(|node| !appears_on_demand(node)).filter_map(trouble).collect();
    let runtime = if gpus.vendor == Some(Vendor::Amd) { "ROCm" } else { "CUDA" };
    let finding = fail(format!("{runtime} cannot start without its control devices"), list(&troubles));
    (!troubles.is_empty()).then(|| {
        finding.at_most(Level::fail_if(
            gpus.allocated > 0 || scope.policy.needs.gpus.is_some() || scope.in_container(),
        ))
    })
}

fn trouble(node: &Node) -> Option<String> {
    let why = match node.access {
        Access::Granted | Access::Unknown(_) => return None,
        Access::Missing => "is missing".into(),
        Access::Denied { mode } => format!("has mode {mode:o}"),
        Access::Filtered | Access::ReadOnly => "is denied by the device cgroup".into(),
    };
    Some(format!("{} {why}", node.path))
}

fn disagreeing_variable(scope: &Scope, gpus: &Gpus) -> Option<Finding> {
    let env = &scope.facts.launch.env;
    let first = selection(env, gpus).filter(|_| gpus.usable() > 0 && !gpus.is_sliced)?;
    // HIP numbers anew what ROCR lets through.
    let second = env.get("HIP_VISIBLE_DEVICES").filter(|_| first.0 == "ROCR_VISIBLE_DEVICES");
    disagreement(scope, gpus, first, gpus.usable()).or_else(|| {
        disagreement(scope, gpus, ("HIP_VISIBLE_DEVICES", second?), first.1.split(',').count() as u32)
    })
}

fn disagreement(scope: &Scope, gpus: &Gpus, (name, value): (&str, &str), offered: u32) -> Option<Finding> {
    // The runtimes stop at the first entry that names no device.
    let names_device = |entry: &&str| {
        entry
            .trim()
            .parse::<u32>()
            .map_or(entry.contains("GPU-") || entry.contains("MIG-"), |index| index < offered)
    };
    let (valid, listed) = (
        value.split(',').take_while(names_device).count(),
        value.split(',').filter(|entry| !entry.is_empty()).count(),
    );
    let hides_on_purpose = matches!(value, "" | "-1" | "NoDevFiles");
    if valid == listed && valid > 0 || hides_on_purpose && gpus.allocated == 0 {
        return None;
    }
    let message = format!(
        "{name}={} selects {valid} of the {} that the task can use",
        excerpt(value),
        count(offered, "GPU")
    );
    let level = Level::fail_if(
        valid == 0 && gpus.allocated > 0 && !hides_on_purpose && !scope.facts.launch.has_task_prolog,
    );
    Some(
        Finding::new(Id::GpuMissing, level, Owner::Job, message)
            .cause("the usable GPUs are numbered from 0, whatever their numbers on the node")
            .fix(format!("leave {name} as Slurm sets it, or unset it")),
    )
}

fn describe(scope: &Scope, gpus: &Gpus) -> Finding {
    let env = &scope.facts.launch.env;
    let variables: String =
        VARIABLES.iter().filter_map(|name| Some(format!("; {name}={}", excerpt(env.get(name)?)))).collect();
    let vendor = match gpus.vendor {
        Some(Vendor::Nvidia) if gpus.usable() > 0 => "NVIDIA GPU",
        Some(Vendor::Amd) if gpus.usable() > 0 => "AMD GPU",
        Some(Vendor::Nvidia | Vendor::Amd) if scope.in_container() && !scope.facts.launch.in_slurm() => {
            let message = format!("the host has a GPU driver, and this container has no GPU{variables}");
            return Finding::warn(Id::GpuMissing, Owner::Job, message).fix(provide(scope));
        }
        _ => return Finding::skip(Id::GpuMissing, format!("no NVIDIA or AMD GPU to use{variables}")),
    };
    let usable = gpus
        .devices
        .iter()
        .filter(|node| trouble(node).is_none())
        .map(|node| node.path.trim_start_matches("/dev/"));
    let models: String = gpus.models.iter().map(|model| format!(" ({})", excerpt(model))).collect();
    Finding::ok(
        Id::GpuMissing,
        format!("{}{models}: {}{variables}", count(gpus.usable(), vendor), list(usable)),
    )
}

fn isolated(scope: &Scope, gpus: &Gpus) -> Option<Finding> {
    let (facts, launch) = (scope.facts, &scope.facts.launch);
    let sees_part = gpus.usable() > 0 && (gpus.usable() < gpus.allocated || gpus.usable() == 1);
    (facts.shows_nccl() && launch.local_tasks > 1 && binds_per_task(&launch.env) && sees_part).then(|| {
        Finding::warn(
            Id::GpuIsolated,
            Owner::Job,
            "each task is shut in with its own GPU, so NCCL's peer access between them can fail",
        )
        .cause("--gpus-per-task and --gpu-bind hide the other tasks' GPUs with the device cgroup")
        .fix("add --gpu-bind=none, or ask with --gpus-per-node")
    })
}
