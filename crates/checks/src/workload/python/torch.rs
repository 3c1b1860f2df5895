//! Tells whether a PyTorch program's ranks will meet, and through which backend they will talk.

use super::libraries::Reader;
use crate::workload::model::{Cuda, Evidence, Stack};
use crate::workload::program::NCCL;
use std::ffi::OsString;
use std::path::Path;

const BUILT_ON_TORCH: &str = "torch torchvision torchaudio torch_geometric transformers accelerate deepspeed lightning \
    pytorch_lightning timm diffusers peft trl vllm ultralytics sentence_transformers";

#[derive(Clone, Copy, PartialEq)]
enum Backend {
    Nccl,
    Gloo,
}

impl Backend {
    fn name(self) -> &'static str {
        match self {
            Self::Nccl => "nccl",
            Self::Gloo => "gloo",
        }
    }

    fn other(self) -> Self {
        match self {
            Self::Nccl => Self::Gloo,
            Self::Gloo => Self::Nccl,
        }
    }

    fn is_chosen_by(self, argument: &str) -> bool {
        let value = argument.rsplit('=').next().unwrap_or_default();
        let asks_for_cpus = matches!(value, "--cpu" | "--use_cpu");
        value == self.name() || (self == Self::Gloo && asks_for_cpus)
    }
}

impl Reader<'_> {
    pub fn torch(&mut self) {
        let has_launcher = self.launch.ranks.is_some();
        let mut packages = BUILT_ON_TORCH.split_whitespace();
        if !has_launcher && !packages.any(|package| self.imports.has(package)) {
            return;
        }
        // Processes that it spawns itself may well stay on their node.
        let forms_group = self.forms_group() && (has_launcher || !self.imports.mentions("spawn"));
        // Scripts commonly form their group only if there are other ranks.
        let has_peers =
            self.launch.tasks > 1 || self.launch.nodes > 1 || self.launch.env.has("WORLD_SIZE");
        let meets = has_launcher || (forms_group && has_peers);
        self.workload
            .note(Stack::Torch, Evidence::called_or_loadable(meets));

        let names_nccl = self.names_backend(Backend::Nccl);
        let names_gloo = self.names_backend(Backend::Gloo);
        let forms_nccl_group = forms_group && names_nccl;
        if !self.has_gpus() {
            self.workload.uses_gloo = true;
            self.workload.needs_a_gpu =
                forms_nccl_group && !names_gloo && !self.imports.mentions("is_available");
            return;
        }
        self.workload.uses_gloo = names_gloo && !names_nccl;
        let is_for_gpus = match self.package("torch") {
            Some(package) => self.load_torch(&package),
            None => self.may_be_installed_later(),
        };
        if is_for_gpus && !self.workload.uses_gloo {
            self.workload.note(Stack::Gpu, Evidence::Loadable);
            // With GPUs, NCCL is the default. Importing torch does not prove that it will be used.
            let is_used = meets && (forms_nccl_group || self.launch.spans_nodes());
            self.workload
                .note(Stack::Nccl, Evidence::called_or_loadable(is_used));
        }
    }

    /// An argument such as `--backend=gloo` overrules what the source names.
    fn names_backend(&self, backend: Backend) -> bool {
        if self.arguments_choose(backend) {
            return true;
        }
        if self.arguments_choose(backend.other()) {
            return false;
        }
        let mut sources = self.imports.sources.iter();
        sources.any(|source| source.names_backend(backend.name()))
    }

    fn arguments_choose(&self, backend: Backend) -> bool {
        let arguments = self.invocation.arguments.iter();
        arguments
            .filter_map(|word| word.to_str())
            .any(|word| backend.is_chosen_by(word))
    }

    fn forms_group(&self) -> bool {
        let imports = &self.imports;
        if imports.mentions_any(&["init_process_group", "init_device_mesh", "deepspeed.init"]) {
            return true;
        }
        let has_lightning = imports.has("lightning") || imports.has("pytorch_lightning");
        if has_lightning && self.launch.tasks > 1 && imports.mentions_any(&["Trainer(", "Fabric("])
        {
            return true;
        }
        self.launch.env.has("LOCAL_RANK") && imports.mentions("Accelerator(")
    }

    /// Returns whether this torch is built for GPUs. It has an NCCL then, which may be linked into
    /// it.
    fn load_torch(&mut self, package: &Path) -> bool {
        // Its other libraries are many, and lead nowhere. Debian's also links an MPI that it never
        // starts.
        let wanted = if self.workload.uses_gloo { &[] } else { NCCL };
        let needed = ["libtorch_cuda.so", "libtorch_hip.so"]
            .iter()
            .find_map(|name| {
                let library = package.join("lib").join(name);
                self.closure.dlopen_for(self.root, &library, wanted)
            });
        let Some(needed) = needed else {
            return false;
        };
        self.workload.cuda = Cuda::among(needed.iter().map(OsString::as_os_str), Some("torch"));
        let has_nccl = NCCL.iter().any(|name| self.closure.library(name).is_some());
        if !self.workload.uses_gloo && !has_nccl {
            self.load_wheels_nccl();
        }
        true
    }
}
