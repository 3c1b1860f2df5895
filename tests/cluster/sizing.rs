//! `slurm-preflight usage` on real jobs. Each request that it gives is tested by following it.

use crate::lab::{BOTH, Lab, N1, Run, STOP, has_accounting};

/// Slurm records no memory and no CPU time unless a site asks for that.
fn gather_usage(lab: &Lab) {
    lab.reconfigure("printf '%s\\n' JobAcctGatherType=jobacct_gather/cgroup JobAcctGatherFrequency=1 >> slurm.conf");
}

/// The guests share no disk, so a job whose output is to be read runs on the login node.
fn submit(lab: &Lab, options: &str, script: &str) -> String {
    let script = shlex::try_quote(script).unwrap();
    let line = format!("cd /tmp; sbatch --parsable -o alice.%j.out {options} --wrap {script}");
    lab.run(&line).succeeds().text.trim().into()
}

/// Waits until slurmdbd, too, has heard of the end of every step.
fn usage_after_the_end(lab: &Lab, job: &str) -> Run {
    lab.run(&format!(
        "await '! squeue -h | grep -q .'; await '! sacct -nj {job} -o State | grep -qE \"RUNNING|PENDING\"'
        slurm-preflight usage {job}"
    ))
}

#[test]
fn an_array_of_fifty_is_sized_with_one_command_and_completes_with_that_line() {
    let lab = Lab::take();
    if !has_accounting() {
        return;
    }
    gather_usage(&lab);
    lab.edit_line(BOTH, "/^optional/d");
    // Touching a page is slow under emulation, so most tasks are small.
    let script = "/lab/hog $((20 + SLURM_ARRAY_TASK_ID ** 6 * 480 / 50 ** 6))";
    let script = &format!("bash -c '{script}'");
    let array = submit(&lab, "--array=1-50 --mem=1200M -t 60", script);
    let usage = usage_after_the_end(&lab, &array);
    usage
        .says("50 tasks completed")
        .says("Slurm's figure")
        .says_once("#SBATCH");
    let mib: u32 = usage.between("--mem=", "M").parse().unwrap();
    usage.expect((600..=700).contains(&mib), "500 MiB and the margin");

    let again = submit(
        &lab,
        &format!("--array=1-50 {}", usage.between("#SBATCH", "\n")),
        script,
    );
    usage_after_the_end(&lab, &again)
        .says("50 tasks completed")
        .says("The request is about right");
}

#[test]
fn slurms_record_alone_tells_memory_time_and_cpus_and_a_running_job_shows_its_use() {
    let lab = Lab::take();
    if !has_accounting() {
        return;
    }
    gather_usage(&lab);
    lab.edit_line(BOTH, "/^optional/d");
    let script = format!("HOLD=999 /lab/hog 55 & until [ -e {STOP} ]; do sleep 2; done; kill $!");
    let job = submit(&lab, "-w n1 -J alice.serial -c2 --mem=2G -t60", &script);
    let has_run_for_long = format!("[ $(sacct -nXj {job} -o ElapsedRaw) -ge 20 ] 2>/dev/null");
    let running = lab.run(&format!(
        "await '{has_run_for_long}'; slurm-preflight usage {job}; touch {STOP}"
    ));
    running.says("so far").never_says("#SBATCH");
    let mib: f64 = running.between("2 GiB", "MiB").trim().parse().unwrap();
    running.expect((55.0..90.0).contains(&mib), "the memory that it holds");

    let usage = usage_after_the_end(&lab, &job);
    usage
        .says("--time=5:00 --cpus-per-task=1")
        .never_says("\x1b")
        .expect(usage.text.is_ascii(), "plain ASCII");
    let next = usage.between("#SBATCH ", "\n");
    lab.run("slurm-preflight usage --since 1h | grep alice.serial")
        .says(next);
    lab.sbatch(&format!("-w n1 {next}"), "/lab/hog 55")
        .succeeds();
}

#[test]
fn the_pending_tasks_of_an_array_are_resized_from_the_plugins_measurement() {
    let lab = Lab::take();
    let script = "/lab/hog 60; echo got $SLURM_MEM_PER_CPU";
    let array = submit(
        &lab,
        "-w n1 --hold --array=1-4 --mem-per-cpu=1G -t 60 --preflight-usage",
        script,
    );
    let usage = lab.run(&format!(
        "scontrol release {array}_1; await '[ $(squeue -h -t all -j {array}_1 -o %T) = COMPLETED ]'; slurm-preflight usage {array}"
    ));
    usage
        .says("1 task completed, 3 pending")
        .never_says("Slurm's figure");
    let mib = usage.between("--mem-per-cpu=", "M");
    usage.expect(
        (80..=128).contains(&mib.parse().unwrap()),
        "60 MiB and the margin",
    );
    let update = usage.between("pending:\n", "\n");
    lab.run(&format!("{update} && slurm-preflight usage {array}"))
        .says("3 pending")
        .never_says("scontrol");
    lab.run(&format!(
        "scontrol release {array}_[2-4] && await '! squeue -h | grep -q .'; cat /tmp/alice.*.out"
    ))
    .says_times(3, &format!("got {mib}\n"))
    .says_times(4, "hog survived");
}

#[test]
fn cpu_time_tells_a_job_that_waited_until_its_time_limit_from_one_that_worked() {
    let lab = Lab::take();
    if !has_accounting() {
        return;
    }
    gather_usage(&lab);
    let waiting = submit(&lab, "-w n1 -t 9", "echo connecting; sleep 999");
    let busy = submit(&lab, "-w n1 -t 9", "while :; do :; done");
    let has_run_for_long = format!("[ $(sacct -nXj {busy} -o ElapsedRaw) -ge 20 ] 2>/dev/null");
    lab.admin(
        N1,
        &format!("await '{has_run_for_long}'; for job in {waiting} {busy}; do scontrol update job=$job EndTime=now+2; done"),
    );
    usage_after_the_end(&lab, &waiting)
        .says("timed out")
        .never_says("#SBATCH");
    usage_after_the_end(&lab, &busy).says("timed out");
    lab.run(&format!("slurm-preflight why {waiting}"))
        .says("while it was waiting")
        .says(":1: connecting")
        .never_says("--time");
    lab.run(&format!("slurm-preflight why {busy}"))
        .says("it was working")
        .says("first try: --time=");
}
