//! How `why` joins a job's record with its output. `tests/cluster/why.rs` proves that both are read rightly from Slurm.

use crate::made_up_jobs::{
    as_run, batch_step, explanation, failed, gatherer, job, kill_in, outcome, why,
};
use crate::run::Run;
use crate::tree::Tree;
use jiff::tz::TimeZone;
use jobs::evidence::Evidence;
use jobs::record::{OutputPatterns, Record, Step};
use jobs::resources::{Resources, StepUse};
use jobs::why::explanation::Explained;
use jobs::why::job::explain;
use jobs::why::recent;
use jobs::why::rerun::reruns;
use protocol::finding::{Finding, Id, MIB, Owner};
use protocol::report::{self, Refused, fields};
use step::exit::Status;

pub const KILL: &str = include_str!("samples/outputs/hang-after-a-kill.out");
const EXIT: &str = include_str!("samples/outputs/hang-after-an-exit.out");

fn remark(job: &str, words: &str, event: &str) -> String {
    let fields = fields::Line::new(event, &batch_step(job)).end();
    format!("preflight: {words}\n{fields}")
}

fn restart_of(job: &str) -> String {
    remark(job, "this job was restarted", fields::RESTARTED)
}

fn stillness_of(job: &str) -> String {
    remark(job, "at the time limit, nothing had moved", fields::STILL)
}

fn read_only_shm(node: &str) -> Finding {
    Finding::fail(
        Id::ShmUnwritable,
        Owner::Node,
        format!("it is read-only on {node}"),
    )
    .fix("admins: mount it")
}

/// Finds the outputs by the job's record.
fn why_by_its_record(job: &Record) -> Run {
    as_run(explain(job, None, gatherer().evidence(job)).text(&TimeZone::UTC))
}

#[test]
fn released_outputs_give_their_first_cause_however_they_were_saved() {
    let labelled: String = KILL.lines().map(|line| format!(" 0: {line}\n")).collect();
    for output in [
        KILL.into(),
        labelled,
        KILL.replace('\n', "\r\n"),
        format!("\u{feff}\0 50%\r{KILL}"),
        KILL.replace('\n', "  \n").replace("   ", " \u{a0} "),
        KILL.replace("preflight", "\x1b[1;31mpreflight\x1b[0m")
            .replace("FAIL", "\x1b[1mFAIL\x1b[m"),
    ] {
        why(&job("106", "TIMEOUT"), output)
            .says("cause: oom-kill on n1")
            .says("may have hung")
            .says("had shown no output")
            .says("fix: use less memory, or ask for more than --mem=100M (first try: --mem=200M)")
            .never_says("more time");
    }
    why(&job("110", "TIMEOUT"), EXIT)
        .says("rank 0 was the first")
        .says("kept running for 57 s")
        .never_says("more time");
}

/// Replaces every letter of our sentences, and leaves only the frames of the lines and the fields.
fn reworded(output: &str) -> String {
    let mut text = String::new();
    for line in output.lines() {
        let frame = match line.split(": ").collect::<Vec<_>>()[..] {
            [_, fields] if fields.starts_with("event=") => line.len(),
            [mark, label, _, ..] if label.starts_with("FAIL") || label.trim() == "fix" => {
                mark.len() + label.len() + 4
            }
            _ => "preflight: ".len(),
        };
        text += &line[..frame];
        text += &line[frame..].replace(|c: char| c.is_alphanumeric(), "z");
        text += "\n";
    }
    text
}

#[test]
fn rewording_our_messages_changes_no_diagnosis() {
    let step = batch_step("9_1");
    let refusal = report::with_fields(&read_only_shm("n1"), &step, "n1")
        + &report::refusal_with_fields(&step, Refused::Everywhere, &[Id::ShmUnwritable], None);
    let diagnosis = |state: &str, output: &str| {
        let job = job("9_1", state);
        let explanation = explanation(&job, output);
        let cause = explanation.cause.as_ref();
        let facts = cause.map(|cause| {
            (
                cause.id,
                cause.step.clone(),
                cause.nodes.clone(),
                cause.details.len(),
            )
        });
        let parts = [Explained {
            job: &job,
            explanation,
        }];
        let again = reruns(&parts, None, None).options;
        format!("{facts:?} {again:?}")
    };
    for (state, output, expected) in [
        ("OUT_OF_MEMORY", kill_in("9_1"), "--mem=200M"),
        ("TIMEOUT", kill_in("9_1") + &stillness_of("9_1"), "OomKill"),
        ("COMPLETED", kill_in("9_1") + &restart_of("9_1"), "None []"),
        ("COMPLETED", kill_in("9_2"), "None []"),
        ("CANCELLED", refusal, "--exclude=n1"),
    ] {
        let plain = diagnosis(state, &output);
        assert!(plain.contains(expected), "{plain}");
        assert_ne!(reworded(&output), output);
        assert_eq!(diagnosis(state, &reworded(&output)), plain);
    }
}

