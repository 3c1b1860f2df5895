//! The promises of `docs/limits.md`, under faults.

use crate::command::stand_in;
use crate::gate::{FIRST_ACT, nothing_started};
use crate::lab::{BOTH, Lab, N1, N2};

pub const PLACES: [&str; 11] = [
    "slurm_spank_init",
    "option",
    "slurm_spank_init_post_opt",
    "slurm_spank_local_user_init",
    "slurm_spank_task_post_fork",
    "slurm_spank_task_init",
    "slurm_spank_task_exit",
    "slurm_spank_exit",
    "leader",
    "watcher",
    "gate",
];

/// The batch step and the step inside both meet the fault.
pub fn survives_panics(lab: &Lab) {
    for place in PLACES {
        let nodes = if place == "gate" { "-N2" } else { "-w n1" };
        let job = lab.sbatch(
            &format!("{nodes} --preflight --export=ALL,PREFLIGHT_FAULT=panic:{place}"),
            "srun echo job-ran",
        );
        let evidence = format!("injected at {place}");
        let is_noticed = job.text.contains(&evidence) || lab.log("n1").text.contains(&evidence);
        job.succeeds().says("job-ran").expect(is_noticed, &evidence);
    }
}

#[test]
fn a_panic_anywhere_drains_no_node_and_the_job_runs() {
    let lab = Lab::take();
    // The stricter of the two: Slurm ignores an optional plugin's errors. The soak does both.
    lab.edit_line(BOTH, "s/^optional/required/");
    survives_panics(&lab);
}

#[test]
fn a_probe_that_crashes_or_hangs_gives_unknown_and_the_job_runs() {
    let lab = Lab::take();
    stand_in(&lab, "probe", "kill -SEGV $$");
    lab.run("srun --preflight echo job-ran")
        .succeeds()
        .says("UNKNOWN probe-failed")
        .says("the probe crashed: it was killed by signal 11")
        .says("job-ran");
    lab.mend();
    lab.site_settings("deadline=2s");
    lab.change(
        N1,
        "mkdir -p /mnt/dead; /lab/stall /mnt/dead > /root/stall.pid",
        "kill $(cat /root/stall.pid); umount -l /mnt/dead",
    );
    let run = lab
        .run("srun -w n1 --preflight=report env NCCL_CONF_FILE=/mnt/dead/nccl.conf echo job-ran");
    run.succeeds()
        .says("UNKNOWN probe-failed")
        .says("did not answer within 2s")
        .says("job-ran");
}

#[test]
fn a_probe_that_cannot_be_killed_is_logged_and_the_job_runs() {
    let lab = Lab::take();
    // The probe must reach the file within this, even in a slow guest.
    lab.site_settings("deadline=10s");
    lab.change(
        N1,
        "mkdir -p /mnt/dead; /lab/stall /mnt/dead hard > /root/stall.pid",
        "umount -l /mnt/dead",
    );
    lab.run("srun -w n1 --preflight=report env NCCL_CONF_FILE=/mnt/dead/nccl.conf touch /tmp/alice.ran &>/dev/null & await '[ -e /tmp/alice.ran ]'").succeeds();
    let log = lab.log("n1");
    // Before Slurm gives up on the step.
    lab.admin(N1, "kill $(cat /root/stall.pid); rm /tmp/alice.ran");
    log.says("id=probe-failed")
        .says("stuck in the kernel")
        .says("Slurm may drain this node");
}

#[test]
fn disabled_it_accepts_every_option_and_does_nothing() {
    let lab = Lab::take();
    lab.small_shm(BOTH, "size=64M");
    let step = "srun -N2 --preflight --preflight-require=shm=1G --preflight-fix --preflight-requeue \
        sh -c 'cat /proc/$PPID/task/*/comm; echo job-ran'";
    lab.site_settings("default=strict disable=1");
    lab.run(step)
        .succeeds()
        .says_times(2, "job-ran")
        .says("slurmstepd")
        .never_says("preflight");
    lab.run("srun -w n1 --mem=32M /lab/hog 64")
        .fails()
        .never_says("preflight");
    lab.log("n1").never_says("preflight");
    lab.as_root("n1", "slurm-preflight doctor")
        .says("the plugin is disabled for the cluster");
    lab.site_settings("gpu:disable=0");
    lab.run(step).succeeds().never_says("preflight");
    lab.run(&step.replace("srun", "srun -p gpu"))
        .is_refused("shm-small");
}

