//! `--oom-requeue`: a job that is killed runs again with more memory, or is told why not.

use crate::lab::{Lab, N1};

#[test]
fn a_script_an_array_and_a_step_on_two_nodes_grow_in_their_own_form() {
    let lab = Lab::take();
    let runs = lab.all(&[
        ("-w n1 --mem=64M --oom-requeue=1G", "/lab/hog 150"),
        (
            "-w n2 -c2 --mem-per-cpu=40M --oom-requeue=120M",
            "/lab/hog 90 | cat",
        ),
        (
            "-w n2 -a 1-2 --mem=64M --oom-requeue=1G",
            "/lab/hog $((SLURM_ARRAY_TASK_ID * 45))",
        ),
        ("-N2 --mem=64M --oom-requeue=1G", "srun /lab/hog 90"),
        (
            "-w n1 --gpus=1 --mem-per-gpu=64M --oom-requeue=1G --preflight-skip=gpu",
            "srun /lab/hog 90",
        ),
    ]);
    runs[0]
        .says("COMPLETED 256M 2")
        .says_once("ran out of memory with --mem=128M")
        .says("next time, ask for --mem=");
    runs[0]
        .says_times(2, "FAIL oom-kill")
        .says_once("is requeued with --mem=256M")
        .never_says("fix:");
    runs[1]
        .says("COMPLETED 60M 1")
        .says("with --mem-per-cpu=60M")
        .says("hog survived");
    runs[2]
        .says_times(2, "hog survived")
        .says_once("this job was requeued");
    runs[3]
        .says("COMPLETED 128M 1")
        .says_times(2, "hog survived")
        .says_once("memory: job")
        .says("FAIL oom-kill");
    runs[4].says("with --mem-per-gpu=128M").says("hog survived");
    lab.log("n1")
        .says("event=requeued level=fail id=oom-kill")
        .says("event=usage");
}

#[test]
fn the_output_of_the_killed_run_is_kept_unless_the_user_has_chosen_an_open_mode() {
    let lab = Lab::take();
    lab.run(
        r#"cd /tmp; echo 'from an earlier job' | tee alice.kept alice.typed > alice.scripted
        script='echo run ${SLURM_RESTART_COUNT:-0}; srun -o alice.step.$SLURM_JOB_NAME echo step; /lab/hog 90 || sleep 999'
        options='-Q -w n1 --mem=64M --oom-requeue=1G'
        sbatch $options -J kept -o alice.kept --wrap "$script"
        sbatch $options -o alice.typed --open-mode=truncate --wrap "$script"
        printf '#!/bin/sh\n#SBATCH --open-mode=truncate\n%s\n' "$script" | sbatch $options -o alice.scripted"#,
    )
    .succeeds();
    lab.await_no_jobs();
    lab.run("cat /tmp/alice.kept")
        .says("run 0\n")
        .says_once("FAIL oom-kill")
        .says_once("is requeued with --mem=128M. Slurm lets it start again in 2 min")
        .says("run 1\n")
        .never_says("earlier job")
        .never_says("keeps running")
        .never_says("fix:");
    lab.run("cat /tmp/alice.step.kept").says_times(2, "step");
    lab.run("cat /tmp/alice.step.wrap").says_once("step");
    lab.run("cat /tmp/alice.typed /tmp/alice.scripted")
        .says_times(2, "run 1\n")
        .never_says("run 0");
}

/// Older releases of sbatch drop the variables that carry the options.
#[test]
fn the_options_work_under_export() {
    let lab = Lab::take();
    let runs = lab.all(&[
        (
            "-w n1 --mem=64M --oom-requeue=1G --export=NONE",
            "/lab/hog 90",
        ),
        (
            "-w n2 --mem=200M --preflight-usage --export=A=1",
            "/lab/hog 20",
        ),
    ]);
    runs[0].says("COMPLETED 128M 1");
    runs[1].says("memory: job");
}

