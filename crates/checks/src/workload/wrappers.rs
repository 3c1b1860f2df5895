//! Looks through programs that change a little and then become the next word: env, taskset,
//! timeout, `uv run`.

use super::command::{base_name, prefix_of};
use super::env::{Env, split_assignment};
use super::launch::{Change, Launch};
use super::options::{Options, all_but, is_python_file, only};
use crate::files::Root;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Strips a leading wrapper and applies what it does. Returns `false` if there is none that we
/// fully understand.
pub fn strip(root: &Root, launch: &mut Launch) -> bool {
    let Some((wrapper, words)) = launch.argv.split_first() else {
        return false;
    };
    let wrapper = base_name(wrapper).to_owned();
    let words = words.to_vec();
    let Some(length) = apply(root, launch, &wrapper, &words) else {
        return false;
    };
    if length >= words.len() {
        // No command follows.
        return false;
    }
    launch.rebinds_cpus |= matches!(wrapper.as_str(), "taskset" | "numactl");
    launch.argv.drain(..=length);
    if wrapper == "uv" {
        add_uvs_interpreter(launch, &words[..length]);
    }
    true
}

/// Applies what a wrapper does, and returns how many of the words after its name are its own.
fn apply(root: &Root, launch: &mut Launch, wrapper: &str, words: &[OsString]) -> Option<usize> {
    let options = |switches, with_value| {
        let options = Options::parse(words, only(switches, with_value))?;
        Some(options.length)
    };
    // The mask, the duration or the priority follows the options.
    let options_and_operand = |switches, with_value| Some(options(switches, with_value)? + 1);
    match wrapper {
        "env" => apply_env(words, launch),
        "taskset" => options_and_operand("a c all-tasks cpu-list", ""),
        "timeout" => options_and_operand(
            "v verbose foreground preserve-status",
            "k s kill-after signal",
        ),
        "chrt" => options_and_operand("b f i o r batch fifo idle other rr", ""),
        "numactl" => options(
            "a b l all balancing localalloc",
            "C N P i m p physcpubind cpunodebind interleave membind preferred preferred-many",
        ),
        "nice" => options("", "n adjustment"),
        "ionice" => options("t ignore", "c n class classdata"),
        "stdbuf" => options("", "i o e input output error"),
        "time" => options("a p v verbose", "f o format output"),
        "setsid" => options("w f wait fork", ""),
        "nohup" | "unbuffer" => Some(0),
        _ => apply_subcommand(root, launch, wrapper, words),
    }
}

/// This is `apply` for a program that is a wrapper only with a certain subcommand.
fn apply_subcommand(
    root: &Root,
    launch: &mut Launch,
    wrapper: &str,
    words: &[OsString],
) -> Option<usize> {
    let (subcommand, words) = words.split_first()?;
    let length_of_options = match (wrapper, subcommand.to_str()?) {
        ("nsys", "profile") => Options::parse(words, all_but(""))?.length,
        ("uv", "run") => uv_run(root, words, launch)?,
        ("conda" | "mamba" | "micromamba", "run") => conda_run(root, words, launch)?,
        _ => return None,
    };
    Some(1 + length_of_options)
}

/// `uv run` starts Python by itself for a module or a script.
fn add_uvs_interpreter(launch: &mut Launch, uvs_words: &[OsString]) {
    if uvs_words
        .iter()
        .any(|word| word == "-m" || word == "--module")
    {
        launch.argv.splice(..0, ["python".into(), "-m".into()]);
    } else if is_python_file(&launch.argv[0]) {
        launch.argv.insert(0, "python".into());
    }
}

fn apply_env(words: &[OsString], launch: &mut Launch) -> Option<usize> {
    // The launch stays as it is unless all the words are understood.
    let mut env = launch.env.clone();
    let mut length = 0;
    loop {
        let word = words.get(length)?;
        match word.to_str().unwrap_or_default() {
            "--" => {}
            "-" | "-i" | "--ignore-environment" => env = Env::default(),
            "-u" | "--unset" => {
                length += 1;
                env.unset(words.get(length)?.to_str()?);
            }
            option if option.starts_with('-') => {
                let name = option
                    .strip_prefix("--unset=")
                    .or(option.strip_prefix("-u"))?;
                env.unset(name);
            }
            _ => {
                let Some((name, value)) = split_assignment(word) else {
                    break;
                };
                env.set(name, value);
            }
        }
        length += 1;
    }
    launch.env = env;
    Some(length)
}

