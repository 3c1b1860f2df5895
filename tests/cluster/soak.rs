//! The long runs, which look for what happens once in a hundred times.

use crate::gate::{FIRST_ACT, nothing_started};
use crate::lab::{BOTH, Lab, N2, OVER_RXE, STOP};
use crate::launches::install;
use crate::oom_kill_step::KILL_AFTER_AN_EXIT;

#[test]
#[ignore = "long: make soak"]
fn each_of_200_instant_kills_is_reported_once() {
    let lab = Lab::take();
    for _ in 0..200 {
        lab.run("srun --mem=30M /lab/hog 40")
            .fails()
            .says_once("FAIL oom-kill");
    }
}

#[test]
#[ignore = "long: make soak"]
fn one_bad_node_starts_nothing_in_20_of_20_runs() {
    let lab = Lab::take();
    lab.small_shm(N2, "size=64M");
    for _ in 0..20 {
        lab.run(&format!("srun -N2 -n4 --preflight {FIRST_ACT}"))
            .is_refused("shm-small");
    }
    nothing_started(&lab);
}

#[test]
#[ignore = "long: make soak"]
fn panics_are_survived_under_optional_too() {
    crate::faults::survives_panics(&Lab::take());
}

#[test]
#[ignore = "long: make soak"]
fn a_time_limit_ends_a_running_step_and_a_waiting_one() {
    let lab = Lab::take();
    // It writes, since a step that is still at its time limit is told so.
    lab.run("srun -N2 -t 1 --preflight --oom-kill-step sh -c 'while sleep 5; do date; done'")
        .fails()
        .says("TIME LIMIT")
        .never_says("preflight:");
    lab.site_settings("gate_wait=10m");
    lab.edit_line(N2, "d");
    lab.run("SLURM_PREFLIGHT=strict srun -N2 -t 1 sleep infinity")
        .fails()
        .says("TIME LIMIT");
}

#[test]
#[ignore = "long: make soak"]
fn a_thousand_mixed_steps_leave_nothing_behind() {
    let lab = Lab::take();
    let files = "find /tmp /dev/shm /var/lib/slurm/slurmd -mindepth 1 ! -name 'cred_state*' | sort";
    let before = BOTH
        .iter()
        .map(|node| lab.as_root(node, files).text)
        .collect::<Vec<_>>();
    let round = "srun -N2 --preflight true; srun -N1 -w n1 true; srun -N1 -w n2 --preflight --oom-kill-step true
        srun -N1 -w n2 -n2 --preflight --mpi=pmi2 true; srun -N1 -w n1 --preflight=off true; srun -N1 --preflight-fix true
        srun -N1 -w n2 --preflight=report true 2>/dev/null; echo healthy ones ended with $?
        srun -N1 --preflight --preflight-require=gpus=1 true; srun -N1 -w n2 false; srun -N1 --mem=30M --oom-kill-step /lab/hog 40";
    for _ in 0..20 {
        let run = lab.run(&format!(
            "salloc -Q -N2 --exclusive bash -c 'for _ in 1 2 3 4 5; do {round}; done'"
        ));
        run.says_times(5, "healthy ones ended with 0")
            .says_times(5, "was not started")
            .says_times(5, "FAIL gpu-missing");
        run.says_times(5, "FAIL oom-kill")
            .says_times(10, "FAIL")
            .says_times(15, "srun: error: n")
            .never_says("UNKNOWN");
    }
    lab.admin(BOTH, "await '! pgrep -f \"slurmstepd: .[0-9]\" && ! ls -d /sys/fs/cgroup/system.slice/*slurmstepd.scope/*/step_*'");
    assert_eq!(
        before,
        BOTH.iter()
            .map(|node| lab.as_root(node, files).text)
            .collect::<Vec<_>>()
    );
}

#[test]
#[ignore = "long: make soak"]
fn ending_a_step_on_two_nodes_100_times_drains_neither() {
    let lab = Lab::take();
    for _ in 0..50 {
        let first = "sh -c '[ $SLURM_PROCID = 1 ] && exec sleep infinity; exec /lab/hog 100'";
        for tasks in [format!("-n2 {first}"), format!("-n4 {KILL_AFTER_AN_EXIT}")] {
            lab.run(&format!(
                "rm -f /tmp/alice.first; srun -N2 --mem=40M --oom-kill-step {tasks}"
            ))
            .fails()
            .says_once("FAIL oom-kill");
        }
    }
}

#[test]
#[ignore = "long: make soak"]
fn two_hundred_healthy_steps_are_looked_at_and_hear_nothing() {
    let lab = Lab::take();
    lab.admin(BOTH, "chmod 644 /var/log/slurm/slurmd.log");
    let until_looked_at = format!(
        "stop={STOP}.$SLURM_JOB_ID.$SLURM_STEP_ID
        eval \"$1\" > /dev/null &
        until [ $(grep -c \"$SLURM_JOB_ID.$SLURM_STEP_ID: an inspection has answered\" /var/log/slurm/slurmd.log) -ge 2 ]; do sleep 0.5; done
        touch $stop; wait"
    );
    let step = format!("sh {}", install(&lab, "step", &until_looked_at));
    let round = format!(
        "export PREFLIGHT_FAULT=fast {OVER_RXE}
        srun -N2 {step} true; srun -N2 --preflight --mpi=pmi2 {step} '/lab/ping-mpich $stop'
        srun -N1 -w n2 {step} '/lab/ping-mpich $stop'; srun -N1 -w n1 --preflight-stall=1h --preflight-end=mpi,rdma {step} true
        srun -N2 {step} 'python3 -S -c \"import os, sys, time\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.2)\" $stop'"
    );
    let round = install(&lab, "round", &round);
    for _ in 0..40 {
        lab.run(&format!("salloc -Q -N2 --exclusive bash -e {round}"))
            .is_left_alone();
        lab.run(&format!(
            "PREFLIGHT_FAULT=fast srun --mem=64M sh -c '{step} true; exec /lab/hog 100'"
        ))
        .says_once("FAIL oom-kill");
    }
    for node in BOTH {
        lab.log(node)
            .never_says("event=finding")
            .never_says("failed");
    }
    lab.admin(BOTH, "await '! pgrep -x slurm-preflight && ! pgrep -x preflight && ! ls -d /sys/fs/cgroup/system.slice/*slurmstepd.scope/*/step_*'");
}

#[test]
#[ignore = "long: make soak"]
fn a_healthy_ping_prints_nothing_100_times() {
    let lab = Lab::take();
    for _ in 0..5 {
        lab.run(&format!(
            "for _ in $(seq 20); do srun -N2 {} true || exit; done",
            crate::ping::PING
        ))
        .is_left_alone();
    }
}

#[test]
#[ignore = "takes minutes: make soak"]
fn fifty_tasks_of_all_sizes_complete_with_no_further_command() {
    let lab = Lab::take();
    let script = "/lab/hog $((20 + SLURM_ARRAY_TASK_ID * 480 / 49))";
    let job = lab
        .run(&format!(
            "sbatch --parsable -o /dev/null -a 0-49 --mem=64M --oom-requeue=1G --wrap '{script}'"
        ))
        .text;
    while lab.run("await '! squeue -h | grep -q .'").code != 0 {}
    // slurmctld has forgotten the first ones by now.
    let ended = lab.as_root(
        "n1",
        &format!(
            "grep -oP 'JobId={}_\\d+(?=.* WEXITSTATUS 0)' /var/log/slurm/slurmctld.log | sort -u",
            job.trim()
        ),
    );
    ended.says_times(50, "JobId=");
}
