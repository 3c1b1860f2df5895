//! Can the plugin start the command? The checks and the inspections need it.

use crate::site::diagnosis::{Diagnosis, diagnosis};
use crate::site::machine::Machine;
use crate::site::plugin_file;
use crate::site::plugstack::Entry;
use crate::site::slurm_conf::SlurmConf;
use protocol::command::{self, SUBCOMMAND};
use protocol::finding::Level;
use protocol::finding::text::list;
use protocol::policy::Site;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const TOPIC: &str = "command";
const LARGEST_PLUGIN: u64 = 64 << 20;

pub fn check(conf: &SlurmConf, machine: &Machine, ours: &Entry) -> Diagnosis {
    let (site, _) = Site::parse(ours.settings.iter().map(String::as_str), None);
    let plugin = plugin_file::find(&machine.root, conf, &ours.plugin).ok();
    let command = match usable_command(machine, &site, plugin.as_deref(), ours) {
        Ok(command) => command.display().to_string(),
        Err(problem) => return *problem,
    };
    if !site.watch {
        let message = format!(
            "steps are checked with {command}. watch=off, so running steps are not inspected"
        );
        return diagnosis(TOPIC, Level::Skip, message);
    }
    if machine.has_cgroup_v1 {
        let message = "running steps cannot be inspected: that needs cgroup v2";
        return diagnosis(TOPIC, Level::Warn, message);
    }
    let message = format!("steps are checked, and running steps are inspected with {command}");
    diagnosis(TOPIC, Level::Ok, message)
}

/// Finds the command as the plugin would, and makes sure that users can safely run it.
fn usable_command(
    machine: &Machine,
    site: &Site,
    plugin: Option<&Path>,
    ours: &Entry,
) -> Result<PathBuf, Box<Diagnosis>> {
    let places = command::places(site.command.as_deref(), plugin);
    let Some(command) = places.iter().find(|place| machine.root.exists(place)) else {
        let places = list(places.iter().map(|place| place.display()));
        let why = format!("the command is not at {places}");
        let fix = format!(
            "install it on every node and login node, or add command=PATH to {}",
            ours.place
        );
        return Err(unusable(why, fix));
    };
    vet_permissions(machine, command)?;
    vet_version(machine, command, plugin)?;
    Ok(command.clone())
}

fn vet_permissions(machine: &Machine, command: &Path) -> Result<(), Box<Diagnosis>> {
    let shown = command.display();
    for path in command.ancestors() {
        if let Ok(file) = machine.root.metadata(path)
            && file.mode() & libc::S_IXOTH == 0
        {
            let fix = format!("chmod o+x {}", path.display());
            return Err(unusable(format!("users may not run {shown}"), fix));
        }
    }
    if machine.others_can_write(command) {
        let message = format!("others can write to {shown}, which runs as the user of every job");
        let fix = format!("chmod 755 {shown}");
        return Err(Box::new(diagnosis(TOPIC, Level::Fail, message).fix(fix)));
    }
    Ok(())
}

fn vet_version(
    machine: &Machine,
    command: &Path,
    plugin: Option<&Path>,
) -> Result<(), Box<Diagnosis>> {
    let shown = command.display();
    let output = Command::new(command)
        .arg(&*SUBCOMMAND.to_string_lossy())
        .stdin(Stdio::null())
        .output();
    let why = match output {
        Ok(output) => {
            if plugin_has_version(machine, plugin, output.stdout.trim_ascii_end()) {
                return Ok(());
            }
            format!("{shown} is a different version from the plugin")
        }
        Err(error) => format!("{shown} cannot be started: {error}"),
    };
    let fix = format!("install the command that came with the plugin as {shown}");
    Err(unusable(why, fix))
}

/// We may be that command ourselves, so only the plugin's file can tell. If it cannot be read, our version stands in.
fn plugin_has_version(machine: &Machine, plugin: Option<&Path>, version: &[u8]) -> bool {
    let Some(bytes) = plugin.and_then(|plugin| read_plugin(machine, plugin)) else {
        return version == command::VERSION.to_bytes();
    };
    let as_c_string = [version, b"\0"].concat();
    version.starts_with(b"preflight-") && memchr::memmem::find(&bytes, &as_c_string).is_some()
}

fn read_plugin(machine: &Machine, plugin: &Path) -> Option<Vec<u8>> {
    let (file, _) = machine.root.open(plugin).ok()?;
    let mut bytes = Vec::new();
    file.take(LARGEST_PLUGIN).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

fn unusable(why: String, fix: String) -> Box<Diagnosis> {
    let message = format!("no step is checked, and running steps cannot be inspected: {why}");
    Box::new(diagnosis(TOPIC, Level::Warn, message).fix(fix))
}
