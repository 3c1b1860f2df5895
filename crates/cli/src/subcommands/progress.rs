//! Shows on a terminal that a long wait is not a hang.

use super::common::note;
use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

const TICK: Duration = Duration::from_secs(1);

/// Does `work`. Once that has taken a second, a line says `what` it is doing, and for how long.
pub fn showing<T>(what: &str, work: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() {
        return work();
    }
    let (is_working, has_ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let show = move || {
            let mut line = String::new();
            let mut seconds = 0;
            while has_ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                seconds += 1;
                line = format!("{what} ({seconds} s)");
                note(&format!("\r{line}"));
            }
            if !line.is_empty() {
                note(&format!("\r{}\r", " ".repeat(line.len())));
            }
        };
        // Without a thread, the work is still done.
        let _ = std::thread::Builder::new().spawn_scoped(scope, show);
        let result = work();
        drop(is_working);
        result
    })
}
