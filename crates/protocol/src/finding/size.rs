//! Amounts of memory, and how they are printed.

use serde::{Deserialize, Serialize};
use std::fmt;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A size that prints as `64 MiB` or `11.2 GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl Bytes {
    /// Returns the size as Slurm's `--mem` takes it, rounded up: `200M` or `64G`.
    pub fn slurm_syntax(self) -> String {
        const MIB_IN_A_GIB: u64 = GIB / MIB;
        let mib = self.0.div_ceil(MIB);
        if mib > 0 && mib.is_multiple_of(MIB_IN_A_GIB) {
            return format!("{}G", mib / MIB_IN_A_GIB);
        }
        format!("{mib}M")
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.checked_ilog(1024).unwrap_or(0);
        let unit = u128::from(1024u64.pow(power));
        let tenths = (u128::from(self.0) * 10 + unit / 2) / unit;
        let name = UNITS[power as usize];
        if tenths % 10 == 0 || tenths >= 1000 {
            write!(f, "{} {name}", (tenths + 5) / 10)
        } else {
            write!(f, "{}.{} {name}", tenths / 10, tenths % 10)
        }
    }
}

/// A limit on memory. Limits are ordered by size, so that `min` gives the tighter of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Limit {
    Bytes(u64),
    Unlimited,
}

impl Limit {
    pub fn bytes(self) -> Option<u64> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::Unlimited => None,
        }
    }

    pub fn from_rlimit(value: u64) -> Self {
        if value == u64::MAX {
            Self::Unlimited
        } else {
            Self::Bytes(value)
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(bytes) => Bytes(*bytes).fmt(f),
            Self::Unlimited => f.write_str("unlimited"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_print_in_the_largest_unit_that_fits() {
        for (bytes, text) in [
            (0, "0 B"),
            (64 * KIB, "64 KiB"),
            (8 * MIB, "8 MiB"),
            (GIB * 112 / 10, "11.2 GiB"),
            (150 * MIB + 300 * KIB, "150 MiB"),
            (u64::MAX, "16 EiB"),
        ] {
            assert_eq!(Bytes(bytes).to_string(), text);
        }
    }

    #[test]
    fn slurm_syntax_never_rounds_down() {
        assert_eq!(Bytes(64 * GIB).slurm_syntax(), "64G");
        assert_eq!(Bytes(GIB + 1).slurm_syntax(), "1025M");
    }
}
