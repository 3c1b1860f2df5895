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

use planner::{Bind, Plan};
use std::path::Path;

impl Planner {
    /// Plans for one model, and judges the plan. `Err` says why the model cannot work here.
    pub fn assess(&self, model: Model) -> Result<Assessment, String> {
        let mut plan = match model {
            Model::Hybrid => hybrid::plan(self)?,
            Model::Pmi => own_mpi::plan(self)?,
        };
        self.vet_glibc(&plan)?;
        self.bind_devices(&mut plan);
        Ok(verdict::assess(self, model, plan))
    }

    fn bind_devices(&self, plan: &mut Plan) {
        for port in &self.fabric.ports {
            let Some(node) = port.node.as_ref().map(Path::new) else {
                continue;
            };
            if !node.exists() {
                continue;
            }
            // The whole directory is bound, since the numbers in it differ between nodes.
            let path = match node.parent() {
                Some(dir) if dir.ends_with("infiniband") => dir,
                _ => node,
            };
            plan.add(Bind {
                source: path.into(),
                target: path.into(),
                is_device: true,
            });
        }
    }
}
