//! Which signals a thread blocks, and what a call does to that.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use super::signals::{CLAIMED_MASK, NUDGE, bit};
use super::thread::Thread;
use super::{interpose, supervision};
use crate::guest::Halt;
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

const FOREIGN_BUT_GLIBC: u64 = !(CLAIMED_MASK | NEVER_BLOCKED);

const BLOCKABLE: u64 = !(bit(libc::SIGKILL) | bit(libc::SIGSTOP));

/// For a thread that a module started, so that the host's signals go to the host's threads.
pub fn admit_only_ours() {
    change_mask(libc::SIG_SETMASK, FOREIGN);
}

#[inline]
pub fn are_held_back() -> bool {
    Thread::current().own_mask.get().0
}

/// Runs the host's code with the signals that a call of a module with threads is holding back.
/// The thread is on the host's stack. The loader's own stay open, as that code may pass a system call on.
#[inline]
pub fn letting_signals_in<T>(body: impl FnOnce() -> Result<T, Halt>) -> Result<T, Halt> {
    struct HoldAgain {
        claimed: u64,
        held: u64,
    }
    impl Drop for HoldAgain {
        fn drop(&mut self) {
            Thread::current().own_mask.set((true, change_mask(libc::SIG_SETMASK, self.held) | self.claimed));
        }
    }
    let thread = Thread::current();
    let (true, own) = thread.own_mask.get() else { return body() };
    thread.own_mask.take();
    thread.watch.takes_interrupts.store(true, SeqCst);
    let _hold = HoldAgain { claimed: own & CLAIMED_MASK, held: change_mask(libc::SIG_SETMASK, own & !CLAIMED_MASK) };
    thread.watch.takes_interrupts.store(false, SeqCst);
    supervision::heed_interrupt(thread)?;
    let result = body()?;
    check_signal_stack(thread).map_err(|error| Halt::Host(error.into()))?;
    Ok(result)
}

/// Blocks `signals` during `body`, even while it lets the others in.
pub fn with_blocked<T>(signals: u64, body: impl FnOnce() -> T) -> T {
    let own_mask = &Thread::current().own_mask;
    let (old, (is_held, own)) = (change_mask(libc::SIG_BLOCK, signals), own_mask.get());
    own_mask.set((is_held, own | signals));
    let result = body();
    own_mask.set((is_held, own));
    change_mask(libc::SIG_SETMASK, old);
    result
}

fn check_signal_stack(thread: &Thread) -> Result<(), Error> {
    thread.ensure_signal_stack().map_err(Error::system("make a signal stack"))
}

/// The calls on a thread that have replaced its mask. With coroutines they may end in any order.
pub(super) struct Replaced {
    count: Cell<u32>,
    /// What the first of them found, which the last puts back.
    first: Cell<u64>,
    /// Goes up as each ends.
    pub restored: Cell<u32>,
}

/// For calls that go on after others have put masks back.
pub(super) fn renew(thread: &Thread) {
    // SAFETY: the guests of running calls are alive.
    let guests = thread.guests().map(|core| -> &Guest { unsafe { &*core } });
    match guests.filter(|guest| guest.config.block_signals).map(|guest| guest.member.is_some()).max() {
        Some(has_threads) => change_mask(libc::SIG_SETMASK, if has_threads { FOREIGN } else { FOREIGN_BUT_GLIBC }),
        None => change_mask(libc::SIG_UNBLOCK, CLAIMED_MASK),
    };
}

/// What a call has done to the signal mask, which it undoes.
pub enum MaskForCall {
    Nothing,
    Replaced(u64),
    /// The old one is the thread's `own_mask`.
    HeldBack,
}

impl MaskForCall {
    /// A handler that runs on the stack of a module with threads is an escape, as another thread can rewrite its
    /// frame. A system call can install one unseen, so its calls hold signals back, and look at the alternate stack.
    #[inline(always)]
    pub fn set(thread: &Thread, guest: &Guest) -> Result<Self, Error> {
        let config = &guest.config;
        if guest.member.is_some()
            && !guest.is_own_thread()
            && (config.block_signals || !(config.trusts_signal_handlers && interpose::is_in_effect()))
        {
            check_signal_stack(thread)?;
            let old = change_mask(libc::SIG_SETMASK, FOREIGN);
            if config.block_signals || are_held_back() || old == FOREIGN & BLOCKABLE {
                return Ok(Self::replaced(thread, old));
            }
            thread.own_mask.set((true, old));
            return Ok(Self::HeldBack);
        }
        let old = if config.block_signals && guest.member.is_none() {
            Some(change_mask(libc::SIG_SETMASK, FOREIGN_BUT_GLIBC))
        } else if config.timeout.is_some() || guest.has_timed_callee || thread.blocks_signals.get() {
            Some(change_mask(libc::SIG_UNBLOCK, CLAIMED_MASK)).filter(|old| old & CLAIMED_MASK != 0)
        } else {
            None
        };
        Ok(old.map_or(Self::Nothing, |old| Self::replaced(thread, old)))
    }

    fn replaced(thread: &Thread, old: u64) -> Self {
        if thread.masks.count.replace(thread.masks.count.get() + 1) == 0 {
            thread.masks.first.set(old);
        }
        Self::Replaced(old)
    }
}

impl Drop for MaskForCall {
    #[inline]
    fn drop(&mut self) {
        match *self {
            Self::Nothing => {}
            Self::Replaced(old) => {
                let Replaced { count, first, restored } = &Thread::current().masks;
                count.set(count.get() - 1);
                restored.set(restored.get().wrapping_add(1));
                change_mask(libc::SIG_SETMASK, if count.get() == 0 { first.get() } else { old });
            }
            Self::HeldBack => _ = change_mask(libc::SIG_SETMASK, Thread::current().own_mask.take().1),
        }
    }
}
