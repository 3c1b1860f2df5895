//! Serves the requests of the hooks, and takes the descriptors of the node's first task.

use super::handle::{ReleaseAll, Request, release_hook};
use super::watcher::Watcher;
use crate::os::TaskFd;
use crate::questions::{self, Question};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use step::node::Event;

impl Watcher {
    /// Serves one request, and returns whether the thread is to go on.
    pub fn serve(&mut self, request: Request) -> bool {
        match request {
            Request::Forked(task) => self.tasks.push(task),
            Request::Arm => self.arm(),
            Request::Exited { local_id, status } => self.task_exited(local_id, status),
            Request::Stop => {
                self.stop();
                return false;
            }
        }
        if !self.holds_last_exit {
            release_hook();
        }
        true
    }

    pub fn receive(&mut self, kind: TaskFd, fd: OwnedFd) {
        if !kind.is(&fd) {
            let what = format!("a task's descriptor is ignored, since it is not a {kind:?}");
            return self.complain(&what);
        }
        match kind {
            TaskFd::Terminal => {
                self.output.terminal = Some(fd);
                self.feed(Event::HasTerminal);
            }
            TaskFd::Srun => self.take_over_srun(fd.into()),
            TaskFd::Question => self.read_question(fd),
            TaskFd::ShmCloses => self.shm.listen(fd),
            TaskFd::Shm | TaskFd::Cwd | TaskFd::Tmpdir | TaskFd::Tmp => {
                let sender = self.tasks.first().map_or(0, |task| task.pid);
                let before = &self.prepared.in_use;
                self.directories.add(kind, fd, sender, before);
            }
        }
    }

    fn take_over_srun(&mut self, stream: TcpStream) {
        if stream.set_nonblocking(true).is_ok() && stream.set_nodelay(true).is_ok() {
            self.srun = Some((stream, Vec::new()));
            self.feed(Event::SrunReached);
        }
    }

    fn read_question(&mut self, socket: OwnedFd) {
        match questions::receive(socket) {
            Ok((Question::WhyRequeued, asker)) => asker.answer(&self.why_requeued()),
            Ok((Question::Commands(commands), _)) => self.feed(Event::Commands(commands)),
            Ok((Question::Requeue(request), asker)) => {
                self.asker = Some(asker);
                self.feed(Event::AskedToRequeue(request));
            }
            Err(error) => log::debug!("a task's question cannot be read: {error}"),
        }
    }

    /// Calls that fail are tried again after the hook has returned, for as long as slurmstepd lives.
    fn stop(&mut self) {
        self.read_kills();
        self.feed(Event::Stop);
        self.step_notes = None;
        self.inspector.finish();
        self.await_stage();
        while let Some(due) = self.node.due() {
            if let Some(pause) = due.checked_sub(self.started.elapsed()) {
                drop(ReleaseAll);
                std::thread::sleep(pause);
            }
            self.feed(Event::Timer);
            self.await_stage();
        }
    }
}
