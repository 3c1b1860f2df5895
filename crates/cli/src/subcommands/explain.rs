//! `explain`: a finding's page.

use super::common::{Done, Failure, print};
use checks::manual;
use protocol::finding::Id;
use protocol::policy::Skips;

#[derive(clap::Args)]
pub struct Arguments {
    /// A finding (memlock-low) or an area (rdma). Without one, all are listed
    id: Option<String>,
}

pub fn run(arguments: Arguments) -> Done {
    let text = match arguments.id {
        None => manual::index(),
        Some(name) => {
            let named: Skips = name.parse().map_err(Failure::usage)?;
            let pages = Id::ALL
                .iter()
                .filter(|id| named.contains(**id))
                .map(|id| manual::page(*id));
            pages.collect::<Vec<_>>().join("\n")
        }
    };
    print(&text)?;
    Ok(0)
}
