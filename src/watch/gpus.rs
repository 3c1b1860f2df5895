//! Which of the step's GPUs lies at a PCI address.

use crate::os::{spawn_masked, with_timeout};
use crate::prepared::Prepared;
use crate::shared_page::SharedPage;
use nix::unistd::{AccessFlags, access};
use std::fs;
use std::sync::{Mutex, Once};
use std::time::Duration;
use step::kernel_log::gpu_errors::GpuError;

const NVIDIA_GPUS: &str = "/proc/driver/nvidia/gpus";
const DRIVER_TIMEOUT: Duration = Duration::from_millis(500);

/// Each address, with the number of its device file.
static IDENTIFIED: Mutex<Vec<(String, u32)>> = Mutex::new(Vec::new());

/// Once, at the step's start, since a driver that has a fault may never answer.
pub fn identify(page: SharedPage) {
    static BEGUN: Once = Once::new();
    if page.has_gpus() {
        BEGUN.call_once(|| _ = spawn_masked("preflight-gpus", move || find_own(page)));
    }
}

fn find_own(page: SharedPage) {
    let addresses = fs::read_dir(NVIDIA_GPUS).into_iter().flatten().flatten();
    let own = addresses.filter_map(|entry| {
        let address = entry.file_name().into_string().ok()?;
        let number = ask_nvidias_driver(&address)?;
        IDENTIFIED.lock().ok()?.push((address, number));
        page.has_gpu(number).then_some(number)
    });
    let found = own.take(page.gpu_count()).count();
    log::debug!("{found} GPUs are identified");
}

fn ask_nvidias_driver(address: &str) -> Option<u32> {
    let text = fs::read_to_string(format!("{NVIDIA_GPUS}/{address}/information")).ok()?;
    text.lines()
        .find_map(|line| line.strip_prefix("Device Minor:"))?
        .trim()
        .parse()
        .ok()
}

/// The task has said which are the step's. The job's device filter, which holds for this thread too, must agree.
pub fn own_device(error: &GpuError, prepared: &Prepared) -> Option<String> {
    let address = error.address.clone();
    let (stem, number) = if error.xid.is_some() {
        let known = IDENTIFIED
            .lock()
            .ok()?
            .iter()
            .find(|(known, _)| *known == address)
            .map(|(_, number)| *number);
        (
            "/dev/nvidia",
            known.or_else(|| {
                with_timeout(DRIVER_TIMEOUT, move || ask_nvidias_driver(&address)).ok()?
            })?,
        )
    } else {
        let mut entries = fs::read_dir(format!("/sys/bus/pci/devices/{address}/drm"))
            .ok()?
            .flatten();
        (
            "/dev/dri/renderD",
            entries.find_map(|entry| {
                entry
                    .file_name()
                    .to_str()?
                    .strip_prefix("renderD")?
                    .parse()
                    .ok()
            })?,
        )
    };
    let device = format!("{stem}{number}");
    let is_allowed = access(&*device, AccessFlags::R_OK | AccessFlags::W_OK).is_ok();
    (is_allowed && prepared.page.has_gpu(number)).then_some(device)
}
