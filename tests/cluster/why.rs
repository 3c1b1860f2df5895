//! `why` with the default settings, on jobs that have really failed. `accounting.rs` asks the same of slurmdbd.

use crate::lab::{BOTH, Lab, N1, Run, STOP, has_accounting, release};
use std::process::Command;

const POOL: &str = r#"python3 -S -c "
import multiprocessing as mp
def work(size): return len(b'x' * size)
mp.get_context('fork').Pool(1).map(work, [200 << 20])""#;

/// The guests have no setquota. This is its system call, which gives alice 64 KiB and 3 files.
const SET_QUOTA: &str = r#"python3 -S -c "
import ctypes, struct, sys
limits = struct.pack('8QI4x', 64, 0, 0, 3, 0, 0, 0, 0, 5)
sys.exit(ctypes.CDLL(None).quotactl(ctypes.c_uint(0x800008 << 8), sys.argv[1].encode(), 1000, limits))" $(findmnt -no SOURCE /quota)"#;

pub struct Asker<'a> {
    pub lab: &'a Lab,
    /// Ask only when slurmctld has forgotten the job.
    pub waits_for_sacct: bool,
}

impl Asker<'_> {
    pub fn submit(&self, options: &str, script: &str) -> String {
        let script = shlex::try_quote(script).unwrap();
        let submit =
            format!("cd /tmp; sbatch --parsable -o alice.%x.%5j.out {options} --wrap {script}");
        self.lab.run(&submit).succeeds().text.trim().into()
    }

    pub fn why(&self, job: &str) -> Run {
        let states = if self.waits_for_sacct { "-t all" } else { "" };
        self.lab.run(&format!(
            "await '! squeue -h {states} | grep -q .'; slurm-preflight why {job}"
        ))
    }

    fn await_output(&self, job: &str, text: &str) {
        self.lab
            .run(&format!("await \"grep -qs '{text}' /tmp/alice.*{job}.*\""))
            .succeeds();
    }

    pub fn jobs_that_hang_after_a_fault(&self) {
        let pool = self.submit("-w n1 --mem=100M -t 9", POOL);
        let ranks = "srun -l -O sh -c '[ $SLURM_PROCID = 0 ] && exit 3; exec sleep 999'; true";
        let ranks = self.submit("-N2 -t 9 -e alice.%j.err", ranks);
        self.await_output(&pool, "keeps running");
        self.await_output(&ranks, "exit code 3");
        self.lab.admin(
            N1,
            &format!("for job in {pool} {ranks}; do scontrol update job=$job EndTime=now+5; done"),
        );
        self.why(&pool)
            .says("TIMEOUT")
            .says("cause: oom-kill on n1")
            .says(" hung, until its time limit")
            .says("(first try: --mem=200M)")
            .never_says("more time");
        self.why(&ranks)
            .says("rank 0 was the first")
            .says("--kill-on-bad-exit")
            .never_says("more time");
    }

    pub fn a_job_that_sbatch_rejects(&self) {
        self.lab
            .run("sbatch -J too-large --mem=100G --wrap true")
            .says("submission failed");
        let listed = self.why("| grep too-large | tail -n 1");
        let job = listed.says("Slurm rejected it").text.split(' ').next();
        self.why(job.unwrap())
            .says("(too-large): FAILED\n")
            .says("Slurm rejected it")
            .never_says("SIGHUP");
    }

    pub fn jobs_that_fail(&self) {
        // The jobs of earlier tests have all ended before this second.
        let began = self
            .lab
            .run("now=$(date +%s); await '[ $(date +%s) -gt $now ]'; date +%FT%T");
        // A crash is tied to the job by the pids that an inspection has seen.
        let script = format!("touch {STOP}.ready; /lab/crash null {STOP}; exit $?");
        let submit = format!("cd /tmp; sbatch --parsable -o alice.%j.out -w n1 --wrap '{script}'");
        let crash = self
            .lab
            .watch(N1, &submit)
            .succeeds()
            .text
            .trim()
            .to_owned();
        let farm = self.submit("-w n1 -N1 -n2 --mem-per-cpu=100M --array=3", "/lab/hog 300");
        let illegal = self.submit("-w n1", "exit 132");
        let plain = self.submit("-w n1", "exit 1");
        self.why(&farm)
            .says(&format!("step {farm}_3.batch"))
            .says("(first try: --mem-per-cpu=200M)");
        self.why(&crash).says("SIGSEGV").says("libc.so.6");
        self.why(&illegal)
            .says("SIGILL")
            .says(if self.waits_for_sacct {
                "shows that as 4"
            } else {
                "--constraint"
            });
        let path = format!("/tmp/alice.wrap.{plain:0>5}.out");
        self.why(&plain)
            .says("the program has printed nothing")
            .never_says("comment=");
        self.why(&format!("--since {}", began.text.trim()))
            .says_once("oom-kill")
            .says_once("SIGILL")
            .says(&format!("\n{plain} "));
        // Slurm itself takes a cluster's name only with slurmdbd.
        let cluster = if self.waits_for_sacct { "-M lab" } else { "" };
        let answer = self.why(&format!("{farm}_3 --format json {cluster}"));
        assert_eq!(answer.json()["jobs"][0]["cause"]["id"], "oom-kill");
        self.lab.admin(
            N1,
            &format!(
                "echo 'preflight: FAIL disk-full on n1: secret' > /tmp/alice.root
            chmod 600 /tmp/alice.root; ln -sf /tmp/alice.root {path}"
            ),
        );
        self.lab
            .as_root("n1", &format!("slurm-preflight why {plain}"))
            .says("Permission denied")
            .never_says("secret")
            .never_says("fix:");
        let through_a_link = "ln -sfn /tmp /tmp/alice.link; chown -h alice /tmp/alice.link
            slurm-preflight why --output /tmp/alice.link/alice.root";
        self.lab
            .as_root("n1", through_a_link)
            .says("Permission denied")
            .never_says("secret");
        self.why("0").exits(2);
    }

    pub fn a_bad_node(&self) {
        self.lab.small_shm(N1, "mode=755");
        let job = self.submit("-w n1", "touch /dev/shm/alice");
        self.why(&job)
            .says("cause: shm-unwritable on n1")
            .says("submit the job again with --exclude=n1");
        self.lab.mend();
    }

    pub fn a_second_run(&self) {
        let script = "[ -n \"$SLURM_RESTART_COUNT\" ] || { /lab/hog 100; sleep 999; }";
        // Each run's cause is then in AdminComment too, where the first one stays.
        self.lab.site_settings("comment=1");
        let completes = self.submit("-w n1 --mem=50M --open-mode=append", script);
        let crashes = self.submit("-w n1 --mem=50M", &format!("{script}; /lab/crash null"));
        for job in [&completes, &crashes] {
            self.await_output(job, "oom-kill");
            self.lab
                .run(&format!(
                    "await 'scontrol show job {job} | grep -q AdminComment'; scontrol requeue {job}"
                ))
                .succeeds();
        }
        self.lab.await_no_jobs();
        self.lab.mend();
        self.why(&completes)
            .says("COMPLETED")
            .never_says("cause:")
            .says("In run 1, it had oom-kill");
        self.why(&crashes)
            .says("SIGSEGV")
            .never_says("cause: oom-kill")
            .says("In run 1, it had oom-kill");
    }

    pub fn cancelled_jobs(&self) {
        let array = self.submit("--hold --array=1-5", "true");
        self.lab.admin(N1, &format!("scancel {array}"));
        let run = self.why(&array);
        run.says("5 tasks (1-5): it was cancelled before it started")
            .never_says("4294967294");
        if self.waits_for_sacct {
            run.says("by root");
        }
        self.why(&format!("'{array}_[1-3]'"))
            .says("3 tasks (1-3)")
            .says("--array=1-3");
    }
}

