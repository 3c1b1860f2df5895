//! Where we are, and what we could not see from here.

use super::Scope;
use crate::finding::text::{excerpt, list};
use crate::finding::{Finding, Id, Level, Owner};
use crate::probe::program::Sight;

pub fn check(scope: &Scope) -> Vec<Finding> {
    let surroundings = &scope.facts.basics.surroundings;
    let mut findings = Vec::new();
    if let Some(details) = &surroundings.details {
        let mut parts = vec![match &surroundings.runtime {
            Some(runtime) => format!("in a container ({})", excerpt(runtime)),
            None => "on the host".into(),
        }];
        // The plugin names the node itself, and merges the lines that are alike.
        parts.extend(
            details
                .hostname
                .iter()
                .filter(|_| !scope.facts.launch.in_plugin())
                .map(|name| format!("named {}", excerpt(name))),
        );
        parts.extend(details.init.iter().map(|init| format!("pid 1 is {}", excerpt(init))));
        let message =
            format!("{}; private namespaces: {}", parts.join(", "), list(&details.private_namespaces));
        findings.push(Finding::ok(Id::Surroundings, message));
    }
    if let Sight::Container { launcher, checks_itself } = &scope.facts.program.sight {
        let message = format!(
            "{launcher} starts a container, whose /dev/shm, devices, network and libraries were not checked"
        );
        findings.push(if *checks_itself {
            Finding::skip(Id::ContainerUnchecked, format!("{message} from outside"))
        } else {
            Finding::new(Id::ContainerUnchecked, Level::Unknown, Owner::Job, message)
                .fix("bind the slurm-preflight command into the container, and start the program with `slurm-preflight exec --`")
        });
    }
    findings
}
