//! Will Slurm load the plugin's file, and is that safe?

use crate::site::diagnosis::{Diagnosis, diagnosis};
use crate::site::machine::Machine;
use crate::site::plugin_file;
use crate::site::plugstack::Entry;
use crate::site::release::Release;
use crate::site::slurm_conf::SlurmConf;
use checks::files::Unreadable;
use protocol::finding::Level;
use protocol::policy::NEWEST_CHECKED_SLURM;
use std::path::Path;

const TOPIC: &str = "plugin";
const REINSTALL: &str =
    "install the package for this Slurm release, or run `make && make install` again";

pub fn check(conf: &SlurmConf, machine: &Machine, ours: &Entry) -> Vec<Diagnosis> {
    let unusable = |error: Unreadable| {
        diagnosis(TOPIC, Level::Fail, error).fix(format!(
            "correct the path in {}, or {REINSTALL}",
            ours.place
        ))
    };
    let path = match plugin_file::find(&machine.root, conf, &ours.plugin) {
        Ok(path) => path,
        Err(error) => return vec![unusable(error)],
    };
    let mut found = Vec::new();
    match plugin_file::built_for(&machine.root, &path) {
        Ok(built) => {
            found.push(compare_releases(&path, built, machine.slurm_release));
            found.extend(too_new(built));
        }
        Err(error) => found.push(unusable(error)),
    }
    if machine.others_can_write(&path) {
        let path = path.display();
        let message = format!("others can write to {path}, which runs as root in every job");
        found.push(diagnosis(TOPIC, Level::Fail, message).fix(format!("chmod 644 {path}")));
    }
    found
}

fn too_new(built: Release) -> Option<Diagnosis> {
    let (year, month) = NEWEST_CHECKED_SLURM;
    let newest = Release::new(year, month);
    if built <= newest {
        return None;
    }
    let message = format!(
        "Slurm {built} is newer than {newest}, the last release that was checked, so the plugin does not use \
         Slurm's private symbols. Each srun makes one more call to slurmctld, and there is no debug log. If a node \
         has other PropagateResourceLimits than srun's host, its limits may be misjudged. A batch script is \
         judged as if there were a TaskProlog"
    );
    Some(diagnosis(TOPIC, Level::Warn, message).fix("install a newer slurm-preflight"))
}

fn compare_releases(path: &Path, built: Release, slurm: Option<Release>) -> Diagnosis {
    let path = path.display();
    let Some(slurm) = slurm else {
        let message = format!(
            "{path} was built for Slurm {built}; the installed release is unknown, since neither sinfo nor slurmd is on PATH"
        );
        return diagnosis(TOPIC, Level::Unknown, message);
    };
    if slurm != built {
        let message =
            format!("{path} was built for Slurm {built}, so Slurm {slurm} will not load it");
        return diagnosis(TOPIC, Level::Fail, message).fix(REINSTALL);
    }
    let message = format!("{path} was built for this Slurm, {built}");
    diagnosis(TOPIC, Level::Ok, message)
}