fn asker(lab: &Lab) -> Asker<'_> {
    Asker {
        lab,
        waits_for_sacct: false,
    }
}

#[test]
fn a_time_limit_after_a_fault_gets_that_fault() {
    asker(&Lab::take()).jobs_that_hang_after_a_fault();
}

#[test]
fn failures_get_the_cause_and_the_advice_of_their_output() {
    let lab = Lab::take();
    asker(&lab).a_job_that_sbatch_rejects();
    asker(&lab).jobs_that_fail();
    asker(&lab).a_bad_node();
}

#[test]
fn the_latest_run_counts_and_a_cancelled_array_is_one_entry() {
    let lab = Lab::take();
    asker(&lab).a_second_run();
    asker(&lab).cancelled_jobs();
}

#[test]
fn a_slow_epilog_does_not_hide_a_failure() {
    let lab = Lab::take();
    let epilog = "printf '#!/bin/sh\\ntouch /tmp/alice.epilog; until [ -e /tmp/alice.go ]; do sleep 0.2; done\\n'";
    lab.reconfigure(&format!(
        "{epilog} | install /dev/stdin /root/epilog; echo Epilog=/root/epilog >> slurm.conf"
    ));
    let job = asker(&lab).submit("-w n1", "exit 7");
    lab.run(&format!(
        "await '[ -e /tmp/alice.epilog ]'; slurm-preflight why {job}; touch /tmp/alice.go"
    ))
    .says("FAILED with exit code 7");
}

