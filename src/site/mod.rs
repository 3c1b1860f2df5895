//! Slurm's configuration, and whether the plugin is installed right in it.

mod checks;
mod diagnosis;
mod machine;
mod plugin_file;
pub mod plugstack;
mod release;
pub mod slurm_conf;
mod slurmd;

pub use diagnosis::Diagnosis;

use crate::files::Root;
use machine::Machine;
use release::Release;
use slurm_conf::SlurmConf;

pub fn diagnose(conf: &SlurmConf) -> Vec<Diagnosis> {
    checks::all(conf, &Machine::read(Root::host(), Release::installed()))
}
