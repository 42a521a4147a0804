//! A crossing for hosts with no borrow checker, whose wrappers use the domain and the crossing in turn.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::host::thread::Thread;
use crate::shared::Loan;
use crate::{Crossing, Error, SharedDomain};

/// A thread takes this many serial numbers at a time.
const BATCH: u64 = 1 << 20;

/// Stands for a [`Crossing`] until its wrapper returns. It may be kept, but is then of no use.
#[derive(Clone, Copy)]
pub struct LentCrossing {
    /// No other in the process has had it.
    serial: u64,
    crossing: usize,
    loan: usize,
}

struct Serials {
    last: Cell<u64>,
    /// That of the innermost `lend` that is running, or zero.
    live: Cell<u64>,
}

thread_local! {
    static SERIALS: Serials = const { Serials { last: Cell::new(0), live: Cell::new(0) } };
}

/// Acts when it is dropped, even by a panic.
struct Finally<F: Fn()>(F);

impl<F: Fn()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Serials {
    fn next(&self) -> u64 {
        static TAKEN: AtomicU64 = AtomicU64::new(0);
        let last = self.last.get();
        self.last.set(if last.is_multiple_of(BATCH) { TAKEN.fetch_add(BATCH, Relaxed) } else { last } + 1);
        self.last.get()
    }
}

impl Crossing<'_> {
    /// Lets `body` [enter](SharedDomain::enter) the calling domain, and use this crossing when it has not.
    #[inline]
    pub fn lend<T>(&mut self, body: impl FnOnce(LentCrossing) -> T) -> T {
        let crossing = std::ptr::from_mut(self);
        // SAFETY: it is `self`.
        let guest = unsafe { (*crossing).guest() };
        SERIALS.with(|serials| {
            let serial = serials.next();
            let outer = serials.live.replace(serial);
            let _ends = Finally(|| serials.live.set(outer));
            SharedDomain::lend(guest, || {
                let loan = Thread::current().loan.get().addr();
                body(LentCrossing { serial, crossing: crossing.expose_provenance(), loan })
            })
        })
    }
}

impl LentCrossing {
    /// One that is of no use from the start.
    pub const ENDED: Self = Self { serial: 0, crossing: 0, loan: 0 };

    /// It fails on another thread, in a nested call, and once the wrapper has returned.
    pub fn with<T>(&self, body: impl FnOnce(&mut Crossing) -> Result<T, Error>) -> Result<T, Error> {
        // SAFETY: a loan is listed only while it lives.
        let innermost = unsafe { Thread::current().loan.get().as_ref() };
        let is_live = SERIALS.with(|serials| serials.live.get() == self.serial);
        let is_ours = |loan: &&Loan| is_live && std::ptr::from_ref(*loan).addr() == self.loan;
        let Some(loan) = innermost.filter(is_ours).filter(|loan| loan.taken.load(Relaxed) == 0) else {
            return Err(Error::invalid("a crossing can be used only by its own wrapper, until that returns"));
        };
        loan.taken.store(1, Relaxed);
        let _returns = Finally(|| loan.taken.store(0, Relaxed));
        // SAFETY: `lend` is still running on this thread, and the loan keeps out every other user of
        // the crossing and its domain.
        body(unsafe { &mut *std::ptr::with_exposed_provenance_mut(self.crossing) })
    }
}
