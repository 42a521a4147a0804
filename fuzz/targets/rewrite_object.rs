//! Any bytes as an object or an archive, under any policy: an error or a result, with no panic and in bounded memory.

#![no_main]

use sfi_rewriter::{Policy, rewrite};
use sfi_verifier::{Mode, Protect};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    // Linker scripts and thin archives name other files, which a fuzzer should not be opening.
    if file.starts_with(b"\x7fELF") || file.starts_with(b"!<arch>\n") {
        // A byte of padding in an ELF header, and of a name in an archive.
        let has = |bit: u8| file.get(15).is_some_and(|choice| choice & bit != 0);
        let mode = if has(1) { Mode::Match } else { Mode::Sandbox };
        let protect = if has(2) { Protect::Writes } else { Protect::All };
        let _ = rewrite("fuzz.o", file, Policy { mode, protect, threads: has(4) });
    }
});
