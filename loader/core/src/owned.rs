//! The one owner of a domain's first thread.

use std::ops::{Deref, DerefMut};

use sfi_os::watchdog;

use crate::instance::Instance;

/// Dropping it ends the module's own threads, and frees the domain.
pub struct OwnedInstance(pub(crate) Box<Instance>);

// SAFETY: an `Instance` is tied to a thread only during a call, which borrows this.
unsafe impl Send for OwnedInstance {}

impl Drop for OwnedInstance {
    fn drop(&mut self) {
        if let Some(threads) = self.threads() {
            threads.end();
            watchdog::dismiss_if_idle();
        }
    }
}

impl Deref for OwnedInstance {
    type Target = Instance;

    #[inline]
    fn deref(&self) -> &Instance {
        &self.0
    }
}

impl DerefMut for OwnedInstance {
    #[inline]
    fn deref_mut(&mut self) -> &mut Instance {
        &mut self.0
    }
}
