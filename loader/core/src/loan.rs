//! Using a domain again, on the thread that is inside it, while its call waits for the host or for another domain.
//!
//! The call that holds the domain's lock is its *owner*. It *lends* the instance while it waits, and whoever enters then
//! *borrows* it, and may lend it again. With coroutines they may end in any order, so the last to leave unlocks.

use std::cell::Cell;
use std::panic::resume_unwind;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use sfi_memory::Map;
use sfi_module::Error;
use sfi_module::halt::{StillBorrowed, overtaken};
use sfi_os::lock::{HAS_BORROWERS, OWNER_HAS_LEFT, holder};
use sfi_os::sync::Finally;

use crate::context::Flags;
use crate::host::supervision;
use crate::host::thread::Thread;
use crate::instance::{Instance, Loans, Role};

/// A cycle of domains may go round this often, if the host's stack has room.
const MOST_BORROWERS: u32 = 10_000;

/// In place of a stack pointer, for a borrower that is not nested in another call of the domain.
const NO_STACK_YET: u64 = 0;

/// A borrower's claim.
#[derive(Clone, Copy)]
pub enum Borrowed {
    Nested,
    /// Its first call gets it a stack, which goes when it leaves.
    Apart,
}

impl Loans {
    #[inline]
    fn lock(&self) -> Option<&AtomicUsize> {
        // SAFETY: a borrower borrows the `SharedDomain` that has the word, and the last one clears this.
        unsafe { self.lock.as_ref() }
    }

    #[inline]
    fn has_owner_left(&self) -> bool {
        self.lock().is_some_and(|lock| lock.load(Relaxed) & OWNER_HAS_LEFT != 0)
    }

    /// Whether this many users are none.
    #[inline]
    pub fn are_none(&self, users: u32) -> bool {
        users == 0 || users == 1 && self.has_owner_left()
    }
}

impl Instance {
    /// Whether every user on this thread has lent it or left.
    #[inline]
    pub fn is_free(&self) -> bool {
        self.thread.loans.are_none(self.context.users.get())
    }

