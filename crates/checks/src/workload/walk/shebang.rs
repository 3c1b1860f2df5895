//! Follows a script's `#!` line to its interpreter.

use super::Walker;
use super::shell::is_a_shell;
use crate::workload::command::{Lookup, base_name};
use crate::workload::launch::Launch;
use crate::workload::model::Blind;
use crate::workload::program::Program;
use crate::workload::python::invocation::is_interpreter;
use protocol::finding::text::excerpt;
use std::ffi::OsString;
use std::path::Path;

impl Walker<'_> {
    /// Puts the script's interpreter in front of it, as the kernel does.
    pub(super) fn script(&mut self, launch: &mut Launch, path: &Path, start: &str) -> Program {
        let mut words = interpreter_words(start);
        // The interpreter is the second word if the first is env.
        if !words.iter().take(2).any(is_known_interpreter) {
            return Program::blind(Blind::Script);
        }
        words.push(path.into());
        launch.argv.splice(..1, words);
        let mut program = self.program(launch, Lookup::AsExecvp);

        let workload = &mut program.workload;
        let is_ordinary = matches!(workload.blind, None | Some(Blind::Script | Blind::Python));
        if is_ordinary && workload.communicates().is_none() && workload.unseen.is_none() {
            workload.name = excerpt(base_name(path.as_os_str()));
        }
        program
    }
}

/// The interpreter that the start of a script names, with its arguments.
fn interpreter_words(start: &str) -> Vec<OsString> {
    let mut lines = start.lines();
    let first = lines.next().unwrap_or_default().trim_start_matches("#!");
    let second = lines.next().unwrap_or_default();
    // pip and uv write this when the interpreter's path is too long for the first line.
    if let Some(command) = second.strip_prefix("'''exec' ") {
        let interpreter = command.split(" \"$0\"").next().unwrap_or_default();
        return vec![interpreter.trim_matches(['"', '\'']).into()];
    }
    first
        .split_whitespace()
        .filter(|word| *word != "-S")
        .map(Into::into)
        .collect()
}

fn is_known_interpreter(word: &OsString) -> bool {
    is_interpreter(word) || is_a_shell(word) || word == "uv"
}
