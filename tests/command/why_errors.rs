//! `why` finds the program's own error in its output, names its kind, and gives a fix that works.

use crate::made_up_jobs::{as_run, explanation, failed, why};
use crate::run::Run;
use crate::tree::Tree;
use jobs::errors::kinds::KINDS;
use jobs::record::Record;
use std::process::Command;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command/samples/errors");

/// This is a row of `expected.tsv`, and what its program has printed.
struct Sample {
    name: String,
    exit_code: u8,
    /// It is an id, `-` for an error without one, or `fine` for a healthy output.
    kind: String,
    quote: String,
    output: Vec<u8>,
}

/// `SAMPLES=DIR` tries another folder of the same form.
fn samples() -> Vec<Sample> {
    let folder = std::env::var("SAMPLES").unwrap_or(SAMPLES.into());
    let table = std::fs::read_to_string(format!("{folder}/expected.tsv")).unwrap();
    let sample = |row: &str| {
        let cells: Vec<&str> = row.split('\t').collect();
        Sample {
            name: cells[0].into(),
            exit_code: cells[1].parse().unwrap(),
            kind: cells[2].into(),
            quote: cells[3].into(),
            output: std::fs::read(format!("{folder}/{}.out", cells[0])).unwrap(),
        }
    };
    table.lines().skip(1).map(sample).collect()
}

/// Returns what is wrong with the answer for `output`, if anything is.
fn mistake(sample: &Sample, job: &Record, output: &[u8]) -> Option<String> {
    let answer = explanation(job, output);
    let id = answer.cause.as_ref().and_then(|cause| cause.id);
    let mut quoted = answer.error.iter().flat_map(|quote| &quote.lines);
    let is_right = if sample.kind == "fine" {
        answer.cause.is_none() && answer.error.is_none()
    } else {
        id.map_or("-", |id| id.name()) == sample.kind
            && quoted.any(|line| line.text.contains(&sample.quote))
    };
    if is_right {
        return None;
    }
    let text = answer.text(&jiff::tz::TimeZone::UTC);
    Some(format!(
        "{} should be {} with '{}':\n{text}",
        sample.name, sample.kind, sample.quote
    ))
}

fn assert_all_are_right(change: impl Fn(&[u8]) -> Vec<u8>) {
    let samples = samples();
    let wrong = |sample: &Sample| {
        mistake(
            sample,
            // Slurm's line in the sample of a kill is about job 106.
            &failed("106", sample.exit_code),
            &change(&sample.output),
        )
    };
    let mistakes: Vec<String> = samples.iter().filter_map(wrong).collect();
    assert!(
        mistakes.is_empty(),
        "{} of {}:\n{}",
        mistakes.len(),
        samples.len(),
        mistakes.join("\n")
    );
}

fn with_each_line(output: &[u8], before: &str, after: &str) -> Vec<u8> {
    let lines = output.trim_ascii_end().split(|byte| *byte == b'\n');
    lines
        .flat_map(|line| [before.as_bytes(), line, after.as_bytes()].concat())
        .collect()
}

#[test]
fn each_sample_gets_its_quote_and_its_kind() {
    assert_all_are_right(<[u8]>::to_vec);
}

#[test]
fn labels_colours_and_a_trip_through_mail_change_nothing() {
    assert_all_are_right(|output| with_each_line(output, " 3: ", "\n"));
    assert_all_are_right(|output| with_each_line(output, "\x1b[31m", "\x1b[0m  \r\n"));
}

#[test]
fn ordinary_output_and_a_clean_up_around_an_error_change_nothing() {
    let before = "step 1 of 9, error = 0.25\nWARNING: could not find a cache\n".repeat(40);
    let after = "\nrm: cannot remove 'tmp.1': No such file or directory\nfinished on Monday\n";
    assert_all_are_right(|output| [before.as_bytes(), output, after.as_bytes()].concat());
}

#[test]
fn a_healthy_output_is_no_failure_even_if_its_exit_code_is_not_known() {
    for sample in samples().iter().filter(|sample| sample.kind == "fine") {
        assert_eq!(
            mistake(sample, &Record::forgotten(""), &sample.output),
            None
        );
    }
}

#[test]
fn every_id_of_the_table_has_a_sample() {
    let samples = samples();
    for id in KINDS.iter().filter_map(|kind| kind.id) {
        assert!(
            samples.iter().any(|sample| sample.kind == id.name()),
            "{id}"
        );
    }
}

#[test]
fn without_an_error_the_end_is_shown_and_said_to_be_no_more() {
    let output: String = (1..=9).map(|step| format!("step {step}\n")).collect();
    why(
        &failed("9", 3),
        output + "srun: error: n1: task 0: Exited with exit code 3\n",
    )
    .says("exited with code 3")
    .says("no error was found in its output, which ends with:")
    .says("out:9: step 9")
    .never_says("step 5");
    why(&failed("9", 3), "").says("the program has printed nothing");
}

#[test]
fn a_completed_job_is_not_blamed_for_lines_that_only_look_like_a_shells_or_slurms() {
    for line in [
        "mesh: cache.bin: not found, generating it",
        "transcripts: ENST0001: not found",
        "+ grep -c 'There are not enough slots available' old.log",
        "Aborted",
        "old.out:slurmstepd: error: Detected 1 oom_kill event in StepId=9.batch.",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=3.batch.",
    ] {
        why(&failed("9", 0), format!("{line}\n")).says("nothing is known to have gone wrong");
    }
}

