//! The allocated GPUs are there, and the variables that select them agree.

use super::advice::{Lack, give};
use super::case::{Case, Concern, Concerning, Fault};
use crate::files::Access;
use crate::probe::gpu::{Device, Gpus, Lost, Vendor};
use crate::probe::surroundings::Runtime;
use crate::workload::{Env, Evidence, Stack};
use protocol::finding::text::{count, excerpt, list};
use protocol::finding::{Finding, Id, Level, Owner, Subject};

const VARIABLES: [&str; 4] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
];

pub fn check(case: &Case) -> Vec<Fault> {
    let gpus = &case.facts.gpus;
    let mut faults: Vec<_> = unmet_need(case, gpus).into_iter().collect();
    if gpus.are_the_jobs {
        faults.extend(missing(case, gpus).or_else(|| disagreeing_variable(case, gpus)));
        faults.extend(off_the_bus(case, gpus));
    }
    // A site without GRES hands out GPUs without a word.
    if case.facts.workload.needs_a_gpu && gpus.usable() == 0 && gpus.vendor != Some(Vendor::Other) {
        let message = format!(
            "{} uses NCCL, which needs a GPU, but the step has none",
            case.facts.workload.name
        );
        let finding = Finding::warn(Id::GpuMissing, Owner::Job, message);
        faults.push(
            finding
                .fix("ask for GPUs, as with --gpus-per-node=1, or use the gloo backend")
                .concerning(Concern::Work),
        );
    }
    if faults.is_empty() {
        faults.push(describe(case, gpus).concerning(Concern::Work));
    }
    faults.extend(isolated(case, gpus));
    faults
}

fn unmet_need(case: &Case, gpus: &Gpus) -> Option<Fault> {
    // A container or a process title may have cleared Slurm's count. The task had it before the start.
    let is_unknown =
        case.facts.launch.is_running() && case.facts.launch.is_a_steps() && gpus.allocated == 0;
    let need = case.policy.needs.gpus.filter(|_| !is_unknown)?;
    let have = if gpus.allocated > 0 || case.facts.launch.is_a_steps() {
        gpus.allocated
    } else {
        gpus.usable()
    };
    let message = format!(
        "{} required on this node, but {have} can be used",
        count(need, "GPU")
    );
    let finding = match case.facts.launch.in_slurm() {
        true => Finding::fail(Id::GpuMissing, Owner::Job, message)
            .fix(format!("ask for --gpus-per-node={need}")),
        false => unprovided(case, message),
    };
    (have < need).then(|| {
        finding
            .about(Subject::aspect("need"))
            .figure("gpus", have)
            .concerning(Concern::Need)
    })
}

fn unprovided(case: &Case, message: String) -> Finding {
    match case.facts.basics.surroundings.has_own_dev {
        true => Finding::fail(Id::GpuMissing, Owner::Image, message)
            .fix(give(&case.facts.basics.surroundings, Lack::Gpus)),
        false => Finding::fail(Id::GpuMissing, Owner::Node, message)
            .fix("admins: check the driver, the modes of the device files, and File= in gres.conf"),
    }
}

fn off_the_bus(case: &Case, gpus: &Gpus) -> Option<Fault> {
    let (env, has_all) = (
        &case.facts.launch.env,
        gpus.usable() == gpus.devices.len() as u32,
    );
    // Without a device cgroup, a job can open other jobs' GPUs too.
    let is_confined = gpus.usable() <= gpus.allocated || gpus.allocated == 0;
    let listed = env
        .get("SLURM_STEP_GPUS")
        .or(env.get("SLURM_JOB_GPUS"))
        .unwrap_or_default();
    let is_the_jobs = |lost: &&Lost| match &lost.device {
        Some(path) if is_confined => gpus
            .devices
            .iter()
            .any(|device| device.path == *path && device.access.may_open()),
        Some(path) => listed
            .split(',')
            .any(|index| *path == format!("/dev/nvidia{index}")),
        None => is_confined && has_all,
    };
    let addresses: Vec<_> = gpus
        .lost
        .iter()
        .filter(is_the_jobs)
        .map(|lost| excerpt(&lost.address))
        .collect();
    let finding = Finding::fail(
        Id::GpuMissing,
        Owner::Node,
        format!("the GPU at {} has fallen off the PCI bus", list(&addresses)),
    )
    .cause("it no longer answers, although its device file is still there")
    .fix("use other nodes (admins: reboot the node, and look for Xid 79 in the kernel's log)");
    (!addresses.is_empty()).then(|| {
        finding
            .about(Subject::devices(addresses))
            .concerning(Concern::Any)
    })
}

