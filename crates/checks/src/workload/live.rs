//! Reads what a running process has really loaded and started.

mod launch;
mod program;

pub use launch::StepSize;

use super::command::base_name;
use super::mpi;
use super::options::starts_with_any;
use super::program::{GPU, NCCL, THREADS};
use super::python::invocation::is_interpreter;
use crate::files::{Reading, Root, Unreadable};
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAPS: &str = "/proc/self/maps";
const LONGEST_MAPS: u64 = 16 << 20;
const MAPS_BUFFER: usize = 64 << 10;
const MOST_LIBRARIES: usize = 128;
const MOST_THREADS: usize = 512;
/// The lowest layer comes first, so that each finds what it needs already loaded.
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
/// These are parts of the names of files that an MPI maps only in MPI_Init.
const MPI_HAS_STARTED: &[&str] = &[
    "mca_",
    "_segment.",
    "mpich_sh",
    "Intel_MPI",
    "pmix-gds",
    "ib_shmem",
];
/// An MPI maps these only in MPI_Init as well, but NCCL and its network plugins map them too.
const A_STACK_HAS_STARTED: &[&str] = &[
    "hwloc_", "libuct_", "ucx_shm_", "-fi.so", "psm2_shm", "psm3_shm", "uverbs",
];
/// NCCL maps files whose names start like this for its first communicator.
const NCCL_HAS_STARTED: &[&str] = &["nccl-", "libnccl-net", "librccl-net"];
/// Threads with such names come with a communicator.
const NCCL_THREADS: &[&str] = &["NCCL ", "pt_nccl_"];
const GLOO_THREADS: &[&str] = &["gloo_", "pt_gloo_"];

/// What the mappings and the threads of a running process show.
#[derive(Debug, Default)]
pub struct Live {
    executable: PathBuf,
    /// These are only the libraries of stacks that we know, with paths as the process's own root
    /// has them.
    libraries: Vec<PathBuf>,
    maps_mpis_own_files: bool,
    has_started_a_stack: bool,
    /// Importing mpi4py starts MPI.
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

fn file_name(path: &Path) -> &str {
    base_name(path.as_os_str())
}

fn is_of_a_known_stack(name: &str) -> bool {
    let stacks = [NETWORK, NCCL, GPU, THREADS];
    mpi::is_mpi_name(name)
        || stacks
            .iter()
            .any(|prefixes| starts_with_any(name, prefixes))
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
        let (maps, _) = root.open(MAPS)?;
        let maps = BufReader::with_capacity(MAPS_BUFFER, maps.take(LONGEST_MAPS));
        live.read_maps(maps)
            .map_err(|error| Unreadable::io(MAPS, &error))?;
        // Under chroot, the kernel gives paths as they are outside.
        let top = link("root");
        for path in live.libraries.iter_mut().chain([&mut live.executable]) {
            *path = Path::new("/").join(path.strip_prefix(&top).unwrap_or(path));
        }
        if !live.is_plain() {
            live.read_threads(root)?;
        }
        Ok(live)
    }

    fn read_threads(&mut self, root: &Root) -> Reading<()> {
        let threads = root.list("/proc/self/task")?;
        self.threads = threads.len();
        if !self.has_torch && !self.loads(NCCL) {
            return Ok(());
        }
        for thread in threads.iter().take(MOST_THREADS) {
            let name = root
                .read(format!("/proc/self/task/{thread}/comm"))
                .unwrap_or_default();
            self.has_started_nccl |= starts_with_any(&name, NCCL_THREADS);
            self.runs_gloo |= starts_with_any(&name, GLOO_THREADS);
        }
        Ok(())
    }

    /// Notes the files in a text of the format of `/proc/PID/maps`.
    pub fn read_maps(&mut self, mut maps: impl BufRead) -> std::io::Result<()> {
        let mut line = Vec::new();
        // A file has several lines in a row, of which one is enough.
        let mut previous = Vec::new();
        while maps.read_until(b'\n', &mut line)? > 0 {
            if let Some(start) = memchr::memchr(b'/', &line)
                && line[start..] != previous
            {
                previous = line[start..].to_vec();
                let path = previous.trim_ascii_end();
                let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
                self.note_mapping(OsStr::from_bytes(path).as_ref());
            }
            line.clear();
        }
        Ok(())
    }

    fn note_mapping(&mut self, path: &Path) {
        let name = file_name(path);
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
        if is_of_a_known_stack(name)
            && self.libraries.len() < MOST_LIBRARIES
            && !self.libraries.iter().any(|known| known == path)
        {
            self.libraries.push(path.into());
        }
    }

    fn loads(&self, prefixes: &[&str]) -> bool {
        self.libraries
            .iter()
            .any(|path| starts_with_any(file_name(path), prefixes))
    }

    /// Many builds of PyTorch link MPI and never start it.
    fn has_started_mpi(&self) -> bool {
        let may_be_nccls = (self.has_started_nccl || self.loads(NCCL)) && !self.has_mpi4py;
        self.maps_mpis_own_files || (self.has_started_a_stack && !may_be_nccls)
    }

    fn is_python(&self) -> bool {
        is_interpreter(self.executable.as_os_str())
    }

    /// Whether it is no Python and has none of the stacks that we know.
    /// A launcher such as srun or prted loads PMIx, and is still plain.
    pub fn is_plain(&self) -> bool {
        let is_a_launchers =
            |path: &PathBuf| starts_with_any(file_name(path), &["libpmi", "libopen-pal."]);
        self.libraries.iter().all(is_a_launchers) && !self.is_python()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::{Evidence, Launch, Stack};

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
