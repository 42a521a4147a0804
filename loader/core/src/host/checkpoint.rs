//! Deciding whether a call goes on.
//!
//! Nothing is unwound from a signal handler. A wake signal only sends the domain to a gate or breaks a blocked system
//! call, and the gate or the system call then comes here.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use sfi_module::halt::Halt;
use sfi_os::stack;

use crate::context::Context;
use crate::host::masks;
use crate::host::masks::heed_interrupt;
use crate::host::supervision::{check_limits, ensure_watchdog, interruptible, supervised};
use crate::host::suspension::suspend;
use crate::host::thread::Thread;

/// For a wait that the loader's code or the host's may be making.
pub fn checkpoint_anywhere() -> Result<(), Halt> {
    if Thread::current().supervision.get().is_null() { check_limits() } else { checkpoint() }
}

/// Decides whether the innermost call may go on.
#[inline]
pub fn checkpoint() -> Result<(), Halt> {
    let thread = Thread::current();
    if thread.gates.watch.attention.load(Relaxed) { take_stock(thread) } else { Ok(()) }
}

#[cold]
fn take_stock(thread: &Thread) -> Result<(), Halt> {
    thread.gates.watch.attention.store(false, SeqCst);
    heed_interrupt(thread)?;
    check_limits()?;
    // SAFETY: a supervision is listed only while its call runs.
    let Some(limits) = (unsafe { thread.supervision.get().as_ref() }) else {
        return Ok(());
    };
    if limits.needs_watchdog() {
        ensure_watchdog().map_err(|error| Halt::Host(error.into()))?;
    }
    let poll_of = |context: &Context| context.calls.settings.poll.clone().filter(|_| !thread.belongs_to_domain.get());
    let inherited = || thread.with_enclosing_calls(|calls| calls.filter_map(|call| poll_of(call.context())).next());
    let poll = supervised(thread).find_map(poll_of).or_else(inherited);
    masks::letting_signals_in(|| {
        let Some(poll) = poll else { return Ok(()) };
        let run = || stack::on_host_stack(|| suspend(|_| poll()));
        interruptible(false, || catch_unwind(AssertUnwindSafe(run))).map_err(Halt::Panic)?.map_err(Halt::Host)
    })
}
