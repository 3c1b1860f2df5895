//! What Apptainer's and Singularity's flags, variables and configuration give a container.

use super::command::{self, base_name};
use super::launch::Launch;
use super::options::{Options, UNKNOWN, all_but};
use crate::files::{Root, noted};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::Path;

const SWITCHES: &str = "allow-setuid cleanenv compat contain containall disable-cache dmtcp docker-login e c C f i n p u w \
    fakeroot intel-hpu ipc keep-privs net no-compat no-eval no-home no-https no-init no-oci no-pid no-privs no-tmp-sandbox no-umask \
    nv nvccli oci oom-kill-disable passphrase pid rocm sharens sif-fuse unsquash userns uts writable writable-tmpfs \
    d debug q quiet s silent v verbose nocolor";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Apptainer {
    /// The flag that clears the environment.
    pub clears_environment: Option<String>,
    /// The flag that gives it a /dev and a /dev/shm of its own.
    pub contains: Option<String>,
    pub has_own_network: bool,
    /// It gets the GPU's libraries, or may.
    pub has_gpu_libraries: bool,
    /// What is bound from below /dev.
    pub bound_devices: Vec<String>,
}

/// Also returns the command in the container. `None` unless this starts one, in a way that we understand.
pub fn parse(root: &Root, launch: &mut Launch) -> Option<(Apptainer, Vec<OsString>)> {
    let argv = one_option_a_word(&launch.argv);
    let (name, words) = argv.split_first()?;
    let runtime =
        Some(base_name(name)).filter(|name| ["apptainer", "singularity"].contains(name))?;
    let (subcommand, words) =
        words[Options::parse(words, all_but(SWITCHES))?.length..].split_first()?;
    let options = Options::parse(words, all_but(SWITCHES))
        .filter(|_| subcommand == "exec" || subcommand == "run")?;
    let (image, inside) = words[options.length..].split_first()?;
    if image.as_encoded_bytes().starts_with(b"instance://") {
        return None;
    }
    let variables = |name: &str| {
        ["APPTAINER", "SINGULARITY"].map(|prefix| format!("{prefix}_{}", name.to_uppercase()))
    };
    let is_on = |variable: &String| {
        launch
            .env
            .get(variable)
            .is_some_and(|value| !matches!(value, "" | "0" | "false"))
    };
    let flag = |names: &[&str]| {
        let given = names.iter().find(|name| options.has(&[name]));
        let given = given.map(|name| {
            format!(
                "{}{name}",
                if name.len() > 2 || *name == "nv" {
                    "--"
                } else {
                    "-"
                }
            )
        });
        given.or_else(|| {
            names
                .iter()
                .filter(|name| name.len() > 2 || **name == "nv")
                .flat_map(|name| variables(name))
                .find(is_on)
        })
    };
    let listed = ["bind", "bindpath"]
        .into_iter()
        .flat_map(variables)
        .filter_map(|name| launch.env.get(&name).map(String::from));
    let fields = options
        .all(&["mount"])
        .flatten()
        .flat_map(|mount| mount.split(','));
    let mounted = fields.filter_map(|field| {
        field
            .strip_prefix("src=")
            .or(field.strip_prefix("source="))
            .map(String::from)
    });
    let binds: Vec<_> = options
        .all(&["B", "bind"])
        .flatten()
        .cloned()
        .chain(listed)
        .chain(mounted)
        .collect();
    let sources = || {
        binds
            .iter()
            .flat_map(|list| list.split(','))
            .filter_map(|bind| bind.split(':').next())
    };
    let brings_libraries = sources()
        .any(|source| source.contains("libcuda") || source.contains(UNKNOWN))
        || variables("containlibs").iter().any(is_on);
    let passes_pmi = ["APPTAINERENV_PMI", "SINGULARITYENV_PMI"]
        .iter()
        .any(|prefix| launch.env.has_prefix(prefix))
        || options
            .all(&["env", "env-file"])
            .flatten()
            .any(|value| value.contains("PMI") || !value.contains('='));
    let apptainer = Apptainer {
        clears_environment: flag(&["cleanenv", "containall", "compat", "e", "C"])
            .filter(|_| !passes_pmi),
        contains: flag(&["contain", "containall", "compat", "c", "C"]),
        has_own_network: flag(&["net", "n"]).is_some(),
        has_gpu_libraries: flag(&["nv", "nvccli", "rocm"]).is_some()
            || brings_libraries
            || launch.env.has("SLURM_GPUS_ON_NODE")
                && always_adds_gpus(root, launch, name, runtime),
        bound_devices: sources()
            .filter(|source| Path::new(source).starts_with("/dev") && *source != "/dev/shm")
            .take(32)
            .map(String::from)
            .collect(),
    };
    forget_what_it_replaces(launch, &options, apptainer.clears_environment.is_some());
    Some((
        apptainer,
        if subcommand == "exec" {
            inside.into()
        } else {
            Vec::new()
        },
    ))
}

