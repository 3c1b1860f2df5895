//! Leaves out the processes that only wait for others, and keep themselves busy meanwhile.

use super::state::Survey;
use crate::inspection::census::socket_inodes;
use crate::inspection::launchers;
use crate::inspection::notes::Notes;

impl Survey<'_> {
    /// Takes launchers and waiting sruns out of the census. Returns whether an srun was among them.
    pub(super) fn set_launchers_aside(&mut self, notes: &mut Notes) -> bool {
        let launchers = launchers::find(&self.census);
        if let Some(first) = launchers.first()
            && notes.launcher != Some(first.pid)
        {
            notes.launcher = Some(first.pid);
            self.suspicions
                .extend(first.suspicions(self.request).unwrap_or_default());
        }
        let with_workers: Vec<_> = launchers
            .iter()
            .map(|launcher| launcher.pid)
            .filter(|pid| self.has_children(*pid))
            .collect();
        if !self.request.watches_for_stall {
            self.leave_out(&with_workers);
            return false;
        }

        let their_sockets = socket_inodes(with_workers.iter().copied());
        let sruns = self.waiting_sruns();
        self.leave_out(&with_workers);
        self.leave_out(&sruns);
        if let Some(Some(connections)) = self.connections.get_mut() {
            connections.retain(|connection| !their_sockets.contains(&connection.inode));
        }
        !sruns.is_empty()
    }

    /// The pids of all the step's sruns, if none of them has got its own step yet.
    fn waiting_sruns(&self) -> Vec<u32> {
        let sruns: Vec<_> = self
            .census
            .processes
            .iter()
            .filter(|process| process.name == "srun")
            .map(|process| process.pid)
            .collect();
        let of_sruns = socket_inodes(sruns.iter().copied());
        // A step's nodes connect to its srun. A batch script's srun waits for other steps, which are watched.
        // The connections are listed even without an srun, so that the caller can remove the launchers'.
        let Some(connections) = self.connections() else {
            return Vec::new();
        };
        let is_connected = connections
            .iter()
            .any(|connection| of_sruns.contains(&connection.inode));
        if is_connected || self.request.is_shell {
            return Vec::new();
        }
        sruns
    }

    fn has_children(&self, pid: u32) -> bool {
        self.census
            .processes
            .iter()
            .any(|process| process.parent == pid)
    }

    fn leave_out(&mut self, pids: &[u32]) {
        self.census
            .processes
            .retain(|process| !pids.contains(&process.pid));
    }
}
