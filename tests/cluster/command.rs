//! The plugin runs the command from a descriptor, and can do without it.

use crate::lab::{BOTH, Lab, N1, N2, STOP};
use crate::launches::install;

const COMMAND: &str = "/usr/bin/slurm-preflight";
/// The guests' number for this system call. Linux 5.10 does not name it in a process's `wchan`.
const FUTEX: u32 = 202;

/// Runs `script` in place of the command for one of its roles.
pub fn stand_in(lab: &Lab, role: &str, script: &str) {
    let text = format!("#!/bin/sh\n[ $3 = {role} ] || exec {COMMAND} \"$@\"\n{script}");
    lab.site_settings(&format!("command={}", install(lab, "command", &text)));
}

#[test]
fn without_a_usable_command_the_step_starts_and_a_kill_is_still_told() {
    let lab = Lab::take();
    lab.as_root("n1", "slurm-preflight doctor")
        .says(&format!("running steps are inspected with {COMMAND}"));
    lab.site_settings("command=/tmp/alice.command");
    let other_version = format!(
        "#!/bin/sh\n[ $# = 1 ] && exec echo preflight-protocol-0\nexec {COMMAND} $1 other $3"
    );
    for (make, why, mend) in [
        (
            "true".into(),
            "is not at /tmp/alice.command",
            "install it on every node",
        ),
        (
            format!("install -m 644 {COMMAND} /tmp/alice.command"),
            "Permission denied",
            "chmod o+x",
        ),
        (
            format!("echo '{other_version}' | install /dev/stdin /tmp/alice.command"),
            "is a different version",
            "install the command that came with the plugin",
        ),
    ] {
        lab.admin(BOTH, &format!("{make}; : > /var/log/slurm/slurmd.log"));
        // Long enough for several inspections to be due.
        lab.run("PREFLIGHT_FAULT=fast srun -w n1 --preflight sh -c 'sleep 5; echo job-ran'")
            .succeeds()
            .says_once("UNKNOWN probe-failed")
            .says(why)
            .says("job-ran");
        lab.log("n1").says_once(why);
        lab.as_root("n1", "slurm-preflight doctor")
            .says("no step is checked")
            .says(mend);
    }
    lab.run("srun -N2 echo job-ran").is_left_alone();
    let tasks = "sh -c '[ $SLURM_PROCID = 0 ] && exec sleep infinity; exec /lab/hog 200'";
    lab.run(&format!(
        "srun -N2 --mem=64M --oom-kill-step --preflight {tasks}"
    ))
    .fails()
    .says_once("killed: hog");
}

#[test]
fn a_node_without_the_command_keeps_no_other_waiting() {
    let lab = Lab::take();
    lab.site_settings("gate_wait=1h");
    lab.edit_line(N2, "/^optional/s|$| command=/opt/none|");
    lab.run("srun -N2 --preflight echo job-ran")
        .succeeds()
        .says_once("UNKNOWN probe-failed on n2")
        .says_times(2, "job-ran");
}

#[test]
fn a_running_step_keeps_the_command_that_it_started_with() {
    let lab = Lab::take();
    lab.admin(N1, &format!("install {COMMAND} /tmp/alice.command"));
    lab.edit_line(N1, "/^optional/s|$| command=/tmp/alice.command|");
    let answers = "$(grep -c 'an inspection has answered' /var/log/slurm/slurmd.log)";
    let upgrade = format!(
        "install /bin/false /tmp/alice.command; before={answers}; await \"[ \\{answers} -ge $((before + 3)) ]\"; touch {STOP}"
    );
    let waits = format!("sh -c 'touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done'");
    lab.watch_then(N1, &format!("srun -w n1 {waits}"), &upgrade)
        .is_left_alone();
    lab.log("n1").never_says("failed");
}

