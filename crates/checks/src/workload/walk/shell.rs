//! Follows a shell's command line into its script, and chooses one of the script's commands.

use super::{Walker, unseen};
use crate::files::{Reading, Unreadable};
use crate::workload::command::{Lookup, base_name};
use crate::workload::launch::{Change, Launch};
use crate::workload::model::{Blind, Stack};
use crate::workload::program::Program;
use crate::workload::{sbatch, shell};
use protocol::finding::text::excerpt;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::Path;

const MOST_NESTED_SCRIPTS: u32 = 4;
const LONGEST_SCRIPT: u64 = 64 << 10;
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];
const LONG_OPTIONS_WITH_A_VALUE: [&str; 3] = ["--rcfile", "--init-file", "--emulate"];

pub(super) fn is_a_shell(word: &OsStr) -> bool {
    SHELLS.contains(&base_name(word))
}

/// A shell's own command line.
struct CommandLine {
    /// The letters of its options, with `l` for `--login`.
    letters: String,
    /// The script's path, or with `-c` its text.
    script: String,
    arguments: Vec<OsString>,
}

impl CommandLine {
    /// Returns `None` if the shell gets no script.
    fn parse(words: &[OsString]) -> Option<Self> {
        let mut words = words.iter().map(|word| word.to_string_lossy()).peekable();
        let mut letters = String::new();
        while let Some(option) = words.next_if(|word| word.starts_with(['-', '+'])) {
            if option == "--" || option == "-" {
                break;
            }
            if option == "--login" {
                letters.push('l');
            } else if LONG_OPTIONS_WITH_A_VALUE.contains(&option.as_ref()) {
                words.next();
            } else if !option.starts_with("--") {
                letters += &option;
                // Each of these takes a value, as in `-o pipefail`.
                for _ in option.matches(['o', 'O']) {
                    words.next();
                }
            }
        }
        let reads_standard_input = letters.contains('s') && !letters.contains('c');
        if reads_standard_input {
            return None;
        }
        let script = words.next()?.into_owned();
        let arguments = words.map(|word| word.into_owned().into()).collect();
        Some(Self {
            letters,
            script,
            arguments,
        })
    }
}

fn reads_a_start_up_file(launch: &Launch, letters: &str) -> bool {
    // zsh always reads one.
    if letters.contains(['l', 'i']) || base_name(&launch.argv[0]) == "zsh" {
        return true;
    }
    // The environment modules' start-up file only defines `module`.
    let file = launch.env.get("BASH_ENV").unwrap_or_default();
    !file.is_empty() && !file.ends_with("init/bash")
}

/// One of a script's commands, followed to its program.
struct Candidate {
    launch: Launch,
    program: Program,
}

/// What a script's commands come to.
struct Choice {
    best: Option<Candidate>,
    /// Every command was seen whole, and nothing may have changed before it.
    is_whole: bool,
}

/// Whether the command that was chosen says too little to judge the whole script by it.
fn may_hide_the_real_work(chosen: &Program, is_whole: bool) -> bool {
    let workload = &chosen.workload;
    if workload.loads(Stack::Mpi) {
        return false;
    }
    let is_lost = matches!(
        workload.blind,
        Some(Blind::NotFound | Blind::MultiProg | Blind::Unreadable(_) | Blind::Shell)
    );
    let only_seems_plain = workload.is_plain() && !is_whole;
    is_lost || only_seems_plain
}

