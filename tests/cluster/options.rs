//! Options, site settings, and who hears what.

use crate::lab::{BOTH, Lab, N1, N2};

#[test]
fn a_healthy_step_prints_and_logs_nothing() {
    let lab = Lab::take();
    lab.run("srun -N2 --preflight=strict --preflight-require=rdma /lab/register 64")
        .is_left_alone()
        .says_times(2, "registered");
    lab.run("ulimit -l 8192; srun -N2 hostname").is_left_alone();
    lab.log("n2").never_says("preflight");
}

#[test]
fn a_wrong_value_stops_the_command_and_lists_the_right_ones() {
    let lab = Lab::take();
    lab.run("srun --preflight=hard true")
        .exits(2)
        .says("choose off, warn, report or strict");
    lab.run("sbatch --preflight-require=gpu=8 --wrap true")
        .exits(2)
        .says("gpus=N")
        .never_says("Submitted");
    lab.run("srun --preflight-require=rate=50GB/s true")
        .exits(2)
        .says("is in bytes");
    lab.run("salloc --preflight-skip=shm-smal true")
        .exits(2)
        .says("shm-small");
    lab.run("SLURM_PREFLIGHT=yes srun true")
        .exits(2)
        .says("SLURM_PREFLIGHT: 'yes' is not a mode");
    lab.run("srun --preflight-skip=$(head -c 130000 /dev/zero | tr '\\0' x) true")
        .exits(2)
        .says("longer than 4096 bytes");
    lab.run(r"srun --preflight=$'\e[2J\n%s\xff' true")
        .exits(2)
        .says(r"'\u{1b}[2J\n%s");
}

#[test]
fn help_describes_the_options() {
    let lab = Lab::take();
    let help = lab.run("srun --help");
    help.says("--preflight=")
        .says("--preflight-require=LIST")
        .says("--preflight-skip=LIST")
        .says("--preflight-fix")
        .says("--oom-kill-step");
}

#[test]
fn sbatch_hands_its_options_down_and_an_sruns_own_win() {
    let lab = Lab::take();
    let script = "ulimit -Sl 8192; srun echo inherited; srun --preflight=warn echo own";
    let job = lab.sbatch("--preflight --preflight-require=memlock=1G", script);
    job.says_times(2, "FAIL memlock-low")
        .says_once("was not started")
        .never_says("inherited")
        .says("own\n");
}

#[test]
fn an_option_beats_the_variable_which_beats_the_site() {
    let lab = Lab::take();
    lab.site_settings("default=log require=shm=8G gpu:default=strict");
    lab.run("srun true").is_left_alone();
    lab.log("n1")
        .says("preflight: event=finding level=fail id=shm-small");
    lab.run("srun -p gpu true").is_refused("shm-small");
    lab.run("SLURM_PREFLIGHT=off srun -p gpu true")
        .is_left_alone();
    lab.run("SLURM_PREFLIGHT=off srun --preflight --preflight-skip=shm-over-memory true")
        .is_refused("shm-small")
        .never_says("shm-over");
}

#[test]
fn a_minimum_cannot_be_escaped_and_refusal_works_under_required() {
    let lab = Lab::take();
    lab.edit_line(
        BOTH,
        "s/^optional\\(.*\\)/required\\1 min=strict require=gpus=1/",
    );
    lab.run("srun --preflight=off --preflight-skip=gpu true")
        .is_refused("gpu-missing")
        .never_says("To start anyway");
    lab.log("n1").says_once("event=refused");
}

#[test]
fn a_wrong_site_setting_is_logged_and_ignored() {
    let lab = Lab::take();
    lab.site_settings("defualt=strict gate_wait=soon");
    lab.sbatch("", "echo ran").is_left_alone().says("ran");
    lab.log("n1")
        .says("the setting 'defualt=strict' is ignored")
        .says("the setting 'gate_wait=soon' is ignored");
    lab.as_root("n1", "slurm-preflight doctor")
        .exits(78)
        .says("'defualt=strict'");
}

#[test]
fn a_bad_node_refuses_a_batch_job_only_if_the_user_asked() {
    let lab = Lab::take();
    lab.site_settings("default=strict");
    lab.small_shm(N1, "size=64M");
    lab.sbatch("-w n1", "echo script-ran")
        .succeeds()
        .says("FAIL shm-small")
        .says("script-ran");
    lab.sbatch("-w n1 --preflight", "echo script-ran")
        .is_refused("shm-small")
        .never_says("script-ran");
}

#[test]
fn a_programs_own_exit_78_ends_nobody_else() {
    let lab = Lab::take();
    let script = r#"[ $SLURM_PROCID = 0 ] || exit 78; until grep -q "task 1: Exited" /tmp/alice.err; do sleep 0.2; done; echo outlived"#;
    lab.run(&format!(
        "srun -N2 --preflight sh -c '{script}' 2>/tmp/alice.err"
    ))
    .exits(78)
    .says("outlived");
}

#[test]
fn a_multi_prog_file_is_not_taken_for_the_program() {
    let lab = Lab::take();
    lab.run("echo '* echo job-ran' > /tmp/alice.conf; srun -N1 -n2 --preflight --multi-prog /tmp/alice.conf")
        .is_left_alone()
        .says_times(2, "job-ran");
}

