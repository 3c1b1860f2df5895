//! Serves the requests of the hooks.

use super::handle::{ReleaseAll, Request, release_hook};
use super::watcher::Watcher;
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
