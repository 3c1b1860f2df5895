//! `pmi`: a real bootstrap, as a step of its own, since a PMI descriptor serves only one client.

use super::common::{Done, exit_code, note, print};
use checks::files::Root;
use checks::probe::{pmix, process};
use checks::workload::{Env, Front, Launch};
use container::pmi::{self, Bootstrap};
use protocol::finding::text::{count, decimal, excerpt, list, ranges};
use protocol::finding::{EXIT_REFUSED, Finding, Id, Level, Owner};
use protocol::policy::parse_duration;
use protocol::report;
use std::time::Duration;

/// Slurm gives the batch, extern and interactive steps ids above this one.
const FIRST_SPECIAL_STEP: u32 = 1 << 31;

#[derive(clap::Args)]
pub struct Arguments {
    /// How long to wait for each reply. This includes waiting for the slowest rank
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    timeout: Duration,
}

pub fn run(arguments: Arguments) -> Done {
    let launch = Launch::new(Front::Command, Vec::new(), Env::of_this_process());
    let host = nix::unistd::gethostname().unwrap_or_default();
    let node = launch
        .env
        .get("SLURMD_NODENAME")
        .or(host.to_str())
        .unwrap_or_default();
    if !pmi::is_offered(&launch.env) {
        return report_without_exchange(&launch, node);
    }
    match pmi::bootstrap(&launch.env, node, arguments.timeout) {
        Ok(bootstrap) => {
            if bootstrap.rank == 0 {
                print(&describe(&bootstrap))?;
            }
            Ok(0)
        }
        Err(error) => {
            let finding = Finding::fail(Id::MpiBootstrap, Owner::Job, error.to_string());
            note(&report::for_user(&finding, node));
            Ok(EXIT_REFUSED)
        }
    }
}

fn describe(bootstrap: &Bootstrap) -> String {
    let ranks = count(bootstrap.size, "rank");
    let nodes = count(bootstrap.layout.len(), "node");
    let milliseconds = decimal(bootstrap.took.as_secs_f64() * 1000.0);
    let message = format!("PMI works: {ranks} on {nodes} exchanged data in {milliseconds} ms");

    let layout = bootstrap
        .layout
        .iter()
        .map(|(node, ranks)| format!("{node} has {}", ranges(ranks, 0)));
    let maxes = &bootstrap.maxes;
    let mut finding = Finding::ok(Id::MpiBootstrap, message);
    finding.details = vec![
        format!("layout: {}", list(layout)),
        format!(
            "the server's limits: key {}, value {} and KVS name {} bytes",
            maxes.key, maxes.value, maxes.kvs_name
        ),
    ];
    report::for_user(&finding, "")
}

/// Says what is offered instead of PMI-1, the only protocol that we speak.
fn report_without_exchange(launch: &Launch, node: &str) -> Done {
    let env = &launch.env;
    let finding = judge_without_exchange(launch);
    let rank = env.number("PMIX_RANK").or(env.number("SLURM_PROCID"));
    // An obstacle may be on one node only, so every rank that meets one speaks.
    if env.has("PMIX_NAMESPACE") && finding.level.is_problem() {
        print(&report::for_user(&finding, node))?;
    } else if rank.unwrap_or(0) == 0 {
        print(&report::for_user(&finding, ""))?;
    }
    Ok(exit_code(finding.level == Level::Fail))
}

fn judge_without_exchange(launch: &Launch) -> Finding {
    let root = Root::host();
    if let Some(namespace) = launch.env.get("PMIX_NAMESPACE") {
        return judge_pmix(&root, launch, namespace);
    }
    if launch.env.has("PMI_CONTROL_PORT") {
        return Finding::unknown(
            Id::MpiBootstrap,
            "Cray's PMI is offered, which only Cray's library can use",
        );
    }
    judge_singleton(&root, launch)
}

fn judge_pmix(root: &Root, launch: &Launch, namespace: &str) -> Finding {
    match pmix::obstacle(root, launch, None) {
        Some(obstacle @ pmix::Obstacle::NoStore(_)) => problem(Level::Warn, &obstacle.to_string())
            .fix("bind that directory, or set PMIX_MCA_gds=hash"),
        Some(obstacle) => problem(Level::Fail, &obstacle.to_string()),
        None => {
            let message = format!(
                "PMIx is offered as {}, and its server and files are accessible; \
                 no exchange was tried, because that needs libpmix",
                excerpt(namespace)
            );
            Finding::ok(Id::MpiBootstrap, message)
        }
    }
}

fn judge_singleton(root: &Root, launch: &Launch) -> Finding {
    let message = "this is a singleton, rank 0 of 1: neither PMI_FD, PMI_PORT nor PMIx is offered";
    if process::lost_step_environment(root, &launch.env) {
        return problem(Level::Fail, message)
            .cause("a container or a wrapper cleared the step's variables")
            .fix("make the container or the wrapper keep the environment");
    }
    if is_in_step_of_srun(&launch.env) {
        return problem(Level::fail_if(launch.tasks > 1), message)
            .cause("the step runs with --mpi=none, which may be the site's default")
            .fix("use srun --mpi=pmi2 or --mpi=pmix");
    }
    problem(Level::Warn, message)
        .cause("no process manager started it")
        .fix("run it under srun --mpi=pmi2, or mpiexec")
}

fn is_in_step_of_srun(env: &Env) -> bool {
    let step = env.number("SLURM_STEP_ID");
    env.has("SLURM_STEP_NUM_TASKS") && step.is_some_and(|step| step < FIRST_SPECIAL_STEP)
}

fn problem(level: Level, message: &str) -> Finding {
    Finding::new(Id::MpiBootstrap, level, Owner::Job, message)
}
