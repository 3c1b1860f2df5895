//! The lines in which NVIDIA's and AMD's drivers report a fault of a GPU.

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
        && text.chars().all(|c| c.is_ascii_hexdigit() || ":.".contains(c))
}

fn number_at_start(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn nvidia(text: &str) -> Option<GpuError> {
    let (place, rest) = text.split_once("): ")?;
    let address = place.split(' ').next().filter(|address| is_address(address))?;
    let xid = number_at_start(rest)?;
    let (blame, meaning) = match xid {
        13 => (Blame::Program, "an exception in a GPU kernel, such as an index out of range"),
        31 => (Blame::Program, "an access to an invalid address"),
        48 | 94 | 95 => (Blame::Node, "a memory error that ECC could not correct"),
        62 => (Blame::Node, "an internal controller has halted"),
        64 => (Blame::Node, "a bad memory row could not be replaced"),
        74 => (Blame::Node, "an NVLink error"),
        79 => (Blame::Node, "the GPU has fallen off the bus"),
        119 | 120 => (Blame::Node, "the GPU's system processor (GSP) has failed"),
        // These only follow another error, or need no action.
        43 | 45 | 63 | 92 | 154 => return None,
        _ => (Blame::Either, "see NVIDIA's list of Xid errors"),
    };
    let pid = rest
        .split_once(", pid=")
        .and_then(|(_, pid)| number_at_start(pid.trim_start_matches('\''))?.try_into().ok());
    let address = if address.contains('.') { address.into() } else { format!("{address}.0") };
    Some(GpuError { address, xid: Some(xid), meaning, blame, pid, is_of_a_slice: place.contains("GPU-I") })
}

fn amd(text: &str) -> Option<GpuError> {
    let (address, rest) = text.split_once(": ").filter(|(address, _)| is_address(address))?;
    let rest = rest.strip_prefix("amdgpu: ").unwrap_or(rest);
    // Only the start counts, since a process's name may follow.
    let (blame, meaning) = match rest.split(" (").next().unwrap_or_default() {
        start if start.starts_with('[') && start.ends_with(" page fault") => {
            (Blame::Program, "a page fault, from an invalid address")
        }
        start if start.starts_with("GPU reset") && start.contains("failed") => {
            (Blame::Node, "a reset has failed")
        }
        start if start.starts_with("device lost from bus") => (Blame::Node, "the GPU has fallen off the bus"),
        start if is_uncorrectable(start) => (Blame::Node, "a hardware error that could not be corrected"),
        _ => return None,
    };
    Some(GpuError { address: address.into(), xid: None, meaning, blame, pid: None, is_of_a_slice: false })
}

/// The driver also reports that there were none.
fn is_uncorrectable(text: &str) -> bool {
    let Some((before, _)) = text.split_once("uncorrectable hardware error") else { return false };
    before.split_whitespace().rev().find_map(|word| word.parse::<u64>().ok()) != Some(0)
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
            ("NVRM: Xid (PCI:0000:3b:00 GPU-I:03 GPU-CI:00): 109, pid=7, name=a", Some((Either, Some(7)))),
            ("NVRM: Xid (PCI:0000:3b:00): 45, pid=4242, name=python, Ch 00000010", None),
            (
                "amdgpu 0000:3b:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:1 pasid:32770, for process a pid 9)",
                Some((Program, None)),
            ),
            (
                "amdgpu 0000:3b:00.0: [gfxhub] page fault (src_id:0 ring:24 vmid:4 pasid:10)",
                Some((Program, None)),
            ),
            ("amdgpu 0000:3b:00.0: amdgpu: GPU reset(1) failed", Some((Node, None))),
            ("amdgpu 0000:3b:00.0: amdgpu: device lost from bus!", Some((Node, None))),
            (
                "amdgpu 0000:3b:00.0: amdgpu: socket: 2, die: 0, 1 new uncorrectable hardware errors detected in umc block",
                Some((Node, None)),
            ),
            ("amdgpu 0000:3b:00.0: amdgpu: 0 uncorrectable hardware errors detected in total", None),
            ("amdgpu 0000:3b:00.0: amdgpu: GPU reset(1) succeeded!", None),
            ("NVRM: Xid (PCI:[77]: segfault at 0 ip 1 sp 2 error 4 in 0:0:0): 79[1+2]", None),
            ("amdgpu ../../x:y:z: amdgpu: device lost from bus!", None),
        ] {
            let error = parse(text).inspect(|error| assert_eq!(error.address, "0000:3b:00.0"));
            assert_eq!(error.map(|error| (error.blame, error.pid)), expected, "{text}");
        }
    }
}
