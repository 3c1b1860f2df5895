//! Each `console` block of the README and the users' guide is run, and must print what it shows.

use crate::lab::{BOTH, Lab, has_accounting, has_old_kernel};

/// The files that the examples use. The guests share no disk, so batch jobs stay on the login node.
const FILES: &str = r#"cd /home/alice; cp /lab/register app
    printf '#!/bin/sh\n#SBATCH -w n1\n/lab/hog 150 solver >/dev/null\n' > job.sh
    printf '#!/bin/sh\n#SBATCH -w n1\n/lab/hog $((SLURM_ARRAY_TASK_ID * 40)) solver >/dev/null\n' > task.sh
    printf '#!/bin/sh\n#SBATCH -w n1\npython3 -c "import torch"\n' > fit.sh
    printf '#!/bin/sh\n[ $SLURM_PROCID = 0 ] && exec sleep 999\nexec /lab/hog 150 solver >/dev/null\n' | install /dev/stdin solver
    "#;

/// Without the figures that change from run to run. Those in an option stay.
fn shape(line: &str) -> String {
    let word = |word: &str| match word.contains("--") {
        true => word.to_owned(),
        false => word
            .replace(|c: char| c.is_ascii_digit() || c == '.', "")
            .replace("KiB", "MiB"),
    };
    let (line, _) = line
        .split_once("next time, ask for --mem=")
        .unwrap_or((line, ""));
    line.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

/// The pages show a kernel that has `memory.peak`. Without it, each need is only a lower bound.
fn as_on_a_new_kernel(output: &str) -> String {
    if !has_old_kernel() {
        return output.into();
    }
    output
        .replace("needed at least ", "needed ")
        .replace(" (a short spike may not have been seen)", "")
}

fn follow(page: &str) {
    let lab = Lab::take();
    lab.change(
        BOTH,
        FILES,
        "cd /home/alice; rm -f app solver job.sh task.sh fit.sh slurm-*.out",
    );
    let blocks = page
        .split("```console")
        .skip(1)
        .filter_map(|rest| rest.split("```").next());
    let examples: Vec<_> = blocks
        .flat_map(|block| block.split("\n$ ").skip(1))
        .collect();
    assert!(!examples.is_empty());
    // The number that the page gives to the latest job, and its real one.
    let mut job = (String::from("none"), String::new());
    for example in examples {
        let (command, shown) = example.split_once('\n').unwrap_or((example, ""));
        let run = lab.run(&command.replace(&job.0, &job.1));
        if let Some(number) = shown.strip_prefix("Submitted batch job ") {
            job = (number.trim().into(), run.between("batch job ", "\n").into());
        }
        lab.await_no_jobs();
        // The program's own lines, and Slurm's, may be left out.
        let is_shown = |line: &&str| {
            line.starts_with("preflight: ")
                || ["sbatch", "slurm-preflight"]
                    .iter()
                    .any(|name| command.starts_with(name))
        };
        let output = as_on_a_new_kernel(&run.text);
        let printed: Vec<_> = output.lines().filter(is_shown).map(shape).collect();
        run.expect(
            printed == shown.lines().map(shape).collect::<Vec<_>>(),
            shown,
        );
    }
}

#[test]
fn the_readmes_examples_are_real() {
    follow(include_str!("../../README.md"));
}

#[test]
fn the_examples_in_the_users_guide_are_real() {
    // Only sacct knows the command that runs an array again.
    if has_accounting() {
        follow(include_str!("../../docs/users.md"));
    }
}
