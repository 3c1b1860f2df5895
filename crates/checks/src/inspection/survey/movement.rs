//! Measures what the step has moved, from which a stall is told.

use super::state::Survey;
use crate::inspection::hidden_work::HiddenWork;
use crate::inspection::notes::{Known, Notes};
use crate::inspection::ports::{Interval, Opened};
use crate::inspection::progress::Activity;
use crate::inspection::sockets;
use crate::inspection::tcp_meter::TcpMeter;

impl Survey<'_> {
    pub(super) fn follow_progress(
        &self,
        notes: &mut Notes,
        interval: Interval,
        fabric_has_moved: bool,
    ) {
        let activity = || self.activity(&notes.programs, &mut notes.tcp_meter);
        notes
            .progress
            .update(&self.census, interval.seconds(), fabric_has_moved, activity);
    }

    /// Returns `None` if some of the step's traffic cannot be measured.
    fn activity(&self, programs: &[Known], tcp_meter: &mut TcpMeter) -> Option<Activity> {
        let tcp = if self.request.watches_for_stall {
            sockets::bytes_of_each(self.connections()?)
        } else {
            tcp_meter.bytes(self.now, || self.connections())?
        };
        if self.request.watches_for_stall && !self.is_all_traffic_counted(programs) {
            return None;
        }
        let talkers: Vec<_> = programs
            .iter()
            .filter(|known| known.talker.is_some())
            .map(|known| known.code)
            .collect();
        Some(Activity {
            tcp,
            gloo_bytes: self.gloo_bytes(programs),
            hidden: HiddenWork::of(&self.census, &self.request.cgroup, &talkers),
        })
    }

    /// Gloo sends no keep-alives, so each of its bytes is progress. Only the store's port is left out.
    fn gloo_bytes(&self, programs: &[Known]) -> u64 {
        if !self.request.watches_for_stall {
            return 0;
        }
        let mut bytes = 0;
        for known in programs {
            let Some(store_port) = known.gloo_store_port else {
                continue;
            };
            for connection in self.connections_of(known.code) {
                if !connection.uses_port(store_port) {
                    bytes += connection.bytes;
                }
            }
        }
        bytes
    }

    /// Returns false if a process has a device open whose counters we do not follow, as a static MPI has.
    fn is_all_traffic_counted(&self, programs: &[Known]) -> bool {
        let mut one_of_each = self.census.processes.iter().collect::<Vec<_>>();
        one_of_each.sort_by_key(|process| process.code);
        one_of_each.dedup_by_key(|process| process.code);
        one_of_each.into_iter().all(|process| {
            let opened = Opened::by(process.pid);
            let is_followed = programs
                .iter()
                .any(|known| known.code == process.code && known.talker.is_some());
            !opened.has_an_uncounted_device && (is_followed || !opened.has_a_device)
        })
    }
}
