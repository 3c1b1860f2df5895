//! Where we are, and what we could not see from here.

use super::case::{Case, Concern, Fault};
use crate::workload::Blind;
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Finding, Id, Level, Owner};

pub fn check(case: &Case) -> Vec<Fault> {
    let mut findings = Vec::new();
    findings.extend(describe(case));
    findings.extend(unchecked_container(case));
    Concern::Any.for_all(findings)
}

fn describe(case: &Case) -> Option<Finding> {
    let surroundings = &case.facts.basics.surroundings;
    let details = surroundings.details.as_ref()?;
    let place = if let Some(runtime) = &surroundings.runtime {
        format!("in a container ({})", excerpt(&runtime.to_string()))
    } else if let Some(runtime) = &surroundings.node_runtime {
        format!(
            "on the node, which is itself a container ({})",
            excerpt(&runtime.to_string())
        )
    } else {
        "on the host".into()
    };
    let mut parts = vec![place];
    // The plugin names the node itself, and merges the lines that are alike.
    if !case.facts.launch.in_plugin()
        && let Some(name) = &details.hostname
    {
        parts.push(format!("named {}", excerpt(name)));
    }
    if let Some(init) = &details.init {
        parts.push(format!("pid 1 is {}", excerpt(init)));
    }
    let message = format!(
        "{}; private namespaces: {}",
        parts.join(", "),
        list(&details.private_namespaces)
    );
    Some(Finding::ok(Id::Surroundings, message))
}

fn unchecked_container(case: &Case) -> Option<Finding> {
    let workload = &case.facts.workload;
    let Some(Blind::Container {
        launcher,
        checks_itself,
    }) = &workload.blind
    else {
        return None;
    };
    let message = if workload.apptainer.is_some() {
        format!("{launcher}'s flags were checked, but not the libraries in its image")
    } else {
        format!(
            "{launcher} starts a container, whose /dev/shm, devices, network and libraries were not checked"
        )
    };
    if *checks_itself {
        let message = format!("{message} from outside");
        return Some(Finding::skip(Id::ContainerUnchecked, message));
    }
    let fix = "bind the slurm-preflight command into the container, and start the program with `slurm-preflight exec --`";
    Some(Finding::new(Id::ContainerUnchecked, Level::Unknown, Owner::Job, message).fix(fix))
}
