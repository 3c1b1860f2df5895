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

const TOPIC: &str = "looks";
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
        diagnosis(TOPIC, Level::Skip, message)
    } else if machine.has_cgroup_v1 {
        diagnosis(
            TOPIC,
            Level::Warn,
            "running steps cannot be inspected: that needs cgroup v2",
        )
    } else {
        diagnosis(
            TOPIC,
            Level::Ok,
            format!("steps are checked, and running steps are inspected with {command}"),
        )
    }
}

fn usable_command(
    machine: &Machine,
    site: &Site,
    plugin: Option<&Path>,
    ours: &Entry,
) -> Result<PathBuf, Box<Diagnosis>> {
    let cannot = |why: String, fix: String| {
        let message = format!("no step is checked, and running steps cannot be inspected: {why}");
        Err(diagnosis(TOPIC, Level::Warn, message).fix(fix).into())
    };
    let places = command::places(site.command.as_deref(), plugin);
    let Some(command) = places.iter().find(|place| machine.root.exists(place)) else {
        return cannot(
            format!(
                "the command is not at {}",
                list(places.iter().map(|place| place.display()))
            ),
            format!(
                "install it on every node and login node, or add command=PATH to {}",
                ours.place
            ),
        );
    };
    let shown = command.display();
    let is_closed = |path: &&Path| {
        machine
            .root
            .metadata(path)
            .is_ok_and(|file| file.mode() & 0o001 == 0)
    };
    if let Some(closed) = command.ancestors().find(is_closed) {
        return cannot(
            format!("users may not run {shown}"),
            format!("chmod o+x {}", closed.display()),
        );
    }
    if machine
        .root
        .metadata(command)
        .is_ok_and(|file| file.mode() & 0o022 != 0)
    {
        let message = format!("others can write to {shown}, which runs as the user of every job");
        return Err(diagnosis(TOPIC, Level::Fail, message)
            .fix(format!("chmod 755 {shown}"))
            .into());
    }
    let install = format!("install the command that came with the plugin as {shown}");
    match Command::new(command)
        .arg(&*SUBCOMMAND.to_string_lossy())
        .stdin(Stdio::null())
        .output()
    {
        Err(error) => cannot(format!("{shown} cannot be started: {error}"), install),
        Ok(answer) if speaks(machine, plugin, answer.stdout.trim_ascii_end()) => {
            Ok(command.clone())
        }
        Ok(_) => cannot(
            format!("{shown} is a different version from the plugin"),
            install,
        ),
    }
}

/// We may be that command ourselves, so only the plugin's file can tell. If it cannot be read, our version stands in.
fn speaks(machine: &Machine, plugin: Option<&Path>, version: &[u8]) -> bool {
    let mut bytes = Vec::new();
    let file = plugin.and_then(|plugin| machine.root.open(plugin).ok());
    if file.is_none_or(|(file, _)| file.take(LARGEST_PLUGIN).read_to_end(&mut bytes).is_err()) {
        return version == command::VERSION.to_bytes();
    }
    version.starts_with(b"preflight-")
        && memchr::memmem::find(&bytes, &[version, b"\0"].concat()).is_some()
}
