//! Do the settings on the plugin's line take effect?

use crate::site::diagnosis::{Diagnosis, diagnosis};
use crate::site::machine::Machine;
use crate::site::plugstack::{Entry, Place};
use crate::site::release::Release;
use crate::site::slurm_conf::SlurmConf;
use protocol::finding::Level;
use protocol::finding::text::{excerpt, list};
use protocol::policy::{Mode, Site};

const TOPIC: &str = "settings";
const FIRST_WITH_OOM_KILL_STEP: Release = Release::new(24, 11);

pub fn check(conf: &SlurmConf, machine: &Machine, ours: &Entry) -> Vec<Diagnosis> {
    let settings: Vec<_> = ours.settings.iter().map(String::as_str).collect();
    let (site, errors) = Site::parse(settings.iter().copied(), None);
    let mut found = Vec::new();
    for error in errors {
        found.push(
            diagnosis(TOPIC, Level::Fail, error).fix(format!("correct it in {}", ours.place)),
        );
    }
    let (mut strict, mut disabled) = (Vec::new(), Vec::new());
    for (partition, site) in Site::by_partition(&settings) {
        if let Some(problem) = partition.and_then(|name| unknown_partition(conf, name, &ours.place))
        {
            found.push(problem);
        } else if site.is_disabled {
            let is_whole = Site::is_disabled_everywhere(&settings);
            let others = if is_whole {
                "the cluster"
            } else {
                "every partition without disable=0"
            };
            disabled.push(partition.unwrap_or(others));
        } else if site.default.max(site.min) == Mode::Strict {
            strict.push(partition.unwrap_or("the cluster"));
        }
    }
    if found.is_empty() {
        let shown = if settings.is_empty() {
            "the defaults".into()
        } else {
            settings.join(" ")
        };
        found.push(diagnosis(TOPIC, Level::Ok, shown));
    }
    if !disabled.is_empty() {
        let message = format!(
            "the plugin is disabled for {}: it accepts its options and does nothing",
            list(disabled)
        );
        found.push(diagnosis(TOPIC, Level::Warn, message).fix(format!(
            "to turn it on, remove disable=1 from {}",
            ours.place
        )));
    }
    if site.oom_kill_step && machine.slurm_release >= Some(FIRST_WITH_OOM_KILL_STEP) {
        let message =
            "oom_kill_step=1 has no effect, because this Slurm has its own --oom-kill-step";
        let fix = "add OOMKillStep to TaskPluginParam in slurm.conf";
        found.push(diagnosis(TOPIC, Level::Warn, message).fix(fix));
    }
    if site.health_check && conf.get("HealthCheckProgram").is_none() {
        let message = "health_check=1 has no effect, since slurm.conf has no HealthCheckProgram";
        found.push(
            diagnosis(TOPIC, Level::Warn, message)
                .fix("set HealthCheckProgram; the admins' guide has a program that you can use"),
        );
    }
    if Site::by_partition(&settings)
        .values()
        .any(|site| site.comment)
    {
        let message = "comment=1 writes to AdminComment, where jobstats and Job Defense Shield expect only their own data";
        // jobstats writes its data from there.
        let may_use_jobstats = conf.get("EpilogSlurmctld").is_some();
        let fix = format!(
            "if you use those tools, remove comment=1 from {}; `why` works without it",
            ours.place
        );
        found.push(
            diagnosis(
                TOPIC,
                if may_use_jobstats {
                    Level::Warn
                } else {
                    Level::Ok
                },
                message,
            )
            .fix(fix),
        );
    }
    if site.requeue > 0 && conf.number("JobRequeue") == Some(0.0) {
        let message =
            "with JobRequeue=0, requeue= acts only on jobs that were submitted with --requeue";
        found.push(
            diagnosis(TOPIC, Level::Warn, message).fix("remove JobRequeue=0 from slurm.conf"),
        );
    }
    if !strict.is_empty() && !has_health_check(conf) {
        let message = format!(
            "strict is the default for {}, and no health check drains a bad node, \
             so every step that lands on such a node will be refused",
            list(strict)
        );
        let fix = "set HealthCheckProgram and HealthCheckInterval, and have it run `slurm-preflight check --node`";
        found.push(diagnosis(TOPIC, Level::Warn, message).fix(fix));
    }
    found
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
    // Only a warning: the partition may be planned, or made with scontrol.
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
