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

use super::suspension::{Call, suspend};
use super::thread::Thread;
use super::{masks, registry, stack, watchdog};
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
    pub(super) deadline: u64,
    /// Whether to take stock at every tick: for the poll, or for direct calls with terms of their own.
    pub(super) ticks: bool,
    /// Whether it needs the watchdog's look at the signal handlers, one of which could be an escape.
    has_threads: bool,
    core: *const Core,
    /// That of the running call that made this one, if there is one.
    outer: *const Supervision,
    /// The serial number of the suspended call that all of those are nested in, or zero.
    pub(super) nested_in: u64,
}

/// Of two deadlines, either of which may be zero for none.
#[inline]
pub(super) fn earlier(one: u64, other: u64) -> u64 {
    if one == 0 || other == 0 { one | other } else { one.min(other) }
}

impl Supervision {
    #[inline(always)]
    pub fn new(thread: &Thread, guest: &Guest) -> Self {
        let (config, nested_in) = (&guest.config, thread.enclosing_call());
        // SAFETY: a supervision is listed only while its call runs.
        let (deadline, ticks) = match unsafe { thread.supervision.get().as_ref() } {
            Some(outer) => (outer.deadline, outer.ticks),
            None if thread.has_suspended_calls() => inherit(thread, nested_in),
            None => (0, false),
        };
        // Nobody waits for a thread that the module started.
        let own_deadline = config.timeout.filter(|_| !guest.is_own_thread()).map_or(0, deadline_after);
        Self {
            deadline: earlier(deadline, own_deadline),
            ticks: ticks
                || config.poll.is_some() && !thread.belongs_to_domain.get()
                || guest.has_timed_callee && guest.member.is_none(),
            has_threads: guest.member.is_some(),
            core: ptr::from_ref(guest).cast(),
            outer: thread.supervision.get(),
            nested_in,
        }
    }

    /// # Safety
    ///
    /// What `new` was given must outlive this call, and `body` must not unwind.
    #[inline(always)]
    pub unsafe fn during<T>(&self, thread: &Thread, body: impl FnOnce() -> T) -> Result<T, Error> {
        // SAFETY: the outer call is running.
        let outer = unsafe { self.outer.as_ref() };
        if let Err(error) = publish(thread, Some(self)) {
            let _ = publish(thread, outer);
            return Err(error);
        }
        // SAFETY: the caller keeps the guest alive, and `body` is not using it at either point.
        let guest = || -> &Guest { unsafe { &*self.core } };
        start_call(thread, guest());
        thread.watch.set_interruptible(true);
        let result = body();
        thread.watch.set_interruptible(false);
        if !guest().cancel_word.is_null() && !guest().is_in_a_call_on(thread) {
            end_call(guest());
        }
        // The outer call has had the watchdog throughout, if it needs one.
        let _ = publish(thread, outer);
        Ok(result)
    }

    #[inline]
    fn needs_watchdog(&self) -> bool {
        self.deadline != 0 || self.ticks || self.has_threads
    }
}

/// The deadline and the ticks of a call that starts while others are suspended.
#[cold]
fn inherit(thread: &Thread, nested_in: u64) -> (u64, bool) {
    thread.suspended().note_interleaving();
    let join = |(deadline, ticks), call: &Call| (earlier(deadline, call.deadline), ticks | call.ticks);
    thread.suspended().with_chain(nested_in, |calls| calls.fold((0, false), join))
}

/// Makes these the thread's terms, for itself and for the watchdog.
#[inline(always)]
fn publish(thread: &Thread, terms: Option<&Supervision>) -> Result<(), Error> {
    let (watch, is_busy) = (&thread.watch, terms.is_some());
    thread.supervision.set(terms.map_or(ptr::null(), ptr::from_ref));
    thread.allow_quick_calls(!is_busy);
    watch.deadline.store(terms.map_or(0, |terms| terms.deadline), Relaxed);
    watch.ticks.store(terms.is_some_and(|terms| terms.ticks), Relaxed);
    // To the watchdog, a call and those that run while it is suspended are one.
    let calls = watch.calls.load(Relaxed);
    if is_busy == calls.is_multiple_of(2) && (is_busy || !thread.has_suspended_calls()) {
        watch.calls.store(calls + 1, Release);
    }
    compiler_fence(SeqCst);
    if terms.is_some_and(Supervision::needs_watchdog) { watchdog::ensure_running() } else { Ok(()) }
}

fn cancel_word(guest: &Guest) -> Option<&AtomicUsize> {
    // SAFETY: the guest keeps its canceller and its task alive.
    unsafe { guest.cancel_word.as_ref() }
}

