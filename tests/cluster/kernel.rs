//! One cluster must stay on a kernel that is older than RHEL 9's 5.14.

use crate::lab::{BOTH, Lab, has_old_kernel};

#[test]
fn only_the_oldest_cluster_runs_linux_5_10_and_lacks_the_newer_cgroup_files() {
    let lab = Lab::take();
    for node in BOTH {
        let run = lab.as_root(
            node,
            "echo Linux $(uname -r); ls /sys/fs/cgroup/system.slice",
        );
        let on_old = usize::from(has_old_kernel());
        run.says("memory.current")
            .says_times(on_old, "Linux 5.10.")
            .says_times(1 - on_old, "memory.peak")
            .says_times(1 - on_old, "cgroup.kill");
    }
}