#[test]
fn slurms_own_line_tells_the_runs_of_a_released_output_apart() {
    let output = KILL.replace("TIME LIMIT", "JOB REQUEUE") + "preflight: this job was requeued\n";
    let job = Record {
        restarts: 1,
        ..job("106", "COMPLETED")
    };
    why(&job, output)
        .never_says("cause:")
        .says("In run 1, it had oom-kill");
}

#[test]
fn a_time_limit_gets_advice_only_if_the_output_can_tell() {
    let stalled = "preflight: WARN step-stalled on n1: step 9.0 has had no output\npreflight:   fix: look at a rank\n";
    why(&job("9", "TIMEOUT"), stalled)
        .says("cause: step-stalled")
        .never_says("more time");
    let slow = "preflight: WARN memory-thrashing on n1: step 9.batch is very slow\npreflight:   fix: try --mem=1G\n";
    why(&job("9", "TIMEOUT"), slow)
        .says("cause: memory-thrashing")
        .says("fix: try --mem=1G")
        .never_says("more time");
    why(&job("9", "TIMEOUT"), "epoch 7\n").says("request more time");
    let gone = Record {
        work_dir: "/nowhere".into(),
        ..job("9", "TIMEOUT")
    };
    why_by_its_record(&gone)
        .says("cannot be read at /nowhere/slurm-9.out")
        .never_says("fix:");
}

#[test]
fn both_output_files_count_unless_the_runs_cannot_be_told_apart() {
    let why = |job: Record, out: &str, err: &str| {
        let tree = Tree::empty();
        tree.file("106.out", out).file("106.err", err);
        let job = Record {
            work_dir: tree.root().into(),
            output: OutputPatterns {
                stdout: "%j.out".into(),
                stderr: "%j.err".into(),
            },
            ..job
        };
        why_by_its_record(&job)
    };
    why(
        job("106", "TIMEOUT"),
        KILL,
        "preflight: memory: job 106 needed 90 MiB\n",
    )
    .says("cause: oom-kill")
    .says("106.out")
    .says("needed 90 MiB")
    .never_says("more time");
    let predicted = "preflight: FAIL shm-unwritable on n1: it is read-only\n";
    why(
        job("106", "TIMEOUT"),
        predicted,
        "preflight: WARN memory-thrashing on n1: step 106.batch is slow\n",
    )
    .says("cause: memory-thrashing");
    let restarted = &restart_of("106");
    why(
        Record {
            restarts: 1,
            ..job("106", "COMPLETED")
        },
        KILL,
        restarted,
    )
    .never_says("cause:");
    let again = Record {
        restarts: 1,
        ..failed("106", 1)
    };
    let earlier_error = format!("KeyError: 'old'\n{restarted}");
    why(again, "Error: the new one\n", &earlier_error)
        .says("106.out:1: Error: the new one")
        .never_says("old");
}

#[test]
fn exit_codes_that_stand_for_signals_get_their_names() {
    for (code, name) in [(132, "SIGILL"), (139, "SIGSEGV"), (152, "SIGXCPU")] {
        let mut job = job("9", "FAILED");
        job.outcome.status = Some(Status::Code(code));
        why(&job, "").says(name).says("fix: ");
    }
}

#[test]
fn another_jobs_lines_and_an_earlier_runs_are_not_the_cause() {
    why(&job("107", "COMPLETED"), KILL).says("nothing is known to have gone wrong");
    let restarted = kill_in("106") + &restart_of("106");
    why(
        &Record {
            restarts: 1,
            ..job("106", "COMPLETED")
        },
        restarted,
    )
    .never_says("cause:")
    .says_once("In run 1, it had oom-kill");
}

