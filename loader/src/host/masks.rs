//! Which signals a thread blocks, and what a call does to that.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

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

/// For a thread that a module started, so that the host's signals go to the host's threads.
pub fn admit_only_ours() {
    change_mask(libc::SIG_SETMASK, FOREIGN);
}

#[inline]
pub fn are_held_back() -> bool {
    Thread::current().watch.holds_signals.load(Relaxed)
}

/// Whether a call of a module with threads must hold signals back, once others may write its stack.
///
/// A handler that ran on that stack would be an escape, as its frame could be rewritten. A system call can install one unseen.
#[inline]
fn needs_holding_back(guest: &Guest) -> bool {
    let is_trusted = guest.config.trusts_signal_handlers && interpose::is_in_effect();
    !(is_trusted || guest.config.block_signals || guest.is_own_thread() || are_held_back())
}

/// Blocks the host's signals, if that is needed, until the call's [`MaskForCall`] ends.
#[inline]
pub fn hold_back(guest: &Guest) -> Result<(), Error> {
    if needs_holding_back(guest) {
        let thread = Thread::current();
        check_signal_stack(thread)?;
        thread.own_mask.set(change_mask(libc::SIG_SETMASK, FOREIGN));
        thread.watch.holds_signals.store(true, Relaxed);
    }
    Ok(())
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
            let thread = Thread::current();
            thread.own_mask.set(change_mask(libc::SIG_SETMASK, self.held) | self.claimed);
            thread.watch.holds_signals.store(true, Relaxed);
        }
    }
    let thread = Thread::current();
    if !are_held_back() {
        return body();
    }
    let own = thread.own_mask.get();
    thread.watch.holds_signals.store(false, Relaxed);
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
    let (old, own) = (change_mask(libc::SIG_BLOCK, signals), own_mask.get());
    own_mask.set(own | signals);
    let result = body();
    own_mask.set(own);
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
pub struct MaskForCall {
    thread: &'static Thread,
    replaced: Option<u64>,
    /// Whether it is an outer call that holds signals back.
    was_held_back: bool,
}

impl MaskForCall {
    #[inline(always)]
    pub fn new(thread: &'static Thread) -> Self {
        Self { thread, replaced: None, was_held_back: thread.watch.holds_signals.load(Relaxed) }
    }

    /// It is apart from `new` because moving this value out of a `Result` would take a third of the call's time.
    #[inline(always)]
    pub fn apply(&mut self, guest: &Guest) -> Result<(), Error> {
        let (thread, config) = (self.thread, &guest.config);
        if config.block_signals || config.timeout.is_some() || guest.has_timed_callee || thread.blocks_signals.get() {
            self.replaced = replace(thread, guest)?;
        }
        Ok(())
    }
}

/// Returns the old mask, if the call has to put that back.
fn replace(thread: &Thread, guest: &Guest) -> Result<Option<u64>, Error> {
    let old = match &guest.member {
        None if guest.config.block_signals => change_mask(libc::SIG_SETMASK, FOREIGN_BUT_GLIBC),
        Some(_) if guest.config.block_signals && !guest.is_own_thread() => {
            check_signal_stack(thread)?;
            change_mask(libc::SIG_SETMASK, FOREIGN)
        }
        // Holding the others back is about to let the loader's own in.
        Some(member) if !member.threads.is_biased_to(member.owner) && needs_holding_back(guest) => return Ok(None),
        _ => match change_mask(libc::SIG_UNBLOCK, CLAIMED_MASK) {
            old if old & CLAIMED_MASK == 0 => return Ok(None),
            old => old,
        },
    };
    if thread.masks.count.replace(thread.masks.count.get() + 1) == 0 {
        thread.masks.first.set(old);
    }
    Ok(Some(old))
}

impl Drop for MaskForCall {
    #[inline(always)]
    fn drop(&mut self) {
        if self.thread.watch.holds_signals.load(Relaxed) && !self.was_held_back {
            self.thread.watch.holds_signals.store(false, Relaxed);
            change_mask(libc::SIG_SETMASK, self.thread.own_mask.get());
        }
        if let Some(old) = self.replaced {
            self.thread.masks.put_back(old);
        }
    }
}

impl Replaced {
    fn put_back(&self, old: u64) {
        self.count.set(self.count.get() - 1);
        self.restored.set(self.restored.get().wrapping_add(1));
        change_mask(libc::SIG_SETMASK, if self.count.get() == 0 { self.first.get() } else { old });
    }
}
