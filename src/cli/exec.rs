//! `exec`: checks from inside a container that the plugin cannot see into, and then gets out of the way.

use super::{Done, Wishes, note};
use crate::finding::text::excerpt;
use crate::finding::{EXIT_REFUSED, Level};
use crate::inspect::inspect;
use crate::policy::Mode;
use crate::probe::{Env, Front, Launch, Root, Unreadable, surroundings};
use crate::report;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;

#[derive(clap::Args)]
pub struct Arguments {
    /// off, warn, report, or strict, under which a FAIL keeps the program from starting
    #[arg(long, default_value = "strict", value_parser = Mode::parse_for_user)]
    mode: Mode,
    #[command(flatten)]
    wishes: Wishes,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Done {
    let (root, policy) = (Root::host(), arguments.wishes.policy(arguments.mode));
    let program = excerpt(&arguments.command[0].to_string_lossy());
    if policy.mode != Mode::Off {
        let mut launch = Launch::new(Front::Command, arguments.command.clone(), Env::of_this_process());
        launch.lost_its_environment = surroundings::lost_step_environment(&root, &launch.env);
        // Outside a step, a shell may have the job's variables and still start one process.
        if !launch.env.has("SLURM_STEP_NUM_NODES")
            && !launch.env.has("OMPI_COMM_WORLD_SIZE")
            && !launch.env.has("PMI_SIZE")
        {
            launch.nodes = 1;
        }
        let findings = inspect(&root, &launch, &policy, || ()).findings;
        // Every task runs this, so only a node's first speaks, unless another is refused.
        let is_first = launch.env.number("SLURM_LOCALID").unwrap_or(0) == 0;
        let node = launch.env.get("SLURMD_NODENAME").unwrap_or_default();
        let shown = findings
            .iter()
            .filter(|finding| policy.mode.shows(finding))
            .filter(|finding| is_first || finding.level == Level::Fail && policy.mode == Mode::Strict);
        let mut text: String = shown.map(|finding| report::for_user(finding, node, &[])).collect();
        let mut ids: Vec<_> = findings
            .iter()
            .filter(|finding| policy.refuses(finding, false))
            .map(|finding| finding.id)
            .collect();
        ids.dedup();
        if !ids.is_empty() {
            text += &report::refusal(&program, report::Refused::Everywhere, &ids, Some("--skip"));
        }
        note(&text);
        if !ids.is_empty() {
            return Ok(EXIT_REFUSED);
        }
    }
    let error = std::process::Command::new(&arguments.command[0]).args(&arguments.command[1..]).exec();
    Err(format!("cannot run {program}: {}", Unreadable::io("", &error).why).into())
}
