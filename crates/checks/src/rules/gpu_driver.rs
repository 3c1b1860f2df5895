//! The job can load the GPU's driver library, and that fits the kernel module.

use super::advice::{Lack, give};
use super::case::{Case, Concern, Concerning, Fault, owner_of_users_software};
use crate::probe::gpu_driver::{Driver, Library};
use crate::probe::surroundings::Runtime;
use crate::workload::{Blind, Cuda};
use protocol::finding::text::excerpt;
use protocol::finding::{Finding, Id, Owner, Subject};

const DRIVER_LIBRARIES: [&str; 3] = ["libcuda.", "libamdhip64.", "libhsa-runtime64."];

/// A major version of CUDA.
struct Release {
    major: u32,
    /// The first driver for a major version also runs its later minor versions.
    first_driver: u32,
}

const RELEASES: [Release; 3] = [
    Release {
        major: 11,
        first_driver: 450,
    },
    Release {
        major: 12,
        first_driver: 525,
    },
    Release {
        major: 13,
        first_driver: 580,
    },
];
const FIRST_DRIVER_FOR_CU128: u32 = 570;

pub fn is_driver_library(name: &str) -> bool {
    DRIVER_LIBRARIES
        .iter()
        .any(|library| name.starts_with(library))
}

pub fn check(case: &Case) -> Vec<Fault> {
    let Some(fault) = find_fault(case) else {
        return Vec::new();
    };
    // nvidia-container-runtime adds the libraries after our hook.
    let may_be_added = case.facts.basics.surroundings.runtime == Some(Runtime::Bundle);
    vec![fault.doubtful_if(may_be_added)]
}

fn find_fault(case: &Case) -> Option<Fault> {
    let workload = &case.facts.workload;
    let missing = workload
        .missing
        .iter()
        .find(|missing| is_driver_library(&missing.name));
    if let Some(missing) = missing {
        let message = format!(
            "{} cannot start without {}",
            workload.name,
            excerpt(&missing.name)
        );
        let fault = absent(case, message, &missing.name).concerning(Concern::Start);
        return Some(fault.doubtful_if(!workload.doubts.is_empty()));
    }
    // A container's runtime brings the libraries, and the node's own are the health check's matter.
    if matches!(workload.blind, Some(Blind::Container { .. })) {
        return None;
    }
    let driver = case.facts.gpu_driver.as_ref()?;
    Some(judge(case, driver))
}

fn absent(case: &Case, message: String, library: &str) -> Finding {
    let surroundings = &case.facts.basics.surroundings;
    let finding =
        Finding::fail(Id::GpuDriver, Owner::Job, message).about(Subject::Library(excerpt(library)));
    if surroundings.in_container() {
        let cause =
            "a container gets the driver's libraries only if its runtime is told to add them";
        return finding.cause(cause).fix(give(surroundings, Lack::Gpus));
    }
    let cause = "it is not in any directory that the loader searches";
    let fix = "load the module that provides it, or use a node with GPUs (admins: install the driver's libraries)";
    finding.cause(cause).fix(fix)
}

fn judge(case: &Case, driver: &Driver) -> Fault {
    let Driver { module, libraries } = driver;
    let Some(cuda) = &libraries.cuda else {
        let message = "there is no libcuda.so.1, so CUDA will find no GPU".into();
        return absent(case, message, "libcuda.so.1")
            .concerning(Concern::GpuLibrary)
            .doubtful_if(libraries.is_doubtful);
    };
    let owner = owner_of_users_software(&case.facts.basics.surroundings);
    if cuda.path.contains("/stubs/") {
        let message = format!(
            "the loader finds {}, which is only for linking",
            excerpt(&cuda.path)
        );
        return Finding::fail(Id::GpuDriver, owner, message)
            .fix("take the stubs directory out of LD_LIBRARY_PATH")
            .concerning(Concern::GpuLibrary);
    }

    // A forward-compatibility libcuda is newer than the module on purpose, and comes without the
    // others.
    let is_for_compatibility = !cuda.is_the_systems || cuda.path.contains("compat");
    let is_newer_on_purpose = is_for_compatibility && is_newer_than(cuda, module);
    if !is_newer_on_purpose && let Some(fault) = mismatch(case, cuda, module) {
        return fault;
    }
    if let Some(management) = &libraries.management
        && let Some(fault) = mismatch(case, management, module)
    {
        return fault;
    }

    // libcuda decides which CUDA runs. The system's own has the version of the module.
    let mut version = cuda.version.as_ref();
    if version.is_none() && !is_for_compatibility {
        version = Some(module);
    }
    if let Some(version) = version
        && let Some(runtime) = &case.facts.workload.cuda
        && let Some(finding) = too_old(case, version, runtime)
    {
        return finding.concerning(Concern::Work);
    }
    let message = format!(
        "NVIDIA's driver {module} is loaded, and its library is {}",
        excerpt(&cuda.path)
    );
    Finding::ok(Id::GpuDriver, message).concerning(Concern::Any)
}

