//! Locking that outlives a panic, such as a host function's.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// It ignores poisoning: a panic ends one call, and the host goes on using the loader.
#[inline]
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
