//! NCCL's and UCX's settings, from the files that those libraries read and in their order.

use crate::files::{Root, noted};
use crate::workload::loader::Closure;
use crate::workload::settings::{Settings, assignments};
use crate::workload::{Launch, elf};
use serde::{Deserialize, Serialize};
use std::cell::LazyCell;
use std::path::{Path, PathBuf};

// Each of these is the first version of NCCL that does so.
const READS_A_CHOSEN_FILE: [u32; 3] = [2, 23, 0];
const OBEYS_HOME: [u32; 3] = [2, 30, 3];
const STRIPS_CARRIAGE_RETURNS: [u32; 3] = [2, 30, 3];

/// UCX's settings and version.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ucx {
    pub settings: Settings,
    /// This is read only where a setting depends on it.
    pub version: Option<(u32, u32)>,
}

/// Reads the settings of NCCL, or of AMD's RCCL. Variables come first, then the user's file, then the site's.
pub fn read_nccl(root: &Root, launch: &Launch, closure: Option<&Closure>) -> Settings {
    let name = if is_rccl(root, closure) {
        "rccl.conf"
    } else {
        "nccl.conf"
    };
    let version = LazyCell::new(|| nccl_version(root, closure?));
    let is_before = |first: [u32; 3]| version.is_some_and(|version| version < first);
    let personal = personal_file(root, launch, name, is_before);
    let read = |parse: fn(&str) -> Vec<(&str, &str)>| {
        let mut settings = Settings::default();
        settings.add_variables(launch, "NCCL_", true);
        if let Some(personal) = &personal {
            settings.add_file(root, personal, parse);
        }
        settings.add_file(root, &Path::new("/etc").join(name), parse);
        settings.keep_only(|name| name.contains("NCCL_") && !name.trim_start().starts_with('#'));
        settings.hide_private_values();
        settings
    };
    let settings = read(|text| parse_nccl(text.split('\n')));
    let has_carriage_return = settings
        .all()
        .any(|setting| setting.file.is_some() && setting.value.ends_with('\r'));
    if has_carriage_return && *version >= Some(STRIPS_CARRIAGE_RETURNS) {
        return read(|text| {
            parse_nccl(
                text.split('\n')
                    .map(|line| line.strip_suffix('\r').unwrap_or(line)),
            )
        });
    }
    settings
}

fn is_rccl(root: &Root, closure: Option<&Closure>) -> bool {
    if let Some(closure) = closure {
        if closure.links("librccl.") {
            return true;
        }
        if closure.links("libnccl.") {
            return false;
        }
    }
    root.exists("/dev/kfd")
}

/// The user's own file. `is_before` compares NCCL's version, and is asked last because that is costly to read.
fn personal_file(
    root: &Root,
    launch: &Launch,
    name: &str,
    is_before: impl Fn([u32; 3]) -> bool,
) -> Option<PathBuf> {
    if let Some(chosen) = launch.env.raw("NCCL_CONF_FILE")
        && !chosen.is_empty()
        && !is_before(READS_A_CHOSEN_FILE)
    {
        return Some(launch.cwd.join(chosen));
    }
    let mut home = launch.home();
    if let Some(listed) = listed_home(root)
        && home.as_ref() != Some(&listed)
        && is_before(OBEYS_HOME)
    {
        home = Some(listed);
    }
    Some(home?.join(format!(".{name}")))
}

/// The home directory in /etc/passwd. A user who is not in that file is taken to have the usual HOME.
fn listed_home(root: &Root) -> Option<PathBuf> {
    const UID_FIELD: usize = 2;
    const HOME_FIELD: usize = 5;
    let users = root.read("/etc/passwd").ok()?;
    let uid = nix::unistd::getuid().to_string();
    let line = users
        .lines()
        .find(|line| line.split(':').nth(UID_FIELD) == Some(&uid))?;
    line.split(':').nth(HOME_FIELD).map(PathBuf::from)
}

/// NCCL trims and unquotes nothing, and the first line for a name wins.
fn parse_nccl<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<(&'a str, &'a str)> {
    lines
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once('='))
        .collect()
}

fn three_numbers(text: &str) -> Option<[u32; 3]> {
    let numbers: Option<Vec<u32>> = text.split('.').map(|number| number.parse().ok()).collect();
    numbers?.try_into().ok()
}

/// Reads the version from the file's name, which a Python wheel shortens, or else from its banner.
pub fn nccl_version(root: &Root, closure: &Closure) -> Option<[u32; 3]> {
    let library = &closure.library("libnccl.")?.path;
    let real = root.resolve(library).ok()?;
    version_in_name(&real).or_else(|| version_in_banner(root, library))
}

fn version_in_name(library: &Path) -> Option<[u32; 3]> {
    let (_, version) = library.to_str()?.rsplit_once(".so.")?;
    three_numbers(version)
}

fn version_in_banner(root: &Root, library: &Path) -> Option<[u32; 3]> {
    const BANNER: &str = "NCCL version ";
    let elf = noted(elf::open_native(root, library))?;
    let constants = noted(elf.constants_around(&[BANNER]))?;
    constants.strings_with(BANNER).find_map(|banner| {
        let (_, version) = banner.split_once(BANNER)?;
        three_numbers(version.split('+').next()?)
    })
}

/// Reads UCX's settings. Variables come first, and then the files.
pub fn read_ucx(root: &Root, launch: &Launch, closure: Option<&Closure>) -> Ucx {
    let mut settings = Settings::default();
    settings.add_variables(launch, "UCX_", true);
    for dir in ucx_directories(launch, closure) {
        settings.add_file(root, &dir.join("ucx.conf"), parse_ucx);
    }
    settings.keep_only(|name| name.contains("UCX_"));
    settings.hide_private_values();
    let mut version = None;
    if settings.get("UCX_NET_DEVICES").is_some()
        && let Some(ucp) = closure.and_then(|closure| closure.library("libucp."))
    {
        version = ucx_version(root, &ucp.path);
    }
    Ucx { settings, version }
}

/// The directories in which UCX looks for its file. An earlier one overrules a later one.
fn ucx_directories(launch: &Launch, closure: Option<&Closure>) -> Vec<PathBuf> {
    let mut dirs = vec![launch.cwd.clone()];
    if let Some(chosen) = launch.env.raw("UCX_CONFIG_DIR") {
        dirs.push(launch.cwd.join(chosen));
    }
    if let Some(home) = launch.home() {
        dirs.push(home);
    }
    if let Some(ucs) = closure.and_then(|closure| closure.library("libucs."))
        && let Some(library_dir) = ucs.path.parent()
    {
        dirs.push(library_dir.join("../etc/ucx"));
    }
    dirs.push("/etc/ucx".into());
    dirs
}

/// Parses an INI file in which the last line for a name wins. Sections apply only to certain CPUs and
/// vendors, so what follows the first is left out.
fn parse_ucx(text: &str) -> Vec<(&str, &str)> {
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with('['));
    let mut pairs = assignments(
        lines
            .filter(|line| !line.starts_with(['#', ';']))
            .map(|line| line.split(" ;").next().unwrap_or(line)),
    );
    pairs.reverse();
    pairs
}

/// UCX keeps its version in no symbol and no file name, only in a string.
fn ucx_version(root: &Root, library: &Path) -> Option<(u32, u32)> {
    let constants = noted(elf::open_native(root, library).and_then(|elf| elf.constants()))?;
    constants.strings_with("1.").find_map(|text| {
        match three_numbers(text.trim_start_matches(|c: char| !c.is_ascii_digit()))? {
            [1, minor, _] => Some((1, minor)),
            _ => None,
        }
    })
}
