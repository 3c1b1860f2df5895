//! `pmi`: a real bootstrap, as a step of its own, since a PMI descriptor serves only one client.

use super::common::{Done, exit_code, note, print};
use checks::files::Root;
use checks::probe::{pmix, process};
use checks::workload::{Env, Front, Launch};
use container::pmi::{self, Bootstrap, Maxes};
use protocol::finding::text::{count, decimal, excerpt, list, ranges};
use protocol::finding::{EXIT_REFUSED, Finding, Id, Level, Owner};
use protocol::policy::parse_duration;
use protocol::report;
use std::time::Duration;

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
        let finding = without_wire(&launch);
        let rank = ["PMIX_RANK", "SLURM_PROCID"]
            .iter()
            .find_map(|name| launch.env.number(name));
        // An obstacle may be on one node only.
        let is_local = launch.env.has("PMIX_NAMESPACE") && finding.level.is_problem();
        if rank.unwrap_or(0) == 0 || is_local {
            print(&report::for_user(
                &finding,
                if is_local { node } else { "" },
            ))?;
        }
        return Ok(exit_code(finding.level == Level::Fail));
    }
    match pmi::bootstrap(&launch.env, node, arguments.timeout) {
        Ok(bootstrap) if bootstrap.rank == 0 => print(&describe(&bootstrap)).map(|()| 0),
        Ok(_) => Ok(0),
        Err(error) => {
            note(&report::for_user(
                &Finding::fail(Id::MpiBootstrap, Owner::Job, error.to_string()),
                node,
            ));
            Ok(EXIT_REFUSED)
        }
    }
}

fn describe(
    Bootstrap {
        size,
        maxes,
        layout,
        took,
        ..
    }: &Bootstrap,
) -> String {
    let Maxes {
        key,
        value,
        kvs_name,
    } = maxes;
    let (ranks, nodes) = (count(*size, "rank"), count(layout.len(), "node"));
    let milliseconds = decimal(took.as_secs_f64() * 1000.0);
    let layout = layout
        .iter()
        .map(|(node, ranks)| format!("{node} has {}", ranges(ranks, 0)));
    let details = vec![
        format!("layout: {}", list(layout)),
        format!("the server's limits: key {key}, value {value} and KVS name {kvs_name} bytes"),
    ];
    let message = format!("PMI works: {ranks} on {nodes} exchanged data in {milliseconds} ms");
    report::for_user(
        &Finding {
            details,
            ..Finding::ok(Id::MpiBootstrap, message)
        },
        "",
    )
}

fn without_wire(launch: &Launch) -> Finding {
    let (root, env) = (Root::host(), &launch.env);
    let problem = |level, message: &str| Finding::new(Id::MpiBootstrap, level, Owner::Job, message);
    if let Some(namespace) = env.get("PMIX_NAMESPACE") {
        return match pmix::obstacle(&root, launch, None) {
            Some(obstacle @ pmix::Obstacle::NoStore(_)) => {
                problem(Level::Warn, &obstacle.to_string())
                    .fix("bind that directory, or set PMIX_MCA_gds=hash")
            }
            Some(obstacle) => problem(Level::Fail, &obstacle.to_string()),
            None => {
                let seen = format!(
                    "PMIx is offered as {}, and its server and files are accessible",
                    excerpt(namespace)
                );
                Finding::ok(
                    Id::MpiBootstrap,
                    format!("{seen}; no exchange was tried, because that needs libpmix"),
                )
            }
        };
    }
    if env.has("PMI_CONTROL_PORT") {
        return Finding::unknown(
            Id::MpiBootstrap,
            "Cray's PMI is offered, which only Cray's library can use",
        );
    }
    let singleton = |level| {
        problem(
            level,
            "this is a singleton, rank 0 of 1: neither PMI_FD, PMI_PORT nor PMIx is offered",
        )
    };
    if process::lost_step_environment(&root, env) {
        singleton(Level::Fail)
            .cause("a container or a wrapper cleared the step's variables")
            .fix("make the container or the wrapper keep the environment")
    } else if env.has("SLURM_STEP_NUM_TASKS")
        && env
            .number("SLURM_STEP_ID")
            .is_some_and(|step| step < 1 << 31)
    {
        singleton(Level::fail_if(launch.tasks > 1))
            .cause("the step runs with --mpi=none, which may be the site's default")
            .fix("use srun --mpi=pmi2 or --mpi=pmix")
    } else {
        singleton(Level::Warn)
            .cause("no process manager started it")
            .fix("run it under srun --mpi=pmi2, or mpiexec")
    }
}
