//! Time limits and cancellation, as the thread in a call sees them.

use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicUsize, compiler_fence};
use std::time::Duration;

use sfi_module::halt::Halt;
use sfi_module::{Cause, Error, FaultKind};
use sfi_os::sync::Finally;
use sfi_os::watchdog::{self, CANCELLED};

use crate::context::{Context, ThreadKind, UNSTAMPED};
use crate::host::suspended::SuspendedCall;
use crate::host::thread::{Supervision, Thread};

/// Of two deadlines, either of which may be zero for none.
#[inline]
pub(super) fn earlier(one: u64, other: u64) -> u64 {
    if one == 0 || other == 0 { one | other } else { one.min(other) }
}

impl Supervision {
    #[inline(always)]
    pub fn new(thread: &Thread, context: &Context) -> Self {
        let (settings, nested_in) = (&context.calls.settings, thread.enclosing_call());
        // SAFETY: a supervision is listed only while its call runs.
        let (deadline, ticks) = match unsafe { thread.supervision.get().as_ref() } {
            Some(outer) => (outer.deadline, outer.ticks),
            None if thread.has_suspended_calls() => inherit(thread, nested_in),
            None => (0, false),
        };
        // Nobody waits for a thread that the module started.
        let own_deadline = settings.timeout.filter(|_| context.calls.kind != ThreadKind::Own).map_or(0, deadline_after);
        Self {
            deadline: earlier(earlier(deadline, own_deadline), context.calls.deadline),
            ticks: ticks
                || settings.poll.is_some() && !thread.belongs_to_domain.get()
                || context.calls.has_timed_callee && context.calls.kind == ThreadKind::Only,
            has_threads: context.calls.kind != ThreadKind::Only,
            context: ptr::from_ref(context),
            outer: thread.supervision.get(),
            nested_in,
        }
    }

    /// # Safety
    ///
    /// What `new` was given must outlive this call.
    #[inline(always)]
    pub unsafe fn during<T>(&self, thread: &Thread, body: impl FnOnce() -> T) -> Result<T, Error> {
        // SAFETY: the outer call is running.
        let outer = unsafe { self.outer.as_ref() };
        if let Err(error) = publish(thread, Some(self)) {
            let _ = publish(thread, outer);
            return Err(error);
        }
        // SAFETY: the caller keeps the instance alive, and `body` is not using it at either point.
        let context = || -> &Context { unsafe { &*self.context } };
        start_call(thread, context());
        thread.gates.watch.set_interruptible(true);
        // Unwinding would leave the thread pointing at `self`. Calls catch the panics of the host's code further in.
        let on_unwind = Finally(|| std::process::abort());
        let result = body();
        std::mem::forget(on_unwind);
        thread.gates.watch.set_interruptible(false);
        if !context().cancel_word.is_null() && !thread.is_calling(context()) {
            end_call(context());
        }
        // The outer call has had the watchdog throughout, if it needs one.
        let _ = publish(thread, outer);
        Ok(result)
    }

    #[inline]
    pub(super) fn needs_watchdog(&self) -> bool {
        self.deadline != 0 || self.ticks || self.has_threads
    }
}

/// The deadline and the ticks of a call that starts while others are suspended.
#[cold]
fn inherit(thread: &Thread, nested_in: u64) -> (u64, bool) {
    thread.suspended().note_interleaving();
    let join = |(deadline, ticks), call: &SuspendedCall| (earlier(deadline, call.deadline), ticks | call.ticks);
    thread.suspended().with_chain(nested_in, |calls| calls.fold((0, false), join))
}

/// Makes these the thread's limits, for itself and for the watchdog.
#[inline(always)]
fn publish(thread: &Thread, limits: Option<&Supervision>) -> Result<(), Error> {
    let (watch, is_busy) = (&thread.gates.watch, limits.is_some());
    thread.supervision.set(limits.map_or(ptr::null(), ptr::from_ref));
    thread.allow_quick_calls(!is_busy);
    watch.deadline.store(limits.map_or(0, |limits| limits.deadline), Relaxed);
    watch.ticks.store(limits.is_some_and(|limits| limits.ticks), Relaxed);
    // The count is odd during a call. To the watchdog, a call and those that run while it is suspended are one.
    let calls = watch.calls.load(Relaxed);
    if is_busy == calls.is_multiple_of(2) && (is_busy || !thread.has_suspended_calls()) {
        watch.calls.store(calls + 1, Release);
    }
    compiler_fence(SeqCst);
    if limits.is_some_and(Supervision::needs_watchdog) { ensure_watchdog() } else { Ok(()) }
}