#[test]
fn a_prediction_explains_only_what_it_can_have_caused() {
    let fault = &report::with_fields(&read_only_shm("n1"), &batch_step("9"), "n1");
    why(&job("9", "FAILED"), fault)
        .says("cause: shm-unwritable")
        .says("--exclude");
    why(&job("9", "TIMEOUT"), fault)
        .says("request more time")
        .says("warned of shm-unwritable");
    let elsewhere = report::for_user(&read_only_shm("n2"), "n2");
    why(&job("9", "FAILED"), elsewhere).never_says("shm-unwritable");
}

#[test]
fn a_silent_job_may_have_been_computing_and_a_flood_is_not_read_whole() {
    why(&job("106", "TIMEOUT"), stillness_of("106"))
        .says("nothing had moved")
        .says("(first try: --time=10:00)");
    why(&job("9", "TIMEOUT"), "preflight: x\n".repeat(3000))
        .says("were not read")
        .never_says("fix:");
    why(&Record::forgotten("40"), KILL.replace("106", "40_17")).says("cause: oom-kill");
}

#[test]
fn a_released_comment_is_understood() {
    let admin_comment = "preflight: event=requeued id=rdma-denied owner=node step=batch node=n1 tries=1 run=0; \
        preflight: event=oom id=oom-kill owner=job step=0 node=n2 scope=step limit=67108864 try=134217728";
    why(
        &Record {
            admin_comment: admin_comment.into(),
            restarts: 1,
            ..job("9", "FAILED")
        },
        "",
    )
    .says("cause: oom-kill on n2")
    .says("for the step: first try 128 MiB")
    .says("requeued, because n1 had the fault rdma-denied");
}

#[test]
fn a_job_that_went_on_after_a_bad_step_gets_no_all_clear() {
    let with = |steps: &[(&str, &str)]| Record {
        steps: steps
            .iter()
            .map(|(name, state)| Step {
                name: name.to_string(),
                outcome: outcome(state),
                ..Step::default()
            })
            .collect(),
        ..job("9", "COMPLETED")
    };
    why(
        &with(&[
            ("batch", "OUT_OF_MEMORY"),
            ("0", "COMPLETED"),
            ("1", "OUT_OF_MEMORY"),
        ]),
        "",
    )
    .says("lack of memory")
    .says("step 9.1: OUT_OF_MEMORY");
    why(&with(&[("0", "TIMEOUT")]), "")
        .says("that its srun had set")
        .never_says("5:00");
    why(
        &job("9", "OUT_OF_MEMORY"),
        "preflight: FAIL disk-full on n1: step 9.0\n",
    )
    .says("in the end, the kernel killed");
}

#[test]
fn a_completed_job_gets_no_all_clear_while_its_output_has_a_report() {
    let report = |finding: Finding| report::with_fields(&finding, &batch_step("9"), "n1");
    let completed = job("9", "COMPLETED");
    for (finding, ended_badly) in [
        (Finding::fail(Id::MpiBootstrap, Owner::Job, "alone"), true),
        (
            Finding::warn(Id::MemoryThrashing, Owner::Job, "slow"),
            false,
        ),
    ] {
        let id = finding.id;
        let explanation = explanation(&completed, report(finding));
        assert_eq!(explanation.cause.unwrap().id, Some(id));
        assert_eq!(explanation.ended_badly, ended_badly);
    }
    why(
        &completed,
        report(Finding::warn(Id::CpuAffinity, Owner::Job, "crowded")),
    )
    .says("it was warned of cpu-affinity")
    .never_says("nothing is known");
}

pub const TIME_LIMIT: &str =
    "slurmstepd: error: *** JOB 9 ON n1 CANCELLED AT 2026-03-01T12:00:00 DUE TO TIME LIMIT ***\n";

fn timed_out(cpu_seconds: f64, tasks: u32) -> Record {
    let used = StepUse {
        cpu_seconds,
        tasks,
        ..StepUse::default()
    };
    Record {
        steps: vec![Step {
            name: "0".into(),
            outcome: outcome("CANCELLED"),
            used: Some(used),
            ..Step::default()
        }],
        elapsed: Some(300),
        ..job("9", "TIMEOUT")
    }
}

