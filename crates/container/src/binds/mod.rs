//! Plans what a container needs of the host so that its MPI runs over the fabric.
//!
//! A plan is never taken on trust: the ordinary checks judge the image with the plan's mounts laid over it.

pub mod flags;
mod hybrid;
pub mod image_env;
mod own_mpi;
mod planner;
mod verdict;

pub use verdict::{Assessment, Transport};

pub use planner::{Model, Planner};

use planner::Bind;
use std::path::Path;

impl Planner {
    /// `Err` says why the model cannot work here.
    pub fn assess(&self, model: Model) -> Result<Assessment, String> {
        let mut plan = match model {
            Model::Hybrid => hybrid::plan(self)?,
            Model::Pmi => own_mpi::plan(self)?,
        };
        self.vet_glibc(&plan)?;
        let nodes = self
            .fabric
            .ports
            .iter()
            .filter_map(|port| port.node.as_ref())
            .map(Path::new);
        for node in nodes.filter(|node| node.exists()) {
            // The directory, since the numbers in it differ between nodes.
            let path = node
                .parent()
                .filter(|dir| dir.ends_with("infiniband"))
                .unwrap_or(node);
            plan.add(Bind {
                source: path.into(),
                target: path.into(),
                is_device: true,
            });
        }
        Ok(verdict::assess(self, model, plan))
    }
}
