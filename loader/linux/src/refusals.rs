//! The last few system calls that the arbiter has refused, which may explain why a library failed or gave up.

use std::ffi::c_long;

use rustix::io::Errno;
use sfi_os::sync::locked;
use sfi_os::syscall::Syscall;

use crate::state::Call;
use crate::trace::Trace;

const MOST_KEPT: usize = 5;

/// A longer line has a very long path in it.
const LONGEST_LINE: usize = 1024;

impl Call<'_> {
    #[cold]
    pub(crate) fn note_refusal(&self, syscall: Syscall, errno: Errno, reason: &'static str) {
        if self.is_routine(syscall) {
            return;
        }
        let result = -i64::from(errno.raw_os_error()) as u64;
        let mut line = Trace::new(syscall, Some(result), Some(reason), self.memory).to_string();
        if line.len() > LONGEST_LINE {
            let (start, end) = (LONGEST_LINE / 2, line.len() - LONGEST_LINE / 2);
            line.replace_range(line.floor_char_boundary(start)..line.ceil_char_boundary(end), "...");
        }
        let mut lines = locked(&self.state.process.refusals);
        // A message in several pieces must not push out the refusal that it is about.
        let is_write = [libc::SYS_write, libc::SYS_writev].contains(&(syscall.number as c_long));
        let descriptor = line.split_inclusive(',').next().filter(|_| is_write);
        lines.retain(|old| *old != line && !descriptor.is_some_and(|start| old.starts_with(start)));
        if lines.len() == MOST_KEPT {
            lines.remove(0);
        }
        lines.push(line);
    }

    /// The C library tries these as every module starts, and does as well without.
    fn is_routine(&self, Syscall { number, arguments: [first, second, ..] }: Syscall) -> bool {
        // Linux never had it, but the glibc of Fedora, Ubuntu and conda-forge asks.
        const ARCH_CET_STATUS: u64 = 0x3001;
        let is_own_file = |path| self.memory.read(path).is_ok_and(|text: [u8; 15]| text == *b"/proc/self/exe\0");
        match number as c_long {
            libc::SYS_rseq => true,
            libc::SYS_arch_prctl => first == ARCH_CET_STATUS,
            libc::SYS_readlink => is_own_file(first),
            libc::SYS_readlinkat => is_own_file(second),
            _ => false,
        }
    }
}