#[test]
fn a_report_has_a_line_of_fields_in_a_file_and_none_on_a_terminal() {
    let lab = Lab::take();
    for nodes in [1, 2] {
        let srun = format!("srun -N{nodes} --mem=32M /lab/hog 64");
        let in_a_pipe = lab.run(&srun);
        let fields = in_a_pipe
            .stdout
            .lines()
            .find(|line| line.contains("event="));
        let has_the_advice = fields.is_some_and(|line| {
            line.contains(" id=oom-kill ") && line.contains(" option=--mem next=67108864")
        });
        in_a_pipe.expect(has_the_advice, "a line of fields with the advice");
        let on_a_terminal = lab.in_terminal(&srun, "");
        on_a_terminal
            .says("FAIL oom-kill")
            .expect(!on_a_terminal.stdout.contains("event="), "no fields");
    }
}

#[test]
fn without_the_plugin_each_task_gets_its_own_error_and_the_options_that_mend_it() {
    let lab = Lab::take();
    lab.edit_line(BOTH, "/^optional/d");
    let script = "#!/bin/bash\n#SBATCH -w n1 --array=1-4%2 --mem=40M\n#SBATCH -e alice.%A_%a.err\ncase $SLURM_ARRAY_TASK_ID in
        1) no-such-tool; echo done ;;
        2) sort /tmp/alice.$1 ;;
        3) /lab/hog 60 ;;
        esac";
    let array = lab
        .run(&format!(
            "cd /tmp; echo '{script}' > alice.sh; sbatch --parsable -o alice.%j.out alice.sh table"
        ))
        .text
        .trim()
        .to_owned();
    let summary = asker(&lab).why(&array);
    summary
        .says("1 task (1): command-missing")
        .says(&format!(
            "alice.{array}_2.err:1: sort: cannot read: /tmp/alice.table"
        ))
        .says("1 task (3): oom-kill")
        .says("outputs read: 4 of 4")
        .says("--array=1-2%2")
        .says("--array=3%2 --mem=80M");
    // Only sacct knows the command line.
    if has_accounting() {
        let again = summary
            .text
            .lines()
            .find(|line| line.contains("sbatch --array=3"))
            .unwrap();
        let next = lab.run(again).succeeds().text.trim().to_owned();
        asker(&lab)
            .why(&next)
            .says("COMPLETED")
            .says("nothing is known to have gone wrong");
    }
}

#[test]
fn the_default_names_of_an_arrays_outputs_are_found() {
    let lab = Lab::take();
    let submit = "mkdir /tmp/alice.dir; cd /tmp/alice.dir; sbatch --parsable -w n1 --array=4-5 --wrap 'cat nothing'";
    let array = lab.run(submit).succeeds().text.trim().to_owned();
    asker(&lab)
        .why(&format!("{array}_4"))
        .says(&format!("slurm-{array}_4.out:1: cat: nothing"));
    if release() == "26.05" {
        let job = asker(&lab).submit("-w n1 -o alice.%S.log", "cat nothing");
        asker(&lab).why(&job).says(".log:1: cat: nothing");
    }
}

#[test]
fn an_output_that_a_later_job_has_overwritten_is_not_taken_for_the_earlier_ones() {
    let lab = Lab::take();
    let first = asker(&lab).submit("-w n1 -o alice.log", "cat first");
    asker(&lab).why(&first).says("alice.log:1: cat: first");
    let second = asker(&lab).submit("-w n1 -o alice.log", "cat second");
    asker(&lab).why(&second).says("alice.log:1: cat: second");
    asker(&lab)
        .why(&first)
        .says("other jobs have written to")
        .never_says("cat: second");
}

