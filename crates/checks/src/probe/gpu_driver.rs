//! NVIDIA's kernel module, and the libraries that must match it. None of them is loaded.

use crate::files::{Root, noted};
use crate::workload::Launch;
use crate::workload::loader::{Closure, is_in_system_dir};
use serde::{Deserialize, Serialize};

#[derive(Debug)]
pub struct Driver {
    pub module: String,
    pub libraries: Libraries,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Libraries {
    pub cuda: Option<Library>,
    pub management: Option<Library>,
    /// The real loader may find what we did not.
    pub is_doubtful: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Library {
    /// With links resolved.
    pub path: String,
    /// From the file's name. A runtime that binds it as `libcuda.so.1` leaves none.
    pub version: Option<String>,
    pub is_the_systems: bool,
}

/// `None` if no module is loaded.
pub fn read(root: &Root, launch: &Launch, closure: Option<&Closure>) -> Option<Driver> {
    let module = noted(root.read("/sys/module/nvidia/version"))?
        .trim()
        .to_owned();
    let libraries = root.answer("gpu libraries", || {
        let mut closure = closure
            .cloned()
            .unwrap_or_else(|| Closure::empty(root, launch));
        let [cuda, management] = ["libcuda.so.1", "libnvidia-ml.so.1"].map(|name| {
            let index = closure.dlopen(root, name, 0)?;
            let path = root
                .resolve(&closure.objects[index].path)
                .ok()?
                .to_string_lossy()
                .into_owned();
            let version = path
                .rsplit_once(".so.")
                .map(|(_, version)| version)
                .filter(|version| is_version(version));
            Some(Library {
                is_the_systems: is_in_system_dir(&closure.objects[index].path),
                version: version.map(String::from),
                path,
            })
        });
        Libraries {
            cuda,
            management,
            is_doubtful: !closure.doubts.is_empty(),
        }
    });
    is_version(&module).then_some(Driver { module, libraries })
}

/// As `570.133.20`.
fn is_version(text: &str) -> bool {
    text.split('.').all(|number| number.parse::<u32>().is_ok()) && text.find('.') >= Some(3)
}
