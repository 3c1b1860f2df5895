//! The limits that Slurm copies from the submitting shell, after our hook has run.

use crate::finding::Limit;

pub const VARIABLE: &str = "SLURM_RLIMIT_MEMLOCK";

/// The soft limit that slurmstepd will set for this value of `SLURM_RLIMIT_…`, if it sets one.
pub fn copied_limit(variable: &str, hard: Limit) -> Option<Limit> {
    let (by_user, number) = variable
        .strip_prefix('U')
        .map_or((false, variable), |number| (true, number));
    let wanted = Limit::from_rlimit(number.parse().ok()?);
    (!by_user || wanted <= hard).then_some(wanted.min(hard))
}
