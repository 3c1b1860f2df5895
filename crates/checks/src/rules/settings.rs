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

pub fn about(net: &Net, id: Id, level: Level, setting: &Setting, message: String) -> Finding {
    let finding = Finding::new(
        id,
        level,
        setting.owner(net.surroundings.in_container()),
        message,
    );
    finding
        .about(setting.subject())
        .figure("value", &*excerpt(&setting.value))
}

/// By a file that we could not read.
pub fn may_be_overridden(setting: &Setting, all: &Settings) -> bool {
    setting.file.is_some() && !all.unreadable.is_empty()
}

pub fn unreadable(id: Id, stack: Stack, all: &Settings) -> Vec<Fault> {
    let faults = all.unreadable.iter().map(|error| {
        let subject = Subject::Setting(excerpt(&error.path.to_string_lossy()));
        Finding::unknown(id, error)
            .about(subject)
            .concerning(Concern::Setting(stack))
    });
    faults.collect()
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
    pub fn of(Setting { name, value, file }: &Setting) -> Option<Self> {
        let kinds = [
            (Self::Export, name.trim_start().starts_with("export ")),
            (Self::ByteOrderMark, name.starts_with('\u{feff}')),
            (Self::SpacedName, name.trim() != name),
            (Self::CarriageReturn, value.ends_with('\r')),
            (Self::Quotes, value.starts_with(['"', '\''])),
            (Self::Comment, value.contains(" #") && file.is_some()),
            (
                Self::SpacedList,
                LISTS.contains(&name.as_str()) && value.contains([' ', '\t']),
            ),
        ];
        kinds
            .into_iter()
            .find_map(|(slip, applies)| applies.then_some(slip))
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

/// A warning for the first slip of each kind, but for those that a finding in `reported` has as its cause.
pub fn slips(net: &Net, id: Id, stack: Stack, all: &Settings, reported: &[Fault]) -> Vec<Fault> {
    let library = if id == Id::NcclEnv { "NCCL" } else { "UCX" };
    let is_reported = |setting: &Setting| {
        reported.iter().any(|fault| {
            fault.finding.level == Level::Fail && fault.finding.subject == setting.subject()
        })
    };
    let mut seen: Vec<_> = all
        .all()
        .filter(|setting| is_reported(setting))
        .filter_map(Slip::of)
        .collect();
    let mut faults = Vec::new();
    for setting in all.all() {
        if let Some(slip) = Slip::of(setting).filter(|slip| !seen.contains(slip)) {
            seen.push(slip);
            let finding = about(
                net,
                id,
                Level::Warn,
                setting,
                format!("{library} will not read {setting} as it was meant"),
            )
            .cause(slip.to_string())
            .fix("write only NAME=a,b, with no spaces, quotes or comments, and use Unix line ends");
            faults.push(finding.concerning(Concern::Setting(stack)));
        }
    }
    faults
}
