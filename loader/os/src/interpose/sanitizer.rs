//! Living with a sanitizer, which stands in front of `sigaction` too.

use std::arch::asm;
use std::ffi::c_int;

pub type Sigaction = unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;

/// The sanitizer's `sigaction`, if the loader is part of the program and so has taken its place.
///
/// ThreadSanitizer must see each handler, as it holds signals back until it is ready for them. Where the loader is a
/// library, the sanitizer comes first and calls the loader's. This is safe in a signal handler.
pub fn displaced_sigaction() -> Option<Sigaction> {
    unsafe extern "C" {
        static __ehdr_start: libc::Elf64_Ehdr;
    }
    let found: usize;
    // SAFETY: the slot holds null or the sanitizer's function, and the linker defines `__ehdr_start` as this file's header.
    unsafe {
        asm!(".weak __interceptor_sigaction", "mov {}, [rip + __interceptor_sigaction@GOTPCREL]", out(reg) found,
            options(pure, nomem, nostack, preserves_flags));
        let own_headers = (&raw const __ehdr_start).addr() as u64 + __ehdr_start.e_phoff;
        std::mem::transmute::<usize, Option<Sigaction>>(found).filter(|_| own_headers == libc::getauxval(libc::AT_PHDR))
    }
}
