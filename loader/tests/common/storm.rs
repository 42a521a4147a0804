//! Signal handlers that the loader does not see.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{mem, ptr};

type Handler = extern "C" fn(i32, *mut libc::siginfo_t, *mut c_void);

/// Without `SA_ONSTACK`, and by a name that the loader does not define.
pub fn install_unseen(signal: i32, handler: Handler) {
    unsafe extern "C" {
        fn __sigaction(signal: i32, new: &libc::sigaction, old: *mut libc::sigaction) -> i32;
    }
    // SAFETY: the handler has the form that the flag calls for.
    unsafe {
        let action = libc::sigaction { sa_sigaction: handler as usize, sa_flags: libc::SA_SIGINFO, ..mem::zeroed() };
        assert_eq!(__sigaction(signal, &action, ptr::null_mut()), 0);
    }
}

/// Runs `body` while another thread keeps installing the handler and sending its signal to this one.
pub fn in_a_storm<T>(signal: i32, handler: Handler, body: impl FnOnce() -> T) -> T {
    // SAFETY: it has no precondition.
    let (target, is_over) = (unsafe { libc::pthread_self() }, AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                install_unseen(signal, handler);
                // SAFETY: the thread outlives the scope.
                unsafe { libc::pthread_kill(target, signal) };
                std::thread::sleep(Duration::from_micros(100));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        is_over.store(true, SeqCst);
        outcome.unwrap()
    })
}
