//! Why a job has not started, and whether waiting can help.

use crate::record::Record;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WaitingHelps {
    Yes,
    No,
    /// It depends on something that Slurm's reason does not tell.
    Maybe,
}

#[derive(Clone, Debug, Serialize)]
pub struct Pending {
    /// The reason is Slurm's own word.
    pub reason: String,
    /// There is no meaning if the reason is not known here.
    pub meaning: Option<String>,
    pub waiting_helps: WaitingHelps,
    pub fix: Option<String>,
    /// This is in seconds since 1970.
    pub expected_start: Option<u64>,
}

use WaitingHelps::{Maybe, No, Yes};

struct Reason {
    /// Slurm's reason starts with one of these.
    names: &'static [&'static str],
    helps: WaitingHelps,
    /// In both texts, `JOB` stands for the job's id.
    meaning: &'static str,
    fix: &'static str,
}

const NO_FIX: &str = "";
const ASK_FOR_LESS: &str =
    "cancel it and ask for less; `scontrol show partition` and `sacctmgr show qos` list the limits";

#[rustfmt::skip]
const REASONS: &[Reason] = &[
    Reason { names: &["DependencyNeverSatisfied"], helps: No,
        meaning: "a job that it depends on has ended in the wrong way",
        fix: "cancel it, or let it start anyway with `scontrol update JobId=JOB Dependency=`" },
    Reason { names: &["Dependency"], helps: Yes, meaning: "it waits for a job that it depends on", fix: NO_FIX },
    Reason { names: &["Priority"], helps: Yes, meaning: "other jobs are ahead of it in the queue", fix: NO_FIX },
    Reason { names: &["Resources"], helps: Yes, meaning: "it is next, and waits for nodes to become free", fix: NO_FIX },
    Reason { names: &["None", "SchedDefer"], helps: Yes, meaning: "the scheduler has not looked at it yet", fix: NO_FIX },
    Reason { names: &["BeginTime"], helps: Yes,
        meaning: "its earliest start has not come yet, because of --begin or a requeue", fix: NO_FIX },
    Reason { names: &["Cleaning", "Prolog"], helps: Yes, meaning: "its nodes are being prepared or cleaned up", fix: NO_FIX },
    Reason { names: &["JobArrayTaskLimit"], helps: Yes,
        meaning: "as many tasks of its array are running as the % in --array allows", fix: NO_FIX },
    Reason { names: &["Licenses"], helps: Yes, meaning: "it waits for a licence", fix: NO_FIX },
    Reason { names: &["JobHeldUser"], helps: No, meaning: "you have held it", fix: "run `scontrol release JOB`" },
    Reason { names: &["JobHeldAdmin"], helps: No, meaning: "an admin has held it", fix: "ask the admins why" },
    Reason { names: &["JobHoldMaxRequeue", "launch failed requeued held", "user env retrieval failed", "job requeued in held state"], helps: No,
        meaning: "Slurm has held it after a requeue or a failed start",
        fix: "run `scontrol release JOB`; if it is held again, tell the admins" },
    Reason { names: &["ReqNodeNotAvail, Reserved for maintenance", "ReqNodeNotAvail, May be reserved"], helps: Maybe,
        meaning: "its nodes are reserved, as for maintenance, before it could end",
        fix: "wait for the end of that reservation, or ask for a --time that ends before it starts" },
    Reason { names: &["ReqNodeNotAvail", "NodeDown", "Nodes required for job are DOWN"], helps: Maybe,
        meaning: "a node that it needs is down, drained or kept for other jobs",
        fix: "`sinfo -R` says what is wrong with nodes; if it takes too long, ask for other ones" },
    Reason { names: &["PartitionDown", "PartitionInactive"], helps: Maybe,
        meaning: "its partition starts no jobs at present", fix: "choose another partition, or ask the admins" },
    Reason { names: &["PartitionTimeLimit"], helps: No, meaning: "it asks for more time than its partition allows",
        fix: "`sinfo` shows the limit; lower the job's with `scontrol update JobId=JOB TimeLimit=TIME`" },
    Reason { names: &["PartitionNodeLimit"], helps: No,
        meaning: "it asks for a number of nodes that its partition does not allow", fix: ASK_FOR_LESS },
    Reason { names: &["MaxMemPerLimit"], helps: No, meaning: "it asks for more memory than its partition allows", fix: ASK_FOR_LESS },
    Reason { names: &["PartitionConfig", "BadConstraints"], helps: No,
        meaning: "no nodes of its partition can give it what it asks for", fix: ASK_FOR_LESS },
    Reason { names: &["InvalidAccount", "InvalidQOS", "QOSNotAllowed", "AccountNotAllowed"], helps: No,
        meaning: "its account or QOS may not be used here",
        fix: "cancel it, and submit it with another --account, --qos or --partition" },
    Reason { names: &["ReservationDeleted", "ReservationInvalid"], helps: No, meaning: "its reservation is gone",
        fix: "cancel it, and submit it without --reservation" },
    Reason { names: &["Reservation"], helps: Yes, meaning: "it waits for its reservation", fix: NO_FIX },
    Reason { names: &["QOSMin"], helps: No, meaning: "it asks for less than its QOS requires, such as no GPU",
        fix: "cancel it, and ask for more or choose another partition; `sacctmgr show qos` lists the minimum" },
];

