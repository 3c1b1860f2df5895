//! The job can load the GPU's driver library, and that fits the kernel module.

use super::advice::{Lack, give};
use super::case::{Case, Concern, Concerning, Fault};
use crate::probe::gpu_driver::{Driver, Library};
use crate::probe::surroundings::Runtime;
use crate::workload::{Blind, Cuda};
use protocol::finding::text::excerpt;
use protocol::finding::{Finding, Id, Level, Owner, Subject};

const LIBRARIES: [&str; 3] = ["libcuda.", "libamdhip64.", "libhsa-runtime64."];

/// Each major version of CUDA, and the first driver for it. That also runs its later minor versions.
const FIRST_DRIVERS: [(u32, u32); 3] = [(11, 450), (12, 525), (13, 580)];

pub fn is_driver_library(name: &str) -> bool {
    LIBRARIES.iter().any(|library| name.starts_with(library))
}

pub fn check(case: &Case) -> Vec<Fault> {
    let (facts, workload) = (case.facts, &case.facts.workload);
    let fault = match (
        workload
            .missing
            .iter()
            .find(|missing| is_driver_library(&missing.name)),
        &facts.gpu_driver,
    ) {
        (Some(missing), _) => {
            let message = format!(
                "{} cannot start without {}",
                workload.name,
                excerpt(&missing.name)
            );
            absent(case, message, &missing.name)
                .concerning(Concern::Start)
                .doubtful_if(!workload.doubts.is_empty())
        }
        // The runtime brings the libraries, and the node's own are the health check's matter.
        (None, Some(_)) if matches!(workload.blind, Some(Blind::Container { .. })) => {
            return Vec::new();
        }
        (None, Some(driver)) => judge(case, driver),
        (None, None) => return Vec::new(),
    };
    // nvidia-container-runtime adds them after our hook.
    vec![fault.doubtful_if(facts.basics.surroundings.runtime == Some(Runtime::Bundle))]
}

fn absent(case: &Case, message: String, library: &str) -> Finding {
    let finding =
        Finding::fail(Id::GpuDriver, Owner::Job, message).about(Subject::Library(excerpt(library)));
    match case.facts.basics.surroundings.in_container() {
        true => finding.cause("a container gets the driver's libraries only if its runtime is told to add them").fix(give(&case.facts.basics.surroundings, Lack::Gpus)),
        false => finding
            .cause("it is not in any directory that the loader searches")
            .fix("load the module that provides it, or use a node with GPUs (admins: install the driver's libraries)"),
    }
}

fn judge(case: &Case, Driver { module, libraries }: &Driver) -> Fault {
    let Some(cuda) = &libraries.cuda else {
        let finding = absent(
            case,
            "there is no libcuda.so.1, so CUDA will find no GPU".into(),
            "libcuda.so.1",
        );
        return finding
            .concerning(Concern::GpuLibrary)
            .doubtful_if(libraries.is_doubtful);
    };
    let in_container = case.facts.basics.surroundings.in_container();
    let users = if in_container {
        Owner::Image
    } else {
        Owner::Job
    };
    if cuda.path.contains("/stubs/") {
        return Finding::fail(
            Id::GpuDriver,
            users,
            format!(
                "the loader finds {}, which is only for linking",
                excerpt(&cuda.path)
            ),
        )
        .fix("take the stubs directory out of LD_LIBRARY_PATH")
        .concerning(Concern::GpuLibrary);
    }
    let numbers = |version: &str| {
        version
            .split('.')
            .map(|number| number.parse().unwrap_or(0))
            .collect::<Vec<u32>>()
    };
    let differs = |library: &&Library| {
        library
            .version
            .as_ref()
            .is_some_and(|version| version != module)
    };
    let management = libraries.management.as_ref();
    // A forward-compatibility libcuda is newer than the module on purpose, and comes without the others.
    let is_for_compatibility = !cuda.is_the_systems || cuda.path.contains("compat");
    let is_newer = cuda.version.as_deref().map(numbers) > Some(numbers(module));
    let odd = Some(cuda)
        .filter(|cuda| differs(cuda) && !(is_for_compatibility && is_newer))
        .or(management.filter(differs));
    let Some(Library {
        path,
        version: Some(version),
        is_the_systems,
    }) = odd
    else {
        let version = cuda
            .version
            .as_ref()
            .or((cuda.is_the_systems && !is_for_compatibility).then_some(module));
        if let Some(finding) = version
            .zip(case.facts.workload.cuda.as_ref())
            .and_then(|(version, runtime)| too_old(case, version, runtime))
        {
            return Finding {
                owner: users,
                ..finding
            }
            .concerning(Concern::Work);
        }
        return Finding::ok(
            Id::GpuDriver,
            format!(
                "NVIDIA's driver {module} is loaded, and its library is {}",
                excerpt(&cuda.path)
            ),
        )
        .concerning(Concern::Any);
    };
    let (owner, concern, fix) = match *is_the_systems && !in_container {
        true => (
            Owner::Node,
            Concern::Work,
            "use other nodes (admins: reboot the node, or reload the nvidia module)",
        ),
        false => (
            users,
            Concern::GpuLibrary,
            "remove that library, or take its directory out of LD_LIBRARY_PATH, so that the node's own library is used",
        ),
    };
    Finding::new(
        Id::GpuDriver,
        Level::Fail,
        owner,
        format!(
            "NVIDIA's libraries are version {version}, but the loaded kernel module is {module}"
        ),
    )
    .cause(format!(
        "{} must match the module; they differ after an upgrade without a reboot",
        excerpt(path)
    ))
    .fix(fix)
    .figure("library", version.as_str())
    .figure("module", module.as_str())
    .concerning(concern)
}

/// Only a WARN, since the program may not need its GPU.
fn too_old(case: &Case, driver: &str, Cuda { package, major }: &Cuda) -> Option<Finding> {
    let branch: u32 = driver.split('.').next()?.parse().ok()?;
    let (_, needed) = FIRST_DRIVERS
        .iter()
        .find(|(cuda, first)| cuda == major && *first > branch)?;
    let (runs, _) = FIRST_DRIVERS.iter().rfind(|(_, first)| *first <= branch)?;
    let replace = match (package.as_deref(), runs) {
        (Some("torch"), 12) => {
            let wheel = if branch >= 570 { "cu128" } else { "cu126" };
            format!(
                "install torch's wheel for CUDA 12 ({wheel}), or run `pip install --force-reinstall 'torch<2.11'`"
            )
        }
        (Some("torch"), _) => "install torch's wheel for CUDA 11 (cu118)".into(),
        (Some("jax"), _) => format!(
            "run `pip uninstall jax-cuda{major}-plugin jax-cuda{major}-pjrt; pip install 'jax[cuda{runs}]'`"
        ),
        (Some(_), _) => {
            format!("run `pip uninstall cupy-cuda{major}x; pip install cupy-cuda{runs}x`")
        }
        (None, _) => format!("use a build for CUDA {runs}"),
    };
    let name = package.as_ref().unwrap_or(&case.facts.workload.name);
    let message = format!(
        "{name} is built for CUDA {major}, which driver {driver} cannot run, so it will stop or use only the CPU"
    );
    Some(
        Finding::warn(Id::GpuDriver, Owner::Job, message)
            .fix(format!(
                "{replace}; or use nodes with driver {needed} or later"
            ))
            .about(Subject::aspect("cuda"))
            .figure("value", *major),
    )
}
