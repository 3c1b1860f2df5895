//! Which of the step's GPUs lies at a PCI address.

use crate::os::{spawn_masked, with_timeout};
use nix::unistd::{AccessFlags, access};
use std::fs;
use std::sync::{Mutex, Once};
use std::time::Duration;
use step::kernel_log::gpu_errors::GpuError;
use step::signs::gpus::{OwnGpus, device_minor};

const NVIDIA_GPUS: &str = "/proc/driver/nvidia/gpus";
const DRIVER_TIMEOUT: Duration = Duration::from_millis(500);

struct Gpu {
    address: String,
    /// This is the N of `/dev/nvidiaN`.
    number: u32,
}

static IDENTIFIED: Mutex<Vec<Gpu>> = Mutex::new(Vec::new());

/// Asks for the GPUs' addresses once, at the step's start, since a driver that has a fault may never answer.
pub fn identify(own: OwnGpus) {
    static BEGUN: Once = Once::new();
    if !own.is_empty() {
        BEGUN.call_once(|| {
            let _ = spawn_masked("preflight-gpus", move || find_own(own));
        });
    }
}

fn find_own(own: OwnGpus) {
    let mut entries = fs::read_dir(NVIDIA_GPUS).into_iter().flatten().flatten();
    let wanted = own.count();
    let mut found = 0;
    while found < wanted
        && let Some(entry) = entries.next()
    {
        if let Some(number) = identify_one(&entry)
            && own.contains(number)
        {
            found += 1;
        }
    }
    log::debug!("{found} GPUs are identified");
}

fn identify_one(entry: &fs::DirEntry) -> Option<u32> {
    let address = entry.file_name().into_string().ok()?;
    let number = ask_nvidias_driver(&address)?;
    IDENTIFIED.lock().ok()?.push(Gpu { address, number });
    Some(number)
}

fn ask_nvidias_driver(address: &str) -> Option<u32> {
    let text = fs::read_to_string(format!("{NVIDIA_GPUS}/{address}/information")).ok()?;
    device_minor(&text)
}

/// Returns the device file of the GPU that has this error, if that GPU is the step's.
///
/// The task has said which are the step's. The job's device filter, which holds for this thread too, must agree.
pub fn own_device(error: &GpuError, own: OwnGpus) -> Option<String> {
    let (stem, number) = if error.xid.is_some() {
        ("/dev/nvidia", nvidia_number(&error.address)?)
    } else {
        ("/dev/dri/renderD", render_number(&error.address)?)
    };
    let device = format!("{stem}{number}");
    let is_allowed = access(&*device, AccessFlags::R_OK | AccessFlags::W_OK).is_ok();
    if !is_allowed || !own.contains(number) {
        return None;
    }
    Some(device)
}

fn nvidia_number(address: &str) -> Option<u32> {
    let identified = IDENTIFIED.lock().ok()?;
    if let Some(gpu) = identified.iter().find(|gpu| gpu.address == address) {
        return Some(gpu.number);
    }
    drop(identified);
    let address = address.to_owned();
    with_timeout(DRIVER_TIMEOUT, move || ask_nvidias_driver(&address)).ok()?
}

fn render_number(address: &str) -> Option<u32> {
    let entries = fs::read_dir(format!("/sys/bus/pci/devices/{address}/drm")).ok()?;
    entries.flatten().find_map(|entry| {
        let name = entry.file_name();
        name.to_str()?.strip_prefix("renderD")?.parse().ok()
    })
}
