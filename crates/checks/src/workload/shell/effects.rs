//! Follows a script's assignments, `export`, `cd` and `exec` up to each command that it starts.

use super::syntax::{self, Piece, Statement, Word, literal};
use crate::files::Root;
use crate::workload::command::{base_name, for_a_report};
use crate::workload::env::only_places_a_rank;
use crate::workload::launch::{Change, Launch};
use crate::workload::options::{UNKNOWN, is_in, is_unknown};
use crate::workload::wrappers::activate;
use std::cell::Cell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::OsString;

/// Of a longer script, the last ones count: the real work comes at the end.
const MOST_COMMANDS: usize = 16;
/// A script can double a variable in every line.
const LONGEST_VALUE: usize = 32 << 10;
const MOST_WORDS: usize = 1024;
/// The text of all expansions, and `COST_OF_A_COMMAND` for each copy of the variables.
const MOST_WORK: usize = 1 << 20;
const COST_OF_A_COMMAND: usize = 1 << 10;
/// Variables that start like this differ between the tasks, of which one looks for all.
const OF_THE_TASK: &str = "SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_GTIDS SLURM_TASK_PID SLURM_TOPOLOGY SLURMD_NODENAME \
    PMI_RANK PMIX_RANK OMPI_COMM_WORLD_ MPI_LOCAL HOSTNAME RANDOM";
const OF_THE_SHELL: &str = "OLDPWD BASH UID EUID PPID SECONDS";
const CHANGES_THE_SHELL: &str =
    "export declare readonly local typeset cd pushd popd unset ulimit set shift exit";
const SETS_VARIABLES: &str = ". source eval let mapfile readarray getopts";
/// They neither change what a later command will find, nor use anything that we judge.
pub const HARMLESS: &str = ": [ [[ cat date df echo env false free grep head hostname ls lscpu mkdir nproc nvidia-smi printenv \
    printf pwd return scontrol sed sleep sort tail tee test touch trap true type umask uname wait which case";
/// They usually change where programs and libraries are found.
const LOADS_SOFTWARE: &str = ". source eval module ml conda mamba micromamba spack pyenv workon";

pub struct Started {
    /// Each with the variables and the directory that it will have.
    pub commands: Vec<Command>,
    /// The command lines of those that are `HARMLESS`, for a report of a kill.
    pub harmless_lines: Vec<String>,
    pub sets_limits: bool,
}

pub struct Command {
    pub launch: Launch,
    pub is_conditional: bool,
}

struct Shell<'a> {
    root: &'a Root,
    /// Its variables are the exported ones, and its arguments are `$0` and what follows.
    launch: Launch,
    unexported: HashMap<String, String>,
    /// Exported before they had a value.
    exported: HashSet<String>,
    exports_all: bool,
    tells_tasks_apart: bool,
    /// After a line that may have set any variable: those that were set since.
    known_since: Option<HashSet<String>>,
    work: Cell<usize>,
    commands: VecDeque<Command>,
    harmless_lines: Vec<String>,
}

/// `launch.argv` holds `$0` and the script's arguments.
pub fn commands(root: &Root, script: &str, launch: Launch) -> Result<Started, String> {
    // A TaskProlog may give each task its own value of any variable.
    let known_since = launch.has_task_prolog.then(HashSet::new);

    let mut shell = Shell {
        root,
        launch,
        unexported: HashMap::new(),
        exported: HashSet::new(),
        exports_all: false,
        tells_tasks_apart: tells_tasks_apart(script),
        known_since,
        work: Cell::new(0),
        commands: VecDeque::new(),
        harmless_lines: Vec::new(),
    };
    for statement in syntax::parse(script).map_err(|error| error.to_string())? {
        if !shell.run(&statement) {
            break;
        }
        if shell.work.get() > MOST_WORK {
            return Err("it has too many commands, or its variables grow too large".into());
        }
    }
    Ok(Started {
        sets_limits: shell.launch.sets_limits,
        commands: shell.commands.into(),
        harmless_lines: shell.harmless_lines,
    })
}