#[test]
fn cpu_time_tells_a_waiting_job_from_a_busy_one() {
    why(&timed_out(0.4, 1), "connecting\n")
        .says("while it was waiting")
        .says("out:1: connecting")
        .never_says("--time");
    why(&timed_out(298.0, 1), "")
        .says("it was working")
        .says("(first try: --time=10:00)")
        .never_says("--preflight-stall");
    let under_mpirun = Record {
        script_text: Some("mpirun ./a".into()),
        ..timed_out(1190.0, 1)
    };
    for spinning in [timed_out(1190.0, 4), under_mpirun] {
        why(&spinning, "")
            .says("so do ranks that wait")
            .never_says("it was working");
    }
}

#[test]
fn a_hang_is_explained_by_what_came_before_it() {
    let memlock = Finding::fail(Id::MemlockLow, Owner::Job, "too little");
    why(
        &timed_out(1190.0, 4),
        report::with_fields(&memlock, &batch_step("9"), "n1"),
    )
    .says("cause: memlock-low")
    .never_says("more time");
    let traceback = "3: Traceback (most recent call last):\n3:   File \"a.py\", line 1, in <module>\n3: KeyError: 'x'\n";
    why(
        &timed_out(890.0, 4),
        format!("{traceback}{TIME_LIMIT}0: RuntimeError: terminated\n"),
    )
    .says("out:3: 3: KeyError: 'x'")
    .says("probably hung")
    .never_says("more time")
    .never_says("terminated");
    let went_on = format!("{traceback}{}{TIME_LIMIT}", "next epoch\n".repeat(9));
    why(&timed_out(1190.0, 4), went_on)
        .says("more time")
        .never_says("KeyError");
}

#[test]
fn a_kill_while_slurm_ends_the_job_is_not_the_cause() {
    let output = format!(
        "{TIME_LIMIT}{}slurmstepd: error: Detected 1 oom_kill event in StepId=9.batch\n",
        kill_in("9")
    );
    why(&job("9", "TIMEOUT"), &output)
        .says("cause: it reached its time limit")
        .says("while it was being ended, it had oom-kill")
        .never_says("probably hung");
    why(
        &job("9", "CANCELLED"),
        output.replace(" DUE TO TIME LIMIT", ""),
    )
    .says("cause: it was cancelled");
}

fn with_600_mib(job: Record, script: &str) -> Record {
    let batch = Step {
        name: "batch".into(),
        outcome: job.outcome.clone(),
        ..Step::default()
    };
    Record {
        allocated: Resources::parse("cpu=2,mem=600M,node=1"),
        script_text: Some(script.into()),
        steps: vec![batch],
        ..job
    }
}

#[test]
fn a_kill_without_the_plugin_gets_a_size_in_the_users_form_and_json_has_the_numbers() {
    let killed = with_600_mib(
        job("9", "OUT_OF_MEMORY"),
        "#!/bin/sh\n#SBATCH -c2 --mem-per-cpu=300\n./a",
    );
    why(&killed, "")
        .says("cause: oom-kill")
        .says("(first try: --mem-per-cpu=600M)")
        .never_says("first step");
    let json = serde_json::to_value(explanation(&killed, "")).unwrap();
    assert_eq!(json["memory_limit"], 600 * MIB);
    assert_eq!(json["next_memory"], 600 * MIB);
    assert_eq!(json["next_memory_option"], "--mem-per-cpu");
    assert_eq!(
        serde_json::to_value(explanation(&failed("9", 3), "")).unwrap()["exit_code"],
        3
    );
}

#[test]
fn the_script_can_be_the_cause() {
    let late = "#!/bin/sh\nset -e\n#SBATCH --mem=1500M\n#SBATCH -t 60\n./a";
    why(&with_600_mib(job("9", "OUT_OF_MEMORY"), late), kill_in("9"))
        .says("cause: sbatch-ignored: the #SBATCH in line 3")
        .says("fix: move all #SBATCH lines above line 2")
        .never_says("first try");
    why(&with_600_mib(job("9", "TIMEOUT"), late), "")
        .says("cause: sbatch-ignored: the #SBATCH in line 4");
    why(&with_600_mib(failed("9", 0), late), "")
        .says("warned of sbatch-ignored")
        .never_says("cause:");
    let overridden = Record {
        submit_line: "sbatch --mem=600M".into(),
        ..with_600_mib(job("9", "OUT_OF_MEMORY"), late)
    };
    why(&overridden, "").says("cause: oom-kill");
    why(
        &with_600_mib(failed("9", 1), "ulimit -v 90000; ./a"),
        "MemoryError\n",
    )
    .says("cause: address-space-low")
    .says("out:1: MemoryError");
}

