//! GPU device nodes, and what Slurm says that it allocated. No vendor library is loaded.

use super::root::Access;
use super::{Launch, Root};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vendor {
    Nvidia,
    Amd,
    /// Intel, Habana and the like, which we do not judge.
    Other,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub path: String,
    pub access: Access,
}

#[derive(Clone, Debug, Default)]
pub struct Gpus {
    /// To the step, on this node.
    pub allocated: u32,
    pub vendor: Option<Vendor>,
    pub devices: Vec<Node>,
    pub controls: Vec<Node>,
    pub models: Vec<String>,
    /// MIG is in use, so several GPUs may lie behind one device node.
    pub is_sliced: bool,
}

impl Gpus {
    pub fn usable(&self) -> u32 {
        self.devices.iter().filter(|node| matches!(node.access, Access::Granted | Access::Unknown(_))).count()
            as u32
    }
}

pub fn read(root: &Root, launch: &Launch, always: bool) -> Gpus {
    let allocated = allocated(launch);
    if allocated == 0 && !always {
        return Gpus::default();
    }
    let node = |path: String| Node { access: root.access(&path, launch.for_any_user), path };
    let numbered = |dir: &str, stem: &str| -> Vec<String> {
        let names = root.list(dir).unwrap_or_default().into_iter();
        names
            .filter(|name| name.strip_prefix(stem).is_some_and(|number| number.parse::<u32>().is_ok()))
            .collect()
    };
    let nvidia = numbered("/dev", "nvidia");
    let any = |paths: &[&str]| paths.iter().any(|path| root.exists(path));
    let (vendor, devices, controls) = if !nvidia.is_empty()
        || any(&["/dev/nvidiactl", "/proc/driver/nvidia", "/sys/module/nvidia"])
    {
        let devices = nvidia.iter().map(|name| format!("/dev/{name}")).collect();
        (Some(Vendor::Nvidia), devices, vec!["/dev/nvidiactl", "/dev/nvidia-uvm"])
    } else if any(&["/dev/kfd", "/sys/class/kfd"]) {
        let is_foreign = |name: &String| {
            root.read(format!("/sys/class/drm/{name}/device/vendor")).is_ok_and(|id| id.trim() != "0x1002")
        };
        let devices = numbered("/dev/dri", "renderD").into_iter().filter(|name| !is_foreign(name));
        (Some(Vendor::Amd), devices.map(|name| format!("/dev/dri/{name}")).collect(), vec!["/dev/kfd"])
    } else {
        let other = any(&["/dev/accel", "/dev/dxg"]) || !numbered("/dev/dri", "renderD").is_empty();
        (other.then_some(Vendor::Other), Vec::new(), Vec::new())
    };
    Gpus {
        allocated,
        vendor,
        // Every host has the first two, for configuring and monitoring.
        is_sliced: vendor == Some(Vendor::Nvidia) && numbered("/dev/nvidia-caps", "nvidia-cap").len() > 2,
        devices: devices.into_iter().map(node).collect(),
        controls: controls.into_iter().map(String::from).map(node).collect(),
        // Reading these enters the driver, which is too much to ask of every launch.
        models: if vendor == Some(Vendor::Nvidia) && !launch.in_plugin() {
            nvidia_models(root)
        } else {
            Vec::new()
        },
    }
}

fn allocated(launch: &Launch) -> u32 {
    let env = &launch.env;
    // A step inherits SLURM_JOB_GPUS from its batch script, whatever it got itself.
    let in_step = env.has("SLURM_STEP_ID") && !launch.is_shell;
    let listed = env.get("SLURM_STEP_GPUS").or(env.get("SLURM_JOB_GPUS").filter(|_| !in_step));
    let listed = listed.map(|list| list.split(',').filter(|item| !item.is_empty()).count() as u32);
    env.number("SLURM_GPUS_ON_NODE").or(listed).unwrap_or(0)
}

fn nvidia_models(root: &Root) -> Vec<String> {
    const GPUS: &str = "/proc/driver/nvidia/gpus";
    let addresses = root.list(GPUS).unwrap_or_default();
    let mut models: Vec<_> = addresses
        .iter()
        .filter_map(|address| {
            let information = root.read(format!("{GPUS}/{address}/information")).ok()?;
            information.lines().find_map(|line| Some(line.strip_prefix("Model:")?.trim().to_owned()))
        })
        .collect();
    models.sort();
    models.dedup();
    models
}
