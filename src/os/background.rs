//! Work that may block for ever, in a thread of its own.
//!
//! The channels of `std` would do, but would add 25 KiB to the plugin.

use nix::sys::signal::{SigSet, SigmaskHow};
use std::any::Any;
use std::io;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

const STACK_SIZE: usize = 1 << 20;

/// Starts a thread that never takes a signal meant for the program that loaded us.
pub fn spawn_masked(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // With a box, the code that starts a thread is compiled only once.
    spawn_boxed(name, Box::new(body))
}

fn spawn_boxed(name: &str, body: Box<dyn FnOnce() + Send>) -> io::Result<()> {
    let previous = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let builder = thread::Builder::new().name(name.into());
    let spawned = builder.stack_size(STACK_SIZE).spawn(body);
    previous.thread_set_mask()?;
    spawned.map(drop)
}

/// A thread whose work returns a `T`.
pub struct Background<T> {
    shared: Arc<Shared>,
    result: PhantomData<T>,
}

impl<T: Send + 'static> Background<T> {
    /// `afterwards` runs in the thread, once the result can be taken.
    pub fn start(
        name: &str,
        work: impl FnOnce() -> T + Send + 'static,
        afterwards: fn(),
    ) -> io::Result<Self> {
        let work = Box::new(move || Box::new(work()) as AnyResult);
        Ok(Self {
            shared: Shared::start(name, work, afterwards)?,
            result: PhantomData,
        })
    }

    /// Returns `None` if the work is not done within `timeout`. The result can be taken only once.
    pub fn take_within(&self, timeout: Duration) -> Option<io::Result<T>> {
        match self.shared.take_within(timeout)? {
            Ok(result) => Some(Ok(*result.downcast().ok()?)),
            Err(error) => Some(Err(error)),
        }
    }
}

/// With this, the code that runs work and waits for it is compiled once, and not for each type of result.
type AnyResult = Box<dyn Any + Send>;

struct Shared {
    /// It is `None` while the work goes on.
    result: Mutex<Option<io::Result<AnyResult>>>,
    is_done: Condvar,
}

impl Shared {
    fn start(
        name: &str,
        work: Box<dyn FnOnce() -> AnyResult + Send>,
        afterwards: fn(),
    ) -> io::Result<Arc<Self>> {
        let own = Arc::new(Self {
            result: Mutex::new(None),
            is_done: Condvar::new(),
        });
        let shared = Arc::clone(&own);
        spawn_masked(name, move || {
            let result = catch_unwind(AssertUnwindSafe(work));
            let result = result.map_err(|_| io::Error::other("its thread has panicked"));
            *shared.result.lock().unwrap_or_else(PoisonError::into_inner) = Some(result);
            shared.is_done.notify_all();
            afterwards();
        })?;
        Ok(own)
    }

    fn take_within(&self, timeout: Duration) -> Option<io::Result<AnyResult>> {
        let result = self.result.lock().unwrap_or_else(PoisonError::into_inner);
        let is_done = &self.is_done;
        let waited = is_done.wait_timeout_while(result, timeout, |result| result.is_none());
        let (mut result, _) = waited.unwrap_or_else(PoisonError::into_inner);
        result.take()
    }
}

/// The work is left behind in its thread if it takes longer than `timeout`.
pub fn with_timeout<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let call = Background::start("preflight-call", work, || {})?;
    call.take_within(timeout).ok_or(io::ErrorKind::TimedOut)?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_blocks_is_left_behind_and_a_panic_is_an_error() {
        let (release, blocked) = std::sync::mpsc::channel();
        let work = Background::start("test", move || blocked.recv().unwrap(), || {}).unwrap();
        assert!(work.take_within(Duration::ZERO).is_none());
        release.send(7).unwrap();
        assert_eq!(work.take_within(Duration::MAX).unwrap().unwrap(), 7);
        assert!(with_timeout(Duration::MAX, || panic!("on purpose")).is_err());
    }
}
