//! Quick calls for a domain with threads while only one thread is inside.
//!
//! A host's handler without `SA_ONSTACK` puts its frame on the module's stack. That is an escape only if someone else
//! can rewrite the frame, so signals need blocking only then. Likewise the lazy pages can stay shut, and the
//! floating-point state unswapped, only while no other thread needs them.
//!
//! So a domain in which one thread keeps finding itself alone is *biased* to it, and that thread then skips both.
//! Any other must revoke the bias before it runs the module's code or touches its memory:
//!
//! - The owner sets its task's `runs_biased` and then reads the bias, on each way into the module. It clears the flag on
//!   each way out.
//! - The other marks the bias as revoked, and then waits until that flag is clear, pausing the owner's call if need be.
//!
//! The owner has no fence between its two steps. A `membarrier` between the other's stands in for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, compiler_fence};

use sfi_module::Error;
use sfi_os::sync::cancellation;
use sfi_os::watchdog::BETWEEN_WAKES;
use sfi_os::{barrier, watchdog};

use crate::threads::task::Task;

const UNBIASED: usize = 0;
const REVOKED: usize = 1;

/// How many calls a thread makes between its tries for the bias. It doubles at each revocation, which costs several calls' time.
const SHORTEST_INTERVAL: u32 = 16;
const MOST_DOUBLINGS: usize = 8;

/// Who can have the bias. It is even and not zero, so that it can share a word with [`REVOKED`].
#[derive(Clone, Copy, PartialEq)]
pub struct Owner(usize);

impl Owner {
    /// The domain's first thread. Ids of the host's threads are multiples of four.
    pub const FIRST_THREAD: Self = Self(2);
    /// One that the module started, which never gets it.
    pub const NOBODY: Self = Self(usize::MAX - 1);

    pub fn host_thread(id: usize) -> Self {
        Self(id)
    }
}

#[derive(Default)]
pub struct Bias {
    owner: AtomicUsize,
    revocations: AtomicUsize,
    /// The module's own threads, less those that are waiting on a futex.
    awake_threads: AtomicUsize,
}

impl Bias {
    #[inline]
    pub fn is_held_by(&self, owner: Owner) -> bool {
        compiler_fence(SeqCst);
        self.owner.load(Acquire) == owner.0
    }

    /// If this is true, no other thread comes inside until [`Task::stop_running_biased`].
    #[inline]
    pub fn start_running(&self, owner: Owner, task: &Task) -> bool {
        if self.owner.load(Relaxed) != owner.0 {
            return false;
        }
        task.runs_biased.store(true, Relaxed);
        let is_biased = self.is_held_by(owner);
        if !is_biased {
            task.stop_running_biased();
        }
        is_biased
    }

    /// For a thread that has shown that it is inside, so that [`try_take`](Self::try_take) will see it.
    #[inline]
    pub fn revoke(&self, find_running: impl Fn() -> Option<Arc<Task>>) -> Result<(), Error> {
        if self.owner.load(SeqCst) == UNBIASED { Ok(()) } else { self.take_away(&find_running) }
    }

    #[cold]
    fn take_away(&self, find_running: &dyn Fn() -> Option<Arc<Task>>) -> Result<(), Error> {
        let mark = |owner| (owner != UNBIASED).then_some(owner | REVOKED);
        let Ok(owner) = self.owner.fetch_update(SeqCst, SeqCst, mark) else { return Ok(()) };
        if !barrier::on_all_threads() {
            return Err(Error::system("let a second thread into a domain, with membarrier")(
                std::io::Error::last_os_error(),
            ));
        }
        while let Some(task) = find_running() {
            watchdog::rouse(&task.call);
            cancellation::sleep(BETWEEN_WAKES);
        }
        if self.owner.compare_exchange(owner | REVOKED, UNBIASED, SeqCst, Relaxed).is_ok() {
            self.revocations.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// For the owner, while it is not running the module. It needs no barrier, as it knows where it is.
    pub fn give_up(&self, owner: Owner) {
        let clear = |seen| (seen & !REVOKED == owner.0).then_some(UNBIASED);
        if self.owner.fetch_update(SeqCst, SeqCst, clear).is_ok() {
            self.revocations.fetch_add(1, Relaxed);
        }
    }

    pub fn calls_between_tries(&self) -> u32 {
        SHORTEST_INTERVAL << self.revocations.load(Relaxed).min(MOST_DOUBLINGS)
    }

    /// Takes the bias, unless one of the module's threads is awake or `has_company` finds another of the host's.
    ///
    /// Those show themselves and then read the bias. This does the opposite, so one sees the other.
    pub fn try_take(&self, owner: Owner, has_company: impl Fn() -> bool) -> bool {
        let is_alone = || self.awake_threads.load(SeqCst) == 0 && !has_company();
        // The first look spares others a revocation. The barrier only shows that the kernel offers one.
        if is_alone()
            && barrier::on_all_threads()
            && self.owner.compare_exchange(UNBIASED, owner.0, SeqCst, Relaxed).is_ok()
            && !is_alone()
        {
            self.give_up(owner);
        }
        self.is_held_by(owner)
    }

    /// For a new start, when nobody is inside.
    pub fn forget(&self) {
        self.owner.store(UNBIASED, SeqCst);
        self.revocations.store(0, Relaxed);
    }

    /// One of the module's own threads is about to start or go on. It must then revoke the bias.
    pub fn note_waking(&self) {
        self.awake_threads.fetch_add(1, SeqCst);
    }

    /// It has ended, or will touch nothing until it has woken.
    pub fn note_sleeping(&self) {
        self.awake_threads.fetch_sub(1, SeqCst);
    }

    /// For the child of a fork, which lacks those that were about to end.
    pub fn note_no_threads(&self) {
        self.awake_threads.store(0, SeqCst);
    }
}