#[test]
fn a_job_with_a_list_of_partitions_has_the_settings_of_the_one_in_use() {
    let lab = Lab::take();
    lab.site_settings("gpu:require=gpus=1");
    lab.change(
        N1,
        "scontrol update partition=main state=down",
        "scontrol update partition=main state=up",
    );
    let job = lab.sbatch("-p main,gpu", "srun --preflight true");
    lab.mend();
    job.is_refused("gpu-missing");
}

#[test]
fn only_sruns_own_arguments_can_name_a_task_prolog() {
    let lab = Lab::take();
    let build = "cd /tmp; cp /lab/ping-mpich alice.app; sed -i 's/libmpich.so.12/libmpich.so.99/' alice.app";
    lab.admin(BOTH, build);
    let (srun, app) = ("srun --preflight -w n1", "/tmp/alice.app");
    lab.run(&format!(
        "{srun} {app} --task-parallel --task-prolog=/bin/true"
    ))
    .is_refused("mpi-abi");
    lab.run(&format!(
        "{srun} {app} --task-prolog=/bin/true : -w n2 {app}"
    ))
    .is_refused("mpi-abi");
    for launch in [
        format!("{srun} --task-pro /bin/true {app}"),
        format!("SLURM_TASK_PROLOG=/bin/true {srun} {app}"),
        format!("{srun} true : -w n2 --task-prolog=/bin/true {app}"),
    ] {
        lab.run(&launch)
            .says("WARN mpi-abi")
            .says("error while loading shared libraries");
    }
}

const TWO_NEEDS: &str = "--preflight-require=gpus=1 --preflight-requi shm=8G";

#[test]
fn a_list_that_is_given_twice_adds_up() {
    let lab = Lab::take();
    let srun = format!("srun --preflight {TWO_NEEDS}");
    lab.run(&format!("{srun} --export=NONE /bin/true"))
        .is_refused("gpu-missing")
        .says("FAIL shm-small");
    lab.run(&format!("{srun} --preflight-require=shm=1M true"))
        .is_refused("gpu-missing")
        .never_says("shm-");
    lab.run(&format!(
        "{srun} --preflight-skip=gpu --preflight-skip=shm env"
    ))
    .is_left_alone()
    .never_says("SLURM_PREFLIGHT_");
    lab.run(&format!("salloc -Q {TWO_NEEDS} srun --preflight true"))
        .is_refused("gpu-missing")
        .says("FAIL shm-small");
    lab.run(&format!(
        "salloc -Q -N2 --preflight-require=ports=9 {srun} -N1 -w n1 true : -N1 -w n2 true"
    ))
    .is_refused("gpu-missing on n[1-2]")
    .never_says("rdma-");
}

#[test]
fn the_lines_of_a_script_add_up_for_the_script_and_for_its_sruns() {
    let lab = Lab::take();
    let submit = |options: &str| {
        lab.run(&format!(
            r#"rm -f /tmp/alice.out; sbatch -Q -w n1 -o /tmp/alice.out {options} <<'END'
#!/bin/sh
#SBATCH --preflight-require=gpus=1
#SBATCH --preflight-require=shm=8G
echo inner; srun true; echo own; srun --preflight-require=shm=1M true; echo over
END
            await 'grep -qs ^over /tmp/alice.out'; cat /tmp/alice.out"#
        ))
    };
    let job = submit("");
    job.says_times(2, "FAIL gpu-missing")
        .says_times(2, "FAIL shm-small")
        .says("own\nover\n");
    submit("--preflight-require=shm=1M").is_left_alone();
}

#[test]
fn an_inherited_need_says_where_it_came_from_and_how_to_drop_it() {
    let lab = Lab::take();
    lab.small_shm(N2, "size=500M");
    let small_job = |options: &str| {
        let sbatch =
            format!("sbatch -Q -W -N1 -w n2 -o /tmp/alice.out {options} --wrap \"echo job-ran\"");
        let parent = "salloc -Q -w n1 --mem=1G --preflight=strict --preflight-require=shm=600M";
        let run = lab.run(&format!(
            "{parent} sh -c 'echo parent=$SLURM_JOB_ID; {sbatch}'"
        ));
        (
            run.between("parent=", "\n").to_owned(),
            lab.as_root("n2", "cat /tmp/alice.out"),
        )
    };
    let (parent, job) = small_job("");
    job.says("was not started").says(&format!(
        "inherited the requirement shm=600M from job {parent};"
    ));
    small_job(job.between("to drop it, add ", " to sbatch"))
        .1
        .says("job-ran")
        .never_says("FAIL");

    let step = |options: &str| {
        lab.run(&format!(
            "salloc -Q --preflight --preflight-require=gpus=1 srun {options} true"
        ))
    };
    let refused = step("");
    refused
        .is_refused("gpu-missing")
        .says("gpus=1 comes from this job's sbatch or salloc");
    step(refused.between("for one step, add ", " to srun"))
        .succeeds()
        .never_says("gpu-missing");
    step("--preflight-require=gpus=1")
        .is_refused("gpu-missing")
        .never_says("the requirement");

    lab.site_settings("require=gpus=1");
    let refused = lab.run("srun -w n1 --preflight true");
    refused
        .is_refused("gpu-missing")
        .says("gpus=1 comes from the site's plugstack.conf");
    lab.run(&format!(
        "srun -w n1 --preflight {} true",
        refused.between("its checks, add ", "\n")
    ))
    .is_left_alone();
}