fn uv_run(root: &Root, words: &[OsString], launch: &mut Launch) -> Option<usize> {
    const SWITCHES: &str = "m module q quiet v verbose frozen locked offline no-sync no-dev all-extras active isolated no-project";
    const WITH_VALUE: &str = "p python project directory extra group with package env-file";
    let options = Options::parse(words, only(SWITCHES, WITH_VALUE))?;
    if let Some(dir) = options.value(&["directory"]) {
        launch.cwd.push(dir);
    }
    let makes_its_own = options.has(&["isolated", "no-project", "with", "p", "python", "env-file"]);
    match uvs_venv(root, launch, &options) {
        Some(venv) if !makes_its_own => activate(launch, &venv),
        _ => launch.note_change(Change::Likely),
    }
    Some(options.length)
}

/// The venv that a variable names, or else the one that is nearest to the project.
fn uvs_venv(root: &Root, launch: &Launch, options: &Options) -> Option<PathBuf> {
    let project = launch
        .cwd
        .join(options.value(&["project"]).unwrap_or_default());
    let variable = if options.has(&["active"]) {
        "VIRTUAL_ENV"
    } else {
        "UV_PROJECT_ENVIRONMENT"
    };
    if let Some(dir) = launch.env.raw(variable) {
        return Some(project.join(dir));
    }
    project
        .ancestors()
        .map(|dir| dir.join(".venv"))
        .find(|venv| root.exists(venv.join("pyvenv.cfg")))
}

fn conda_run(root: &Root, words: &[OsString], launch: &mut Launch) -> Option<usize> {
    const SWITCHES: &str = "v no-capture-output live-stream";
    const WITH_VALUE: &str = "n p r name prefix root-prefix";
    let options = Options::parse(words, only(SWITCHES, WITH_VALUE))?;
    let Some(prefix) = condas_prefix(root, launch, &options) else {
        launch.note_change(Change::Likely);
        return Some(options.length);
    };
    activate(launch, &prefix);
    // Its packages may have activation scripts of their own.
    let scripts = root.list(prefix.join("etc/conda/activate.d"));
    if scripts.is_ok_and(|scripts| !scripts.is_empty()) {
        launch.note_change(Change::Possible);
    }
    Some(options.length)
}

/// The environment that the options give, by its path or by its name.
fn condas_prefix(root: &Root, launch: &Launch, options: &Options) -> Option<PathBuf> {
    if let Some(prefix) = options.value(&["p", "prefix"]) {
        return Some(launch.cwd.join(prefix));
    }
    let name = options.value(&["n", "name"])?;
    conda_installations(launch, options)
        .iter()
        .map(|base| base.join("envs").join(&name))
        .find(|prefix| root.exists(prefix))
}

/// The directories whose `envs` may hold a named environment, the likeliest first.
fn conda_installations(launch: &Launch, options: &Options) -> Vec<PathBuf> {
    let mut bases = Vec::new();
    if let Some(base) = options.value(&["r", "root-prefix"]) {
        bases.push(base.into());
    } else if let Some(base) = launch.env.raw("MAMBA_ROOT_PREFIX") {
        bases.push(base.into());
    }
    if let Some(conda) = launch.env.raw("CONDA_EXE")
        && let Some(base) = prefix_of(conda.as_ref())
    {
        bases.push(base.into());
    }
    if let Some(home) = launch.home() {
        for dir in ["micromamba", ".local/share/mamba", ".conda"] {
            bases.push(home.join(dir));
        }
    }
    bases
}

/// Puts a Python environment first in `PATH`.
pub fn activate(launch: &mut Launch, prefix: &Path) {
    let mut path = prefix.join("bin").into_os_string();
    path.push(":");
    path.push(launch.env.raw("PATH").unwrap_or_default());
    launch.env.set("PATH".as_ref(), &path);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unwrap(line: &str) -> Launch {
        let argv = line.split(' ').map(OsString::from).collect();
        let mut launch = Launch {
            argv,
            env: [("KEPT", "1"), ("GONE", "1")].into_iter().collect(),
            ..Launch::default()
        };
        while strip(&Root::host(), &mut launch) {}
        launch
    }

    #[test]
    fn wrappers_are_looked_through_and_their_effects_kept() {
        let launch = unwrap(
            "/usr/bin/env -u GONE A=b timeout -k 5 1h nice -n5 stdbuf -oL taskset -c 0-3 numactl --membind=0 -N 1 ./app -x",
        );
        assert_eq!(launch.argv, ["./app", "-x"]);
        assert_eq!(
            (
                launch.env.get("A"),
                launch.env.has("KEPT"),
                launch.env.has("GONE")
            ),
            (Some("b"), true, false)
        );
        assert!(launch.rebinds_cpus);
    }

    #[test]
    fn a_wrapper_that_we_do_not_understand_is_the_program() {
        for line in [
            "env -S x ./app",
            "env A=b",
            "taskset -p 1 2",
            "numactl --hardware",
            "timeout 5",
        ] {
            assert_eq!(unwrap(line).argv.len(), line.split(' ').count(), "{line}");
        }
    }
}