#[test]
fn an_option_that_cannot_act_says_so_once() {
    let lab = Lab::take();
    let options = "-w n2 --mem=64M --oom-requeue=1G --export=ALL,PREFLIGHT_FAULT=old-kernel";
    lab.all(&[(options, "srun true")])[0].says_once("--oom-requeue has no effect");
}

#[test]
fn it_grows_in_the_users_own_form_as_far_as_any_of_its_partitions_and_nodes_allow() {
    let lab = Lab::take();
    // n1 has two threads on one core. n2 has more memory, and only one CPU.
    lab.reconfigure(
        "sed -i '/^NodeName/d; /^PartitionName=gpu/d' slurm.conf; cat >> slurm.conf <<END
NodeName=n1 Sockets=1 CoresPerSocket=1 ThreadsPerCore=2 RealMemory=400 Gres=gpu:2,nic:1
NodeName=n2 Sockets=1 CoresPerSocket=1 ThreadsPerCore=1 RealMemory=2600 Gres=gpu:2,nic:1
PartitionName=gpu Nodes=n2 DefMemPerGPU=48
PartitionName=small Nodes=n2 MaxMemPerNode=70 PriorityTier=9
END",
    );
    let gpu = "-p gpu --gpus=1 --preflight-skip=gpu";
    let runs = lab.all(&[
        (
            "-p small,main -w n2 --mem=64M --oom-requeue=1G",
            "/lab/hog 90",
        ),
        (
            "-w n1 --threads-per-core=1 --mem-per-cpu=64M --oom-requeue=128M",
            "/lab/hog 90",
        ),
        (&format!("{gpu} --mem=64M --oom-requeue=1G"), "/lab/hog 90"),
        (&format!("{gpu} --oom-requeue=1G"), "/lab/hog 60"),
        ("-c2 --mem=360M --oom-requeue=1G", "/lab/hog 400"),
    ]);
    runs[0]
        .says("COMPLETED 128M 1")
        .never_says("could not be changed");
    runs[1].says("with --mem-per-cpu=128M").says("hog survived");
    runs[2]
        .says("from its first line, with --mem=128M")
        .says("of its 128 MiB");
    runs[3].says("with --mem-per-gpu=96M").says("hog survived");
    runs[4]
        .says("was not requeued: no node that it may use has room")
        .says(" 360M 0");
}

#[test]
fn a_job_that_depends_on_it_waits_and_an_inner_job_does_not_inherit_the_option() {
    let lab = Lab::take();
    let script = r#"[ -n "$SLURM_RESTART_COUNT" ] ||
        sbatch -Q -w n1 -d afterok:$SLURM_JOB_ID --mem=40M -o /tmp/alice.inner --wrap '/lab/hog 60'; /lab/hog 90"#;
    lab.all(&[("-w n1 --mem=64M --oom-requeue=1G", script)])[0].says("COMPLETED 128M 1");
    lab.run("cat /tmp/alice.inner")
        .says("FAIL oom-kill")
        .never_says("requeued");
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
        (
            "-p main --mem=200M --oom-requeue=1G",
            "srun --mem=40M /lab/hog 60",
        ),
        (
            "--mem=64M --oom-requeue=1G",
            "scontrol update job=$SLURM_JOB_ID Requeue=0; /lab/hog 150",
        ),
        (
            &format!("--mem=64M --oom-requeue=1G --comment={}", "x".repeat(950)),
            "/lab/hog 150",
        ),
    ]);
    let reasons = [
        "it has 100 MiB on a node",
        "its partition, QOS or association allows no more",
        "srun's own --mem",
        "the job has --no-requeue",
        "its --comment leaves no room",
    ];
    for (run, why) in runs.iter().zip(reasons) {
        run.says_once("fix: ")
            .says_once(&format!("was not requeued: {why}"))
            .never_says("COMPLETED");
    }
    runs[1].never_says("first try");
    let advised = format!(
        "-w n1 --mem=64M --oom-requeue=100M {}",
        runs[0].between("(first try: ", ")")
    );
    lab.all(&[(&advised, "/lab/hog 150")])[0]
        .says("COMPLETED")
        .is_left_alone();
}

