//! A lock on which nobody can be kept waiting for ever.
//!
//! With a plain `RwLock`, a module whose threads keep changing its mappings would keep the host out.

use std::ops::Range;
use std::sync::{Condvar, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::mutex::locked;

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
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        (self.lock.try_read())
            .unwrap_or_else(|_| self.in_turn(|| self.lock.read()).unwrap_or_else(PoisonError::into_inner))
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.in_turn(|| self.lock.write()).unwrap_or_else(PoisonError::into_inner)
    }

    fn in_turn<Guard>(&self, acquire: impl FnOnce() -> Guard) -> Guard {
        let tickets = || locked(&self.tickets);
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
