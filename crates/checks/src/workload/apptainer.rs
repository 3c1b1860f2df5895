//! What Apptainer's and Singularity's flags, variables and configuration give a container.

use super::command::{self, base_name};
use super::env::Env;
use super::launch::Launch;
use super::options::{Options, UNKNOWN, all_but, is_in, starts_with_any};
use crate::files::{Root, noted};
use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

const SWITCHES: &str = "allow-setuid cleanenv compat contain containall disable-cache dmtcp docker-login e c C f i n p u w \
    fakeroot intel-hpu ipc keep-privs net no-compat no-eval no-home no-https no-init no-oci no-pid no-privs no-tmp-sandbox no-umask \
    nv nvccli oci oom-kill-disable passphrase pid rocm sharens sif-fuse unsquash userns uts writable writable-tmpfs \
    d debug q quiet s silent v verbose nocolor";
const MOST_BOUND_DEVICES: usize = 32;

/// How a container will differ from its host.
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

/// Returns the container and the command in it, or `None` unless this starts one in a way that we
/// understand.
pub fn parse(root: &Root, launch: &mut Launch) -> Option<(Apptainer, Vec<OsString>)> {
    let argv = one_option_a_word(&launch.argv);
    let (runtime, words) = argv.split_first()?;
    if !matches!(base_name(runtime), "apptainer" | "singularity") {
        return None;
    }
    let global_options = Options::parse(words, all_but(SWITCHES))?;
    let (subcommand, words) = words[global_options.length..].split_first()?;
    if subcommand != "exec" && subcommand != "run" {
        return None;
    }
    let options = Options::parse(words, all_but(SWITCHES))?;
    let (image, inside) = words[options.length..].split_first()?;
    if image.as_encoded_bytes().starts_with(b"instance://") {
        return None;
    }

    let flags = Flags {
        options: &options,
        env: &launch.env,
    };
    let mut apptainer = flags.container();
    if !apptainer.has_gpu_libraries && launch.env.has("SLURM_GPUS_ON_NODE") {
        apptainer.has_gpu_libraries = always_adds_gpus(root, launch, runtime);
    }
    forget_what_it_replaces(launch, &options, &apptainer);
    // With `run`, the image chooses the command.
    let command = if subcommand == "exec" {
        inside.to_vec()
    } else {
        Vec::new()
    };
    Some((apptainer, command))
}

/// What Apptainer is told, by options and by the variables that stand for them.
struct Flags<'a> {
    options: &'a Options,
    env: &'a Env,
}

impl Flags<'_> {
    fn container(&self) -> Apptainer {
        let sources = self.bind_sources();
        let may_bind_cuda = sources
            .iter()
            .any(|source| source.contains("libcuda") || source.contains(UNKNOWN));
        let has_gpu_libraries = self.find(&["nv", "nvccli", "rocm"]).is_some()
            || may_bind_cuda
            || self.variable_that_turns_on("containlibs").is_some();
        let clears_environment = if self.may_pass_pmi() {
            None
        } else {
            self.find(&["cleanenv", "containall", "compat", "e", "C"])
        };
        let devices = sources
            .into_iter()
            .filter(|source| Path::new(source).starts_with("/dev") && source != "/dev/shm");
        Apptainer {
            clears_environment,
            contains: self.find(&["contain", "containall", "compat", "c", "C"]),
            has_own_network: self.find(&["net", "n"]).is_some(),
            has_gpu_libraries,
            bound_devices: devices.take(MOST_BOUND_DEVICES).collect(),
        }
    }

    /// The first of these flags that is on, spelled as the option or the variable that turns it on.
    fn find(&self, names: &[&str]) -> Option<String> {
        let is_long = |name: &str| name.len() > 1;
        for name in names {
            if self.options.has(&[name]) {
                let dashes = if is_long(name) { "--" } else { "-" };
                return Some(format!("{dashes}{name}"));
            }
        }
        let mut long_names = names.iter().filter(|name| is_long(name));
        long_names.find_map(|name| self.variable_that_turns_on(name))
    }

    fn variable_that_turns_on(&self, flag: &str) -> Option<String> {
        variables_for(flag).into_iter().find(|variable| {
            let value = self.env.get(variable).unwrap_or_default();
            !matches!(value, "" | "0" | "false")
        })
    }

    /// The host's side of each bind and mount.
    fn bind_sources(&self) -> Vec<String> {
        let mut lists: Vec<&str> = Vec::new();
        for list in self.options.all(&["B", "bind"]).flatten() {
            lists.push(list);
        }
        for variable in ["bind", "bindpath"].into_iter().flat_map(variables_for) {
            lists.extend(self.env.get(&variable));
        }
        for mount in self.options.all(&["mount"]).flatten() {
            for field in mount.split(',') {
                lists.extend(field.strip_prefix("src=").or(field.strip_prefix("source=")));
            }
        }
        let binds = lists.iter().flat_map(|list| list.split(','));
        binds
            .filter_map(|bind| bind.split(':').next())
            .map(String::from)
            .collect()
    }

    fn may_pass_pmi(&self) -> bool {
        if self.env.has_prefix("APPTAINERENV_PMI") || self.env.has_prefix("SINGULARITYENV_PMI") {
            return true;
        }
        // A value that is no assignment, such as a file's name, may set anything.
        let mut values = self.options.all(&["env", "env-file"]).flatten();
        values.any(|value| value.contains("PMI") || !value.contains('='))
    }
}

