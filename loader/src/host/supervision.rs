//! Time limits, cancellation and polling, as the thread in a call sees them.
//!
//! Nothing is unwound from a signal handler. A nudge only sends the domain to a gate or breaks a
//! blocked system call, and [`checkpoint`] then decides.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicUsize, compiler_fence};

use super::thread::Thread;
use super::{registry, watchdog};
use crate::config::Poll;
use crate::guest::Halt;
use crate::report::{Cause, FaultKind};
use crate::{Config, Error};

const CANCELLED: usize = 1;

/// Ends a domain's call from another thread.
#[derive(Clone, Debug)]
pub struct Canceller {
    /// During a call, the address of its thread's watch, perhaps with `CANCELLED`. Otherwise zero.
    call: Arc<AtomicUsize>,
}

impl Canceller {
    pub(crate) fn new() -> Self {
        Self { call: Arc::default() }
    }

    /// Asks for the call in progress to end, and says whether there was one. It does not wait.
    pub fn cancel(&self) -> bool {
        let watches = registry::lock();
        let mark = |call| (call != 0).then_some(call | CANCELLED);
        let Ok(call) = self.call.fetch_update(SeqCst, SeqCst, mark) else {
            return false;
        };
        let is_the_one = |watch: &&&watchdog::Watch| ptr::from_ref(**watch).addr() == call & !CANCELLED;
        if let Some(watch) = watches.iter().find(is_the_one) {
            watch.cancelled.store(true, SeqCst);
            watch.nudge(&watches);
            // Without the watchdog the nudge is not repeated, but the caller can repeat it.
            let _ = watchdog::start(&watches);
        }
        true
    }
}

/// The terms of one call. They bind the calls nested in it too, in any domain.
pub struct Supervision {
    /// Zero for none.
    deadline: u64,
    poll: Option<*const Poll>,
    call: *const AtomicUsize,
    outer: *const Supervision,
}

impl Supervision {
    #[inline]
    pub fn new(thread: &Thread, config: &Config, canceller: Option<&Canceller>) -> Self {
        // SAFETY: a supervision is listed only during its call.
        let outer = unsafe { thread.supervision.get().as_ref() };
        let inherited = outer.map_or(0, |outer| outer.deadline);
        let deadline = config.timeout.map_or(inherited, |limit| {
            let own = watchdog::now().saturating_add(limit.as_nanos().try_into().unwrap_or(u64::MAX));
            if inherited == 0 { own } else { own.min(inherited) }
        });
        Self {
            deadline,
            poll: (config.poll.as_ref().map(Arc::as_ptr)).or_else(|| outer?.poll),
            call: canceller.map_or(ptr::null(), |canceller| Arc::as_ptr(&canceller.call)),
            outer: thread.supervision.get(),
        }
    }

    /// # Safety
    ///
    /// What `new` was given must outlive this call, and `body` must not unwind.
    #[inline(always)]
    pub unsafe fn during<T>(&self, thread: &Thread, body: impl FnOnce() -> T) -> Result<T, Error> {
        let watch = &thread.watch;
        // SAFETY: the caller keeps the canceller alive, and the outer call is in progress.
        let (call, outer) = unsafe { (self.call.as_ref(), self.outer.as_ref()) };
        let publish = |terms: Option<&Self>| {
            thread.supervision.set(terms.map_or(ptr::null(), ptr::from_ref));
            thread.allow_quick_calls(terms.is_none());
            watch.deadline.store(terms.map_or(0, |terms| terms.deadline), Relaxed);
            watch.polls.store(terms.is_some_and(|terms| terms.poll.is_some()), Relaxed);
            if outer.is_none() {
                watch.calls.store(watch.calls.load(Relaxed) + 1, Release);
            }
        };
        publish(Some(self));
        compiler_fence(SeqCst);
        if self.needs_watchdog()
            && let Err(error) = watchdog::ensure_running()
        {
            publish(outer);
            return Err(error);
        }
        let call = call.filter(|call| call.load(Relaxed) == 0);
        if let Some(call) = call {
            call.store(ptr::from_ref(watch).addr(), Release);
        }
        watch.set_interruptible(true);
        let result = body();
        watch.set_interruptible(false);
        if let Some(call) = call {
            call.store(0, Release);
        }
        publish(outer);
        Ok(result)
    }

    #[inline]
    fn needs_watchdog(&self) -> bool {
        self.deadline != 0 || self.poll.is_some()
    }

    fn is_cancelled(&self) -> bool {
        // SAFETY: as in `during`.
        let (call, outer) = unsafe { (self.call.as_ref(), self.outer.as_ref()) };
        call.is_some_and(|call| call.load(SeqCst) & CANCELLED != 0) || outer.is_some_and(Self::is_cancelled)
    }
}

/// Runs the host's code from within a gate, safe from nudges.
pub fn as_host<T>(body: impl FnOnce() -> T) -> T {
    let watch = &Thread::current().watch;
    watch.set_interruptible(false);
    let result = body();
    watch.set_interruptible(true);
    result
}

/// Decides whether the innermost call may go on.
#[inline]
pub fn checkpoint() -> Result<(), Halt> {
    let thread = Thread::current();
    if thread.watch.attention.load(Relaxed) { take_stock(thread) } else { Ok(()) }
}

#[cold]
fn take_stock(thread: &Thread) -> Result<(), Halt> {
    let watch = &thread.watch;
    watch.attention.store(false, SeqCst);
    if watch.interrupted.swap(false, SeqCst) {
        return Err(Cause::new(FaultKind::Cancelled).into());
    }
    // SAFETY: a supervision is listed only during its call.
    let Some(terms) = (unsafe { thread.supervision.get().as_ref() }) else {
        return Ok(());
    };
    watch.cancelled.store(false, SeqCst);
    let is_cancelled = terms.is_cancelled();
    if is_cancelled || (1..=watchdog::now()).contains(&terms.deadline) {
        // An outer call may have to end as well.
        watch.cancelled.fetch_or(is_cancelled, SeqCst);
        watch.ask_attention();
        let kind = if is_cancelled { FaultKind::Cancelled } else { FaultKind::Timeout };
        return Err(Cause::new(kind).into());
    }
    if terms.needs_watchdog() {
        watchdog::ensure_running().map_err(|error| Halt::Host(error.into()))?;
    }
    // SAFETY: the configuration outlives the call.
    match terms.poll.map(|poll| unsafe { &*poll }) {
        Some(poll) => as_host(|| catch_unwind(AssertUnwindSafe(poll))).map_err(Halt::Panic)?.map_err(Halt::Host),
        None => Ok(()),
    }
}