#[test]
fn the_probe_gets_what_the_task_gets() {
    let lab = Lab::take();
    let view = "cat /proc/self/cgroup; grep -E \"^(Uid|Gid|Groups|Cpus_allowed|Mems_allowed)\" /proc/self/status
        readlink /proc/self/ns/* /proc/self/cwd; grep locked /proc/self/limits; head -c0 /dev/nvidia0 /dev/nvidia1 2>&1";
    stand_in(
        &lab,
        "probe",
        &format!("({view}; tr '\\0' '\\n' | grep -a ^MARK=) > /tmp/alice.probe"),
    );
    lab.run(&format!(
        "MARK=$'a b\\xff' srun -w n1 --gres=gpu:1 --cpu-bind=cores sh -c '({view}; env | grep -a ^MARK=) > /tmp/alice.task'
        diff /tmp/alice.{{probe,task}} && cat /tmp/alice.probe"
    ))
    .succeeds()
    .says("/user/task_0")
    .says("nvidia1' for reading: Operation not permitted")
    .says("MARK=a b");
}

#[test]
fn if_what_serves_sruns_port_dies_the_nodes_speak_for_themselves() {
    let lab = Lab::take();
    let tasks = format!(
        "sh -c 'touch {STOP}.ready; [ $SLURM_PROCID = 1 ] && exit; until [ -e {STOP} ]; do sleep 0.2; done; exec /lab/hog 200'"
    );
    lab.run(&format!(
        "srun -N2 --mem=64M {tasks} & await '[ -e {STOP}.ready ]'; pkill -KILL -P $! -x slurm-preflight && touch {STOP}; wait $!"
    ))
    .fails()
    .says_once("killed: hog");
}

#[test]
fn a_step_of_one_node_has_no_process_of_ours_beside_it() {
    let lab = Lab::take();
    let count = |options: &str| {
        lab.run(&format!(
            "srun {options} sh -c 'pgrep -c -f for-plugi[n].*gat[e]; true' | sort | xargs"
        ))
    };
    count("-w n1").says("0\n");
    count("-N2").says("0 1\n");
}

#[test]
fn tasks_wait_for_the_checks_only_under_strict() {
    let lab = Lab::take();
    let held = format!(
        "touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done; exec {COMMAND} \"$@\""
    );
    stand_in(&lab, "probe", &held);
    let last_task =
        "$(cat /sys/fs/cgroup/system.slice/*slurmstepd.scope/*/step_0/user/task_7/cgroup.procs)";
    let look = format!(
        "await '[ -e /tmp/alice.7 ] || grep -qsw ^{FUTEX} /proc/{last_task}/syscall'
        {{ [ -e /tmp/alice.7 ] && echo started || echo waits; }} > /tmp/alice.seen; touch {STOP}"
    );
    for (options, seen) in [
        ("", "started"),
        ("--preflight=report", "started"),
        ("--preflight=strict", "waits"),
    ] {
        let step = format!("srun -w n1 -O -n8 {options} sh -c ': > /tmp/alice.$SLURM_PROCID'");
        lab.beside(
            N1,
            &format!("{step} && cat /tmp/alice.seen && rm -f /tmp/alice.7"),
            &look,
            || (),
        )
        .succeeds()
        .says(seen);
    }
}

#[test]
fn tasks_that_did_not_wait_are_not_warned_of_the_room_that_they_use() {
    let lab = Lab::take();
    stand_in(
        &lab,
        "probe",
        &format!("until [ -e /tmp/alice.full ]; do sleep 0.2; done; exec {COMMAND} \"$@\""),
    );
    // The last task nearly fills the limit, and holds that until the first has started.
    let task = install(
        &lab,
        "task",
        r#"#!/bin/sh
        [ $SLURM_PROCID != 0 ] || exec touch /tmp/alice.checked
        : > /tmp/alice.started.$SLURM_PROCID; [ $SLURM_PROCID = 31 ] || exit 0
        until [ $(ls /tmp/alice.started.* | wc -l) = 31 ]; do sleep 0.2; done
        own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
        used=$(awk '/^(anon|kernel) / { sum += $2 } END { print sum }' ${own%/step_*}/memory.stat)
        fallocate -l $((114 * 1048576 - used)) /dev/shm/alice.fill; touch /tmp/alice.full
        until [ -e /tmp/alice.checked ]; do sleep 0.2; done; rm /dev/shm/alice.fill; echo job-ran"#,
    );
    lab.small_shm(N1, "size=2100M");
    lab.run(&format!("srun -w n1 -O -n32 --mem=120M {task}"))
        .is_left_alone()
        .says("job-ran");
}

#[test]
fn what_was_in_use_before_the_step_is_told_however_small_its_tasks_are() {
    let lab = Lab::take();
    let step = "srun -w n1 -O -n12 --mem=40M --preflight=warn --preflight-require=shm=30M true";
    lab.small_shm(N1, "size=64M");
    lab.change(N1, "fallocate -l 50M /dev/shm/left", "rm /dev/shm/left");
    lab.run(step)
        .succeeds()
        .says_once("FAIL shm-small")
        .says("files already take 50 MiB");
    lab.mend();
    lab.mend();
    lab.run("for _ in $(seq 8); do srun -w n1 -O -n26 --mem=30M true || exit; done")
        .is_left_alone();
}

#[test]
fn a_command_on_a_file_server_that_hangs_costs_only_the_deadline() {
    let lab = Lab::take();
    lab.change(
        BOTH,
        "mkdir -p /mnt/dead; /lab/stall /mnt/dead > /root/stall.pid",
        "kill $(cat /root/stall.pid); umount -l /mnt/dead",
    );
    // The first cannot be opened. The second can, and its exec then hangs on the interpreter.
    let script = install(&lab, "command", "#!/mnt/dead/sh");
    for command in ["/mnt/dead/slurm-preflight", &script] {
        lab.site_settings(&format!("deadline=2s command={command}"));
        lab.run("srun -N2 --preflight echo job-ran")
            .succeeds()
            .says_times(2, "job-ran")
            .says("UNKNOWN probe-failed")
            .says("did not answer within 2s");
    }
}
