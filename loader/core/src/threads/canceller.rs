//! Ending a call from another thread.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use sfi_os::watchdog;

use crate::threads::group::ThreadGroup;

/// Ends a domain's call from another thread. In a domain with threads, that stops them all.
#[derive(Clone, Debug)]
pub struct Canceller {
    /// During a call, the address of its thread's watch, perhaps with `CANCELLED`. Otherwise zero.
    call: Arc<AtomicUsize>,
    /// Each of these has such a word of its own.
    threads: Weak<ThreadGroup>,
}

impl Canceller {
    pub(crate) fn new(threads: Option<&Arc<ThreadGroup>>) -> Self {
        Self { call: Arc::default(), threads: threads.map(Arc::downgrade).unwrap_or_default() }
    }

    pub(crate) fn word(&self) -> *const AtomicUsize {
        Arc::as_ptr(&self.call)
    }

    /// Asks for the call in progress to end, and says whether there was one. It does not wait.
    pub fn cancel(&self) -> bool {
        self.threads.upgrade().map_or_else(|| watchdog::cancel(&self.call, true), |threads| threads.cancel())
    }

    /// Only brings the call of a module without threads to a checkpoint, and says whether there was one.
    #[doc(hidden)]
    pub fn rouse(&self) -> bool {
        watchdog::rouse(&self.call)
    }
}
