//! A cell for signal handlers, which can neither wait nor allocate.

#![expect(clippy::disallowed_types, reason = "only one thread ever sets it, so none waits")]

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub struct SetOnce<T> {
    is_taken: AtomicBool,
    value: OnceLock<T>,
}

impl<T> SetOnce<T> {
    pub const fn new() -> Self {
        Self { is_taken: AtomicBool::new(false), value: OnceLock::new() }
    }

    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    /// None while another thread is setting it, and for good if a fork has left that thread behind.
    pub fn get_or_set(&self, value: T) -> Option<&T> {
        if !self.is_taken.swap(true, Relaxed) {
            let _ = self.value.set(value);
        }
        self.get()
    }
}
