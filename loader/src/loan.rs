//! Using a domain again, on the thread that is inside it, while its call waits for the host or for another domain.
//!
//! The call that holds the domain's lock is its *owner*. It *lends* the guest while it waits, and whoever enters then
//! *borrows* it, and may lend it again. With coroutines they may end in any order, so the last to leave unlocks.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::guest::flag;
use crate::host::supervision;
use crate::host::suspension::{Finally, overtaken};
use crate::host::thread::Thread;
use crate::memory::Map;
use crate::threads::Role;
use crate::{Error, Guest};

/// Low bits of a lock's word, beside its holder's id.
pub const HAS_BORROWERS: usize = 1;
const OWNER_HAS_LEFT: usize = 2;

/// A cycle of domains may go round this often, if the host's stack has room.
const MOST_BORROWERS: u32 = 10_000;

/// In place of a stack pointer, for a borrower that is not nested in another call of the domain.
const NO_STACK_YET: u64 = 0;

#[repr(C)]
pub struct Loans {
    /// How many have the guest and have not lent it. The owner counts even after it has left.
    pub users: Cell<u32>,
    borrowers: u32,
    /// While there are borrowers: the lock's word, if there is one, and the stack pointer for the owner's next call.
    lock: *const AtomicUsize,
    owner_stack_pointer: u64,
    /// The top of the stack that the running call is on, if that is a borrower's. Otherwise zero.
    pub stack: u64,
    /// The top of a stack that a borrower has given back, which saves the next one several system calls.
    pub spare_stack: Option<u64>,
}

/// What unwinds a lender that cannot have its guest back.
pub struct StillBorrowed;

/// A borrower's claim.
#[derive(Clone, Copy)]
pub enum Borrowed {
    Nested,
    /// Its first call gets it a stack, which goes when it leaves.
    Apart,
}

impl Default for Loans {
    fn default() -> Self {
        Self {
            users: Cell::new(1),
            borrowers: 0,
            lock: ptr::null(),
            owner_stack_pointer: 0,
            stack: 0,
            spare_stack: None,
        }
    }
}

/// The id of the thread that has a lock, from its word.
pub fn holder(word: usize) -> usize {
    word & !(HAS_BORROWERS | OWNER_HAS_LEFT)
}

/// Gives an error in place of a [`StillBorrowed`].
pub fn catch_still_borrowed<T>(body: impl FnOnce() -> T) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(body))
        .map_err(|payload| if payload.is::<StillBorrowed>() { overtaken() } else { resume_unwind(payload) })
}

impl Loans {
    fn lock(&self) -> Option<&AtomicUsize> {
        // SAFETY: a borrower borrows the `SharedDomain` that has the word, and the last one clears this.
        unsafe { self.lock.as_ref() }
    }

    fn has_owner_left(&self) -> bool {
        self.lock().is_some_and(|lock| lock.load(Relaxed) & OWNER_HAS_LEFT != 0)
    }

    /// Whether this many users are none.
    #[inline]
    pub fn are_none(&self, users: u32) -> bool {
        users == 0 || users == 1 && self.has_owner_left()
    }

    #[inline]
    pub fn is_free(&self) -> bool {
        self.are_none(self.users.get())
    }
}

impl Guest {
    /// Lets others on this thread borrow the guest while `body` runs.
    #[inline]
    pub(crate) fn lend_out<T>(&mut self, body: impl FnOnce() -> T) -> T {
        let (core, stack_pointer, is_free) = (self.share_core(), self.stack_pointer, Cell::new(true));
        self.loans.users.set(self.loans.users.get() - 1);
        let take_back = Finally(|| {
            // SAFETY: it is `self`, which stays borrowed.
            let guest: &mut Guest = unsafe { &mut *core };
            is_free.set(guest.loans.is_free());
            if !is_free.get() {
                guest.stop_both_users();
            }
            guest.loans.users.set(guest.loans.users.get() + 1);
            guest.stack_pointer = stack_pointer;
        });
        let result = body();
        drop(take_back);
        // Another coroutine has it, and is in the host's code with no loan of its own. Our caller must not touch it.
        if !is_free.get() {
            resume_unwind(Box::new(StillBorrowed));
        }
        result
    }

    /// The other may be paused inside a guard, or hold a view.
    #[cold]
    fn stop_both_users(&mut self) {
        self.flags |= flag::STOPPED;
        self.memory.is_contested = true;
        self.threads().inspect(|threads| threads.stop(&overtaken(), &self.arbiter.task));
        Thread::current().suspended().overtake(self.core());
    }

