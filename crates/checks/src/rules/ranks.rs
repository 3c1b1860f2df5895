//! PyTorch's ranks can meet, and are as many as the step has room for.

use super::case::{Case, Concern, Concerning, Fault};
use crate::probe::meeting::{Meeting, Reach};
use crate::workload::ranks::{Ranks, Workers};
use crate::workload::{Evidence, Launch, Stack};
use protocol::finding::text::{count, excerpt, list};
use protocol::finding::{Finding, Id, Level, Owner, Subject};

pub const FIRST_NODE: &str = "$(scontrol show hostnames \"$SLURM_JOB_NODELIST\" | head -n 1)";

pub fn check(case: &Case) -> Vec<Fault> {
    let (launch, mut findings) = (&case.facts.launch, Vec::new());
    if let Some(ranks) = &launch.ranks {
        findings.extend(wrong_node_count(launch, ranks).or_else(|| same_node_rank(launch, ranks)));
        findings.extend(too_many_workers(case, ranks));
        findings.extend(trains_alone(launch, ranks));
    }
    if let Some(meeting) = &case.facts.meeting {
        findings.extend(
            [
                address(launch, meeting),
                own_name(case, meeting),
                interface(case, meeting),
            ]
            .into_iter()
            .flatten(),
        );
    }
    findings
        .into_iter()
        .map(|finding| finding.concerning(Concern::Ranks))
        .collect()
}

fn launchers(launch: &Launch) -> u32 {
    launch.tasks.max(launch.nodes)
}

fn wrong_node_count(launch: &Launch, ranks: &Ranks) -> Option<Finding> {
    // We see one component, and the others may bring launchers or not.
    let (least, most) = ranks.nodes.filter(|_| !launch.is_heterogeneous)?;
    let (started, name) = (launchers(launch), &ranks.launcher);
    // Other steps of the job may bring the rest.
    let possible = started.max(launch.env.number("SLURM_JOB_NUM_NODES").unwrap_or(0));
    let finding = if least > possible && launch.in_slurm() {
        let message = format!(
            "{name} waits for {}, but only {possible} will start, so it will hang",
            count(least, "node")
        );
        Finding::new(
            Id::Rendezvous,
            Level::fail_if(started > 1),
            Owner::Job,
            message,
        )
        .fix("give it the number of nodes that the job has: $SLURM_JOB_NUM_NODES")
    } else if most >= started || ranks.stays_on_its_node() {
        return None;
    } else if started > launch.nodes {
        Finding::fail(
            Id::LaunchShape,
            Owner::Job,
            format!("{started} tasks each start {name}, but it expects only {most}"),
        )
        .cause(format!(
            "{name} starts a node's workers itself, so each node needs only one task"
        ))
        .fix("give srun --ntasks-per-node=1")
    } else {
        Finding::fail(
            Id::Rendezvous,
            Owner::Job,
            format!(
                "{name} expects {}, but the step has {started}",
                count(most, "node")
            ),
        )
        .fix("give it the number of nodes that the job has: $SLURM_JOB_NUM_NODES")
    };
    Some(finding.about(Subject::aspect("nodes")))
}

fn trains_alone(launch: &Launch, ranks: &Ranks) -> Option<Finding> {
    let (option, fix) = match &*ranks.launcher {
        "accelerate" => (
            "--num_machines",
            format!(
                "add --num_machines=$SLURM_JOB_NUM_NODES --machine_rank=$SLURM_NODEID --main_process_ip={FIRST_NODE}; for separate runs, add --num_machines=1"
            ),
        ),
        _ => (
            "--nnodes",
            format!(
                "add --nnodes=$SLURM_JOB_NUM_NODES --rdzv-backend=c10d --rdzv-endpoint={FIRST_NODE}; for separate runs, add --standalone"
            ),
        ),
    };
    let message = format!(
        "{} has no {option}, so each of the {} nodes will train alone",
        ranks.launcher, launch.nodes
    );
    let finding = Finding::warn(Id::Rendezvous, Owner::Job, message)
        .about(Subject::aspect("nodes"))
        .fix(fix);
    let is_a_farm = launch.differs_by_task && !ranks.is_told_its_rank;
    let is_a_slip = ranks.lacks_a_node_count && ranks.stays_on_its_node() && !is_a_farm;
    (is_a_slip && launch.nodes > 1 && !launch.is_shell).then_some(finding)
}

fn same_node_rank(launch: &Launch, ranks: &Ranks) -> Option<Finding> {
    let (option, rank) = ranks
        .node_rank
        .as_ref()
        .filter(|_| ranks.nodes.is_some_and(|(least, _)| least > 1))?;
    // `exec` sees a command line that each node's shell has already filled in.
    let may_differ =
        launch.is_heterogeneous || !launch.in_plugin() && launch.env.has("SLURM_NODEID");
    let finding = Finding::fail(
        Id::Rendezvous,
        Owner::Job,
        format!(
            "{} runs with {option}={rank} on every node, so they will wait for each other",
            ranks.launcher
        ),
    )
    .cause(
        "srun gives every node the same command line; a variable in it is expanded only once, before srun starts",
    )
    .fix(format!("let each node expand the variable: srun bash -c '... {option}=$SLURM_NODEID ...'"));
    let finding = match &ranks.rank_file {
        Some(file) => Finding {
            level: Level::Warn,
            ..finding
        }
        .cause(format!(
            "{} sets that, unless each node has its own copy",
            excerpt(file)
        )),
        None => finding,
    };
    (launch.nodes > 1 && !may_differ).then(|| finding.about(Subject::aspect("node rank")))
}

