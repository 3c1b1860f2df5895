//! The locked-memory limit, which caps what can be registered for RDMA.

use super::advice::{Lack, give};
use super::case::{Case, Concern, Concerning, Fault};
use crate::forecast::{Route, Transport};
use crate::probe::memlock::Memlock;
use crate::probe::surroundings::Runtime;
use crate::workload::Stack;
use protocol::finding::{Finding, GIB, Id, Level, Limit, MIB, Owner};

const FLOOR: Limit = Limit::Bytes(64 * MIB);
const FLOOR_WITH_GPUS: Limit = Limit::Bytes(GIB);

pub fn check(case: &Case) -> Vec<Fault> {
    let memlock = match &case.facts.basics.memlock {
        Ok(memlock) => memlock,
        Err(error) => {
            return vec![Finding::unknown(Id::MemlockLow, error).concerning(Concern::Any)];
        }
    };
    let (soft, seen) = (memlock.soft, format!("tasks may lock {}", memlock.soft));
    let memory_limit = case
        .facts
        .basics
        .cgroups
        .as_ref()
        .map_or(Limit::Unlimited, |cgroups| cgroups.memory_limit());
    let fine = match case.policy.needs.memlock {
        _ if soft == Limit::Unlimited => "tasks may lock any amount of memory".into(),
        Some(need) if soft < need => {
            let message = format!("{seen}, but {need} is required");
            return vec![
                too_low(case, memlock, Level::Fail, need, message).concerning(Concern::Need),
            ];
        }
        Some(_) => format!("{seen}, as required"),
        None if memlock.exempt => format!("{seen}, but CAP_IPC_LOCK lifts that limit"),
        None if soft >= memory_limit => format!("{seen}, which is at least their memory limit"),
        None => return for_each_stack(case, memlock, &seen),
    };
    vec![Finding::ok(Id::MemlockLow, fine).concerning(Concern::Any)]
}

/// Also on an ordinary network card, if the stack is known to take it.
fn registers_memory(route: &Route) -> bool {
    let is_local = route.transport == Transport::SharedMemory && !route.opens_devices;
    !is_local && (!route.counts_on.is_empty() && !route.is_incidental || route.provider.is_some())
}

fn for_each_stack(case: &Case, memlock: &Memlock, seen: &str) -> Vec<Fault> {
    let routes = case
        .forecast
        .into_iter()
        .flat_map(|forecast| forecast.jobs_routes());
    let faults = routes.filter(|route| registers_memory(route)).map(|route| {
        let floor = if case.facts.gpus.are_the_jobs || route.stack == Stack::Nccl {
            FLOOR_WITH_GPUS
        } else {
            FLOOR
        };
        let (level, enough, consequence) = match memlock.soft < floor {
            true => (Level::Fail, floor, "too little to register memory for RDMA"),
            false => (
                Level::Warn,
                memlock.hard.max(floor),
                "so registering more than that for RDMA will fail",
            ),
        };
        too_low(
            case,
            memlock,
            level,
            enough,
            format!("{seen}, {consequence}"),
        )
        .concerning(Concern::Memlock(route.stack))
    });
    let mut faults: Vec<_> = faults.collect();
    if faults.is_empty() {
        let message = format!(
            "{seen}; RDMA could not register more than that (ibv_reg_mr), but nothing here uses RDMA"
        );
        faults.push(Finding::skip(Id::MemlockLow, message).concerning(Concern::Any));
    }
    faults
}

fn too_low(
    case: &Case,
    memlock: &Memlock,
    level: Level,
    enough: Limit,
    message: String,
) -> Finding {
    let can_be_raised = memlock.hard >= enough && memlock.hard > memlock.soft;
    let (owner, cause, fix) = explain(case, memlock, can_be_raised);
    let soft = memlock.soft.bytes().unwrap_or(u64::MAX);
    Finding::new(Id::MemlockLow, level, owner, message)
        .cause(cause)
        .fix(fix)
        .figure("memlock", soft)
}

fn explain(case: &Case, memlock: &Memlock, can_be_raised: bool) -> (Owner, String, String) {
    let (launch, surroundings, hard) = (
        &case.facts.launch,
        &case.facts.basics.surroundings,
        memlock.hard,
    );
    let in_bundle = surroundings.runtime == Some(Runtime::Bundle);
    let (owner, cause, fix) = match (launch.in_plugin() && !in_bundle, can_be_raised) {
        (true, true) if memlock.propagated => (
            Owner::Job,
            format!(
                "{} copied the limit from your shell; the nodes themselves allow {hard}",
                if launch.is_shell { "Slurm" } else { "srun" }
            ),
            "add --preflight-fix (admins: PropagateResourceLimitsExcept=MEMLOCK)",
        ),
        (true, true) => (
            Owner::Job,
            format!("slurmd's soft limit is that low, though the nodes allow {hard}"),
            "add --preflight-fix (admins: LimitMEMLOCK=infinity in slurmd.service)",
        ),
        (true, false) => (
            Owner::Site,
            format!("slurmd's own hard limit is {hard}, which no user can raise"),
            "admins: set LimitMEMLOCK=infinity in slurmd.service, and restart slurmd",
        ),
        (false, _) if in_bundle => (
            Owner::Image,
            "the container gets this limit".into(),
            give(surroundings, Lack::Memlock),
        ),
        (false, false) if memlock.was_lowered => (
            Owner::Job,
            "a script or a container lowered the limit after the step had started".into(),
            "remove the `ulimit -l` or the container's setting that lowers the limit",
        ),
        (false, true) if launch.is_a_steps() => (
            Owner::Job,
            format!("the soft limit is that low, though the hard limit is {hard}"),
            "add --preflight-fix; if a script lowers it, run `ulimit -l hard` there",
        ),
        (false, true) => (
            Owner::Job,
            format!("the soft limit is that low, though the hard limit is {hard}"),
            "run `ulimit -l hard` first",
        ),
        (false, false) if surroundings.in_container() => (
            Owner::Job,
            format!("the container's hard limit is {hard}"),
            give(surroundings, Lack::Memlock),
        ),
        (false, false) => (
            Owner::Site,
            format!("the hard limit is {hard}, which no user can raise"),
            "admins: set LimitMEMLOCK=infinity for the service, or memlock in /etc/security/limits.conf",
        ),
    };
    (owner, cause, fix.into())
}
