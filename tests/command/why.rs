//! How `why` joins a job's record with its output. `tests/cluster/why.rs` proves that both are read rightly from Slurm.

use crate::run::Run;
use crate::tree::{Tree, command};
use jobs::evidence::Evidence;
use jobs::read::gather;
use jobs::record::{Outcome, OutputPatterns, Record, Step};
use jobs::state::State;
use jobs::why::array;
use jobs::why::explanation::{Explained, Explanation};
use jobs::why::job::explain;
use jobs::why::rerun::rerun;
use protocol::finding::{Finding, Id, MIB, Owner};
use protocol::report::{self, Refused, StepId, StepName, fields};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use step::exit::Status;

const KILL: &str = include_str!("samples/outputs/hang-after-a-kill.out");
const EXIT: &str = include_str!("samples/outputs/hang-after-an-exit.out");

fn batch_step(job: &str) -> StepName {
    let number = job.split('_').next().unwrap().parse().unwrap();
    let mut step = StepName::plain(number, StepId::BATCH);
    if job.contains('_') {
        step.array_task = Some(job.into());
    }
    step
}

/// Returns today's report of a kill at 100 MiB.
pub fn kill_in(job: &str) -> String {
    let kill = Finding::fail(Id::OomKill, Owner::Job, "python3 was killed")
        .fix("ask for more memory (first try: --mem=200M)")
        .figure("limit", 100 * MIB)
        .figure("option", "--mem")
        .figure("next", 200 * MIB);
    report::with_fields(&kill, &batch_step(job), "n1")
}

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

fn outcome(state: &str) -> Outcome {
    Outcome {
        state: state.into(),
        nodes: "n1".into(),
        ..Outcome::default()
    }
}

fn job(id: &str, state: &str) -> Record {
    Record {
        outcome: outcome(state),
        is_batch: true,
        time_limit: "5:00".into(),
        ..Record::forgotten(id)
    }
}

fn explanation(job: &Record, output: impl AsRef<[u8]>) -> Explanation {
    let tree = Tree::empty();
    tree.file("out", output);
    explain(
        job,
        None,
        gather::evidence(
            job,
            None,
            Some(&tree.path("out")),
            Instant::now() + Duration::from_secs(60),
        ),
    )
}

fn as_run(text: String) -> Run {
    Run {
        command: "why".into(),
        code: 0,
        stdout: String::new(),
        text,
    }
}

fn why(job: &Record, output: impl AsRef<[u8]>) -> Run {
    as_run(explanation(job, output).text())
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
        let again = rerun(&parts, None, None).map(|rerun| rerun.command);
        format!("{facts:?} {again:?}")
    };
    for (state, output, expected) in [
        ("OUT_OF_MEMORY", kill_in("9_1"), "--mem=200M"),
        ("TIMEOUT", kill_in("9_1") + &stillness_of("9_1"), "OomKill"),
        ("TIMEOUT", stillness_of("9_1"), "9_1.batch"),
        (
            "COMPLETED",
            kill_in("9_1") + &restart_of("9_1"),
            "None None",
        ),
        ("COMPLETED", kill_in("9_2"), "None None"),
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
    as_run(
        explain(
            &gone,
            None,
            gather::evidence(&gone, None, None, Instant::now()),
        )
        .text(),
    )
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
        let evidence = gather::evidence(&job, None, None, Instant::now() + Duration::from_secs(60));
        as_run(explain(&job, None, evidence).text())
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
    why(&job("106", "TIMEOUT"), stillness_of("106")).says("raise --time");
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
fn ten_thousand_tasks_fit_a_screen_and_end_with_the_line_that_runs_them_again() {
    let task = |number: u32| Record {
        submit_line: "sbatch -a 1-10000%50 --mem 100M run.sh it's -t 8".into(),
        work_dir: "/my work".into(),
        ..job(
            &format!("9_{number}"),
            ["FAILED", "COMPLETED", "TIMEOUT", "COMPLETED"][number as usize / 2501],
        )
    };
    let jobs: Vec<_> = (1..=10_000).map(task).collect();
    let killed = |job: &Record| {
        if job.outcome.state == State::Failed {
            kill_in(&job.id)
        } else {
            String::new()
        }
    };
    let parts: Vec<_> = jobs
        .iter()
        .map(|job| Explained {
            job,
            explanation: explanation(job, killed(job)),
        })
        .collect();
    let summary = as_run(array::summary("9", &parts, None, None));
    summary
        .says("2500 tasks (1-2500): oom-kill")
        .expect(summary.text.lines().count() <= 24, "one screen");
    let again = "cd '/my work' && sbatch --array=1-2500,5002-7502%50 --mem=200M --time=10 run.sh 'it'\\''s' -t 8\n";
    summary.expect(summary.text.ends_with(again), again);
}

#[test]
fn scattered_failures_get_lists_that_slurm_takes_and_a_size_that_is_not_known_is_asked_for() {
    let task = |number| Record {
        submit_line: "sbatch -a 1-9999 run.sh".into(),
        ..job(&format!("9_{number}"), "OUT_OF_MEMORY")
    };
    let jobs: Vec<_> = (1..4000).step_by(2).map(task).collect();
    let parts: Vec<_> = jobs
        .iter()
        .map(|job| Explained {
            job,
            explanation: explain(job, None, Evidence::default()),
        })
        .collect();
    let summary = as_run(array::summary("9", &parts, None, None));
    summary
        .says("add the fix above for their memory")
        .says(",3999 run.sh");
    summary.expect(
        summary.text.split(' ').all(|word| word.len() < 4096),
        "no list longer than Slurm's limit",
    );
}

fn without_slurm(tree: &Tree, file: &str) -> Run {
    Run::of(
        command(&format!("why 106 --output {}/{file}", tree.root())).env("PATH", ""),
        "why",
    )
}

#[test]
fn a_huge_output_is_read_at_its_ends_and_says_so() {
    let tree = Tree::empty();
    std::fs::File::create(tree.path("out"))
        .unwrap()
        .write_all_at(KILL.as_bytes(), 1 << 40)
        .unwrap();
    without_slurm(&tree, "out")
        .says("cause: oom-kill")
        .says("were not read");
}

#[test]
fn an_output_is_only_text_and_only_a_regular_file() {
    let tree = Tree::empty();
    tree.file("out", KILL.replace("python3", "\x1b[2J\u{202e}"));
    without_slurm(&tree, "out")
        .says(r"killed: \u{202e}")
        .never_says("\x1b");
    nix::unistd::mkfifo(&tree.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    without_slurm(&tree, "pipe").says("cannot be read");
}
