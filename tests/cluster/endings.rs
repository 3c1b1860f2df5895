//! One account of a step that ends badly, and silence where Slurm's own line says it all.

use crate::lab::{BOTH, Lab, N1, N2, Run, STOP};
use crate::launches::install;
use crate::oom_kill_step::KILL_AFTER_AN_EXIT;
use std::process::Command;

#[test]
fn kills_of_all_ranks_on_two_nodes_are_one_report_with_the_true_total() {
    let lab = Lab::take();
    let run = lab.run(
        "srun -N2 -n32 -O --mem=100M --kill-on-bad-exit=0 sh -c 'exec /lab/hog 200 > /dev/null'",
    );
    let count = |node| {
        lab.as_root(
            node,
            "slurm-preflight log --format json /var/log/slurm/slurmd.log",
        )
        .json()["users"]["1000"]["oom_kills"]
            .as_u64()
    };
    let total = count("n1").unwrap() + count("n2").unwrap();
    run.says_once("FAIL oom-kill on n")
        .says_once(&format!("preflight: {total} OOM kills in step"));
    run.says("in total, on n[1-2]")
        .never_says("keeps running")
        .expect(
            run.text.matches("preflight:").count() <= 12 && total >= 32,
            "a dozen lines",
        );
}

#[test]
fn a_watcher_that_is_held_up_after_a_kill_does_not_repeat_what_srun_has_printed() {
    let lab = Lab::take();
    let second = "sh -c '[ $SLURM_PROCID = 0 ] || exec /lab/hog 100 > /dev/null'";
    lab.run(&format!(
        "PREFLIGHT_FAULT=held-up srun -N2 --mem=64M {second}"
    ))
    .says_once("FAIL oom-kill on n2")
    .never_says("keeps running");
}

#[test]
fn the_report_is_on_sruns_stderr_and_on_a_line_of_its_own() {
    let lab = Lab::take();
    let second = "sh -c '[ $SLURM_PROCID = 1 ] && exec /lab/hog 100; printf 50%% >&2; sleep 999'";
    for nodes in ["-N1 -w n1", "-N2"] {
        lab.run(&format!(
            "srun {nodes} -n2 -e /tmp/alice.%t --mem=64M --oom-kill-step {second}"
        ))
        .says_once("FAIL oom-kill");
    }
    let bar = "sh -c 'printf 50%% >&2; exec /lab/hog 100 > /dev/null'";
    lab.run(&format!("srun -u --mem=64M {bar}"))
        .says("50%\npreflight: FAIL oom-kill");
    lab.run(&format!(
        "cat > /tmp/alice.sh <<'END'\nsrun --pty -N2 --mem=64M --oom-kill-step {second}\nEND"
    ))
    .succeeds();
    lab.in_terminal("sh /tmp/alice.sh", "")
        .says_once("\r\npreflight: FAIL oom-kill on n2");
}

#[test]
fn the_advice_names_the_tmpfs_the_option_and_the_sites_cap() {
    let lab = Lab::take();
    lab.change(
        N1,
        "mkdir -p /mnt/ram; mount -t tmpfs -o mode=1777 ram /mnt/ram",
        "umount /mnt/ram",
    );
    lab.run("TMPDIR=/mnt/ram salloc -Q -w n1 --mem=200M srun --mem=64M dd if=/dev/zero of=/mnt/ram/big bs=1M count=100")
        .says("files in TMPDIR (a tmpfs) count against")
        .says("in a TMPDIR on a disk do not")
        .never_says("/dev/shm");
    lab.run(&format!(
        "export SLURM_MEM_PER_CPU=600; {}",
        lab.batch("--mem=40M", "/lab/hog 100")
    ))
    .says("(first try: --mem=80M)")
    .never_says("per-cpu");
    lab.change(
        N1,
        "echo MaxRAMPercent=4 >> /etc/slurm/cgroup.conf; systemctl restart slurmd",
        "cp /root/conf/cgroup.conf /etc/slurm/; systemctl restart slurmd",
    );
    lab.run("srun -w n1 --mem=2000M /lab/hog 200")
        .says("the site's cap (MaxRAMPercent")
        .never_says("ask for more");
}

