//! The locked-memory limit, which caps what can be registered for RDMA.

use super::advice::{Lack, give};
use super::case::{Case, Concern, Concerning, Fault};
use crate::forecast::{Route, Transport};
use crate::probe::memlock::Memlock;
use crate::probe::surroundings::{Runtime, Surroundings};
use crate::workload::{Launch, Stack};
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
    let soft = memlock.soft;
    if soft == Limit::Unlimited {
        return fine("tasks may lock any amount of memory".into());
    }
    let seen = format!("tasks may lock {soft}");
    if let Some(need) = case.policy.needs.memlock {
        if soft >= need {
            return fine(format!("{seen}, as required"));
        }
        let message = format!("{seen}, but {need} is required");
        let finding = too_low(case, memlock, Level::Fail, need, message);
        return vec![finding.concerning(Concern::Need)];
    }
    if memlock.exempt {
        return fine(format!("{seen}, but CAP_IPC_LOCK lifts that limit"));
    }
    if let Ok(cgroups) = &case.facts.basics.cgroups
        && soft >= cgroups.memory_limit()
    {
        return fine(format!("{seen}, which is at least their memory limit"));
    }
    for_each_stack(case, memlock, &seen)
}

fn fine(message: String) -> Vec<Fault> {
    vec![Finding::ok(Id::MemlockLow, message).concerning(Concern::Any)]
}

/// A stack registers memory on a fabric, and also on an ordinary network card if it is known to
/// take that.
fn registers_memory(route: &Route) -> bool {
    if route.transport == Transport::SharedMemory && !route.opens_devices {
        return false;
    }
    let has_a_fabric = !route.counts_on.is_empty() && !route.is_incidental;
    has_a_fabric || route.provider.is_some()
}

fn for_each_stack(case: &Case, memlock: &Memlock, seen: &str) -> Vec<Fault> {
    let mut faults = Vec::new();
    if let Some(forecast) = case.forecast {
        for route in forecast.jobs_routes() {
            if registers_memory(route) {
                faults.push(for_stack(case, memlock, route.stack, seen));
            }
        }
    }
    if faults.is_empty() {
        let message = format!(
            "{seen}; RDMA could not register more than that (ibv_reg_mr), but nothing here uses RDMA"
        );
        faults.push(Finding::skip(Id::MemlockLow, message).concerning(Concern::Any));
    }
    faults
}

fn for_stack(case: &Case, memlock: &Memlock, stack: Stack, seen: &str) -> Fault {
    let has_gpus = case.facts.gpus.are_the_jobs || stack == Stack::Nccl;
    let floor = if has_gpus { FLOOR_WITH_GPUS } else { FLOOR };
    let finding = if memlock.soft < floor {
        let message = format!("{seen}, too little to register memory for RDMA");
        too_low(case, memlock, Level::Fail, floor, message)
    } else {
        let message = format!("{seen}, so registering more than that for RDMA will fail");
        too_low(case, memlock, Level::Warn, memlock.hard.max(floor), message)
    };
    finding.concerning(Concern::Memlock(stack))
}

/// Makes the finding for a limit that should be at least `enough`.
fn too_low(
    case: &Case,
    memlock: &Memlock,
    level: Level,
    enough: Limit,
    message: String,
) -> Finding {
    let Blame { owner, cause, fix } = blame(case, memlock, enough);
    let soft = memlock.soft.bytes().unwrap_or(u64::MAX);
    Finding::new(Id::MemlockLow, level, owner, message)
        .cause(cause)
        .fix(fix)
        .figure("memlock", soft)
}

/// Who has set the limit so low, and how it can be raised.
struct Blame {
    owner: Owner,
    cause: String,
    fix: &'static str,
}

fn blame(case: &Case, memlock: &Memlock, enough: Limit) -> Blame {
    let launch = &case.facts.launch;
    let surroundings = &case.facts.basics.surroundings;
    if surroundings.runtime == Some(Runtime::Bundle) {
        return Blame {
            owner: Owner::Image,
            cause: "the container gets this limit".into(),
            fix: give(surroundings, Lack::Memlock),
        };
    }
    let can_be_raised = memlock.hard >= enough && memlock.hard > memlock.soft;
    if can_be_raised {
        blame_soft_limit(launch, memlock)
    } else {
        blame_hard_limit(launch, surroundings, memlock)
    }
}

fn blame_soft_limit(launch: &Launch, memlock: &Memlock) -> Blame {
    let hard = memlock.hard;
    if !launch.in_plugin() {
        let fix = if launch.is_a_steps() {
            "add --preflight-fix; if a script lowers it, run `ulimit -l hard` there"
        } else {
            "run `ulimit -l hard` first"
        };
        return Blame {
            owner: Owner::Job,
            cause: format!("the soft limit is that low, though the hard limit is {hard}"),
            fix,
        };
    }
    if memlock.propagated {
        let copier = if launch.is_shell { "Slurm" } else { "srun" };
        return Blame {
            owner: Owner::Job,
            cause: format!(
                "{copier} copied the limit from your shell; the nodes themselves allow {hard}"
            ),
            fix: "add --preflight-fix (admins: PropagateResourceLimitsExcept=MEMLOCK)",
        };
    }
    Blame {
        owner: Owner::Job,
        cause: format!("slurmd's soft limit is that low, though the nodes allow {hard}"),
        fix: "add --preflight-fix (admins: LimitMEMLOCK=infinity in slurmd.service)",
    }
}

fn blame_hard_limit(launch: &Launch, surroundings: &Surroundings, memlock: &Memlock) -> Blame {
    let hard = memlock.hard;
    if launch.in_plugin() {
        return Blame {
            owner: Owner::Site,
            cause: format!("slurmd's own hard limit is {hard}, which no user can raise"),
            fix: "admins: set LimitMEMLOCK=infinity in slurmd.service, and restart slurmd",
        };
    }
    if memlock.was_lowered {
        return Blame {
            owner: Owner::Job,
            cause: "a script or a container lowered the limit after the step had started".into(),
            fix: "remove the `ulimit -l` or the container's setting that lowers the limit",
        };
    }
    if surroundings.in_container() {
        return Blame {
            owner: Owner::Job,
            cause: format!("the container's hard limit is {hard}"),
            fix: give(surroundings, Lack::Memlock),
        };
    }
    Blame {
        owner: Owner::Site,
        cause: format!("the hard limit is {hard}, which no user can raise"),
        fix: "admins: set LimitMEMLOCK=infinity for the service, or memlock in /etc/security/limits.conf",
    }
}
