//! Follows a script's assignments, `export`, `cd` and `exec` up to each command that it starts.

use super::builtins::has_option;
use super::state::{Command, Shell};
use super::syntax::{self, Statement};
use super::variables::{Assignment, MOST_WORDS, OF_THE_TASK, Scope, Splitting};
use crate::files::Root;
use crate::workload::command::for_a_report;
use crate::workload::env::only_places_a_rank;
use crate::workload::launch::{Change, Launch};
use crate::workload::options::{UNKNOWN, is_in, is_unknown};
use std::cell::Cell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::OsString;

/// Of a longer script, the last ones count: the real work comes at the end.
const MOST_COMMANDS: usize = 16;
/// Each command gets a copy of the variables, which counts as so much work.
const COST_OF_A_COMMAND: usize = 1 << 10;
const CHANGES_THE_SHELL: &str =
    "export declare readonly local typeset cd pushd popd unset ulimit set shift exit";

/// What a script will start.
pub struct Started {
    pub commands: Vec<Command>,
    /// The command lines of those that are `HARMLESS`, for a report of a kill.
    pub harmless_lines: Vec<String>,
    pub sets_limits: bool,
}

/// What happens after a statement.
#[derive(PartialEq)]
enum Flow {
    GoesOn,
    Ends,
}

impl Flow {
    /// An `exit` or an `exec` ends the script only if it is certain to run.
    fn after_leaving(statement: &Statement) -> Self {
        if statement.is_conditional {
            Self::GoesOn
        } else {
            Self::Ends
        }
    }
}

/// Finds the commands that `script` starts. `launch.argv` holds `$0` and the script's arguments.
pub fn commands(root: &Root, script: &str, launch: Launch) -> Result<Started, String> {
    let mut shell = Shell {
        root,
        launch,
        unexported: HashMap::new(),
        exported: HashSet::new(),
        exports_all: false,
        known_since: None,
        tells_tasks_apart: tells_tasks_apart(script),
        work: Cell::new(0),
        commands: VecDeque::new(),
        harmless_lines: Vec::new(),
    };
    // A TaskProlog may give each task its own value of any variable.
    if shell.launch.has_task_prolog {
        shell.distrust_variables();
    }
    let statements = syntax::parse(script).map_err(|error| error.to_string())?;
    for statement in statements {
        if shell.run(&statement) == Flow::Ends {
            break;
        }
        if shell.has_worked_too_much() {
            return Err("it has too many commands, or its variables grow too large".into());
        }
    }
    Ok(Started {
        sets_limits: shell.launch.sets_limits,
        commands: shell.commands.into(),
        harmless_lines: shell.harmless_lines,
    })
}

/// Whether the script asks which task it is, other than to print that.
fn tells_tasks_apart(script: &str) -> bool {
    // A function's caller may use what it prints.
    let has_functions = script.contains("()") || script.contains("function");
    for line in script.lines() {
        if line.trim_start().starts_with('#') {
            continue;
        }
        for command in line.split(';') {
            if !has_functions && only_prints(command) {
                continue;
            }
            if names_the_task(command) {
                return true;
            }
        }
    }
    false
}

fn only_prints(command: &str) -> bool {
    command.trim_start().starts_with("echo ")
        && !command.contains(['>', '|', '&', '`'])
        && command.matches('(').count() == command.matches(')').count()
}

fn names_the_task(command: &str) -> bool {
    let mut variables = OF_THE_TASK.split_whitespace();
    variables.any(|name| command.contains(name)) || command.contains("hostname")
}

/// Returns what `export`, `declare` or a similar command does to the variables that it names.
fn scope_of(command: &str, arguments: &[String]) -> Scope {
    if command == "export" {
        if has_option(arguments, '-', &['n']) {
            return Scope::Unexported;
        }
        return Scope::Exported;
    }
    if has_option(arguments, '+', &['x']) {
        return Scope::Unexported;
    }
    if has_option(arguments, '-', &['x']) {
        return Scope::Exported;
    }
    Scope::Unchanged
}

