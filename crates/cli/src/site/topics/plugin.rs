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
    let mut found = match plugin_file::built_for(&machine.root, &path) {
        Ok(built) => [compare_releases(&path, built, machine.slurm_release)]
            .into_iter()
            .chain(too_new(built))
            .collect(),
        Err(error) => vec![unusable(error)],
    };
    if machine
        .root
        .metadata(&path)
        .is_ok_and(|file| file.mode() & 0o022 != 0)
    {
        let path = path.display();
        let message = format!("others can write to {path}, which runs as root in every job");
        found.push(diagnosis(TOPIC, Level::Fail, message).fix(format!("chmod 644 {path}")));
    }
    found
}

fn too_new(built: Release) -> Option<Diagnosis> {
    let newest = Release::new(NEWEST_CHECKED_SLURM.0, NEWEST_CHECKED_SLURM.1);
    let message = format!(
        "Slurm {built} is newer than {newest}, the last release that was checked, so the plugin does not use \
         Slurm's private symbols. Each srun makes one more call to slurmctld, and there is no debug log. If a node \
         has other PropagateResourceLimits than srun's host, its limits may be misjudged. A batch script is \
         judged as if there were a TaskProlog"
    );
    (built > newest)
        .then(|| diagnosis(TOPIC, Level::Warn, message).fix("install a newer slurm-preflight"))
}

fn compare_releases(path: &Path, built: Release, slurm: Option<Release>) -> Diagnosis {
    let path = path.display();
    match slurm {
        Some(slurm) if slurm == built => diagnosis(
            TOPIC,
            Level::Ok,
            format!("{path} was built for this Slurm, {built}"),
        ),
        Some(slurm) => {
            let message =
                format!("{path} was built for Slurm {built}, so Slurm {slurm} will not load it");
            diagnosis(TOPIC, Level::Fail, message).fix(REINSTALL)
        }
        None => {
            let message = format!(
                "{path} was built for Slurm {built}; the installed release is unknown, since neither sinfo nor slurmd is on PATH"
            );
            diagnosis(TOPIC, Level::Unknown, message)
        }
    }
}
