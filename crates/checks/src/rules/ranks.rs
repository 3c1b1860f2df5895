//! PyTorch's ranks can meet, and are as many as the step has room for.

use super::case::{Case, Concern, Fault};
use crate::probe::meeting::{Meeting, MeetingAddress, Reach};
use crate::workload::ranks::{Ranks, Workers};
use crate::workload::{Evidence, Launch, Stack};
use protocol::finding::text::{count, excerpt, list};
use protocol::finding::{Finding, Id, Level, Owner, Subject};

const GLOO_INTERFACE: &str = "GLOO_SOCKET_IFNAME";

/// A shell expands this to the name of the job's first node.
pub const FIRST_NODE: &str = "$(scontrol show hostnames \"$SLURM_JOB_NODELIST\" | head -n 1)";

pub fn check(case: &Case) -> Vec<Fault> {
    let launch = &case.facts.launch;
    let mut findings = Vec::new();
    if let Some(ranks) = &launch.ranks {
        findings.extend(wrong_node_count(launch, ranks).or_else(|| same_node_rank(launch, ranks)));
        findings.extend(too_many_workers(case, ranks));
        findings.extend(trains_alone(launch, ranks));
    }
    if let Some(meeting) = &case.facts.meeting {
        findings.extend(address(launch, meeting));
        findings.extend(own_name(case, meeting));
        findings.extend(interface(case, meeting));
    }
    Concern::Ranks.for_all(findings)
}

fn wrong_node_count(launch: &Launch, ranks: &Ranks) -> Option<Finding> {
    const USE_THE_JOBS_COUNT: &str =
        "give it the number of nodes that the job has: $SLURM_JOB_NUM_NODES";
    // We see one component, and the others may bring launchers or not.
    if launch.is_heterogeneous {
        return None;
    }
    let (least, most) = ranks.nodes?;
    let name = &ranks.launcher;
    let started = launch.tasks.max(launch.nodes);
    // Other steps of the job may bring the rest.
    let possible = started.max(launch.env.number("SLURM_JOB_NUM_NODES").unwrap_or(0));
    let subject = Subject::aspect("nodes");

    if least > possible && launch.in_slurm() {
        let message = format!(
            "{name} waits for {}, but only {possible} will start, so it will hang",
            count(least, "node")
        );
        let level = Level::fail_if(started > 1);
        let finding = Finding::new(Id::Rendezvous, level, Owner::Job, message);
        return Some(finding.fix(USE_THE_JOBS_COUNT).about(subject));
    }
    if most >= started || ranks.stays_on_its_node() {
        return None;
    }
    if started > launch.nodes {
        let message = format!("{started} tasks each start {name}, but it expects only {most}");
        let cause =
            format!("{name} starts a node's workers itself, so each node needs only one task");
        let finding = Finding::fail(Id::LaunchShape, Owner::Job, message).cause(cause);
        return Some(finding.fix("give srun --ntasks-per-node=1").about(subject));
    }
    let message = format!(
        "{name} expects {}, but the step has {started}",
        count(most, "node")
    );
    let finding = Finding::fail(Id::Rendezvous, Owner::Job, message);
    Some(finding.fix(USE_THE_JOBS_COUNT).about(subject))
}

fn trains_alone(launch: &Launch, ranks: &Ranks) -> Option<Finding> {
    let is_a_farm = launch.differs_by_task && !ranks.is_told_its_rank;
    let is_a_slip = ranks.lacks_a_node_count && ranks.stays_on_its_node() && !is_a_farm;
    if !is_a_slip || launch.nodes <= 1 || launch.is_shell {
        return None;
    }
    let (option, fix) = if ranks.launcher == "accelerate" {
        let fix = format!(
            "add --num_machines=$SLURM_JOB_NUM_NODES --machine_rank=$SLURM_NODEID --main_process_ip={FIRST_NODE}; for separate runs, add --num_machines=1"
        );
        ("--num_machines", fix)
    } else {
        let fix = format!(
            "add --nnodes=$SLURM_JOB_NUM_NODES --rdzv-backend=c10d --rdzv-endpoint={FIRST_NODE}; for separate runs, add --standalone"
        );
        ("--nnodes", fix)
    };
    let message = format!(
        "{} has no {option}, so each of the {} nodes will train alone",
        ranks.launcher, launch.nodes
    );
    let finding = Finding::warn(Id::Rendezvous, Owner::Job, message);
    Some(finding.about(Subject::aspect("nodes")).fix(fix))
}

