//! A `Launch` and a `Workload` from a running process: what it has really loaded and started.

use super::command::base_name;
use super::env::Env;
use super::launch::{Front, Launch};
use super::loader::Closure;
use super::model::{Blind, Cuda, Evidence, Stack, Workload};
use super::mpi::{self, Banner, Derivative};
use super::program::{GPU, NCCL, Program, THREADS};
use super::python::invocation::is_interpreter;
use crate::files::{Reading, Root, Unreadable};
use protocol::finding::text::excerpt;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAPS: &str = "/proc/self/maps";
const ENVIRON: &str = "/proc/self/environ";
const LONGEST_MAPS: u64 = 16 << 20;
const LONGEST_ENVIRONMENT: u64 = 512 << 10;
const MOST_LIBRARIES: usize = 128;
const MOST_THREADS: usize = 512;
/// Lowest first, so that each finds what it needs already loaded.
const NETWORK: &[&str] = &[
    "libibverbs.",
    "libmlx5.",
    "libucs.",
    "libuct.",
    "libuct_ib",
    "libucp.",
    "libfabric.",
    "libpsm2.",
    "libpmi",
    "libopen-pal.",
    "libopen_mpi.",
];
/// Parts of the names of files that an MPI maps only in MPI_Init.
const MPI_HAS_STARTED: &[&str] = &[
    "mca_",
    "_segment.",
    "mpich_sh",
    "Intel_MPI",
    "pmix-gds",
    "ib_shmem",
];
/// The same, but NCCL and its network plugins map these too.
const A_STACK_HAS_STARTED: &[&str] = &[
    "hwloc_", "libuct_", "ucx_shm_", "-fi.so", "psm2_shm", "psm3_shm", "uverbs",
];
/// The start of those that NCCL maps for its first communicator, and the names of the threads that come with one.
const NCCL_HAS_STARTED: &[&str] = &["nccl-", "libnccl-net", "librccl-net"];
const NCCL_THREADS: &[&str] = &["NCCL ", "pt_nccl_"];
const GLOO_THREADS: &[&str] = &["gloo_", "pt_gloo_"];
/// The variables in which a launcher gives the number of all ranks, and of this node's.
const MPIRUNS: [[&str; 2]; 2] = [
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_SIZE", "MPI_LOCALNRANKS"],
];
const TORCHRUN: [&str; 2] = ["WORLD_SIZE", "LOCAL_WORLD_SIZE"];

#[derive(Clone, Copy)]
pub struct StepSize {
    pub nodes: u32,
    pub tasks: u32,
    pub local_tasks: u32,
}

#[derive(Debug, Default)]
pub struct Live {
    executable: PathBuf,
    /// Only those of the stacks that we know, as the process's own root has them.
    libraries: Vec<PathBuf>,
    maps_mpis_own_files: bool,
    has_started_a_stack: bool,
    /// Importing it starts MPI.
    has_mpi4py: bool,
    pub has_started_nccl: bool,
    has_gpu_device: bool,
    /// PyTorch starts its threads for NCCL earlier than this.
    pub has_nccl_communicator: bool,
    has_verbs_device: bool,
    pub has_torch: bool,
    pub runs_gloo: bool,
    threads: usize,
}

