//! NVIDIA's kernel module, and the libraries that must match it. None of them is loaded.

use crate::files::{Root, noted};
use crate::workload::Launch;
use crate::workload::loader::{Closure, is_in_system_dir};
use serde::{Deserialize, Serialize};

/// NVIDIA's driver, which is a kernel module and libraries.
#[derive(Debug)]
pub struct Driver {
    /// The version of the kernel module.
    pub module: String,
    pub libraries: Libraries,
}

/// The driver's libraries that the program would load.
#[derive(Debug, Serialize, Deserialize)]
pub struct Libraries {
    pub cuda: Option<Library>,
    pub management: Option<Library>,
    /// The real loader may find what we did not.
    pub is_doubtful: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Library {
    /// Links in this path are resolved.
    pub path: String,
    /// This comes from the file's name. A runtime that binds it as `libcuda.so.1` leaves none.
    pub version: Option<String>,
    pub is_the_systems: bool,
}

/// Returns `None` if no module is loaded.
pub fn read(root: &Root, launch: &Launch, closure: Option<&Closure>) -> Option<Driver> {
    let module = noted(root.read("/sys/module/nvidia/version"))?
        .trim()
        .to_owned();
    let libraries = root.answer("gpu libraries", || {
        let mut closure = closure
            .cloned()
            .unwrap_or_else(|| Closure::empty(root, launch));
        let cuda = find_library(root, &mut closure, "libcuda.so.1");
        let management = find_library(root, &mut closure, "libnvidia-ml.so.1");
        Libraries {
            cuda,
            management,
            is_doubtful: !closure.doubts.is_empty(),
        }
    });
    if !is_version(&module) {
        return None;
    }
    Some(Driver { module, libraries })
}

fn find_library(root: &Root, closure: &mut Closure, name: &str) -> Option<Library> {
    let index = closure.dlopen(root, name, 0)?;
    let found = &closure.objects[index].path;
    let path = root.resolve(found).ok()?.to_string_lossy().into_owned();
    let version = match path.rsplit_once(".so.") {
        Some((_, version)) if is_version(version) => Some(version.to_owned()),
        _ => None,
    };
    Some(Library {
        path,
        version,
        is_the_systems: is_in_system_dir(found),
    })
}

/// Whether the text is a driver's version, such as `570.133.20`.
fn is_version(text: &str) -> bool {
    text.split('.').all(|number| number.parse::<u32>().is_ok()) && text.find('.') >= Some(3)
}
