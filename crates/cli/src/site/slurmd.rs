//! The running slurmd, and the files from which it gets its environment.

use checks::files::{Reading, Root, Unreadable, optional};
use checks::probe::memlock;
use log::debug;
use protocol::finding::Limit;

/// slurmd.service reads these in this order, so the later one wins.
const ENVIRONMENT_FILES: [&str; 2] = ["/etc/sysconfig/slurmd", "/etc/default/slurmd"];
/// After one of these letters, the rest of a word is a long option's name, or this option's value.
const LAST_OPTION_LETTERS: &str = "-dfFLnN";

pub struct Slurmd {
    /// This is the hard limit.
    pub memlock: Reading<Limit>,
    pub options: Options,
    environment: Reading<String>,
}

impl Slurmd {
    pub fn find(root: &Root) -> Option<Self> {
        let names = root
            .list("/proc")
            .inspect_err(|error| debug!("cannot look for slurmd: {error}"))
            .ok()?;
        let is_slurmd = |pid: &String| {
            root.read(format!("/proc/{pid}/comm"))
                .is_ok_and(|name| name == "slurmd\n")
        };
        let Some(pid) = names.into_iter().find(is_slurmd) else {
            debug!("no process in /proc is named slurmd");
            return None;
        };
        let memlock = hard_memlock(root, &pid);
        let command_line = root
            .read(format!("/proc/{pid}/cmdline"))
            .inspect_err(|error| debug!("assuming that slurmd has no options: {error}"));
        Some(Self {
            memlock,
            options: Options::parse(&command_line.unwrap_or_default()),
            environment: root.read(format!("/proc/{pid}/environ")),
        })
    }

    /// Only root may read slurmd's environment.
    pub fn variable(&self, name: &str) -> Reading<Option<&str>> {
        let environment = self.environment.as_ref().map_err(Clone::clone)?;
        Ok(environment
            .split('\0')
            .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')))
    }
}

fn hard_memlock(root: &Root, pid: &str) -> Reading<Limit> {
    let path = format!("/proc/{pid}/limits");
    let text = root.read(&path)?;
    match memlock::parse_limits(&text) {
        Some(memlock) => Ok(memlock.hard),
        None => Err(Unreadable::malformed(&path, &text)),
    }
}

/// The options of slurmd that change where it logs, and how much.
#[derive(Clone, Copy, Default)]
pub struct Options {
    pub in_foreground: bool,
    pub is_verbose: bool,
    pub has_log_file: bool,
}

impl Options {
    fn parse(command_line: &str) -> Self {
        let mut options = Self::default();
        for word in command_line.split('\0') {
            if word == "--systemd" {
                options.in_foreground = true;
            }
            let Some(letters) = word.strip_prefix('-') else {
                continue;
            };
            for letter in letters.chars() {
                match letter {
                    'D' => options.in_foreground = true,
                    'v' => options.is_verbose = true,
                    'L' => options.has_log_file = true,
                    _ => {}
                }
                if LAST_OPTION_LETTERS.contains(letter) {
                    break;
                }
            }
        }
        options
    }
}

/// What the environment files say about one variable.
pub struct Configured {
    /// This is the file that sets the variable, or else the one in which to set it.
    pub file: &'static str,
    pub value: Option<String>,
}

impl Configured {
    /// Returns `None` if this machine has no such file.
    pub fn read(root: &Root, name: &str) -> Reading<Option<Self>> {
        let mut without_value = None;
        for file in ENVIRONMENT_FILES.into_iter().rev() {
            let Some(text) = optional(root.read(file))? else {
                continue;
            };
            let mut assignments = text.lines().rev().filter_map(|line| line.split_once('='));
            // systemd passes over a line that starts with `export`, and so does this.
            if let Some((_, value)) = assignments.find(|(key, _)| key.trim() == name) {
                return Ok(Some(Self {
                    file,
                    value: Some(value.trim().replace(['"', '\''], "")),
                }));
            }
            without_value.get_or_insert(Self { file, value: None });
        }
        Ok(without_value)
    }
}
