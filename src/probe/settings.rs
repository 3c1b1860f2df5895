//! NCCL's, UCX's and Open MPI's settings, merged from the environment and files as they do it.

use super::program::Program;
use super::root::optional;
use super::{Launch, Root, Unreadable};
use crate::finding::Owner;
use crate::finding::text::excerpt;
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub name: String,
    pub value: String,
    /// `None` for the environment.
    pub file: Option<PathBuf>,
}

impl Setting {
    pub fn owner(&self, in_container: bool) -> Owner {
        match &self.file {
            Some(file)
                if file.starts_with("/etc") || file.starts_with("/usr") || file.starts_with("/opt") =>
            {
                if in_container {
                    Owner::Image
                } else {
                    Owner::Site
                }
            }
            _ => Owner::Job,
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", excerpt(&self.name), excerpt(&self.value))?;
        self.file.iter().try_for_each(|file| write!(f, " (in {})", excerpt(&file.to_string_lossy())))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    by_name: BTreeMap<String, Setting>,
    /// With any of these, a setting may be other than it seems.
    pub unreadable: Vec<Unreadable>,
}

impl Settings {
    pub fn get(&self, name: &str) -> Option<&Setting> {
        self.by_name.get(name)
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.get(name).map(|setting| setting.value.as_str())
    }

    pub fn all(&self) -> impl Iterator<Item = &Setting> {
        self.by_name.values()
    }

    pub fn gid_index(&self, name: &str) -> Option<u32> {
        self.value(name)?.trim().parse().ok()
    }

    /// The first to set a name keeps it, so sources are added from the strongest down.
    fn add(&mut self, name: &str, value: &str, file: Option<&Path>) {
        let setting = || Setting { name: name.into(), value: value.into(), file: file.map(Path::to_owned) };
        self.by_name.entry(name.into()).or_insert_with(setting);
    }

    fn from_env(launch: &Launch, prefix: &str, keep_prefix: bool) -> Self {
        let mut settings = Self::default();
        for (name, value) in launch.env.with_prefix(prefix) {
            settings.add(
                if keep_prefix { name } else { &name[prefix.len()..] },
                &value.to_string_lossy(),
                None,
            );
        }
        settings
    }

    fn add_file(&mut self, root: &Root, path: &Path, parse: fn(&str) -> Vec<(&str, &str)>) {
        match optional(root.read(path)) {
            Ok(text) => parse(&text.unwrap_or_default())
                .into_iter()
                .for_each(|(name, value)| self.add(name, value, Some(path))),
            Err(error) => self.unreadable.push(error),
        }
    }
}

pub fn read_nccl(root: &Root, launch: &Launch) -> Settings {
    let mut settings = Settings::from_env(launch, "NCCL_", true);
    let chosen =
        launch.env.raw("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(|path| launch.cwd.join(path));
    let personal = chosen.or_else(|| Some(launch.home()?.join(".nccl.conf")));
    for path in personal.into_iter().chain(["/etc/nccl.conf".into()]) {
        settings.add_file(root, &path, parse_nccl);
    }
    settings
}

/// NCCL trims and unquotes nothing, and the first line for a name wins.
pub fn parse_nccl(text: &str) -> Vec<(&str, &str)> {
    text.split('\n').filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('=')).collect()
}

pub fn read_ucx(root: &Root, launch: &Launch, program: &Program) -> Settings {
    let mut settings = Settings::from_env(launch, "UCX_", true);
    let beside_library =
        program.library("libucs.").and_then(|library| Some(library.path.parent()?.join("../etc/ucx")));
    let chosen = launch.env.raw("UCX_CONFIG_DIR").map(|dir| launch.cwd.join(dir));
    for dir in [Some(launch.cwd.clone()), chosen, launch.home(), beside_library, Some("/etc/ucx".into())]
        .into_iter()
        .flatten()
    {
        settings.add_file(root, &dir.join("ucx.conf"), parse_ucx);
    }
    settings
}

/// An INI file in which the last line for a name wins. Sections apply only to certain CPUs and
/// vendors, so what follows the first is left out.
pub fn parse_ucx(text: &str) -> Vec<(&str, &str)> {
    let lines =
        text.trim_start_matches('\u{feff}').lines().map(str::trim).take_while(|line| !line.starts_with('['));
    let mut pairs = assignments(
        lines
            .filter(|line| !line.starts_with(['#', ';']))
            .map(|line| line.split(" ;").next().unwrap_or(line)),
    );
    pairs.reverse();
    pairs
}

pub fn read_open_mpi(root: &Root, launch: &Launch, system_file: Option<&Path>) -> Settings {
    let mut settings = Settings::from_env(launch, "OMPI_MCA_", false);
    let personal = launch.home().map(|home| home.join(".openmpi/mca-params.conf"));
    for path in personal.as_deref().into_iter().chain(system_file) {
        settings.add_file(root, path, parse_open_mpi);
    }
    settings
}

/// The last line for a name wins.
pub fn parse_open_mpi(text: &str) -> Vec<(&str, &str)> {
    assignments(text.lines().rev().filter(|line| !line.trim_start().starts_with('#')))
}

fn assignments<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<(&'a str, &'a str)> {
    lines.filter_map(|line| line.split_once('=')).map(|(name, value)| (name.trim(), value.trim())).collect()
}
