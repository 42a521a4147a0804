//! What the loader needs of a thread and its kernel, where the lack would break a promise without any call failing.

use std::arch::asm;
use std::{io, ptr};

use super::signals;
use crate::{Config, Error};

/// A seccomp filter may refuse these, and they are made where no error could be reported.
pub fn check_system_calls(config: &Config) -> Result<(), Error> {
    let none = 0u64;
    // SAFETY: it reads an empty set, and blocks nothing.
    if unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &none, 0usize, 8usize) } != 0 {
        return Err(Error::system("hold signals back, with rt_sigprocmask")(io::Error::last_os_error()));
    }
    if config.grants_files() {
        // SAFETY: it reads an empty set, and a time of zero.
        unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &none, ptr::null::<u8>(), &[0u64; 2], 8usize) };
        let error = io::Error::last_os_error();
        if ![io::ErrorKind::WouldBlock, io::ErrorKind::Interrupted].contains(&error.kind()) {
            return Err(Error::system("keep a domain's SIGPIPE from the host, with rt_sigtimedwait")(error));
        }
    }
    signals::check_nudges()
}

/// A call can end with the module's calls unreturned, and the processor would then refuse the gate's own return for ever.
pub fn refuse_shadow_stack() -> Result<(), Error> {
    let mut pointer = 0u64;
    // SAFETY: it reads a register. Where there is no shadow stack, on any processor, it does nothing.
    unsafe { asm!("rdsspq {}", inout(reg) pointer, options(nomem, nostack, preserves_flags)) };
    match pointer {
        0 => Ok(()),
        _ => Err(Error::invalid(
            "a thread with a shadow stack cannot enter a domain; start the host with GLIBC_TUNABLES=glibc.cpu.hwcaps=-SHSTK",
        )),
    }
}