/// Slurm gives each task its own GPUs, and hides the rest of the step's.
fn binds_per_task(env: &Env) -> bool {
    let names_gpus = |name| env.get(name).is_some_and(|value| value.contains("gpu"));
    env.has("SLURM_GPUS_PER_TASK")
        || env.has("SLURM_GPU_BIND")
        || env.has("SLURM_NTASKS_PER_GPU")
        || ["SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURMD_TRES_BIND"]
            .into_iter()
            .any(names_gpus)
}

fn selection<'a>(env: &'a Env, gpus: &Gpus) -> Option<(&'static str, &'a str)> {
    let names = if gpus.vendor == Some(Vendor::Amd) {
        &[
            "ROCR_VISIBLE_DEVICES",
            "HIP_VISIBLE_DEVICES",
            "CUDA_VISIBLE_DEVICES",
        ][..]
    } else {
        &VARIABLES[..1]
    };
    names.iter().find_map(|name| Some((*name, env.get(name)?)))
}

fn missing(case: &Case, gpus: &Gpus) -> Option<Fault> {
    let (env, surroundings) = (&case.facts.launch.env, &case.facts.basics.surroundings);
    // Without a variable that selects devices, the site's GPUs may be a mere count.
    let has_files = gpus.vendor.is_some() || VARIABLES.iter().any(|name| env.has(name));
    if gpus.vendor == Some(Vendor::Other) || !has_files {
        return None;
    }
    // Several MIG slices, or shares of a GPU, lie behind one device file.
    let selected = selection(env, gpus).map(|(_, value)| value);
    let is_whole = selected.is_some_and(|value| {
        !value.contains("MIG-") && value.split(',').count() as u32 == gpus.allocated
    });
    let expected = if is_whole && !gpus.is_sliced && !binds_per_task(env) {
        gpus.allocated
    } else {
        1
    };
    // nvidia-container-runtime adds the devices after our hook.
    let may_be_added = surroundings.runtime == Some(Runtime::Bundle);
    if gpus.usable() < expected {
        let message = format!(
            "{} allocated, but the task can use {}",
            count(gpus.allocated, "GPU"),
            gpus.usable()
        );
        if gpus.vendor.is_none() && !surroundings.in_container() {
            let finding = Finding::fail(Id::GpuMissing, Owner::Site, message)
                .cause("this node has no GPU driver");
            // slurmd does not start without the files of its GPUs, so the variable must come from elsewhere:
            // a cluster without GresTypes passes it on from the job that submitted this one.
            let concern = if case.facts.launch.is_a_steps() {
                Concern::GpuLibrary
            } else {
                Concern::Any
            };
            return Some(
                finding
                    .concerning(concern)
                    .doubtful_if(case.facts.launch.is_a_steps()),
            );
        }
        let unusable: Vec<_> = gpus.devices.iter().filter_map(trouble).collect();
        let cause = if unusable.is_empty() {
            format!("/dev has {}", count(gpus.devices.len(), "GPU device file"))
        } else {
            list(unusable)
        };
        let finding = unprovided(case, message)
            .cause(cause)
            .figure("gpus", gpus.usable());
        return Some(finding.concerning(Concern::Any).doubtful_if(may_be_added));
    }
    // On a host, CUDA has a setuid helper create this file.
    let appears_on_demand = |device: &Device| {
        device.path.ends_with("-uvm")
            && device.access == Access::Missing
            && !surroundings.in_container()
    };
    let troubles: Vec<_> = gpus
        .controls
        .iter()
        .filter(|device| !appears_on_demand(device))
        .filter_map(trouble)
        .collect();
    let runtime = if gpus.vendor == Some(Vendor::Amd) {
        "ROCm"
    } else {
        "CUDA"
    };
    let finding = unprovided(
        case,
        format!("{runtime} cannot start without its control devices"),
    )
    .cause(list(&troubles));
    let is_wanted =
        gpus.allocated > 0 || case.policy.needs.gpus.is_some() || surroundings.in_container();
    (!troubles.is_empty()).then(|| {
        finding
            .about(Subject::aspect("controls"))
            .concerning(Concern::Any)
            .doubtful_if(may_be_added || !is_wanted)
    })
}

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