#[test]
fn a_kind_is_given_only_to_the_error_that_has_it() {
    let healthy = |lines| "step\n".repeat(lines);
    let no_tool = "./s: line 3: nvidia-smi: command not found\nstart\n";
    for (output, kind, quote) in [
        (
            format!("{no_tool}FileNotFoundError: 'in.csv'\n"),
            "file-missing",
            "in.csv",
        ),
        (
            format!("{no_tool}ERROR: negative volume\n"),
            "-",
            "negative volume",
        ),
        (
            format!(
                "ERROR: negative volume\n{}cp: cannot stat 'a': No such file or directory\n",
                healthy(3)
            ),
            "-",
            "negative volume",
        ),
        (
            format!("cat: a: No such file or directory\n{}", healthy(200)),
            "-",
            "cat: a",
        ),
        (
            "cp: cannot stat 'Debug/warnings/a': No such file or directory\n".into(),
            "file-missing",
            "cannot stat",
        ),
        (
            "ERROR: failed after [00:10<00:00] steps\n".into(),
            "-",
            "ERROR: failed",
        ),
        (
            "./s: line 2: cd: data\r: No such file or directory\n".into(),
            "-",
            "data\\r",
        ),
        (
            "torch.OutOfMemoryError: Allocation on device\n".into(),
            "gpu-memory-full",
            "on device",
        ),
        ("ERROR preflight: no genome\n".into(), "-", "no genome"),
        (
            "*** JOB 3 ON n1 CANCELLED AT noon ***\nValueError: real\n".into(),
            "-",
            "real",
        ),
    ] {
        let sample = Sample {
            name: output.clone(),
            exit_code: 1,
            kind: kind.into(),
            quote: quote.into(),
            output: Vec::new(),
        };
        assert_eq!(mistake(&sample, &failed("9", 1), output.as_bytes()), None);
    }
}

#[test]
fn lines_are_numbered_in_a_large_file_and_a_certain_error_is_found_anywhere() {
    let filler = "0123456789\n".repeat(300_000);
    why(&failed("9", 1), format!("{filler}KeyError: 'x'\n")).says("out:300001: KeyError");
    why(
        &failed("9", 0),
        format!("./s: line 2: bwa: command not found\n{filler}"),
    )
    .says("out:1: ./s: line 2: bwa")
    .says("set -e");
    why(
        &failed("9", 0),
        format!("{filler}./s: line 2: bwa: command not found\n{filler}"),
    )
    .says("out:300001: ./s");
}

/// Runs `script` as Slurm would, and returns its exit code and what `why` says of it.
fn run_and_ask(tree: &Tree, script: &str) -> Run {
    tree.script("job", &format!("#!/bin/bash\n{script}\n"));
    let mut bash = Command::new("bash");
    bash.args(["-c", "exec bash ./job 2>&1"])
        .env("LC_ALL", "C")
        .current_dir(tree.root());
    let run = Run::of(&mut bash, script);
    let answer = why(&failed("9", run.code as u8), &run.text);
    Run {
        code: run.code,
        ..as_run(answer.text)
    }
}

#[test]
fn the_fixes_work_on_real_programs() {
    let tree = Tree::empty();
    tree.script("tools/align", "#!/bin/sh\n")
        .file("plain", "#!/bin/sh\n")
        .script("windows", "#!/bin/sh\r\ntrue\r\n")
        .file("python/fitting.py", "")
        .file("perl/Fitting.pm", "1;")
        .file("data/table.csv", "")
        .file("include/solver.h", "")
        .file(
            "main.c",
            "#include <solver.h>\nint solve(); int main() { return solve(); }",
        )
        .file("solver.c", "int solve() { return 0; }");
    run_and_ask(&tree, "mkdir lib; cc -shared -fPIC solver.c -o lib/libsolver.so && cc -Iinclude main.c -Llib -lsolver -o solver").succeeds();
    // Each has a script that fails, words of the fix, and the script with which a user would follow those.
    for (broken, fix, mended) in [
        ("align", "give its full path", "$PWD/tools/align"),
        ("./plain", "chmod +x ./plain", "chmod +x ./plain; ./plain"),
        (
            "./windows",
            "dos2unix",
            r"sed -i 's/\r//' windows; ./windows",
        ),
        (
            "python3 -c 'import fitting'",
            "activate the environment",
            "PYTHONPATH=python python3 -c 'import fitting'",
        ),
        (
            "perl -MFitting -e1",
            "set PERL5LIB",
            "PERL5LIB=perl perl -MFitting -e1",
        ),
        (
            "./solver",
            "LD_LIBRARY_PATH",
            "LD_LIBRARY_PATH=lib ./solver",
        ),
        ("cc -c main.c", "with -I", "cc -Iinclude -c main.c"),
        ("sort table.csv", "check the path", "sort data/table.csv"),
        (
            "seq 9 > /dev/full",
            "another file system",
            "seq 9 > numbers",
        ),
        (
            "python3 -c 'bytearray(1 << 60)'",
            "make the data smaller",
            "python3 -c 'bytearray(1 << 20)'",
        ),
        (
            "dash -c 'source /dev/null'",
            "#!/bin/bash",
            "bash -c 'source /dev/null'",
        ),
    ] {
        run_and_ask(&tree, broken).fails().says(fix);
        run_and_ask(&tree, mended)
            .succeeds()
            .says("nothing is known to have gone wrong");
    }
}

#[test]
fn a_script_that_goes_on_after_a_certain_error_is_told_to_stop_there() {
    let tree = Tree::empty();
    for command in ["no-such-tool", "sh -c 'kill -SEGV $$'"] {
        let script = format!("{command}\necho done");
        run_and_ask(&tree, &script)
            .succeeds()
            .says("it exited with 0, but its output has this error")
            .says("fix: put `set -e`");
        run_and_ask(&tree, &format!("set -e\n{script}")).fails();
    }
    run_and_ask(&tree, "python3 -c '1 / 0'\necho done")
        .never_says("cause:")
        .says("may have caught")
        .says("ZeroDivisionError");
}