    /// The guest must be this thread's, and `lock` the word by which it is.
    pub(crate) fn borrow(&mut self, lock: Option<&AtomicUsize>) -> Result<Borrowed, Error> {
        if !self.loans.is_free() {
            return Err(Error::Busy);
        }
        if self.loans.borrowers >= MOST_BORROWERS {
            return Err(Error::TooDeep);
        }
        let nested_at = self.nested_stack_pointer();
        // The guests that the loader uses for a moment, to start or end a thread, cannot wait for a borrower.
        let is_passing = matches!(self.member.as_ref().map(|it| &it.role), Some(Role::Usher(_) | Role::Leaving));
        if is_passing && nested_at.is_none() {
            return Err(Error::Busy);
        }
        if self.loans.borrowers == 0 {
            self.loans.owner_stack_pointer = self.stack_pointer;
            self.loans.lock = lock.map_or(ptr::null(), ptr::from_ref);
            lock.inspect(|lock| lock.store(lock.load(Relaxed) | HAS_BORROWERS, Relaxed));
        }
        self.loans.borrowers += 1;
        self.loans.users.set(self.loans.users.get() + 1);
        self.stack_pointer = nested_at.unwrap_or(NO_STACK_YET);
        Ok(if nested_at.is_some() { Borrowed::Nested } else { Borrowed::Apart })
    }

    /// Where the module's stack is free from, unless that stack is another coroutine's.
    fn nested_stack_pointer(&mut self) -> Option<u64> {
        let (thread, core) = (Thread::current(), self.core());
        if self.suspended_calls.get() == 0 || thread.guests().any(|guest| guest == core) {
            return Some(self.stack_pointer);
        }
        let outer = thread.suspended().surely_enclosing(core)?;
        self.loans.stack = outer.borrowed_stack;
        Some(outer.stack_pointer)
    }

    /// Before a call, gives a borrower that is apart its stack. Such a call is never a quick one.
    #[inline]
    pub(crate) fn ensure_borrower_stack(&mut self) -> Result<(), Error> {
        if self.stack_pointer == NO_STACK_YET && self.loans.borrowers != 0 {
            let spare = self.loans.spare_stack.take();
            self.stack_pointer = spare.map_or_else(|| self.memory.map_mut(Map::add_stack), Ok)?;
            self.loans.stack = self.stack_pointer;
        }
        Ok(())
    }

    /// Forgets the calls that are suspended, on this thread or on one that has ended, and leaves the domain stopped.
    pub(crate) fn abandon_calls(&mut self) {
        let thread = Thread::current();
        thread.suspended().abandon(self.core());
        self.suspended_calls.set(0);
        self.loans = Loans::default();
        self.flags = self.flags & !flag::CAREFUL | flag::STOPPED;
        supervision::end_call(self);
        self.threads().inspect(|threads| threads.stop(&Error::NeedsReset, &self.arbiter.task));
        supervision::renew(thread);
    }

    /// For the owner, in place of unlocking.
    #[cold]
    pub(crate) fn leave_to_borrowers(&mut self, lock: &AtomicUsize) {
        self.loans.owner_stack_pointer = self.stack_pointer;
        lock.store(lock.load(Relaxed) | OWNER_HAS_LEFT, Relaxed);
    }

    #[inline(never)]
    pub(crate) fn give_back(&mut self, borrowed: Borrowed) {
        if matches!(borrowed, Borrowed::Apart) && self.stack_pointer != NO_STACK_YET {
            // With threads, a guest may go long before its domain's next reset.
            let top = self.stack_pointer;
            let unwanted = if self.member.is_none() { self.loans.spare_stack.replace(top) } else { Some(top) };
            unwanted.inspect(|&top| self.memory.map_mut(|map| map.remove_stack(top)));
        }
        self.loans.users.set(self.loans.users.get() - 1);
        self.loans.borrowers -= 1;
        let has_owner_left = self.loans.has_owner_left();
        if has_owner_left || matches!(borrowed, Borrowed::Apart) {
            (self.stack_pointer, self.loans.stack) = (self.loans.owner_stack_pointer, 0);
        }
        if self.loans.borrowers != 0 {
            return;
        }
        if has_owner_left {
            self.flags &= !flag::CAREFUL;
        }
        // SAFETY: as in `Loans::lock`. Nothing of the guest is touched once the lock is free.
        if let Some(lock) = unsafe { std::mem::take(&mut self.loans.lock).as_ref() } {
            lock.store(if has_owner_left { 0 } else { holder(lock.load(Relaxed)) }, Release);
        }
    }
}
