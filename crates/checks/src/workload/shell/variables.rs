//! Sets a script's variables, and expands the words that use them.

use super::state::Shell;
use super::syntax::{Piece, Statement, Word, is_name_character, literal};
use crate::workload::launch::Change;
use crate::workload::options::UNKNOWN;
use std::collections::HashSet;
use std::ffi::OsString;

/// A script can double a variable in every line.
pub const LONGEST_VALUE: usize = 32 << 10;
pub const MOST_WORDS: usize = 1024;
/// Variables that start like this differ between the tasks, of which one looks for all.
pub const OF_THE_TASK: &str = "SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_GTIDS SLURM_TASK_PID SLURM_TOPOLOGY SLURMD_NODENAME \
    PMI_RANK PMIX_RANK OMPI_COMM_WORLD_ MPI_LOCAL HOSTNAME RANDOM";
const OF_THE_SHELL: &str = "OLDPWD BASH UID EUID PPID SECONDS";

/// A word of the form `NAME=value`, expanded.
pub struct Assignment {
    pub name: String,
    pub value: String,
}

/// Whether an assignment also exports its variable.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Exported,
    /// The variable stays in the shell, and commands no longer get it.
    Unexported,
    Unchanged,
}

/// What happens to the value of a variable that is not quoted.
#[derive(Clone, Copy, PartialEq)]
pub enum Splitting {
    /// It is split, as in a command's words.
    AtSpaces,
    /// It stays whole, as in an assignment.
    None,
}

/// The words that one word of the script turns into.
#[derive(Default)]
struct Expansion {
    words: Vec<String>,
}

impl Expansion {
    fn append(&mut self, text: &str) {
        let Some(last) = self.words.last_mut() else {
            self.words.push(text.into());
            return;
        };
        if last.len() + text.len() > LONGEST_VALUE {
            *last = UNKNOWN.into();
        } else {
            last.push_str(text);
        }
    }

    /// The first item of a list continues the current word, and each later one starts a word.
    fn add_item(&mut self, index: usize, text: &str) {
        if index == 0 {
            self.append(text);
        } else {
            self.words.push(text.into());
        }
    }
}

fn is_of_the_task_or_shell(name: &str) -> bool {
    let mut starts = OF_THE_TASK
        .split_whitespace()
        .chain(OF_THE_SHELL.split_whitespace());
    starts.any(|start| name.starts_with(start))
}

fn uses_any(word: &Word, assignments: &[Assignment]) -> bool {
    word.iter().any(|piece| match piece {
        Piece::Variable { name, .. } => assignments.iter().any(|earlier| earlier.name == *name),
        _ => false,
    })
}

