//! The lines in which NVIDIA's and AMD's drivers report a fault of a GPU.

use crate::prelude::*;
use protocol::finding::{Audience, Finding, Id, Level, Owner, Subject};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blame {
    Program,
    Node,
    Either,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GpuError {
    /// As in `0000:3b:00.0`.
    pub address: String,
    /// `None` for AMD's.
    pub xid: Option<u32>,
    pub meaning: &'static str,
    pub blame: Blame,
    pub pid: Option<i32>,
    /// It is about one MIG slice, which may be another job's.
    pub is_of_a_slice: bool,
}

pub fn describe(error: &GpuError, device: &str, node: &str) -> Finding {
    let code = error
        .xid
        .map_or("a fault".into(), |xid| format!("Xid {xid}"));
    let message = format!(
        "the driver reports {code} for {device} ({}): {}",
        error.address, error.meaning
    );
    let (level, owner, cause, fix) = match error.blame {
        Blame::Program => (
            Level::Fail,
            Owner::Job,
            "this points to the program, and not to the node",
            if error.xid.is_some() {
                "run it under compute-sanitizer"
            } else {
                "run it under rocgdb"
            }
            .into(),
        ),
        Blame::Node => (
            Level::Fail,
            Owner::Node,
            "this points to the node, and not to the program",
            format!("run the job again with --exclude={node}, and tell the admins"),
        ),
        Blame::Either => (
            Level::Warn,
            Owner::Job,
            "this can come from the program or from the node",
            "if it happens only on this node, tell the admins".into(),
        ),
    };
    let mut finding = Finding::new(Id::GpuError, level, owner, message)
        .cause(cause)
        .fix(fix)
        .audience(Audience::Everyone);
    error
        .xid
        .iter()
        .for_each(|xid| finding.add_figure("xid", *xid));
    finding
        .figure("gpu", &*error.address)
        .about(Subject::aspect(error.meaning))
}

pub fn parse(text: &str) -> Option<GpuError> {
    match text.strip_prefix("NVRM: Xid (PCI:") {
        Some(rest) => nvidia(rest),
        None => amd(text.strip_prefix("amdgpu ")?),
    }
}

/// It becomes part of a path.
fn is_address(text: &str) -> bool {
    text.len() <= 20
        && text.matches(':').count() == 2
        && text
            .chars()
            .all(|c| c.is_ascii_hexdigit() || ":.".contains(c))
}

fn number_at_start(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

fn nvidia(text: &str) -> Option<GpuError> {
    let (place, rest) = text.split_once("): ")?;
    let address = place
        .split(' ')
        .next()
        .filter(|address| is_address(address))?;
    let xid = number_at_start(rest)?;
    // As nverror.h of NVIDIA's open kernel modules names them.
    let (blame, meaning) = match xid {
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
    let pid = rest.split_once(", pid=").and_then(|(_, pid)| {
        number_at_start(pid.trim_start_matches('\''))?
            .try_into()
            .ok()
    });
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
        pid,
        is_of_a_slice: place.contains("GPU-I"),
    })
}

fn amd(text: &str) -> Option<GpuError> {
    let (address, rest) = text
        .split_once(": ")
        .filter(|(address, _)| is_address(address))?;
    let rest = rest.strip_prefix("amdgpu: ").unwrap_or(rest);
    // Only the start counts, since a process's name may follow.
    let (blame, meaning) = match rest.split(" (").next().unwrap_or_default() {
        start if start.starts_with('[') && start.ends_with(" page fault") => {
            (Blame::Program, "a page fault, from an invalid address")
        }
        start if start.starts_with("GPU reset") && start.contains("failed") => {
            (Blame::Node, "a reset has failed")
        }
        start if start.starts_with("device lost from bus") => {
            (Blame::Node, "the GPU has fallen off the bus")
        }
        start if is_uncorrectable(start) => {
            (Blame::Node, "a hardware error that could not be corrected")
        }
        _ => return None,
    };
    Some(GpuError {
        address: address.into(),
        xid: None,
        meaning,
        blame,
        pid: None,
        is_of_a_slice: false,
    })
}

/// The driver also reports that there were none.
fn is_uncorrectable(text: &str) -> bool {
    let Some((before, _)) = text.split_once("uncorrectable hardware error") else {
        return false;
    };
    before
        .split_whitespace()
        .rev()
        .find_map(|word| word.parse::<u64>().ok())
        != Some(0)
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