#[test]
fn without_slurms_private_symbols_strict_keeps_its_promises() {
    let lab = Lab::take();
    lab.reconfigure("echo SrunPortRange=60001-60100 >> slurm.conf");
    let srun = "PREFLIGHT_FAULT=newer-slurm srun -N2 --preflight";

    lab.run(&format!("ulimit -l 8192; {srun} /lab/register 64"))
        .is_refused("memlock-low on n[1-2]")
        .says("srun copied the limit");
    lab.run(&format!(
        "ulimit -l 8192; {srun} --propagate=NONE /lab/register 64"
    ))
    .is_left_alone();
    lab.small_shm(N2, "size=64M");
    lab.change(
        N2,
        "nft add table inet ports; nft add chain inet ports out '{ type filter hook output priority 0; }'
        nft add rule inet ports out tcp flags == syn tcp dport != '{ 6817, 6818, 60001-60100 }' reject",
        "nft delete table inet ports",
    );
    lab.run(&format!("{srun} --preflight-require=shm=200M echo job-ran"))
        .is_refused("shm-small on n2")
        .never_says("job-ran");
}

#[test]
fn a_task_that_dies_while_it_probes_leaves_nobody_waiting() {
    let lab = Lab::take();
    lab.run("PREFLIGHT_FAULT=crash:leader srun -N1 -n2 --preflight echo job-ran")
        .fails()
        .says_once("job-ran");
}

#[test]
fn the_program_inherits_the_same_as_without_the_plugin() {
    let lab = Lab::take();
    let look = r#"srun -N2 -l sh -c 'ls /proc/$$/fd /proc/$$/task | wc -l; ls /proc/$$/fd; read -r children < /proc/$$/task/$$/children; echo "[$children]"
        grep -E "^(Sig[BIC]|Threads|Umask|Cap|NoNewPrivs|Cpus_allowed)" /proc/self/status; cat /proc/$$/limits /proc/$$/oom_score_adj; ls /dev/shm; env | cut -d= -f1' | sort"#;
    let look = format!("SLURM_PREFLIGHT=strict {look}");
    let with = lab.run(&look);
    lab.edit_line(BOTH, "d");
    assert_eq!(with.says("SigBlk").text, lab.run(&look).text);
}

#[test]
fn a_step_that_waits_at_the_gate_can_be_cancelled_and_interrupted() {
    let lab = Lab::take();
    lab.add_container_plugin();
    lab.small_shm(N1, "size=1G");
    let signal = "scancel --signal=TERM $(squeue -hs -o %i); await 'grep -q Terminated /tmp/alice.err'; scancel --me";
    for interruption in [
        "scancel --me",
        "kill -INT $!; await 'grep -q \"one more\" /tmp/alice.err'; while kill -INT $!; do sleep 0.2; done",
        signal,
    ] {
        // Only n1 has the file. The WARN in its log shows that it has probed, and now waits for n2.
        lab.admin(
            N1,
            ": > /var/log/slurm/slurmd.log; chmod 644 /var/log/slurm/slurmd.log",
        );
        let srun = format!(
            "LAB_HOLD=/tmp/alice.err srun -N2 --mem=2G --preflight {FIRST_ACT} 2>/tmp/alice.err"
        );
        let waits = "await 'grep -q id=shm-small /var/log/slurm/slurmd.log'";
        lab.run(&format!(
            "set -m; {srun} & {waits}; {interruption}; wait $!"
        ))
        .fails();
    }
    nothing_started(&lab);
}

