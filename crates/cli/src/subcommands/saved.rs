//! `preflight.json`, which makes a tree of the kernel's files a whole saved check.

use super::common::Failure;
use checks::files::{Answers, Journal, Root, Unreadable, Why, optional};
use checks::probe::Facts;
use checks::workload::{Env, Launch};
use protocol::policy::{Mode, Needs, Policy, Skips};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs;
use std::io::{BufReader, Read};
use std::path::Path;

const FILE: &str = "preflight.json";
const VERSION: u32 = 1;
const LARGEST: u64 = 16 << 20;

/// The variables that a check or the forecast reads. No other is saved.
const JUDGED: &[&str] = &[
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "FI_PROVIDER",
    "I_MPI_FABRICS",
    "I_MPI_OFI_PROVIDER",
    "I_MPI_PMI",
    "I_MPI_PMI_LIBRARY",
    "MPIR_CVAR_CH4_NETMOD",
    "MPICH_CH4_NETMOD",
    "MPIR_CVAR_OFI_USE_PROVIDER",
    "MPIR_CVAR_PMI_VERSION",
    "SLURM_JOB_ID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_CPUS_PER_TASK",
    "SLURM_GPUS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_JOB_GPUS",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_PER_TASK",
    "SLURM_TRES_BIND",
    "SLURMD_TRES_BIND",
    "LD_PRELOAD",
    "MASTER_ADDR",
    "GLOO_SOCKET_IFNAME",
    "WORLD_SIZE",
    "SLURM_JOB_NUM_NODES",
    "SLURM_NODEID",
    "SLURM_JOB_START_TIME",
    "SLURM_JOB_END_TIME",
];
/// Of these variables, we save only that they are set.
const NOTICED: [&str; 7] = [
    "PMIX_NAMESPACE",
    "PMI_FD",
    "PMI_PORT",
    "PMI_CONTROL_PORT",
    "PALS_APID",
    "OMPI_COMM_WORLD_SIZE",
    "MPI_LOCALNRANKS",
];
/// The same goes for variables with these prefixes. NCCL's and UCX's settings are among the answers.
const NOTICED_PREFIXES: [&str; 3] = ["FI_", "NCCL_", "UCX_"];

/// What `check --save` records besides the files: the launch, the wishes, and the answers that no file holds.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    version: u32,
    launch: Launch,
    variables: BTreeMap<String, String>,
    pub mode: Mode,
    pub needs: Needs,
    pub skips: Skips,
    pub answers: Answers,
}

impl Saved {
    /// Returns `None` for a tree that was made by hand.
    pub fn read(root: &Root) -> Result<Option<Self>, Failure> {
        let path = Path::new("/").join(FILE);
        let Some((file, _)) = optional(root.open(&path))? else {
            return Ok(None);
        };
        let damaged = |error: serde_json::Error| Unreadable::new(FILE, error.to_string());
        let value: serde_json::Value =
            serde_json::from_reader(BufReader::new(file.take(LARGEST))).map_err(damaged)?;
        if value["version"].as_u64() > Some(VERSION.into()) {
            return Err(
                format!("{FILE} was saved by a newer slurm-preflight; use that version").into(),
            );
        }
        Ok(Some(serde_json::from_value(value).map_err(damaged)?))
    }

    pub fn launch(&self) -> Launch {
        Launch {
            env: self.variables.iter().collect(),
            cwd: "/".into(),
            ..self.launch.clone()
        }
    }

    /// Creates `dir`, and fails unless it is empty.
    pub fn make_room(dir: &Path) -> Result<(), Failure> {
        let shown = dir.display();
        if let Err(error) = fs::create_dir_all(dir) {
            return Err(format!("cannot create {shown}: {}", Why::from(&error)).into());
        }
        let mut entries = fs::read_dir(dir).map_err(|error| Unreadable::io(dir, &error))?;
        if entries.next().is_some() {
            return Err(Failure::usage(format!(
                "{shown} is not empty; give --save a new directory"
            )));
        }
        Ok(())
    }

    pub fn is_in(dir: &Path) -> bool {
        dir.join(FILE).exists()
    }

    pub fn write(
        dir: &Path,
        facts: &Facts,
        policy: &Policy,
        journal: &Journal,
    ) -> Result<(), String> {
        let saved = Self {
            version: VERSION,
            launch: facts.launch.clone(),
            variables: variables_to_save(&facts.launch.env),
            mode: policy.mode,
            needs: policy.needs.clone(),
            skips: policy.skips.clone(),
            answers: journal.finish()?,
        };
        let text = serde_json::to_string_pretty(&saved).map_err(|error| error.to_string())?;
        fs::write(dir.join(FILE), text + "\n").map_err(|error| error.to_string())
    }
}

fn variables_to_save(env: &Env) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for (name, value) in env.iter() {
        if JUDGED.contains(&name) {
            variables.insert(name.to_owned(), value.to_string_lossy().into_owned());
        } else if is_noticed(name) {
            variables.insert(name.to_owned(), String::new());
        }
    }
    variables
}

fn is_noticed(name: &str) -> bool {
    NOTICED.contains(&name)
        || NOTICED_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
}
