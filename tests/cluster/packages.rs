//! The deb, from installing to removing, on guests that have nothing of ours.

use crate::lab::{BOTH, Lab, N2, Run, release};
use std::process::Command;

#[test]
#[ignore = "needs bare guests: make test-packages"]
fn the_deb_installs_works_upgrades_and_leaves_jobs_running() {
    let built = Run::of(Command::new("tests/lab/deploy.sh").arg("deb"), "deploy.sh deb");
    let package = built.succeeds().stdout.lines().last().unwrap();
    let lab = Lab::take();
    BOTH.iter().for_each(|node| lab.copy(package.as_ref(), node, "/root/preflight.deb"));
    lab.admin(BOTH, "dpkg -i /root/preflight.deb");
    lab.as_root("n1", "dpkg -s slurm-preflight; dpkg -L slurm-preflight")
        .says(&format!("+slurm{}\n", release()))
        .says(&format!("slurm-wlm-basic-plugins (>= {}~)", release()))
        .says("slurm-wlm-basic-plugins (<< ")
        .says("man8/spank_preflight.8.gz")
        .says("completions/slurm-preflight")
        .never_says("/etc");
    lab.run("srun --preflight true").fails().says("unrecognized option");
    lab.as_root("n1", "slurm-preflight doctor").exits(78).says("the plugin is not in");

    lab.admin(BOTH, "cp /usr/share/slurm-preflight/zz-preflight.conf /etc/slurm/plugstack.conf.d/");
    lab.reconfigure("echo PropagateResourceLimitsExcept=MEMLOCK >> slurm.conf");
    lab.as_root("n1", "slurm-preflight doctor").succeeds().says("no problems found");
    // An upgrade keeps this setting, which emulation needs on a busy machine.
    lab.admin(
        BOTH,
        "sed -i '/^optional/s/$/ deadline=30s/' /etc/slurm/plugstack.conf.d/*; dpkg -i /root/preflight.deb",
    );
    lab.as_root("n1", "slurm-preflight doctor").succeeds().says("deadline=30s");
    lab.small_shm(N2, "size=64M");
    lab.run("srun -N2 --preflight true").is_refused("shm-small on n2");
    lab.mend();
    // A release build takes no orders to fail.
    lab.run("PREFLIGHT_FAULT=no-kmsg srun --mem=32M /lab/hog 64").fails().says("killed: hog");

    lab.admin(BOTH, "dpkg --purge slurm-preflight; systemctl restart slurmd");
    lab.run("srun -N2 echo job-ran").succeeds().says_times(2, "job-ran");
    lab.sbatch("", "srun echo job-ran").succeeds().says("job-ran");
}
