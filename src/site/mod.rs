//! Slurm's configuration, and whether the plugin is installed right in it.

mod machine;
pub mod plugstack;
pub mod slurm_conf;

use crate::finding::text::list;
use crate::finding::{Level, Limit};
use crate::policy::{Mode, Site, parse_switch};
use crate::probe::root::optional;
use machine::Machine;
use plugstack::{Entry, Stack};
use serde::Serialize;
use slurm_conf::SlurmConf;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub topic: &'static str,
    pub level: Level,
    pub message: String,
    pub fix: Option<String>,
}

struct Doctor<'a> {
    conf: &'a SlurmConf,
    machine: Machine,
    found: Vec<Diagnosis>,
}

pub fn diagnose(conf: &SlurmConf) -> Vec<Diagnosis> {
    let mut doctor = Doctor { conf, machine: Machine::read(), found: Vec::new() };
    conf.unreadable.iter().for_each(|error| doctor.say("config", Level::Unknown, error.to_string()));
    doctor.stack();
    doctor.oom_watch();
    doctor.memlock();
    if doctor.machine.removes_ipc {
        let message =
            "logind deletes a user's files in /dev/shm when their last login here ends, running jobs or not";
        doctor.fault("shm", Level::Warn, message, "set RemoveIPC=no in /etc/systemd/logind.conf");
    }
    doctor.found
}

