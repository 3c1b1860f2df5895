//! The recipes of the admins' guide, taken from the guide itself.

use crate::lab::{BOTH, Lab, N1, N2};

/// The first code block after `heading`.
pub fn recipe(heading: &str) -> &'static str {
    let section = include_str!("../../docs/admins.md")
        .split_once(heading)
        .unwrap()
        .1;
    section
        .split("```")
        .nth(1)
        .unwrap()
        .split_once('\n')
        .unwrap()
        .1
}

#[test]
fn the_health_check_program_drains_the_bad_node_and_no_other() {
    let lab = Lab::take();
    let program = "/usr/local/sbin/preflight-health";
    lab.change(
        BOTH,
        &format!(
            "cat > {program} <<'END'\n{}END\nchmod +x {program}",
            recipe("### HealthCheckProgram")
        ),
        &format!("rm {program}"),
    );
    lab.change(
        N2,
        "chmod 600 /dev/infiniband/uverbs0",
        "chmod 666 /dev/infiniband/uverbs0",
    );
    // slurmd runs it once when it starts.
    lab.change(BOTH, &format!("printf 'HealthCheckProgram={program}\\nHealthCheckInterval=3600\\n' >> /etc/slurm/slurm.conf; systemctl restart slurmd"),
        "cp /root/conf/slurm.conf /etc/slurm; systemctl restart slurmd");
    let drained = lab.run("await 'sinfo -hR | grep -q .'; sinfo -hR -o '%N %200E'");
    lab.admin(N2, "scontrol update nodename=n2 state=resume");
    drained
        .says("n2 preflight: FAIL rdma-denied")
        .never_says("n1");
}

#[test]
fn the_nhc_line_dies_with_a_reason_that_is_safe_between_apostrophes() {
    let lab = Lab::take();
    let check = recipe("### NHC").strip_prefix("* || ").unwrap();
    let script =
        format!("bash <<'END'\ndie() {{ eval \"echo died: '$2'\"; exit $1; }}\n{check}END");
    lab.as_root("n2", &script).succeeds().never_says("died");
    lab.change(
        N2,
        "chmod 600 /dev/infiniband/uverbs0",
        "chmod 666 /dev/infiniband/uverbs0",
    );
    lab.as_root("n2", &script)
        .exits(1)
        .says("died: preflight: FAIL rdma-denied");
}

#[test]
fn the_textfile_recipe_writes_the_nodes_problems() {
    let lab = Lab::take();
    let script = format!(
        "mkdir -p /tmp/alice.metrics; cd /tmp/alice.metrics; {}ls; cat *",
        recipe("### node_exporter")
    );
    lab.as_root("n2", &script)
        .says("slurm_preflight_problems{level=\"fail\"} 0\n")
        .never_says(".new");
    lab.small_shm(N2, "size=64M");
    lab.as_root("n2", &script)
        .says("slurm_preflight_finding{id=\"shm-small\",level=\"fail\",owner=\"node\"} 1\n");
}

#[test]
fn a_full_shm_is_the_nodes_fault_only_when_no_job_runs_there() {
    let lab = Lab::take();
    lab.small_shm(N2, "size=200M");
    let job = "fallocate -l 150M /dev/shm/data-set; touch /tmp/alice.staged; exec sleep infinity";
    lab.run(&format!(
        "sbatch -o /dev/null -w n2 --mem=400M --preflight=off --wrap '{job}'"
    ))
    .succeeds();
    lab.as_root(
        "n2",
        "await '[ -e /tmp/alice.staged ]'; slurm-preflight check --node",
    )
    .succeeds()
    .says("preflight: OK");
    lab.run("srun -w n2 --mem=100M --preflight true")
        .is_refused("shm-small");
    lab.log("n2").says("owner=site").never_says("owner=node");
    let ended = "scancel -u alice; await '! pgrep -f \"^slurmstepd: .[0-9]\" >/dev/null'";
    lab.as_root("n2", &format!("{ended}; slurm-preflight check --node"))
        .exits(78)
        .says("files already take 150 MiB");
}

