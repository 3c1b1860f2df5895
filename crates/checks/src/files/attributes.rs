//! An open directory of the kernel's one-value files, which knows its path for messages.

use super::journal::{self, Entry, Journal};
use super::reading::{Reading, Unreadable, read_text};
use std::path::PathBuf;
use std::sync::Arc;
use sys::Dir;

/// An open directory in /sys or /proc.
#[derive(Debug)]
pub struct Attributes {
    pub dir: Dir,
    pub path: PathBuf,
    pub(super) journal: Option<Arc<Journal>>,
}

impl Attributes {
    pub fn of(dir: Dir, path: PathBuf) -> Self {
        Self {
            dir,
            path,
            journal: None,
        }
    }

    pub fn subdir(&self, name: &str) -> Reading<Self> {
        let path = self.path.join(name.trim_start_matches('/'));
        let open = || {
            self.dir
                .subdir(name)
                .map_err(|error| Unreadable::io(&path, &error))
        };
        let dir = journal::pass(&self.journal, &path, open, |_| Entry::Directory(&[]))?;
        Ok(Self {
            dir,
            path,
            journal: self.journal.clone(),
        })
    }

    /// Reads a file and parses its trimmed text. The file counts as malformed if `parse` returns `None`.
    pub fn parse<T>(&self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Reading<T> {
        let path = self.path.join(name);
        log::trace!("reading {}", path.display());
        let read = || {
            self.dir
                .file(name)
                .and_then(read_text)
                .map_err(|error| Unreadable::io(&path, &error))
        };
        let text = journal::pass(&self.journal, &path, read, |text| Entry::Text(text))?;
        parse(text.trim()).ok_or_else(|| Unreadable::malformed(path, &text))
    }

    /// Reads a file that must not be empty.
    pub fn text(&self, name: &str) -> Reading<String> {
        self.parse(name, |text| {
            if text.is_empty() {
                return None;
            }
            Some(text.to_owned())
        })
    }

    pub fn number(&self, name: &str) -> Reading<u64> {
        self.parse(name, |text| text.parse().ok())
    }
}