#[test]
fn steady_growth_suggests_a_leak() {
    let lab = Lab::take();
    lab.admin(N1, "chmod 644 /var/log/slurm/slurmd.log");
    // Memory is sampled at each look, so it grows in step with them, however slow they are.
    let leak = "import time
looks = lambda: open('/var/log/slurm/slurmd.log').read().count('an inspection has answered')
held = []
for look in range(looks() + 1, looks() + 16):
    while looks() < look: time.sleep(0.2)
    held.append(b'x' * (6 << 20))
held.append(b'x' * (100 << 20))";
    let leak = install(&lab, "leak.py", leak);
    lab.run(&format!(
        "PREFLIGHT_FAULT=fast srun -w n1 --mem=150M python3 -S {leak}"
    ))
    .says("which suggests a leak");
}

#[test]
fn an_old_kernel_and_a_pid_namespace_are_told_as_they_are() {
    let lab = Lab::take();
    lab.run("PREFLIGHT_FAULT=own-pids srun --mem=32M /lab/hog 64")
        .says("killed: hog, in rank 0,")
        .never_says("a child");
    lab.run("PREFLIGHT_FAULT=old-kernel srun -w n1 --oom-kill-step true")
        .says("WARN oom-unwatched");
    lab.log("n1")
        .says("the OOM watcher is off")
        .says("before Linux 5.2");
}

#[test]
fn the_other_node_is_ended_although_slurmctld_is_down() {
    let lab = Lab::take();
    lab.change(N1, "true", "pkill -CONT -x slurmctld");
    let tasks = KILL_AFTER_AN_EXIT.replace(
        "0) echo",
        &format!("0) touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done; echo"),
    );
    lab.admin(N1, &format!(
        "cd /tmp; runuser -u alice -- srun -N2 -n4 --mem=64M --oom-kill-step {tasks} < /dev/null &> /tmp/alice.err &
        await '[ -e {STOP}.ready ]'"
    ));
    lab.admin(N2, "await '[ $(pgrep -cfx \"sleep infinity\") = 2 ]'");
    lab.admin(N1, &format!("pkill -STOP -x slurmctld; touch {STOP}"));
    // srun 26.05 names no killed task until slurmctld is back, so ask the node itself.
    lab.admin(N2, "await '! pgrep -fx \"sleep infinity\"'");
    let resume = "await 'grep -q \"has not answered\" /tmp/alice.err'
        pkill -CONT -x slurmctld; await '! pgrep -x srun'; cat /tmp/alice.err";
    lab.as_root("n1", resume)
        .succeeds()
        .says_once("FAIL oom-kill")
        .says_once("slurmctld has not answered the request to end this step");
}

#[test]
fn a_file_that_takes_no_writes_keeps_neither_the_log_nor_the_end_waiting() {
    let lab = Lab::take();
    let image = tempfile::NamedTempFile::new().unwrap();
    Run::of(
        Command::new("/sbin/mke2fs")
            .args(["-qF", "-t", "ext4"])
            .arg(image.path())
            .arg("2M"),
        "mke2fs",
    )
    .succeeds();
    lab.copy(image.path(), "n1", "/root/frozen");
    let mount =
        "mkdir -p /mnt/frozen; mount -o loop /root/frozen /mnt/frozen; chmod 777 /mnt/frozen";
    lab.change(
        N1,
        mount,
        "fsfreeze -u /mnt/frozen || true; await 'umount /mnt/frozen'",
    );
    let script = format!(
        "touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done; sleep 997 & exec /lab/hog 100 > /dev/null"
    );
    lab.run(&format!(
        "sbatch -w n1 -o /mnt/frozen/out --mem=64M --preflight-end=oom --wrap '{script}'"
    ))
    .succeeds();
    lab.admin(N1, &format!(
        "await '[ -e {STOP}.ready ]'; fsfreeze -f /mnt/frozen; touch {STOP}
        await 'grep -q event=ended /var/log/slurm/slurmd.log && ! pgrep -fx \"sleep 997\"'; fsfreeze -u /mnt/frozen"
    ));
    lab.log("n1").says_once("event=oom");
}

