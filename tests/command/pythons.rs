//! Python environments for a made-up node, laid out as pip and conda leave them.

use crate::tree::Tree;

pub const TRAIN: &str =
    "import torch\nimport torch.distributed as dist\n\ndist.init_process_group(\"nccl\")\n";

/// Where the packages of the environment at `prefix` are.
pub fn site(prefix: &str) -> String {
    format!("{prefix}/lib/python3.12/site-packages")
}

impl Tree {
    /// The system's if `prefix` is `usr`, and otherwise conda's.
    pub fn interpreter(&self, prefix: &str) -> &Self {
        self.compile(&format!("{prefix}/bin/python3.12"), "int main() {}", "");
        self.link(&format!("{prefix}/bin/python3"), "python3.12")
            .link(&format!("{prefix}/bin/python"), "python3")
    }

    /// After `interpreter("usr")`.
    pub fn venv(&self, prefix: &str) -> &Self {
        self.file(
            &format!("{prefix}/pyvenv.cfg"),
            "home = /usr/bin\nversion = 3.12.3\n",
        )
        .link(&format!("{prefix}/bin/python"), "/usr/bin/python3")
    }

    pub fn nccl_wheel(&self, prefix: &str) -> &Self {
        self.compile(
            &format!("{}/nvidia/nccl/lib/libnccl.so.2", site(prefix)),
            "",
            "",
        )
    }

    /// For CUDA, with torchrun.
    pub fn torch_wheel(&self, prefix: &str) -> &Self {
        let site = site(prefix);
        let links = format!(
            "-Wl,-rpath,$ORIGIN/../../nvidia/nccl/lib @/{site}/nvidia/nccl/lib/libnccl.so.2"
        );
        self.nccl_wheel(prefix)
            .compile(&format!("{site}/torch/lib/libtorch_cuda.so"), "", &links);
        let torchrun = format!("#!/{prefix}/bin/python\nfrom torch.distributed.run import main\n");
        let path = format!("{prefix}/bin/torchrun");
        self.file(&path, torchrun).mode(&path, 0o755)
    }

    /// After `torch_wheel`.
    pub fn torch_for_cuda(&self, prefix: &str, major: u32) -> &Self {
        let runtime = format!(
            "{}/nvidia/cuda_runtime/lib/libcudart.so.{major}",
            site(prefix)
        );
        self.compile(&runtime, "", "").compile(
            &format!("{}/torch/lib/libtorch_cuda.so", site(prefix)),
            "",
            &format!("@/{runtime}"),
        )
    }

    /// Built from source, after `open_mpi_app`.
    pub fn mpi4py(&self, prefix: &str) -> &Self {
        let module = format!(
            "{}/mpi4py/MPI.cpython-312-x86_64-linux-gnu.so",
            site(prefix)
        );
        self.compile(&module, "", "@/usr/lib/libmpi.so.40")
    }
}
