//! Where we are, and what we could not see from here.

use super::case::{Case, Concern, Concerning, Fault};
use crate::workload::Blind;
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Finding, Id, Level, Owner};

pub fn check(case: &Case) -> Vec<Fault> {
    let surroundings = &case.facts.basics.surroundings;
    let mut findings = Vec::new();
    if let Some(details) = &surroundings.details {
        let mut parts = vec![match (&surroundings.runtime, &surroundings.node_runtime) {
            (Some(runtime), _) => format!("in a container ({})", excerpt(&runtime.to_string())),
            (None, Some(runtime)) => {
                format!(
                    "on the node, which is itself a container ({})",
                    excerpt(&runtime.to_string())
                )
            }
            (None, None) => "on the host".into(),
        }];
        // The plugin names the node itself, and merges the lines that are alike.
        parts.extend(
            details
                .hostname
                .iter()
                .filter(|_| !case.facts.launch.in_plugin())
                .map(|name| format!("named {}", excerpt(name))),
        );
        parts.extend(
            details
                .init
                .iter()
                .map(|init| format!("pid 1 is {}", excerpt(init))),
        );
        let message = format!(
            "{}; private namespaces: {}",
            parts.join(", "),
            list(&details.private_namespaces)
        );
        findings.push(Finding::ok(Id::Surroundings, message));
    }
    if let Some(Blind::Container {
        launcher,
        checks_itself,
    }) = &case.facts.workload.blind
    {
        let message = match case.facts.workload.apptainer {
            Some(_) => {
                format!("{launcher}'s flags were checked, but not the libraries in its image")
            }
            None => format!(
                "{launcher} starts a container, whose /dev/shm, devices, network and libraries were not checked"
            ),
        };
        findings.push(if *checks_itself {
            Finding::skip(Id::ContainerUnchecked, format!("{message} from outside"))
        } else {
            Finding::new(Id::ContainerUnchecked, Level::Unknown, Owner::Job, message)
                .fix("bind the slurm-preflight command into the container, and start the program with `slurm-preflight exec --`")
        });
    }
    findings
        .into_iter()
        .map(|finding| finding.concerning(Concern::Any))
        .collect()
}