#[test]
fn a_job_that_cannot_start_gets_slurms_reason_and_a_fix_that_lets_it() {
    let lab = Lab::take();
    let failing = asker(&lab).submit("-w n1", "false");
    let dependent = asker(&lab).submit(&format!("-d afterok:{failing}"), "true");
    let held = asker(&lab).submit("--hold", "true");
    lab.change(
        N1,
        "scontrol update partition=gpu MaxTime=5",
        "scontrol update partition=gpu MaxTime=UNLIMITED",
    );
    let too_long = asker(&lab).submit("-p gpu -t 9", "true");
    for (job, reason) in [
        (dependent, "DependencyNeverSatisfied"),
        (held, "JobHeldUser"),
        (too_long, "PartitionTimeLimit"),
    ] {
        let answer = lab.run(&format!(
            "await '[ $(squeue -h -j {job} -o %r) = {reason} ]'; slurm-preflight why {job}"
        ));
        answer.says(reason).says("Waiting will not help");
        let fix = format!("scontrol {}", answer.between("`scontrol ", "`")).replace("=TIME", "=5");
        lab.run(&format!(
            "{fix} && await '[ $(squeue -h -t all -j {job} -o %T) = COMPLETED ]'"
        ))
        .succeeds();
    }
}

#[test]
fn a_full_quota_and_a_foreign_directory_are_named_although_the_job_could_print_nothing() {
    let lab = Lab::take();
    let disk = tempfile::NamedTempFile::new().unwrap();
    let mut format = Command::new("/sbin/mke2fs");
    format
        .args(["-qF", "-t", "ext4", "-O", "quota,^has_journal"])
        .arg(disk.path())
        .arg("2M");
    Run::of(&mut format, "mke2fs").succeeds();
    lab.copy(disk.path(), "n1", "/root/quota.disk");
    lab.change(
        N1,
        &format!("modprobe quota_v2; mkdir /quota; mount -o loop,usrquota /root/quota.disk /quota; chmod 777 /quota\n{SET_QUOTA}"),
        "umount /quota; rm -r /quota /root/quota.disk",
    );
    let ask = |output: &str| {
        asker(&lab).why(&asker(&lab).submit(&format!("-w n1 -o {output}"), "echo result"))
    };
    ask("/root/out")
        .says("cause: output-unwritable")
        .says("/root/out")
        .says("no permission");
    lab.run("head -c 1M /dev/zero > /quota/large")
        .says("quota exceeded");
    ask("/quota/first").says("cause: disk-full: your quota in /quota is full");
    lab.run("touch /quota/a /quota/b").says("quota exceeded");
    ask("/quota/second")
        .says("cause: output-unwritable")
        .says("your quota in /quota is full")
        .says("fix: remove files");
    lab.run("rm /quota/large /quota/first").succeeds();
    ask("/quota/third").says("COMPLETED");
}

#[test]
fn a_late_sbatch_line_is_told_before_the_start_and_moving_it_mends_the_job() {
    let lab = Lab::take();
    let submit = |script: &str| {
        let line = format!(
            "cd /tmp; printf '#!/bin/sh\n{script}\n' | sbatch --parsable -w n1 -o alice.%j.out"
        );
        lab.run(&line).succeeds().text.trim().to_owned()
    };
    let late = submit("#SBATCH --mem=40M\nset -e\n#SBATCH --mem=100M\n/lab/hog 60");
    asker(&lab)
        .why(&late)
        .says("cause: sbatch-ignored")
        .says("above line 3")
        .never_says("first try");
    lab.run(&format!("cat /tmp/alice.{late}.out"))
        .says_once("WARN sbatch-ignored on n1: the #SBATCH in line 4");
    let moved = submit(
        "#SBATCH --mem=40M\n#SBATCH --mem=100M\nset -e\n/lab/hog 60\ncat > /dev/null <<END\n#SBATCH --mem=9G\nEND",
    );
    asker(&lab)
        .why(&moved)
        .says("COMPLETED")
        .says("nothing is known");
    lab.run(&format!("cat /tmp/alice.{moved}.out"))
        .is_left_alone();
}

#[test]
fn mpirun_with_too_few_tasks_gets_its_message_and_the_option_that_mends_it() {
    let lab = Lab::take();
    let script = "mpirun.openmpi -np 2 true";
    let job = asker(&lab).submit("-w n1 -n1 -c2", script);
    asker(&lab)
        .why(&job)
        .says("There are not enough slots")
        .says("fix: set --ntasks");
    let job = asker(&lab).submit("-w n1 --ntasks=2", script);
    asker(&lab).why(&job).says("COMPLETED");
}
