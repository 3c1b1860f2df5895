//! `why` and `usage` for a large array. This program stands in for sacct, since only the time beyond sacct's counts.

use crate::run::Run;
use crate::tree::Tree;
use crate::{command, race};
use std::io::{self, Write};

const TASKS: u32 = 10_000;
const FIRST_NUMBER: u32 = 5000;
const ERRORS: [&str; 3] = [
    include_str!("../../tests/command/samples/errors/python-pool.out"),
    include_str!("../../tests/command/samples/errors/r-file.out"),
    include_str!("../../tests/command/samples/errors/java-heap.out"),
];

pub fn measure(ours: &str) {
    let tree = Tree::empty();
    let progress = "epoch 7 of 90: loss 0.25, validation error 0.31\n".repeat(100);
    for task in 1..=TASKS {
        let error = ERRORS[task as usize % ERRORS.len()];
        tree.file(
            &format!("slurm-{FIRST_NUMBER}_{task}.out"),
            format!("{progress}{error}"),
        );
    }
    tree.link("bin/sacct", std::env::current_exe().unwrap());
    for (subcommand, state, expected) in [
        ("why", "FAILED", "outputs read: "),
        ("usage", "COMPLETED", "#SBATCH"),
    ] {
        let ask = || {
            let mut ask = command(&[ours, subcommand, &FIRST_NUMBER.to_string()]);
            ask.env("PATH", tree.path("bin"))
                .env("STATE", state)
                .current_dir(tree.root());
            ask
        };
        let answer = Run::of(&mut ask(), subcommand);
        let line = answer.between(expected, "\n");
        let [time] = race(5, [&ask]);
        let lines = answer.text.lines().count();
        println!("{subcommand} for {TASKS} tasks: {time:.0} ms, {lines} lines, {expected}{line}");
    }
}

pub fn answer_as_sacct(words: &[String]) {
    let option = |name: &str| words.iter().find_map(|word| word.strip_prefix(name));
    let (Some(mark), Some(format)) = (option("--delimiter="), option("--format=")) else {
        return;
    };
    let state = std::env::var("STATE").unwrap();
    let directory = std::env::current_dir().unwrap();
    let mut out = io::BufWriter::new(io::stdout().lock());
    for task in 1..=TASKS {
        for step in ["", ".batch"] {
            let value = |field: &str| match field {
                "JobID" => format!("{FIRST_NUMBER}_{task}{step}"),
                "JobIDRaw" => format!("{}{step}", FIRST_NUMBER + task),
                "State" => state.clone(),
                "ExitCode" => format!("{}:0", u8::from(state == "FAILED")),
                "NodeList" => format!("n{}", task % 100),
                "Timelimit" => "08:00:00".into(),
                "Elapsed" | "TotalCPU" => format!("00:{:02}:00", 10 + task % 50),
                "UID" => nix::unistd::getuid().to_string(),
                "WorkDir" => directory.display().to_string(),
                "AllocTRES" | "ReqTRES" => "cpu=8,mem=32G,node=1".into(),
                "MaxRSS" => format!("{}M", 20 + task % 500),
                _ => String::new(),
            };
            let values: Vec<String> = format.split(',').map(value).collect();
            writeln!(out, "{}", values.join(mark)).unwrap();
        }
    }
}
