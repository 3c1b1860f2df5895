//! `--oom-kill-step`: ours before 24.11, and Slurm's own from then on.

use crate::lab::{Lab, release};

const KILLED: &str = "step tasks have been OOM Killed";
/// Rank 0 exits at once, and rank 1, on the same node, is killed once it has gone. The rest would wait for ever.
pub const KILL_AFTER_AN_EXIT: &str = r#"sh -c 'case $SLURM_PROCID in
    0) echo $$ > /tmp/alice.first ;;
    1) until [ -s /tmp/alice.first ] && [ ! -e /proc/$(cat /tmp/alice.first) ]; do sleep 0.2; done; exec /lab/hog 100 ;;
    *) exec sleep infinity ;; esac'"#;

#[test]
fn slurms_own_acceptance_scenario_holds() {
    let lab = Lab::take();
    // The sleeper wakes when srun has told of the other task's end.
    let tasks = "sh -c '[ $SLURM_PROCID = 1 ] || exec /lab/hog 92; read -r _; echo sleeper-woke'";
    for (nodes, option) in [(1, 0), (1, 1), (2, 0), (2, 1)] {
        let wake = if option == 0 {
            "until grep -q 'task 0: ' /tmp/alice.out; do sleep 0.2; done; echo"
        } else {
            "until [ -e /tmp/alice.over ]; do sleep 0.2; done"
        };
        let script = format!(
            "rm -f /tmp/alice.over; ({wake}) | (srun -n2 --mem=32M --kill-on-bad-exit=0 {tasks}; touch /tmp/alice.over); srun -N1 -n1 echo second-step"
        );
        let job = lab.sbatch(
            &format!("-N{nodes} -n2 --mem=128M --oom-kill-step={option}"),
            &script,
        );
        job.says_once("FAIL oom-kill on n1: hog was killed")
            .says_once(&format!("({KILLED} in step"))
            .says("32 MiB, the step's --mem");
        job.says_times(1 - option, "sleeper-woke")
            .says("second-step");
    }
}

#[test]
fn a_kill_after_another_tasks_exit_ends_the_step_everywhere() {
    let lab = Lab::take();
    let run = lab.run(&format!(
        "srun -N2 -n4 --mem=64M --oom-kill-step {KILL_AFTER_AN_EXIT}"
    ));
    run.fails()
        .says_once("FAIL oom-kill on n1")
        .says("rank 1")
        .says("ending the step on both nodes");
}

#[test]
fn a_kill_after_another_tasks_exit_is_reported_without_the_option() {
    let lab = Lab::take();
    lab.run(&format!(
        "srun -N1 -n2 -w n1 --mem=64M {KILL_AFTER_AN_EXIT}"
    ))
    .says_once("FAIL oom-kill on n1")
    .says("rank 1");
}

#[test]
fn the_step_is_ended_even_with_checks_off_and_without_cgroup_kill() {
    let lab = Lab::take();
    let srun = format!(
        "PREFLIGHT_FAULT=no-cgroup-kill srun -N2 -n4 --mem=64M --oom-kill-step --preflight=off {KILL_AFTER_AN_EXIT}"
    );
    lab.run(&srun).fails().says_once("FAIL oom-kill on n1");

    // The kernel's group kill spares rank 2, and on one node Slurm is not called. So only we can end it.
    let held = r#"sh -c 'echo $$ > /tmp/alice.$SLURM_PROCID; until [ -e /tmp/alice.go ]; do sleep 0.2; done; exec "$@"' -"#;
    for fault in ["no-cgroup-kill", "none"] {
        let srun = "srun -w n1 -N1 -n3 -O --mem=64M --oom-kill-step --preflight=off";
        let script = format!(
            "cd /tmp; rm -f alice.*; PREFLIGHT_FAULT={fault} runuser -u alice -- {srun} {held} {KILL_AFTER_AN_EXIT} &
            await '[ -s alice.2 ]'; echo -1000 > /proc/$(cat alice.2)/oom_score_adj && echo spared; touch alice.go; wait $!"
        );
        lab.as_root("n1", &script)
            .fails()
            .says("spared")
            .says_once("FAIL oom-kill on n1");
    }
}