fn is_newer_than(library: &Library, module: &str) -> bool {
    let Some(version) = &library.version else {
        return false;
    };
    version_numbers(version) > version_numbers(module)
}

fn version_numbers(version: &str) -> Vec<u32> {
    version
        .split('.')
        .map(|number| number.parse().unwrap_or(0))
        .collect()
}

/// Reports a library whose version is not that of the kernel module.
fn mismatch(case: &Case, library: &Library, module: &str) -> Option<Fault> {
    let version = library.version.as_deref()?;
    if version == module {
        return None;
    }
    let message = format!(
        "NVIDIA's libraries are version {version}, but the loaded kernel module is {module}"
    );
    let cause = format!(
        "{} must match the module; they differ after an upgrade without a reboot",
        excerpt(&library.path)
    );
    let fail = |owner| {
        Finding::fail(Id::GpuDriver, owner, message)
            .cause(cause)
            .figure("library", version)
            .figure("module", module)
    };
    let surroundings = &case.facts.basics.surroundings;
    if library.is_the_systems && !surroundings.in_container() {
        let fix = "use other nodes (admins: reboot the node, or reload the nvidia module)";
        return Some(fail(Owner::Node).fix(fix).concerning(Concern::Work));
    }
    let fix = "remove that library, or take its directory out of LD_LIBRARY_PATH, so that the node's own library is used";
    let finding = fail(owner_of_users_software(surroundings)).fix(fix);
    Some(finding.concerning(Concern::GpuLibrary))
}

/// A driver that is too old for the program's CUDA is only a WARN, since the program may not need
/// its GPU.
fn too_old(case: &Case, driver: &str, cuda: &Cuda) -> Option<Finding> {
    let major = cuda.major;
    let branch: u32 = driver.split('.').next()?.parse().ok()?;
    let needed = RELEASES
        .iter()
        .find(|release| release.major == major)?
        .first_driver;
    if branch >= needed {
        return None;
    }
    let newest_that_runs = RELEASES
        .iter()
        .rfind(|release| release.first_driver <= branch)?;
    let replace = how_to_replace(cuda, newest_that_runs.major, branch);
    let name = cuda.package.as_ref().unwrap_or(&case.facts.workload.name);
    let message = format!(
        "{name} is built for CUDA {major}, which driver {driver} cannot run, so it will stop or use only the CPU"
    );
    let owner = owner_of_users_software(&case.facts.basics.surroundings);
    let finding = Finding::warn(Id::GpuDriver, owner, message)
        .fix(format!(
            "{replace}; or use nodes with driver {needed} or later"
        ))
        .about(Subject::aspect("cuda"))
        .figure("value", major);
    Some(finding)
}

/// Says how to get a build for CUDA `runs`, the newest major version that the driver `branch` can
/// run.
fn how_to_replace(cuda: &Cuda, runs: u32, branch: u32) -> String {
    let major = cuda.major;
    match cuda.package.as_deref() {
        Some("torch") if runs == 12 => {
            let wheel = if branch >= FIRST_DRIVER_FOR_CU128 {
                "cu128"
            } else {
                "cu126"
            };
            format!(
                "install torch's wheel for CUDA 12 ({wheel}), or run `pip install --force-reinstall 'torch<2.11'`"
            )
        }
        Some("torch") => "install torch's wheel for CUDA 11 (cu118)".into(),
        Some("jax") => format!(
            "run `pip uninstall jax-cuda{major}-plugin jax-cuda{major}-pjrt; pip install 'jax[cuda{runs}]'`"
        ),
        Some(_) => format!("run `pip uninstall cupy-cuda{major}x; pip install cupy-cuda{runs}x`"),
        None => format!("use a build for CUDA {runs}"),
    }
}