fn too_many_workers(case: &Case, ranks: &Ranks) -> Option<Finding> {
    let (launch, gpus, name) = (&case.facts.launch, &case.facts.gpus, &ranks.launcher);
    let tasks = launch
        .local_tasks
        .max(launch.tasks.div_ceil(launch.nodes.max(1)));
    let each = match ranks.workers? {
        Workers::Count(workers) => workers,
        Workers::OneForEachGpu => gpus.usable(),
    };
    let workers = tasks.saturating_mul(each);
    let picks_gpus = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]
        .iter()
        .any(|name| launch.overridden.contains(*name));
    if gpus.allocated == 0
        || picks_gpus
        || workers <= gpus.allocated
        || case.facts.workload.uses_gloo
    {
        return None;
    }
    let for_gpus = format!(
        "{workers} workers for the node's {}",
        count(gpus.allocated, "GPU")
    );
    let (level, message, fix) = match tasks {
        1 => (
            Level::Warn,
            format!("{name} starts {for_gpus}"),
            format!(
                "start {} workers, or ask for {workers} GPUs",
                gpus.allocated
            ),
        ),
        _ => (
            Level::fail_if(each > 1),
            format!(
                "each of {tasks} tasks starts {name} with {}: {for_gpus}",
                count(each, "worker")
            ),
            "give srun --ntasks-per-node=1".into(),
        ),
    };
    Some(
        Finding::new(Id::LaunchShape, level, Owner::Job, message)
            .fix(fix)
            .about(Subject::aspect("nodes"))
            .figure("workers", workers),
    )
}

fn address(launch: &Launch, meeting: &Meeting) -> Option<Finding> {
    let (option, host, reach) = meeting.address.as_ref()?;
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
    let finding = Finding::fail(
        Id::Rendezvous,
        Owner::Job,
        format!("{option}={} {consequence}", excerpt(host)),
    );
    Some(
        finding
            .fix(format!("name the job's first node: {option}={FIRST_NODE}"))
            .about(Subject::Setting(option.clone())),
    )
}

/// A job on NCCL starts Gloo only if it makes a group for that.
fn uses_gloo(case: &Case) -> bool {
    let workload = &case.facts.workload;
    workload.uses_gloo || !workload.loads(Stack::Nccl) && !case.facts.gpus.are_the_jobs
}

fn own_name(case: &Case, meeting: &Meeting) -> Option<Finding> {
    let (launch, (name, reach)) = (&case.facts.launch, meeting.own_name.as_ref()?);
    let uses_gloo = uses_gloo(case);
    let is_the_meeting_place = meeting
        .address
        .as_ref()
        .is_some_and(|(_, host, _)| host == name);
    let is_told_where =
        launch.env.has("GLOO_SOCKET_IFNAME") || launch.overridden.contains("GLOO_SOCKET_IFNAME");
    let meets = case.facts.workload.evidence(Stack::Torch) >= Some(Evidence::Called)
        || is_the_meeting_place;
    if *reach != Reach::Loopback
        || !meets
        || !launch.spans_nodes()
        || is_told_where
        || !uses_gloo && !is_the_meeting_place
    {
        return None;
    }
    let message = format!(
        "this node's name, {}, resolves to a loopback address here, so other nodes may connect to themselves instead",
        excerpt(name)
    );
    let finding = Finding::new(Id::Rendezvous, Level::fail_if(uses_gloo), Owner::Job, message)
        .cause("Gloo listens on the address of the node's own name, and /etc/hosts gives it as 127.x")
        .fix("set GLOO_SOCKET_IFNAME to the cluster's interface (admins: give the name its real address in /etc/hosts)");
    Some(finding.about(Subject::Setting("GLOO_SOCKET_IFNAME".into())))
}

fn interface(case: &Case, meeting: &Meeting) -> Option<Finding> {
    let (launch, present) = (&case.facts.launch, meeting.interfaces.as_ref()?);
    let wanted = launch
        .env
        .get("GLOO_SOCKET_IFNAME")
        .filter(|list| list.len() > 1)?;
    let consequence = match wanted
        .split(',')
        .find(|name| !present.iter().any(|known| known == name))
    {
        Some(_) => "names an interface that does not exist here, so Gloo will not start",
        None if wanted == "lo" && launch.spans_nodes() => {
            "is the loopback interface, which other nodes cannot reach"
        }
        None => return None,
    };
    let level = Level::fail_if(uses_gloo(case));
    let finding = Finding::new(
        Id::Rendezvous,
        level,
        Owner::Job,
        format!("GLOO_SOCKET_IFNAME={} {consequence}", excerpt(wanted)),
    )
    .fix(format!(
        "unset GLOO_SOCKET_IFNAME, or choose from {}",
        list(present.iter().filter(|name| *name != "lo"))
    ));
    Some(finding.about(Subject::Setting("GLOO_SOCKET_IFNAME".into())))
}
