//! The deb, from installing to removing, on guests that have nothing of ours.

use crate::lab::{BOTH, Lab, N2, Run, STOP, release};
use std::process::Command;

/// `which` is a command of `deploy.sh`.
fn build_and_copy(lab: &Lab, which: &str, to: &str) {
    let built = Run::of(Command::new("tests/lab/deploy.sh").arg(which), which);
    let package = built.succeeds().stdout.lines().last().unwrap();
    BOTH.iter()
        .for_each(|node| lab.copy(package.as_ref(), node, to));
}

/// A fault that only a look can find, since the shell hides the program.
fn looks_work(lab: &Lab) {
    let hidden = r#"sh -c 'eval "$0"' '/lab/ping-mpich /tmp/alice.never idle'"#;
    lab.run(&format!(
        "UCX_TLS=self,sm srun -w n1 -n2 --mpi=none --preflight-end=mpi {hidden}"
    ))
    .fails();
    lab.log("n1")
        .says("event=ended")
        .says("when=run")
        .never_says("inspecting the running step failed");
}

#[test]
#[ignore = "needs bare guests: make test-packages"]
fn the_deb_installs_works_upgrades_and_leaves_jobs_running() {
    let lab = Lab::take();
    build_and_copy(&lab, "deb", "/root/preflight.deb");
    build_and_copy(&lab, "first-deb", "/root/first.deb");
    lab.admin(BOTH, "dpkg -i /root/preflight.deb");
    lab.as_root("n1", "dpkg -s slurm-preflight; dpkg -L slurm-preflight")
        .says(&format!("+slurm{}\n", release()))
        .says(&format!("slurm-wlm-basic-plugins (>= {}~)", release()))
        .says("slurm-wlm-basic-plugins (<< ")
        .says("man8/spank_preflight.8.gz")
        .says("completions/slurm-preflight")
        .never_says("/etc");
    lab.run("srun --preflight true")
        .fails()
        .says("unrecognized option");
    lab.as_root("n1", "slurm-preflight doctor")
        .exits(78)
        .says("the plugin is not in");

    lab.admin(
        BOTH,
        "cp /usr/share/slurm-preflight/zz-preflight.conf /etc/slurm/plugstack.conf.d/",
    );
    lab.reconfigure("echo PropagateResourceLimitsExcept=MEMLOCK >> slurm.conf");
    lab.as_root("n1", "slurm-preflight doctor")
        .succeeds()
        .says("no problems found");
    // An upgrade keeps this setting, which emulation needs on a busy machine.
    lab.admin(
        BOTH,
        "dpkg -i /root/first.deb; sed -i '/^optional/s/$/ deadline=30s/' /etc/slurm/plugstack.conf.d/*",
    );
    let waits =
        format!("touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done; exec /lab/hog 64");
    lab.run(&format!(
        "srun -w n1 --mem=32M sh -c '{waits}' &> /tmp/alice.old & await '[ -e {STOP}.ready ]'"
    ))
    .succeeds();
    lab.admin(BOTH, &format!("dpkg -i /root/preflight.deb; touch {STOP}"));
    lab.run("await '! squeue -h | grep -q .'; cat /tmp/alice.old")
        .says("killed: hog");
    lab.as_root("n1", "slurm-preflight doctor")
        .succeeds()
        .says("deadline=30s");
    looks_work(&lab);
    lab.small_shm(N2, "size=64M");
    lab.run("srun -N2 --preflight true")
        .is_refused("shm-small on n2");
    lab.mend();
    // A release build takes no orders to fail.
    lab.run("PREFLIGHT_FAULT=no-kmsg srun --mem=32M /lab/hog 64")
        .fails()
        .says("killed: hog");

    // Where `make install` puts them.
    lab.admin(
        BOTH,
        "install -D -m 644 -t /usr/local/lib/slurm /usr/lib/slurm/spank_preflight.so; mv /usr/bin/slurm-preflight /usr/local/bin
        sed -i s,/usr/lib,/usr/local/lib, /etc/slurm/plugstack.conf.d/*; : > /var/log/slurm/slurmd.log",
    );
    looks_work(&lab);
    lab.admin(
        BOTH,
        "sed -i s,/usr/local/lib,/usr/lib, /etc/slurm/plugstack.conf.d/*",
    );

    lab.admin(
        BOTH,
        "dpkg --purge slurm-preflight; systemctl restart slurmd",
    );
    lab.run("srun -N2 echo job-ran")
        .succeeds()
        .says_times(2, "job-ran");
    lab.sbatch("", "srun echo job-ran")
        .succeeds()
        .says("job-ran");
}
