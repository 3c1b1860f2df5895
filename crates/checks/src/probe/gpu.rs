//! GPU device files, and what Slurm says that it allocated. No vendor library is loaded.

use crate::files::{Access, Root, noted};
use crate::workload::Launch;
use serde::{Deserialize, Serialize};
use std::io::Read;
use std::ops::RangeInclusive;

const NVIDIA_GPUS: &str = "/proc/driver/nvidia/gpus";
const KFD_NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
const AMD_VENDOR_ID: &str = "0x1002";
/// The other files in /dev/nvidia-caps are for managing and monitoring, and exist without MIG.
const MIG_INSTANCES: RangeInclusive<u32> = 3..=4322;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vendor {
    Nvidia,
    Amd,
    /// We do not judge the devices of Intel, Habana and the like.
    Other,
}

impl Vendor {
    /// The device files that a program needs beside those of its GPUs.
    fn controls(self) -> &'static [&'static str] {
        match self {
            Self::Nvidia => &["/dev/nvidiactl", "/dev/nvidia-uvm"],
            Self::Amd => &["/dev/kfd"],
            Self::Other => &[],
        }
    }
}

/// A device file, and whether it can be opened.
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

/// The GPUs as the step sees them.
#[derive(Clone, Debug, Default)]
pub struct Gpus {
    /// How many Slurm has allocated to the step on this node.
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
    /// How many of the GPUs' device files can be opened.
    pub fn usable(&self) -> u32 {
        self.usable_devices().count() as u32
    }

    fn usable_devices(&self) -> impl Iterator<Item = &Device> {
        self.devices
            .iter()
            .filter(|device| device.access.may_open())
    }

    /// The numbers of the step's device files. The device filter tells best, unless there is none or it is the task's.
    pub fn of_the_step(&self, launch: &Launch) -> Vec<u32> {
        if self.allocated == 0 {
            return Vec::new();
        }
        let number = |device: &Device| number_of(&device.path);
        if self.allocated == self.usable() {
            return self.usable_devices().filter_map(number).collect();
        }
        let variable = if launch.is_shell {
            "SLURM_JOB_GPUS"
        } else {
            "SLURM_STEP_GPUS"
        };
        let listed = launch.env.get(variable).unwrap_or_default();
        listed
            .split(',')
            .filter_map(|index| self.devices.get(index.parse::<usize>().ok()?))
            .filter_map(number)
            .collect()
    }
}

/// Reads the GPUs. Without `always`, nothing is read for a job that has none.
pub fn read(root: &Root, launch: &Launch, always: bool) -> Gpus {
    // sbatch passes on SLURM_STEP_GPUS and SLURM_JOB_GPUS from the job that calls it. Only this is set anew.
    let allocated = launch.env.number("SLURM_GPUS_ON_NODE").unwrap_or(0);
    if allocated == 0 && launch.in_slurm() && !always {
        return Gpus::default();
    }
    let mut gpus = Gpus {
        allocated,
        ..Gpus::default()
    };
    if let Some((vendor, paths)) = find_devices(root) {
        let device = |path: &str| Device {
            access: root.access(path, launch.is_health_check()),
            path: path.into(),
        };
        gpus.vendor = Some(vendor);
        gpus.devices = paths.iter().map(|path| device(path)).collect();
        gpus.controls = vendor.controls().iter().map(|path| device(path)).collect();
    }
    gpus.are_the_jobs = allocated > 0 || (!launch.in_slurm() && gpus.usable() > 0);
    if gpus.vendor == Some(Vendor::Nvidia) {
        gpus.is_sliced = numbered(root, "/dev/nvidia-caps/nvidia-cap")
            .iter()
            .any(|cap| MIG_INSTANCES.contains(cap));
        gpus.lost = root.answer("lost gpus", || lost_nvidia(root));
        // Reading these enters the driver, which is too much to ask of every launch.
        if !launch.is_a_steps() {
            gpus.models = nvidia_models(root);
        }
    } else if gpus.vendor == Some(Vendor::Amd) {
        gpus.lost = root.answer("lost gpus", || lost_amd(root, &gpus.devices));
    }
    gpus
}

