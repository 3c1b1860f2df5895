//! Do the settings on the plugin's line take effect?

use crate::site::diagnosis::{Diagnosis, diagnosis};
use crate::site::machine::Machine;
use crate::site::plugstack::{Entry, Place};
use crate::site::release::Release;
use crate::site::slurm_conf::SlurmConf;
use protocol::finding::Level;
use protocol::finding::text::{excerpt, list};
use protocol::policy::{Mode, Site, SiteUsage};

const TOPIC: &str = "settings";
const FIRST_WITH_OOM_KILL_STEP: Release = Release::new(24, 11);

pub fn check(conf: &SlurmConf, machine: &Machine, ours: &Entry) -> Vec<Diagnosis> {
    let settings: Vec<_> = ours.settings.iter().map(String::as_str).collect();
    let (site, errors) = Site::parse(settings.iter().copied(), None);
    let partitions = Site::by_partition(&settings);
    let place = &ours.place;

    let mut found = Vec::new();
    for error in errors {
        found.push(diagnosis(TOPIC, Level::Fail, error).fix(format!("correct it in {place}")));
    }
    let mut strict = Vec::new();
    let mut disabled = Vec::new();
    for (partition, site) in &partitions {
        if let Some(problem) = partition.and_then(|name| unknown_partition(conf, name, place)) {
            found.push(problem);
        } else if site.is_disabled {
            disabled.push(partition.unwrap_or(disabled_by_default(&settings)));
        } else if site.default.max(site.min) == Mode::Strict {
            strict.push(partition.unwrap_or("the cluster"));
        }
    }
    if found.is_empty() {
        found.push(accepted(&settings));
    }

    if !disabled.is_empty() {
        found.push(disabled_for(&disabled, place));
    }
    if site.oom_kill_step && machine.slurm_release >= Some(FIRST_WITH_OOM_KILL_STEP) {
        found.push(warn(
            "oom_kill_step=1 has no effect, because this Slurm has its own --oom-kill-step",
            "add OOMKillStep to TaskPluginParam in slurm.conf",
        ));
    }
    if site.health_check && conf.get("HealthCheckProgram").is_none() {
        found.push(warn(
            "health_check=1 has no effect, since slurm.conf has no HealthCheckProgram",
            "set HealthCheckProgram; the admins' guide has a program that you can use",
        ));
    }
    if partitions.values().any(|site| site.comment) {
        found.push(shared_admin_comment(conf, place));
    }
    if partitions.values().any(|site| site.usage == SiteUsage::Log) {
        let message = "with usage=log, jobs are measured and their users are not told; `slurm-preflight log` shows who leaves memory unused";
        found.push(diagnosis(TOPIC, Level::Ok, message));
    }
    if site.requeue > 0 && conf.number("JobRequeue") == Some(0.0) {
        found.push(warn(
            "with JobRequeue=0, requeue= acts only on jobs that were submitted with --requeue",
            "remove JobRequeue=0 from slurm.conf",
        ));
    }
    if !strict.is_empty() && !has_health_check(conf) {
        found.push(strict_without_health_check(&strict));
    }
    found
}

fn warn(message: &str, fix: &str) -> Diagnosis {
    diagnosis(TOPIC, Level::Warn, message).fix(fix)
}

fn accepted(settings: &[&str]) -> Diagnosis {
    if settings.is_empty() {
        return diagnosis(TOPIC, Level::Ok, "the defaults");
    }
    diagnosis(TOPIC, Level::Ok, settings.join(" "))
}

/// Names what a `disable=1` without a partition applies to.
fn disabled_by_default(settings: &[&str]) -> &'static str {
    if Site::is_disabled_everywhere(settings) {
        "the cluster"
    } else {
        "every partition without disable=0"
    }
}

fn disabled_for(partitions: &[&str], place: &Place) -> Diagnosis {
    let message = format!(
        "the plugin is disabled for {}: it accepts its options and does nothing",
        list(partitions)
    );
    let fix = format!("to turn it on, remove disable=1 from {place}");
    warn(&message, &fix)
}

fn shared_admin_comment(conf: &SlurmConf, place: &Place) -> Diagnosis {
    let message = "comment=1 writes to AdminComment, where jobstats and Job Defense Shield expect only their own data";
    let fix =
        format!("if you use those tools, remove comment=1 from {place}; `why` works without it");
    // jobstats writes its data from EpilogSlurmctld.
    let may_use_jobstats = conf.get("EpilogSlurmctld").is_some();
    let level = if may_use_jobstats {
        Level::Warn
    } else {
        Level::Ok
    };
    diagnosis(TOPIC, level, message).fix(fix)
}

fn strict_without_health_check(partitions: &[&str]) -> Diagnosis {
    let message = format!(
        "strict is the default for {}, and no health check drains a bad node, \
         so every step that lands on such a node will be refused",
        list(partitions)
    );
    let fix = "set HealthCheckProgram and HealthCheckInterval, and have it run `slurm-preflight check --node`";
    warn(&message, fix)
}

fn unknown_partition(conf: &SlurmConf, name: &str, place: &Place) -> Option<Diagnosis> {
    let shown = excerpt(name);
    let never_applies = |level, why: &str| {
        diagnosis(
            TOPIC,
            level,
            format!("the settings for '{shown}:' can never apply, because {why}"),
        )
    };
    if name.is_empty() || name.contains(',') {
        let fix = format!(
            "in {place}, write the setting once for each partition, as in a:min=log b:min=log"
        );
        return Some(
            never_applies(Level::Fail, "a setting takes exactly one partition name").fix(fix),
        );
    }
    if conf.partitions.contains_key(name) {
        return None;
    }
    if !conf.unreadable.is_empty() {
        let message =
            format!("the partition '{shown}' is not in the part of slurm.conf that could be read");
        return Some(diagnosis(TOPIC, Level::Unknown, message));
    }
    // This is only a warning, since the partition may be planned, or made with scontrol.
    let known = list(conf.partitions.keys().map(|name| excerpt(name)));
    let fix =
        format!("correct the name in {place}, with the same letter case (partitions: {known})");
    Some(never_applies(Level::Warn, "slurm.conf has no such partition").fix(fix))
}

fn has_health_check(conf: &SlurmConf) -> bool {
    conf.get("HealthCheckProgram").is_some()
        && conf
            .number("HealthCheckInterval")
            .is_some_and(|seconds| seconds > 0.0)
}
