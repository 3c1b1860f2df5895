//! A job that meets a bad node moves on, and nothing loops or stays pending.

use crate::health_check::recipe;
use crate::lab::{BOTH, Lab, N1, N2, Run};

const BREAK: &str = "chmod 600 /dev/infiniband/uverbs0";
const MEND: &str = "chmod 666 /dev/infiniband/uverbs0";
/// The script itself is healthy, and its step needs the device.
const STEP: &str = "srun --preflight --preflight-require=rdma";

/// Submits each of `jobs`, and waits until the queue is empty. Says how each ended, and then all output.
fn run_all(lab: &Lab, jobs: &[String]) -> Run {
    let submit: String = jobs
        .iter()
        .map(|job| format!("ids+=$(sbatch --parsable -o /tmp/alice.%j.out {job}),\n"))
        .collect();
    let await_no_jobs = include_str!("../lab/await-no-jobs.sh");
    let mut run = lab.run(&format!(
        "{submit} {await_no_jobs}
        squeue -h -t all -j ${{ids%,}} -O 'State:0 ,NodeList:0 ,RestartCnt:0 ,admin_comment:0 ,comment:0'"
    ));
    for node in BOTH {
        run.text += &lab
            .as_root(
                node,
                "cat /tmp/alice.*.out 2>/dev/null | sed s/^/$HOSTNAME:/; rm -f /tmp/alice.*.out",
            )
            .text;
    }
    run
}

#[test]
fn queued_jobs_and_array_tasks_all_run_elsewhere() {
    let lab = Lab::take();
    lab.change(N1, BREAK, MEND);
    let script = format!("--wrap '{STEP} --preflight-requeue echo ran; true'");
    let mut jobs = vec![script.clone(); 7];
    jobs.push(format!("--array=1-3 {script}"));
    let run = run_all(&lab, &jobs);
    run.says_times(10, "COMPLETED n2 ")
        .says_times(10, "n2:ran\n")
        .never_says("n2 2 ")
        .never_says("n1:ran");
    let requeued = run
        .text
        .matches("COMPLETED n2 1 (null) preflight: event=requeued id=rdma-denied owner=node step=0 node=n1")
        .count();
    run.expect(requeued >= 2, "some to have been requeued")
        .says_times(
            requeued,
            "n2:preflight: this job was requeued (try 1), because n1 had",
        );
    run.says_times(
        requeued,
        "is requeued, to run without n1. Slurm lets it start again in 2 min",
    );
    lab.log("n1").says_times(requeued, "event=requeued");
}

#[test]
fn the_output_from_before_a_refused_srun_is_kept() {
    let lab = Lab::take();
    lab.change(N1, BREAK, MEND);
    // The guests share no disk, so n2 gets a copy of what the first run has written.
    lab.admin(
        N2,
        "echo 'from the first run' | install -o alice -m 644 /dev/stdin /tmp/alice.kept",
    );
    let script = format!("{STEP} --preflight-requeue echo ran");
    run_all(&lab, &[format!("-o /tmp/alice.kept --wrap '{script}'")]).says("COMPLETED n2 1 ");
    lab.as_root("n2", "cat /tmp/alice.kept")
        .says("from the first run\n")
        .says("\nran\n");
}

#[test]
fn under_the_sites_setting_a_script_moves_on_before_it_starts() {
    let lab = Lab::take();
    lab.site_settings("default=strict require=rdma requeue=2");
    lab.change(N1, BREAK, MEND);
    run_all(&lab, &["--wrap 'echo ran'".into()])
        .says("COMPLETED n2 1 ")
        .says("n2:ran")
        .never_says("n1:ran");
    // A script that cannot move runs, as it does without the setting.
    lab.sbatch("--no-requeue", "echo ran")
        .succeeds()
        .says("was not requeued: the job has --no-requeue")
        .says("ran\n");
}

#[test]
fn a_requeue_has_the_owners_rights_and_writes_admin_comment_only_if_asked() {
    let lab = Lab::take();
    let rules = "function note(what, uid) slurm.log_info('%s by uid %d', what, uid) return slurm.SUCCESS end
        function slurm_job_submit(job, partitions, uid) return note('submitted', uid) end
        function slurm_job_modify(change, job, partitions, uid) return note(change.begin_time > 0 and 'hurried' or 'modified', uid) end";
    lab.job_submit(rules, "");
    lab.change(
        N1,
        &format!(": > /var/log/slurm/slurmctld.log; {BREAK}"),
        MEND,
    );
    let job = format!("--comment=mine --wrap '{STEP} --preflight-requeue true'");
    run_all(&lab, std::slice::from_ref(&job))
        .says("COMPLETED n2 1 (null) mine; preflight: event=requeued id=rdma-denied")
        .says("n2:preflight: this job was requeued (try 1)");
    lab.as_root("n1", "cat /var/log/slurm/slurmctld.log")
        .says_times(2, "submitted by uid 1000")
        // These are the rehearsal, the note and the change.
        .says_times(3, "modified by uid 1000")
        .never_says("by uid 0\n");
    lab.site_settings("comment=1");
    run_all(&lab, &[job]).says("COMPLETED n2 1 preflight: event=requeued id=rdma-denied");
}

