//! Making the process ready for domains, as far as signals go.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, mem};

use crate::interpose;
use crate::signals::chain;
use crate::spawn::spawn;
use crate::sync::cancellation;

/// Puts the loader's handlers in front of the host's, and has the C library's functions keep them there.
pub fn take_over() -> io::Result<()> {
    interpose::keep_linked();
    interpose::take_effect();
    chain::put_in_front()
}

/// glibc installs a handler at the process's first `pthread_cancel`, unseen and without `SA_ONSTACK`, and may send
/// its signal at once. This has that happen now, for the next claim to find.
pub fn force_cancel_handler() -> io::Result<()> {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    // SAFETY: the request stays pending until the thread has ended.
    let cancel_itself = || unsafe {
        mem::forget(cancellation::postpone());
        libc::pthread_cancel(libc::pthread_self());
    };
    if !IS_DONE.load(SeqCst) {
        spawn(c"sfi-cancel", 256 << 10, cancel_itself)?.join();
        IS_DONE.store(true, SeqCst);
    }
    Ok(())
}
