//! Where we are: host or container, and on which CPUs.

use super::{Env, Launch, Reading, Root, Unreadable};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

const STATUS: &str = "/proc/self/status";
const MOST_CPUS: u64 = 1 << 16;

#[derive(Debug, Default)]
pub struct Surroundings {
    /// The container runtime, or `None` on a host.
    pub runtime: Option<String>,
    pub details: Option<Details>,
}

#[derive(Debug)]
pub struct Details {
    pub hostname: Option<String>,
    pub init: Option<String>,
    pub private_namespaces: Vec<&'static str>,
}

pub fn read(root: &Root, launch: &Launch, in_full: bool) -> Surroundings {
    let line = |path| root.read(path).ok().map(|text| text.trim().to_owned());
    let details = in_full.then(|| Details {
        hostname: line("/proc/sys/kernel/hostname"),
        init: line("/proc/1/comm"),
        private_namespaces: private_namespaces(root),
    });
    let isolated = details.as_ref().is_some_and(|details| details.private_namespaces.contains(&"pid"));
    let runtime = runtime(root, launch).or_else(|| isolated.then(|| "unknown runtime".into()));
    Surroundings { runtime, details }
}

pub fn runtime(root: &Root, launch: &Launch) -> Option<String> {
    if launch.bundle.is_some() {
        return Some("OCI bundle".into());
    }
    let variables = [
        ("APPTAINER_CONTAINER", "Apptainer"),
        ("SINGULARITY_CONTAINER", "Singularity"),
        ("ENROOT_PID", "enroot"),
        ("CH_RUNNING", "Charliecloud"),
        ("SHIFTER_RUNTIME", "Shifter"),
        ("KUBERNETES_SERVICE_HOST", "Kubernetes"),
    ];
    let files =
        [("/run/.containerenv", "podman"), ("/.dockerenv", "Docker"), ("/.singularity.d", "Apptainer")];
    // A step inherits the variables of the container that it was submitted from.
    let trusts_variables = root.is_host() && !launch.in_plugin();
    let by_variable = variables.iter().find(|(name, _)| trusts_variables && launch.env.has(name));
    let marked = by_variable.or_else(|| files.iter().find(|(path, _)| root.exists(path)));
    let named = launch.env.get("container").filter(|_| trusts_variables);
    let runtime = marked.map(|(_, runtime)| *runtime).or(named);
    // enroot, like every rootless runtime, maps a single user.
    let mapped = || (!in_initial_user_namespace(root)?).then_some("user namespace");
    runtime.or_else(mapped).map(String::from)
}

pub fn in_initial_user_namespace(root: &Root) -> Option<bool> {
    Some(root.read("/proc/self/uid_map").ok()?.split_whitespace().eq(["0", "0", "4294967295"]))
}

fn private_namespaces(root: &Root) -> Vec<&'static str> {
    let inode = |process: &str, kind: &str| {
        let link = root.link_target(format!("/proc/{process}/ns/{kind}"))?;
        link.to_str()?.split(['[', ']']).nth(1)?.parse::<u32>().ok()
    };
    // The kernel gives the host's namespaces fixed numbers, except for these two.
    let fixed = [
        ("pid", 0xEFFF_FFFC),
        ("user", 0xEFFF_FFFD),
        ("uts", 0xEFFF_FFFE),
        ("ipc", 0xEFFF_FFFF),
        ("cgroup", 0xEFFF_FFFB),
    ];
    let hosts = fixed
        .map(|(kind, host)| (kind, Some(host)))
        .into_iter()
        .chain(["mnt", "net"].map(|kind| (kind, inode("1", kind))));
    hosts
        .filter(|(kind, host)| host.zip(inode("self", kind)).is_some_and(|(host, own)| host != own))
        .map(|(kind, _)| kind)
        .collect()
}

/// Whether this is one of several tasks of a step, although its environment no longer says so.
pub fn lost_step_environment(root: &Root, env: &Env) -> bool {
    !env.places_a_task() && (has_sibling_tasks(root) || is_child_of_a_task(root))
}

fn has_sibling_tasks(root: &Root) -> bool {
    let Some(location) = super::cgroup::locate(root).ok().and_then(|found| found.unified) else {
        return false;
    };
    let Some((step, task)) =
        location.path.split_once("/user/task_").filter(|(step, _)| step.contains("/step_"))
    else {
        return false;
    };
    let is_task =
        |name: &&String| name.strip_prefix("task_").is_some_and(|number| number.parse::<u32>().is_ok());
    let names = location.mount.dir.subdir(&format!("{step}/user")).and_then(|dir| dir.subdir_names());
    task.starts_with(|c| matches!(c, '1'..='9'))
        || names.unwrap_or_default().iter().filter(is_task).count() > 1
}

/// A container's launcher keeps the variables that it withholds from its child.
fn is_child_of_a_task(root: &Root) -> bool {
    let parent = |pid: &String| {
        let status = root.read(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| Some(line.strip_prefix("PPid:")?.trim().to_owned()))
    };
    let mut ancestors = std::iter::successors(Some("self".to_owned()), parent).skip(1).take(16);
    let tasks = ancestors.find_map(|pid| {
        let environment = root.read(format!("/proc/{pid}/environ")).ok()?;
        environment
            .split('\0')
            .find_map(|entry| entry.strip_prefix("SLURM_STEP_NUM_TASKS=")?.parse::<u32>().ok())
    });
    tasks > Some(1)
}

pub fn status_field(root: &Root, key: &str) -> Reading<String> {
    let status = root.read(STATUS)?;
    let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    value.map(|value| value.trim().into()).ok_or_else(|| Unreadable::new(STATUS, format!("it has no {key}")))
}

pub fn allowed_cpus(root: &Root) -> Reading<Vec<u64>> {
    if root.is_live()
        && let Ok(set) = sched_getaffinity(Pid::from_raw(0))
    {
        return Ok((0..CpuSet::count())
            .filter(|cpu| set.is_set(*cpu) == Ok(true))
            .map(|cpu| cpu as u64)
            .collect());
    }
    let list = status_field(root, "Cpus_allowed_list")?;
    parse_cpu_list(&list).ok_or_else(|| Unreadable::malformed(STATUS, &list))
}

/// `0-3,8`.
pub fn parse_cpu_list(text: &str) -> Option<Vec<u64>> {
    let mut cpus = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
        if first > last || last >= MOST_CPUS || cpus.last().is_some_and(|previous| *previous >= first) {
            return None;
        }
        cpus.extend(first..=last);
    }
    Some(cpus)
}
