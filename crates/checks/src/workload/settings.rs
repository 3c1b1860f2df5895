//! A library's settings, merged from the environment and from files.

use super::launch::Launch;
use crate::files::{Root, Unreadable, optional};
use protocol::finding::text::excerpt;
use protocol::finding::{Owner, Subject};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub name: String,
    pub value: String,
    /// `None` for the environment.
    pub file: Option<PathBuf>,
}

impl Setting {
    pub fn from_env(launch: &Launch, name: &str) -> Option<Self> {
        Some(Self {
            name: name.into(),
            value: launch.env.get(name)?.into(),
            file: None,
        })
    }

    pub fn subject(&self) -> Subject {
        Subject::Setting(excerpt(&self.name))
    }

    pub fn owner(&self, in_container: bool) -> Owner {
        match &self.file {
            Some(file)
                if file.starts_with("/etc")
                    || file.starts_with("/usr")
                    || file.starts_with("/opt") =>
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
        self.file
            .iter()
            .try_for_each(|file| write!(f, " (in {})", excerpt(&file.to_string_lossy())))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
        let setting = || Setting {
            name: name.into(),
            value: value.into(),
            file: file.map(Path::to_owned),
        };
        self.by_name.entry(name.into()).or_insert_with(setting);
    }

    pub fn add_variables(&mut self, launch: &Launch, prefix: &str, keep_prefix: bool) {
        for (name, value) in launch.env.with_prefix(prefix) {
            self.add(
                if keep_prefix {
                    name
                } else {
                    &name[prefix.len()..]
                },
                &value.to_string_lossy(),
                None,
            );
        }
    }

    pub fn add_file(
        &mut self,
        root: &Root,
        path: &Path,
        parse: impl Fn(&str) -> Vec<(&str, &str)>,
    ) {
        match optional(root.read(path)) {
            Ok(text) => parse(&text.unwrap_or_default())
                .into_iter()
                .for_each(|(name, value)| self.add(name, value, Some(path))),
            Err(error) => self.unreadable.push(error),
        }
    }

    /// Hides the values that may be a secret or a user's path, and that no check depends on.
    pub fn hide_private_values(&mut self) {
        let is_private = |name: &str| {
            [
                "TOKEN", "SECRET", "PASS", "_KEY", "_FILE", "_DIR", "_PATH", "_HOME", "_ROOT",
            ]
            .iter()
            .any(|part| name.contains(part))
        };
        for setting in self
            .by_name
            .values_mut()
            .filter(|setting| is_private(&setting.name))
        {
            setting.value = "(hidden)".into();
        }
    }

    /// Drops what is not judged: a user's file may hold anything.
    pub fn keep_only(&mut self, is_judged: impl Fn(&str) -> bool) {
        self.by_name.retain(|name, _| is_judged(name));
    }
}

pub fn assignments<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<(&'a str, &'a str)> {
    lines
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.trim(), value.trim()))
        .collect()
}
