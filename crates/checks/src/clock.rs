//! The time of day, in this machine's zone.

/// Formats seconds since 1970 as in `14:02:10`.
pub fn time_of_day(seconds: u64) -> String {
    // SAFETY: tm holds only numbers and a pointer that may be null.
    let mut local: libc::tm = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are valid for the call.
    unsafe { libc::localtime_r(&(seconds as libc::time_t), &mut local) };
    format!(
        "{:02}:{:02}:{:02}",
        local.tm_hour, local.tm_min, local.tm_sec
    )
}