fn disagreeing_variable(case: &Case, gpus: &Gpus) -> Option<Fault> {
    let env = &case.facts.launch.env;
    let first = selection(env, gpus).filter(|_| gpus.usable() > 0 && !gpus.is_sliced)?;
    // HIP numbers anew what ROCR lets through.
    let second = env
        .get("HIP_VISIBLE_DEVICES")
        .filter(|_| first.0 == "ROCR_VISIBLE_DEVICES");
    disagreement(case, gpus, first, gpus.usable()).or_else(|| {
        disagreement(
            case,
            gpus,
            ("HIP_VISIBLE_DEVICES", second?),
            first.1.split(',').count() as u32,
        )
    })
}

fn disagreement(
    case: &Case,
    gpus: &Gpus,
    (name, value): (&str, &str),
    offered: u32,
) -> Option<Fault> {
    // The runtimes stop at the first entry that names no device.
    let names_device = |entry: &&str| {
        entry
            .trim()
            .parse::<u32>()
            .map_or(entry.contains("GPU-") || entry.contains("MIG-"), |index| {
                index < offered
            })
    };
    let (valid, listed) = (
        value.split(',').take_while(names_device).count(),
        value.split(',').filter(|entry| !entry.is_empty()).count(),
    );
    let hides_on_purpose = matches!(value, "" | "-1" | "NoDevFiles");
    // One process of a GPU job, such as TensorBoard, may well be kept off the GPUs.
    let needs_none = gpus.allocated == 0 || case.facts.launch.is_running();
    if valid == listed && valid > 0 || hides_on_purpose && needs_none {
        return None;
    }
    let message = format!(
        "{name}={} selects {valid} of the {} that the task can use",
        excerpt(value),
        count(offered, "GPU")
    );
    let level = Level::fail_if(valid == 0 && gpus.allocated > 0 && !hides_on_purpose);
    Some(
        Finding::new(Id::GpuMissing, level, Owner::Job, message)
            .cause("the usable GPUs are numbered from 0, whatever their numbers on the node")
            .fix(format!("leave {name} as Slurm sets it, or unset it"))
            .about(Subject::Setting(name.into()))
            .concerning(Concern::Any)
            .doubtful_if(case.facts.launch.has_task_prolog),
    )
}

fn describe(case: &Case, gpus: &Gpus) -> Finding {
    let env = &case.facts.launch.env;
    let variables: String = VARIABLES
        .iter()
        .filter_map(|name| Some(format!("; {name}={}", excerpt(env.get(name)?))))
        .collect();
    let vendor = match gpus.vendor {
        Some(Vendor::Nvidia) if gpus.usable() > 0 => "NVIDIA GPU",
        Some(Vendor::Amd) if gpus.usable() > 0 => "AMD GPU",
        Some(Vendor::Nvidia | Vendor::Amd)
            if case.facts.basics.surroundings.has_own_dev && !case.facts.launch.in_slurm() =>
        {
            let message =
                format!("the host has a GPU driver, but this container has no GPU{variables}");
            return Finding::warn(Id::GpuMissing, Owner::Job, message)
                .fix(give(&case.facts.basics.surroundings, Lack::Gpus));
        }
        _ => {
            return Finding::skip(
                Id::GpuMissing,
                format!("no NVIDIA or AMD GPU to use{variables}"),
            );
        }
    };
    let usable = gpus
        .devices
        .iter()
        .filter(|node| trouble(node).is_none())
        .map(|node| node.path.trim_start_matches("/dev/"));
    let models: String = gpus
        .models
        .iter()
        .map(|model| format!(" ({})", excerpt(model)))
        .collect();
    Finding::ok(
        Id::GpuMissing,
        format!(
            "{}{models}: {}{variables}",
            count(gpus.usable(), vendor),
            list(usable)
        ),
    )
}

fn isolated(case: &Case, gpus: &Gpus) -> Option<Fault> {
    let (launch, may_use_nccl) = (
        &case.facts.launch,
        case.facts.workload.evidence(Stack::Nccl) > Some(Evidence::Guessed),
    );
    let sees_part = gpus.usable() > 0 && (gpus.usable() < gpus.allocated || gpus.usable() == 1);
    (may_use_nccl && launch.local_tasks > 1 && binds_per_task(&launch.env) && sees_part).then(
        || {
            Finding::warn(
            Id::GpuIsolated,
            Owner::Job,
            "each task can see only its own GPU, so NCCL's peer access between the GPUs can fail",
        )
        .cause("--gpus-per-task and --gpu-bind hide the other tasks' GPUs with the device cgroup")
        .fix("add --gpu-bind=none, or request the GPUs with --gpus-per-node")
        .concerning(Concern::Setting(Stack::Nccl))
        },
    )
}