impl Shell<'_> {
    /// Notes that any variable may have been set, to a value that we do not know.
    pub fn distrust_variables(&mut self) {
        self.known_since = Some(HashSet::new());
    }

    fn variable(&self, name: &str) -> Option<String> {
        let inherited = if let Ok(position) = name.parse::<usize>() {
            self.launch.argv.get(position).map(OsString::as_os_str)
        } else if is_of_the_task_or_shell(name) || self.may_have_changed(name) {
            return Some(UNKNOWN.into());
        } else if name == "PWD" {
            Some(self.launch.cwd.as_os_str())
        } else {
            self.launch.env.raw(name)
        };
        if let Some(value) = self.unexported.get(name) {
            return Some(value.clone());
        }
        if let Some(value) = inherited {
            return Some(value.to_string_lossy().into_owned());
        }
        // A file that was sourced may have set it.
        if self.launch.change == Change::Likely {
            return Some(UNKNOWN.into());
        }
        None
    }

    fn may_have_changed(&self, name: &str) -> bool {
        let Some(known) = &self.known_since else {
            return false;
        };
        let is_stable = name.starts_with("SLURM_") || name == "HOME" || name == "PWD";
        !is_stable && !known.contains(name)
    }

    pub fn expand(&self, word: &Word, splitting: Splitting) -> Vec<String> {
        let mut expansion = Expansion::default();
        for piece in word {
            if self.has_worked_too_much() {
                break;
            }
            match piece {
                Piece::Text(text) => expansion.append(text),
                Piece::Unknown => expansion.append(&UNKNOWN.to_string()),
                Piece::Arguments => {
                    let arguments = self.launch.argv.iter().skip(1).take(MOST_WORDS);
                    for (index, argument) in arguments.enumerate() {
                        self.add_work(argument.len() + 1);
                        expansion.add_item(index, &argument.to_string_lossy());
                    }
                }
                Piece::Variable {
                    name,
                    default,
                    is_quoted,
                } => {
                    let value = match self.variable(name) {
                        Some(value) if !value.is_empty() => value,
                        _ => default.clone().unwrap_or_default(),
                    };
                    self.add_work(value.len());
                    if *is_quoted || splitting == Splitting::None {
                        expansion.append(&value);
                        continue;
                    }
                    for (index, part) in value.split_whitespace().take(MOST_WORDS).enumerate() {
                        expansion.add_item(index, part);
                    }
                }
            }
        }
        expansion.words
    }

    fn assignment(&self, word: &Word) -> Option<Assignment> {
        let Some(Piece::Text(start)) = word.first() else {
            return None;
        };
        let (target, _) = start.split_once('=')?;
        let appends = target.ends_with('+');
        let name = target.strip_suffix('+').unwrap_or(target);
        if name.is_empty() || !name.chars().all(is_name_character) {
            return None;
        }
        let whole = self.expand(word, Splitting::None).join(" ");
        let has_tilde = |value: &str| value.starts_with('~') || value.contains(":~");
        let value = match whole.split_once('=') {
            Some((_, value)) if !appends && !has_tilde(value) => value.into(),
            _ => UNKNOWN.into(),
        };
        Some(Assignment {
            name: name.into(),
            value,
        })
    }

    pub fn leading_assignments(&self, statement: &Statement) -> Vec<Assignment> {
        let mut found = Vec::new();
        for word in statement.words.iter().take(MOST_WORDS) {
            let Some(mut assignment) = self.assignment(word) else {
                break;
            };
            // The earlier assignments of this line are not applied yet.
            if uses_any(word, &found) {
                assignment.value = UNKNOWN.into();
            }
            found.push(assignment);
        }
        found
    }

    pub fn set(&mut self, name: &str, mut value: String, scope: Scope, statement: &Statement) {
        if statement.is_conditional {
            value = UNKNOWN.into();
        }
        if let Some(known) = &mut self.known_since {
            known.insert(name.into());
        }
        // After a line that may not run, commands may still get the variable.
        if scope == Scope::Unexported && !statement.is_conditional {
            self.exported.remove(name);
            self.launch.env.unset(name);
            self.unexported.insert(name.into(), value);
            return;
        }
        let is_exported = scope == Scope::Exported
            || self.exports_all
            || self.launch.env.has(name)
            || self.exported.contains(name);
        if is_exported {
            self.unexported.remove(name);
            self.launch.env.set(name.as_ref(), value.as_ref());
        } else {
            self.unexported.insert(name.into(), value);
        }
    }

    /// Applies the arguments of `export`, `declare` or a similar command.
    pub fn declare(&mut self, words: &[Word], scope: Scope, statement: &Statement) {
        for word in words {
            if let Some(Assignment { name, value }) = self.assignment(word) {
                self.set(&name, value, scope, statement);
                continue;
            }
            let Some(name) = literal(word) else {
                self.launch.note_change(Change::Likely);
                continue;
            };
            if scope == Scope::Exported {
                self.exported.insert(name.to_owned());
            }
            let value = if scope == Scope::Unexported {
                self.variable(name)
            } else {
                self.unexported.get(name).cloned()
            };
            if let Some(value) = value {
                self.set(name, value, scope, statement);
            }
        }
    }
}
