//! How C names a domain.

use std::ops::Deref;
use std::sync::Arc;

use sfi_loader::SharedDomain;

/// `sfi_domain *`: the content of an `Arc`, which C promises is alive whenever it passes this.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(pub *const SharedDomain);

// SAFETY: a `SharedDomain` is `Send` and `Sync`.
unsafe impl Send for Handle {}
// SAFETY: it only points to a `SharedDomain`, which is `Sync`.
unsafe impl Sync for Handle {}

impl Handle {
    /// For a host function that will never be called.
    pub const NONE: Self = Self(std::ptr::null());

    pub fn of(domain: &Arc<SharedDomain>) -> Self {
        Self(Arc::as_ptr(domain))
    }

    pub fn share(self) -> Arc<SharedDomain> {
        // SAFETY: `sfi.h` has the caller give a domain that it has not freed, which came from `Arc::into_raw`.
        unsafe {
            Arc::increment_strong_count(self.0);
            Arc::from_raw(self.0)
        }
    }
}

impl Deref for Handle {
    type Target = SharedDomain;

    #[inline(always)]
    fn deref(&self) -> &SharedDomain {
        // SAFETY: `sfi.h` has the caller give a domain that it has not freed.
        unsafe { &*self.0 }
    }
}
