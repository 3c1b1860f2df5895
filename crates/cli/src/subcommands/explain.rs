//! `explain`: a finding's page.

use super::common::{Done, Failure, print};
use checks::manual;
use protocol::finding::Id;
use protocol::policy::ids_named_by;

#[derive(clap::Args)]
pub struct Arguments {
    /// A finding (memlock-low) or an area (rdma). Without one, all are listed
    id: Option<String>,
}

pub fn run(arguments: Arguments) -> Done {
    let text = match arguments.id {
        None => manual::index(),
        Some(name) => {
            let mut named = Vec::new();
            for word in name.split([',', ' ']).filter(|word| !word.is_empty()) {
                named.extend(ids_named_by(word).map_err(Failure::usage)?);
            }
            let pages = Id::ALL
                .iter()
                .filter(|id| named.contains(id))
                .map(|id| manual::page(*id));
            pages.collect::<Vec<_>>().join("\n")
        }
    };
    print(&text)?;
    Ok(0)
}
