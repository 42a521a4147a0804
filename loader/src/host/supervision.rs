//! Time limits, cancellation and polling, as the thread in a call sees them.
//!
//! Nothing is unwound from a signal handler. A nudge only sends the domain to a gate or breaks a
//! blocked system call, and [`checkpoint`] then decides.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicUsize, compiler_fence};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::thread::Thread;
use super::{masks, registry, stack, watchdog};
use crate::config::Poll;
use crate::guest::{Core, Halt};
use crate::report::{Cause, FaultKind};
use crate::threads::Threads;
use crate::{Error, Guest};

const CANCELLED: usize = 1;

/// The deadline of a direct call, until somebody reads the clock for it.
pub const UNSTAMPED: u64 = 1;

/// Ends a domain's call from another thread. In a domain with threads, that stops them all.
#[derive(Clone, Debug)]
pub struct Canceller {
    /// During a call, the address of its thread's watch, perhaps with `CANCELLED`. Otherwise zero.
    call: Arc<AtomicUsize>,
    /// Each of these has such a word of its own.
    threads: Weak<Threads>,
}

impl Canceller {
    pub(crate) fn new(threads: Option<&Arc<Threads>>) -> Self {
        Self { call: Arc::default(), threads: threads.map(Arc::downgrade).unwrap_or_default() }
    }

    pub(crate) fn word(&self) -> *const AtomicUsize {
        Arc::as_ptr(&self.call)
    }

    /// Asks for the call in progress to end, and says whether there was one. It does not wait.
    pub fn cancel(&self) -> bool {
        self.threads.upgrade().map_or_else(|| cancel(&self.call, true), |threads| threads.cancel())
    }
}

/// Marks the call that a word stands for, if there is one. Unless it `persists`, the caller must repeat this.
pub fn cancel(call: &AtomicUsize, persists: bool) -> bool {
    nudge(call, CANCELLED, persists)
}

/// Nudges a word's thread until it reaches a checkpoint.
pub fn rouse(call: &AtomicUsize) {
    nudge(call, 0, true);
}

/// Does that for this thread, in a call of a module with threads.
pub fn rouse_self() {
    Thread::current().watch.cancelled.store(true, SeqCst);
}

fn nudge(call: &AtomicUsize, mark: usize, persists: bool) -> bool {
    let watches = registry::lock();
    let Ok(call) = call.fetch_update(SeqCst, SeqCst, |call| (call != 0).then_some(call | mark)) else {
        return false;
    };
    let is_the_one = |watch: &&&watchdog::Watch| ptr::from_ref(**watch).addr() == call & !CANCELLED;
    if let Some(watch) = watches.iter().find(is_the_one) {
        watch.cancelled.store(true, SeqCst);
        watch.nudge(&watches);
        if persists {
            // Without the watchdog the nudge is not repeated, but the caller can repeat it.
            let _ = watchdog::start(&watches);
        }
    }
    true
}

/// The terms of one call. They bind the calls nested in it too, in any domain.
pub struct Supervision {
    /// Zero for none.
    deadline: u64,
    poll: Option<*const Poll>,
    /// Whether to take stock at every tick: for the poll, or for direct calls with terms of their own.
    ticks: bool,
    /// Whether it needs the watchdog's look at the signal handlers, one of which could be an escape.
    has_threads: bool,
    call: *const AtomicUsize,
    outer: *const Supervision,
}

