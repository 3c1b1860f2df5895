//! How long each side waits for the other before a step starts.

use std::time::Duration;

/// Outside `strict`, a node spends no more than this on reaching srun.
pub const SHORT_CONNECT: Duration = Duration::from_millis(100);
/// Outside `strict`, a node waits this long to hear that srun has its findings.
pub const RECEIPT: Duration = Duration::from_secs(1);
/// This is long enough for a lost SYN to be sent again, twice.
pub const LONG_CONNECT: Duration = Duration::from_millis(3500);
/// srun decides when the wait is over. This extra time is only for an srun that has stopped or died.
pub const GRACE: Duration = Duration::from_secs(10);
/// Each round of a ping after the first has this long. A node that takes longer is left out, and is not blamed.
pub const PING_ROUND: Duration = Duration::from_secs(10);

/// How long a node waits for srun's gate.
pub struct Patience {
    pub to_connect: Duration,
    pub for_the_reply: Duration,
}

impl Patience {
    /// `wait_ms` is that of the node's report.
    pub fn of(wait_ms: Option<u64>) -> Self {
        match wait_ms {
            Some(wait) => Self {
                to_connect: LONG_CONNECT,
                for_the_reply: Duration::from_millis(wait) + GRACE,
            },
            None => Self {
                to_connect: SHORT_CONNECT,
                for_the_reply: RECEIPT,
            },
        }
    }
}
