//! Which signals a thread blocks, and what a call does to that.

use std::ffi::c_int;

use super::interpose;
use super::signals::{CLAIMED_MASK, NUDGE, bit};
use super::thread::Thread;
use crate::{Error, Guest};

/// Returns this thread's mask as it was.
pub fn change_mask(how: c_int, mask: u64) -> u64 {
    let mut old = 0;
    // SAFETY: it reads `mask` and writes `old`.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &mask, &raw mut old, 8usize) };
    old
}

/// Whether this thread blocks any signal that the loader needs, and any besides the nudge.
pub(super) fn any_blocked() -> (bool, bool) {
    let blocked = change_mask(libc::SIG_BLOCK, 0) & CLAIMED_MASK;
    (blocked != 0, blocked & !bit(NUDGE) != 0)
}

/// glibc's own two, without which `setuid` and `pthread_cancel` in other threads would hang.
pub(super) const NEVER_BLOCKED: u64 = bit(32) | bit(33);

pub fn with_all_blocked<T>(body: impl FnOnce() -> T) -> T {
    let old = change_mask(libc::SIG_BLOCK, !NEVER_BLOCKED);
    let result = body();
    change_mask(libc::SIG_SETMASK, old);
    result
}

/// glibc's signal for `setuid`, which waits for every thread, has `SA_ONSTACK` or is given it.
const FOREIGN: u64 = !(CLAIMED_MASK | bit(33));

/// For a thread that a module started, so that the host's signals go to the host's threads.
pub fn admit_only_ours() {
    change_mask(libc::SIG_SETMASK, FOREIGN);
}

/// Lets in the signals that a call of a module with threads is holding back. The thread is on the host's stack.
pub(super) fn let_signals_in(thread: &Thread) {
    if let (true, mask) = thread.own_mask.get() {
        change_mask(libc::SIG_SETMASK, change_mask(libc::SIG_SETMASK, mask));
    }
}

/// The signal mask to put back after a call, if the call needs another.
pub struct MaskForCall {
    old: Option<u64>,
    holds_back: bool,
}

impl MaskForCall {
    /// A handler that runs on the stack of a module with threads is an escape, as another thread can rewrite its
    /// frame. So its calls hold signals back, and look at the alternate stack, unless the loader sees each change.
    #[inline(always)]
    pub fn set(thread: &Thread, guest: &Guest) -> Result<Self, Error> {
        let config = &guest.config;
        let is_blind = guest.member.is_some() && !guest.is_own_thread() && !interpose::is_in_effect();
        if is_blind {
            thread.ensure_signal_stack().map_err(Error::system("make a signal stack"))?;
        }
        if is_blind && !config.block_signals {
            let old = change_mask(libc::SIG_SETMASK, FOREIGN);
            let holds_back = !thread.own_mask.get().0;
            if holds_back {
                thread.own_mask.set((true, old));
            }
            return Ok(Self { old: Some(old), holds_back });
        }
        let old = if config.block_signals {
            let mask = if guest.member.is_some() { FOREIGN } else { !(CLAIMED_MASK | NEVER_BLOCKED) };
            Some(change_mask(libc::SIG_SETMASK, mask))
        } else if config.timeout.is_some() || guest.has_timed_callee || thread.blocks_signals.get() {
            Some(change_mask(libc::SIG_UNBLOCK, CLAIMED_MASK)).filter(|old| old & CLAIMED_MASK != 0)
        } else {
            None
        };
        Ok(Self { old, holds_back: false })
    }
}

impl Drop for MaskForCall {
    #[inline]
    fn drop(&mut self) {
        if let Some(mask) = self.old {
            if self.holds_back {
                Thread::current().own_mask.set((false, 0));
            }
            change_mask(libc::SIG_SETMASK, mask);
        }
    }
}