/// Whether it asks which task it is, other than to print that.
fn tells_tasks_apart(script: &str) -> bool {
    let has_functions = script.contains("()") || script.contains("function");
    let only_prints = |command: &&str| {
        command.trim_start().starts_with("echo ")
            && !has_functions
            && !command.contains(['>', '|', '&', '`'])
            && command.matches('(').count() == command.matches(')').count()
    };
    let lines = script
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    let mut commands = lines
        .flat_map(|line| line.split(';'))
        .filter(|command| !only_prints(command));
    commands.any(|command| {
        OF_THE_TASK
            .split_whitespace()
            .chain(["hostname"])
            .any(|name| command.contains(name))
    })
}

impl Shell<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        let outside = match name.parse::<usize>() {
            Ok(position) => self.launch.argv.get(position).map(OsString::as_os_str),
            Err(_)
                if [OF_THE_TASK, OF_THE_SHELL]
                    .iter()
                    .flat_map(|list| list.split_whitespace())
                    .any(|start| name.starts_with(start)) =>
            {
                return Some(UNKNOWN.into());
            }
            Err(_) if self.may_have_changed(name) => return Some(UNKNOWN.into()),
            Err(_) if name == "PWD" => Some(self.launch.cwd.as_os_str()),
            Err(_) => self.launch.env.raw(name),
        };
        let value = self
            .unexported
            .get(name)
            .cloned()
            .or(outside.map(|value| value.to_string_lossy().into_owned()));
        // A file that was sourced may have set it.
        value.or_else(|| (self.launch.change == Change::Likely).then(|| UNKNOWN.into()))
    }

    fn may_have_changed(&self, name: &str) -> bool {
        let is_stable = name.starts_with("SLURM_") || name == "HOME" || name == "PWD";
        !is_stable
            && self
                .known_since
                .as_ref()
                .is_some_and(|known| !known.contains(name))
    }

    /// With `splits`, as for a command's words; without, as for an assignment.
    fn expand(&self, word: &Word, splits: bool) -> Vec<String> {
        let mut words: Vec<String> = Vec::new();
        let mut add =
            |text: &str, starts_word: bool| match words.last_mut().filter(|_| !starts_word) {
                Some(last) if last.len() + text.len() > LONGEST_VALUE => *last = UNKNOWN.into(),
                Some(last) => last.push_str(text),
                None => words.push(text.into()),
            };
        for piece in word.iter().take_while(|_| self.work.get() <= MOST_WORK) {
            match piece {
                Piece::Text(text) => add(text, false),
                Piece::Unknown => add(&UNKNOWN.to_string(), false),
                Piece::Arguments => {
                    let arguments = self.launch.argv.iter().skip(1).take(MOST_WORDS);
                    let arguments =
                        arguments.inspect(|word| self.work.set(self.work.get() + word.len() + 1));
                    arguments
                        .enumerate()
                        .for_each(|(index, word)| add(&word.to_string_lossy(), index > 0));
                }
                Piece::Variable {
                    name,
                    default,
                    is_quoted,
                } => {
                    let value = self
                        .variable(name)
                        .filter(|value| !value.is_empty())
                        .or(default.clone())
                        .unwrap_or_default();
                    self.work.set(self.work.get() + value.len());
                    if *is_quoted || !splits {
                        add(&value, false);
                    } else {
                        let parts = value.split_whitespace().take(MOST_WORDS);
                        parts
                            .enumerate()
                            .for_each(|(index, part)| add(part, index > 0));
                    }
                }
            }
        }
        words
    }

    fn assignment(&self, word: &Word) -> Option<(String, String)> {
        let Some(Piece::Text(start)) = word.first() else {
            return None;
        };
        let name = start.split_once('=')?.0;
        let (name, appends) = name
            .strip_suffix('+')
            .map_or((name, false), |name| (name, true));
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return None;
        }
        let whole = self.expand(word, false).join(" ");
        let value = whole
            .split_once('=')
            .map(|(_, value)| value)
            .filter(|value| !appends && !value.starts_with('~') && !value.contains(":~"));
        Some((name.into(), value.map_or(UNKNOWN.into(), String::from)))
    }

    fn set(&mut self, name: &str, value: String, exports: bool, statement: &Statement) {
        let value = if statement.is_conditional {
            UNKNOWN.into()
        } else {
            value
        };
        if let Some(known) = &mut self.known_since {
            known.insert(name.into());
        }
        if exports || self.exports_all || self.launch.env.has(name) || self.exported.contains(name)
        {
            self.unexported.remove(name);
            self.launch.env.set(name.as_ref(), value.as_ref());
        } else {
            self.unexported.insert(name.into(), value);
        }
    }

    /// Those that a statement starts with.
    fn assignments(&self, statement: &Statement) -> Vec<(String, String)> {
        let mut found: Vec<(String, String)> = Vec::new();
        for word in statement.words.iter().take(MOST_WORDS) {
            let Some((name, value)) = self.assignment(word) else {
                break;
            };
            let is_from_this_line = |piece: &Piece| matches!(piece, Piece::Variable { name, .. } if found.iter().any(|(earlier, _)| earlier == name));
            let value = if word.iter().any(is_from_this_line) {
                UNKNOWN.into()
            } else {
                value
            };
            found.push((name, value));
        }
        found
    }

    /// Whether the script goes on.
    fn run(&mut self, statement: &Statement) -> bool {
        let assignments = self.assignments(statement);
        let words = &statement.words[assignments.len()..];
        let argv: Vec<_> = words
            .iter()
            .flat_map(|word| self.expand(word, true))
            .take(MOST_WORDS)
            .collect();
        if statement.moves_descriptors {
            self.launch.note_change(Change::Possible);
        }
        if statement.sets_variables {
            self.known_since = Some(HashSet::new());
        }
        if statement.has_own_shell
            && argv
                .first()
                .is_none_or(|name| is_in(CHANGES_THE_SHELL, name))
        {
            return true;
        }
        let Some((name, arguments)) = argv.split_first() else {
            assignments
                .into_iter()
                .for_each(|(name, value)| self.set(&name, value, false, statement));
            return true;
        };
        match name.as_str() {
            "exit" => {
                // Some of the tasks may leave here. If all do, nothing is lost by a refusal.
                if self.tells_tasks_apart {
                    self.launch.note_uncertain_start();
                }
                return statement.is_conditional;
            }
            "exec" if !arguments.is_empty() => {
                self.start(arguments, assignments, statement);
                self.launch.note_uncertain_start();
                return statement.is_conditional;
            }
            "command" if arguments.first().is_some_and(|word| !word.starts_with('-')) => {
                self.start(arguments, assignments, statement)
            }
            "exec" | "command" => {}
            "export" | "declare" | "readonly" | "local" | "typeset" => {
                self.declare(
                    &words[1..],
                    name == "export" || arguments.iter().any(|word| word == "-x"),
                    statement,
                );
            }
            _ if self.builtin(name, arguments, statement) => {
                let words: Vec<OsString> = argv.iter().map(OsString::from).collect();
                self.harmless_lines.extend(for_a_report(&words));
            }
            _ => self.start(&argv, assignments, statement),
        }
        true
    }

    fn declare(&mut self, words: &[Word], exports: bool, statement: &Statement) {
        for word in words {
            match (self.assignment(word), literal(word)) {
                (Some((name, value)), _) => self.set(&name, value, exports, statement),
                (None, Some(name)) => {
                    self.exported.extend(exports.then(|| name.to_owned()));
                    if let Some(value) = self.unexported.get(name).cloned() {
                        self.set(name, value, exports, statement);
                    }
                }
                (None, None) => self.launch.note_change(Change::Likely),
            }
        }
    }

    /// Whether it is one.
    fn builtin(&mut self, name: &str, arguments: &[String], statement: &Statement) -> bool {
        let names = || arguments.iter().filter(|word| !word.starts_with('-'));
        let is_sure =
            !statement.is_conditional && !arguments.iter().any(|word| word.contains(UNKNOWN));
        let sets_any = is_in(SETS_VARIABLES, name)
            || name == "printf" && arguments.iter().any(|word| word == "-v");
        if sets_any && !names().any(|file| file.ends_with("bin/activate")) {
            self.known_since = Some(HashSet::new());
        }
        match (name, names().next()) {
            ("let" | "mapfile" | "readarray" | "getopts", _) => {
                self.launch.note_change(Change::Possible)
            }
            ("cd", Some(dir)) if is_sure => self.launch.cwd.push(dir),
            ("cd" | "pushd" | "popd", _) => {
                self.launch.cwd = UNKNOWN.to_string().into();
                self.launch.note_change(Change::Possible);
            }
            ("unset", _) if is_sure => {
                for name in names() {
                    self.unexported.remove(name);
                    self.launch.env.unset(name);
                }
            }
            ("unset" | "read", _) => {
                self.launch.note_change(Change::Possible);
                names().for_each(|name| self.set(name, UNKNOWN.into(), false, statement))
            }
            ("for" | "select", Some(name)) => self.set(name, UNKNOWN.into(), false, statement),
            ("ulimit", Some(_)) => self.set_limits(arguments),
            ("ulimit", None) => {}
            ("shift", count) if is_sure && self.launch.argv.len() > 1 => {
                let count = count.and_then(|count| count.parse().ok()).unwrap_or(1);
                self.launch
                    .argv
                    .drain(1..self.launch.argv.len().min(1usize.saturating_add(count)));
            }
            ("set", _) if !arguments.iter().any(|word| word == "--") => {
                self.exports_all |= arguments
                    .iter()
                    .any(|word| word == "allexport" || word.starts_with('-') && word.contains('a'));
            }
            ("shift" | "set", _) => {
                self.launch.argv.truncate(1);
                self.launch.argv.push(UNKNOWN.to_string().into());
            }
            ("." | "source", Some(file)) if is_sure && self.activates_venv(file) => {}
            _ if is_in(LOADS_SOFTWARE, name)
                && arguments.first().is_none_or(|word| word != "run") =>
            {
                self.launch.note_change(Change::Likely)
            }
            _ => {
                return is_in(HARMLESS, base_name(name.as_ref()))
                    && (base_name(name.as_ref()) != "env" || arguments.is_empty());
            }
        }
        true
    }

    /// As in `ulimit -Sv 4000000 -t unlimited`.
    fn set_limits(&mut self, arguments: &[String]) {
        self.launch.sets_limits = true;
        for options in arguments.iter().filter_map(|word| word.strip_prefix('-')) {
            self.launch.ulimits.extend(options.chars().last());
        }
    }

    fn activates_venv(&mut self, file: &str) -> bool {
        let Some(prefix) = file
            .strip_suffix("bin/activate")
            .map(|prefix| self.launch.cwd.join(prefix))
        else {
            return false;
        };
        let is_venv = self.root.exists(prefix.join("pyvenv.cfg"));
        if is_venv {
            activate(&mut self.launch, &prefix);
            if !self
                .root
                .read(prefix.join("bin/activate"))
                .is_ok_and(|text| is_as_generated(&text))
            {
                self.launch.note_change(Change::Possible);
            }
        }
        is_venv
    }

    fn start(
        &mut self,
        argv: &[String],
        assignments: Vec<(String, String)>,
        statement: &Statement,
    ) {
        self.work.set(self.work.get() + COST_OF_A_COMMAND);
        let mut launch = Launch {
            argv: argv.iter().map(Into::into).collect(),
            ..self.launch.clone()
        };
        assignments
            .iter()
            .for_each(|(name, value)| launch.env.set(name.as_ref(), value.as_ref()));
        let has_own_work = launch
            .argv
            .iter()
            .map(|word| &**word)
            .chain([launch.cwd.as_os_str()])
            .any(is_unknown)
            || self
                .expand(&statement.input, false)
                .iter()
                .any(|word| word.contains(UNKNOWN))
            || launch
                .env
                .iter()
                .any(|(name, value)| is_unknown(value) && !only_places_a_rank(name));
        launch.differs_by_task |= self.tells_tasks_apart && has_own_work;
        // It may build or install what a later command needs. A function of the script may do anything.
        let may_be_function =
            is_unknown(&launch.argv[0]) || argv.len() == 1 && !argv[0].contains('/');
        self.launch.note_change(if may_be_function {
            Change::Likely
        } else {
            Change::Possible
        });
        if self.commands.len() == MOST_COMMANDS {
            self.commands.pop_front();
        }
        self.commands.push_back(Command {
            launch,
            is_conditional: statement.is_conditional,
        });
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

#[cfg(test)]
mod tests {
    use super::*;

    fn last_command(script: &str) -> Launch {
        let argv = ["wrapper", "./app", "a b"].map(OsString::from).into();
        let launch = Launch {
            argv,
            cwd: "/home".into(),
            env: [("OLD", "1"), ("SLURM_NODEID", "0")].into_iter().collect(),
            ..Launch::default()
        };
        commands(&Root::host(), script, launch)
            .unwrap()
            .commands
            .pop()
            .unwrap()
            .launch
    }

    #[test]
    fn only_exported_variables_reach_the_command() {
        let launch = last_command(
            "set -eu; A=1; B=${C:-2}; export B D=\"$A x\"; OLD=$B; cd w; E=5 exec \"$@\" $D; never",
        );
        assert_eq!(launch.argv, ["./app", "a b", "1", "x"]);
        assert_eq!(
            ["A", "B", "D", "E", "OLD"].map(|name| launch.env.get(name)),
            [None, Some("2"), Some("1 x"), Some("5"), Some("2")]
        );
        assert_eq!(
            (launch.cwd.to_str(), launch.change),
            (Some("/home/w"), Change::None)
        );
    }

    #[test]
    fn what_differs_between_tasks_or_may_not_happen_is_unknown() {
        let launch = last_command("if x y; then export OLD=2; fi; app --rank=$SLURM_NODEID");
        assert!(is_unknown(&launch.argv[1]) && is_unknown(launch.env.raw("OLD").unwrap()));
    }

    #[test]
    fn a_farm_gives_each_task_its_own_work_and_printing_a_name_is_none() {
        for (script, is_a_farm) in [
            ("INPUT_PATH=in.$SLURM_PROCID app", true),
            ("app $(sed -n $((SLURM_PROCID + 1))p list)", true),
            ("app $(cd x; echo $SLURM_PROCID)", true),
            ("echo $SLURM_PROCID && app $(cat in)", true),
            ("echo \"on $(hostname)\"; cd $(dirname $0); app", false),
            ("# not by hostname\napp *.in", false),
            (
                "export PYTHONPATH=$(pwd) CUDA_VISIBLE_DEVICES=$SLURM_LOCALID; app",
                false,
            ),
        ] {
            assert_eq!(last_command(script).differs_by_task, is_a_farm, "{script}");
        }
    }

    #[test]
    fn loading_software_weakens_the_evidence_most() {
        assert_eq!(last_command("echo hello; ./app").change, Change::None);
        assert_eq!(last_command("make all; ./app").change, Change::Possible);
        assert_eq!(
            last_command("module load mpi; ./app").change,
            Change::Likely
        );
    }

    #[test]
    fn a_variable_that_doubles_stays_small() {
        let script = format!("export A=a\n{}app", "A=$A$A\n".repeat(60));
        assert!(last_command(&script).env.raw("A").unwrap().len() <= LONGEST_VALUE);
    }
}
