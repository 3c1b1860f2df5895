//! The one way through, for the plugin's probe and for the subcommands: read the facts, and judge them.

use crate::files::Root;
use crate::forecast::Forecast;
use crate::probe::meeting::Reach;
use crate::probe::{Basics, Facts, Vantage, bundle};
use crate::rules;
use crate::workload::mpi::Banner;
use crate::workload::program::Program;
use crate::workload::walk;
use crate::workload::{Blind, Change, Launch, Workload};
use nix::sys::resource::{Resource, setrlimit};
use protocol::command::Failure;
use protocol::finding::Id;
use protocol::policy::Policy;
use protocol::probe::{Answer, Outcome, conclude};
use std::io::{self, PipeWriter, Write};
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use sys::child;

/// In a process of its own, within the deadline. `meanwhile` runs there, once all has been read.
pub fn run_checks(
    vantage: &Vantage,
    launch: &Launch,
    policy: &Policy,
    meanwhile: impl FnOnce(&Facts),
) -> Outcome {
    let (answers, failure) = isolate(policy.deadline, |pipe| {
        answer(pipe, vantage, launch.clone(), policy, meanwhile)
    });
    conclude(&answers, &failure, policy)
}

/// As `child::collect`, for a fork. `work` may use no descriptor but its own.
pub fn isolate(deadline: Duration, work: impl FnOnce(PipeWriter)) -> (Vec<u8>, Failure) {
    match io::pipe().and_then(|pipe| Ok((pipe, child::fork()?))) {
        Err(error) => (Vec::new(), error.into()),
        Ok(((reader, writer), Some(pid))) => {
            drop(writer);
            child::collect(pid, reader, deadline)
        }
        Ok(((_, writer), None)) => {
            let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
            // If it hangs, it must not hold the step's output or its PMI socket open.
            sys::close_all_but([writer.as_raw_fd()]);
            child::exit_at_once(
                catch_unwind(AssertUnwindSafe(|| work(writer)))
                    .is_err()
                    .into(),
            )
        }
    }
}

/// Writes each `Answer` to `pipe`, and the log's lines too.
pub fn answer(
    pipe: PipeWriter,
    vantage: &Vantage,
    launch: Launch,
    policy: &Policy,
    meanwhile: impl FnOnce(&Facts),
) {
    // It stays open until the process ends.
    let pipe: &PipeWriter = Box::leak(Box::new(pipe));
    let send = move |answer: Answer| {
        let line = serde_json::to_string(&answer).unwrap_or_default() + "\n";
        let _ = { pipe }.write_all(line.as_bytes());
    };
    sys::debug::send_to(log::max_level(), move |level, line| {
        send(Answer::Log(line.into(), level as usize))
    });
    let facts = gather(vantage, launch, policy, |left, outcome| {
        send(Answer::Partial(left.into(), outcome))
    });
    meanwhile(&facts);
    send(Answer::Whole(judge(&facts, policy)));
}

pub fn judge(facts: &Facts, policy: &Policy) -> Outcome {
    rules::judge(facts, Forecast::new(facts, &policy.needs).as_ref(), policy)
}

/// Before each step that may stall, `so_far` gets words for what is left, and what can be said by then.
pub fn gather(
    vantage: &Vantage,
    launch: Launch,
    policy: &Policy,
    mut so_far: impl FnMut(&str, Outcome),
) -> Facts {
    let named = launch
        .env
        .raw("SLURM_CONTAINER")
        .filter(|dir| launch.in_plugin() && !dir.is_empty());
    let (bundle, unread) = match named
        .map(|dir| bundle::read(&launch.cwd.join(dir)))
        .transpose()
    {
        Ok(bundle) => (bundle, None),
        // As under IgnoreFileConfigJson. The node is still worth checking.
        Err(error) => {
            log::debug!("the container is not checked: {error}");
            (
                None,
                Some(Blind::Container {
                    launcher: "srun --container".into(),
                    checks_itself: false,
                }),
            )
        }
    };
    let root = bundle.as_ref().map_or(&vantage.root, |bundle| &bundle.root);
    let basics = Basics::gather(root, vantage, bundle.as_ref(), &launch, policy);
    let unseen = unread
        .clone()
        .or(walk::container_launcher(&launch.argv))
        .unwrap_or(Blind::NotFound);
    let mut facts = Facts::basic(launch, Program::blind(unseen).workload, basics);
    // Until the program has been read, anything may lie between us and it.
    let change = std::mem::replace(&mut facts.launch.change, Change::Possible);
    so_far(
        "only /dev/shm and the cgroup were checked",
        rules::judge_basics(&facts, policy),
    );
    if facts.add_node(root, policy) && !facts.launch.argv.is_empty() {
        let mut outcome = judge(&facts, policy);
        outcome.findings.retain(|finding| finding.id != Id::MpiAbi);
        so_far(
            "the node was checked, but not the program",
            Outcome {
                fabric: None,
                ..outcome
            },
        );
    }
    facts.launch.change = change;

    let program = unread.map_or_else(
        || read_program(root, &mut facts.launch, policy),
        Program::blind,
    );
    facts.add_program(root, program, policy);
    let address = facts
        .meeting
        .as_ref()
        .and_then(|meeting| meeting.address.as_ref());
    if facts.launch.in_plugin() && address.is_some_and(|(_, _, reach)| *reach == Reach::Unknown) {
        so_far(
            "the name of the ranks' rendezvous host was not resolved",
            judge(&facts, policy),
        );
        facts.add_meeting(root, true);
    }
    facts
}

fn read_program(root: &Root, launch: &mut Launch, policy: &Policy) -> Program {
    let banner = if policy.reads_everything {
        Banner::ForItsName
    } else {
        Banner::IfNeeded
    };
    let (mut closure, mut commands) = (None, Vec::new());
    let workload = root.answer("workload", || {
        let program = walk::read(root, launch, banner);
        (closure, commands) = (program.closure, program.workload.commands.clone());
        program.workload
    });
    Program {
        workload: Workload {
            commands,
            ..workload
        },
        closure,
    }
}