impl Supervision {
    #[inline]
    pub fn new(thread: &Thread, guest: &Guest) -> Self {
        let config = &guest.config;
        // SAFETY: a supervision is listed only during its call.
        let outer = unsafe { thread.supervision.get().as_ref() };
        let inherited = outer.map_or(0, |outer| outer.deadline);
        // Nobody waits for a thread that the module started.
        let deadline = config.timeout.filter(|_| !guest.is_own_thread()).map_or(inherited, |limit| {
            let own = deadline_after(limit);
            if inherited == 0 { own } else { own.min(inherited) }
        });
        let poll = config.poll.as_ref().filter(|_| !thread.belongs_to_domain.get()).map(Arc::as_ptr);
        Self {
            deadline,
            poll: poll.or_else(|| outer?.poll),
            ticks: poll.is_some()
                || guest.has_timed_callee && guest.member.is_none()
                || masks::are_held_back()
                || outer.is_some_and(|outer| outer.ticks),
            has_threads: guest.member.is_some(),
            call: guest.cancel_word,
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
            watch.ticks.store(terms.is_some_and(|terms| terms.ticks), Relaxed);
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
        self.deadline != 0 || self.ticks || self.has_threads
    }

    fn is_cancelled(&self) -> bool {
        // SAFETY: as in `during`.
        unsafe {
            let all = std::iter::successors(Some(self), |terms| terms.outer.as_ref());
            all.filter_map(|terms| terms.call.as_ref()).any(|call| call.load(SeqCst) & CANCELLED != 0)
        }
    }
}

fn deadline_after(limit: Duration) -> u64 {
    watchdog::now().saturating_add(limit.as_nanos().try_into().unwrap_or(u64::MAX))
}

/// A direct call from another domain makes no `Supervision`, and reads no clock. Its time runs from
/// the first tick or host function. This gives its deadline, or zero.
pub fn direct_deadline(guest: &Guest) -> u64 {
    if guest.direct_deadline.get() == UNSTAMPED {
        guest.direct_deadline.set(guest.config.timeout.map_or(u64::MAX, deadline_after));
    }
    guest.direct_deadline.get()
}

/// Runs the host's code from within a gate, safe from nudges, or the arbiter from within the host's code.
pub fn interruptible<T>(is_interruptible: bool, body: impl FnOnce() -> T) -> T {
    let watch = &Thread::current().watch;
    let was = watch.interruptible.load(Relaxed);
    watch.set_interruptible(is_interruptible);
    let result = body();
    watch.set_interruptible(was);
    result
}

/// Decides whether the innermost call may go on.
#[inline]
pub fn checkpoint() -> Result<(), Halt> {
    let thread = Thread::current();
    if thread.watch.attention.load(Relaxed) { take_stock(thread) } else { Ok(()) }
}

/// The guests of the direct calls in progress, innermost first.
fn directly_called(thread: &Thread) -> impl Iterator<Item = &Guest> {
    // SAFETY: the guests of calls in progress are alive, and stopped at a gate.
    let guests = thread.guests().map(|core: *mut Core| -> &Guest { unsafe { &*core } });
    guests.filter(|guest| guest.direct_deadline.get() != 0)
}

/// Like [`checkpoint`], but it runs no poll.
pub fn limits() -> Result<(), Halt> {
    let thread = Thread::current();
    // SAFETY: a supervision is listed only during its call.
    let Some(terms) = (unsafe { thread.supervision.get().as_ref() }) else {
        return Ok(());
    };
    thread.watch.cancelled.store(false, SeqCst);
    let now = watchdog::now();
    let (mut is_cancelled, mut is_late) = (terms.is_cancelled(), (1..=now).contains(&terms.deadline));
    for guest in directly_called(thread) {
        is_cancelled |= guest.canceller.as_ref().is_some_and(|it| it.call.load(SeqCst) & CANCELLED != 0);
        is_late |= direct_deadline(guest) <= now;
    }
    if is_cancelled || is_late {
        // An outer call may have to end as well.
        thread.watch.cancelled.fetch_or(is_cancelled, SeqCst);
        thread.watch.ask_attention();
        return Err(Cause::new(if is_cancelled { FaultKind::Cancelled } else { FaultKind::Timeout }).into());
    }
    Ok(())
}

#[cold]
fn take_stock(thread: &Thread) -> Result<(), Halt> {
    thread.watch.attention.store(false, SeqCst);
    heed_interrupt(thread)?;
    limits()?;
    // SAFETY: as in `limits`.
    let Some(terms) = (unsafe { thread.supervision.get().as_ref() }) else {
        return Ok(());
    };
    if terms.needs_watchdog() {
        watchdog::ensure_running().map_err(|error| Halt::Host(error.into()))?;
    }
    let own = directly_called(thread).find_map(|guest| guest.config.poll.as_ref().map(Arc::as_ptr));
    // SAFETY: the configuration outlives the call.
    let poll = own.filter(|_| !thread.belongs_to_domain.get()).or(terms.poll).map(|poll| unsafe { &*poll });
    masks::letting_signals_in(|| {
        let Some(poll) = poll else { return Ok(()) };
        interruptible(false, || catch_unwind(AssertUnwindSafe(|| stack::on_host_stack(poll))))
            .map_err(Halt::Panic)?
            .map_err(Halt::Host)
    })
}

pub(super) fn heed_interrupt(thread: &Thread) -> Result<(), Halt> {
    if thread.watch.interrupted.swap(false, SeqCst) { Err(Cause::new(FaultKind::Cancelled).into()) } else { Ok(()) }
}
