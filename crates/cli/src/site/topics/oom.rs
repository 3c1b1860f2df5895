//! Do steps get a memory cgroup for the OOM watcher, with the limit that they asked for?

use crate::site::diagnosis::{Diagnosis, diagnosis};
use crate::site::machine::Machine;
use crate::site::release::Release;
use crate::site::slurm_conf::SlurmConf;
use checks::files::optional;
use log::debug;
use protocol::finding::Level;
use protocol::finding::text::{excerpt, list};
use protocol::policy::parse_switch;

const TOPIC: &str = "oom";
/// From this release, task/cgroup makes no memory cgroup unless the scheduler counts memory.
const FIRST_TO_NEED_COUNTED_MEMORY: Release = Release::new(23, 2);
/// Before this release, the default was select/linear.
const FIRST_WITH_CONS_TRES_DEFAULT: Release = Release::new(23, 11);

pub fn check(conf: &SlurmConf, machine: &Machine) -> Vec<Diagnosis> {
    let mut found = Vec::new();
    if !conf.lists("TaskPlugin", "cgroup") {
        found.push(no_watch(
            "TaskPlugin lacks task/cgroup",
            "add it in slurm.conf",
        ));
    }
    // A login node's kernel says nothing about the compute nodes'.
    let is_compute_node = machine.slurmd.is_some();
    let cgroup_conf =
        optional(SlurmConf::read(&conf.beside("cgroup.conf"))).map(Option::unwrap_or_default);
    match &cgroup_conf {
        Ok(cgroup_conf) => found.extend(cgroups(
            cgroup_conf,
            is_compute_node && machine.has_cgroup_v1,
        )),
        Err(error) => found.push(diagnosis(TOPIC, Level::Unknown, error)),
    }
    found.extend(uncounted_memory(conf, machine.slurm_release));
    if found.is_empty() {
        found.push(diagnosis(
            TOPIC,
            Level::Ok,
            "steps get a memory cgroup to watch",
        ));
    }

    found.extend(partitions_with_uncounted_memory(
        conf,
        machine.slurm_release,
    ));
    if let Ok(cgroup_conf) = &cgroup_conf {
        found.extend(capped_limit(cgroup_conf));
    }
    if is_compute_node && !machine.has_psi {
        found.push(warn(
            "the kernel's pressure information (PSI) is off, so a step that is slowed down at its \
             memory limit gets no memory-throttled report",
            "add psi=1 to the kernel's command line, and reboot; it needs a kernel with CONFIG_PSI",
        ));
    }
    found
}

fn cgroups(cgroup_conf: &SlurmConf, node_has_v1: bool) -> Vec<Diagnosis> {
    let mut found: Vec<_> = cgroup_conf
        .unreadable
        .iter()
        .map(|error| diagnosis(TOPIC, Level::Unknown, error))
        .collect();
    if cgroup_conf.lists("CgroupPlugin", "disabled") {
        found.push(no_watch(
            "CgroupPlugin=disabled turns off all cgroups and their memory limits",
            "set CgroupPlugin=autodetect in cgroup.conf, and restart slurmd",
        ));
    }
    if node_has_v1 || cgroup_conf.lists("CgroupPlugin", "v1") {
        found.push(no_watch(
            "the node uses cgroup v1",
            "boot with systemd.unified_cgroup_hierarchy=1, and leave CgroupPlugin to autodetect",
        ));
    }
    if !constrains_ram(cgroup_conf) {
        found.push(no_watch(
            "ConstrainRAMSpace is off",
            "set ConstrainRAMSpace=yes in cgroup.conf",
        ));
    }
    found
}

fn constrains_ram(cgroup_conf: &SlurmConf) -> bool {
    cgroup_conf
        .get("ConstrainRAMSpace")
        .is_some_and(|value| parse_switch(value) == Ok(true))
}