/// The vendor of the node's GPUs, and the paths of their device files.
fn find_devices(root: &Root) -> Option<(Vendor, Vec<String>)> {
    let any = |paths: &[&str]| paths.iter().any(|path| root.exists(path));
    let nvidia = numbered(root, "/dev/nvidia");
    if !nvidia.is_empty()
        || any(&[
            "/dev/nvidiactl",
            "/proc/driver/nvidia",
            "/sys/module/nvidia",
        ])
    {
        let paths = nvidia.iter().map(|number| format!("/dev/nvidia{number}"));
        return Some((Vendor::Nvidia, paths.collect()));
    }
    if any(&["/dev/kfd", "/sys/class/kfd"]) {
        let numbers = amd_render_nodes(root);
        let paths = numbers
            .iter()
            .map(|number| format!("/dev/dri/renderD{number}"));
        return Some((Vendor::Amd, paths.collect()));
    }
    if any(&["/dev/accel", "/dev/dxg"]) || !numbered(root, "/dev/dri/renderD").is_empty() {
        return Some((Vendor::Other, Vec::new()));
    }
    None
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
    let nodes = noted(root.list(KFD_NODES)).unwrap_or_default();
    let in_use: Vec<_> = nodes
        .iter()
        .filter_map(|node| render_node_of(root, node))
        .collect();
    let mut present = numbered(root, "/dev/dri/renderD");
    if in_use.is_empty() {
        present.retain(|number| may_be_an_amd_gpu(root, *number));
    } else {
        present.retain(|number| in_use.contains(number));
    }
    present
}

/// The number of the render node that belongs to one of KFD's nodes, if that is a GPU.
fn render_node_of(root: &Root, node: &str) -> Option<u32> {
    // The device cgroup also hides the properties of other jobs' GPUs.
    let properties = noted(root.read(format!("{KFD_NODES}/{node}/properties")))?;
    let value = |key| {
        properties
            .lines()
            .find_map(|line| line.strip_prefix(key)?.trim().parse::<u32>().ok())
    };
    if value("simd_count ")? == 0 {
        return None;
    }
    value("drm_render_minor ")
}

fn may_be_an_amd_gpu(root: &Root, number: u32) -> bool {
    let read = |name: &str| root.read(format!("/sys/class/drm/renderD{number}/device/{name}"));
    if read("vendor").is_ok_and(|id| id.trim() != AMD_VENDOR_ID) {
        return false;
    }
    !read("modalias").is_ok_and(|alias| alias.starts_with("platform:"))
}

/// A device that is gone reads as all ones. The first four bytes do so for any virtual function.
fn is_off_the_bus(root: &Root, device_dir: &str) -> bool {
    let mut header = [0; 16];
    let Some((mut config, _)) = noted(root.open(format!("{device_dir}/config"))) else {
        return false;
    };
    config.read_exact(&mut header).is_ok() && header == [0xff; 16]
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
    let mut lost = Vec::new();
    for address in addresses {
        let minor =
            information(root, &address, "Device Minor:").and_then(|text| text.parse::<u32>().ok());
        let device = minor.map(|minor| format!("/dev/nvidia{minor}"));
        lost.push(Lost { address, device });
    }
    lost
}

fn lost_amd(root: &Root, devices: &[Device]) -> Vec<Lost> {
    let mut lost = Vec::new();
    for device in devices {
        let name = device.path.rsplit('/').next().unwrap_or_default();
        let dir = format!("/sys/class/drm/{name}/device");
        if !is_off_the_bus(root, &dir) {
            continue;
        }
        let target = root.link_target(&dir).unwrap_or_default();
        let address = match target.file_name() {
            Some(name) => name.to_string_lossy().into_owned(),
            None => device.path.clone(),
        };
        lost.push(Lost {
            address,
            device: Some(device.path.clone()),
        });
    }
    lost
}

/// One value from the file that NVIDIA's driver keeps for the GPU at this PCI address.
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
