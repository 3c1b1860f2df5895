//! `for-plugin VERSION ROLE`: what the plugin starts, as the job's user. `protocol::command` describes it.

use crate::{gate, ping};
use checks::probe::Vantage;
use checks::probe::cgroup::Location;
use checks::workload::{Env, Front, Launch};
use nix::sys::resource::{Resource, setrlimit};
use protocol::command::{EXIT_OTHER_VERSION, GATE, INSPECT, PING, PROBE, SUBCOMMAND, VERSION};
use protocol::probe;
use std::ffi::{CString, OsStr};
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::ExitCode;

/// `None` if the command was not started in this way. Every launch waits for this, so clap is left out.
pub fn run(ping_program: Option<&[u8]>) -> Option<ExitCode> {
    let mut words = std::env::args_os()
        .skip(1)
        .flat_map(|word| CString::new(word.into_vec()));
    words.next().filter(|word| **word == *SUBCOMMAND)?;
    // The kernel may have named the process after the number of a descriptor.
    let _ = nix::sys::prctl::set_name(c"slurm-preflight");
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let done = match (words.next().as_deref(), words.next().as_deref()) {
        // For `doctor`.
        (None, _) => writeln!(io::stdout(), "{}", VERSION.to_string_lossy()),
        (Some(version), _) if version != VERSION => return Some(EXIT_OTHER_VERSION.into()),
        (_, Some(role)) if role == PROBE => probe(),
        (_, Some(role)) if role == INSPECT => inspect(),
        (_, Some(role)) if role == GATE => gate::run(),
        (_, Some(role)) if role == PING => {
            ping_program.map_or_else(ping::node::run, ping::run_program)
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    };
    Some(if done.is_ok() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn inspect() -> io::Result<()> {
    let answer = checks::inspection::inspect(&serde_json::from_reader(io::stdin().lock())?);
    io::stdout().write_all(&serde_json::to_vec(&answer)?)
}

fn probe() -> io::Result<()> {
    let (mut input, mut line, mut rest) = (io::stdin().lock(), String::new(), Vec::new());
    input.read_line(&mut line)?;
    io::copy(&mut input, &mut rest)?;
    let request: probe::Request = serde_json::from_str(&line)?;
    log::set_max_level(
        log::LevelFilter::iter()
            .nth(request.log_level)
            .unwrap_or(log::LevelFilter::Off),
    );
    let vantage = Vantage {
        step_cgroup: request
            .step_cgroup
            .clone()
            .and_then(|(mount, path)| Some(Location::below(sys::inherited(mount)?.into(), path))),
        node_mounts: Some(request.node_mounts),
        in_use: request.in_use.clone(),
        ..Vantage::default()
    };
    let output = io::stdout().as_fd().try_clone_to_owned()?.into();
    checks::pipeline::answer(
        output,
        &vantage,
        launch_of(&request, &rest),
        &request.policy,
        |_| (),
    );
    Ok(())
}

fn launch_of(request: &probe::Request, words: &[u8]) -> Launch {
    let is_shell = request.is_shell;
    let mut words = words.split(|byte| *byte == 0).map(OsStr::from_bytes);
    let argv = words
        .by_ref()
        .take(request.arguments)
        .map(Into::into)
        .collect();
    let launch = Launch::new(Front::Plugin, argv, Env::from_entries(words));
    Launch {
        // A shell is judged for the job that it will launch.
        nodes: if is_shell {
            launch.env.number("SLURM_JOB_NUM_NODES").unwrap_or(1)
        } else {
            request.nodes
        },
        tasks: request.tasks,
        local_tasks: request.local_tasks,
        is_shell,
        is_heterogeneous: request.is_heterogeneous,
        has_task_prolog: request.has_task_prolog,
        pmi_fd_is_open: request.pmi_fd_is_open,
        ..launch
    }
}