#[test]
fn the_sites_job_submit_rules_hold_and_the_script_never_runs_twice_with_the_same_memory() {
    let lab = Lab::take();
    let rules = "function slurm_job_submit(job)
            local mib = job.min_mem_per_node or 0
            if not job.script then return slurm.ERROR end
            if job.name == 'job2' and mib > 100 then return slurm.ERROR end
            if job.name == 'job3' and mib > 100 then job.min_mem_per_node = 100 end
            return slurm.SUCCESS end
        function slurm_job_modify(change, job, partitions, uid)
            if uid == 0 or not change.min_mem_per_node then return slurm.SUCCESS end
            if job.name == 'job0' then return slurm.ERROR end
            if job.name == 'job1' then change.min_mem_per_node = 64 end
            return slurm.SUCCESS end";
    lab.job_submit(rules, "");
    let runs = lab.all(&[("-w n1 --mem=64M --oom-requeue=1G", "/lab/hog 110"); 4]);
    runs[0]
        .says("was not requeued: Slurm did not allow it")
        .says(" 64M 0");
    runs[1]
        .says("its script is not run again. Submit it with --mem=128M")
        .says("FAILED 64M 1")
        .says_once("hog pid");
    runs[2]
        .says("was not requeued: Slurm would not accept --mem=120M")
        .says(" 96M 1")
        .never_says("first try");
    runs[3]
        .says("was not requeued: the site changes the memory")
        .says(" 64M 0");
}

#[test]
fn what_cannot_work_is_rejected_at_submission() {
    let lab = Lab::take();
    lab.run("printf '#!/bin/sh\\n#SBATCH --mem=2G --oom-requeue=1G\\n' > /tmp/alice.sh")
        .succeeds();
    for (command, why) in [
        ("sbatch /tmp/alice.sh", "1 GiB must be larger than --mem=2G"),
        ("sbatch --mem=9M --no-requeue /tmp/alice.sh", "--no-requeue"),
        (
            "sbatch --oom-requeue=lots --wrap true",
            "'lots' is not a size",
        ),
        ("salloc --oom-requeue=1G true", "only a batch job"),
        ("srun --oom-requeue=1G true", "only a batch job"),
    ] {
        lab.run(command).exits(2).says(why);
    }
    lab.run("sbatch --test-only --mem=99M /tmp/alice.sh --mem=4G")
        .succeeds();

    lab.reconfigure("echo JobRequeue=0 >> slurm.conf");
    let run = lab.run("sbatch --mem=99M /tmp/alice.sh");
    let advised = run.exits(2).between("add ", ",");
    lab.all(&[(
        &format!("--mem=64M --oom-requeue=1G {advised}"),
        "/lab/hog 90",
    )])[0]
        .says("COMPLETED 128M 1");
    lab.run("sbatch --test-only --oom-requeue=9G -J /tmp/alice.sh --requ --wrap true")
        .succeeds();
    lab.run(r"printf '#!/bin/sh\n#SBATCH --requeue\n' | sbatch --test-only --oom-requeue=9G")
        .succeeds();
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
        (
            "-p gpu -w n1 --mem-per-cpu=40M --oom-requeue=1G",
            "/lab/hog 60",
        ),
        (
            "-w n2 --mem=1400M --oom-requeue=9G",
            "[ $SLURM_MEM_PER_NODE = 2100 ] || { fallocate -l 1380M /dev/shm/alice; /lab/hog 40; }",
        ),
    ]);
    runs[0].says("allows no more memory").says(" 50M 1");
    runs[1].says("COMPLETED 2100M 1");
}
