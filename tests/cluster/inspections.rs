//! An inspection has nothing of root's, and its faults cost the step nothing.

use crate::lab::{Lab, N1, Run, STOP};
use protocol::finding::{Finding, Id, Owner};
use protocol::inspection::Answer;
use std::process::Command;

fn waits() -> String {
    format!("sh -c 'touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done'")
}

fn stand_in(lab: &Lab, script: &str) {
    crate::command::stand_in(lab, "inspect", script);
}

#[test]
fn one_has_the_users_ids_and_nothing_of_roots() {
    let lab = Lab::take();
    stand_in(&lab, "echo $$ > /tmp/alice.pid; exec sleep 999");
    let inspect = "await '[ -s /tmp/alice.pid ] && grep -qs sleep /proc/$(cat /tmp/alice.pid)/comm'; cd /proc/$(cat /tmp/alice.pid)
        grep -E '^(Uid|Gid|Groups|CapEff|CapPrm|NoNewPrivs|SigBlk)' status | xargs; echo adj=$(cat oom_score_adj)
        echo fds=$(find fd -type l ! -lname /tmp/alice.command -printf '%f\n') cwd=$(readlink cwd); echo variables=$(tr '\\0' '\\n' < environ | cut -d= -f1).; scancel -u alice
        await '[ ! -e /proc/'$(cat /tmp/alice.pid)' ]'";
    let run = lab.as_root(
        "n1",
        &format!(
            "cd /tmp; PREFLIGHT_FAULT=fast runuser -u alice -- srun -w n1 sleep 999 & {inspect}"
        ),
    );
    run.says(
        "Uid: 1000 1000 1000 1000 Gid: 1000 1000 1000 1000 Groups: 1000 SigBlk: 0000000000000000",
    );
    run.says("CapPrm: 0000000000000000 CapEff: 0000000000000000 NoNewPrivs: 1");
    // The shell that stands in for the command sets PWD itself, and has its own script open.
    run.succeeds()
        .says("adj=1000")
        .says("fds=0 1 2 cwd=/\n")
        .says("variables=PWD.");
}

#[test]
fn one_that_fails_is_logged_once_and_the_user_hears_nothing() {
    let lab = Lab::take();
    let findings = vec![Finding::fail(Id::OomKill, Owner::Node, "x")];
    let forged = serde_json::to_string(&Answer {
        findings,
        ..Answer::default()
    })
    .unwrap();
    for (script, complaint) in [
        ("kill -SEGV $$", "was killed by signal 11"),
        ("exec yes", "gave an answer that cannot be read"),
        ("exit 2", "is a different version"),
        (&format!("echo '{forged}'"), "an inspection has answered"),
    ] {
        stand_in(&lab, &format!("echo >> /tmp/alice.looks; {script}"));
        let thrice = "sh -c ': > /tmp/alice.looks; until [ $(wc -l < /tmp/alice.looks) -ge 3 ]; do sleep 0.3; done'";
        lab.run(&format!("PREFLIGHT_FAULT=fast srun -w n1 {thrice}"))
            .is_left_alone();
        let log = lab.log("n1");
        log.says(complaint).never_says("event=").expect(
            complaint.contains("answered") || log.text.matches(complaint).count() == 1,
            "it once",
        );
    }
}

#[test]
fn one_that_hangs_delays_neither_an_oom_report_nor_the_end_of_the_step() {
    let lab = Lab::take();
    // With this deadline the test would run out of time if anything waited for it.
    lab.site_settings("deadline=1h");
    stand_in(&lab, ": > /tmp/alice.hangs; exec sleep 998");
    let task = "sh -c 'until [ -e /tmp/alice.hangs ]; do sleep 0.2; done; exec /lab/hog 200'";
    lab.run(&format!(
        "PREFLIGHT_FAULT=fast srun -w n1 --mem=100M {task}"
    ))
    .fails()
    .says_once("killed: hog");
    lab.admin(N1, "await '! pgrep -fx \"sleep 998\"'");
    lab.site_settings("deadline=1s");
    let complains = "grep -q 'did not answer within 1s' /var/log/slurm/slurmd.log";
    lab.as_root("n1", &format!("cd /tmp; PREFLIGHT_FAULT=fast runuser -u alice -- srun -w n1 {} & await \"{complains}\"; touch {STOP}; wait $!", waits()))
        .is_left_alone();
}

