//! Is the plugin listed in plugstack.conf, once, and in the right place?

use crate::site::diagnosis::{Diagnosis, diagnosis};
use crate::site::machine::Machine;
use crate::site::plugin_file::{self, OUR_FILE_NAME};
use crate::site::plugstack::{Entry, LostLine, Stack};
use crate::site::slurm_conf::SlurmConf;
use checks::files::optional;
use protocol::finding::Level;
use std::path::Path;

const TOPIC: &str = "stack";
const MOST_LOST_LINES: usize = 8;

/// Returns the plugin's line, if it has one.
pub fn check(conf: &SlurmConf, machine: &Machine, found: &mut Vec<Diagnosis>) -> Option<Entry> {
    let file = conf.beside(conf.get("PlugStackConfig").unwrap_or("plugstack.conf"));
    let mut stack = match optional(Stack::read(&file)) {
        Ok(stack) => stack.unwrap_or_default(),
        Err(error) => {
            found.push(diagnosis(TOPIC, Level::Unknown, error));
            return None;
        }
    };
    for error in &stack.unreadable {
        found.push(diagnosis(TOPIC, Level::Unknown, error));
    }

    let is_ours = |entry: &Entry| plugin_file::is_ours(&machine.root, conf, &entry.plugin);
    let position = stack.entries.iter().position(is_ours);
    for line in stack.lost.iter().take(MOST_LOST_LINES) {
        let level = Level::fail_if(position.is_none() && may_be_ours(line));
        let message = format!("Slurm cannot use the line {}: {}", line.place, line.why);
        let fix = "save it as plain text with Unix line ends, and lines such as: optional /path/plugin.so";
        found.push(diagnosis(TOPIC, level, message).fix(fix));
    }
    let Some(position) = position else {
        if stack.unreadable.is_empty() && !stack.lost.iter().any(may_be_ours) {
            found.push(not_listed(conf, &file, &stack));
        }
        return None;
    };

    let ours = stack.entries.remove(position);
    let later = &stack.entries[position..];
    found.push(diagnosis(
        TOPIC,
        Level::Ok,
        format!("the plugin is listed in {}", ours.place),
    ));
    if let Some(Entry { place, .. }) = later.iter().find(|entry| entry.is_named("pyxis")) {
        let message = format!(
            "it comes before pyxis ({place}), so it would check the host and not the container"
        );
        let fix = "move its line to the end, or name its file zz-preflight.conf";
        found.push(diagnosis(TOPIC, Level::Fail, message).fix(fix));
    }
    if let Some(Entry { place, .. }) = later.iter().find(|entry| is_ours(entry)) {
        let message =
            format!("it is listed again in {place}, which makes every srun print an error");
        found.push(diagnosis(TOPIC, Level::Fail, message).fix("keep only one of the lines"));
    }
    if ours.is_required {
        let message = "it is `required`, so a plugin that cannot load, as after an upgrade of Slurm, stops every job";
        let fix = "write `optional`; the plugin can still refuse steps";
        found.push(diagnosis(TOPIC, Level::Warn, message).fix(fix));
    }
    Some(ours)
}

/// Tells whether the line may have been meant to load our plugin.
fn may_be_ours(line: &LostLine) -> bool {
    line.text.contains(OUR_FILE_NAME) || line.text.contains("include")
}

fn not_listed(conf: &SlurmConf, file: &Path, stack: &Stack) -> Diagnosis {
    let dir = file.with_extension("conf.d");
    let copied = dir.join("zz-preflight.conf");
    let shipped = plugin_file::shipped_line();
    let shipped = shipped.display();
    let file = file.display();
    if conf.is_configless() {
        let message = format!("the plugin is not in {file}");
        let fix = format!(
            "on the controller, add the last line of {shipped} to the end of plugstack.conf, \
             and run `scontrol reconfigure`"
        );
        return diagnosis(TOPIC, Level::Fail, message).fix(fix);
    }
    if copied.exists() && !stack.files.contains(&copied) {
        let message = format!("{file} does not include {}", copied.display());
        let dir = dir.display();
        // The file may lack a final newline.
        let fix = format!("printf '\\ninclude %s\\n' '{dir}/*.conf' >> {file}");
        return diagnosis(TOPIC, Level::Fail, message).fix(fix);
    }
    let message = format!("the plugin is not in {file} or its includes");
    let fix = format!("cat {shipped} >> {file}  # This enables it for every job.");
    diagnosis(TOPIC, Level::Fail, message).fix(fix)
}