fn same_node_rank(launch: &Launch, ranks: &Ranks) -> Option<Finding> {
    let (option, rank) = ranks.node_rank.as_ref()?;
    let (least_nodes, _) = ranks.nodes?;
    if least_nodes <= 1 || launch.nodes <= 1 {
        return None;
    }
    // `exec` sees a command line that each node's shell has already filled in.
    let is_filled_in = !launch.in_plugin() && launch.env.has("SLURM_NODEID");
    if launch.is_heterogeneous || is_filled_in {
        return None;
    }
    let message = format!(
        "{} runs with {option}={rank} on every node, so they will wait for each other",
        ranks.launcher
    );
    let finding = if let Some(file) = &ranks.rank_file {
        let cause = format!(
            "{} sets that, unless each node has its own copy",
            excerpt(file)
        );
        Finding::warn(Id::Rendezvous, Owner::Job, message).cause(cause)
    } else {
        let cause = "srun gives every node the same command line; a variable in it is expanded only once, before srun starts";
        Finding::fail(Id::Rendezvous, Owner::Job, message).cause(cause)
    };
    let fix =
        format!("let each node expand the variable: srun bash -c '... {option}=$SLURM_NODEID ...'");
    Some(finding.fix(fix).about(Subject::aspect("node rank")))
}

fn too_many_workers(case: &Case, ranks: &Ranks) -> Option<Finding> {
    let launch = &case.facts.launch;
    let gpus = &case.facts.gpus;
    let picks_gpus = launch.overridden.contains("CUDA_VISIBLE_DEVICES")
        || launch.overridden.contains("ROCR_VISIBLE_DEVICES");
    if gpus.allocated == 0 || picks_gpus || case.facts.workload.uses_gloo {
        return None;
    }
    let tasks_if_spread_evenly = launch.tasks.div_ceil(launch.nodes.max(1));
    let tasks = launch.local_tasks.max(tasks_if_spread_evenly);
    let each = match ranks.workers? {
        Workers::Count(workers) => workers,
        Workers::OneForEachGpu => gpus.usable(),
    };
    let workers = tasks.saturating_mul(each);
    if workers <= gpus.allocated {
        return None;
    }

    let name = &ranks.launcher;
    let for_gpus = format!(
        "{workers} workers for the node's {}",
        count(gpus.allocated, "GPU")
    );
    let finding = if tasks == 1 {
        let message = format!("{name} starts {for_gpus}");
        let fix = format!(
            "start {} workers, or ask for {workers} GPUs",
            gpus.allocated
        );
        Finding::warn(Id::LaunchShape, Owner::Job, message).fix(fix)
    } else {
        let message = format!(
            "each of {tasks} tasks starts {name} with {}: {for_gpus}",
            count(each, "worker")
        );
        let level = Level::fail_if(each > 1);
        Finding::new(Id::LaunchShape, level, Owner::Job, message)
            .fix("give srun --ntasks-per-node=1")
    };
    Some(
        finding
            .about(Subject::aspect("nodes"))
            .figure("workers", workers),
    )
}

