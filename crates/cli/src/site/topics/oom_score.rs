//! Can the kernel's OOM killer end slurmstepd, and with it the report?

use crate::site::diagnosis::{Diagnosis, diagnosis};
use crate::site::machine::Machine;
use crate::site::release::Release;
use crate::site::slurmd::Configured;
use log::debug;
use protocol::finding::Level;

const TOPIC: &str = "oom";
const VARIABLE: &str = "SLURMSTEPD_OOM_ADJ";
const NEVER_KILL: i32 = -1000;
const FIRST_WITH_KILLABLE_STEPD: Release = Release::new(25, 11);

pub fn check(machine: &Machine) -> Option<Diagnosis> {
    let Some(release) = machine.slurm_release else {
        debug!("Slurm's release is unknown, so {VARIABLE} is not checked");
        return None;
    };
    if release < FIRST_WITH_KILLABLE_STEPD {
        return None;
    }
    let setting = format!("{VARIABLE}={NEVER_KILL}");
    let configured = Configured::read(&machine.root, VARIABLE);
    let fix = match &configured {
        Ok(Some(Configured { file, value })) if protects(value.as_deref()) => {
            format!("restart slurmd, so that it reads {file}")
        }
        Ok(Some(Configured { file, .. })) => {
            format!("put {setting} into {file}, and restart slurmd")
        }
        _ => format!(
            "put {setting} into /etc/default/slurmd or /etc/sysconfig/slurmd, and restart slurmd"
        ),
    };
    let judge = |source: &str, value: Option<&str>| {
        if protects(value) {
            return diagnosis(TOPIC, Level::Ok, format!("{source} has {setting}"));
        }
        let message = format!(
            "{source} lacks {setting}, so on Slurm {release} the kernel can kill slurmstepd when a job \
             is out of memory; then srun can hang, and the OOM report is lost"
        );
        diagnosis(TOPIC, Level::Warn, message).fix(&fix)
    };

    // The running slurmd knows best. The files stand in where it cannot be read.
    let mut unreadable = None;
    if let Some(slurmd) = &machine.slurmd {
        match slurmd.variable(VARIABLE) {
            Ok(value) => return Some(judge("slurmd's environment", value)),
            Err(error) => {
                debug!("looking for {VARIABLE} in slurmd's environment files: {error}");
                unreadable = Some(error);
            }
        }
    }
    match configured {
        Ok(Some(Configured { file, value })) => return Some(judge(file, value.as_deref())),
        Ok(None) => {}
        Err(error) => unreadable = Some(error),
    }
    if let Some(error) = unreadable {
        let message = format!("it is not known whether slurmd has {setting}: {error}");
        let fix = "run this as root on a compute node";
        return Some(diagnosis(TOPIC, Level::Unknown, message).fix(fix));
    }
    let message = format!("no slurmd runs here; run this on a compute node to check for {setting}");
    Some(diagnosis(TOPIC, Level::Skip, message))
}

fn protects(value: Option<&str>) -> bool {
    value.is_some_and(|value| value.trim().parse() == Ok(NEVER_KILL))
}
