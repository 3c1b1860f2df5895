//! Our predictions beside the real software, in a network namespace with no way out. None of it needs a GPU.

#[path = "../common/run.rs"]
mod run;

mod nccl;
mod wheels;

use run::Run;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

fn installed(name: &str) -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oracles/install.sh");
    let output = Command::new(script)
        .arg(name)
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success(), "cannot install {name}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

fn file_in(dir: &Path, pattern: &str) -> PathBuf {
    glob::glob(&format!("{}/{pattern}", dir.display()))
        .unwrap()
        .next()
        .expect(pattern)
        .unwrap()
}

/// In `dir`, with a network and mounts of its own. `$preflight` is the command.
fn isolated(dir: &Path, script: &str) -> Run {
    let mut command = Command::new("unshare");
    command.args([
        "-rnm",
        "timeout",
        "300",
        "bash",
        "-c",
        &format!("exec 2>&1; ip link set lo up; {script}"),
    ]);
    command
        .current_dir(dir)
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    Run::of(
        command.env("preflight", env!("CARGO_BIN_EXE_slurm-preflight")),
        script,
    )
}
