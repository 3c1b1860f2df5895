//! `generate`: the man pages and completions that `make` packages.

use super::common::Done;
use clap_complete::Shell;
use std::fs;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    dir: PathBuf,
}

pub fn run(Arguments { dir }: Arguments, command: clap::Command) -> Done {
    let mut command = command.disable_help_subcommand(true);
    fs::create_dir_all(&dir)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command, "slurm-preflight", &dir)?;
    }
    clap_mangen::generate_to(command, &dir)?;
    Ok(0)
}
