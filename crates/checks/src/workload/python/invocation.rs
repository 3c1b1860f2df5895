//! Python's own command line.

use crate::workload::command::base_name;
use std::ffi::{OsStr, OsString};

/// What Python is told to run.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Script(OsString),
    Module(String),
    Code(String),
    /// It reads from standard input.
    None,
}

/// A command line of Python.
#[derive(Debug)]
pub struct Invocation {
    pub target: Target,
    /// The words that follow the target.
    pub arguments: Vec<OsString>,
    pub ignores_variables: bool,
    pub ignores_user_site: bool,
}

/// Whether it is `python`, `python3` or `python3.12`, and not `python-config`.
pub fn is_interpreter(word: &OsStr) -> bool {
    let Some(version) = base_name(word).strip_prefix("python") else {
        return false;
    };
    let numbers = version.trim_end_matches(['t', 'm']);
    numbers.chars().all(|c| c.is_ascii_digit() || c == '.')
}

impl Invocation {
    /// The script or the module, and what follows it.
    pub fn program_and_arguments(&self) -> Vec<OsString> {
        let first = match &self.target {
            Target::Script(path) => path.clone(),
            Target::Module(name) => name.into(),
            Target::Code(_) | Target::None => OsString::new(),
        };
        let mut words = vec![first];
        words.extend_from_slice(&self.arguments);
        words
    }

    /// The real target, since `-m mpi4py` only runs another program.
    pub fn behind_mpi4py(&self) -> Target {
        match &self.target {
            Target::Module(name) if name == "mpi4py" => Self::parse(&self.arguments).target,
            target => target.clone(),
        }
    }

    /// `words` follow the interpreter's name.
    pub fn parse(words: &[OsString]) -> Self {
        let mut words = words.iter();
        let mut letters = String::new();
        let target = read_up_to_target(&mut words, &mut letters);
        Self {
            target,
            arguments: words.cloned().collect(),
            ignores_variables: letters.contains(['E', 'I']),
            ignores_user_site: letters.contains(['s', 'S', 'I']),
        }
    }
}

/// Takes Python's options and its target from `words`, and adds the switches to `letters`.
fn read_up_to_target(words: &mut std::slice::Iter<OsString>, letters: &mut String) -> Target {
    const WITH_VALUE: [char; 4] = ['c', 'm', 'W', 'X'];
    while let Some(word) = words.next() {
        if word == "-" {
            break;
        }
        let text = word.to_string_lossy();
        let Some(group) = text.strip_prefix('-') else {
            return Target::Script(word.clone());
        };
        if group.starts_with('-') {
            continue;
        }
        let Some(at) = group.find(WITH_VALUE) else {
            letters.push_str(group);
            continue;
        };
        letters.push_str(&group[..at]);
        let (letter, attached) = group[at..].split_at(1);
        let mut value = attached.to_owned();
        if value.is_empty()
            && let Some(next) = words.next()
        {
            value = next.to_string_lossy().into_owned();
        }
        match letter {
            "c" => return Target::Code(value),
            "m" => return Target::Module(value),
            _ => {}
        }
    }
    Target::None
}