#[test]
fn a_bus_error_from_a_truncated_file_is_not_blamed_on_a_small_shm() {
    let lab = Lab::take();
    lab.small_shm(N1, "size=64M");
    lab.run("srun -w n1 /lab/crash truncated")
        .fails()
        .says("Bus error")
        .never_says("shm-exhausted");
}

#[test]
fn the_first_rank_to_crash_is_named_with_its_library_or_its_stack_limit() {
    let lab = Lab::take();
    let second = |command: &str| {
        format!("srun -N2 -K sh -c '[ $SLURM_PROCID = 1 ] || exec sleep 999; {command}'")
    };
    lab.run(&second("exec /lab/crash null"))
        .says_once("FAIL task-failed on n2: crash has crashed: rank 1 was the first task")
        .says("was killed by SIGSEGV")
        .says("), in libc.so.6")
        .says("after rank 1 failed, 1 more task failed");
    lab.log("n2")
        .says("id=task-failed")
        .says("library=libc.so.6")
        .says("when=end");
    lab.run(&format!(
        "ulimit -s 1024; {}",
        second("exec /lab/crash stack")
    ))
    .says("the step started with a stack limit of 1 MiB");
    lab.watch(
        N2,
        &second(&format!(
            "touch {STOP}.ready; /lab/crash null {STOP}; exit 1"
        )),
    )
    .says("it exited with code 1")
    .says("crashed: crash (pid");
}

/// On real hardware, a thread or a child is gone before the kernel wakes its log's readers. Here slurmstepd is stopped for that.
#[test]
fn a_crash_of_a_thread_that_was_never_seen_gives_advice_and_no_names() {
    let lab = Lab::take();
    let stepd = "$(pgrep -f 'slurmstepd: .[0-9]*[.]0.$')";
    let while_stopped = format!(
        "stepd={stepd}; kill -STOP $stepd; touch {STOP}; await \"ps -o stat= --ppid $stepd | grep -q Z\"; kill -CONT $stepd"
    );
    let run = |rest: &str| {
        let task =
            format!("sh -c 'touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done; {rest}'");
        lab.watch_then(N1, &format!("srun -w n1 {task}"), &while_stopped)
    };
    run("exec /lab/crash threads")
        .says("may have run out of stack")
        .says("ulimit -s ")
        .never_says("crashed:");
    run("/lab/crash threads; exit $?").says("may have run out of stack");
    // Without its own SIGSEGV, the step has no more to do with that crash than with another job's.
    run("/lab/crash threads; exit 1").never_says("preflight:");
    run("/lab/crash null; exit $?").never_says("preflight:");
}

#[test]
fn a_threads_stack_and_a_newer_cpu_get_their_own_advice() {
    let lab = Lab::take();
    for before in ["true", "ulimit -s unlimited"] {
        let run = lab.run(&format!("{before}; srun /lab/crash threads"));
        let advised = run
            .says("out of stack")
            .never_says("gdb")
            .between("fix: run `", "`");
        lab.run(&format!("{before}; {advised}; srun /lab/crash threads"))
            .is_left_alone();
    }
    lab.run("srun /lab/crash opcode")
        .says("built for a newer one")
        .says("--constraint");
}

#[test]
fn a_death_on_another_node_is_told_before_open_mpis_mpirun_kills_srun() {
    let lab = Lab::take();
    let mpirun = |command: &str| {
        let rank = format!("[ $OMPI_COMM_WORLD_RANK = 1 ] || exec sleep 999; exec {command}");
        format!(
            "mpirun.openmpi -n 2 --map-by node sh {}",
            install(&lab, "rank", &rank)
        )
    };
    for option in ["", "--oom-kill-step"] {
        lab.sbatch(&format!("-N2 --mem=128M {option}"), &mpirun("/lab/hog 300"))
            .says_once("FAIL oom-kill on n2");
    }
}

