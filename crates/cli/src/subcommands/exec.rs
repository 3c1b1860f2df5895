//! `exec`: checks from inside a container that the plugin cannot see into, and then gets out of the way.

use super::common::{Done, Wishes, note};
use crate::report::formats;
use checks::files::Why;
use checks::pipeline::run_checks;
use checks::probe::{Vantage, process};
use checks::workload::{Env, Front, Launch};
use protocol::finding::text::excerpt;
use protocol::finding::{EXIT_REFUSED, Level};
use protocol::policy::{Mode, Policy, decide};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;

/// One of these is set in each task of a step, or of an mpirun.
const TASK_VARIABLES: [&str; 3] = ["SLURM_STEP_NUM_NODES", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];

#[derive(clap::Args)]
pub struct Arguments {
    /// off, warn, report or strict. In strict mode, a FAIL stops the program from starting
    #[arg(long, default_value = "strict", value_parser = Mode::parse_for_user)]
    mode: Mode,
    #[command(flatten)]
    wishes: Wishes,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Done {
    let policy = arguments.wishes.policy(arguments.mode);
    let program = excerpt(&arguments.command[0].to_string_lossy());
    if policy.mode != Mode::Off && is_refused(&arguments.command, &program, &policy) {
        return Ok(EXIT_REFUSED);
    }
    let error = std::process::Command::new(&arguments.command[0])
        .args(&arguments.command[1..])
        .exec();
    Err(format!("cannot run {program}: {}", Why::from(&error)).into())
}

/// Runs the checks, prints what there is to say, and tells whether the program must not start.
fn is_refused(command: &[OsString], program: &str, policy: &Policy) -> bool {
    let vantage = Vantage::default();
    let mut launch = Launch::new(Front::Command, command.into(), Env::of_this_process());
    launch.lost_its_environment = process::lost_step_environment(&vantage.root, &launch.env);
    // Outside a step, a shell may have the job's variables and still start one process.
    if !TASK_VARIABLES.iter().any(|name| launch.env.has(name)) {
        launch.nodes = 1;
    }
    let findings = run_checks(&vantage, &launch, policy, |_| ()).findings;
    let mut decision = decide(&findings, policy, false);
    // Every task runs this, so only a node's first speaks, unless another is refused.
    if launch.env.number("SLURM_LOCALID").unwrap_or(0) != 0 {
        decision
            .shown
            .retain(|finding| finding.level == Level::Fail && policy.mode == Mode::Strict);
    }
    let node = launch.env.get("SLURMD_NODENAME").unwrap_or_default();
    note(&formats::verdict(&decision, node, program, Some("--skip")));
    !decision.refuses_for.is_empty()
}
