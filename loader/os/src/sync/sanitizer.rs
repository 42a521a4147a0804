//! Telling ThreadSanitizer, in a host that has it, of the order that the loader keeps.
//!
//! It sees the loader's calls of `memcpy` and `malloc`, but neither its locks nor its `mmap`, and so would report races.

use std::arch::asm;

macro_rules! annotations {
    ($($(#[$doc:meta])* $name:ident = $symbol:literal;)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name<T: ?Sized>(object: *const T) {
            let function: Option<extern "C" fn(*const u8)>;
            // SAFETY: the word is null without the sanitizer, and otherwise its function, which only notes the address.
            unsafe {
                let address: usize;
                asm!(concat!(".weak ", $symbol), concat!("mov {}, [rip + ", $symbol, "@GOTPCREL]"), out(reg) address,
                    options(pure, nomem, nostack, preserves_flags));
                function = std::mem::transmute::<usize, Option<extern "C" fn(*const u8)>>(address);
            }
            if let Some(function) = function {
                function(object.cast());
            }
        }
    )*};
}

annotations! {
    /// What this thread does next comes after each [`release`] of `object` so far.
    acquire = "__tsan_acquire";
    /// What this thread has done comes before each later [`acquire`] of `object`.
    release = "__tsan_release";
}
