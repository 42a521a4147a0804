//! A lock on which nobody can be kept waiting for ever.
//!
//! With a plain `RwLock`, a module whose threads keep changing its mappings would keep the host out.

#![expect(clippy::disallowed_types, reason = "each is used under a `Guard`")]

use std::ops::Range;
use std::sync::{Condvar, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::sync::Guard;

pub struct FairLock<T> {
    lock: RwLock<T>,
    /// Those that have been taken and not yet served. Only the first one's holder waits on `lock`.
    tickets: Mutex<Range<u64>>,
    moved: Condvar,
}

impl<T> FairLock<T> {
    pub fn new(value: T) -> Self {
        Self { lock: RwLock::new(value), tickets: Mutex::default(), moved: Condvar::new() }
    }

    /// Readers need no ticket unless a writer is inside or waiting.
    #[inline]
    pub fn read(&self) -> Guard<RwLockReadGuard<'_, T>> {
        let queue = |_| self.in_turn(|| self.lock.read()).unwrap_or_else(PoisonError::into_inner);
        Guard::new(|| self.lock.try_read().unwrap_or_else(queue))
    }

    pub fn write(&self) -> Guard<RwLockWriteGuard<'_, T>> {
        Guard::new(|| self.in_turn(|| self.lock.write()).unwrap_or_else(PoisonError::into_inner))
    }

    fn in_turn<G>(&self, acquire: impl FnOnce() -> G) -> G {
        let tickets = || self.tickets.lock().unwrap_or_else(PoisonError::into_inner);
        let mut queue = tickets();
        let own = queue.end;
        queue.end += 1;
        drop(self.moved.wait_while(queue, |queue| queue.start != own));
        let guard = acquire();
        let mut queue = tickets();
        queue.start += 1;
        if !queue.is_empty() {
            self.moved.notify_all();
        }
        guard
    }
}
