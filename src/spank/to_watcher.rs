//! In a node's first task, as the user: hands the watcher what only a task can know or open.

use crate::channel::Message;
use crate::os::TaskFd;
use crate::prepared::Prepared;
use crate::questions::{Answer, Question};
use crate::slurm::api::Handle;
use crate::watch::{self, WATCH, Watch};
use protocol::policy::Mode;
use protocol::probe::Outcome;
use protocol::wire::StepNote;
use std::os::fd::AsFd;
use sys::Dir;

const TMP: &str = "/tmp";

/// Returns the first rank of this component of a heterogeneous step.
pub fn rank_offset(handle: &Handle) -> u32 {
    match (handle.number("SLURM_PROCID"), handle.spank.task_global_id()) {
        (Some(whole), Ok(own)) => whole.saturating_sub(own),
        _ => 0,
    }
}

pub fn before_the_checks(handle: &Handle, prepared: &Prepared) {
    let offset = rank_offset(handle);
    if offset != 0 {
        tell(&Message::RankOffset(offset));
    }
    let step = &prepared.step;
    if !step.origin.step.is_shell() && step.job_has_other_nodes() && step.node_index == 0 {
        sys::job_socket::tell_batch_step(step.origin.step.job, &StepNote::RunsHere);
    }
    if let Some(watch) = WATCH.get()
        && !is_in_a_container(handle)
    {
        send_directories(handle, watch, step.policy.mode);
    }
}

fn send_directories(handle: &Handle, watch: &Watch, mode: Mode) {
    let send = |kind: TaskFd, path: &str| {
        if let Ok(dir) = Dir::open(path.as_ref()) {
            watch.send_fd(kind, dir.as_fd());
        }
    };
    // Looking up a mount point asks nothing of the file system that is mounted there.
    send(TaskFd::Shm, watch::SHM);
    if mode == Mode::Off {
        return;
    }
    send(TaskFd::Cwd, ".");
    // Slurm itself asks for TMPDIR in this process, so a file server that hangs here would stop the task anyway.
    match handle.variable("TMPDIR").as_deref() {
        None | Some("" | TMP) => send(TaskFd::Tmp, TMP),
        Some(dir) => send(TaskFd::Tmpdir, dir),
    }
}

/// Under `--container`, the program will not see the directories that we see.
fn is_in_a_container(handle: &Handle) -> bool {
    handle.variable("SLURM_CONTAINER").is_some()
}

pub fn after_the_checks(handle: &Handle, outcome: &Outcome) {
    let Some(watch) = WATCH.get() else {
        return;
    };
    if !outcome.gpus.is_empty() {
        tell(&Message::Gpus(outcome.gpus.clone()));
    }
    if !outcome.commands.is_empty() {
        tell(&Message::Commands(outcome.commands.clone()));
    }
    // Closes in /dev/shm are watched only where room is short, so that a healthy step's watcher stays asleep.
    if outcome.has_little_shm
        && !is_in_a_container(handle)
        && let Some(closes) = watch::listen_for_closes()
    {
        watch.send_fd(TaskFd::ShmCloses, closes.as_fd());
    }
}

pub fn tell(message: &Message) {
    if let Some(watch) = WATCH.get() {
        watch.tell(message, None);
    }
}

/// Returns `None` if the watcher does not answer.
pub fn ask(question: &Question) -> Option<Answer> {
    WATCH
        .get()?
        .ask(question)
        .inspect_err(|error| log::debug!("the watcher has not answered: {error}"))
        .ok()
}
