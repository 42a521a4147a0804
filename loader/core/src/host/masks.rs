//! What a call does to the signals that its thread blocks.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use sfi_module::halt::Halt;
use sfi_module::{Cause, Error, FaultKind};
use sfi_os::signals::chain;
use sfi_os::signals::mask::{CLAIMED_MASK, NEVER_BLOCKED, SIGSETXID, bit, change_mask};
use sfi_os::sync::Finally;

use crate::context::{Context, Flags, ThreadKind};
use crate::host::thread::{Replaced, Thread};

/// glibc's signal for `setuid`, which waits for every thread, has `SA_ONSTACK` or is given it.
const FOREIGN: u64 = !(CLAIMED_MASK | bit(SIGSETXID));

const FOREIGN_BUT_GLIBC: u64 = !(CLAIMED_MASK | NEVER_BLOCKED);

/// For a thread that a module started, so that the host's signals go to the host's threads.
pub fn admit_only_ours() {
    change_mask(libc::SIG_SETMASK, FOREIGN);
}

#[inline]
pub fn are_held_back() -> bool {
    Thread::current().gates.watch.holds_signals.load(Relaxed)
}

/// Whether a call of a module with threads must hold signals back, once others may write its stack.
///
/// A handler that ran on that stack would be an escape, as its frame could be rewritten. A system call can install one unseen.
#[inline]
fn needs_holding_back(context: &Context) -> bool {
    let is_trusted = context.calls.settings.trusts_signal_handlers && chain::sees_changes();
    !(is_trusted || context.calls.settings.block_signals || context.calls.kind == ThreadKind::Own || are_held_back())
}

/// Blocks the host's signals, if that is needed, until the call's [`MaskForCall`] ends.
#[inline]
pub fn hold_back(context: &Context) -> Result<(), Error> {
    if needs_holding_back(context) {
        let thread = Thread::current();
        thread.ensure_signal_stack()?;
        thread.own_mask.set(change_mask(libc::SIG_SETMASK, FOREIGN));
        thread.gates.watch.holds_signals.store(true, Relaxed);
    }
    Ok(())
}

/// Runs the host's code with the signals that a call of a module with threads is holding back.
/// The thread is on the host's stack. The loader's own stay open, as that code may pass a system call on.
#[inline]
pub fn letting_signals_in<T>(body: impl FnOnce() -> Result<T, Halt>) -> Result<T, Halt> {
    let thread = Thread::current();
    if !are_held_back() {
        return body();
    }
    let own = thread.own_mask.get();
    thread.gates.watch.holds_signals.store(false, Relaxed);
    thread.gates.watch.takes_interrupts.store(true, SeqCst);
    let held = change_mask(libc::SIG_SETMASK, own & !CLAIMED_MASK);
    let _hold_again = Finally(|| {
        thread.own_mask.set(change_mask(libc::SIG_SETMASK, held) | own & CLAIMED_MASK);
        thread.gates.watch.holds_signals.store(true, Relaxed);
    });
    thread.gates.watch.takes_interrupts.store(false, SeqCst);
    heed_interrupt(thread)?;
    let result = body()?;
    thread.ensure_signal_stack().map_err(|error| Halt::Host(error.into()))?;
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

/// For calls that go on after others have put masks back.
pub(super) fn renew(thread: &Thread) {
    // SAFETY: the instances of running calls are alive.
    let contexts = thread.contexts().map(|context| -> &Context { unsafe { &*context } });
    match contexts
        .filter(|context| context.calls.settings.block_signals)
        .map(|context| context.calls.kind != ThreadKind::Only)
        .max()
    {
        Some(has_threads) => change_mask(libc::SIG_SETMASK, if has_threads { FOREIGN } else { FOREIGN_BUT_GLIBC }),
        None => change_mask(libc::SIG_UNBLOCK, CLAIMED_MASK),
    };
}

/// What a call has done to the signal mask. A call never unwinds, so it undoes that itself, which is quicker than a destructor.
#[must_use]
pub struct MaskForCall {
    thread: &'static Thread,
    replaced: Option<u64>,
    /// Whether it is an outer call that holds signals back.
    was_held_back: bool,
}

impl MaskForCall {
    #[inline(always)]
    pub fn new(thread: &'static Thread) -> Self {
        Self { thread, replaced: None, was_held_back: thread.gates.watch.holds_signals.load(Relaxed) }
    }

    #[inline(always)]
    pub fn undo(self) {
        if self.thread.gates.watch.holds_signals.load(Relaxed) && !self.was_held_back {
            self.thread.gates.watch.holds_signals.store(false, Relaxed);
            change_mask(libc::SIG_SETMASK, self.thread.own_mask.get());
        }
        if let Some(old) = self.replaced {
            self.thread.masks.put_back(old);
        }
    }

    /// It is apart from `new` because moving this value out of a `Result` would take a third of the call's time.
    #[inline(always)]
    pub fn apply(&mut self, context: &Context, is_biased: impl FnOnce() -> bool) -> Result<(), Error> {
        let (thread, calls) = (self.thread, &context.calls);
        let is_timed = calls.settings.timeout.is_some() || calls.has_timed_callee;
        if context.flags.intersects(Flags::MASKED) || is_timed || thread.blocks_signals.get() {
            self.replaced = replace(thread, context, is_biased())?;
        }
        Ok(())
    }
}

/// Returns the old mask, if the call has to put that back.
fn replace(thread: &Thread, context: &Context, is_biased: bool) -> Result<Option<u64>, Error> {
    let old = match context.calls.kind {
        ThreadKind::Only if context.calls.settings.block_signals => change_mask(libc::SIG_SETMASK, FOREIGN_BUT_GLIBC),
        ThreadKind::Host if context.calls.settings.block_signals => {
            thread.ensure_signal_stack()?;
            change_mask(libc::SIG_SETMASK, FOREIGN)
        }
        // Holding the others back is about to let the loader's own in.
        ThreadKind::Host if !is_biased && needs_holding_back(context) => return Ok(None),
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

impl Replaced {
    fn put_back(&self, old: u64) {
        self.count.set(self.count.get() - 1);
        self.restored.set(self.restored.get().wrapping_add(1));
        change_mask(libc::SIG_SETMASK, if self.count.get() == 0 { self.first.get() } else { old });
    }
}

pub(super) fn heed_interrupt(thread: &Thread) -> Result<(), Halt> {
    if thread.gates.watch.interrupted.swap(false, SeqCst) {
        Err(Cause::new(FaultKind::Cancelled).into())
    } else {
        Ok(())
    }
}