/// The variables that stand for a long option.
fn variables_for(flag: &str) -> [String; 2] {
    let flag = flag.to_uppercase();
    [format!("APPTAINER_{flag}"), format!("SINGULARITY_{flag}")]
}

fn takes_value(option: &str) -> bool {
    !option.contains('=') && !is_in(SWITCHES, option)
}

/// Turns `-eB/data` into `-e -B /data`, up to the image.
fn one_option_a_word(argv: &[OsString]) -> Vec<OsString> {
    // These are the runtime, its subcommand and the image.
    const PLAIN_WORDS_UP_TO_THE_IMAGE: usize = 3;
    let mut words = Vec::new();
    let mut rest = argv.iter();
    let mut plain_words = 0;
    while plain_words < PLAIN_WORDS_UP_TO_THE_IMAGE
        && let Some(word) = rest.next()
    {
        let text = word.to_string_lossy();
        if let Some(name) = text.strip_prefix("--") {
            words.push(word.clone());
            if takes_value(name) {
                words.extend(rest.next().cloned());
            }
        } else if let Some(letters) = text.strip_prefix('-') {
            split_letters(letters, &mut rest, &mut words);
        } else {
            words.push(word.clone());
            plain_words += 1;
        }
    }
    words.extend(rest.cloned());
    words
}

/// Adds a word for each letter. One that takes a value ends the group, or takes the next of `rest`.
fn split_letters(letters: &str, rest: &mut std::slice::Iter<OsString>, words: &mut Vec<OsString>) {
    for (at, letter) in letters.char_indices() {
        words.push(format!("-{letter}").into());
        if !takes_value(&letter.to_string()) {
            continue;
        }
        let attached = letters[at + letter.len_utf8()..].trim_start_matches('=');
        if attached.is_empty() {
            words.extend(rest.next().cloned());
        } else {
            words.push(attached.into());
        }
        return;
    }
}

/// The host's value of a variable that Apptainer replaces says nothing about the container's.
fn forget_what_it_replaces(launch: &mut Launch, options: &Options, apptainer: &Apptainer) {
    const JUDGED: &[&str] = &["NCCL_", "UCX_", "GLOO_", "MASTER_"];
    let replaces_any = apptainer.clears_environment.is_some() || options.has(&["env-file"]);
    let mut replaced: Vec<OsString> = Vec::new();
    for (name, _) in launch.env.iter() {
        let passed = name
            .strip_prefix("APPTAINERENV_")
            .or(name.strip_prefix("SINGULARITYENV_"));
        if let Some(passed) = passed {
            replaced.push(passed.into());
        } else if replaces_any && starts_with_any(name, JUDGED) {
            replaced.push(name.into());
        }
    }
    for list in options.all(&["env"]).flatten() {
        for (name, _) in list.split(',').filter_map(|pair| pair.split_once('=')) {
            replaced.push(name.into());
        }
    }
    for name in replaced {
        launch.env.set(&name, UNKNOWN.to_string().as_ref());
    }
}

/// Whether the site's configuration gives every container the GPU's libraries.
fn always_adds_gpus(root: &Root, launch: &Launch, runtime: &OsStr) -> bool {
    let config = read_configuration(root, launch, runtime).unwrap_or_default();
    let mut settings = config.lines().filter_map(|line| line.split_once('='));
    settings.any(|(key, value)| {
        ["always use nv", "always use rocm"].contains(&key.trim()) && value.trim() == "yes"
    })
}

fn read_configuration(root: &Root, launch: &Launch, runtime: &OsStr) -> Option<String> {
    let mut prefixes = Vec::new();
    prefixes.extend(command::installed_prefix(root, launch, runtime));
    prefixes.push(PathBuf::from("/"));
    for prefix in prefixes {
        // `singularity` is often a link to apptainer.
        for name in [base_name(runtime), "apptainer"] {
            let path = prefix.join(format!("etc/{name}/{name}.conf"));
            if let Some(text) = noted(root.read(path)) {
                return Some(text);
            }
        }
    }
    None
}