#[test]
fn a_failure_is_told_only_if_the_others_then_fail_or_hang() {
    let lab = Lab::take();
    let outlive = r#"until grep -q "task 1: Exited" /tmp/alice.err; do sleep 0.2; done; sleep 6"#;
    let ranks = format!("[ $SLURM_PROCID = 1 ] && exit 3; {outlive}; exit 1");
    lab.run(&format!(
        "srun -N2 sh -c '{ranks}' 2>/tmp/alice.err; cat /tmp/alice.err"
    ))
    .says_once("FAIL task-failed on n2: rank 1 was the first task")
    .says("exited with code 3");
    lab.run("srun -N2 -n4 false")
        .fails()
        .never_says("preflight:");
    lab.log("n2").never_says("task-failed");
    let until_logged = format!(
        "[ $SLURM_PROCID = 1 ] && exit 3; touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done"
    );
    let logged = "grep -q 'id=task-failed .* rank=1 exit=3' /var/log/slurm/slurmd.log";
    lab.watch_until(
        N1,
        &format!("srun -w n1 -n2 sh -c '{until_logged}'"),
        logged,
    )
    .never_says("preflight:");
    // One rank crashes as it is cancelled, and the other holds out until it is killed.
    let stubborn = "sh -c 'trap \"kill -ABRT $$\" TERM; [ $SLURM_PROCID = 1 ] || trap \"\" TERM; echo up; while :; do sleep 1; done'";
    for interruption in [
        "scancel --me",
        "kill -INT $!; await 'grep -q \"one more\" /tmp/alice.err'; while kill -INT $!; do sleep 0.2; done",
    ] {
        let both_are_up = "await '[ $(grep -c ^up /tmp/alice.err) = 2 ]'";
        lab.run(&format!("set -m; : > /tmp/alice.err; srun -N2 {stubborn} &> /tmp/alice.err & {both_are_up}; {interruption}; wait; cat /tmp/alice.err"))
            .says("up\n")
            .never_says("preflight:");
    }
}

#[test]
fn a_full_disk_is_told_beside_a_failure() {
    let lab = Lab::take();
    lab.change(
        N1,
        "mkdir -p /mnt/small; mount -t tmpfs -o size=4M,mode=1777 small /mnt/small",
        "umount /mnt/small",
    );
    let fill = "PREFLIGHT_FAULT=fast srun -w n1 dd if=/dev/zero of=/mnt/small/big bs=1M";
    lab.run(&format!("TMPDIR=/mnt/small {fill}"))
        .says_once("FAIL disk-full on n1: when a task failed, TMPDIR (/mnt/small) had 0 B free");
    lab.run(&format!("cd /mnt/small; {fill}"))
        .says_once("the working directory (/mnt/small)");
    lab.run("cd /mnt/small; srun -w n1 true").is_left_alone();
}