const LIMIT_OF_ONE_JOB: Reason = Reason {
    names: &[],
    helps: No,
    meaning: "it asks for more than its QOS or account allows for one job",
    fix: ASK_FOR_LESS,
};
const BUDGET: Reason = Reason {
    names: &[],
    helps: Maybe,
    meaning: "its account or QOS has too little of its budget left for this job",
    fix: "ask for less time, or ask the admins when the budget is renewed",
};
const SHARED_LIMIT: Reason = Reason {
    names: &[],
    helps: Maybe,
    meaning: "you, your account or your QOS may use only so much at once",
    fix: "wait for other jobs to end; if none is running, this job alone asks for too much",
};

fn known(reason: &str) -> Option<&'static Reason> {
    // Newer releases write spaces where older ones write underscores.
    let reason = reason.replace('_', " ");
    let has_its_name = |known: &&Reason| known.names.iter().any(|name| reason.starts_with(name));
    if let Some(known) = REASONS.iter().find(has_its_name) {
        return Some(known);
    }
    // Slurm has some 150 names for its limits, which are all made of the same parts.
    if !["QOS", "Assoc", "Max"]
        .iter()
        .any(|start| reason.starts_with(start))
    {
        return None;
    }
    if reason.contains("PerJob") || reason.contains("PerNode") {
        return Some(&LIMIT_OF_ONE_JOB);
    }
    let counts_the_past = reason.contains("Minutes") || reason.contains("Wall");
    if counts_the_past && !reason.contains("Run") {
        return Some(&BUDGET);
    }
    Some(&SHARED_LIMIT)
}

pub fn of(job: &Record) -> Pending {
    let mut pending = Pending {
        reason: job.reason.clone(),
        meaning: None,
        waiting_helps: Maybe,
        fix: None,
        expected_start: job.start,
    };
    let Some(known) = known(&job.reason) else {
        return pending;
    };
    let mut meaning = known.meaning.to_owned();
    if job.reason.starts_with("Dependency") && !job.dependency.is_empty() {
        meaning += &format!(": {}", job.dependency);
    }
    pending.meaning = Some(meaning);
    pending.waiting_helps = known.helps;
    if known.fix != NO_FIX {
        pending.fix = Some(
            known
                .fix
                .replace("JOB", &crate::shell::quote(&job.id_for_scontrol())),
        );
    }
    pending
}

impl Pending {
    pub fn summary(&self) -> String {
        let reason = &self.reason;
        let Some(meaning) = &self.meaning else {
            return format!("Slurm gives the reason '{reason}'");
        };
        let outlook = match self.waiting_helps {
            Yes => "Waiting helps",
            No => "Waiting will not help",
            Maybe => "Waiting may not help",
        };
        format!("{meaning} ({reason}). {outlook}")
    }
}
