//! Does Slurm keep the plugin's log lines? They are written at its `info` level.

use crate::site::diagnosis::{Diagnosis, diagnosis};
use crate::site::machine::Machine;
use crate::site::slurm_conf::SlurmConf;
use protocol::finding::Level;
use protocol::finding::text::excerpt;

const TOPIC: &str = "log";
/// These are in the order of their numbers, from 0.
const LEVELS_BELOW_INFO: [&str; 3] = ["quiet", "fatal", "error"];

pub fn check(conf: &SlurmConf, machine: &Machine) -> Option<Diagnosis> {
    let options = machine
        .slurmd
        .as_ref()
        .map(|slurmd| slurmd.options)
        .unwrap_or_default();
    let has_log_file = options.has_log_file || conf.get("SlurmdLogFile").is_some();
    // `slurmd -v` overrides SlurmdDebug.
    let low_level = conf
        .get("SlurmdDebug")
        .filter(|level| hides_info(level) && !options.is_verbose);

    let syslog_level = conf.get("SlurmdSyslogDebug");

    if has_log_file {
        let level = low_level?;
        if syslog_level.is_none_or(hides_info) {
            return Some(too_low("SlurmdDebug", level));
        }
        let level = excerpt(level);
        let message =
            format!("the plugin's lines go to syslog only, because SlurmdDebug is {level}");
        return Some(diagnosis(TOPIC, Level::Ok, message));
    }
    if let Some(level) = syslog_level {
        if hides_info(level) {
            return Some(too_low("SlurmdSyslogDebug", level));
        }
        return None;
    }
    // slurmstepd falls back to syslog only if slurmd runs as a daemon.
    if options.in_foreground {
        let why = "slurmd runs in the foreground with no log file and no SlurmdSyslogDebug";
        let fix = "set SlurmdLogFile or SlurmdSyslogDebug=info in slurm.conf, and restart slurmd";
        return Some(lost(why).fix(fix));
    }
    low_level.map(|level| too_low("SlurmdDebug", level))
}

fn hides_info(level: &str) -> bool {
    match level.parse::<usize>() {
        Ok(number) => number < LEVELS_BELOW_INFO.len(),
        Err(_) => LEVELS_BELOW_INFO
            .iter()
            .any(|name| name.eq_ignore_ascii_case(level)),
    }
}

fn too_low(key: &str, level: &str) -> Diagnosis {
    lost(&format!("{key}={} is below info", excerpt(level))).fix(format!(
        "set {key}=info in slurm.conf, and run `scontrol reconfigure`"
    ))
}

fn lost(why: &str) -> Diagnosis {
    let message = format!(
        "{why}, so Slurm drops the plugin's log lines, and `slurm-preflight log` will miss them"
    );
    diagnosis(TOPIC, Level::Warn, message)
}
