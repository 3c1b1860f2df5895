//! Programs that change a little and then become the next word: env, taskset, timeout, `uv run`.

use super::command::base_name;
use super::env::{Env, split_assignment};
use super::launch::{Change, Launch};
use super::options::{Options, all_but, only};
use crate::files::Root;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Strips a leading wrapper and applies what it does. `false` if there is none that we fully understand.
pub fn strip(root: &Root, launch: &mut Launch) -> bool {
    let Some((wrapper, words)) = launch.argv.split_first() else {
        return false;
    };
    let (wrapper, words) = (base_name(wrapper).to_owned(), words.to_vec());
    let length =
        |switches, with_value| Some(Options::parse(&words, only(switches, with_value))?.length);
    // The mask, the duration or the priority follows the options.
    let and_one_more = |length: Option<usize>| length.map(|length| length + 1);
    let length = match wrapper.as_str() {
        "env" => apply_env(&words, launch),
        "taskset" => and_one_more(length("a c all-tasks cpu-list", "")),
        "timeout" => and_one_more(length(
            "v verbose foreground preserve-status",
            "k s kill-after signal",
        )),
        "chrt" => and_one_more(length("b f i o r batch fifo idle other rr", "")),
        "numactl" => length(
            "a b l all balancing localalloc",
            "C N P i m p physcpubind cpunodebind interleave membind preferred preferred-many",
        ),
        "nice" => length("", "n adjustment"),
        "ionice" => length("t ignore", "c n class classdata"),
        "stdbuf" => length("", "i o e input output error"),
        "time" => length("a p v verbose", "f o format output"),
        "setsid" => length("w f wait fork", ""),
        "nohup" | "unbuffer" => Some(0),
        "nsys" if words.first().is_some_and(|word| word == "profile") => {
            and_one_more(Options::parse(&words[1..], all_but("")).map(|options| options.length))
        }
        "uv" if words.first().is_some_and(|word| word == "run") => {
            and_one_more(uv_run(root, &words[1..], launch))
        }
        "conda" | "mamba" | "micromamba" if words.first().is_some_and(|word| word == "run") => {
            and_one_more(conda_run(root, &words[1..], launch))
        }
        _ => None,
    };
    let Some(length) = length.filter(|length| *length < words.len()) else {
        return false;
    };
    launch.rebinds_cpus |= matches!(wrapper.as_str(), "taskset" | "numactl");
    launch.argv.drain(..=length);
    if wrapper == "uv"
        && words[..length]
            .iter()
            .any(|word| word == "-m" || word == "--module")
    {
        launch.argv.splice(..0, ["python".into(), "-m".into()]);
    } else if wrapper == "uv" && launch.argv[0].as_encoded_bytes().ends_with(b".py") {
        launch.argv.insert(0, "python".into());
    }
    true
}

fn apply_env(words: &[OsString], launch: &mut Launch) -> Option<usize> {
    let (mut env, mut length) = (launch.env.clone(), 0);
    loop {
        let word = words.get(length)?;
        match (word.to_str().unwrap_or_default(), split_assignment(word)) {
            ("--", _) => {}
            ("-" | "-i" | "--ignore-environment", _) => env = Env::default(),
            ("-u" | "--unset", _) => {
                length += 1;
                env.unset(words.get(length)?.to_str()?);
            }
            (option, _) if option.starts_with('-') => env.unset(
                option
                    .strip_prefix("--unset=")
                    .or(option.strip_prefix("-u"))?,
            ),
            (_, Some((name, value))) => env.set(name, value),
            (_, None) => break,
        }
        length += 1;
    }
    launch.env = env;
    Some(length)
}

fn uv_run(root: &Root, words: &[OsString], launch: &mut Launch) -> Option<usize> {
    let switches = "m module q quiet v verbose frozen locked offline no-sync no-dev all-extras active isolated no-project";
    let options = Options::parse(
        words,
        only(
            switches,
            "p python project directory extra group with package env-file",
        ),
    )?;
    launch.cwd.extend(options.value(&["directory"]));
    let project = launch
        .cwd
        .join(options.value(&["project"]).unwrap_or_default());
    let named = launch.env.raw(if options.has(&["active"]) {
        "VIRTUAL_ENV"
    } else {
        "UV_PROJECT_ENVIRONMENT"
    });
    let nearest = || {
        project
            .ancestors()
            .map(|dir| dir.join(".venv"))
            .find(|venv| root.exists(venv.join("pyvenv.cfg")))
    };
    let makes_its_own = options.has(&["isolated", "no-project", "with", "p", "python", "env-file"]);
    match named
        .map(|dir| project.join(dir))
        .or_else(nearest)
        .filter(|_| !makes_its_own)
    {
        Some(venv) => activate(launch, &venv),
        None => launch.note_change(Change::Likely),
    }
    Some(options.length)
}

fn conda_run(root: &Root, words: &[OsString], launch: &mut Launch) -> Option<usize> {
    let options = Options::parse(
        words,
        only(
            "v no-capture-output live-stream",
            "n p r name prefix root-prefix",
        ),
    )?;
    let named = || {
        let (name, variable) = (options.value(&["n", "name"])?, |name| {
            launch.env.raw(name).map(PathBuf::from)
        });
        let stated = options
            .value(&["r", "root-prefix"])
            .map(PathBuf::from)
            .or(variable("MAMBA_ROOT_PREFIX"));
        let condas =
            variable("CONDA_EXE").and_then(|file| Some(file.ancestors().nth(2)?.to_owned()));
        let usual = ["micromamba", ".local/share/mamba", ".conda"]
            .map(|dir| Some(launch.home()?.join(dir)));
        let mut prefixes = [stated, condas]
            .into_iter()
            .chain(usual)
            .flatten()
            .map(|base| base.join("envs").join(&name));
        prefixes.find(|prefix| root.exists(prefix))
    };
    match options
        .value(&["p", "prefix"])
        .map(|prefix| launch.cwd.join(prefix))
        .or_else(named)
    {
        Some(prefix) => {
            activate(launch, &prefix);
            // Its packages may have activation scripts of their own.
            if root
                .list(prefix.join("etc/conda/activate.d"))
                .is_ok_and(|scripts| !scripts.is_empty())
            {
                launch.note_change(Change::Possible);
            }
        }
        None => launch.note_change(Change::Likely),
    }
    Some(options.length)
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
