//! The one way through, for the plugin's probe and for the subcommands: read the facts, and judge them.

use crate::files::{Reading, Root};
use crate::forecast::Forecast;
use crate::probe::bundle::{self, Bundle};
use crate::probe::meeting::Reach;
use crate::probe::{Basics, Facts, Vantage};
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

/// Runs the checks in a process of its own, within the deadline. `meanwhile` runs there, once all has been read.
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

/// Runs `work` in a fork, and collects what it writes as `child::collect` does.
/// `work` may use no descriptor but its own.
pub fn isolate(deadline: Duration, work: impl FnOnce(PipeWriter)) -> (Vec<u8>, Failure) {
    let (reader, writer) = match io::pipe() {
        Ok(pipe) => pipe,
        Err(error) => return (Vec::new(), error.into()),
    };
    match child::fork() {
        Err(error) => (Vec::new(), error.into()),
        Ok(Some(pid)) => {
            drop(writer);
            child::collect(pid, reader, deadline)
        }
        Ok(None) => {
            drop(reader);
            let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
            // If it hangs, it must not hold the step's output or its PMI socket open.
            sys::close_all_but([writer.as_raw_fd()]);
            let has_panicked = catch_unwind(AssertUnwindSafe(|| work(writer))).is_err();
            child::exit_at_once(has_panicked.into())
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
    // The pipe stays open until the process ends.
    let pipe: &PipeWriter = Box::leak(Box::new(pipe));
    let send = move |answer: Answer| {
        let line = serde_json::to_string(&answer).unwrap_or_default() + "\n";
        let mut writer = pipe;
        let _ = writer.write_all(line.as_bytes());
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

/// Applies all the rules to the facts.
pub fn judge(facts: &Facts, policy: &Policy) -> Outcome {
    rules::judge(facts, Forecast::new(facts, &policy.needs).as_ref(), policy)
}

/// Reads all the facts.
/// Before each step that may stall, `so_far` gets words for what is left, and what can be said by then.
pub fn gather(
    vantage: &Vantage,
    launch: Launch,
    policy: &Policy,
    mut so_far: impl FnMut(&str, Outcome),
) -> Facts {
    let mut unread = None;
    let bundle = match read_bundle(&launch) {
        Ok(bundle) => bundle,
        // This happens under IgnoreFileConfigJson. The node is still worth checking.
        Err(error) => {
            log::debug!("the container is not checked: {error}");
            unread = Some(Blind::Container {
                launcher: "srun --container".into(),
                checks_itself: false,
            });
            None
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
        outcome.fabric = None;
        so_far("the node was checked, but not the program", outcome);
    }
    facts.launch.change = change;

    let program = match unread {
        Some(blind) => Program::blind(blind),
        None => read_program(root, &mut facts.launch, policy),
    };
    facts.add_program(root, program, policy);
    if facts.launch.in_plugin() && has_an_unresolved_meeting_host(&facts) {
        so_far(
            "the name of the ranks' rendezvous host was not resolved",
            judge(&facts, policy),
        );
        facts.add_meeting(root, true);
    }
    facts
}

/// Reads the bundle of `srun --container`, if the step has one.
fn read_bundle(launch: &Launch) -> Reading<Option<Bundle>> {
    let Some(dir) = launch.env.raw("SLURM_CONTAINER") else {
        return Ok(None);
    };
    if !launch.in_plugin() || dir.is_empty() {
        return Ok(None);
    }
    bundle::read(&launch.cwd.join(dir)).map(Some)
}

fn has_an_unresolved_meeting_host(facts: &Facts) -> bool {
    let Some(meeting) = &facts.meeting else {
        return false;
    };
    let address = meeting.address.as_ref();
    address.is_some_and(|address| address.reach == Reach::Unknown)
}

fn read_program(root: &Root, launch: &mut Launch, policy: &Policy) -> Program {
    let banner = if policy.reads_everything {
        Banner::ForItsName
    } else {
        Banner::IfNeeded
    };
    // A saved tree keeps neither of these two, so they pass the answer by.
    let mut closure = None;
    let mut commands = Vec::new();
    let workload = root.answer("workload", || {
        let program = walk::read(root, launch, banner);
        closure = program.closure;
        commands = program.workload.commands.clone();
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