#[test]
fn files_in_shm_that_are_not_charged_to_the_job_may_still_be_its_own() {
    let lab = Lab::take();
    lab.small_shm(N2, "size=132M,nr_inodes=3");
    lab.run("truncate -s 8M /tmp/alice.data").succeeds();
    for fills_it in [
        "sbcast /tmp/alice.data /dev/shm/data",
        "srun touch /dev/shm/one /dev/shm/two",
    ] {
        lab.run(&format!(
            "salloc -Q -w n2 sh -c '{fills_it}; srun --preflight true'"
        ))
        .is_refused("shm-small");
        lab.admin(N2, "rm /dev/shm/*");
    }
    lab.log("n2").never_says("owner=node");

    lab.admin(N2, "fallocate -l 8M /dev/shm/leftover");
    lab.await_no_jobs();
    lab.run("srun -w n2 --preflight true")
        .is_refused("shm-small");
    lab.log("n2").says("owner=node");
}

#[test]
fn a_full_tmp_is_the_nodes_fault_only_when_no_running_job_can_own_the_files() {
    let lab = Lab::take();
    lab.change(
        N2,
        "mount -t tmpfs -o size=4M,mode=1777 small /tmp",
        "umount -l /tmp",
    );
    let check_when_idle = || {
        let is_idle = "! pgrep -f \"^slurmstepd: .[0-9]\" >/dev/null";
        lab.as_root(
            "n2",
            &format!("await '{is_idle}'; slurm-preflight check --node"),
        )
    };
    check_when_idle().succeeds();

    let fills_it =
        "srun fallocate -l 4M /tmp/own; srun slurm-preflight check --node; srun --preflight true";
    lab.run(&format!("salloc -Q -w n2 sh -c '{fills_it}'"))
        .says("preflight: OK")
        .is_refused("disk-full");
    lab.log("n2").says("owner=job").never_says("owner=node");
    check_when_idle().exits(78).says("FAIL disk-full");

    lab.admin(N2, "chown root /tmp/own");
    lab.run("srun -w n2 python3 -S -c 'open(\"/tmp/new\", \"wb\", 0).write(b\"x\")'")
        .fails()
        .says("No space left on device")
        .says("WARN disk-full")
        .says("admins: remove the files that earlier jobs left in /tmp");
    lab.log("n2").says("owner=node");
    lab.admin(N2, "rm /tmp/own");
    check_when_idle().succeeds();
}

#[test]
fn the_container_that_slurmd_runs_in_is_the_node() {
    let lab = Lab::take();
    lab.change(N2, "touch /.dockerenv", "rm /.dockerenv");
    lab.small_shm(N2, "size=64M");
    lab.as_root("n2", "slurm-preflight check --node").succeeds();
    lab.run("srun -w n2 --preflight true")
        .is_refused("shm-small")
        .says("slurmd's container");
    lab.log("n2").says("owner=site").never_says("owner=node");
    lab.hide(N2, "/dev/infiniband");
    lab.as_root("n2", "slurm-preflight check --node")
        .exits(78)
        .says("FAIL rdma-missing");
    lab.run("srun -w n2 /lab/register 1")
        .says("FAIL rdma-missing")
        .says("udevadm")
        .never_says("--device");
}

#[test]
fn files_are_not_the_nodes_while_an_epilog_may_still_remove_them() {
    let lab = Lab::take();
    let epilog = "printf '#!/bin/sh\\ntouch /tmp/alice.epilog; until [ -e /tmp/alice.go ]; do sleep 0.2; done\\n'";
    lab.reconfigure(&format!(
        "{epilog} | install /dev/stdin /root/epilog; echo Epilog=/root/epilog >> slurm.conf"
    ));
    lab.small_shm(N1, "size=4G,nr_inodes=2");
    lab.run(
        "sbatch -w n1 -o /dev/null --wrap 'touch /dev/shm/alice'; await '[ -e /tmp/alice.epilog ]'",
    )
    .succeeds();
    let without_steps =
        "await '! pgrep -f \"slurmstepd: .[0-9]\"' >/dev/null; slurm-preflight check --node";
    let during_the_epilog = lab.as_root(
        "n1",
        &format!("{without_steps}; code=$?; touch /tmp/alice.go; exit $code"),
    );
    during_the_epilog.succeeds();
    lab.run("await '! squeue -h | grep -q .'").succeeds();
    lab.as_root("n1", without_steps).exits(78).says("shm-small");
}