fn capped_limit(cgroup_conf: &SlurmConf) -> Option<Diagnosis> {
    let percent = cgroup_conf.number("MaxRAMPercent")?;
    let is_capped = percent < 100.0 && constrains_ram(cgroup_conf);
    if !is_capped {
        return None;
    }
    let message = format!(
        "MaxRAMPercent={percent} limits every job to {percent}% of the node's memory, \
         so a job that asks for more can be killed before it uses what it asked for"
    );
    let fix = "remove MaxRAMPercent from cgroup.conf, and keep memory for the system with MemSpecLimit in slurm.conf";
    Some(warn(message, fix))
}

/// Tells whether a `SelectTypeParameters` value has `CR_Memory`, `CR_Core_Memory` or the like.
fn names_memory(parameters: &str) -> bool {
    parameters
        .to_ascii_lowercase()
        .split(',')
        .any(|item| item.ends_with("_memory"))
}

fn is_linear(conf: &SlurmConf, release: Option<Release>) -> bool {
    if conf.get("SelectType").is_some() {
        return conf.lists("SelectType", "linear");
    }
    let Some(release) = release else {
        debug!("Slurm's release is unknown, so SelectType is assumed to be select/cons_tres");
        return false;
    };
    release < FIRST_WITH_CONS_TRES_DEFAULT
}

/// select/cons_tres counts memory by default, and select/linear does not.
fn uncounted_memory(conf: &SlurmConf, release: Option<Release>) -> Option<Diagnosis> {
    let is_linear = is_linear(conf, release);
    let why = match conf.get("SelectTypeParameters") {
        Some(parameters) if names_memory(parameters) => return None,
        Some(parameters) => format!(
            "SelectTypeParameters={} does not count memory",
            excerpt(parameters)
        ),
        None if is_linear => "select/linear does not count memory by default".into(),
        None => return None,
    };
    let cost = if release.is_some_and(|release| release < FIRST_TO_NEED_COUNTED_MEMORY) {
        "jobs can be given more memory than a node has"
    } else {
        "jobs get no memory limit, and the plugin cannot watch for OOM kills"
    };
    let better = if is_linear {
        "CR"
    } else if conf.lists("SelectTypeParameters", "CR_CPU") {
        "CR_CPU"
    } else if conf.lists("SelectTypeParameters", "CR_Socket") {
        "CR_Socket"
    } else {
        "CR_Core"
    };
    let fix =
        format!("use {better}_Memory in SelectTypeParameters in slurm.conf, and set DefMemPerCPU");
    Some(warn(format!("{why}, so {cost}"), fix))
}

fn partitions_with_uncounted_memory(
    conf: &SlurmConf,
    release: Option<Release>,
) -> Option<Diagnosis> {
    // Slurm follows a partition's value only if the cluster allocates cores or sockets.
    let can_be_overridden = match conf.get("SelectTypeParameters") {
        Some(_) => ["CR_Core_Memory", "CR_Socket_Memory"]
            .iter()
            .any(|item| conf.lists("SelectTypeParameters", item)),
        None => !is_linear(conf, release),
    };
    if !can_be_overridden {
        return None;
    }
    let mut names = Vec::new();
    for (name, partition) in &conf.partitions {
        if let Some(parameters) = &partition.select_type_parameters
            && !names_memory(parameters)
        {
            names.push(excerpt(name));
        }
    }
    if names.is_empty() {
        return None;
    }
    let message = format!(
        "a partition's own SelectTypeParameters does not count memory ({}), \
         so jobs there can use more memory than a node has",
        list(names)
    );
    let fix = "use CR_Core_Memory or CR_Socket_Memory on the partition's line in slurm.conf";
    Some(warn(message, fix))
}

fn no_watch(why: &str, fix: &str) -> Diagnosis {
    warn(
        format!("{why}, so the plugin cannot watch for OOM kills"),
        fix,
    )
}

fn warn(message: impl ToString, fix: impl Into<String>) -> Diagnosis {
    diagnosis(TOPIC, Level::Warn, message).fix(fix)
}
