//! `doctor`'s checks, with a file for each topic.

mod command;
mod logging;
mod memlock;
mod oom;
mod oom_score;
mod plugin;
mod settings;
mod stack;
#[cfg(test)]
mod tests;

use super::diagnosis::{Diagnosis, diagnosis};
use super::machine::Machine;
use super::slurm_conf::SlurmConf;
use protocol::finding::Level;

pub fn all(conf: &SlurmConf, machine: &Machine) -> Vec<Diagnosis> {
    let mut found: Vec<_> = conf
        .unreadable
        .iter()
        .map(|error| diagnosis("config", Level::Unknown, error))
        .collect();
    if let Some(ours) = stack::check(conf, machine, &mut found) {
        found.extend(plugin::check(conf, machine, &ours));
        found.push(command::check(conf, machine, &ours));
        found.extend(settings::check(conf, machine, &ours));
    }
    found.extend(logging::check(conf, machine));
    found.extend(oom::check(conf, machine));
    found.extend(oom_score::check(machine));
    found.extend(memlock::check(conf, machine));
    found.extend(removed_ipc(machine));
    found
}

fn removed_ipc(machine: &Machine) -> Option<Diagnosis> {
    if !machine.removes_ipc {
        return None;
    }
    let message = "logind deletes a user's files in /dev/shm when their last login here ends, even if their jobs are still running";
    let fix = "set RemoveIPC=no in /etc/systemd/logind.conf";
    Some(diagnosis("shm", Level::Warn, message).fix(fix))
}