fn starts_with_any(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

impl Live {
    /// `root` is that of the process.
    pub fn read(root: &Root) -> Reading<Self> {
        let link = |name: &str| {
            root.link_target(format!("/proc/self/{name}"))
                .unwrap_or_default()
        };
        let mut live = Self {
            executable: link("exe"),
            ..Self::default()
        };
        let maps = BufReader::with_capacity(64 << 10, root.open(MAPS)?.0.take(LONGEST_MAPS));
        live.read_maps(maps)
            .map_err(|error| Unreadable::io(MAPS, &error))?;
        // Under chroot, the kernel gives paths as they are outside.
        let top = link("root");
        for path in live.libraries.iter_mut().chain([&mut live.executable]) {
            *path = Path::new("/").join(path.strip_prefix(&top).unwrap_or(path));
        }
        let threads = if live.is_plain() {
            Vec::new()
        } else {
            root.list("/proc/self/task")?
        };
        live.threads = threads.len();
        for thread in threads
            .iter()
            .take(MOST_THREADS)
            .filter(|_| live.has_torch || live.loads(NCCL))
            .collect::<Vec<_>>()
        {
            let name = root
                .read(format!("/proc/self/task/{thread}/comm"))
                .unwrap_or_default();
            live.has_started_nccl |= starts_with_any(&name, NCCL_THREADS);
            live.runs_gloo |= starts_with_any(&name, GLOO_THREADS);
        }
        Ok(live)
    }

    pub fn read_maps(&mut self, mut maps: impl BufRead) -> std::io::Result<()> {
        let (mut line, mut previous) = (Vec::new(), Vec::new());
        while maps.read_until(b'\n', &mut line)? > 0 {
            if let Some(start) =
                memchr::memchr(b'/', &line).filter(|start| line[*start..] != previous)
            {
                previous = line[start..].to_vec();
                let path = previous.trim_ascii_end();
                self.note_mapping(
                    OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).as_ref(),
                );
            }
            line.clear();
        }
        Ok(())
    }

    fn note_mapping(&mut self, path: &Path) {
        let name = base_name(path.as_os_str());
        let has_one_of = |marks: &[&str]| marks.iter().any(|mark| name.contains(mark));
        self.maps_mpis_own_files |= has_one_of(MPI_HAS_STARTED) && !name.starts_with("libmca_");
        self.has_started_a_stack |= has_one_of(A_STACK_HAS_STARTED);
        self.has_mpi4py |= name.starts_with("MPI.") && name.ends_with(".so");
        self.has_nccl_communicator |= starts_with_any(name, NCCL_HAS_STARTED);
        self.has_started_nccl |= self.has_nccl_communicator;
        self.has_verbs_device |= name.starts_with("uverbs");
        self.has_gpu_device |=
            path.starts_with("/dev") && starts_with_any(name, &["nvidia", "kfd", "renderD"]);
        self.has_torch |= name.starts_with("libtorch_cpu.");
        let is_known = mpi::is_mpi_name(name)
            || [NETWORK, NCCL, GPU, THREADS]
                .iter()
                .any(|list| starts_with_any(name, list));
        if is_known
            && self.libraries.len() < MOST_LIBRARIES
            && !self.libraries.iter().any(|known| known == path)
        {
            self.libraries.push(path.into());
        }
    }

    fn loads(&self, prefixes: &[&str]) -> bool {
        self.libraries
            .iter()
            .any(|path| starts_with_any(base_name(path.as_os_str()), prefixes))
    }

    /// Many builds of PyTorch link MPI and never start it.
    fn has_started_mpi(&self) -> bool {
        let may_be_nccls = (self.has_started_nccl || self.loads(NCCL)) && !self.has_mpi4py;
        self.maps_mpis_own_files || self.has_started_a_stack && !may_be_nccls
    }

    fn is_python(&self) -> bool {
        is_interpreter(self.executable.as_os_str())
    }

    /// A launcher such as srun or prted loads PMIx, and is still plain.
    pub fn is_plain(&self) -> bool {
        let is_a_launchers = |path: &PathBuf| {
            starts_with_any(base_name(path.as_os_str()), &["libpmi", "libopen-pal."])
        };
        self.libraries.iter().all(is_a_launchers) && !self.is_python()
    }

    /// A launcher's own count of the ranks comes before the step's.
    pub fn launch(&self, root: &Root, step: Option<StepSize>) -> Reading<Launch> {
        let mut bytes = Vec::new();
        let read = root
            .open(ENVIRON)?
            .0
            .take(LONGEST_ENVIRONMENT)
            .read_to_end(&mut bytes);
        read.map_err(|error| Unreadable::io(ENVIRON, &error))?;
        let mut env = Env::from_entries(bytes.split(|byte| *byte == 0).map(OsStr::from_bytes));
        // It is about the task, whose CPUs this process may share with others.
        env.unset("SLURM_CPUS_PER_TASK");
        let mut launch = Launch::new(
            Front::Running {
                in_step: step.is_some(),
            },
            vec![self.executable.clone().into()],
            env,
        );
        launch.cwd = root.link_target("/proc/self/cwd").unwrap_or("/".into());
        match step {
            Some(step) => {
                (launch.nodes, launch.tasks, launch.local_tasks) =
                    (step.nodes, step.tasks, step.local_tasks)
            }
            None if !launch.env.has("SLURM_STEP_NUM_NODES") => launch.nodes = 1,
            None => {}
        }
        let ranks = |[all, local]: [&str; 2]| launch.env.number(all).zip(launch.env.number(local));
        let (by_mpirun, by_torchrun) = (MPIRUNS.into_iter().find_map(ranks), ranks(TORCHRUN));
        if let Some((all, local)) = by_mpirun {
            (launch.tasks, launch.local_tasks, launch.has_own_launcher) = (all, local, true);
        }
        if let Some((all, local)) = by_torchrun.or(by_mpirun) {
            launch.nodes = all.div_ceil(local.max(1)).max(1);
        }
        // setproctitle overwrites them, so nothing is known of how it was launched.
        if bytes.ends_with(b"\0\0") || !bytes.is_empty() && !bytes.contains(&b'=') {
            (launch.tasks, launch.local_tasks) = (1, 1);
        }
        launch.lost_its_environment =
            launch.tasks > 1 && !launch.has_own_launcher && !launch.env.places_a_task();
        // Otherwise MPI would have stopped. It also closes the descriptor when it is done.
        launch.pmi_fd_is_open = true;
        // A program with fewer threads than it is told to have does not obey the variable.
        launch.rebinds_cpus = launch
            .env
            .number("OMP_NUM_THREADS")
            .is_none_or(|wanted| self.threads < wanted as usize);
        Ok(launch)
    }

    pub fn program(&self, root: &Root, launch: &Launch) -> Program {
        let place = |path: &&PathBuf| {
            NETWORK
                .iter()
                .position(|prefix| base_name(path.as_os_str()).starts_with(prefix))
        };
        let mut libraries: Vec<_> = self.libraries.iter().collect();
        libraries.retain(|path| !starts_with_any(base_name(path.as_os_str()), THREADS));
        libraries.sort_by_key(|path| place(path).unwrap_or(NETWORK.len()));
        let mut closure = Closure::empty(root, launch);
        for library in libraries {
            closure.dlopen(root, library, 0);
        }
        // It runs, so it has found what we did not.
        closure.missing.clear();
        let name = excerpt(base_name(self.executable.as_os_str()));
        let mut workload = Workload {
            name,
            blind: self.is_python().then_some(Blind::Python),
            ..Workload::default()
        };
        let has_mpi = self
            .libraries
            .iter()
            .any(|path| mpi::is_mpi_name(base_name(path.as_os_str())));
        if has_mpi {
            let caller = mpi::read_caller(root, &self.executable);
            let may_have_started = self.has_started_mpi() || caller.calls_init;
            let mpi = (may_have_started || self.has_mpi4py)
                .then(|| mpi::read(root, launch, &closure, caller, Banner::IfNeeded))
                .flatten();
            // Intel's maps no file for a rank that runs alone.
            let is_intels = mpi
                .iter()
                .flatten()
                .any(|mpi| mpi.derivative == Some(Derivative::Intel));
            if may_have_started || is_intels {
                workload.mpi = mpi;
                workload.note(
                    Stack::Mpi,
                    if self.has_started_mpi() {
                        Evidence::Observed
                    } else {
                        Evidence::Called
                    },
                );
            }
        }
        // torch and jax load it even where they have no use for it.
        let may_start_nccl =
            self.loads(NCCL) && (!self.is_python() || self.has_gpu_device && !self.runs_gloo);
        if may_start_nccl || self.has_started_nccl && (self.has_torch || self.loads(NCCL)) {
            workload.note(
                Stack::Nccl,
                if self.has_started_nccl {
                    Evidence::Observed
                } else {
                    Evidence::Loadable
                },
            );
        }
        if workload.communicates().is_none()
            && self.loads(&["libucp."])
            && self.loads(&["libuct_ib"])
        {
            workload.note(Stack::Ucx, Evidence::Observed);
        } else if workload.communicates().is_none() && self.has_verbs_device {
            workload.note(Stack::Verbs, Evidence::Observed);
        }
        for (stack, libraries) in [(Stack::Gpu, GPU), (Stack::Threads, THREADS)] {
            if self.loads(libraries) {
                workload.note(stack, Evidence::Loadable);
            }
        }
        if self.has_torch && launch.env.has("LOCAL_WORLD_SIZE") && launch.spans_nodes() {
            workload.note(Stack::Torch, Evidence::Loadable);
        }
        workload.cuda = Cuda::among(
            self.libraries.iter().map(|path| path.as_os_str()),
            self.has_torch.then_some("torch"),
        );
        (workload.uses_gloo, workload.holds_rdma_device) = (self.runs_gloo, self.has_verbs_device);
        Program {
            workload,
            closure: Some(closure),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapping(dir: &str, files: &str) -> Live {
        let maps: String = files
            .split(' ')
            .map(|file| format!("7f0-7f1 r-xp 0 08:01 12 {dir}/{file}\n"))
            .collect();
        let mut live = Live {
            executable: "/x/python3".into(),
            ..Live::default()
        };
        live.read_maps(maps.as_bytes()).unwrap();
        live
    }

    fn has_started_mpi(files: &str) -> bool {
        mapping("/x", files).has_started_mpi()
    }

    #[test]
    fn python_that_has_loaded_nccl_may_use_it_only_with_a_gpu_open() {
        let evidence = |files| {
            mapping("", files)
                .program(&Root::host(), &Launch::default())
                .workload
                .evidence(Stack::Nccl)
        };
        assert_eq!(evidence("x/xla_extension.so x/libnccl.so.2"), None);
        assert_eq!(
            evidence("x/xla_extension.so x/libnccl.so.2 dev/nvidiactl"),
            Some(Evidence::Loadable)
        );
    }

    #[test]
    fn what_nccl_maps_of_the_fabric_is_no_sign_of_mpi() {
        let torch = "libmpi.so.40 libtorch_cpu.so libnccl.so.2 uverbs0 libuct_ib.so.0 libefa-fi.so";
        assert!(!has_started_mpi(torch));
        assert!(!has_started_mpi(
            "libmpi.so.40 libtorch_cpu.so nccl-a1 uverbs0"
        ));
        assert!(has_started_mpi(&format!("{torch} mca_pml_ucx.so")));
        assert!(has_started_mpi(&format!(
            "{torch} MPI.cpython-313-x86_64-linux-gnu.so"
        )));
        assert!(has_started_mpi("libmpich.so.12 uverbs0"));
    }
}
