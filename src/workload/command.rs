//! Finds the program in a command line, as Slurm and the usual wrappers will.

use super::env::{Env, split_assignment};
use super::launch::Launch;
use crate::files::Root;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const CONTAINER_LAUNCHERS: [&str; 11] = [
    "apptainer",
    "singularity",
    "podman",
    "podman-hpc",
    "docker",
    "ch-run",
    "enroot",
    "shifter",
    "sarus",
    "bwrap",
    "nerdctl",
];

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    None,
    NotFound,
    Found(PathBuf),
    /// What runs inside is out of our sight, unless it is `slurm-preflight exec`.
    Container {
        launcher: String,
        checks_itself: bool,
    },
}

pub fn container_launcher(argv: &[OsString]) -> Option<Command> {
    let launcher = base_name(argv.first()?);
    let checks_itself = argv.iter().any(|word| base_name(word) == "slurm-preflight");
    CONTAINER_LAUNCHERS
        .contains(&launcher)
        .then(|| Command::Container { launcher: launcher.into(), checks_itself })
}

/// Strips the wrappers from `launch.argv`, and applies what they do to the rest of `launch`.
pub fn look_through_wrappers(root: &Root, launch: &mut Launch) -> Command {
    // Slurm falls back on the working directory; execvp, which wrappers use, does not.
    let mut tries_cwd = launch.in_plugin();
    let was_placed = launch.env.places_a_task();
    for _ in 0..8 {
        let Some(length) = wrapper_length(launch) else { break };
        launch.argv.drain(..length);
        tries_cwd = false;
    }
    launch.lost_its_environment |= launch.tasks > 1 && was_placed && !launch.env.places_a_task();
    let Some(name) = launch.argv.first() else { return Command::None };
    container_launcher(&launch.argv).unwrap_or_else(|| match find(root, launch, name, tries_cwd) {
        Some(path) => Command::Found(path),
        None => Command::NotFound,
    })
}

pub fn find(root: &Root, launch: &Launch, name: &OsStr, tries_cwd: bool) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(launch.cwd.join(name));
    }
    let path = launch.env.raw("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref());
    let dirs = std::env::split_paths(path).chain(tries_cwd.then(PathBuf::new));
    let is_executable =
        |path: &PathBuf| root.metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    dirs.map(|dir| launch.cwd.join(dir).join(name)).find(is_executable)
}

pub fn base_name(word: &OsStr) -> &str {
    Path::new(word).file_name().and_then(OsStr::to_str).unwrap_or_default()
}

/// How many words belong to a leading wrapper. `None` if there is none that we fully understand.
fn wrapper_length(launch: &mut Launch) -> Option<usize> {
    let (wrapper, words) = launch.argv.split_first()?;
    let wrapper = base_name(wrapper);
    let length = match wrapper {
        "env" => {
            let (length, env) = apply_env(words, launch.env.clone())?;
            (length < words.len()).then(|| launch.env = env)?;
            length
        }
        // The mask or the list of CPUs follows the options.
        "taskset" => options_length(words, &["-a", "-c", "--all-tasks", "--cpu-list"], &[])? + 1,
        "numactl" => options_length(
            words,
            &["-a", "-b", "-l", "--all", "--balancing", "--localalloc"],
            &[
                "-C",
                "-N",
                "-P",
                "-i",
                "-m",
                "-p",
                "--physcpubind",
                "--cpunodebind",
                "--interleave",
                "--membind",
                "--preferred",
                "--preferred-many",
            ],
        )?,
        "nice" => options_length(words, &[], &["-n", "--adjustment"])?,
        "stdbuf" => options_length(words, &[], &["-i", "-o", "-e", "--input", "--output", "--error"])?,
        "time" => {
            options_length(words, &["-a", "-p", "-v", "--verbose"], &["-f", "-o", "--format", "--output"])?
        }
        "nohup" => 0,
        _ => return None,
    };
    launch.rebinds_cpus |= matches!(wrapper, "taskset" | "numactl");
    (length < words.len()).then_some(length + 1)
}

fn options_length(words: &[OsString], bare: &[&str], with_value: &[&str]) -> Option<usize> {
    let mut length = 0;
    while let Some(word) = words.get(length)?.to_str().filter(|word| word.starts_with('-')) {
        length += match word {
            "--" => return Some(length + 1),
            _ if bare.contains(&word) => 1,
            _ if with_value.contains(&word) => 2,
            _ if with_value.iter().any(|option| word.starts_with(option)) => 1,
            _ => return None,
        };
    }
    Some(length)
}

fn apply_env(words: &[OsString], mut env: Env) -> Option<(usize, Env)> {
    let mut length = 0;
    while let Some(word) = words.get(length) {
        match (word.to_str().unwrap_or_default(), split_assignment(word)) {
            ("--", _) => {}
            ("-" | "-i" | "--ignore-environment", _) => env = Env::default(),
            ("-u" | "--unset", _) => {
                length += 1;
                env.unset(words.get(length)?.to_str()?);
            }
            (option, _) if option.starts_with('-') => {
                env.unset(option.strip_prefix("--unset=").or(option.strip_prefix("-u"))?)
            }
            (_, Some((name, value))) => env.set(name, value),
            (_, None) => break,
        }
        length += 1;
    }
    Some((length, env))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unwrap(line: &str) -> Launch {
        let argv = line.split(' ').map(OsString::from).collect();
        let mut launch =
            Launch { argv, env: [("KEPT", "1"), ("GONE", "1")].into_iter().collect(), ..Launch::default() };
        look_through_wrappers(&Root::host(), &mut launch);
        launch
    }

    #[test]
    fn wrappers_are_looked_through_and_their_effects_kept() {
        let launch = unwrap("/usr/bin/env -u GONE A=b taskset -c 0-3 numactl --membind=0 -N 1 ./app -x");
        assert_eq!(launch.argv, ["./app", "-x"]);
        assert_eq!(
            (launch.env.get("A"), launch.env.has("KEPT"), launch.env.has("GONE")),
            (Some("b"), true, false)
        );
        assert!(launch.rebinds_cpus);
    }

    #[test]
    fn a_wrapper_that_we_do_not_understand_is_the_program() {
        for line in ["env -S x ./app", "env A=b", "taskset -p 1 2", "numactl --hardware"] {
            assert_eq!(unwrap(line).argv.len(), line.split(' ').count(), "{line}");
        }
    }
}