#[test]
fn an_output_that_could_not_be_created_is_named_with_what_is_wrong_now() {
    let tree = Tree::empty();
    tree.file("taken/file", "")
        .file("9.out", "KeyError: 'from another job'\n");
    for (pattern, state) in [
        ("logs/%j.out", "/logs does not exist"),
        ("taken", "that is a directory"),
        ("%j.out", "it can be written from here now"),
    ] {
        let mut job = Record {
            work_dir: tree.root().into(),
            ..job("9", "FAILED")
        };
        job.outcome.status = Some(Status::Signal(53));
        job.output.stdout = pattern.into();
        why_by_its_record(&job)
            .says("cause: output-unwritable")
            .says(state)
            .never_says("--output FILE")
            .never_says("KeyError");
    }
}

#[test]
fn a_file_that_a_later_job_has_overwritten_is_not_quoted() {
    let tree = Tree::empty();
    tree.file("fit.log", "KeyError: 'another job'\n");
    let mut job = Record {
        work_dir: tree.root().into(),
        uid: Some(7),
        end: Some(1),
        ..failed("9", 1)
    };
    job.output.stdout = "fit.log".into();
    why_by_its_record(&job)
        .says("other jobs have written to")
        .never_says("KeyError");
}

fn pending(id: &str, reason: &str) -> Record {
    let mut job = Record {
        reason: reason.into(),
        uid: Some(7),
        ..job(id, "PENDING")
    };
    job.outcome.nodes.clear();
    job
}

#[test]
fn a_pending_job_gets_slurms_reason_and_whether_waiting_helps() {
    for (reason, words) in [
        ("Priority", "Waiting helps"),
        ("DependencyNeverSatisfied", "Waiting will not help"),
        ("JobHeldUser", "`scontrol release 9`"),
        ("launch_failed_requeued_held", "Waiting will not help"),
        ("ReqNodeNotAvail, UnavailableNodes:n2", "is down, drained"),
        ("QOSMaxWallDurationPerJobLimit", "Waiting will not help"),
        ("AssocGrpCPUMinutesLimit", "budget"),
        ("AssocGrpCPURunMinutesLimit", "only so much at once"),
        ("SomethingNew", "Slurm gives the reason 'SomethingNew'"),
    ] {
        why_by_its_record(&pending("9", reason))
            .says(words)
            .says(reason)
            .never_says("nothing is known");
    }
    let expected = Record {
        start: Some(1_772_366_400),
        ..pending("9", "Resources")
    };
    why_by_its_record(&expected).says("expects it to start at 2026-03-01 12:00");
}

#[test]
fn a_list_has_dates_and_says_what_it_has_left_out() {
    let ended = |number: u64| Record {
        uid: Some(7),
        end: Some(1_772_366_400 + number),
        ..failed(&number.to_string(), 1)
    };
    let mut jobs: Vec<Record> = (1..=50).map(ended).collect();
    jobs.extend([
        pending("51", "PartitionTimeLimit"),
        pending("52", "Priority"),
    ]);
    let list = recent::bad_jobs(&jobs, 7);
    let explanations: Vec<_> = list
        .shown
        .iter()
        .map(|listed| explain(listed.job, None, Evidence::default()))
        .collect();
    let reach = recent::Reach {
        since: 0,
        without_accounting: Some("Too wide of a date range"),
        zone: &TimeZone::UTC,
    };
    as_run(recent::text(&list, &explanations, &reach))
        .says("Not shown: 31 older jobs")
        .says_times(19, "2026-03-01 12:00")
        .says("PartitionTimeLimit")
        .never_says("Priority")
        .says("sacct did not answer: Too wide of a date range");
}

#[test]
fn lines_that_imitate_ours_cost_few_host_lists() {
    // Expanding all these lists takes minutes in a debug build, so the suite would hang here.
    let flood = "preflight: FAIL shm-small on n[1-60000]: x\n".repeat(2000);
    why(&failed("9", 1), flood).says("cause: shm-small");
}
