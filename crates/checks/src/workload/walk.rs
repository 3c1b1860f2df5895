//! Walks from a command line, through wrappers, shells and launchers, to the program that does the work.

use super::command::{self, base_name};
use super::elf::{self, Opened};
use super::launch::{Change, Launch};
use super::loader::Closure;
use super::model::{Blind, Evidence, Stack};
use super::mpi::Banner;
use super::options::{is_in, is_unknown};
use super::program::Program;
use super::python::invocation::{Invocation, Target, is_interpreter};
use super::{apptainer, launchers, mpirun, python, shell, wrappers};
use crate::files::{Reading, Root, Unreadable};
use protocol::finding::text::excerpt;
use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

/// Programs and scripts in all, however they are nested.
const MOST_LOOKS: u32 = 32;
const MOST_NESTED_SCRIPTS: u32 = 4;
const LONGEST_SCRIPT: u64 = 64 << 10;
const CONTAINER_LAUNCHERS: &str =
    "apptainer singularity podman podman-hpc docker ch-run enroot shifter sarus bwrap nerdctl";
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];

struct Walker<'a> {
    root: &'a Root,
    banner: Banner,
    looks: u32,
    nested_scripts: u32,
    commands: Vec<String>,
}

/// Also applies to `launch` what happens on the way to the program.
pub fn read(root: &Root, launch: &mut Launch, banner: Banner) -> Program {
    let was_placed = launch.env.places_a_task();
    let mut walker = Walker {
        root,
        banner,
        looks: 0,
        nested_scripts: 0,
        commands: Vec::new(),
    };
    let mut program = walker.program(launch, launch.in_plugin());
    program.workload.commands = walker.commands;
    launch.lost_its_environment |= launch.tasks > 1 && was_placed && !launch.env.places_a_task();
    launch.forget_unknown_values();
    if launch.is_shell && !program.workload.is_python() && program.workload.apptainer.is_none() {
        program.workload.blind = Some(Blind::Shell);
    }
    if launch.ranks.is_some() {
        program.workload.note(Stack::Torch, Evidence::Called);
    }
    program
}

fn unseen(blind: Blind, why: impl ToString) -> Program {
    let mut program = Program::blind(blind);
    program.workload.unseen = Some(why.to_string());
    program
}

