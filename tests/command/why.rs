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
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use step::exit::Status;

const KILL: &str = include_str!("samples/outputs/hang-after-a-kill.out");
const EXIT: &str = include_str!("samples/outputs/hang-after-an-exit.out");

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
    ] {
        why(&job("106", "TIMEOUT"), output)
            .says("cause: oom-kill on n1")
            .says("probably hung")
            .says("fix: use less memory, or ask for more than --mem=100M (first try: --mem=200M)")
            .never_says("more time");
    }
    why(&job("110", "TIMEOUT"), EXIT)
        .says("rank 0 was the first")
        .says("--kill-on-bad-exit")
        .never_says("more time");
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
    let restarted = "preflight: this job was restarted. The lines above are from an earlier run\n";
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
    let restarted = format!(
        "{KILL}preflight: this job was restarted. The lines above are from an earlier run\n"
    );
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
    let fault = "preflight: FAIL shm-unwritable on n1: it is read-only\npreflight:   fix: admins: mount it\n";
    why(&job("9", "FAILED"), fault)
        .says("cause: shm-unwritable")
        .says("--exclude");
    why(&job("9", "TIMEOUT"), fault)
        .says("request more time")
        .says("warned of shm-unwritable");
    why(&job("9", "FAILED"), fault.replace("n1", "n2")).never_says("shm-unwritable");
}

#[test]
fn a_silent_job_may_have_been_computing_and_a_flood_is_not_read_whole() {
    why(
        &job("106", "TIMEOUT"),
        &KILL[KILL.find("preflight: at the time").unwrap()..],
    )
    .says("raise --time");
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
            KILL.replace("106", &job.id)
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
    tree.file("out", KILL.replace("python3", "\x1b[2J"));
    without_slurm(&tree, "out")
        .says(r"killed: \u{1b}[2J")
        .never_says("\x1b");
    nix::unistd::mkfifo(&tree.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    without_slurm(&tree, "pipe").says("cannot be read");
}