impl Walker<'_> {
    pub(super) fn shell(&mut self, launch: &mut Launch) -> Program {
        let Some(CommandLine {
            letters,
            script,
            mut arguments,
        }) = CommandLine::parse(&launch.argv[1..])
        else {
            return Program::blind(Blind::Shell);
        };
        if reads_a_start_up_file(launch, &letters) {
            launch.note_change(Change::Likely);
        }
        if letters.contains('c') {
            // The first argument is `$0`, which is otherwise the shell's own name.
            if arguments.is_empty() {
                arguments.push(launch.argv[0].clone());
            }
            return self.script_text(launch, &script, arguments);
        }
        arguments.insert(0, OsString::from(&script));
        let mut program = match self.read_script(&launch.cwd.join(&script)) {
            Ok(text) => self.script_text(launch, &text, arguments),
            Err(error) => unseen(error),
        };
        if program.workload.name.is_empty() {
            program.workload.name = excerpt(base_name(script.as_ref()));
        }
        program
    }

    fn read_script(&self, path: &Path) -> Reading<String> {
        let (file, _) = self.root.open(path)?;
        let mut bytes = Vec::new();
        file.take(LONGEST_SCRIPT + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| Unreadable::io(path, &error))?;
        if bytes.contains(&0) {
            return Err(Unreadable::new(path, "it is not text"));
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Returns the program that the script is judged by, and turns `launch` into that program's.
    /// `argv` holds `$0` and the script's arguments.
    fn script_text(&mut self, launch: &mut Launch, text: &str, argv: Vec<OsString>) -> Program {
        if self.nested_scripts >= MOST_NESTED_SCRIPTS {
            return unseen("its scripts are nested more than four deep");
        }
        if text.len() as u64 > LONGEST_SCRIPT {
            return unseen("it is longer than 64 KiB");
        }
        if launch.is_shell && self.nested_scripts == 0 {
            self.late_directives = sbatch::late_directives(text);
        }
        let of_the_script = Launch {
            argv,
            ..launch.clone()
        };
        let started = match shell::commands(self.root, text, of_the_script) {
            Ok(started) => started,
            Err(error) => return unseen(error),
        };
        self.nested_scripts += 1;
        let Choice { best, is_whole } = self.choose(started.commands);
        self.nested_scripts -= 1;
        self.commands.extend(started.harmless_lines);

        let chosen = best.unwrap_or_else(|| Candidate {
            launch: Launch {
                sets_limits: started.sets_limits,
                ..launch.clone()
            },
            program: Program::default(),
        });
        if launch.is_shell && !chosen.launch.has_own_launcher {
            // This is a job's own script. What it sets is for its steps, which are judged with it.
            launch.sets_limits = started.sets_limits;
            launch.ulimits = chosen.launch.ulimits;
            launch.change = chosen.launch.change.min(Change::Possible);
            launch.ranks = None;
        } else {
            *launch = chosen.launch;
        }

        if may_hide_the_real_work(&chosen.program, is_whole) {
            return Program::blind(Blind::Script);
        }
        chosen.program
    }

    /// The step is judged for the command of which most is known, and among equals for the last.
    fn choose(&mut self, commands: Vec<shell::Command>) -> Choice {
        let mut best: Option<Candidate> = None;
        let mut is_whole = true;
        for shell::Command {
            mut launch,
            is_conditional,
        } in commands.into_iter().rev()
        {
            // Each srun is a step, and is judged when it starts.
            if base_name(&launch.argv[0]) == "srun" {
                is_whole = false;
                continue;
            }
            let mut program = self.program(&mut launch, Lookup::AsExecvp);
            if is_conditional {
                launch.note_uncertain_start();
                program.workload.weaken();
            }
            is_whole &= program.workload.blind.is_none() && launch.change == Change::None;
            let is_better = match &best {
                Some(best) => program.workload.interest() > best.program.workload.interest(),
                None => true,
            };
            if is_better {
                best = Some(Candidate { launch, program });
            }
        }
        Choice { best, is_whole }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_value_of_an_option_is_not_the_script() {
        for (line, script) in [
            ("-eo pipefail run.sh x", Some("run.sh")),
            ("-oe pipefail run.sh x", Some("run.sh")),
            ("-oO pipefail extglob run.sh", Some("run.sh")),
            ("--rcfile rc run.sh", Some("run.sh")),
            ("--init-file rc --norc run.sh", Some("run.sh")),
            ("--emulate sh run.sh", Some("run.sh")),
            ("-- -run.sh", Some("-run.sh")),
            ("--rcfile rc", None),
            ("-s x", None),
        ] {
            let words: Vec<_> = line.split(' ').map(OsString::from).collect();
            let found = CommandLine::parse(&words).map(|parsed| parsed.script);
            assert_eq!(found.as_deref(), script, "{line}");
        }
    }
}
