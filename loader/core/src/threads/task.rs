//! The part of a domain's thread that its others use.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// The process's id, which is also its first thread's.
pub const FIRST_ID: u32 = 2;

#[derive(Default)]
pub struct Task {
    pub id: u32,
    /// As a canceller's word: it finds the host thread during a call.
    pub call: AtomicUsize,
    /// Signals, as the module sees them.
    pub pending: AtomicU64,
    /// Those that no thread would take when they were sent. All of a domain's tasks share it.
    pub process_pending: Arc<AtomicU64>,
    pub blocked: AtomicU64,
    /// During `sigwait`.
    pub awaited: AtomicU64,
    /// Whether the module started it, so that no host is waiting for it.
    pub is_own: bool,
    /// Whether it may be running the module's code with no guard against other threads.
    pub runs_biased: AtomicBool,
}

impl Task {
    pub fn first() -> Self {
        Self { id: FIRST_ID, ..Self::default() }
    }

    /// The signals for which it should be woken.
    #[inline]
    pub fn takes(&self) -> u64 {
        !self.blocked.load(SeqCst) | self.awaited.load(SeqCst)
    }

    /// The signals that it could handle now, or is waiting for.
    #[inline(always)]
    pub fn due(&self) -> u64 {
        (self.pending.load(SeqCst) | self.process_pending.load(SeqCst)) & self.takes()
    }

    /// For a new thread of the same start of the domain.
    pub fn sibling(&self) -> Self {
        Self { process_pending: self.process_pending.clone(), ..Self::default() }
    }

    /// For each way out of the module.
    #[inline]
    pub fn stop_running_biased(&self) {
        self.runs_biased.store(false, Release);
    }
}
