//! Recognizes a container's launcher, and guesses at the command inside.

use super::Walker;
use crate::files::Root;
use crate::workload::apptainer;
use crate::workload::command::{Lookup, base_name};
use crate::workload::launch::{Change, Launch};
use crate::workload::model::Blind;
use crate::workload::options::is_in;
use crate::workload::program::Program;
use std::ffi::OsString;

const CONTAINER_LAUNCHERS: &str =
    "apptainer singularity podman podman-hpc docker ch-run enroot shifter sarus bwrap nerdctl";

/// Returns `Blind::Container` if the command starts a container.
pub fn container_launcher(argv: &[OsString]) -> Option<Blind> {
    let launcher = base_name(argv.first()?);
    if !is_in(CONTAINER_LAUNCHERS, launcher) {
        return None;
    }
    // Our own command may be bound under a shorter name.
    let checks_itself = argv
        .windows(2)
        .any(|pair| base_name(&pair[0]).ends_with("preflight") && pair[1] == "exec");
    Some(Blind::Container {
        launcher: launcher.into(),
        checks_itself,
    })
}

impl Walker<'_> {
    /// The image is not opened, so the command in it is known by its names alone.
    pub(super) fn container(&mut self, launch: &mut Launch, container: Blind) -> Program {
        let mut program = Program::blind(container);
        let Some((apptainer, argv)) = apptainer::parse(self.root, launch) else {
            return program;
        };
        let mut empty_root = Root::host();
        empty_root.mount("/".as_ref(), None);
        // The image may set any variable.
        let mut inside = Launch {
            argv,
            change: Change::Likely,
            ..launch.clone()
        };
        let mut walker = Walker {
            root: &empty_root,
            commands: Vec::new(),
            late_directives: Vec::new(),
            ..*self
        };
        let guess = walker.program(&mut inside, Lookup::AsExecvp);
        launch.ranks = inside.ranks;
        launch.has_own_launcher = inside.has_own_launcher;
        launch.may_not_start = inside.may_not_start;
        program.workload.runs_python = guess.workload.is_python();
        program.workload.apptainer = Some(apptainer);
        program
    }
}