impl Walker<'_> {
    fn program(&mut self, launch: &mut Launch, mut tries_cwd: bool) -> Program {
        for _ in 0..MOST_LOOKS {
            if !wrappers::strip(self.root, launch) && !mpirun::strip(launch) {
                break;
            }
            tries_cwd = false;
        }
        let name = excerpt(
            launch
                .argv
                .first()
                .map(|word| base_name(word))
                .unwrap_or_default(),
        );
        self.looks += 1;
        self.commands.extend(command::for_a_report(&launch.argv));
        let mut program = match launch.argv.first() {
            None if launch.has_own_launcher => {
                unseen(Blind::Script, "mpirun has options that are not known here")
            }
            None => return Program::blind(Blind::NoProgram),
            Some(word) if is_unknown(word) || self.looks > MOST_LOOKS => {
                return Program::blind(Blind::Script);
            }
            Some(_) => self.named(launch, tries_cwd),
        };
        if program.workload.name.is_empty() {
            program.workload.name = if name.is_empty() {
                "the program".into()
            } else {
                name
            };
        }
        // mpirun may also start a program that has no MPI, which then shows by itself.
        if launch.has_own_launcher && program.workload.blind.is_some() {
            program.workload.note(
                Stack::Mpi,
                if program.workload.loads(Stack::Nccl) {
                    Evidence::Loadable
                } else {
                    Evidence::Called
                },
            );
        }
        program
    }

    fn named(&mut self, launch: &mut Launch, tries_cwd: bool) -> Program {
        if let Some(container) = container_launcher(&launch.argv) {
            return self.container(launch, container);
        }
        if let Some(library) = mpirun::daemon(self.root, launch) {
            return self.daemon(launch, library.as_deref());
        }
        let word = launch.argv[0].clone();
        if SHELLS.contains(&base_name(&word)) {
            return self.shell(launch);
        }
        let path = command::find(self.root, launch, &word, tries_cwd);
        if is_interpreter(&word) {
            return self.python(launch, path.as_deref(), &launch.argv.clone()[1..]);
        }
        let read = path.as_deref().map(|path| self.file(launch, path));
        match (read, path) {
            (Some(Ok(program)), _)
                if program.workload.is_plain() && names_python(&launch.argv[1..]) =>
            {
                unseen(
                    Blind::Script,
                    "the checks stopped there, although it may start a Python program",
                )
            }
            (Some(Ok(program)), _) => program,
            (Some(Err(error)), Some(path)) if !error.is_absent() => {
                let is_data = launch.in_plugin()
                    && self
                        .root
                        .metadata(&path)
                        .is_ok_and(|file| file.mode() & 0o111 == 0);
                Program::blind(if is_data {
                    Blind::MultiProg
                } else {
                    Blind::Unreadable(error)
                })
            }
            // A `module load` or an image may still supply the interpreter.
            _ if launchers::launcher_of(&launch.argv).is_some()
                || word.as_encoded_bytes().ends_with(b".py") =>
            {
                self.python(launch, None, &launch.argv.clone())
            }
            _ => Program::blind(Blind::NotFound),
        }
    }

    fn file(&mut self, launch: &mut Launch, path: &Path) -> Reading<Program> {
        let linkage = match elf::open(self.root, path)? {
            Opened::Script { start } => return Ok(self.script(launch, path, &start)),
            Opened::Foreign => {
                return Err(Unreadable::new(
                    path,
                    "it is a 32-bit or big-endian program",
                ));
            }
            // A batch script's own commands run on one node, with nothing that a step would not show.
            Opened::Elf(_) if launch.is_shell && !launch.has_own_launcher => {
                return Ok(Program::blind(Blind::Shell));
            }
            Opened::Elf(elf) => elf.linkage()?,
        };
        Ok(Program::of_elf(
            self.root,
            launch,
            path,
            linkage,
            self.banner,
        ))
    }

    /// As the kernel does, it puts the script's interpreter in front.
    fn script(&mut self, launch: &mut Launch, path: &Path, start: &str) -> Program {
        let mut lines = start.lines();
        let first = lines.next().unwrap_or_default().trim_start_matches("#!");
        // pip and uv write this when the interpreter's path is too long for the first line.
        let handed_on = lines
            .next()
            .and_then(|line| line.strip_prefix("'''exec' ")?.split(" \"$0\"").next());
        let mut words: Vec<OsString> = match handed_on {
            Some(interpreter) => vec![interpreter.trim_matches(['"', '\'']).into()],
            None => first
                .split_whitespace()
                .filter(|word| *word != "-S")
                .map(Into::into)
                .collect(),
        };
        let is_known = |word: &OsString| {
            is_interpreter(word) || SHELLS.contains(&base_name(word)) || word == "uv"
        };
        if !words.iter().take(2).any(is_known) {
            return Program::blind(Blind::Script);
        }
        words.push(path.into());
        launch.argv.splice(..1, words);
        let name = excerpt(base_name(path.as_os_str()));
        let mut program = self.program(launch, false);
        if matches!(
            program.workload.blind,
            None | Some(Blind::Script | Blind::Python)
        ) && program.workload.communicates().is_none()
            && program.workload.unseen.is_none()
        {
            program.workload.name = name;
        }
        program
    }

    fn shell(&mut self, launch: &mut Launch) -> Program {
        let (mut words, mut letters) = (
            launch.argv[1..]
                .iter()
                .map(|word| word.to_string_lossy())
                .peekable(),
            String::new(),
        );
        while let Some(option) = words.next_if(|word| word.starts_with(['-', '+'])) {
            match option.strip_prefix("--") {
                Some(long) => letters.extend((long == "login").then_some('l')),
                None => letters += &option,
            }
            if option.ends_with(['o', 'O']) && !option.starts_with("--") {
                words.next();
            }
        }
        let Some(first) = words.next().map(|word| word.into_owned()) else {
            return Program::blind(Blind::Shell);
        };
        let mut arguments: Vec<OsString> = words.map(|word| word.into_owned().into()).collect();
        // The environment modules' start-up file only defines `module`.
        let start_up_file = launch
            .env
            .get("BASH_ENV")
            .filter(|file| !file.is_empty() && !file.ends_with("init/bash"));
        // zsh always reads a start-up file.
        if letters.contains(['l', 'i'])
            || start_up_file.is_some()
            || base_name(&launch.argv[0]) == "zsh"
        {
            launch.note_change(Change::Likely);
        }
        let name = (!letters.contains('c')).then(|| excerpt(base_name(first.as_ref())));
        let text = if letters.contains('c') {
            arguments.extend(arguments.is_empty().then(|| launch.argv[0].clone()));
            Ok(first)
        } else {
            arguments.insert(0, (&first).into());
            self.read_script(&launch.cwd.join(first))
        };
        let mut program = match text {
            Ok(_) if self.nested_scripts >= MOST_NESTED_SCRIPTS => {
                unseen(Blind::Script, "its scripts are nested more than four deep")
            }
            Ok(text) if text.len() as u64 > LONGEST_SCRIPT => {
                unseen(Blind::Script, "it is longer than 64 KiB")
            }
            Ok(text) => self.commands(launch, &text, arguments),
            Err(error) => unseen(Blind::Script, error),
        };
        if program.workload.name.is_empty() {
            program.workload.name = name.unwrap_or_default();
        }
        program
    }

    fn read_script(&self, path: &Path) -> Reading<String> {
        let mut bytes = Vec::new();
        let read = self
            .root
            .open(path)?
            .0
            .take(LONGEST_SCRIPT + 1)
            .read_to_end(&mut bytes);
        read.map_err(|error| Unreadable::io(path, &error))?;
        if bytes.contains(&0) {
            return Err(Unreadable::new(path, "it is not text"));
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The step is judged for the command of which most is known.
    fn commands(&mut self, launch: &mut Launch, script: &str, argv: Vec<OsString>) -> Program {
        let shell::Started {
            commands,
            harmless_lines,
            sets_limits,
        } = match shell::commands(
            self.root,
            script,
            Launch {
                argv,
                ..launch.clone()
            },
        ) {
            Ok(started) => started,
            Err(error) => return unseen(Blind::Script, error),
        };
        self.nested_scripts += 1;
        // Each srun is a step, and is judged when it starts.
        let starts_steps = |launch: &Launch| base_name(&launch.argv[0]) == "srun";
        let mut is_whole = !commands.iter().any(|command| starts_steps(&command.launch));
        let mut best: Option<(Launch, Program)> = None;
        for mut command in commands
            .into_iter()
            .rev()
            .filter(|command| !starts_steps(&command.launch))
        {
            let mut program = self.program(&mut command.launch, false);
            if command.is_conditional {
                command.launch.note_uncertain_start();
                program.workload.weaken();
            }
            is_whole &= program.workload.blind.is_none() && command.launch.change == Change::None;
            if best
                .as_ref()
                .is_none_or(|(_, best)| program.workload.interest() > best.workload.interest())
            {
                best = Some((command.launch, program));
            }
        }
        self.commands.extend(harmless_lines);
        self.nested_scripts -= 1;
        let (chosen, mut program) = best.unwrap_or_else(|| {
            (
                Launch {
                    sets_limits,
                    ..launch.clone()
                },
                Program::default(),
            )
        });
        if launch.is_shell && !chosen.has_own_launcher {
            // What the script sets is for its steps, which are judged with it.
            (launch.sets_limits, launch.ulimits) = (sets_limits, chosen.ulimits);
            (launch.change, launch.ranks) = (chosen.change.min(Change::Possible), None);
        } else {
            *launch = chosen;
        }
        let is_lost = matches!(
            program.workload.blind,
            Some(Blind::NotFound | Blind::MultiProg | Blind::Unreadable(_) | Blind::Shell)
        );
        if !program.workload.loads(Stack::Mpi)
            && (is_lost || program.workload.is_plain() && !is_whole)
        {
            program = Program::blind(Blind::Script);
        }
        program
    }

    /// `words` follow the interpreter's name.
    fn python(
        &mut self,
        launch: &mut Launch,
        interpreter: Option<&Path>,
        words: &[OsString],
    ) -> Program {
        if !launch.is_shell || launch.has_own_launcher {
            return self.python_in_full(launch, interpreter, words);
        }
        // A batch script's own commands run on one node, where only a wheel that is too new matters.
        let mut program = Program::blind(Blind::Python);
        if launch.env.number("SLURM_GPUS_ON_NODE") > Some(0) && launch.change < Change::Likely {
            program.workload.cuda = self
                .python_in_full(&mut launch.clone(), interpreter, words)
                .workload
                .cuda;
            program.closure = program
                .workload
                .cuda
                .is_some()
                .then(|| Closure::empty(self.root, launch));
        }
        program
    }

    fn python_in_full(
        &mut self,
        launch: &mut Launch,
        interpreter: Option<&Path>,
        words: &[OsString],
    ) -> Program {
        let mut invocation = Invocation::parse(words);
        let words = invocation.program_and_arguments();
        invocation.target = match launchers::launcher_of(&words) {
            Some((launcher, words)) => {
                let (ranks, worker) = launchers::parse(self.root, launch, launcher, words);
                launch.ranks = Some(ranks);
                Invocation::parse(&worker).target
            }
            None => invocation.behind_mpi4py(),
        };
        let mut program = python::read(self.root, launch, interpreter, &invocation, self.banner);
        if launch.ranks.is_some() && invocation.target == Target::None {
            program.workload.unseen = Some(
                "the checks stopped at its options, which do not name a Python program".into(),
            );
        }
        program.workload.name = match &invocation.target {
            Target::Script(path) if !is_unknown(path) => excerpt(base_name(path)),
            Target::Module(name) => excerpt(name),
            _ => String::new(),
        };
        program
    }

    /// The image is not opened, so the command in it is known by its names alone.
    fn container(&mut self, launch: &mut Launch, container: Blind) -> Program {
        let mut program = Program::blind(container);
        let Some((apptainer, argv)) = apptainer::parse(self.root, launch) else {
            return program;
        };
        let mut nothing = Root::host();
        nothing.mount("/".as_ref(), None);
        // The image may set any variable.
        let mut inside = Launch {
            argv,
            change: Change::Likely,
            ..launch.clone()
        };
        let guess = Walker {
            root: &nothing,
            commands: Vec::new(),
            ..*self
        }
        .program(&mut inside, false);
        (launch.ranks, launch.has_own_launcher) = (inside.ranks, inside.has_own_launcher);
        launch.may_not_start = inside.may_not_start;
        program.workload.runs_python = guess.workload.is_python();
        program.workload.apptainer = Some(apptainer);
        program
    }

    fn daemon(&mut self, launch: &mut Launch, library: Option<&Path>) -> Program {
        launch.nodes = mpirun::nodes_of_the_job(launch);
        (launch.has_own_launcher, launch.rebinds_cpus) = (true, true);
        let mut program = match library {
            Some(library) => Program::linking(self.root, launch, library, self.banner),
            None => Program::default(),
        };
        program.workload.name = "mpirun's program".into();
        program.workload.blind = Some(Blind::MpiDaemon);
        program
    }
}

/// As behind a profiler that we do not know.
fn names_python(words: &[OsString]) -> bool {
    let runs_a_file = |pair: &[OsString]| {
        is_interpreter(&pair[0]) && (pair[1] == "-m" || base_name(&pair[1]).ends_with(".py"))
    };
    words.windows(2).any(runs_a_file)
        || (1..words.len()).any(|at| launchers::launcher_of(&words[at - 1..]).is_some())
}

pub fn container_launcher(argv: &[OsString]) -> Option<Blind> {
    let launcher = base_name(argv.first()?);
    // It may be bound under a shorter name.
    let checks_itself = argv
        .windows(2)
        .any(|pair| base_name(&pair[0]).ends_with("preflight") && pair[1] == "exec");
    is_in(CONTAINER_LAUNCHERS, launcher).then(|| Blind::Container {
        launcher: launcher.into(),
        checks_itself,
    })
}