impl Shell<'_> {
    fn run(&mut self, statement: &Statement) -> Flow {
        let assignments = self.leading_assignments(statement);
        let words = &statement.words[assignments.len()..];
        let argv: Vec<_> = words
            .iter()
            .flat_map(|word| self.expand(word, Splitting::AtSpaces))
            .take(MOST_WORDS)
            .collect();
        if statement.moves_descriptors {
            self.launch.note_change(Change::Possible);
        }
        if statement.sets_variables {
            self.distrust_variables();
        }
        let only_changes_the_shell = argv
            .first()
            .is_none_or(|name| is_in(CHANGES_THE_SHELL, name));
        if statement.has_own_shell && only_changes_the_shell {
            return Flow::GoesOn;
        }
        let Some((name, arguments)) = argv.split_first() else {
            for Assignment { name, value } in assignments {
                self.set(&name, value, Scope::Unchanged, statement);
            }
            return Flow::GoesOn;
        };
        match name.as_str() {
            "exit" => {
                // Some of the tasks may leave here. If all do, nothing is lost by a refusal.
                if self.tells_tasks_apart {
                    self.launch.note_uncertain_start();
                }
                return Flow::after_leaving(statement);
            }
            "exec" => {
                if arguments.is_empty() {
                    return Flow::GoesOn;
                }
                self.start(arguments, &assignments, statement);
                // In a pipeline or in the background, it replaces only a copy of the shell.
                if statement.has_own_shell {
                    return Flow::GoesOn;
                }
                self.launch.note_uncertain_start();
                return Flow::after_leaving(statement);
            }
            "command" => {
                if arguments.first().is_some_and(|word| !word.starts_with('-')) {
                    self.start(arguments, &assignments, statement);
                }
            }
            "export" | "declare" | "readonly" | "local" | "typeset" => {
                let names_functions = has_option(arguments, '-', &['f', 'F']);
                if names_functions {
                    return Flow::GoesOn;
                }
                let scope = scope_of(name, arguments);
                self.declare(&words[1..], scope, statement);
            }
            _ => {
                if self.apply_builtin(name, arguments, statement) {
                    let words: Vec<OsString> = argv.iter().map(OsString::from).collect();
                    self.harmless_lines.extend(for_a_report(&words));
                } else {
                    self.start(&argv, &assignments, statement);
                }
            }
        }
        Flow::GoesOn
    }

    fn start(&mut self, argv: &[String], assignments: &[Assignment], statement: &Statement) {
        self.add_work(COST_OF_A_COMMAND);
        let mut launch = Launch {
            argv: argv.iter().map(Into::into).collect(),
            ..self.launch.clone()
        };
        for Assignment { name, value } in assignments {
            launch.env.set(name.as_ref(), value.as_ref());
        }
        let has_own_work = self.may_have_own_work(&launch, statement);
        launch.differs_by_task |= self.tells_tasks_apart && has_own_work;

        let is_a_bare_name = argv.len() == 1 && !argv[0].contains('/');
        if is_unknown(&launch.argv[0]) || is_a_bare_name {
            // It may be a function of the script, which may do anything.
            self.launch.note_change(Change::Likely);
        } else {
            // It may build or install what a later command needs.
            self.launch.note_change(Change::Possible);
        }

        if self.commands.len() == MOST_COMMANDS {
            self.commands.pop_front();
        }
        self.commands.push_back(Command {
            launch,
            is_conditional: statement.is_conditional,
        });
    }

    /// Whether a command's arguments, directory, input or variables hold something unknown.
    fn may_have_own_work(&self, launch: &Launch, statement: &Statement) -> bool {
        if launch.argv.iter().any(|word| is_unknown(word)) || is_unknown(launch.cwd.as_os_str()) {
            return true;
        }
        let input = self.expand(&statement.input, Splitting::None);
        if input.iter().any(|word| word.contains(UNKNOWN)) {
            return true;
        }
        let mut variables = launch.env.iter();
        variables.any(|(name, value)| is_unknown(value) && !only_places_a_rank(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::shell::variables::LONGEST_VALUE;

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

    #[test]
    fn an_exec_in_a_shell_of_its_own_does_not_end_the_script() {
        for line in [
            "exec x y &",
            "exec x y | tee log;",
            "x y | exec tee log;",
            "x y |& exec tee log;",
        ] {
            let launch = last_command(&format!("{line} ./app"));
            assert_eq!(launch.argv, ["./app"], "{line}");
        }
    }

    #[test]
    fn a_builtins_options_decide_what_happens_to_a_variable() {
        for (script, exported) in [
            ("unset A", None),
            ("export A=1; unset -v A", None),
            ("export A=1; unset -f A", Some("1")),
            ("export A=1; unset -n A", Some("1")),
            ("export A=1; if x y; then unset -f A; fi", Some("1")),
            ("export A; unset A; A=1", None),
            ("A=1; export -f A", None),
            ("A=1; declare -fx A", None),
            ("declare -rx A=1", Some("1")),
            ("export A=1; export -n A", None),
            ("export A=1; declare +x A=2", None),
            ("export B=1; export -n B; export A=$B", Some("1")),
        ] {
            let launch = last_command(&format!("{script}; ./app"));
            assert_eq!(launch.env.raw("A"), exported.map(AsRef::as_ref), "{script}");
        }
    }
}