#[test]
fn one_that_is_stuck_in_the_kernel_is_logged_while_the_step_runs_or_when_it_ends() {
    let lab = Lab::take();
    // Not even SIGKILL ends a write to a frozen file system.
    stand_in(&lab, "echo $$ > /tmp/alice.hangs; : > /mnt/file");
    let disk = tempfile::NamedTempFile::new().unwrap();
    Run::of(
        Command::new("/sbin/mke2fs")
            .args(["-qFt", "ext4"])
            .arg(disk.path())
            .arg("4M"),
        "mke2fs",
    )
    .succeeds();
    lab.copy(disk.path(), "n1", "/root/frozen");
    let outlasts_a_healthy_one =
        "sh -c 'until [ $(ps -o etimes= -p $(cat alice.hangs)) -ge 3 ]; do sleep 0.2; done'";
    for (deadline, task) in [("1s", waits().as_str()), ("1h", outlasts_a_healthy_one)] {
        lab.site_settings(&format!("deadline={deadline}"));
        lab.as_root(
            "n1",
            &format!(
                "cd /tmp; rm -f alice.hangs {STOP}; : > /var/log/slurm/slurmd.log
                mount -o loop /root/frozen /mnt; chmod 777 /mnt; fsfreeze -f /mnt
                trap 'fsfreeze -u /mnt; touch {STOP}; wait; umount /mnt' EXIT
                PREFLIGHT_FAULT=fast runuser -u alice -- srun -w n1 {task} &
                await 'grep -q \"stuck in the kernel\" /var/log/slurm/slurmd.log'"
            ),
        )
        .succeeds();
        lab.log("n1").says_once("Slurm may drain this node");
    }
}

#[test]
fn one_that_the_kernel_kills_is_not_the_jobs_kill() {
    let lab = Lab::take();
    stand_in(
        &lab,
        "[ -e /tmp/alice.once ] && exec /usr/bin/slurm-preflight \"$@\"; : > /tmp/alice.once; exec /lab/hog 200 >/dev/null",
    );
    lab.watch(
        N1,
        &format!("srun -w n1 --mem=64M --oom-kill-step {}", waits()),
    )
    .is_left_alone()
    .never_says("oom");
    lab.log("n1")
        .says_once("was killed by signal 9")
        .never_says("event=oom");
}

#[test]
fn there_is_none_near_the_memory_limit_or_with_watch_off() {
    let lab = Lab::take();
    stand_in(
        &lab,
        "echo $PPID >> /tmp/alice.looks; exec /usr/bin/slurm-preflight \"$@\"",
    );
    lab.site_settings("gpu:watch=off");
    let beside = format!(
        "srun -w n1 --mem=30M {0} & srun -p gpu -w n1 --mem=100M {0} &",
        waits()
    );
    // A third job is inspected, and is the clock.
    let run = lab.watch(
        crate::lab::N2,
        &format!(
            "{beside} srun -w n2 {}; touch {STOP}; wait; ls /tmp/alice.looks",
            waits()
        ),
    );
    run.says("No such file").never_says("preflight:");
}

/// An open file is charged to the job. During an OOM kill, that can get a second process killed.
#[test]
fn near_the_memory_limit_the_watcher_opens_no_file() {
    let lab = Lab::take();
    let step = format!(
        "PREFLIGHT_FAULT=fast runuser -u alice -- srun -w n1 --mem=30M {}",
        waits()
    );
    let trace = "watcher=$(ps -eLo tid=,comm= | awk '$2 == \"preflight\" { print $1 }')
        : > /root/calls; strace -qy -e trace=openat,pread64 -o /root/calls -p $watcher &
        await '[ $(grep -c user/memory.stat /root/calls) -ge 3 ]'; kill $!
        sed -n '/user.memory.stat/,$p' /root/calls";
    lab.as_root(
        "n1",
        &format!("cd /tmp; {step} & await '[ -e {STOP}.ready ]'; {trace}; touch {STOP}; wait"),
    )
    .says("memory.high")
    .never_says("openat");
}

#[test]
fn check_judges_a_running_process() {
    let lab = Lab::take();
    let run = lab.run(&format!(
        "(ulimit -l 16384; {} exec /lab/ping-mpich {STOP}) & await '[ -e {STOP}.ready ]'
        slurm-preflight check --pid $!; slurm-preflight check --pid $! --format json | grep -m1 when; touch {STOP}; wait
        slurm-preflight check --pid 1; slurm-preflight check --pid 4000000",
        crate::lab::OVER_RXE
    ));
    run.says("ping-mpich loads MPICH")
        .says("tasks may lock 16 MiB")
        .says(r#""when": "run""#);
    run.says("process 1 belongs to another user")
        .says("no process 4000000 is running");
}
