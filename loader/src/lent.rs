//! A crossing for hosts with no borrow checker, whose wrappers use the domain and the crossing in turn.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use sfi_verifier::escape;

use crate::host::thread::Thread;
use crate::shared::Loan;
use crate::{Crossing, Entries, Error, SharedDomain, Syscall};

/// Linux's x86-64 numbers end here.
const SYSCALL_COUNT: u64 = 512;

/// Stands for a [`Crossing`] until its wrapper returns. It may be kept, but is then of no use.
#[derive(Clone)]
pub struct LentCrossing(Arc<Lent>);

struct Lent {
    crossing: usize,
    /// The address of the domain's loan, while that lasts. Otherwise zero.
    loan: AtomicUsize,
}

/// Zeroes a word when it is dropped, even by a panic.
struct Clears<'a>(&'a AtomicUsize);

impl Drop for Clears<'_> {
    fn drop(&mut self) {
        self.0.store(0, Relaxed);
    }
}

impl Crossing<'_> {
    /// Lets `body` [enter](SharedDomain::enter) the calling domain, and use this crossing when it has not.
    pub fn lend<T>(&mut self, body: impl FnOnce(&LentCrossing) -> T) -> T {
        let crossing = std::ptr::from_mut(self);
        // SAFETY: it is `self`.
        SharedDomain::lend(unsafe { (*crossing).guest() }, || {
            let loan = AtomicUsize::new(Thread::current().loan.get().addr());
            let lent = LentCrossing(Arc::new(Lent { crossing: crossing.expose_provenance(), loan }));
            let _ends = Clears(&lent.0.loan);
            body(&lent)
        })
    }
}

impl LentCrossing {
    /// It fails on another thread, in a nested call, and once the wrapper has returned.
    pub fn with<T>(&self, body: impl FnOnce(&mut Crossing) -> Result<T, Error>) -> Result<T, Error> {
        // SAFETY: a loan is listed only while it lives.
        let innermost = unsafe { Thread::current().loan.get().as_ref() };
        let is_ours = |loan: &&Loan| std::ptr::from_ref(*loan).addr() == self.0.loan.load(Relaxed);
        let Some(loan) = innermost.filter(is_ours).filter(|loan| loan.taken.load(Relaxed) == 0) else {
            return Err(Error::invalid("a crossing can be used only by its own wrapper, until that returns"));
        };
        loan.taken.store(1, Relaxed);
        let _returns = Clears(&loan.taken);
        // SAFETY: `lend` is still running on this thread, and the loan keeps out every other user of
        // the crossing and its domain.
        body(unsafe { &mut *std::ptr::with_exposed_provenance_mut(self.0.crossing) })
    }
}

impl Entries {
    /// One system call, by its name.
    pub fn syscall_named(name: &str) -> Result<Self, Error> {
        let found = (0..SYSCALL_COUNT).find(|&number| Syscall { number, arguments: [0; 6] }.name() == Some(name));
        found.map(Self::Syscall).ok_or_else(|| Error::Invalid(format!("no system call is named `{}`", escape(name))))
    }
}
