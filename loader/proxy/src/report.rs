//! What a proxy says on standard error. The program's own `stderr` is not used, as the program may hold its lock.

use std::fmt::Display;
use std::io::{self, Write};

use sfi_loader::sync::cancellation;

pub fn say(text: impl Display) {
    let _cancellation = cancellation::postpone();
    // There is nobody to tell if this fails.
    let _ = io::stderr().write_all(format!("sfi-proxy: {text}\n").as_bytes());
}

/// For a call that can neither be served nor fail. The program's exit handlers could call the library again, so none runs.
pub fn stop(text: impl Display) -> ! {
    say(text);
    std::process::abort()
}
