//! Makes a `Workload` from what a running process has loaded and started.

use super::{Live, NETWORK, file_name};
use crate::files::Root;
use crate::workload::launch::Launch;
use crate::workload::loader::{Closure, EXECUTABLE};
use crate::workload::model::{Blind, Cuda, Evidence, Stack, Workload};
use crate::workload::mpi::{self, Banner, Derivative};
use crate::workload::options::starts_with_any;
use crate::workload::program::{GPU, NCCL, Program, THREADS};
use protocol::finding::text::excerpt;
use std::path::Path;

/// A library's place in the order of loading. What is not in `NETWORK` comes last.
fn layer(library: &Path) -> usize {
    let name = file_name(library);
    let position = NETWORK.iter().position(|prefix| name.starts_with(prefix));
    position.unwrap_or(NETWORK.len())
}

impl Live {
    /// Describes the process as `walk::read` describes a program that is yet to start.
    pub fn program(&self, root: &Root, launch: &Launch) -> Program {
        let closure = self.closure(root, launch);
        let mut workload = Workload {
            name: excerpt(file_name(&self.executable)),
            cuda: self.cuda(),
            uses_gloo: self.runs_gloo,
            holds_rdma_device: self.has_verbs_device,
            ..Workload::default()
        };
        if self.is_python() {
            workload.blind = Some(Blind::Python);
        }
        self.note_mpi(root, launch, &closure, &mut workload);
        self.note_nccl(&mut workload);
        if workload.communicates().is_none() {
            self.note_lower_layer(&mut workload);
        }
        if self.loads(GPU) {
            workload.note(Stack::Gpu, Evidence::Loadable);
        }
        if self.loads(THREADS) {
            workload.note(Stack::Threads, Evidence::Loadable);
        }
        if self.has_torch && launch.env.has("LOCAL_WORLD_SIZE") && launch.spans_nodes() {
            workload.note(Stack::Torch, Evidence::Loadable);
        }
        Program {
            workload,
            closure: Some(closure),
        }
    }

    fn closure(&self, root: &Root, launch: &Launch) -> Closure {
        let mut libraries: Vec<_> = self.libraries.iter().collect();
        libraries.retain(|path| !starts_with_any(file_name(path), THREADS));
        libraries.sort_by_key(|path| layer(path));
        let mut closure = Closure::empty(root, launch);
        for library in libraries {
            closure.dlopen(root, library, EXECUTABLE);
        }
        // The process runs, so it has found what we did not.
        closure.missing.clear();
        closure
    }

    fn cuda(&self) -> Option<Cuda> {
        let package = if self.has_torch { Some("torch") } else { None };
        Cuda::among(self.libraries.iter().map(|path| path.as_os_str()), package)
    }

    fn note_mpi(&self, root: &Root, launch: &Launch, closure: &Closure, workload: &mut Workload) {
        if !self
            .libraries
            .iter()
            .any(|path| mpi::is_mpi_name(file_name(path)))
        {
            return;
        }
        let caller = mpi::read_caller(root, &self.executable);
        let may_have_started = self.has_started_mpi() || caller.calls_init;
        if !may_have_started && !self.has_mpi4py {
            return;
        }
        let mpi = mpi::read(root, launch, closure, caller, Banner::IfNeeded);
        // Intel's maps no file for a rank that runs alone.
        let is_intels = matches!(&mpi, Some(Ok(mpi)) if mpi.derivative == Some(Derivative::Intel));
        if !may_have_started && !is_intels {
            return;
        }
        workload.mpi = mpi;
        if self.has_started_mpi() {
            workload.note(Stack::Mpi, Evidence::Observed);
        } else {
            workload.note(Stack::Mpi, Evidence::Called);
        }
    }

    fn note_nccl(&self, workload: &mut Workload) {
        if self.has_started_nccl && (self.has_torch || self.loads(NCCL)) {
            workload.note(Stack::Nccl, Evidence::Observed);
            return;
        }
        // torch and jax load NCCL even where they have no use for it.
        let may_use_it = !self.is_python() || (self.has_gpu_device && !self.runs_gloo);
        if self.loads(NCCL) && may_use_it {
            workload.note(Stack::Nccl, Evidence::Loadable);
        }
    }

    /// Notes UCX or verbs, for a process that has no other stack above them.
    fn note_lower_layer(&self, workload: &mut Workload) {
        if self.loads(&["libucp."]) && self.loads(&["libuct_ib"]) {
            workload.note(Stack::Ucx, Evidence::Observed);
        } else if self.has_verbs_device {
            workload.note(Stack::Verbs, Evidence::Observed);
        }
    }
}
