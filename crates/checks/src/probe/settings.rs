//! NCCL's and UCX's settings, from the files that those libraries read and in their order.

use crate::files::{Root, noted};
use crate::workload::loader::Closure;
use crate::workload::settings::{Settings, assignments};
use crate::workload::{Launch, elf};
use serde::{Deserialize, Serialize};
use std::cell::LazyCell;
use std::path::{Path, PathBuf};

const READS_A_CHOSEN_FILE: [u32; 3] = [2, 23, 0];
const OBEYS_HOME: [u32; 3] = [2, 30, 3];
const STRIPS_CARRIAGE_RETURNS: [u32; 3] = [2, 30, 3];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ucx {
    pub settings: Settings,
    /// Read only where a setting depends on it.
    pub version: Option<(u32, u32)>,
}

pub fn read_nccl(root: &Root, launch: &Launch, closure: Option<&Closure>) -> Settings {
    let is_rccl =
        match closure.filter(|closure| closure.links("librccl.") || closure.links("libnccl.")) {
            Some(closure) => closure.links("librccl."),
            None => root.exists("/dev/kfd"),
        };
    let name = if is_rccl { "rccl.conf" } else { "nccl.conf" };
    let version = LazyCell::new(|| nccl_version(root, closure?));
    let is_before = |first: [u32; 3]| version.is_some_and(|version| version < first);
    let chosen = launch
        .env
        .raw("NCCL_CONF_FILE")
        .filter(|path| !path.is_empty() && !is_before(READS_A_CHOSEN_FILE));
    let personal = chosen.map(|path| launch.cwd.join(path)).or_else(|| {
        let listed = listed_home(root)
            .filter(|home| Some(home) != launch.home().as_ref() && is_before(OBEYS_HOME));
        Some(listed.or(launch.home())?.join(format!(".{name}")))
    });
    let read = |parse: fn(&str) -> Vec<(&str, &str)>| {
        let mut settings = Settings::default();
        settings.add_variables(launch, "NCCL_", true);
        for path in personal.iter().chain([&Path::new("/etc").join(name)]) {
            settings.add_file(root, path, parse);
        }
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

/// A user who is not in that file is taken to have the usual HOME.
fn listed_home(root: &Root) -> Option<PathBuf> {
    let (users, uid) = (
        root.read("/etc/passwd").ok()?,
        nix::unistd::getuid().to_string(),
    );
    let line = users
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&uid))?;
    line.split(':').nth(5).map(PathBuf::from)
}

/// NCCL trims and unquotes nothing, and the first line for a name wins.
fn parse_nccl<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<(&'a str, &'a str)> {
    lines
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once('='))
        .collect()
}

fn three_numbers(text: &str) -> Option<[u32; 3]> {
    text.split('.')
        .map(|number| number.parse().ok())
        .collect::<Option<Vec<_>>>()?
        .try_into()
        .ok()
}

/// From the file's name, which a Python wheel shortens, or else from its banner.
pub fn nccl_version(root: &Root, closure: &Closure) -> Option<[u32; 3]> {
    let library = &closure.library("libnccl.")?.path;
    let real = root.resolve(library).ok()?;
    real.to_str()
        .and_then(|path| three_numbers(path.rsplit_once(".so.")?.1))
        .or_else(|| {
            let constants = noted(
                elf::open_native(root, library)
                    .and_then(|elf| elf.constants_around(&["NCCL version "])),
            )?;
            let mut banners = constants.strings_with("NCCL version ");
            banners.find_map(|banner| {
                three_numbers(banner.split_once("NCCL version ")?.1.split('+').next()?)
            })
        })
}

pub fn read_ucx(root: &Root, launch: &Launch, closure: Option<&Closure>) -> Ucx {
    let library = |prefix| closure?.library(prefix);
    let mut settings = Settings::default();
    settings.add_variables(launch, "UCX_", true);
    let beside_library =
        library("libucs.").and_then(|library| Some(library.path.parent()?.join("../etc/ucx")));
    let chosen = launch
        .env
        .raw("UCX_CONFIG_DIR")
        .map(|dir| launch.cwd.join(dir));
    for dir in [
        Some(launch.cwd.clone()),
        chosen,
        launch.home(),
        beside_library,
        Some("/etc/ucx".into()),
    ]
    .into_iter()
    .flatten()
    {
        settings.add_file(root, &dir.join("ucx.conf"), parse_ucx);
    }
    settings.keep_only(|name| name.contains("UCX_"));
    settings.hide_private_values();
    let ucp = library("libucp.").filter(|_| settings.get("UCX_NET_DEVICES").is_some());
    Ucx {
        version: ucp.and_then(|ucp| ucx_version(root, &ucp.path)),
        settings,
    }
}

/// An INI file in which the last line for a name wins. Sections apply only to certain CPUs and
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
