//! Recognizes MPI's own launchers, and the daemons that they start through srun.

use super::command::{self, base_name, program_name};
use super::launch::{Change, Launch};
use super::options::{Options, is_in};
use crate::files::Root;
use protocol::mpirun::{HYDRA_DAEMONS, LAUNCHERS, OPEN_MPI_DAEMONS};
use std::path::{Path, PathBuf};

const SWITCHES: &str = "allow-run-as-root oversubscribe use-hwthread-cpus report-bindings display-map display-allocation \
    tag-output timestamp-output merge-stderr-to-stdout nooversubscribe pernode quiet q v verbose l prepend-rank envall genvall \
    print-rank-map print-all-exitcodes disable-auto-cleanup pmi-port";
const WITH_TWO_VALUES: [&str; 6] = ["mca", "gmca", "prtemca", "pmixmca", "env", "genv"];
const WITH_ONE_VALUE: &str = "n np c N npernode npersocket ppn perhost H host hosts hostfile machinefile f rankfile x wdir \
    bind-to map-by rank-by cpus-per-proc bootstrap launcher rmk iface prefix output-filename timeout display report-pid";

/// A daemon that mpirun starts on another node.
pub struct Daemon {
    /// The MPI library that is installed with it, if that can be found.
    pub library: Option<PathBuf>,
}

/// Strips a leading mpirun and applies its settings, or returns `false` if there is none.
/// It leaves no program if mpirun has options that we do not know.
pub fn strip(launch: &mut Launch) -> bool {
    // The name may have a suffix, as in `mpirun.openmpi`.
    let name = program_name(&launch.argv).split('.').next();
    if !LAUNCHERS.contains(&name.unwrap_or_default()) {
        return false;
    }
    // mpirun binds its ranks, and serves them itself.
    launch.has_own_launcher = true;
    launch.rebinds_cpus = true;
    let Some(options) = Options::parse(&launch.argv[1..], count_of_values) else {
        launch.note_change(Change::Possible);
        launch.argv.clear();
        return true;
    };
    set_variables(launch, options.all(&["mca", "gmca"]), "OMPI_MCA_");
    set_variables(launch, options.all(&["env", "genv", "x"]), "");
    // Open MPI's may add its own library directory for the ranks, and does when it is told its
    // prefix.
    let is_called_by_path = launch.argv[0].as_encoded_bytes().starts_with(b"/");
    if options.has(&["prefix"]) || is_called_by_path {
        launch.note_change(Change::Likely);
    } else {
        launch.note_change(Change::Possible);
    }
    launch.argv.drain(..=options.length);
    true
}

fn count_of_values(option: &str) -> Option<usize> {
    if WITH_TWO_VALUES.contains(&option) {
        Some(2)
    } else if is_in(SWITCHES, option) {
        Some(0)
    } else if is_in(WITH_ONE_VALUE, option) {
        Some(1)
    } else {
        None
    }
}

/// Each setting is either the two words `NAME value` or the one word `NAME=value`.
fn set_variables<'a>(
    launch: &mut Launch,
    settings: impl Iterator<Item = &'a [String]>,
    prefix: &str,
) {
    for words in settings {
        if let Some((name, value)) = words.join("=").split_once('=') {
            let name = format!("{prefix}{name}");
            launch.env.set(name.as_ref(), value.as_ref());
        }
    }
}

/// Returns `None` unless the command is a daemon of mpirun.
pub fn daemon(root: &Root, launch: &Launch) -> Option<Daemon> {
    let word = launch.argv.first()?;
    let name = base_name(word);
    let libraries: &[&str] = if OPEN_MPI_DAEMONS.contains(&name) {
        &["libmpi.so.40"]
    } else if HYDRA_DAEMONS.contains(&name) {
        &["libmpich.so.12", "libmpi.so.12", "release/libmpi.so.12"]
    } else {
        return None;
    };
    let prefix = command::installed_prefix(root, launch, word);
    let library = prefix.and_then(|prefix| find_library(root, &prefix, libraries));
    Some(Daemon { library })
}

fn find_library(root: &Root, prefix: &Path, names: &[&str]) -> Option<PathBuf> {
    let triplet = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    for dir in ["lib", "lib64", &triplet] {
        for name in names {
            let file = prefix.join(dir).join(name);
            if root.exists(&file) {
                return Some(file);
            }
        }
    }
    None
}

/// Counts the job's nodes for a daemon, whose step leaves out the node on which mpirun itself runs.
pub fn nodes_of_the_job(launch: &Launch) -> u32 {
    let list = launch.env.get("SLURM_JOB_NODELIST").unwrap_or_default();
    let least_listed = if list.contains([',', '[']) { 2 } else { 1 };
    let stated = launch.env.number("SLURM_JOB_NUM_NODES").unwrap_or(1);
    stated.max(launch.nodes).max(least_listed)
}
