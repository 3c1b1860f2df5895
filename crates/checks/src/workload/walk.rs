//! Walks from a command line, through wrappers, shells and launchers, to the program that does the
//! work.

mod container;
mod python;
mod shebang;
mod shell;

pub use container::container_launcher;

use super::command::{self, EXECUTE_BITS, Lookup, base_name};
use super::elf::{self, Opened};
use super::launch::Launch;
use super::model::{Blind, Evidence, Stack, Workload};
use super::mpi::Banner;
use super::mpirun::{self, Daemon};
use super::options::{is_python_file, is_unknown};
use super::program::Program;
use super::python::invocation::is_interpreter;
use super::sbatch::LateDirective;
use super::{launchers, wrappers};
use crate::files::{Reading, Root, Unreadable};
use protocol::finding::text::excerpt;
use std::ffi::OsString;
use std::path::Path;

/// This counts programs and scripts in all, however they are nested.
const MOST_LOOKS: u32 = 32;

struct Walker<'a> {
    root: &'a Root,
    banner: Banner,
    looks: u32,
    nested_scripts: u32,
    /// The command lines on the way that could help to explain an OOM kill.
    commands: Vec<String>,
    late_directives: Vec<LateDirective>,
}

/// Finds the program that `launch` leads to, and applies to `launch` what happens on the way.
pub fn read(root: &Root, launch: &mut Launch, banner: Banner) -> Program {
    let was_placed = launch.env.places_a_task();
    let mut walker = Walker {
        root,
        banner,
        looks: 0,
        nested_scripts: 0,
        commands: Vec::new(),
        late_directives: Vec::new(),
    };
    let lookup = if launch.in_plugin() {
        Lookup::AsSlurm
    } else {
        Lookup::AsExecvp
    };
    let mut program = walker.program(launch, lookup);
    program.workload.commands = walker.commands;
    program.workload.late_directives = walker.late_directives;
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

/// A program at which the walk has to stop, for a reason that the user is told.
fn unseen(why: impl ToString) -> Program {
    let mut program = Program::blind(Blind::Script);
    program.workload.unseen = Some(why.to_string());
    program
}

/// Whether the batch script or interactive shell runs this itself, and not through mpirun.
fn runs_in_the_jobs_shell(launch: &Launch) -> bool {
    launch.is_shell && !launch.has_own_launcher
}

impl Walker<'_> {
    fn program(&mut self, launch: &mut Launch, mut lookup: Lookup) -> Program {
        for _ in 0..MOST_LOOKS {
            if !wrappers::strip(self.root, launch) && !mpirun::strip(launch) {
                break;
            }
            // The wrapper finds the next word, and not Slurm.
            lookup = Lookup::AsExecvp;
        }
        let name = excerpt(command::program_name(&launch.argv));
        self.looks += 1;
        self.commands.extend(command::for_a_report(&launch.argv));
        let mut program = if let Some(word) = launch.argv.first() {
            if is_unknown(word) || self.looks > MOST_LOOKS {
                return Program::blind(Blind::Script);
            }
            self.by_name(launch, lookup)
        } else if launch.has_own_launcher {
            unseen("mpirun has options that are not known here")
        } else {
            return Program::blind(Blind::NoProgram);
        };
        if program.workload.name.is_empty() {
            program.workload.name = if name.is_empty() {
                "the program".into()
            } else {
                name
            };
        }
        if launch.has_own_launcher {
            assume_mpi_if_blind(&mut program.workload);
        }
        program
    }

    /// Chooses by the command's first word how to go on.
    fn by_name(&mut self, launch: &mut Launch, lookup: Lookup) -> Program {
        if let Some(container) = container_launcher(&launch.argv) {
            return self.container(launch, container);
        }
        if let Some(daemon) = mpirun::daemon(self.root, launch) {
            return self.daemon(launch, &daemon);
        }
        let word = launch.argv[0].clone();
        if shell::is_a_shell(&word) {
            return self.shell(launch);
        }
        let path = command::find(self.root, launch, &word, lookup);
        if is_interpreter(&word) {
            let arguments = launch.argv[1..].to_vec();
            return self.python(launch, path.as_deref(), &arguments);
        }
        if let Some(path) = path
            && let Some(program) = self.by_path(launch, &path)
        {
            return program;
        }
        // A `module load` or an image may still supply the interpreter.
        if launchers::launcher_of(&launch.argv).is_some() || is_python_file(&word) {
            let words = launch.argv.clone();
            return self.python(launch, None, &words);
        }
        Program::blind(Blind::NotFound)
    }

    /// Returns `None` if there is no such file.
    fn by_path(&mut self, launch: &mut Launch, path: &Path) -> Option<Program> {
        let error = match self.file(launch, path) {
            Ok(program) => {
                if program.workload.is_plain() && names_python(&launch.argv[1..]) {
                    return Some(unseen(
                        "the checks stopped there, although it may start a Python program",
                    ));
                }
                return Some(program);
            }
            Err(error) => error,
        };
        if error.is_absent() {
            return None;
        }
        // With --multi-prog, srun is given a configuration file in place of a program.
        if launch.in_plugin() && self.is_data(path) {
            return Some(Program::blind(Blind::MultiProg));
        }
        Some(Program::blind(Blind::Unreadable(error)))
    }

    fn is_data(&self, path: &Path) -> bool {
        let metadata = self.root.metadata(path);
        metadata.is_ok_and(|file| file.mode() & EXECUTE_BITS == 0)
    }

    fn file(&mut self, launch: &mut Launch, path: &Path) -> Reading<Program> {
        let elf = match elf::open(self.root, path)? {
            Opened::Elf(elf) => elf,
            Opened::Script { start } => return Ok(self.script(launch, path, &start)),
            Opened::Foreign => {
                return Err(Unreadable::new(
                    path,
                    "it is a 32-bit or big-endian program",
                ));
            }
        };
        // A batch script's own commands run on one node, with nothing that a step would not show.
        if runs_in_the_jobs_shell(launch) {
            return Ok(Program::blind(Blind::Shell));
        }
        let linkage = elf.linkage()?;
        // The file is closed before its libraries are opened.
        drop(elf);
        Ok(Program::of_elf(
            self.root,
            launch,
            path,
            linkage,
            self.banner,
        ))
    }

    fn daemon(&mut self, launch: &mut Launch, daemon: &Daemon) -> Program {
        launch.nodes = mpirun::nodes_of_the_job(launch);
        launch.has_own_launcher = true;
        launch.rebinds_cpus = true;
        let mut program = match &daemon.library {
            Some(library) => Program::linking(self.root, launch, library, self.banner),
            None => Program::default(),
        };
        program.workload.name = "mpirun's program".into();
        program.workload.blind = Some(Blind::MpiDaemon);
        program
    }
}

/// mpirun may also start a program that has no MPI, which shows by itself if we can see it whole.
fn assume_mpi_if_blind(workload: &mut Workload) {
    if workload.blind.is_none() {
        return;
    }
    let evidence = if workload.loads(Stack::Nccl) {
        Evidence::Loadable
    } else {
        Evidence::Called
    };
    workload.note(Stack::Mpi, evidence);
}

/// Whether these arguments hold a Python command, as they do for a profiler that we do not know.
fn names_python(words: &[OsString]) -> bool {
    for (at, pair) in words.windows(2).enumerate() {
        let next_is_a_program = pair[1] == "-m" || base_name(&pair[1]).ends_with(".py");
        if is_interpreter(&pair[0]) && next_is_a_program {
            return true;
        }
        if launchers::launcher_of(&words[at..]).is_some() {
            return true;
        }
    }
    false
}
