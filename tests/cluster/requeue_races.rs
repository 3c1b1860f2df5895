//! A requeue while something else happens to the job, its node or slurmctld.

use crate::lab::{Lab, N1, N2, STOP};

/// Starts a job whose child is killed once the file `STOP` exists, and returns its id.
fn start_job(lab: &Lab, options: &str, after_the_kill: &str) -> String {
    let script = format!(
        "touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done; /lab/hog 90 && exit; touch {STOP}.killed; {after_the_kill}"
    );
    let submit = format!(
        "sbatch --parsable -w n1 -o /tmp/alice.out --mem=64M --oom-requeue=1G {options} --wrap '{script}'
        await '[ -e {STOP}.ready ]'"
    );
    lab.run(&submit).succeeds().text.trim().into()
}

/// Waits until the job is pending with more memory, and only for `reason`.
fn await_pending(lab: &Lab, job: &str, reason: &str) {
    lab.run(&format!(
        "await 'squeue -h -j {job} -o \"%T %m %r\" | grep -qE \"^PENDING 128M ({reason})\"'"
    ))
    .succeeds();
}

fn completes(lab: &Lab) {
    lab.await_no_jobs();
    lab.run("cat /tmp/alice.out")
        .says_once("is requeued with --mem=128M")
        .says("hog survived");
}

#[test]
fn a_job_on_a_draining_node_is_requeued_and_waits_for_that_node() {
    let lab = Lab::take();
    let job = start_job(&lab, "", "exit 1");
    lab.change(
        N1,
        &format!("scontrol update node=n1 state=drain reason=test; touch {STOP}"),
        "scontrol update node=n1 state=resume",
    );
    await_pending(&lab, &job, "BeginTime|ReqNodeNotAvail");
    lab.mend();
    completes(&lab);
}

#[test]
fn a_job_that_is_suspended_before_our_look_is_requeued_once_it_is_resumed() {
    let lab = Lab::take();
    let job = start_job(&lab, "", "sleep 999");
    // slurmstepd is held meanwhile, so that it hears of the kill only when the job is already suspended.
    lab.admin(
        N1,
        &format!(
            "stepd=$(pgrep -f 'slurmstepd: .{job}.batch.$'); kill -STOP $stepd; touch {STOP}; await '[ -e {STOP}.killed ]'
            scontrol suspend {job}; kill -CONT $stepd
            await 'grep -q \"its requeue waits\" /tmp/alice.out'; scontrol resume {job}"
        ),
    );
    completes(&lab);
}

#[test]
fn a_job_that_is_suspended_just_after_our_look_is_not_left_on_hold() {
    let lab = Lab::take();
    let job = start_job(
        &lab,
        "--export=ALL,PREFLIGHT_FAULT=late-suspend",
        "sleep 999",
    );
    lab.admin(
        N1,
        &format!("touch {STOP}; await 'grep -q \"waits for a suspend\" /var/log/slurm/slurmd.log'; scontrol suspend {job}"),
    );
    await_pending(&lab, &job, "BeginTime");
    completes(&lab);
}

#[test]
fn a_controller_that_comes_back_in_time_still_requeues_the_job() {
    let lab = Lab::take();
    start_job(&lab, "", "sleep 999");
    lab.admin(
        N1,
        &format!("systemctl stop slurmctld; touch {STOP}; await 'grep -q oom-kill /tmp/alice.out'; systemctl start slurmctld"),
    );
    completes(&lab);
}

#[test]
fn a_kill_on_another_node_is_requeued_even_if_mpirun_ends_before_the_controller_answers() {
    let lab = Lab::take();
    let rank = format!(
        "[ $OMPI_COMM_WORLD_RANK = 0 ] && exit; touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done; exec /lab/hog 150"
    );
    let script = format!(
        "mpirun.openmpi -n 2 --map-by node sh -c '{rank}' && exit; touch {STOP}.ended; exit 1"
    );
    let script = shlex::try_quote(&script).unwrap();
    lab.run(&format!(
        "sbatch -J late -N2 --mem=128M --oom-requeue=1G -o /tmp/alice.out --wrap {script}"
    ))
    .succeeds();
    lab.admin(N2, &format!("await '[ -e {STOP}.ready ]'"));
    lab.change(N1, "pkill -STOP -x slurmctld", "pkill -CONT -x slurmctld");
    lab.admin(N2, &format!("touch {STOP}"));
    lab.admin(
        N1,
        &format!("await '[ -e {STOP}.ended ]'; pkill -CONT -x slurmctld"),
    );
    lab.await_no_jobs();
    lab.run("squeue -h -t all -n late -O 'State:0 ,MinMemory:0 ,RestartCnt:0'; cat /tmp/alice.out")
        .says("COMPLETED 256M 1")
        .says("hog survived");
}

#[test]
fn if_the_controller_stays_away_one_line_says_so_and_nothing_is_left() {
    let lab = Lab::take();
    let job = start_job(&lab, "", "exit 1");
    lab.change(
        N1,
        &format!("systemctl stop slurmctld; touch {STOP}"),
        "systemctl start slurmctld",
    );
    lab.run("await 'grep -q fix: /tmp/alice.out'; ls /run")
        .never_says("preflight");
    lab.mend();
    lab.await_no_jobs();
    lab.run(&format!("cat /tmp/alice.out; scontrol show job {job}"))
        .says_once("was not requeued: slurmctld did not answer")
        .says("Restarts=0")
        .never_says("is requeued");
}
