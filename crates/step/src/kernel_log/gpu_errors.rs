//! The lines in which NVIDIA's and AMD's drivers report a fault of a GPU.

use crate::prelude::*;
use protocol::finding::{Audience, Finding, Id, Level, Owner, Subject};

const LONGEST_ADDRESS: usize = 20;

/// Whose fault an error of a GPU is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blame {
    Program,
    Node,
    Either,
}

/// One error that a driver has logged.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuError {
    /// The GPU's PCI address, as in `0000:3b:00.0`.
    pub address: String,
    /// NVIDIA's number for the error. AMD's errors have none.
    pub xid: Option<u32>,
    pub meaning: &'static str,
    pub blame: Blame,
    pub pid: Option<i32>,
    /// It is about one MIG slice, which may be another job's.
    pub is_of_a_slice: bool,
}

/// Returns the finding for an error of the GPU that the user knows as `device`.
pub fn describe(error: &GpuError, device: &str, node: &str) -> Finding {
    let code = match error.xid {
        Some(xid) => format!("Xid {xid}"),
        None => "a fault".into(),
    };
    let message = format!(
        "the driver reports {code} for {device} ({}): {}",
        error.address, error.meaning
    );
    let mut finding = Finding::fail(Id::GpuError, Owner::Job, message);
    let cause = match error.blame {
        Blame::Program => "this points to the program, and not to the node",
        Blame::Node => {
            finding.owner = Owner::Node;
            "this points to the node, and not to the program"
        }
        Blame::Either => {
            finding.level = Level::Warn;
            "this can come from the program or from the node"
        }
    };
    if let Some(xid) = error.xid {
        finding.add_figure("xid", xid);
    }
    finding
        .figure("gpu", error.address.as_str())
        .cause(cause)
        .fix(fix(error, node))
        .audience(Audience::Everyone)
        .about(Subject::aspect(error.meaning))
}

fn fix(error: &GpuError, node: &str) -> String {
    match error.blame {
        Blame::Program if error.xid.is_some() => "run it under compute-sanitizer".into(),
        Blame::Program => "run it under rocgdb".into(),
        Blame::Node => format!("run the job again with --exclude={node}, and tell the admins"),
        Blame::Either => "if it happens only on this node, tell the admins".into(),
    }
}

/// Reads the text of a record, if it is about an error of a GPU that matters.
pub fn parse(text: &str) -> Option<GpuError> {
    match text.strip_prefix("NVRM: Xid (PCI:") {
        Some(rest) => nvidia(rest),
        None => amd(text.strip_prefix("amdgpu ")?),
    }
}

/// This check is strict, since an address becomes part of a path.
fn is_address(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_hexdigit() || c == ':' || c == '.';
    text.len() <= LONGEST_ADDRESS && text.matches(':').count() == 2 && text.chars().all(is_allowed)
}

fn number_at_start(text: &str) -> Option<u32> {
    let digits = text.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok()
}

fn nvidia(text: &str) -> Option<GpuError> {
    let (place, rest) = text.split_once("): ")?;
    let address = place.split(' ').next()?;
    if !is_address(address) {
        return None;
    }
    let xid = number_at_start(rest)?;
    let (blame, meaning) = meaning_of_xid(xid, rest)?;
    let address = if address.contains('.') {
        address.into()
    } else {
        format!("{address}.0")
    };
    Some(GpuError {
        address,
        xid: Some(xid),
        meaning,
        blame,
        pid: pid_in(rest),
        is_of_a_slice: place.contains("GPU-I"),
    })
}

fn pid_in(text: &str) -> Option<i32> {
    let (_, value) = text.split_once(", pid=")?;
    let pid = number_at_start(value.trim_start_matches('\''))?;
    pid.try_into().ok()
}

/// The meanings follow the names in nverror.h of NVIDIA's open kernel modules.
fn meaning_of_xid(xid: u32, rest: &str) -> Option<(Blame, &'static str)> {
    let blame_and_meaning = match xid {
        13 => (
            Blame::Program,
            "an exception in a GPU kernel, such as an index out of range",
        ),
        31 => (Blame::Program, "an access to an invalid address"),
        48 | 94 | 95 | 140 | 171 | 172 => {
            (Blame::Node, "a memory error that ECC could not correct")
        }
        62 | 169 => (Blame::Node, "an internal controller has halted"),
        64 | 157 | 161 => (
            Blame::Node,
            "a bad part of the GPU could not be taken out of use",
        ),
        // These links say themselves whether they have recovered.
        144..=150 if rest.contains(" Nonfatal ") => return None,
        144..=150 if rest.contains(" Fatal ") => (Blame::Node, "a fatal NVLink error"),
        74 | 136 => (Blame::Node, "an NVLink error"),
        79 => (Blame::Node, "the GPU has fallen off the bus"),
        110 | 143 => (Blame::Node, "the GPU's firmware has failed"),
        119 | 120 => (Blame::Node, "the GPU's system processor (GSP) has failed"),
        158 | 167 => (Blame::Node, "the GPU has stopped answering"),
        173 => (
            Blame::Node,
            "the link between the CPU and the GPU has failed",
        ),
        // These only follow another error, were corrected, or are notices.
        43 | 45 | 63 | 92 | 93 | 121 | 154 | 156 | 160 | 162..=165 | 174 | 176 => return None,
        _ => (Blame::Either, "see NVIDIA's list of Xid errors"),
    };
    Some(blame_and_meaning)
}

