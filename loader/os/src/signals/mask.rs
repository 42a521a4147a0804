//! Which signals a thread blocks.

use std::ffi::c_int;
use std::{io, ptr};

/// It is ignored by default, so a stray one does no harm, and debuggers pass it on quietly.
pub const WAKE_SIGNAL: c_int = libc::SIGURG;

/// Those that the loader handles.
pub const CLAIMED: [c_int; 6] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, WAKE_SIGNAL];

pub const fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

pub const CLAIMED_MASK: u64 = {
    let (mut mask, mut index) = (0, 0);
    while index < CLAIMED.len() {
        mask |= bit(CLAIMED[index]);
        index += 1;
    }
    mask
};

const SIGCANCEL: c_int = 32;
pub const SIGSETXID: c_int = 33;

/// glibc's own two, without which `setuid` and `pthread_cancel` in other threads would hang.
pub const NEVER_BLOCKED: u64 = bit(SIGCANCEL) | bit(SIGSETXID);

/// Returns this thread's mask as it was.
pub fn change_mask(how: c_int, mask: u64) -> u64 {
    let mut old = 0;
    // SAFETY: it reads `mask` and writes `old`.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &mask, &raw mut old, 8usize) };
    old
}

pub fn with_all_blocked<T>(body: impl FnOnce() -> T) -> T {
    let old = change_mask(libc::SIG_BLOCK, !NEVER_BLOCKED);
    let result = body();
    change_mask(libc::SIG_SETMASK, old);
    result
}

/// Whether this thread can change its mask at all, which a seccomp filter may refuse.
pub fn check() -> io::Result<()> {
    // SAFETY: it reads an empty set, and blocks nothing.
    match unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &0u64, 0usize, 8usize) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The same for taking a pending signal.
pub fn check_waiting() -> io::Result<()> {
    // SAFETY: it reads an empty set, and a time of zero.
    unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &0u64, ptr::null::<u8>(), &[0u64; 2], 8usize) };
    let error = io::Error::last_os_error();
    if [io::ErrorKind::WouldBlock, io::ErrorKind::Interrupted].contains(&error.kind()) { Ok(()) } else { Err(error) }
}
