//! MPI's own launchers, and the daemons that they start through srun.

use super::command::{self, base_name};
use super::launch::{Change, Launch};
use super::options::{Options, is_in};
use crate::files::Root;
use protocol::mpirun::{HYDRA_DAEMONS, LAUNCHERS, OPEN_MPI_DAEMONS};
use std::path::PathBuf;

const SWITCHES: &str = "allow-run-as-root oversubscribe use-hwthread-cpus report-bindings display-map display-allocation \
    tag-output timestamp-output merge-stderr-to-stdout nooversubscribe pernode quiet q v verbose l prepend-rank envall genvall \
    print-rank-map print-all-exitcodes disable-auto-cleanup pmi-port";
const WITH_TWO_VALUES: [&str; 6] = ["mca", "gmca", "prtemca", "pmixmca", "env", "genv"];
const WITH_ONE_VALUE: &str = "n np c N npernode npersocket ppn perhost H host hosts hostfile machinefile f rankfile x wdir \
    bind-to map-by rank-by cpus-per-proc bootstrap launcher rmk iface prefix output-filename timeout display report-pid";

/// Strips a leading mpirun and applies its settings. It leaves no program if it has options that we do not know.
pub fn strip(launch: &mut Launch) -> bool {
    let name = launch
        .argv
        .first()
        .map(|word| base_name(word))
        .unwrap_or_default();
    if !LAUNCHERS.contains(&name.split('.').next().unwrap_or_default()) {
        return false;
    }
    let values = |name: &str| match name {
        _ if WITH_TWO_VALUES.contains(&name) => Some(2),
        _ => (is_in(SWITCHES, name) || is_in(WITH_ONE_VALUE, name))
            .then(|| usize::from(!is_in(SWITCHES, name))),
    };
    // mpirun binds its ranks, and serves them itself.
    (launch.has_own_launcher, launch.rebinds_cpus) = (true, true);
    let Some(options) = Options::parse(&launch.argv[1..], values) else {
        launch.note_change(Change::Possible);
        launch.argv.clear();
        return true;
    };
    for (names, prefix) in [
        (&["mca", "gmca"][..], "OMPI_MCA_"),
        (&["env", "genv", "x"], ""),
    ] {
        for setting in options.all(names).map(|values| values.join("=")) {
            if let Some((name, value)) = setting.split_once('=') {
                launch
                    .env
                    .set(format!("{prefix}{name}").as_ref(), value.as_ref());
            }
        }
    }
    // Open MPI's may add its own library directory for the ranks, and does when it is told its prefix.
    let has_prefix =
        options.has(&["prefix"]) || launch.argv[0].as_encoded_bytes().starts_with(b"/");
    launch.note_change(if has_prefix {
        Change::Likely
    } else {
        Change::Possible
    });
    launch.argv.drain(..=options.length);
    true
}

/// For a daemon of mpirun: the MPI library that is installed with it, if that can be found.
pub fn daemon(root: &Root, launch: &Launch) -> Option<Option<PathBuf>> {
    let name = launch.argv.first()?;
    let libraries = match base_name(name) {
        name if OPEN_MPI_DAEMONS.contains(&name) => &["libmpi.so.40"][..],
        name if HYDRA_DAEMONS.contains(&name) => {
            &["libmpich.so.12", "libmpi.so.12", "release/libmpi.so.12"]
        }
        _ => return None,
    };
    let real = command::find(root, launch, name, false).and_then(|path| root.resolve(&path).ok());
    let Some(prefix) = real.as_deref().and_then(|path| path.ancestors().nth(2)) else {
        return Some(None);
    };
    let triplet = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let mut files = ["lib", "lib64", &triplet].into_iter().flat_map(|dir| {
        libraries
            .iter()
            .map(move |name| prefix.join(dir).join(name))
    });
    Some(files.find(|file| root.exists(file)))
}

/// Its step leaves out the node on which mpirun itself runs.
pub fn nodes_of_the_job(launch: &Launch) -> u32 {
    let lists_several = launch
        .env
        .get("SLURM_JOB_NODELIST")
        .is_some_and(|list| list.contains([',', '[']));
    launch
        .env
        .number("SLURM_JOB_NUM_NODES")
        .unwrap_or(1)
        .max(launch.nodes)
        .max(1 + u32::from(lists_several))
}
