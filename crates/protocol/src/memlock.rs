//! The limits that Slurm copies from the submitting shell, after our hook has run.

use crate::finding::Limit;

pub const VARIABLE: &str = "SLURM_RLIMIT_MEMLOCK";

/// Returns the soft limit that slurmstepd will set for this value of `SLURM_RLIMIT_…`, if it sets one.
pub fn copied_limit(variable: &str, hard: Limit) -> Option<Limit> {
    // A `U` in front says that the user has asked for the limit to be copied.
    let is_by_user = variable.starts_with('U');
    let number = variable.strip_prefix('U').unwrap_or(variable);
    let wanted = Limit::from_rlimit(number.parse().ok()?);
    if is_by_user && wanted > hard {
        return None;
    }
    Some(wanted.min(hard))
}
