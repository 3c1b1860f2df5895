//! What a call to slurmctld can go wrong with.

use super::api::slurm;
use std::ffi::{CStr, c_int};
use step::controller::CallError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlurmError {
    pub code: c_int,
}

impl SlurmError {
    /// slurmctld has answered with success, and with nothing else.
    pub const EMPTY_ANSWER: Self = Self {
        code: libc::ENODATA,
    };

    /// Call this at once with the result of a call to Slurm, which may have left its error in errno.
    pub fn check(result: c_int) -> Result<(), Self> {
        match result {
            0 => Ok(()),
            1.. => Err(Self { code: result }),
            _ => Err(Self {
                code: nix::Error::last_raw(),
            }),
        }
    }

    /// The same, for a call that has nothing left to do if its job or step has ended.
    pub fn check_unless_over(result: c_int) -> Result<(), Self> {
        match Self::check(result) {
            Err(Self {
                code: slurm::C_ESLURM_INVALID_JOB_ID | slurm::C_ESLURM_ALREADY_DONE,
            }) => Ok(()),
            other => other,
        }
    }

    /// Whether slurmctld was not reached, or has not judged the request.
    pub fn is_no_answer(self) -> bool {
        matches!(
            self.code,
            libc::EAGAIN
                | slurm::C_SLURM_COMMUNICATIONS_CONNECTION_ERROR..=slurm::C_SLURM_COMMUNICATIONS_SHUTDOWN_ERROR
                | slurm::C_SLURMCTLD_COMMUNICATIONS_CONNECTION_ERROR..=slurm::C_SLURMCTLD_COMMUNICATIONS_SHUTDOWN_ERROR
                | slurm::C_ESLURM_IN_STANDBY_MODE
                | slurm::C_SLURM_PROTOCOL_SOCKET_IMPL_TIMEOUT
                | slurm::C_SLURM_PROTOCOL_SOCKET_ZERO_BYTES_SENT
        )
    }
}

impl std::fmt::Display for SlurmError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // SAFETY: it takes any number, and returns a C string that lives for ever.
        let words = unsafe { CStr::from_ptr(slurm::slurm_strerror(self.code)) };
        f.write_str(&words.to_string_lossy())
    }
}

impl std::error::Error for SlurmError {}

impl From<SlurmError> for std::io::Error {
    fn from(error: SlurmError) -> Self {
        Self::other(error)
    }
}

impl From<SlurmError> for CallError {
    fn from(error: SlurmError) -> Self {
        if error.is_no_answer() {
            Self::NoAnswer(error.to_string())
        } else {
            Self::Refused(error.to_string())
        }
    }
}
