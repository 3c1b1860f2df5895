//! Whose fault a full TMPDIR is. As in /dev/shm, files are the node's only if no running job can have put them there.

use super::case::Case;
use crate::probe::disk::Disk;
use protocol::finding::Owner;

/// Who is looking at the disk.
#[derive(Clone, Copy, PartialEq)]
pub enum Onlooker {
    /// This is a health check, or a job whose script has not started yet.
    HasWrittenNothing,
    /// An earlier step, or sbcast, may have written for this job.
    MayHaveWritten,
    /// Its /tmp may be the container's own.
    InAContainer,
}

impl Onlooker {
    pub fn of(case: &Case) -> Self {
        let launch = &case.facts.launch;
        if case.facts.basics.surroundings.in_container() {
            return Self::InAContainer;
        }
        let starts_the_job = launch.in_plugin() && launch.is_shell;
        if starts_the_job || launch.is_health_check() {
            return Self::HasWrittenNothing;
        }
        Self::MayHaveWritten
    }
}

/// `node_is_a_container` means that jobs which we cannot see may share the disk.
pub fn owner(disk: &Disk, onlooker: Onlooker, node_is_a_container: bool) -> Owner {
    let Some(tmp) = &disk.node_tmp else {
        return Owner::Job;
    };
    // The sizes of the files do not tell who has used up the inodes.
    let is_most = |bytes: u64| disk.has_inodes && bytes > disk.size.saturating_sub(disk.free) / 2;
    if onlooker == Onlooker::InAContainer {
        return Owner::Job;
    }
    let may_be_own = onlooker == Onlooker::MayHaveWritten && !is_most(tmp.other_users_bytes);
    if may_be_own && is_most(tmp.own_bytes) {
        return Owner::Job;
    }
    if tmp.has_other_jobs != Some(false) || node_is_a_container {
        return Owner::Site;
    }
    if may_be_own {
        return Owner::Job;
    }
    Owner::Node
}

#[cfg(test)]
mod tests {
    use super::Onlooker::*;
    use super::*;
    use crate::probe::disk::NodeTmp;

    fn full(has_other_jobs: Option<bool>, own_bytes: u64, other_users_bytes: u64) -> Disk {
        Disk {
            path: "/tmp".into(),
            size: 100,
            free: 0,
            has_inodes: true,
            is_read_only: false,
            node_tmp: Some(NodeTmp {
                has_other_jobs,
                own_bytes,
                other_users_bytes,
            }),
        }
    }

    #[test]
    fn the_node_is_blamed_only_if_no_running_job_can_own_the_files() {
        let alone = Some(false);
        for (disk, onlooker, expected) in [
            (full(alone, 0, 0), HasWrittenNothing, Owner::Node),
            (full(alone, 10, 90), MayHaveWritten, Owner::Node),
            (full(alone, 0, 40), MayHaveWritten, Owner::Job),
            (full(alone, 0, 90), InAContainer, Owner::Job),
            (full(Some(true), 90, 0), MayHaveWritten, Owner::Job),
            (full(Some(true), 0, 90), HasWrittenNothing, Owner::Site),
            (full(None, 0, 90), HasWrittenNothing, Owner::Site),
        ] {
            assert_eq!(owner(&disk, onlooker, false), expected, "{disk:?}");
        }
        assert_eq!(
            owner(&full(alone, 0, 90), HasWrittenNothing, true),
            Owner::Site
        );
        let out_of_inodes = Disk {
            has_inodes: false,
            ..full(alone, 0, 90)
        };
        assert_eq!(owner(&out_of_inodes, MayHaveWritten, false), Owner::Job);
    }
}
