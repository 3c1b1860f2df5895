//! Python's own command line.

use crate::workload::command::base_name;
use std::ffi::{OsStr, OsString};

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Script(OsString),
    Module(String),
    Code(String),
    /// It reads from standard input.
    None,
}

#[derive(Debug)]
pub struct Invocation {
    pub target: Target,
    pub arguments: Vec<OsString>,
    pub ignores_variables: bool,
    pub ignores_user_site: bool,
}

/// `python`, `python3` or `python3.12`, and not `python-config`.
pub fn is_interpreter(word: &OsStr) -> bool {
    let version = base_name(word).strip_prefix("python");
    version.is_some_and(|version| {
        version
            .trim_end_matches(['t', 'm'])
            .chars()
            .all(|c| c.is_ascii_digit() || c == '.')
    })
}

impl Invocation {
    /// The script or the module, and what follows it.
    pub fn program_and_arguments(&self) -> Vec<OsString> {
        let first = match &self.target {
            Target::Script(path) => path.clone(),
            Target::Module(name) => name.into(),
            Target::Code(_) | Target::None => OsString::new(),
        };
        [&[first][..], &self.arguments].concat()
    }

    /// `-m mpi4py` only runs another program.
    pub fn behind_mpi4py(&self) -> Target {
        match &self.target {
            Target::Module(name) if name == "mpi4py" => Self::parse(&self.arguments).target,
            target => target.clone(),
        }
    }

    /// `words` follow the interpreter's name.
    pub fn parse(words: &[OsString]) -> Self {
        let (mut words, mut letters) = (words.iter(), String::new());
        let target = loop {
            let Some(word) = words.next().filter(|word| *word != "-") else {
                break Target::None;
            };
            let text = word.to_string_lossy();
            let Some(group) = text.strip_prefix('-') else {
                break Target::Script(word.clone());
            };
            if group.starts_with('-') {
                continue;
            }
            let (switches, with_value) =
                group.split_at(group.find(['c', 'm', 'W', 'X']).unwrap_or(group.len()));
            letters += switches;
            let Some((letter, attached)) = with_value.split_at_checked(1) else {
                continue;
            };
            let value = match attached {
                "" => words
                    .next()
                    .map(|word| word.to_string_lossy().into_owned())
                    .unwrap_or_default(),
                _ => attached.into(),
            };
            match letter {
                "c" => break Target::Code(value),
                "m" => break Target::Module(value),
                _ => {}
            }
        };
        Self {
            target,
            arguments: words.cloned().collect(),
            ignores_variables: letters.contains(['E', 'I']),
            ignores_user_site: letters.contains(['s', 'S', 'I']),
        }
    }
}
