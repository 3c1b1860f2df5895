//! A library's settings, merged from the environment and from files.

use super::launch::Launch;
use super::nccl_list::parse_number;
use crate::files::{Root, Unreadable, optional};
use protocol::finding::text::excerpt;
use protocol::finding::{Owner, Subject};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

const SYSTEM_DIRS: [&str; 3] = ["/etc", "/usr", "/opt"];
/// A setting whose name has one of these parts may hold a secret or a user's path.
const PRIVATE: [&str; 9] = [
    "TOKEN", "SECRET", "PASS", "_KEY", "_FILE", "_DIR", "_PATH", "_HOME", "_ROOT",
];

/// One setting of a library, and where it was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub name: String,
    pub value: String,
    /// This is `None` for a variable of the environment.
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

    /// Who can change it. A file in a system directory is the site's or the image's.
    pub fn owner(&self, in_container: bool) -> Owner {
        let Some(file) = &self.file else {
            return Owner::Job;
        };
        if !SYSTEM_DIRS.iter().any(|dir| file.starts_with(dir)) {
            return Owner::Job;
        }
        if in_container {
            Owner::Image
        } else {
            Owner::Site
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", excerpt(&self.name), excerpt(&self.value))?;
        if let Some(file) = &self.file {
            write!(f, " (in {})", excerpt(&file.to_string_lossy()))?;
        }
        Ok(())
    }
}

/// The settings of one library that will be in force.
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

    /// The value of the setting `name`, read as the index of a GID.
    pub fn gid_index(&self, name: &str) -> Option<u32> {
        let value = self.value(name)?;
        if name.starts_with("NCCL_") {
            return parse_number(value)?.try_into().ok();
        }
        value.trim().parse().ok()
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

    /// Adds the variables that start with `prefix`.
    pub fn add_variables(&mut self, launch: &Launch, prefix: &str, keep_prefix: bool) {
        for (name, value) in launch.env.with_prefix(prefix) {
            let name = if keep_prefix {
                name
            } else {
                &name[prefix.len()..]
            };
            self.add(name, &value.to_string_lossy(), None);
        }
    }

    /// Adds the names and values that `parse` finds in a file, which need not exist.
    pub fn add_file(
        &mut self,
        root: &Root,
        path: &Path,
        parse: impl Fn(&str) -> Vec<(&str, &str)>,
    ) {
        match optional(root.read(path)) {
            Ok(text) => {
                for (name, value) in parse(&text.unwrap_or_default()) {
                    self.add(name, value, Some(path));
                }
            }
            Err(error) => self.unreadable.push(error),
        }
    }

    /// Hides the values that may be a secret or a user's path, and that no check depends on.
    pub fn hide_private_values(&mut self) {
        for setting in self.by_name.values_mut() {
            if PRIVATE.iter().any(|part| setting.name.contains(part)) {
                setting.value = "(hidden)".into();
            }
        }
    }

    /// Drops what is not judged: a user's file may hold anything.
    pub fn keep_only(&mut self, is_judged: impl Fn(&str) -> bool) {
        self.by_name.retain(|name, _| is_judged(name));
    }
}

/// The name and the value of each line of the form `name = value`.
pub fn assignments<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<(&'a str, &'a str)> {
    lines
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.trim(), value.trim()))
        .collect()
}