fn cancel_word(context: &Context) -> Option<&AtomicUsize> {
    // SAFETY: the instance keeps its canceller and its task alive.
    unsafe { context.cancel_word.as_ref() }
}

/// Lets a canceller find this thread.
#[inline]
fn start_call(thread: &Thread, context: &Context) {
    if let Some(call) = cancel_word(context).filter(|call| call.load(Relaxed) == 0) {
        call.store(ptr::from_ref(&thread.gates.watch).addr(), Release);
    }
}

/// For the end of an instance's last call.
#[inline]
pub fn end_call(context: &Context) {
    cancel_word(context).inspect(|call| call.store(0, Release));
}

/// For calls that go on after others have had the thread. What came due meanwhile is seen at the next checkpoint.
pub fn renew(thread: &Thread) {
    supervised(thread).for_each(|context| start_call(thread, context));
    // SAFETY: a supervision is listed only while its call runs.
    if publish(thread, unsafe { thread.supervision.get().as_ref() }).is_err() {
        thread.gates.watch.ask_attention();
    }
    let _ = check_limits();
}

fn deadline_after(limit: Duration) -> u64 {
    watchdog::now().saturating_add(limit.as_nanos().try_into().unwrap_or(u64::MAX))
}

/// A direct call from another domain makes no `Supervision`, and reads no clock. Its time runs from
/// the first tick or host function. This gives its deadline, or zero.
#[inline]
pub fn direct_deadline(context: &Context) -> u64 {
    if context.direct_deadline.get() == UNSTAMPED {
        let own = context.calls.settings.timeout.map_or(u64::MAX, deadline_after);
        context.direct_deadline.set(earlier(own, context.calls.deadline));
    }
    context.direct_deadline.get()
}

/// Runs the host's code from within a gate, safe from wake signals, or the arbiter from within the host's code.
pub fn interruptible<T>(is_interruptible: bool, body: impl FnOnce() -> T) -> T {
    let watch = &Thread::current().gates.watch;
    let was = watch.interruptible.load(Relaxed);
    watch.set_interruptible(is_interruptible);
    let result = body();
    watch.set_interruptible(was);
    result
}

/// The instances of the running calls that have limits: the direct ones, and then the others, each innermost first.
pub(super) fn supervised(thread: &Thread) -> impl Iterator<Item = &Context> {
    // SAFETY: these calls are running, so their instances and supervisions are alive, and the instances are stopped at a gate.
    unsafe {
        let direct = thread
            .contexts()
            .map(|context| -> &Context { &*context })
            .filter(|context| context.direct_deadline.get() != 0);
        let others = std::iter::successors(thread.supervision.get().as_ref(), |limits| limits.outer.as_ref());
        direct.chain(others.map(|limits| -> &Context { &*limits.context }))
    }
}

fn is_cancelled(context: &Context) -> bool {
    cancel_word(context).is_some_and(|call| call.load(SeqCst) & CANCELLED != 0)
}

/// Like a checkpoint, but it runs no poll. In the host's own code, it goes by the calls that that is nested in.
pub fn check_limits() -> Result<(), Halt> {
    let thread = Thread::current();
    thread.gates.watch.repeats_wake.store(false, SeqCst);
    // SAFETY: a supervision is listed only while its call runs.
    let mut deadline = unsafe { thread.supervision.get().as_ref() }.map_or(0, |limits| limits.deadline);
    let mut is_cancelled = false;
    let mut heed = |context: &Context, its_deadline| {
        is_cancelled |= self::is_cancelled(context);
        deadline = earlier(deadline, its_deadline);
    };
    supervised(thread).for_each(|context| heed(context, direct_deadline(context)));
    thread.with_enclosing_calls(|calls| calls.for_each(|call| heed(call.context(), call.deadline)));
    let is_late = deadline != 0 && deadline <= watchdog::now();
    if is_cancelled || is_late {
        // An outer call may have to end as well.
        thread.gates.watch.repeats_wake.fetch_or(is_cancelled, SeqCst);
        thread.gates.watch.ask_attention();
        return Err(Cause::new(if is_cancelled { FaultKind::Cancelled } else { FaultKind::Timeout }).into());
    }
    Ok(())
}

#[inline(always)]
pub(super) fn ensure_watchdog() -> Result<(), Error> {
    watchdog::ensure_running().map_err(Error::system("start the thread that enforces time limits"))
}
