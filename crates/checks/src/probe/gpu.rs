//! GPU device files, and what Slurm says that it allocated. No vendor library is loaded.

use crate::files::{Access, Root, noted};
use crate::workload::Launch;
use serde::{Deserialize, Serialize};
use std::io::Read;
use std::ops::RangeInclusive;

const NVIDIA_GPUS: &str = "/proc/driver/nvidia/gpus";
const KFD_NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
/// The other files in /dev/nvidia-caps are for managing and monitoring, and exist without MIG.
const MIG_INSTANCES: RangeInclusive<u32> = 3..=4322;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vendor {
    Nvidia,
    Amd,
    /// Intel, Habana and the like, which we do not judge.
    Other,
}

#[derive(Clone, Debug)]
pub struct Device {
    pub path: String,
    pub access: Access,
}

/// A GPU that no longer answers on the PCI bus. It keeps its device file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lost {
    pub address: String,
    pub device: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Gpus {
    /// To the step, on this node.
    pub allocated: u32,
    /// Slurm has allocated some, or there is no Slurm and some can be used.
    pub are_the_jobs: bool,
    pub vendor: Option<Vendor>,
    pub devices: Vec<Device>,
    pub controls: Vec<Device>,
    pub lost: Vec<Lost>,
    pub models: Vec<String>,
    /// MIG is in use, so several GPUs may lie behind one device file.
    pub is_sliced: bool,
}

impl Gpus {
    pub fn usable(&self) -> u32 {
        self.devices
            .iter()
            .filter(|device| device.access.may_open())
            .count() as u32
    }

    /// The numbers of the step's device files. The device filter tells best, unless there is none or it is the task's.
    pub fn of_the_step(&self, launch: &Launch) -> Vec<u32> {
        let listed = launch
            .env
            .get(if launch.is_shell {
                "SLURM_JOB_GPUS"
            } else {
                "SLURM_STEP_GPUS"
            })
            .unwrap_or_default();
        let devices: Vec<_> = match self.allocated {
            0 => Vec::new(),
            allocated if allocated == self.usable() => self
                .devices
                .iter()
                .filter(|device| device.access.may_open())
                .collect(),
            _ => listed
                .split(',')
                .filter_map(|index| self.devices.get(index.parse::<usize>().ok()?))
                .collect(),
        };
        devices
            .iter()
            .filter_map(|device| number_of(&device.path))
            .collect()
    }
}

pub fn read(root: &Root, launch: &Launch, always: bool) -> Gpus {
    // sbatch passes on SLURM_STEP_GPUS and SLURM_JOB_GPUS from the job that calls it. Only this is set anew.
    let allocated = launch.env.number("SLURM_GPUS_ON_NODE").unwrap_or(0);
    if allocated == 0 && launch.in_slurm() && !always {
        return Gpus::default();
    }
    let any = |paths: &[&str]| paths.iter().any(|path| root.exists(path));
    let nvidia = numbered(root, "/dev/nvidia");
    let (vendor, devices, controls) = if !nvidia.is_empty()
        || any(&[
            "/dev/nvidiactl",
            "/proc/driver/nvidia",
            "/sys/module/nvidia",
        ]) {
        let devices = nvidia
            .iter()
            .map(|number| format!("/dev/nvidia{number}"))
            .collect();
        (
            Some(Vendor::Nvidia),
            devices,
            &["/dev/nvidiactl", "/dev/nvidia-uvm"][..],
        )
    } else if any(&["/dev/kfd", "/sys/class/kfd"]) {
        let devices = amd_render_nodes(root)
            .into_iter()
            .map(|number| format!("/dev/dri/renderD{number}"));
        (Some(Vendor::Amd), devices.collect(), &["/dev/kfd"][..])
    } else {
        let other =
            any(&["/dev/accel", "/dev/dxg"]) || !numbered(root, "/dev/dri/renderD").is_empty();
        (other.then_some(Vendor::Other), Vec::new(), &[][..])
    };
    let device = |path: &str| Device {
        access: root.access(path, launch.is_health_check()),
        path: path.into(),
    };
    let mut gpus = Gpus {
        allocated,
        vendor,
        devices: devices.iter().map(|path: &String| device(path)).collect(),
        controls: controls.iter().map(|path| device(path)).collect(),
        ..Gpus::default()
    };
    gpus.are_the_jobs = allocated > 0 || !launch.in_slurm() && gpus.usable() > 0;
    if vendor == Some(Vendor::Nvidia) {
        gpus.is_sliced = numbered(root, "/dev/nvidia-caps/nvidia-cap")
            .iter()
            .any(|cap| MIG_INSTANCES.contains(cap));
        gpus.lost = root.answer("lost gpus", || lost_nvidia(root));
        // Reading these enters the driver, which is too much to ask of every launch.
        if !launch.is_a_steps() {
            gpus.models = nvidia_models(root);
        }
    } else if vendor == Some(Vendor::Amd) {
        gpus.lost = root.answer("lost gpus", || lost_amd(root, &gpus.devices));
    }
    gpus
}