fn amd(text: &str) -> Option<GpuError> {
    let (address, rest) = text.split_once(": ")?;
    if !is_address(address) {
        return None;
    }
    let rest = rest.strip_prefix("amdgpu: ").unwrap_or(rest);
    // Only the start counts, since a process's name may follow.
    let start = rest.split(" (").next().unwrap_or_default();
    let (blame, meaning) = meaning_of_amd_error(start)?;
    Some(GpuError {
        address: address.into(),
        xid: None,
        meaning,
        blame,
        pid: None,
        is_of_a_slice: false,
    })
}

fn meaning_of_amd_error(text: &str) -> Option<(Blame, &'static str)> {
    if text.starts_with('[') && text.ends_with(" page fault") {
        return Some((Blame::Program, "a page fault, from an invalid address"));
    }
    if text.starts_with("GPU reset") && text.contains("failed") {
        return Some((Blame::Node, "a reset has failed"));
    }
    if text.starts_with("device lost from bus") {
        return Some((Blame::Node, "the GPU has fallen off the bus"));
    }
    if is_uncorrectable(text) {
        return Some((Blame::Node, "a hardware error that could not be corrected"));
    }
    None
}

fn is_uncorrectable(text: &str) -> bool {
    let Some((before, _)) = text.split_once("uncorrectable hardware error") else {
        return false;
    };
    let count = before
        .split_whitespace()
        .rev()
        .find_map(|word| word.parse::<u64>().ok());
    // The driver also reports that there were none.
    count != Some(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_drivers_forms_are_read() {
        use Blame::{Either, Node, Program};
        for (text, expected) in [
            (
                "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.",
                Some((Node, None)),
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 31, pid=4242, name=python, Ch 00000008, intr 00000000. MMU Fault",
                Some((Program, Some(4242))),
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 13, Graphics SM Warp Exception on (GPC 0, TPC 0)",
                Some((Program, None)),
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00 GPU-I:03 GPU-CI:00): 109, pid=7, name=a",
                Some((Either, Some(7))),
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 45, pid=4242, name=python, Ch 00000010",
                None,
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 140, An uncorrectable ECC error detected",
                Some((Node, None)),
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 143, Error status 0x65 while polling",
                Some((Node, None)),
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 158, timeout error waiting",
                Some((Node, None)),
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 119, Timeout after 6s of waiting for RPC",
                Some((Node, None)),
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 171, uncorrectable DRAM error",
                Some((Node, None)),
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 172, uncorrectable SRAM error",
                Some((Node, None)),
            ),
            ("NVRM: Xid (PCI:0000:3b:00): 173, C2C", Some((Node, None))),
            (
                "NVRM: Xid (PCI:0000:3b:00): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 00",
                Some((Node, None)),
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 145, RLW_RXPIPE Nonfatal XC0 i0 Link 00",
                None,
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 176, PCIe correctable error",
                None,
            ),
            (
                "amdgpu 0000:3b:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:1 pasid:32770, for process a pid 9)",
                Some((Program, None)),
            ),
            (
                "amdgpu 0000:3b:00.0: [gfxhub] page fault (src_id:0 ring:24 vmid:4 pasid:10)",
                Some((Program, None)),
            ),
            (
                "amdgpu 0000:3b:00.0: amdgpu: GPU reset(1) failed",
                Some((Node, None)),
            ),
            (
                "amdgpu 0000:3b:00.0: amdgpu: device lost from bus!",
                Some((Node, None)),
            ),
            (
                "amdgpu 0000:3b:00.0: amdgpu: socket: 2, die: 0, 1 new uncorrectable hardware errors detected in umc block",
                Some((Node, None)),
            ),
            (
                "amdgpu 0000:3b:00.0: amdgpu: 0 uncorrectable hardware errors detected in total",
                None,
            ),
            ("amdgpu 0000:3b:00.0: amdgpu: GPU reset(1) succeeded!", None),
            (
                "NVRM: Xid (PCI:[77]: segfault at 0 ip 1 sp 2 error 4 in 0:0:0): 79[1+2]",
                None,
            ),
            ("amdgpu ../../x:y:z: amdgpu: device lost from bus!", None),
        ] {
            let error = parse(text).inspect(|error| assert_eq!(error.address, "0000:3b:00.0"));
            assert_eq!(
                error.map(|error| (error.blame, error.pid)),
                expected,
                "{text}"
            );
        }
    }
}
