//! What slurmdbd adds: its records, and its limits. Only the main cluster has it.

use crate::lab::{Lab, N1, Run, has_accounting};
use crate::why::Asker;
use std::process::Command;

#[test]
fn a_job_that_slurmctld_has_forgotten_is_explained_from_sacct() {
    let lab = Lab::take();
    if !has_accounting() {
        return;
    }
    lab.reconfigure("echo MinJobAge=2 >> slurm.conf");
    let asker = Asker {
        lab: &lab,
        waits_for_sacct: true,
    };
    asker.a_job_that_sbatch_rejects();
    asker.jobs_that_fail();
    asker.jobs_that_hang_after_a_fault();
    asker.a_bad_node();
    asker.a_second_run();
    asker.cancelled_jobs();

    // With the output gone, sacct still knows the steps, and the comment has the figures.
    lab.site_settings("comment=1");
    let job = asker.submit(
        "-o /dev/null",
        "srun true; srun --mem=64M /lab/hog 100; true",
    );
    asker
        .why(&job)
        .says("oom-kill")
        .says(&format!("step {job}.1: OUT_OF_MEMORY"));
    asker.why(&format!("{job}.1")).says("first try: --mem=128M");
    asker
        .why(&format!("{job}.0"))
        .says("COMPLETED")
        .never_says("oom-kill");
    asker
        .why("999999")
        .exits(1)
        .says("sacct: it has no such job");
    lab.mend();
}

#[test]
fn a_requeue_stays_within_the_limits_of_the_qos_and_the_association() {
    let lab = Lab::take();
    if !has_accounting() {
        return;
    }
    lab.change(
        N1,
        "sacctmgr -i add qos node MaxTRESPerNode=mem=100; sacctmgr -i add qos deny MaxTRESPerUser=mem=90 Flags=DenyOnLimit
        sacctmgr -i add qos bill MaxTRESPerJob=billing=70; sacctmgr -i add qos billdeny MaxTRESPerJob=billing=70 Flags=DenyOnLimit
        sacctmgr -i add account faculty GrpTRES=mem=80; sacctmgr -i add account below parent=faculty
        sacctmgr -i add account small MaxTRESPerJob=mem=110
        sacctmgr -i add user alice account=small,below; sacctmgr -i modify user alice set qos=normal,node,deny,bill,billdeny
        scontrol update partition=gpu TRESBillingWeights=Mem=1M",
        "scontrol update partition=gpu TRESBillingWeights=",
    );
    let at_the_limit = "was not requeued: its partition, QOS or association allows no more";
    let cases = [
        ("-w n1 -q node", at_the_limit, " 100M 1"),
        ("-w n1 -q deny", at_the_limit, " 90M 1"),
        ("-w n1 -A small", at_the_limit, " 110M 1"),
        ("-w n2 -A below", at_the_limit, " 80M 1"),
        ("-w n2 -p gpu -q bill", at_the_limit, " 68M 1"),
        (
            "-w n2 -p gpu -q billdeny",
            "was not requeued: Slurm would not accept --mem=80M",
            " 64M 0",
        ),
    ];
    let options = cases.map(|(limited, ..)| format!("{limited} --mem=64M --oom-requeue=1G"));
    let runs = lab.all(
        &options
            .each_ref()
            .map(|options| (options.as_str(), "/lab/hog 200")),
    );
    for (run, (_, reason, last_state)) in runs.iter().zip(cases) {
        run.says_once(reason)
            .says(last_state)
            .never_says("first try");
    }
}

/// sreport leaves out a run that became eligible after its start.
#[test]
fn a_requeued_run_keeps_the_times_that_scontrol_requeue_would_leave_it() {
    let lab = Lab::take();
    if !has_accounting() {
        return;
    }
    lab.change(
        N1,
        "chmod 600 /dev/infiniband/uverbs0",
        "chmod 666 /dev/infiniband/uverbs0",
    );
    let by_hand =
        "[ -n \"$SLURM_RESTART_COUNT\" ] || { scontrol requeue $SLURM_JOB_ID; sleep 999; }";
    let first_id: u32 = lab
        .run("sbatch --parsable -H --wrap true; scancel --me")
        .text
        .trim()
        .parse()
        .unwrap();
    let runs = lab.all(&[
        (
            "--preflight --preflight-require=rdma --preflight-requeue",
            "true",
        ),
        ("-w n2 --mem=64M --oom-requeue=1G", "/lab/hog 90"),
        ("-w n2", by_hand),
    ]);
    runs.iter()
        .for_each(|run| _ = run.says("COMPLETED").says(" 1\n"));
    let requeued = lab.run(&format!(
        "SLURM_TIME_FORMAT=%s sacct -DXnP -o JobID,State,Eligible,Start,End | awk -F'|' '$1 > {first_id} && /REQUEUED/'"
    ));
    for row in requeued.says_times(3, "REQUEUED").text.lines() {
        let times: Vec<u64> = row
            .split('|')
            .skip(2)
            .map(|time| time.parse().unwrap_or(u64::MAX))
            .collect();
        requeued.expect(
            times.is_sorted(),
            "that each run was eligible, started and ended in that order",
        );
    }
}

const SNAKEFILE: &str = r#"rule big:
    output: "done"
    retries: 1
    resources: mem_mb=lambda wildcards, attempt: 500 * attempt, runtime=30, slurm_partition="gpu"
    shell: "/lab/hog 550 && touch done"
"#;

#[test]
#[ignore = "installs Snakemake, and takes many minutes: make test-snakemake"]
fn snakemake_keeps_our_report_in_its_log_and_its_own_retry_works() {
    let lab = Lab::take();
    let archive = Run::of(&mut Command::new("tests/lab/snakemake.sh"), "snakemake.sh");
    lab.copy(
        archive.succeeds().stdout.trim().as_ref(),
        "n1",
        "/root/snakemake.tar",
    );
    // The guests share no disk.
    lab.admin(
        N1,
        "tar -x -C /opt -f /root/snakemake.tar; scontrol update partition=gpu nodes=n1",
    );
    lab.run(&format!(
        "mkdir /tmp/alice.flow; cd /tmp/alice.flow; echo '{SNAKEFILE}' > Snakefile
        PYTHONPATH=/opt/snakemake setsid sh -c 'python3 -m snakemake --executor slurm -j1 --slurm-no-account \
            --slurm-init-seconds-before-status-checks=5; echo ended with $?' &> out < /dev/null &"
    ))
    .succeeds();
    // Under emulation it takes longer than one command may.
    let wait = || {
        lab.run("cd /tmp/alice.flow; await 'grep -q \"^ended with\" out || [ $SECONDS -gt 200 ]'; cat out")
    };
    let run = (0..5)
        .map(|_| wait())
        .find(|run| run.text.contains("ended with"))
        .unwrap_or_else(wait);
    run.says("Trying to restart job").says("ended with 0");
    let log = format!(
        "/tmp/alice.flow/.snakemake{}",
        run.between("/.snakemake", ".log")
    );
    lab.run(&format!("cat {log}.log"))
        .says("FAIL oom-kill")
        .says("killed: hog")
        .never_says("WARN");
}