/// The N of `/dev/nvidiaN` or `/dev/dri/renderDN`.
pub fn number_of(device: &str) -> Option<u32> {
    device
        .trim_start_matches(|c: char| !c.is_ascii_digit())
        .parse()
        .ok()
}

/// The N of each file that is named `stem` and a number.
fn numbered(root: &Root, stem: &str) -> Vec<u32> {
    let (dir, start) = stem.rsplit_once('/').unwrap_or_default();
    let names = noted(root.list(dir)).unwrap_or_default();
    let numbers = names
        .iter()
        .filter_map(|name| name.strip_prefix(start)?.parse().ok());
    numbers
        .filter(|number| root.exists(format!("{stem}{number}")))
        .collect()
}

/// amdgpu makes eight render nodes for each MI300, in case it is partitioned. KFD lists those in use.
fn amd_render_nodes(root: &Root) -> Vec<u32> {
    let minor = |node: &String| {
        // The device cgroup also hides the properties of other jobs' GPUs.
        let properties = noted(root.read(format!("{KFD_NODES}/{node}/properties")))?;
        let value = |key| {
            properties
                .lines()
                .find_map(|line| line.strip_prefix(key)?.trim().parse::<u32>().ok())
        };
        value("drm_render_minor ").filter(|_| value("simd_count ") > Some(0))
    };
    let listed: Vec<_> = noted(root.list(KFD_NODES))
        .unwrap_or_default()
        .iter()
        .filter_map(minor)
        .collect();
    let is_gpu = |number: &u32| {
        let read = |name: &str| root.read(format!("/sys/class/drm/renderD{number}/device/{name}"));
        let is_foreign = read("vendor").is_ok_and(|id| id.trim() != "0x1002");
        !is_foreign && !read("modalias").is_ok_and(|alias| alias.starts_with("platform:"))
    };
    let present = numbered(root, "/dev/dri/renderD").into_iter();
    present
        .filter(|number| {
            if listed.is_empty() {
                is_gpu(number)
            } else {
                listed.contains(number)
            }
        })
        .collect()
}

/// A device that is gone reads as all ones. The first four bytes do so for any virtual function.
fn is_off_the_bus(root: &Root, device_dir: &str) -> bool {
    let mut header = [0; 16];
    let config = noted(root.open(format!("{device_dir}/config")));
    config.is_some_and(|(mut file, _)| file.read_exact(&mut header).is_ok()) && header == [0xff; 16]
}

fn lost_nvidia(root: &Root) -> Vec<Lost> {
    let list = |dir| {
        noted(root.list(dir))
            .unwrap_or_default()
            .into_iter()
            .filter(|name| name.contains(':'))
    };
    let mut addresses: Vec<_> = list(NVIDIA_GPUS).collect();
    if addresses.is_empty() {
        addresses.extend(list("/sys/bus/pci/drivers/nvidia"));
    }
    addresses.retain(|address| is_off_the_bus(root, &format!("/sys/bus/pci/devices/{address}")));
    let minor = |address: &str| {
        information(root, address, "Device Minor:")?
            .parse::<u32>()
            .ok()
    };
    let lost = |address: String| Lost {
        device: minor(&address).map(|minor| format!("/dev/nvidia{minor}")),
        address,
    };
    addresses.into_iter().map(lost).collect()
}

fn lost_amd(root: &Root, devices: &[Device]) -> Vec<Lost> {
    let lost = |device: &Device| {
        let dir = format!("/sys/class/drm/{}/device", device.path.rsplit('/').next()?);
        is_off_the_bus(root, &dir).then(|| {
            let target = root.link_target(&dir).unwrap_or_default();
            let address = target
                .file_name()
                .map_or(device.path.as_str().into(), |name| name.to_string_lossy());
            Lost {
                address: address.into_owned(),
                device: Some(device.path.clone()),
            }
        })
    };
    devices.iter().filter_map(lost).collect()
}

fn information(root: &Root, address: &str, key: &str) -> Option<String> {
    let text = noted(root.read(format!("{NVIDIA_GPUS}/{address}/information")))?;
    text.lines()
        .find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()))
}

fn nvidia_models(root: &Root) -> Vec<String> {
    let addresses = root.list(NVIDIA_GPUS).unwrap_or_default();
    let mut models: Vec<_> = addresses
        .iter()
        .filter_map(|address| information(root, address, "Model:"))
        .collect();
    models.sort();
    models.dedup();
    models
}
