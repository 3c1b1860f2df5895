//! `why` with the default settings, on jobs that have really failed. `accounting.rs` asks the same of slurmdbd.

use crate::lab::{Lab, N1, Run, STOP};

const POOL: &str = r#"python3 -S -c "
import multiprocessing as mp
def work(size): return len(b'x' * size)
mp.get_context('fork').Pool(1).map(work, [200 << 20])""#;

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

    pub fn jobs_that_fail(&self) {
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
            .says(&format!("read the end of {path}"))
            .never_says("comment=");
        self.why("")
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
            .says("--array=1-3 ");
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
    // So that the list has only this test's jobs.
    lab.admin(
        N1,
        "systemctl stop slurmctld; rm /var/lib/slurm/slurmctld/job_state*; systemctl start slurmctld",
    );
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