/// Reports a meeting place that the other ranks cannot reach.
fn address(launch: &Launch, meeting: &Meeting) -> Option<Finding> {
    let MeetingAddress {
        option,
        host,
        reach,
    } = meeting.address.as_ref()?;
    let is_own_name = meeting
        .own_name
        .as_ref()
        .is_some_and(|(name, _)| name == host);
    let is_one_node = launch
        .env
        .number("WORLD_SIZE")
        .is_some_and(|size| size <= launch.local_tasks && launch.ranks.is_none());
    let consequence = match reach {
        Reach::NoSuchName if host.is_empty() => {
            "is empty, perhaps because a variable was not exported, so the ranks cannot find each other"
        }
        Reach::NoSuchName => "is not a known host name, so the ranks cannot find each other",
        // The other nodes know this node by its real address.
        Reach::Loopback if launch.spans_nodes() && !is_own_name && !is_one_node => {
            "is a loopback address, so each node connects to itself and the ranks never find each other"
        }
        _ => return None,
    };
    let message = format!("{option}={} {consequence}", excerpt(host));
    let finding = Finding::fail(Id::Rendezvous, Owner::Job, message)
        .fix(format!("name the job's first node: {option}={FIRST_NODE}"))
        .about(Subject::Setting(option.clone()));
    Some(finding)
}

/// A job on NCCL starts Gloo only if it makes a group for that.
fn uses_gloo(case: &Case) -> bool {
    let workload = &case.facts.workload;
    workload.uses_gloo || (!workload.loads(Stack::Nccl) && !case.facts.gpus.are_the_jobs)
}

/// Reports a node whose own name resolves to a loopback address.
fn own_name(case: &Case, meeting: &Meeting) -> Option<Finding> {
    let launch = &case.facts.launch;
    let (name, reach) = meeting.own_name.as_ref()?;
    if *reach != Reach::Loopback || !launch.spans_nodes() {
        return None;
    }
    if launch.env.has(GLOO_INTERFACE) || launch.overridden.contains(GLOO_INTERFACE) {
        return None;
    }
    let uses_gloo = uses_gloo(case);
    let forms_a_group = case.facts.workload.evidence(Stack::Torch) >= Some(Evidence::Called);
    let is_the_meeting_place = meeting
        .address
        .as_ref()
        .is_some_and(|address| address.host == *name);
    let is_name_used = is_the_meeting_place || (forms_a_group && uses_gloo);
    if !is_name_used {
        return None;
    }
    let message = format!(
        "this node's name, {}, resolves to a loopback address here, so other nodes may connect to themselves instead",
        excerpt(name)
    );
    let cause =
        "Gloo listens on the address of the node's own name, and /etc/hosts gives it as 127.x";
    let fix = "set GLOO_SOCKET_IFNAME to the cluster's interface (admins: give the name its real address in /etc/hosts)";
    let level = Level::fail_if(uses_gloo);
    let finding = Finding::new(Id::Rendezvous, level, Owner::Job, message)
        .cause(cause)
        .fix(fix);
    Some(finding.about(Subject::Setting(GLOO_INTERFACE.into())))
}

/// Reports an interface that Gloo is told to use, and cannot.
fn interface(case: &Case, meeting: &Meeting) -> Option<Finding> {
    let launch = &case.facts.launch;
    let present = meeting.interfaces.as_ref()?;
    let wanted = launch.env.get(GLOO_INTERFACE)?;
    if wanted.len() <= 1 {
        return None;
    }
    let exists = |name: &str| present.iter().any(|known| known == name);
    let consequence = if !wanted.split(',').all(exists) {
        "names an interface that does not exist here, so Gloo will not start"
    } else if wanted == "lo" && launch.spans_nodes() {
        "is the loopback interface, which other nodes cannot reach"
    } else {
        return None;
    };
    let message = format!("{GLOO_INTERFACE}={} {consequence}", excerpt(wanted));
    let choices = list(present.iter().filter(|name| *name != "lo"));
    let level = Level::fail_if(uses_gloo(case));
    let finding = Finding::new(Id::Rendezvous, level, Owner::Job, message)
        .fix(format!("unset {GLOO_INTERFACE}, or choose from {choices}"))
        .about(Subject::Setting(GLOO_INTERFACE.into()));
    Some(finding)
}
