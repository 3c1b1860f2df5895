//! `--oom-requeue`: a job that is killed runs again with more memory, or is told why not.

use crate::lab::{Lab, N1};

#[test]
fn a_script_an_array_and_a_step_on_two_nodes_grow_in_their_own_form() {
    let lab = Lab::take();
    let runs = lab.all(&[
        ("-w n1 --mem=64M --oom-requeue=1G", "/lab/hog 150"),
        ("-w n2 -c2 --mem-per-cpu=40M --oom-requeue=120M", "/lab/hog 90 | cat"),
        ("-w n2 -a 1-2 --mem=64M --oom-requeue=1G", "/lab/hog $((SLURM_ARRAY_TASK_ID * 45))"),
        ("-N2 --mem=64M --oom-requeue=1G", "srun /lab/hog 90"),
        ("-w n1 --gpus=1 --mem-per-gpu=64M --oom-requeue=1G --preflight-skip=gpu", "srun /lab/hog 90"),
    ]);
    runs[0]
        .says("COMPLETED 256M 2")
        .says_once("ran out of memory with --mem=128M")
        .says("next time, ask for --mem=");

    runs[1].says("COMPLETED 60M 1").says("with --mem-per-cpu=60M").says("hog survived");
    runs[2].says_times(2, "hog survived").says_once("this job was requeued");
    runs[3].says("COMPLETED 128M 1").says_times(2, "hog survived").says_once("memory: job");
    runs[4].says("with --mem-per-gpu=128M").says("hog survived");
    lab.log("n1").says("event=requeued level=fail id=oom-kill").says("event=usage");
}

/// The batch step sees no kill, so only mpirun's own end leaves the other node time for the requeue.
#[test]
fn a_kill_on_another_node_under_mpirun_is_requeued_too() {
    let lab = Lab::take();
    let mpirun =
        "mpirun.openmpi -n 2 --map-by node sh -c '[ $OMPI_COMM_WORLD_RANK = 0 ] || exec /lab/hog 150'";
    lab.all(&[("-N2 --mem=128M --oom-requeue=1G", mpirun)])[0].says("COMPLETED 256M 1").says("hog survived");
}

#[test]
fn a_job_that_depends_on_it_waits_and_an_inner_job_does_not_inherit_the_option() {
    let lab = Lab::take();
    let script = r#"[ -n "$SLURM_RESTART_COUNT" ] ||
        sbatch -Q -w n1 -d afterok:$SLURM_JOB_ID --mem=40M -o /tmp/alice.inner --wrap '/lab/hog 60'; /lab/hog 90"#;
    lab.all(&[("-w n1 --mem=64M --oom-requeue=1G", script)])[0].says("COMPLETED 128M 1");
    lab.run("cat /tmp/alice.inner").says("FAIL oom-kill").never_says("requeued");
}

#[test]
fn where_no_more_is_to_be_had_the_job_ends_and_says_why() {
    let lab = Lab::take();
    lab.change(
        N1,
        "scontrol update partition=gpu MaxMemPerNode=70",
        "scontrol update partition=gpu MaxMemPerNode=0",
    );
    let runs = lab.all(&[
        ("-w n1 --mem=64M --oom-requeue=100M", "/lab/hog 150"),
        ("-p gpu --mem=64M --oom-requeue=1G", "/lab/hog 150"),
        ("-p main --mem=200M --oom-requeue=1G", "srun --mem=40M /lab/hog 60"),
        ("--mem=64M --oom-requeue=1G", "scontrol update job=$SLURM_JOB_ID Requeue=0; /lab/hog 150"),
    ]);
    let reasons = [
        "it has 100 MiB on a node",
        "its partition, QOS or association allows no more",
        "srun's own --mem",
        "the job has --no-requeue",
    ];
    for (run, why) in runs.iter().zip(reasons) {
        run.says_once("FAIL oom-kill").says_once(&format!("was not requeued: {why}")).never_says("COMPLETED");
    }
}

#[test]
fn the_sites_job_submit_rules_hold_and_the_script_never_runs_twice_with_the_same_memory() {
    let lab = Lab::take();
    let rules = "function slurm_job_submit() return slurm.SUCCESS end
        function slurm_job_modify(change, job, partitions, uid)
            if uid == 0 or not change.min_mem_per_node then return slurm.SUCCESS end
            if job.name == 'job0' then return slurm.ERROR end
            change.min_mem_per_node = 64 return slurm.SUCCESS end";
    lab.change(N1, &format!("echo \"{rules}\" > /etc/slurm/job_submit.lua"), "rm /etc/slurm/job_submit.lua");
    lab.reconfigure("echo JobSubmitPlugins=lua >> slurm.conf");
    let runs = lab.all(&[("-w n1 --mem=64M --oom-requeue=1G", "/lab/hog 90"); 2]);
    runs[0].says("was not requeued: Slurm did not").says(" 64M 0");
    runs[1]
        .says("its script is not run again. Submit it with --mem=128M")
        .says("FAILED 64M 1")
        .never_says("hog pid");
}

#[test]
fn what_cannot_work_is_rejected_at_submission() {
    let lab = Lab::take();
    lab.run("printf '#!/bin/sh\\n#SBATCH --mem=2G --oom-requeue=1G\\n' > /tmp/alice.sh").succeeds();
    for (command, why) in [
        ("sbatch /tmp/alice.sh", "1 GiB must be larger than --mem=2G"),
        ("sbatch --mem=9M --no-requeue /tmp/alice.sh", "--no-requeue"),
        ("sbatch --oom-requeue=lots --wrap true", "'lots' is not a size"),
        ("salloc --oom-requeue=1G true", "only a batch job"),
        ("srun --oom-requeue=1G true", "only a batch job"),
    ] {
        lab.run(command).exits(2).says(why);
    }
    lab.run("sbatch --test-only --mem=99M /tmp/alice.sh --mem=4G").succeeds();

    lab.reconfigure("echo JobRequeue=0 >> slurm.conf");
    let run = lab.run("sbatch --mem=99M /tmp/alice.sh");
    let advised = run.exits(2).between("add ", ",");
    lab.all(&[(&format!("--mem=64M --oom-requeue=1G {advised}"), "/lab/hog 90")])[0].says("COMPLETED 128M 1");
    lab.run("sbatch --test-only --oom-requeue=9G -J /tmp/alice.sh --requ --wrap true").succeeds();
    lab.run(r"printf '#!/bin/sh\n#SBATCH --requeue\n' | sbatch --test-only --oom-requeue=9G").succeeds();
}

#[test]
fn it_grows_only_as_far_as_a_node_and_the_most_for_each_cpu_allow() {
    let lab = Lab::take();
    lab.change(
        N1,
        "scontrol update partition=gpu MaxMemPerCPU=50",
        "scontrol update partition=gpu MaxMemPerNode=0",
    );
    let runs = lab.all(&[
        ("-p gpu -w n1 --mem-per-cpu=40M --oom-requeue=1G", "/lab/hog 60"),
        (
            "-w n2 --mem=1400M --oom-requeue=9G",
            "[ $SLURM_MEM_PER_NODE = 2100 ] || { fallocate -l 1380M /dev/shm/alice; /lab/hog 40; }",
        ),
    ]);
    runs[0].says("allows no more memory").says(" 50M 1");
    runs[1].says("COMPLETED 2100M 1");
}
