//! Bytes that another thread may write at any moment.

use std::arch::asm;

/// Copies bytes that may change meanwhile, which to the compiler would be a data race.
///
/// # Safety
///
/// Both ranges must stay mapped for that access.
pub(crate) unsafe fn copy_volatile(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller keeps both ranges mapped, and the instruction touches nothing else.
    unsafe {
        asm!("rep movsb", inout("rsi") from => _, inout("rdi") to => _, inout("rcx") length => _,
            options(nostack, preserves_flags));
    }
}