/// Lets a canceller find this thread.
#[inline]
fn start_call(thread: &Thread, guest: &Guest) {
    if let Some(call) = cancel_word(guest).filter(|call| call.load(Relaxed) == 0) {
        call.store(ptr::from_ref(&thread.watch).addr(), Release);
    }
}

/// For the end of a guest's last call.
#[inline]
pub fn end_call(guest: &Guest) {
    cancel_word(guest).inspect(|call| call.store(0, Release));
}

/// For calls that go on after others have had the thread. What came due meanwhile is seen at the next checkpoint.
pub fn renew(thread: &Thread) {
    supervised(thread).for_each(|guest| start_call(thread, guest));
    // SAFETY: a supervision is listed only while its call runs.
    if publish(thread, unsafe { thread.supervision.get().as_ref() }).is_err() {
        thread.watch.ask_attention();
    }
    let _ = limits();
}

fn deadline_after(limit: Duration) -> u64 {
    watchdog::now().saturating_add(limit.as_nanos().try_into().unwrap_or(u64::MAX))
}

/// A direct call from another domain makes no `Supervision`, and reads no clock. Its time runs from
/// the first tick or host function. This gives its deadline, or zero.
#[inline]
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

/// For a wait that the loader's code or the host's may be making.
pub fn checkpoint_anywhere() -> Result<(), Halt> {
    if Thread::current().supervision.get().is_null() { limits() } else { checkpoint() }
}

/// Decides whether the innermost call may go on.
#[inline]
pub fn checkpoint() -> Result<(), Halt> {
    let thread = Thread::current();
    if thread.watch.attention.load(Relaxed) { take_stock(thread) } else { Ok(()) }
}

/// The guests of the running calls that have terms: the direct ones, and then the others, each innermost first.
fn supervised(thread: &Thread) -> impl Iterator<Item = &Guest> {
    // SAFETY: these calls are running, so their guests and supervisions are alive, and the guests are stopped at a gate.
    unsafe {
        let direct = thread.guests().map(|core| -> &Guest { &*core }).filter(|guest| guest.direct_deadline.get() != 0);
        let others = std::iter::successors(thread.supervision.get().as_ref(), |terms| terms.outer.as_ref());
        direct.chain(others.map(|terms| -> &Guest { &*terms.core }))
    }
}

fn is_cancelled(guest: &Guest) -> bool {
    cancel_word(guest).is_some_and(|call| call.load(SeqCst) & CANCELLED != 0)
}

/// Like [`checkpoint`], but it runs no poll. In the host's own code, it goes by the calls that that is nested in.
pub fn limits() -> Result<(), Halt> {
    let thread = Thread::current();
    thread.watch.cancelled.store(false, SeqCst);
    // SAFETY: a supervision is listed only while its call runs.
    let mut deadline = unsafe { thread.supervision.get().as_ref() }.map_or(0, |terms| terms.deadline);
    let mut is_cancelled = false;
    let mut heed = |guest: &Guest, its_deadline| {
        is_cancelled |= self::is_cancelled(guest);
        deadline = earlier(deadline, its_deadline);
    };
    supervised(thread).for_each(|guest| heed(guest, direct_deadline(guest)));
    thread.with_enclosing_calls(|calls| calls.for_each(|call| heed(call.guest(), call.deadline)));
    let is_late = deadline != 0 && deadline <= watchdog::now();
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
    // SAFETY: a supervision is listed only while its call runs.
    let Some(terms) = (unsafe { thread.supervision.get().as_ref() }) else {
        return Ok(());
    };
    if terms.needs_watchdog() {
        watchdog::ensure_running().map_err(|error| Halt::Host(error.into()))?;
    }
    let poll_of = |guest: &Guest| guest.config.poll.clone().filter(|_| !thread.belongs_to_domain.get());
    let inherited = || thread.with_enclosing_calls(|calls| calls.filter_map(|call| poll_of(call.guest())).next());
    let poll = supervised(thread).find_map(poll_of).or_else(inherited);
    masks::letting_signals_in(|| {
        let Some(poll) = poll else { return Ok(()) };
        let run = || stack::on_host_stack(|| suspend(|_| poll()));
        interruptible(false, || catch_unwind(AssertUnwindSafe(run))).map_err(Halt::Panic)?.map_err(Halt::Host)
    })
}

pub(super) fn heed_interrupt(thread: &Thread) -> Result<(), Halt> {
    if thread.watch.interrupted.swap(false, SeqCst) { Err(Cause::new(FaultKind::Cancelled).into()) } else { Ok(()) }
}
