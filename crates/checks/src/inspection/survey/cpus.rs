//! Looks for a step whose threads wait for its CPUs.

use super::state::Survey;
use crate::inspection::crowding::{self, LONG, LONG_IN_A_TEST, Look, too_many};
use crate::inspection::notes::Notes;
use crate::inspection::threads::{self, Thread};
use protocol::finding::{Audience, Finding, Id};
use std::collections::BTreeSet;
use std::time::SystemTime;

impl Survey<'_> {
    pub(super) fn follow_crowding(&mut self, notes: &mut Notes) {
        let crowding = &mut notes.crowding;
        crowding.is_told |= self.findings.iter().any(tells_of_too_many_threads);
        if crowding.is_told || self.request.skips.contains(Id::CpuAffinity) {
            crowding.forget();
            return;
        }
        let Some(mut cpus) = self.cpus_that_may_be_crowded() else {
            crowding.forget();
            return;
        };
        let runnable = threads::runnable(&self.census);
        // OpenMP may have bound each thread to a CPU of its own.
        threads::add_cpus(&mut cpus, runnable.iter().map(|thread| thread.tid));

        let tasks = self.request.local_tasks;
        let look = Look {
            now: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            runnable: &runnable,
            too_many: too_many(cpus.len(), tasks),
            time_runnable: &threads::time_runnable,
        };
        let long = if self.request.is_fast {
            LONG_IN_A_TEST
        } else {
            LONG
        };
        if let Some(crowd) = crowding.update(&look, long) {
            crowding.is_told = true;
            let finding = crowding::finding(&crowd, self.program_of(&runnable), cpus.len(), tasks);
            self.findings.push(finding);
        }
    }

    /// Returns the CPUs of the step's processes, unless a cheap count already rules a crowd out.
    fn cpus_that_may_be_crowded(&self) -> Option<BTreeSet<usize>> {
        let processes = &self.census.processes;
        let tasks = self.request.local_tasks;
        let all_threads: usize = processes.iter().map(|process| process.threads).sum();
        if all_threads < too_many(1, tasks) {
            return None;
        }
        let most_runnable = all_threads.min(threads::runnable_on_the_node()?);
        if most_runnable < too_many(1, tasks) {
            return None;
        }
        let mut cpus = BTreeSet::new();
        threads::add_cpus(&mut cpus, processes.iter().map(|process| process.pid));
        if cpus.is_empty() || most_runnable < too_many(cpus.len(), tasks) {
            return None;
        }
        Some(cpus)
    }

    /// The threads are in the order of their processes, so the middle one belongs to the crowd.
    fn program_of(&self, runnable: &[Thread]) -> &str {
        let pid = runnable[runnable.len() / 2].pid;
        let mut processes = self.census.processes.iter();
        match processes.find(|process| process.pid == pid) {
            Some(process) => &process.name,
            None => "the program",
        }
    }
}

fn tells_of_too_many_threads(finding: &Finding) -> bool {
    finding.id == Id::CpuAffinity && finding.audience == Audience::ByLevel
}