/// Up to the image, `-eB/data` becomes `-e -B /data`.
fn one_option_a_word(argv: &[OsString]) -> Vec<OsString> {
    let takes_value = |name: &str| !name.contains('=') && all_but(SWITCHES)(name) == Some(1);
    let (mut words, mut rest, mut plain_words) = (Vec::new(), argv.iter(), 0);
    // The runtime, its subcommand and the image.
    while plain_words < 3
        && let Some(word) = rest.next()
    {
        let text = word.to_string_lossy();
        let Some(letters) = text
            .strip_prefix('-')
            .filter(|letters| !letters.starts_with('-'))
        else {
            words.push(word.clone());
            match text.strip_prefix("--") {
                Some(name) if takes_value(name) => words.extend(rest.next().cloned()),
                Some(_) => {}
                None => plain_words += 1,
            }
            continue;
        };
        for (at, letter) in letters.char_indices() {
            words.push(format!("-{letter}").into());
            if takes_value(&letter.to_string()) {
                let attached = letters[at + letter.len_utf8()..].trim_start_matches('=');
                words.extend(if attached.is_empty() {
                    rest.next().cloned()
                } else {
                    Some(attached.into())
                });
                break;
            }
        }
    }
    words.extend(rest.cloned());
    words
}

/// The host's value of such a variable says nothing about the container's.
fn forget_what_it_replaces(launch: &mut Launch, options: &Options, is_clean: bool) {
    let replaces_any = is_clean || options.has(&["env-file"]);
    let is_judged = |name: &str| {
        ["NCCL_", "UCX_", "GLOO_", "MASTER_"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    let inherited = launch.env.iter().filter_map(|(name, _)| {
        let passed = name
            .strip_prefix("APPTAINERENV_")
            .or(name.strip_prefix("SINGULARITYENV_"));
        passed.or((replaces_any && is_judged(name)).then_some(name))
    });
    let given = options
        .all(&["env"])
        .flatten()
        .flat_map(|list| list.split(','))
        .filter_map(|pair| Some(pair.split_once('=')?.0));
    let names: Vec<_> = inherited.chain(given).map(OsString::from).collect();
    names
        .iter()
        .for_each(|name| launch.env.set(name, UNKNOWN.to_string().as_ref()));
}

fn always_adds_gpus(root: &Root, launch: &Launch, name: &OsString, runtime: &str) -> bool {
    let real = command::find(root, launch, name, false).and_then(|path| root.resolve(&path).ok());
    let prefix = real.as_deref().and_then(|path| path.ancestors().nth(2));
    // `singularity` is often a link to apptainer.
    let files = [runtime, "apptainer"].map(|name| format!("etc/{name}/{name}.conf"));
    let mut paths = prefix
        .into_iter()
        .chain([Path::new("/")])
        .flat_map(|prefix| files.iter().map(|file| prefix.join(file)));
    let config = paths
        .find_map(|path| noted(root.read(path)))
        .unwrap_or_default();
    let mut settings = config.lines().filter_map(|line| line.split_once('='));
    settings.any(|(key, value)| {
        ["always use nv", "always use rocm"].contains(&key.trim()) && value.trim() == "yes"
    })
}
