//! A mutex that outlives a panic, and that no fork splits.

#![expect(clippy::disallowed_types, reason = "this is what makes it safe")]

use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;

use crate::sync::fork::Postponed;
use crate::sync::{fork, sanitizer};

/// Forks wait for its holder. So the holder must not run a module or the host's code, destructors included.
///
/// It ignores poisoning: a panic ends one call, and the host goes on using the loader.
#[derive(Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

pub type MutexGuard<'a, T> = Guard<std::sync::MutexGuard<'a, T>>;

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

#[inline]
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    Guard::new(|| mutex.0.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Another lock's guard, with forks postponed from before it is waited for until it has been dropped.
pub struct Guard<G: Deref> {
    inner: G,
    _forks: Postponed,
}

impl<G: Deref> Guard<G> {
    #[inline]
    pub fn new(acquire: impl FnOnce() -> G) -> Self {
        let forks = fork::postpone();
        let inner = acquire();
        sanitizer::acquire(&raw const *inner);
        Self { inner, _forks: forks }
    }
}

impl<G: Deref> Drop for Guard<G> {
    #[inline]
    fn drop(&mut self) {
        sanitizer::release(&raw const *self.inner);
    }
}

impl<G: Deref> Deref for Guard<G> {
    type Target = G::Target;

    #[inline]
    fn deref(&self) -> &G::Target {
        &self.inner
    }
}

impl<G: DerefMut> DerefMut for Guard<G> {
    #[inline]
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.inner
    }
}
