//! Follows Python's command line, through torchrun and similar launchers, to its program.

use super::{Walker, runs_in_the_jobs_shell};
use crate::workload::command::base_name;
use crate::workload::launch::{Change, Launch};
use crate::workload::loader::Closure;
use crate::workload::model::Blind;
use crate::workload::options::is_unknown;
use crate::workload::program::Program;
use crate::workload::python::invocation::{Invocation, Target};
use crate::workload::{launchers, python};
use protocol::finding::text::excerpt;
use std::ffi::OsString;
use std::path::Path;

impl Walker<'_> {
    /// `words` follow the interpreter's name.
    pub(super) fn python(
        &mut self,
        launch: &mut Launch,
        interpreter: Option<&Path>,
        words: &[OsString],
    ) -> Program {
        if !runs_in_the_jobs_shell(launch) {
            return self.python_in_full(launch, interpreter, words);
        }
        // A batch script's own commands run on one node, where only a wheel that is too new
        // matters.
        let mut program = Program::blind(Blind::Python);
        let gpus = launch.env.number("SLURM_GPUS_ON_NODE").unwrap_or(0);
        if gpus == 0 || launch.change >= Change::Likely {
            return program;
        }
        let in_full = self.python_in_full(&mut launch.clone(), interpreter, words);
        program.workload.cuda = in_full.workload.cuda;
        if program.workload.cuda.is_some() {
            program.closure = Some(Closure::empty(self.root, launch));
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
        let command = invocation.program_and_arguments();
        if let Some((launcher, arguments)) = launchers::launcher_of(&command) {
            let (ranks, worker) = launchers::parse(self.root, launch, launcher, arguments);
            launch.ranks = Some(ranks);
            invocation.target = Invocation::parse(&worker).target;
        } else {
            invocation.target = invocation.behind_mpi4py();
        }
        let mut program = python::read(self.root, launch, interpreter, &invocation, self.banner);
        if launch.ranks.is_some() && invocation.target == Target::None {
            let why = "the checks stopped at its options, which do not name a Python program";
            program.workload.unseen = Some(why.into());
        }
        program.workload.name = match &invocation.target {
            Target::Script(path) if !is_unknown(path) => excerpt(base_name(path)),
            Target::Module(name) => excerpt(name),
            _ => String::new(),
        };
        program
    }
}
