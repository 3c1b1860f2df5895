//! The fabric, the interfaces, and the settings and libraries with which a program would use them.

use super::settings::{self, Ucx};
use super::{nccl_interface, net, rdma, verbs};
use crate::files::{Reading, Root};
use crate::workload::loader::Closure;
use crate::workload::settings::Settings;
use crate::workload::{Blind, Evidence, Launch, Stack, Workload};

/// All the facts that decide how a program reaches other nodes.
pub struct Network {
    pub fabric: rdma::Fabric,
    pub interfaces: Reading<Vec<net::Interface>>,
    pub nccl: Settings,
    /// This is read only where NCCL's interface depends on it.
    pub nccl_version: Option<[u32; 3]>,
    pub ucx: Ucx,
    pub libraries: verbs::Libraries,
}

impl Network {
    /// Reads what does not depend on the program. Settings come from variables alone.
    pub(super) fn of_the_node(root: &Root, launch: &Launch) -> Self {
        let from_variables = |prefix| {
            let mut settings = Settings::default();
            settings.add_variables(launch, prefix, true);
            settings.hide_private_values();
            settings
        };
        Self {
            fabric: rdma::read(root, launch.is_health_check()),
            interfaces: root.answer("interfaces", || net::read(root)),
            nccl: from_variables("NCCL_"),
            nccl_version: None,
            ucx: Ucx {
                settings: from_variables("UCX_"),
                version: None,
            },
            libraries: verbs::Libraries::default(),
        }
    }

    /// Adds what depends on the program: its libraries, and the settings in files.
    pub(super) fn for_program(
        self,
        root: &Root,
        launch: &Launch,
        workload: &Workload,
        closure: Option<Closure>,
    ) -> Self {
        let Self {
            mut fabric,
            interfaces,
            ..
        } = self;
        let closure = closure.map(|closure| verbs::with_mpi_components(root, closure, workload));
        let nccl = root.answer("nccl", || {
            settings::read_nccl(root, launch, closure.as_ref())
        });
        let choice = nccl_interface::choose(&nccl, interfaces.as_deref().unwrap_or_default(), None);
        let nccl_version = if choice == nccl_interface::DEPENDS_ON_THE_VERSION {
            root.answer("nccl version", || {
                settings::nccl_version(root, closure.as_ref()?)
            })
        } else {
            None
        };
        let ucx = root.answer("ucx", || settings::read_ucx(root, launch, closure.as_ref()));
        if let Some(index) = nccl.gid_index("NCCL_IB_GID_INDEX") {
            rdma::read_gids(root, &mut fabric, index);
        }
        if let Some(index) = ucx.settings.gid_index("UCX_IB_GID_INDEX") {
            rdma::read_gids(root, &mut fabric, index);
        }
        let may_use_nccl = workload.evidence(Stack::Nccl) > Some(Evidence::Guessed)
            || nccl.get("NCCL_NET").is_some();
        let nccl_in_use = if may_use_nccl { Some(&nccl) } else { None };
        let libraries = root.answer("libraries", || {
            if matches!(workload.blind, Some(Blind::Container { .. })) {
                return verbs::Libraries::default();
            }
            verbs::read(
                root,
                launch,
                closure,
                &fabric,
                nccl_in_use,
                workload.loads(Stack::Nccl),
            )
        });
        Self {
            fabric,
            interfaces,
            nccl,
            nccl_version,
            ucx,
            libraries,
        }
    }
}
