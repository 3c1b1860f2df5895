//! In a node's first task, as the user: hands the watcher what only a task can know or open.

use crate::os::TaskFd;
use crate::prepared::Prepared;
use crate::questions::{self, Answer, Question};
use crate::slurm::api::Handle;
use crate::watch::{self, WATCH, Watch};
use protocol::policy::Mode;
use protocol::probe::Outcome;
use protocol::wire::StepNote;
use std::os::fd::AsFd;
use sys::Dir;

const TMP: &str = "/tmp";

pub fn before_the_checks(handle: &Handle, prepared: &Prepared) {
    if let (Some(whole), Ok(own)) = (handle.number("SLURM_PROCID"), handle.spank.task_global_id()) {
        prepared.page.set_rank_offset(whole.saturating_sub(own));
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

pub fn after_the_checks(handle: &Handle, prepared: &Prepared, outcome: &Outcome) {
    for number in &outcome.gpus {
        prepared.page.note_gpu(*number);
    }
    let Some(watch) = WATCH.get() else {
        return;
    };
    if !outcome.gpus.is_empty() {
        watch.wake();
    }
    if !outcome.commands.is_empty()
        && let Ok((_, watchers)) = questions::pose(&Question::Commands(outcome.commands.clone()))
    {
        watch.send_fd(TaskFd::Question, watchers.as_fd());
    }
    // Closes in /dev/shm are watched only where room is short, so that a healthy step's watcher stays asleep.
    if outcome.has_little_shm
        && !is_in_a_container(handle)
        && let Some(closes) = watch::listen_for_closes()
    {
        watch.send_fd(TaskFd::ShmCloses, closes.as_fd());
    }
}

/// Returns `None` if the watcher does not answer.
pub fn ask(question: &Question) -> Option<Answer> {
    let (own, watchers) = questions::pose(question).ok()?;
    WATCH.get()?.send_fd(TaskFd::Question, watchers.as_fd());
    drop(watchers);
    questions::await_answer(&own)
        .inspect_err(|error| log::debug!("the watcher has not answered: {error}"))
        .ok()
}