#[test]
fn the_watcher_outlives_a_restart_of_slurmd_and_with_watch_off_it_never_wakes() {
    let lab = Lab::take();
    lab.site_settings("watch=off");
    let task = "touch /tmp/alice.started; until [ -e /tmp/alice.go ]; do sleep 0.2; done; exec /lab/hog 100";
    let wakeups = "grep ^voluntary $(dirname $(grep -lx preflight /proc/$(pgrep -nf \"slurmstepd: .[0-9]\")/task/*/comm))/status";
    let run = lab.as_root("n1", &format!(
        "cd /tmp; runuser -u alice -- srun -w n1 --mem=64M sh -c '{task}' & await '[ -e /tmp/alice.started ]'
        before=$({wakeups}); systemctl restart slurmd; [ \"$before\" = \"$({wakeups})\" ] && echo \"asleep at $before\"
        touch /tmp/alice.go; wait"
    ));
    run.says("asleep at voluntary").says_once("killed: hog");
}

#[test]
fn a_node_with_128_tasks_is_probed_once() {
    let lab = Lab::take();
    lab.run("srun -w n1 -N1 -n128 -O --mem=2G --preflight --preflight-require=gpus=1 echo job-ran")
        .is_refused("gpu-missing")
        .says_once("FAIL")
        .never_says("job-ran");
    lab.log("n1").says_once("event=finding");
}

#[test]
fn an_interactive_shell_is_only_warned_of_what_its_sruns_can_change() {
    let lab = Lab::take();
    let salloc = "salloc -Q -N2 --preflight";
    let run = lab.in_terminal(
        &format!("ulimit -l 8192; {salloc}"),
        "echo shell-$SLURM_JOB_NUM_NODES; exit",
    );
    run.says("WARN memlock-low")
        .says("shell-2")
        .never_says("FAIL");
}

#[test]
fn huge_and_broken_variables_stay_short_text() {
    let lab = Lab::take();
    let huge = "$(head -c 120000 /dev/zero | tr '\\0' x)";
    let run = lab.run(&format!(
        r"NCCL_IB_HCA=$'\e[2J\n\xff%n'{huge} UCX_NET_DEVICES={huge} srun -N2 --preflight true"
    ));
    run.is_refused("nccl-env")
        .never_says("\x1b")
        .expect(run.text.len() < 4096, "a short report");
    lab.log("n2").never_says("\x1b").says("id=nccl-env");
}

#[test]
fn root_opens_nothing_that_the_user_named() {
    let lab = Lab::take();
    // Only root can read this one, so its content would show who did.
    lab.admin(N1, "umask 077; echo NCCL_IB_HCA=secret > /tmp/alice.root; echo NCCL_IB_HCA=own | install -m 644 /dev/stdin /tmp/alice.own");
    lab.run("NCCL_CONF_FILE=/tmp/alice.own srun -w n1 --preflight=report true")
        .says("NCCL_IB_HCA=own");
    // An open that is denied leaves no event, so each event is root's.
    let tell_of_opens = r#"python3 -c '
import ctypes, select, subprocess, sys
libc, IN_OPEN = ctypes.CDLL(None), 0x20
events = libc.inotify_init()
assert libc.inotify_add_watch(events, b"/tmp/alice.root", IN_OPEN) > 0
subprocess.run(sys.argv[1:], check=True)
print("opened:", bool(select.select([events], [], [], 0)[0]))'"#;
    let watched = |command: &str| lab.as_root("n1", &format!("cd /tmp; {tell_of_opens} {command}"));
    watched("head -c0 /tmp/alice.root").says("opened: True");
    watched(
        "runuser -u alice -- env NCCL_CONF_FILE=/tmp/alice.root srun -w n1 --preflight=report true",
    )
    .succeeds()
    .says("cannot read /tmp/alice.root: Permission denied")
    .says("opened: False")
    .never_says("secret");
    lab.log("n1").never_says("secret");
}
