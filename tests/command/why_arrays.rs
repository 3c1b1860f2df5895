//! How `why` sums up an array, and how it says to run the failed tasks again.

use crate::made_up_jobs::{as_run, explanation, failed, job, kill_in};
use crate::run::Run;
use jobs::evidence::Evidence;
use jobs::record::Record;
use jobs::why::array;
use jobs::why::explanation::Explained;
use jobs::why::job::explain;

fn submitted(line: &str, job: Record) -> Record {
    Record {
        submit_line: format!("sbatch {line}"),
        script: "/my work/run.sh".into(),
        work_dir: "/my work".into(),
        ..job
    }
}

/// Each task comes with its output, if it has one.
fn summary(tasks: &[(Record, Option<String>)]) -> Run {
    let mut parts = Vec::new();
    for (job, output) in tasks {
        let explanation = match output {
            Some(output) => explanation(job, output),
            None => explain(job, None, Evidence::default()),
        };
        parts.push(Explained { job, explanation });
    }
    as_run(array::summary("9", &parts, None, None))
}

#[test]
fn ten_thousand_tasks_fit_a_screen_and_each_is_run_again_with_its_own_fix() {
    let task = |number: u32| {
        let id = format!("9_{number}");
        let (state, output) = match number {
            ..=2500 => ("FAILED", Some(kill_in(&id))),
            5002..=7502 => ("TIMEOUT", Some(String::new())),
            _ => ("COMPLETED", None),
        };
        (
            submitted("-a 1-10000%50 --mem 100M run.sh it's", job(&id, state)),
            output,
        )
    };
    let summary = summary(&Vec::from_iter((1..=10_000).map(task)));
    summary
        .says("2500 tasks (1-2500): oom-kill")
        .says("outputs read: 5001 of 10000")
        .says("\ncd '/my work' && sbatch --array=1-2500%50 --mem=200M run.sh 'it'\\''s'\n")
        .says("\ncd '/my work' && sbatch --array=5002-7502%50 --time=10:00 --mem 100M run.sh 'it'\\''s'\n")
        .expect(summary.text.lines().count() <= 24, "one screen");
}

#[test]
fn tasks_are_grouped_by_their_error_without_its_paths_and_numbers() {
    let task = |number: u32| {
        let output = match number % 3 {
            0 => format!(
                "FileNotFoundError: [Errno 2] No such file or directory: 'data/s{number}.csv'\n"
            ),
            1 => format!("ValueError: row {number} has {} columns\n", number * 7),
            _ => "ZeroDivisionError: division by zero\n".into(),
        };
        (
            submitted("-a 1-9 run.sh", failed(&format!("9_{number}"), 1)),
            Some(output),
        )
    };
    summary(&Vec::from_iter((1..=9).map(task)))
        .says("3 tasks (3,6,9): file-missing")
        .says("3 tasks (1,4,7): ")
        .says("out:1: ValueError: row 1 has 7 columns")
        .says("3 tasks (2,5,8): ")
        .says("after you have mended them")
        .never_says("--mem");
}

#[test]
fn two_missing_packages_are_two_errors() {
    let lacking = |id, package| {
        (
            failed(id, 1),
            Some(format!(
                "ModuleNotFoundError: No module named '{package}'\n"
            )),
        )
    };
    summary(&[lacking("9_1", "cv2"), lacking("9_2", "h5py")])
        .says("1 task (1)")
        .says("1 task (2)");
}

#[test]
fn a_command_is_printed_only_if_it_is_certain() {
    let killed = |line, script: &str| {
        let job = Record {
            script_text: Some(script.into()),
            ..submitted(line, job("9_3", "OUT_OF_MEMORY"))
        };
        summary(&[(job, Some(kill_in("9_3")))])
    };
    killed("run.sh", "#!/bin/sh\n#SBATCH --array=1-9%1\n./a")
        .says("sbatch --array=3%1 --mem=200M run.sh\n");
    for line in ["-a 1-9 -J my job run.sh sample A", "--wrap ./a -a 1-9"] {
        killed(line, "#!/bin/sh\n./a")
            .says("add these options to your own sbatch command")
            .says("\n--array=3 --mem=200M\n")
            .never_says("&& sbatch");
    }
}

#[test]
fn scattered_failures_get_lists_that_slurm_takes() {
    let jobs: Vec<Record> = (1..4000)
        .step_by(2)
        .map(|number| submitted("-a 1-9999 run.sh", failed(&format!("9_{number}"), 1)))
        .collect();
    let parts: Vec<_> = jobs
        .iter()
        .map(|job| Explained {
            job,
            explanation: explain(job, None, Evidence::default()),
        })
        .collect();
    let commands = jobs::why::rerun::reruns(&parts, None, None).commands;
    assert!(commands.iter().all(|command| command.len() < 4096));
    assert!(commands.last().unwrap().ends_with(",3999 run.sh"));
    let summary = as_run(array::summary("9", &parts, None, None));
    summary
        .says("--format json")
        .expect(summary.text.len() < 24 * 80, "one screen");
}