    /// Lets others on this thread borrow the instance while `body` runs.
    #[inline]
    pub fn lend_out<T>(&mut self, body: impl FnOnce() -> T) -> T {
        let (context, stack_pointer, is_free) = (self.share_context(), self.context.stack_pointer, Cell::new(true));
        self.context.users.set(self.context.users.get() - 1);
        let take_back = Finally(|| {
            // SAFETY: it is `self`, which stays borrowed.
            let instance = unsafe { Instance::at(context) };
            is_free.set(instance.is_free());
            if !is_free.get() {
                instance.stop_both_users();
            }
            instance.context.users.set(instance.context.users.get() + 1);
            instance.context.stack_pointer = stack_pointer;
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
        self.context.flags |= Flags::STOPPED;
        self.memory.is_contested = true;
        self.threads().inspect(|threads| threads.stop(&overtaken(), &self.thread.task));
        Thread::current().suspended().overtake(self.context_pointer());
    }

    /// The instance must be this thread's, and `lock` the word by which it is.
    pub fn borrow(&mut self, lock: Option<&AtomicUsize>) -> Result<Borrowed, Error> {
        if !self.is_free() {
            return Err(Error::Busy);
        }
        if self.thread.loans.borrowers >= MOST_BORROWERS {
            return Err(Error::TooDeep);
        }
        let nested_at = self.nested_stack_pointer();
        // The instances that the loader uses for a moment, to start or end a thread, cannot wait for a borrower.
        let is_passing =
            matches!(self.thread.member.as_ref().map(|it| &it.role), Some(Role::Spawning(_) | Role::Exiting));
        if is_passing && nested_at.is_none() {
            return Err(Error::Busy);
        }
        if self.thread.loans.borrowers == 0 {
            self.thread.loans.owner_stack_pointer = self.context.stack_pointer;
            self.thread.loans.lock = lock.map_or(ptr::null(), ptr::from_ref);
            lock.inspect(|lock| lock.store(lock.load(Relaxed) | HAS_BORROWERS, Relaxed));
        }
        self.thread.loans.borrowers += 1;
        self.context.users.set(self.context.users.get() + 1);
        self.context.stack_pointer = nested_at.unwrap_or(NO_STACK_YET);
        Ok(if nested_at.is_some() { Borrowed::Nested } else { Borrowed::Apart })
    }

    /// Where the module's stack is free from, unless that stack is another coroutine's.
    fn nested_stack_pointer(&mut self) -> Option<u64> {
        let (thread, context) = (Thread::current(), self.context_pointer());
        if self.context.calls.suspended.get() == 0 || thread.contexts().any(|running| running == context) {
            return Some(self.context.stack_pointer);
        }
        let outer = thread.surely_enclosing(context)?;
        self.context.calls.borrowed_stack = outer.borrowed_stack;
        Some(outer.stack_pointer)
    }

    /// Before a call, gives a borrower that is apart its stack. Such a call is never a quick one.
    #[inline]
    pub(crate) fn ensure_borrower_stack(&mut self) -> Result<(), Error> {
        if self.context.stack_pointer == NO_STACK_YET && self.thread.loans.borrowers != 0 {
            let spare = self.thread.loans.spare_stack.take();
            self.context.stack_pointer = spare.map_or_else(|| self.memory.map_mut(Map::add_stack), Ok)?;
            self.context.calls.borrowed_stack = self.context.stack_pointer;
        }
        Ok(())
    }

    /// Forgets the calls that are suspended, on this thread or on one that has ended, and leaves the domain stopped.
    pub fn abandon_calls(&mut self) {
        let thread = Thread::current();
        thread.abandon(self.context_pointer());
        self.context.calls.suspended.set(0);
        self.thread.loans = Loans::default();
        self.context.users.set(1);
        self.context.calls.borrowed_stack = 0;
        self.context.flags = self.context.flags & !Flags::CAREFUL | Flags::STOPPED;
        supervision::end_call(&self.context);
        self.threads().inspect(|threads| threads.stop(&Error::NeedsReset, &self.thread.task));
        supervision::renew(thread);
    }

    /// For the owner, in place of unlocking.
    #[cold]
    pub fn leave_to_borrowers(&mut self, lock: &AtomicUsize) {
        self.thread.loans.owner_stack_pointer = self.context.stack_pointer;
        lock.store(lock.load(Relaxed) | OWNER_HAS_LEFT, Relaxed);
    }

    #[inline(never)]
    pub fn give_back(&mut self, borrowed: Borrowed) {
        if matches!(borrowed, Borrowed::Apart) && self.context.stack_pointer != NO_STACK_YET {
            // With threads, an instance may go long before its domain's next reset.
            let top = self.context.stack_pointer;
            let unwanted =
                if self.thread.member.is_none() { self.thread.loans.spare_stack.replace(top) } else { Some(top) };
            unwanted.inspect(|&top| self.memory.map_mut(|map| map.remove_stack(top)));
        }
        self.context.users.set(self.context.users.get() - 1);
        self.thread.loans.borrowers -= 1;
        let has_owner_left = self.thread.loans.has_owner_left();
        if has_owner_left || matches!(borrowed, Borrowed::Apart) {
            (self.context.stack_pointer, self.context.calls.borrowed_stack) =
                (self.thread.loans.owner_stack_pointer, 0);
        }
        if self.thread.loans.borrowers != 0 {
            return;
        }
        if has_owner_left {
            self.context.flags &= !Flags::CAREFUL;
        }
        // SAFETY: this borrower still borrows the `SharedDomain` that has the word. Nothing of the instance is touched once the lock is free.
        if let Some(lock) = unsafe { std::mem::take(&mut self.thread.loans.lock).as_ref() } {
            lock.store(if has_owner_left { 0 } else { holder(lock.load(Relaxed)) }, Release);
        }
    }
}
