//! The nodes of a batch job on which nothing has run.

use protocol::finding::text::count;
use protocol::finding::{Finding, Id, Owner, Subject};
use protocol::inspection::{Request, Usage};
use protocol::report::hostlist;

/// They reach other nodes without a step.
pub const REMOTE_SHELLS: [&str; 5] = ["ssh", "rsh", "pdsh", "clush", "pbsdsh"];

pub fn nodes(request: &Request, usage: Usage) -> Option<Finding> {
    let all = hostlist::expand(&request.job_nodes)?;
    // In the best case, no two steps shared one of the other nodes.
    let idle = all
        .len()
        .checked_sub(1 + usage.elsewhere() as usize)
        .filter(|idle| *idle > 0)?;
    let which = match usage.elsewhere() {
        0 => hostlist::compress(
            all.iter()
                .map(String::as_str)
                .filter(|node| *node != request.node),
        ),
        _ => format!("at least {idle} of them"),
    };
    let message = format!(
        "the job has {}, and in its first ten minutes its script has run nothing on {which}",
        count(all.len(), "node")
    );
    let finding = Finding::warn(Id::LaunchShape, Owner::Job, message)
        .cause("a batch script runs on the first node only; the others get work only from srun or mpirun")
        .fix(format!("start the program with srun, or ask for --nodes={}", all.len() - idle))
        .about(Subject::aspect("idle nodes"))
        .figure("nodes", idle);
    all.contains(&request.node).then_some(finding)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_named_only_if_no_step_has_left_the_first() {
        let request = Request {
            node: "n1".into(),
            job_nodes: "n[1-4]".into(),
            ..Request::default()
        };
        let said = |everywhere, here| {
            nodes(&request, Usage { everywhere, here }).map(|finding| finding.message)
        };
        assert!(said(2, 2).unwrap().ends_with("nothing on n[2-4]"));
        assert!(said(2, 1).unwrap().ends_with("at least 2 of them"));
        assert_eq!([said(4, 1), said(3, 0), said(9, 0)], [None, None, None]);
    }
}
