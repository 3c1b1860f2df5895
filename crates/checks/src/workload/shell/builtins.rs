//! Applies the commands that change the shell itself, such as `cd`, `unset` and `source`.

use super::state::Shell;
use super::syntax::Statement;
use super::variables::Scope;
use crate::workload::command::base_name;
use crate::workload::launch::Change;
use crate::workload::options::{UNKNOWN, is_in};
use crate::workload::wrappers::activate;

const SETS_VARIABLES: &str = ". source eval let mapfile readarray getopts";
/// These commands neither change what a later one will find, nor use anything that we judge.
pub const HARMLESS: &str = ": [ [[ cat date df echo env false free grep head hostname ls lscpu mkdir nproc nvidia-smi printenv \
    printf pwd return scontrol sed sleep sort tail tee test touch trap true type umask uname wait which case";
/// These commands usually change where programs and libraries are found.
const LOADS_SOFTWARE: &str = ". source eval module ml conda mamba micromamba spack pyenv workon";

/// The arguments that are not options.
fn operands(arguments: &[String]) -> impl Iterator<Item = &String> {
    arguments.iter().filter(|word| !word.starts_with('-'))
}

/// Whether an option such as `-rx` has one of these letters. `sign` is `-`, or `+` to turn it off.
pub fn has_option(arguments: &[String], sign: char, letters: &[char]) -> bool {
    let mut options = arguments
        .iter()
        .take_while(|word| word.starts_with(['-', '+']));
    options.any(|word| word.starts_with(sign) && word.contains(letters))
}

fn may_set_any_variable(name: &str, arguments: &[String]) -> bool {
    let prints_to_a_variable = name == "printf" && arguments.iter().any(|word| word == "-v");
    if !is_in(SETS_VARIABLES, name) && !prints_to_a_variable {
        return false;
    }
    !operands(arguments).any(|file| file.ends_with("bin/activate"))
}

fn turns_on_allexport(word: &str) -> bool {
    word == "allexport" || (word.starts_with('-') && word.contains('a'))
}

/// `conda run` only starts another command.
fn loads_software(name: &str, arguments: &[String]) -> bool {
    is_in(LOADS_SOFTWARE, name) && arguments.first().is_none_or(|word| word != "run")
}

fn is_harmless(name: &str, arguments: &[String]) -> bool {
    let name = base_name(name.as_ref());
    // With arguments, env starts another command.
    if name == "env" && !arguments.is_empty() {
        return false;
    }
    is_in(HARMLESS, name)
}

impl Shell<'_> {
    /// Returns `false` if the command is neither a builtin nor harmless, so that it must be judged.
    pub fn apply_builtin(
        &mut self,
        name: &str,
        arguments: &[String],
        statement: &Statement,
    ) -> bool {
        let has_unknown_argument = arguments.iter().any(|word| word.contains(UNKNOWN));
        let is_sure = !statement.is_conditional && !has_unknown_argument;
        if may_set_any_variable(name, arguments) {
            self.distrust_variables();
        }
        match (name, operands(arguments).next()) {
            ("let" | "mapfile" | "readarray" | "getopts", _) => {
                self.launch.note_change(Change::Possible);
            }
            ("cd", Some(dir)) if is_sure => self.launch.cwd.push(dir),
            ("cd" | "pushd" | "popd", _) => {
                self.launch.cwd = UNKNOWN.to_string().into();
                self.launch.note_change(Change::Possible);
            }
            // These options remove a function or a reference, and leave the variables alone.
            ("unset", _) if has_option(arguments, '-', &['f', 'n']) => {}
            ("unset", _) if is_sure => {
                for name in operands(arguments) {
                    self.exported.remove(name);
                    self.unexported.remove(name);
                    self.launch.env.unset(name);
                }
            }
            ("unset" | "read", _) => {
                self.launch.note_change(Change::Possible);
                for name in operands(arguments) {
                    self.set(name, UNKNOWN.into(), Scope::Unchanged, statement);
                }
            }
            ("for" | "select", Some(name)) => {
                self.set(name, UNKNOWN.into(), Scope::Unchanged, statement);
            }
            ("ulimit", Some(_)) => self.set_limits(arguments),
            ("ulimit", None) => {}
            ("shift", count) if is_sure && self.launch.argv.len() > 1 => self.shift(count),
            ("set", _) if !arguments.iter().any(|word| word == "--") => {
                self.exports_all |= arguments.iter().any(|word| turns_on_allexport(word));
            }
            ("shift" | "set", _) => {
                self.launch.argv.truncate(1);
                self.launch.argv.push(UNKNOWN.to_string().into());
            }
            ("." | "source", Some(file)) if is_sure && self.try_to_activate_venv(file) => {}
            _ => {
                if !loads_software(name, arguments) {
                    return is_harmless(name, arguments);
                }
                self.launch.note_change(Change::Likely);
            }
        }
        true
    }

    fn shift(&mut self, count: Option<&String>) {
        let count: usize = count.and_then(|count| count.parse().ok()).unwrap_or(1);
        let end = self.launch.argv.len().min(count.saturating_add(1));
        self.launch.argv.drain(1..end);
    }

    /// Notes the letters of a call such as `ulimit -Sv 4000000 -t unlimited`.
    fn set_limits(&mut self, arguments: &[String]) {
        self.launch.sets_limits = true;
        for options in arguments.iter().filter_map(|word| word.strip_prefix('-')) {
            self.launch.ulimits.extend(options.chars().last());
        }
    }

    /// Returns `false` if `file` is not the `activate` of a venv.
    fn try_to_activate_venv(&mut self, file: &str) -> bool {
        let Some(prefix) = file.strip_suffix("bin/activate") else {
            return false;
        };
        let prefix = self.launch.cwd.join(prefix);
        if !self.root.exists(prefix.join("pyvenv.cfg")) {
            return false;
        }
        activate(&mut self.launch, &prefix);
        let script = self.root.read(prefix.join("bin/activate"));
        if !script.is_ok_and(|text| is_as_generated(&text)) {
            self.launch.note_change(Change::Possible);
        }
        true
    }
}

/// People add their own lines to a venv's `activate`.
fn is_as_generated(script: &str) -> bool {
    const OWN: &str =
        "VIRTUAL_ENV VIRTUAL_ENV_PROMPT PATH PS1 PYTHONHOME TCL_LIBRARY TK_LIBRARY PKG_CONFIG_PATH";
    script.lines().all(|line| {
        let mut words = line
            .split([' ', '\t', '=', ';'])
            .filter(|word| !word.is_empty());
        match words.next().unwrap_or_default() {
            "export" => words.next().is_some_and(|name| is_in(OWN, name)),
            command => !is_in(LOADS_SOFTWARE, command) && command != "ulimit",
        }
    })
}