#[test]
fn an_xid_reaches_the_step_whose_gpu_it_is_and_no_other() {
    let lab = Lab::take();
    lab.site_settings("watch=off");
    lab.reconfigure("echo SlurmdDebug=debug >> slurm.conf");
    let gpus = "mount -t tmpfs driver /proc/driver
        for minor in 0 1; do echo \"Device Minor: $minor\" | install -D /dev/stdin /proc/driver/nvidia/gpus/0000:3$minor:00.0/information; done";
    lab.change(
        N1,
        gpus,
        "umount /proc/driver; nft delete table inet xid || true",
    );
    // Only a record that the kernel writes itself counts, and it writes a firewall rule's text.
    let xid = "xid() { nft add table inet xid; nft add chain inet xid out '{ type filter hook output priority 0; }'
        nft add rule inet xid out udp dport 9 log prefix \"\\\"NVRM: Xid (PCI:0000:3$1:00): $2, pid=${3:-1}, name=secret \\\"\"
        echo > /dev/udp/127.0.0.1/9; nft delete table inet xid; }";
    let waits = format!("sh -c 'echo $$ > {STOP}.$0; until [ -e {STOP} ]; do sleep 0.2; done'");
    let run = lab.as_root("n1", &format!(
        "cd /tmp; {xid}
        for job in a b; do runuser -u alice -- srun -w n1 --gres=gpu:1 --preflight-skip=gpu-missing,gpu-driver {waits} $job &> alice.$job & await \"[ -s {STOP}.$job ]\"; done
        await '[ $(grep -c \"GPUs are identified\" /var/log/slurm/slurmd.log) = 2 ]'
        # From now on the driver never answers.
        for file in /proc/driver/nvidia/gpus/*/information; do rm $file; mkfifo $file; done
        echo 'NVRM: Xid (PCI:0000:30:00): 48, forged' > /dev/kmsg; xid 0 13 $(cat {STOP}.b); xid 1 79; xid 0 31; await 'grep -q fix: alice.a && grep -q fix: alice.b'
        touch {STOP}; wait; sed s/^/a:/ alice.a; sed s/^/b:/ alice.b"
    ));
    run.says_once("a:preflight: FAIL gpu-error on n1: the driver reports Xid 31 for /dev/nvidia0")
        .says("a:preflight:   cause: this points to the program");
    run.says_once("b:preflight: FAIL gpu-error on n1: the driver reports Xid 79 for /dev/nvidia1")
        .says("--exclude=n1");
    run.says_times(2, "FAIL").never_says("secret");
}

#[test]
fn at_the_time_limit_a_hung_step_says_for_how_long_nothing_moved() {
    let lab = Lab::take();
    let job = lab.batch(
        "-N2 -t 5",
        &format!("srun sh -c 'touch {STOP}.ready; exec sleep 999'; echo never"),
    );
    let job = format!("({job}) > /dev/null; await '! squeue -h | grep -q .'; cat /tmp/alice.out");
    lab.time_out_when_still(BOTH, &job)
        .says("DUE TO TIME LIMIT")
        .says_once("had shown no output, file I/O or network traffic for at least");
}

#[test]
fn one_line_goes_into_the_jobs_record_and_why_explains_it() {
    let lab = Lab::take();
    lab.site_settings("comment=1");
    let steps = "srun -N2 --mem=64M /lab/hog 100 secret; srun -N2 /lab/crash null";
    let job = lab
        .run(&format!(
            "sbatch --parsable --hold --array=7 -N2 -o /dev/null --wrap '{steps}'"
        ))
        .text
        .trim()
        .to_owned();
    lab.admin(
        N1,
        &format!("scontrol update job={job} AdminComment=site-data; scontrol release {job}"),
    );
    let run = lab.run(&format!("await '! squeue -h | grep -q .'; scontrol show job {job} | grep AdminComment; slurm-preflight why {job}_7"));
    run.says("AdminComment=site-data; preflight: event=oom id=oom-kill")
        .says_once("event=")
        .never_says("secret");
    run.says(&format!("job {job}_7 (wrap): FAILED"))
        .says("cause: oom-kill on n")
        .says("The limit was 64 MiB")
        .says("first try: --mem=128M");
    lab.as_root(
        "n1",
        &format!("slurm-preflight log --job {job}_7 /var/log/slurm/slurmd.log"),
    )
    .says("FAIL task-failed");
    lab.run(&format!("slurm-preflight why {job}_7.1"))
        .succeeds()
        .never_says("oom-kill");
    let refused = lab.run("srun -N2 --preflight --preflight-require=gpus=9 true; slurm-preflight why $(squeue -h -t all -S -i -o %A | head -n 1)");
    refused.says("gpu-missing on n1: step 0 was refused");
    lab.run("slurm-preflight why 999999")
        .exits(1)
        .says("squeue: ")
        .says("sacct: ");
}

#[test]
fn log_works_over_ssh_and_on_the_journal_as_documented() {
    let lab = Lab::take();
    lab.change(
        N1,
        "echo SlurmdSyslogDebug=info >> /etc/slurm/slurm.conf; systemctl restart slurmd",
        "cp /root/conf/slurm.conf /etc/slurm/; systemctl restart slurmd",
    );
    let job = lab
        .run("srun -w n1 --mem=32M /lab/hog 64")
        .between("in step ", ".")
        .to_owned();
    let recipe = include_str!("../../docs/admins.md")
        .lines()
        .find(|line| line.starts_with("journalctl "))
        .unwrap()
        .replace("4182", &job);
    let monotonic = recipe.replace("journalctl", "journalctl -o short-monotonic");
    for command in [
        recipe,
        monotonic,
        format!("true | slurm-preflight log --job {job}"),
    ] {
        lab.as_root("n1", &format!("journalctl --sync; {command}"))
            .says("FAIL oom-kill");
    }
}
