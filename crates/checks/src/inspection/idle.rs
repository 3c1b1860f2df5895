//! The nodes of a batch job on which nothing has run.

use protocol::finding::text::count;
use protocol::finding::{Finding, Id, Owner, Subject};
use protocol::inspection::{Request, Usage};
use protocol::report::hostlist;

/// These programs reach other nodes without a step.
pub const REMOTE_SHELLS: [&str; 5] = ["ssh", "rsh", "pdsh", "clush", "pbsdsh"];

/// Warns of the nodes on which the script cannot have run anything.
pub fn nodes(request: &Request, usage: Usage) -> Option<Finding> {
    let all = hostlist::expand(&request.job_nodes)?;
    // In the best case, no two steps shared one of the other nodes.
    let most_used = 1 + usage.elsewhere() as usize;
    if all.len() <= most_used || !all.contains(&request.node) {
        return None;
    }
    let idle = all.len() - most_used;
    let which = if usage.elsewhere() == 0 {
        let names = all.iter().map(String::as_str);
        hostlist::compress(names.filter(|node| *node != request.node))
    } else {
        format!("at least {idle} of them")
    };
    let message = format!(
        "the job has {}, and in its first ten minutes its script has run nothing on {which}",
        count(all.len(), "node")
    );
    let finding = Finding::warn(Id::LaunchShape, Owner::Job, message)
        .cause("a batch script runs on the first node only; the others get work only from srun or mpirun")
        .fix(format!("start the program with srun, or ask for --nodes={most_used}"))
        .about(Subject::aspect("idle nodes"))
        .figure("nodes", idle);
    Some(finding)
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
