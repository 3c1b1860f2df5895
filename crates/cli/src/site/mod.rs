//! Slurm's configuration, and whether the plugin is installed right in it.

mod diagnosis;
#[allow(unsafe_code)]
mod glob;
mod machine;
mod plugin_file;
pub mod plugstack;
mod release;
pub mod slurm_conf;
mod slurmd;
mod topics;

pub use diagnosis::Diagnosis;

use checks::files::Root;
use machine::Machine;
use release::Release;
use slurm_conf::SlurmConf;

/// Runs all of `doctor`'s checks on this machine.
pub fn diagnose(conf: &SlurmConf) -> Vec<Diagnosis> {
    topics::all(conf, &Machine::read(Root::host(), Release::installed()))
}