#[test]
fn a_heterogeneous_step_is_ended_whole() {
    let lab = Lab::take();
    let srun = "srun --oom-kill-step -w n1 -N1 -n1 --mem=64M sleep infinity : --oom-kill-step -w n2 -N1 -n1 --mem=64M /lab/hog 100";
    lab.run(&format!("salloc -Q -N2 --mem=200M {srun}"))
        .fails()
        .says_once("FAIL oom-kill on n2")
        .says("rank 1");
}

#[test]
fn a_sibling_step_and_a_neighbours_job_survive() {
    let lab = Lab::take();
    let bystander = "sh -c 'touch /tmp/alice.$0; until [ -e /tmp/alice.over ]; do sleep 0.2; done; echo $0 survived'";
    lab.run(&format!(
        r#"srun -w n1 --mem=50M {bystander} neighbour &
        cat > /tmp/alice.sh <<'END'
srun --overlap --mem=50M {bystander} sibling &
until [ -e /tmp/alice.sibling -a -e /tmp/alice.neighbour ]; do sleep 0.2; done
srun --overlap --mem=32M --oom-kill-step sh -c '/lab/hog 64; sleep infinity'
touch /tmp/alice.over; wait
END
        salloc -Q -w n1 --mem=200M sh /tmp/alice.sh; wait"#
    ))
    .says_once("FAIL oom-kill")
    .says("neighbour survived")
    .says("sibling survived");
}

#[test]
fn it_works_under_contain_spank_and_with_a_private_shm() {
    let lab = Lab::take();
    // Before 24.05 there is no contain_spank, and the word is ignored.
    lab.reconfigure(
        "sed -i 's/^SlurmdParameters=.*/&,contain_spank/' slurm.conf
        printf 'PrologFlags=Contain\\nJobContainerType=job_container/tmpfs\\n' >> slurm.conf
        printf 'AutoBasePath=true\\nBasePath=/var/tmp/jobs\\n' > job_container.conf",
    );
    let run = lab.run(&format!(
        "srun -N2 -n4 --mem=64M --oom-kill-step --preflight {KILL_AFTER_AN_EXIT}"
    ));
    run.fails()
        .says_once("FAIL oom-kill on n1")
        .says("killed: hog")
        .never_says("UNKNOWN");
    // The host's /dev/shm is not the job's.
    lab.small_shm(crate::lab::N1, "size=1M");
    let groups = "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup | sed s,/step_.*,,)/step_extern/user/memory.oom.group";
    lab.run(&format!(
        "srun -w n1 --preflight --oom-kill-step sh -c 'echo extern $({groups})'"
    ))
    .is_left_alone()
    .says("extern 0");
}

#[test]
fn the_site_can_turn_it_on_for_every_step() {
    let lab = Lab::take();
    if release() == "22.05" {
        lab.site_settings("oom_kill_step=1");
    } else {
        lab.reconfigure("echo TaskPluginParam=OOMKillStep >> slurm.conf");
    }
    lab.run("srun --mem=32M sh -c '/lab/hog 64; sleep infinity'")
        .fails()
        .says("ending the step");
}

#[test]
fn a_later_component_of_a_heterogeneous_job_says_that_the_others_run_on() {
    let lab = Lab::take();
    let srun =
        "srun --oom-kill-step -w n1 sleep infinity : --oom-kill-step -w n2 --mem=64M /lab/hog 100";
    lab.run(&format!("{srun} &>/tmp/alice.err & await 'grep -qs ending /tmp/alice.err'; cat /tmp/alice.err; scancel --me; wait"))
        .says("ending this component");
}

#[test]
fn a_kill_in_the_first_component_ends_the_step_in_all_and_spares_the_job() {
    let lab = Lab::take();
    let script = "srun --oom-kill-step --mem=64M /lab/hog 100 : --oom-kill-step sleep infinity
        srun echo first-lives : echo second-lives";
    lab.run(&format!(
        "salloc -Q -w n1 --mem=200M : -w n2 sh -c '{script}'"
    ))
    .succeeds()
    .says_once("FAIL oom-kill on n1")
    .says("first-lives")
    .says("second-lives")
    .never_says("NODE FAILURE");
}
