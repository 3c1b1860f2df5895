//! How `why --output` reads a file where Slurm cannot be asked.

use crate::run::Run;
use crate::tree::{Tree, command};
use crate::why::{KILL, TIME_LIMIT};
use std::os::unix::fs::FileExt;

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
    std::fs::File::create(tree.path("out"))
        .unwrap()
        .write_all_at(b"\nKeyError: 'x'\n", 1 << 40)
        .unwrap();
    without_slurm(&tree, "out").says("out, near its end: KeyError: 'x'");
}

#[test]
fn an_output_is_explained_without_a_job() {
    let tree = Tree::empty();
    let alone = |file: &str| {
        Run::of(
            command(&format!("why --output {}/{file}", tree.root())).env("PATH", ""),
            "why",
        )
    };
    tree.file("kill", KILL)
        .file("slow", format!("epoch 9\n{TIME_LIMIT}"))
        .file("wide", b"\xff\xfea\0");
    alone("kill").says("TIMEOUT").says("cause: oom-kill");
    alone("slow")
        .says("cause: it reached its time limit")
        .says("slow:1: epoch 9");
    alone("wide").exits(1).says("UTF-16");
    alone("none").exits(1).says("No such file");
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
