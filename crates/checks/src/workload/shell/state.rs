//! Holds what is known of the shell while its script is followed.

use crate::files::Root;
use crate::workload::launch::Launch;
use std::cell::Cell;
use std::collections::{HashMap, HashSet, VecDeque};

/// Work is the text of all expansions, and a fixed cost for each command.
const MOST_WORK: usize = 1 << 20;

/// A command of a script, with the variables and the directory that it will have.
pub struct Command {
    pub launch: Launch,
    pub is_conditional: bool,
}

/// The state of the shell at one line of a script.
pub(super) struct Shell<'a> {
    pub root: &'a Root,
    /// Its variables are the exported ones, and its arguments are `$0` and what follows.
    pub launch: Launch,
    pub unexported: HashMap<String, String>,
    /// These names were exported before they had a value.
    pub exported: HashSet<String>,
    pub exports_all: bool,
    /// After a line that may have set any variable, this holds those that were set since.
    pub known_since: Option<HashSet<String>>,
    pub tells_tasks_apart: bool,
    pub work: Cell<usize>,
    pub commands: VecDeque<Command>,
    pub harmless_lines: Vec<String>,
}

impl Shell<'_> {
    pub fn add_work(&self, amount: usize) {
        self.work.set(self.work.get() + amount);
    }

    pub fn has_worked_too_much(&self) -> bool {
        self.work.get() > MOST_WORK
    }
}
