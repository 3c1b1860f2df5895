//! The locked-memory limit, which caps what can be registered for RDMA.

use super::Scope;
use crate::finding::{Finding, GIB, Id, Level, Limit, MIB, Owner};
use crate::probe::memlock::Memlock;

const FLOOR: Limit = Limit::Bytes(64 * MIB);
const FLOOR_WITH_GPUS: Limit = Limit::Bytes(GIB);

pub fn check(scope: &Scope) -> Vec<Finding> {
    vec![match &scope.facts.memlock {
        Ok(memlock) => judge(scope, memlock),
        Err(error) => Finding::unknown(Id::MemlockLow, error),
    }]
}

fn judge(scope: &Scope, memlock: &Memlock) -> Finding {
    let (facts, soft) = (scope.facts, memlock.soft);
    let seen = match soft {
        Limit::Unlimited => return Finding::ok(Id::MemlockLow, "tasks may lock any amount of memory"),
        Limit::Bytes(_) => format!("tasks may lock {soft}"),
    };
    let floor = if facts.has_gpus() || facts.shows_nccl() { FLOOR_WITH_GPUS } else { FLOOR };
    let memory_limit =
        facts.basics.cgroups.as_ref().map_or(Limit::Unlimited, |cgroups| cgroups.memory_limit());
    let (level, enough, message) = match scope.policy.needs.memlock {
        Some(need) if soft < need => (Level::Fail, need, format!("{seen}, and {need} is required")),
        Some(_) => return Finding::ok(Id::MemlockLow, format!("{seen}, as required")),
        None if memlock.exempt => {
            return Finding::ok(Id::MemlockLow, format!("{seen}, but CAP_IPC_LOCK lifts that limit"));
        }
        None if soft >= memory_limit => {
            return Finding::ok(Id::MemlockLow, format!("{seen}, no less than their memory limit"));
        }
        None if !scope.fabric_matters => {
            return Finding::skip(
                Id::MemlockLow,
                format!("{seen}; RDMA could register no more (ibv_reg_mr), but nothing here uses RDMA"),
            );
        }
        None if soft < floor => {
            (Level::Fail, floor, format!("{seen}, too little to register memory for RDMA"))
        }
        None => (
            Level::Warn,
            memlock.hard.max(floor),
            format!("{seen}, so registering more than that for RDMA will fail"),
        ),
    };
    let can_be_raised = memlock.hard >= enough && memlock.hard > soft;
    let (owner, cause, fix) = explain(scope, memlock, can_be_raised);
    Finding::new(Id::MemlockLow, level, owner, message).cause(cause).fix(fix)
}

fn explain(scope: &Scope, memlock: &Memlock, can_be_raised: bool) -> (Owner, String, String) {
    let (launch, hard) = (&scope.facts.launch, memlock.hard);
    let (owner, cause, fix) = match (launch.in_plugin() && launch.bundle.is_none(), can_be_raised) {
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
        (false, _) if launch.bundle.is_some() => (
            Owner::Image,
            "the container gets this limit".into(),
            "set RLIMIT_MEMLOCK in the bundle's config.json",
        ),
        (false, true) => (
            Owner::Job,
            format!("the soft limit is that low, though the hard limit is {hard}"),
            "run `ulimit -l hard` first",
        ),
        (false, false) if scope.in_container() => (
            Owner::Job,
            format!("the container's hard limit is {hard}"),
            "give the container --ulimit memlock=-1",
        ),
        (false, false) => (
            Owner::Site,
            format!("the hard limit is {hard}, which no user can raise"),
            "admins: set LimitMEMLOCK=infinity for the service, or memlock in /etc/security/limits.conf",
        ),
    };
    (owner, cause, fix.into())
}
