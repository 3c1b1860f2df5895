//! What all findings about a setting share, and slips of the pen that NCCL and UCX take literally.

use super::case::{Concern, Concerning, Fault, Net};
use crate::workload::Stack;
use crate::workload::settings::{Setting, Settings};
use protocol::finding::text::excerpt;
use protocol::finding::{Finding, Id, Level, Subject};
use std::fmt;

const LISTS: [&str; 4] = [
    "NCCL_IB_HCA",
    "NCCL_SOCKET_IFNAME",
    "UCX_NET_DEVICES",
    "UCX_TLS",
];

/// Makes a finding about a setting, which belongs to whoever has set it.
pub fn about(net: &Net, id: Id, level: Level, setting: &Setting, message: String) -> Finding {
    let owner = setting.owner(net.surroundings.in_container());
    Finding::new(id, level, owner, message)
        .about(setting.subject())
        .figure("value", &*excerpt(&setting.value))
}

/// A setting from a file may be overridden by another file that we could not read.
pub fn may_be_overridden(setting: &Setting, all: &Settings) -> bool {
    setting.file.is_some() && !all.unreadable.is_empty()
}

/// Reports each file of settings that could not be read.
pub fn unreadable(id: Id, stack: Stack, all: &Settings) -> Vec<Fault> {
    let mut faults = Vec::new();
    for error in &all.unreadable {
        let subject = Subject::Setting(excerpt(&error.path.to_string_lossy()));
        let finding = Finding::unknown(id, error).about(subject);
        faults.push(finding.concerning(Concern::Setting(stack)));
    }
    faults
}

/// Why the library will not read a setting as its writer meant it.
#[derive(Clone, Copy, PartialEq)]
pub enum Slip {
    Export,
    ByteOrderMark,
    SpacedName,
    CarriageReturn,
    Quotes,
    Comment,
    SpacedList,
}

impl Slip {
    /// Finds the first slip in a setting.
    pub fn of(setting: &Setting) -> Option<Self> {
        let Setting { name, value, file } = setting;
        if name.trim_start().starts_with("export ") {
            return Some(Self::Export);
        }
        if name.starts_with('\u{feff}') {
            return Some(Self::ByteOrderMark);
        }
        if name.trim() != name {
            return Some(Self::SpacedName);
        }
        if value.ends_with('\r') {
            return Some(Self::CarriageReturn);
        }
        if value.starts_with(['"', '\'']) {
            return Some(Self::Quotes);
        }
        if value.contains(" #") && file.is_some() {
            return Some(Self::Comment);
        }
        if LISTS.contains(&name.as_str()) && value.contains([' ', '\t']) {
            return Some(Self::SpacedList);
        }
        None
    }
}

impl fmt::Display for Slip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Export => "this file is not a shell script: `export` becomes part of the name, so the setting is ignored",
            Self::ByteOrderMark => "the file starts with a byte-order mark, which becomes part of the name",
            Self::SpacedName => "spaces around the name become part of it, so it is ignored",
            Self::CarriageReturn => {
                "the line ends in CRLF, and the carriage return becomes part of the value"
            }
            Self::Quotes => "the quotes become part of the value",
            Self::Comment => "a comment after the value becomes part of the value",
            Self::SpacedList => "a space becomes part of the name beside it, which then matches nothing",
        })
    }
}

/// Warns of the first slip of each kind, unless a finding in `reported` has such a slip as its
/// cause.
pub fn slips(net: &Net, id: Id, stack: Stack, all: &Settings, reported: &[Fault]) -> Vec<Fault> {
    let library = if id == Id::NcclEnv { "NCCL" } else { "UCX" };
    let mut seen = Vec::new();
    for setting in all.all() {
        if has_failed(setting, reported) {
            seen.extend(Slip::of(setting));
        }
    }
    let mut faults = Vec::new();
    for setting in all.all() {
        let Some(slip) = Slip::of(setting) else {
            continue;
        };
        if seen.contains(&slip) {
            continue;
        }
        seen.push(slip);
        let message = format!("{library} will not read {setting} as it was meant");
        let finding = about(net, id, Level::Warn, setting, message)
            .cause(slip.to_string())
            .fix("write only NAME=a,b, with no spaces, quotes or comments, and use Unix line ends");
        faults.push(finding.concerning(Concern::Setting(stack)));
    }
    faults
}

fn has_failed(setting: &Setting, reported: &[Fault]) -> bool {
    reported.iter().any(|fault| {
        fault.finding.level == Level::Fail && fault.finding.subject == setting.subject()
    })
}
