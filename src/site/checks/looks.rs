//! Can the plugin start the command, to look at running steps?

use crate::finding::Level;
use crate::finding::text::list;
use crate::look::protocol;
use crate::policy::Site;
use crate::site::diagnosis::{Diagnosis, diagnosis};
use crate::site::machine::Machine;
use crate::site::plugin_file;
use crate::site::plugstack::Entry;
use crate::site::slurm_conf::SlurmConf;
use std::path::Path;
use std::process::{Command, Stdio};

const TOPIC: &str = "looks";

pub fn check(conf: &SlurmConf, machine: &Machine, ours: &Entry) -> Diagnosis {
    let (site, _) = Site::parse(ours.settings.iter().map(String::as_str), None);
    let cannot =
        |why: String| diagnosis(TOPIC, Level::Warn, format!("running steps cannot be inspected: {why}"));
    if !site.watch {
        return diagnosis(TOPIC, Level::Skip, "watch=off, so running steps are not inspected");
    }
    if machine.has_cgroup_v1 {
        return cannot("that needs cgroup v2".into());
    }
    let plugin = plugin_file::find(&machine.root, conf, &ours.plugin).ok();
    let places = protocol::places(site.command.as_deref(), plugin.as_deref());
    let Some(command) = places.iter().find(|place| machine.root.exists(place)) else {
        return cannot(format!("the command is not at {}", list(places.iter().map(|place| place.display()))))
            .fix(format!("install it on every node, or add command=PATH to {}", ours.place));
    };
    let shown = command.display();
    let is_closed = |path: &&Path| machine.root.metadata(path).is_ok_and(|file| file.mode() & 0o001 == 0);
    if let Some(closed) = command.ancestors().find(is_closed) {
        return cannot(format!("users may not run {shown}")).fix(format!("chmod o+x {}", closed.display()));
    }
    if machine.root.metadata(command).is_ok_and(|file| file.mode() & 0o022 != 0) {
        let message = format!("others can write to {shown}, which runs as the user of every job");
        return diagnosis(TOPIC, Level::Fail, message).fix(format!("chmod 755 {shown}"));
    }
    let answer = Command::new(command).args(["look", "--protocol"]).stdin(Stdio::null()).output();
    if !answer.is_ok_and(|answer| answer.stdout == format!("{}\n", protocol::VERSION).as_bytes()) {
        return cannot(format!("{shown} is a different version from the plugin"))
            .fix("install the command that came with the plugin");
    }
    diagnosis(TOPIC, Level::Ok, format!("running steps are inspected with {shown}"))
}
