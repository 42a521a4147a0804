//! The words in a host thread's control block that a module with threads uses. `gates.s` sets them on the way
//! into a call and back from an import.

use sfi_verifier::layout::private::{SPILL, THREAD_POINTER};

use crate::arch::machine;

const COUNT: usize = (SPILL.end - THREAD_POINTER) as usize / 8;

/// All of them, kept while the host's code runs, which may call another such module.
#[derive(Clone, Copy)]
pub struct PrivateWords([u64; COUNT]);

fn place() -> *mut [u64; COUNT] {
    std::ptr::with_exposed_provenance_mut(machine::thread_pointer() + THREAD_POINTER as usize)
}

impl PrivateWords {
    pub fn save() -> Self {
        // SAFETY: they are in this thread's control block, in a field that nothing else uses.
        Self(unsafe { place().read_volatile() })
    }

    /// The other words belong to the host thread, which may have been another.
    pub fn take_spill_from(&mut self, other: &Self) {
        const FIRST: usize = (SPILL.start - THREAD_POINTER) as usize / 8;
        self.0[FIRST..].copy_from_slice(&other.0[FIRST..]);
    }

    pub fn restore(&self) {
        // SAFETY: they are in this thread's control block, in a field that nothing else uses.
        unsafe { place().write_volatile(self.0) }
    }
}