impl Doctor<'_> {
    fn say(&mut self, topic: &'static str, level: Level, message: impl Into<String>) {
        self.found.push(Diagnosis { topic, level, message: message.into(), fix: None });
    }

    fn fault(
        &mut self,
        topic: &'static str,
        level: Level,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.found.push(Diagnosis { topic, level, message: message.into(), fix: Some(fix.into()) });
    }

    fn stack(&mut self) {
        let file = self.conf.beside(self.conf.get("PlugStackConfig").unwrap_or("plugstack.conf"));
        let stack = match optional(Stack::read(&file)) {
            Ok(stack) => stack.unwrap_or_default(),
            Err(error) => return self.say("stack", Level::Unknown, error.to_string()),
        };
        stack.unreadable.iter().for_each(|error| self.say("stack", Level::Unknown, error.to_string()));
        let position = stack.entries.iter().position(|entry| entry.is_named("preflight"));
        let may_be_ours =
            |text: &str| position.is_none() && (text.contains("preflight") || text.contains("include"));
        for (place, text, why) in stack.lost.iter().take(8) {
            let fix =
                "save it as plain text with Unix line ends, and lines such as: optional /path/plugin.so";
            self.fault(
                "stack",
                Level::fail_if(may_be_ours(text)),
                format!("Slurm loses the line {place}: {why}"),
                fix,
            );
        }
        let Some(position) = position else {
            if stack.unreadable.is_empty() && !stack.lost.iter().any(|(_, text, _)| may_be_ours(text)) {
                self.not_listed(&file, &stack);
            }
            return;
        };
        let (ours, later) = (&stack.entries[position], &stack.entries[position + 1..]);
        self.say("stack", Level::Ok, format!("the plugin is listed in {}", ours.place));
        if let Some(pyxis) = later.iter().find(|entry| entry.is_named("pyxis")) {
            let message = format!(
                "it comes before pyxis ({}), so it would judge the host and not the container",
                pyxis.place
            );
            self.fault(
                "stack",
                Level::Fail,
                message,
                "move its line to the end, or name its file zz-preflight.conf",
            );
        }
        if let Some(again) = later.iter().find(|entry| entry.is_named("preflight")) {
            let message =
                format!("it is listed again in {}, which makes every srun print an error", again.place);
            self.fault("stack", Level::Fail, message, "keep one of the lines");
        }
        if ours.is_required {
            let message = "it is `required`, so a plugin that cannot load, as after an upgrade of Slurm, stops every job";
            self.fault("stack", Level::Warn, message, "write `optional`; refusals work the same");
        }
        self.plugin_file(ours);
        self.settings(ours);
    }

    fn not_listed(&mut self, file: &Path, stack: &Stack) {
        let (dir, line) = (file.with_extension("conf.d"), machine::shipped_line());
        let copied = dir.join("zz-preflight.conf");
        let [file, dir, line] = [file, &dir, &line].map(Path::display);
        let (message, fix) = match (copied.exists(), stack.files.contains(&copied)) {
            _ if self.conf.is_configless() => (
                format!("the plugin is not in {file}"),
                format!(
                    "on the controller, add the last line of {line} to the end of plugstack.conf, and run `scontrol reconfigure`"
                ),
            ),
            (true, false) => (
                format!("{file} does not include {}", copied.display()),
                // The file may lack a final newline.
                format!("printf '\\ninclude %s\\n' '{dir}/*.conf' >> {file}"),
            ),
            _ => (format!("the plugin is not in {file} or its includes"), format!("cat {line} >> {file}")),
        };
        self.fault("stack", Level::Fail, message, fix);
    }

    fn plugin_file(&mut self, ours: &Entry) {
        let path = machine::find_plugin(self.conf, &ours.plugin);
        let (shown, reinstall) = (
            path.display(),
            "install the package for this Slurm release, or run `make && make install` again",
        );
        match (machine::plugin_release(&path), self.machine.slurm_release.clone()) {
            (Err(error), _) => self.fault(
                "plugin",
                Level::Fail,
                error.to_string(),
                format!("correct the path in {}, or {reinstall}", ours.place),
            ),
            (Ok(built), Some(slurm)) if built != slurm => {
                let message =
                    format!("{shown} was built for Slurm {built}, so Slurm {slurm} will not load it");
                self.fault("plugin", Level::Fail, message, reinstall);
            }
            (Ok(built), Some(_)) => {
                self.say("plugin", Level::Ok, format!("{shown} was built for this Slurm, {built}"))
            }
            (Ok(built), None) => {
                let message = format!(
                    "{shown} was built for Slurm {built}; neither sinfo nor slurmd is on PATH to compare with"
                );
                self.say("plugin", Level::Unknown, message);
            }
        }
        if path.metadata().is_ok_and(|file| file.mode() & 0o022 != 0) {
            let message = format!("others can write to {shown}, which runs as root in every job");
            self.fault("plugin", Level::Fail, message, format!("chmod 644 {shown}"));
        }
    }

    fn settings(&mut self, ours: &Entry) {
        let settings = || ours.settings.iter().map(String::as_str);
        let (site, errors) = Site::parse(settings(), None);
        for error in &errors {
            self.fault("settings", Level::Fail, error.to_string(), format!("correct it in {}", ours.place));
        }
        if errors.is_empty() {
            self.say(
                "settings",
                Level::Ok,
                if ours.settings.is_empty() { "the defaults".into() } else { ours.settings.join(" ") },
            );
        }
        if site.oom_kill_step && self.machine.slurm_release.as_deref() >= Some("24.11") {
            let message = "oom_kill_step=1 has no effect, as this Slurm has the option itself";
            self.fault("settings", Level::Warn, message, "add OOMKillStep to TaskPluginParam in slurm.conf");
        }
        let strict: Vec<_> = Site::by_partition(&settings().collect::<Vec<_>>())
            .into_iter()
            .filter(|(_, site)| site.default.max(site.min) == Mode::Strict)
            .map(|(partition, _)| partition.unwrap_or("the cluster"))
            .collect();
        let interval = self.conf.get("HealthCheckInterval").and_then(|seconds| seconds.parse::<u32>().ok());
        if !strict.is_empty() && (self.conf.get("HealthCheckProgram").is_none() || interval.unwrap_or(0) == 0)
        {
            let message = format!(
                "strict is the default for {}, and no health check takes a bad node out, so it will refuse step after step",
                list(strict)
            );
            let fix = "set HealthCheckProgram and HealthCheckInterval, and have it run `slurm-preflight check --node`";
            self.fault("settings", Level::Warn, message, fix);
        }
    }

    fn oom_watch(&mut self) {
        let cgroup_conf = match optional(SlurmConf::read(&self.conf.beside("cgroup.conf"))) {
            Ok(conf) => conf.unwrap_or_default(),
            Err(error) => return self.say("oom", Level::Unknown, error.to_string()),
        };
        let constrains =
            cgroup_conf.get("ConstrainRAMSpace").is_some_and(|value| parse_switch(value) == Ok(true));
        // A login node's cgroups say nothing about the compute nodes'.
        let on_v1 = self.machine.has_cgroup_v1 && self.machine.slurmd_memlock.is_some()
            || cgroup_conf.lists("CgroupPlugin", "v1");
        let before = self.found.len();
        for (applies, why, fix) in [
            (
                on_v1,
                "the node uses cgroup v1",
                "boot with systemd.unified_cgroup_hierarchy=1, and leave CgroupPlugin to autodetect",
            ),
            (
                !self.conf.lists("TaskPlugin", "cgroup"),
                "TaskPlugin lacks task/cgroup",
                "add it in slurm.conf",
            ),
            (!constrains, "ConstrainRAMSpace is off", "set ConstrainRAMSpace=yes in cgroup.conf"),
        ] {
            if applies {
                self.fault("oom", Level::Warn, format!("{why}, so there is no OOM watch"), fix);
            }
        }
        if self.found.len() == before {
            self.say("oom", Level::Ok, "steps get a memory cgroup to watch");
        }
    }

    fn memlock(&mut self) {
        // Where the adapters cannot be seen, as on a controller, the cluster may still have them.
        if self.machine.slurmd_memlock.is_some() && !self.machine.has_rdma {
            return self.say(
                "memlock",
                Level::Skip,
                "this node has no RDMA device, so the limit does not matter",
            );
        }
        match self.machine.slurmd_memlock {
            None => {
                self.say("memlock", Level::Skip, "no slurmd runs here; run this on a compute node as well")
            }
            Some(Limit::Unlimited) => self.say("memlock", Level::Ok, "slurmd may lock any amount of memory"),
            Some(limit) => {
                let message = format!("slurmd may lock only {limit}, and no job can register more for RDMA");
                self.fault(
                    "memlock",
                    Level::Warn,
                    message,
                    "set LimitMEMLOCK=infinity in slurmd.service, and restart slurmd",
                );
            }
        }
        if self.conf.propagates_memlock() {
            let message =
                "MEMLOCK is propagated, so jobs get the login node's limit, which is often too low for RDMA";
            self.fault(
                "memlock",
                Level::Warn,
                message,
                "set PropagateResourceLimitsExcept=MEMLOCK in slurm.conf",
            );
        }
    }
}
