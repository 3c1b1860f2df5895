//! plugstack.conf, read as strictly as Slurm reads it: a line that Slurm loses is a fault to name.

use super::glob::glob;
use checks::files::{Reading, Root, Unreadable};
use log::debug;
use std::fmt;
use std::path::{Path, PathBuf};

const DEEPEST_INCLUDE: u32 = 8;
const MOST_FILES: usize = 1024;
const MOST_ERRORS: usize = 8;
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(Clone, Debug)]
pub struct Place {
    pub file: PathBuf,
    pub line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

/// A line that loads a plugin.
#[derive(Debug)]
pub struct Entry {
    pub place: Place,
    pub is_required: bool,
    pub plugin: PathBuf,
    pub settings: Vec<String>,
}

impl Entry {
    /// Tells whether the plugin's file name contains `part`.
    pub fn is_named(&self, part: &str) -> bool {
        self.plugin
            .file_name()
            .is_some_and(|name| name.to_string_lossy().contains(part))
    }
}

/// A line that has no effect, because Slurm cannot use it.
#[derive(Debug)]
pub struct LostLine {
    pub place: Place,
    pub text: String,
    pub why: &'static str,
}

/// plugstack.conf with all that it includes.
#[derive(Debug, Default)]
pub struct Stack {
    /// These are in the order in which Slurm runs them.
    pub entries: Vec<Entry>,
    pub lost: Vec<LostLine>,
    pub unreadable: Vec<Unreadable>,
    pub files: Vec<PathBuf>,
}

#[derive(Debug, PartialEq)]
pub enum Line<'a> {
    Blank,
    Lost(&'static str),
    Include(&'a str),
    Plugin {
        is_required: bool,
        path: &'a str,
        settings: Vec<&'a str>,
    },
}

pub fn parse_line(line: &str) -> Line<'_> {
    let line = line.split('#').next().unwrap_or_default();
    let mut words = line.split([' ', '\t']).filter(|word| !word.is_empty());
    let Some(keyword) = words.next() else {
        return Line::Blank;
    };
    if line.trim_start_matches(BYTE_ORDER_MARK).trim().is_empty() {
        return Line::Blank;
    }
    if keyword.starts_with(BYTE_ORDER_MARK) {
        return Line::Lost("the file starts with a byte-order mark");
    }
    let path = words.next();
    if path.is_some_and(|path| path.ends_with('\r')) {
        return Line::Lost("it ends in CRLF, and the carriage return becomes part of the path");
    }
    match (keyword, path) {
        ("include", Some(pattern)) => Line::Include(pattern),
        ("optional" | "required", Some(path)) => Line::Plugin {
            is_required: keyword == "required",
            path,
            settings: words
                .map(str::trim)
                .filter(|word| !word.is_empty())
                .collect(),
        },
        _ => Line::Lost("it must be optional, required or include, in lower case, and then a path"),
    }
}

impl Stack {
    pub fn read(file: &Path) -> Reading<Self> {
        let mut stack = Self::default();
        stack.add(file, 0)?;
        Ok(stack)
    }

    fn add(&mut self, file: &Path, depth: u32) -> Reading<()> {
        if depth > DEEPEST_INCLUDE || self.files.len() > MOST_FILES {
            return Err(Unreadable::new(
                file,
                "the includes form a loop, or there are too many",
            ));
        }
        let text = Root::host().read(file)?;
        self.files.push(file.into());
        for (line, text) in (1..).zip(text.split('\n')) {
            let place = Place {
                file: file.into(),
                line,
            };
            match parse_line(text) {
                Line::Blank => {}
                Line::Lost(why) => self.lost.push(LostLine {
                    place,
                    text: text.into(),
                    why,
                }),
                Line::Include(pattern) => self.include(&file.with_file_name(""), pattern, depth),
                Line::Plugin {
                    is_required,
                    path,
                    settings,
                } => {
                    let settings = settings.into_iter().map(String::from).collect();
                    self.entries.push(Entry {
                        place,
                        is_required,
                        plugin: path.into(),
                        settings,
                    });
                }
            }
        }
        Ok(())
    }

    /// As in Slurm, the directory is part of the pattern.
    fn include(&mut self, dir: &Path, pattern: &str, depth: u32) {
        let pattern = dir.join(pattern);
        let files = match glob(&pattern) {
            Ok(files) => files,
            Err(error) => return self.note(Unreadable::io(pattern, &error)),
        };
        if files.is_empty() {
            debug!("no file matches the include {pattern:?}");
        }
        for file in files {
            if let Err(error) = self.add(&file, depth + 1) {
                self.note(error);
            }
        }
    }

    fn note(&mut self, error: Unreadable) {
        if self.unreadable.len() < MOST_ERRORS {
            self.unreadable.push(error);
        } else {
            debug!("{error}");
        }
    }
}