#[test]
fn a_job_that_would_gain_nothing_is_refused_and_told_why() {
    let lab = Lab::take();
    lab.site_settings("requeue=1");
    lab.change(N1, BREAK, MEND);
    let step = format!("{STEP} true");
    for (options, script, why) in [
        (
            "-w n1",
            step.clone(),
            "its --nodelist names a node that is at fault",
        ),
        (
            "-N2",
            step.clone(),
            "too few of the other nodes could run it",
        ),
        (
            "-N2 -n2 --gpus-per-task=1 --preflight-skip=gpu",
            step.clone(),
            "too few of the other nodes could run it",
        ),
        (
            "",
            format!("srun true; {step}"),
            "its script may have done real work",
        ),
        (
            "--preflight-requeue",
            step.replace("rdma", "rdma,gpus=9"),
            "a fault may come from the job or the site",
        ),
    ] {
        lab.sbatch(options, &script)
            .exits(78)
            .says_once(&format!("was not requeued: {why}"));
    }
    lab.sbatch("-w n1 --preflight-require=rdma --preflight-requeue", "true")
        .succeeds()
        .says_once("was not requeued: --preflight-requeue acts only with --preflight=strict");
    lab.run(&format!("salloc -Q {step}"))
        .exits(78)
        .says("only a batch job can be requeued");
}

#[test]
fn with_every_node_bad_nothing_loops() {
    let lab = Lab::take();
    lab.change(BOTH, BREAK, MEND);
    let step = format!("{STEP} --preflight-requeue true");
    lab.sbatch("-N2", &step)
        .exits(78)
        .says_once("was not requeued: all nodes of the step have the fault");
    run_all(&lab, &[format!("--wrap '{step}'")])
        .says("FAILED n2 1 ")
        .says("was not requeued: too few of the other nodes");
}

#[test]
fn the_health_check_runs_at_once_outside_the_job_and_its_recipe_resumes_only_its_own_drain() {
    let lab = Lab::take();
    let program = "/usr/local/sbin/preflight-health";
    let note = "(readlink /proc/self/ns/mnt /proc/1/ns/mnt | uniq | wc -l; cat /proc/self/cgroup; id -u; umask; tr '\\0' ' ' < /proc/$$/environ; echo; cat /dev/nvidia1 2>&1) >> /tmp/alice.health";
    let text = recipe("### HealthCheckProgram").replacen(
        '\n',
        &format!("\n[ ! -e /tmp/alice.armed ] || {note}\n"),
        1,
    );
    lab.change(
        BOTH,
        &format!("install /dev/stdin {program} <<'END'\n{text}END"),
        &format!("rm -f {program}"),
    );
    lab.reconfigure(&format!("printf 'HealthCheckProgram={program}\\nHealthCheckInterval=36000\\nHealthCheckNodeState=MIXED\\n' >> slurm.conf"));
    lab.site_settings("health_check=1");
    lab.change(
        N1,
        &format!("await '! pgrep -f {program}$'; touch /tmp/alice.armed"),
        "true",
    );
    // With IgnoreSystemd=yes, the first process there can be another job's, with mounts of its own.
    lab.change(
        N1,
        "system=$(echo /sys/fs/cgroup/system.slice/*slurmstepd.scope/system); first=$(cat $system/cgroup.procs)
        unshare -m sleep infinity &>/dev/null & echo $! | tee /root/stranger > $system/cgroup.procs
        mkdir $system/../aside; for pid in $first; do echo $pid > $system/../aside/cgroup.procs; echo $pid > $system/cgroup.procs; done
        rmdir $system/../aside; [ $(head -n 1 $system/cgroup.procs) = $! ]",
        "kill $(cat /root/stranger)",
    );
    lab.change(N1, BREAK, MEND);
    lab.run(&format!(
        "umask 0; salloc -Q -w n1 sh -c '{STEP} true; {STEP} true'"
    ))
    .says_times(2, "was not started");
    let drained =
        lab.run("await 'sinfo -hR | grep -q .'; sinfo -hR -o '%N %200E'; cat /tmp/alice.health");
    lab.mend();
    let run_it = format!("SLURMD_NODENAME=n1 {program}; sinfo -hN -n n1 -p main -o %t");
    let resumed = lab.as_root("n1", &run_it);
    let left = lab.as_root("n1", &format!("scontrol update nodename=n1 state=drain reason=fan; {run_it}; scontrol update nodename=n1 state=resume"));
    drained
        .says("n1 preflight: FAIL rdma-denied")
        .says("\n1\n0::/")
        .says_once("slurmstepd.scope/system\n0\n0022\nSLURMD_NODENAME=n1 \n")
        // The job's device filter would say "not permitted" before the missing driver is noticed.
        .says("/dev/nvidia1: No such device");
    resumed.never_says("dr");
    left.says("drain");
    lab.run("ls /run").never_says("preflight");
}
