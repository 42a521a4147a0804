//! What the loader keeps for each thread that enters a domain.

use std::any::Any;
use std::arch::global_asm;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use sfi_module::Error;
use sfi_os::signals::alternate_stack::AlternateStack;
use sfi_os::signals::mask::{CLAIMED_MASK, WAKE_SIGNAL, bit, change_mask};
use sfi_os::sync::{Mutex, locked};
use sfi_os::{stack, watchdog};

use crate::arch::machine;
use crate::context::{CallFrame, Context, GateState};
use crate::host::suspended::{NEAR, Suspended, SuspendedCall};

/// What a call leaves of the host's stack for the arbiter, host functions and reports.
const STACK_RESERVE: usize = 96 << 10;

/// The bound on nesting where the stack's size is unknown, as on a coroutine's.
const DEEPEST_ON_UNKNOWN_STACK: usize = 16;

/// The ids of the threads that have ended while a call of theirs was suspended.
static ENDED_IN_A_CALL: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// All zeros at first. It is in initial-exec storage, at one offset from `%fs` in every thread, so
/// that the gates can reach it with no host address and a signal handler with no allocation.
#[repr(C)]
pub struct Thread {
    pub gates: GateState,
    /// `gates.stack_span`, or zero while every call must be a careful one.
    pub quick_span: Cell<usize>,
    own_stack: Cell<(usize, usize)>,
    signal_stack: AlternateStack,
    prepared: Cell<bool>,
    /// Whether the host may have changed the signal stack or mask since `prepare`.
    doubted: Cell<bool>,
    /// Whether the thread was last seen to block a signal that the loader needs.
    pub blocks_signals: Cell<bool>,
    /// The same, less the wake signal, which a quick call can do without. PostgreSQL blocks that one.
    blocks_faults: Cell<bool>,
    pub(super) supervision: Cell<*const Supervision>,
    /// Whether a module started it.
    pub belongs_to_domain: Cell<bool>,
    /// The mask that a call of a module with threads has replaced, while `watch.holds_signals`.
    pub(super) own_mask: Cell<u64>,
    resources: Cell<*mut Resources>,
    pub(super) masks: Replaced,
    /// How many of the host's functions are running, or waiting on another coroutine.
    pub(super) suspensions: Cell<u32>,
    suspended: Cell<*mut Suspended>,
}

/// The limits of one call. They bind the calls nested in it too, in any domain.
pub struct Supervision {
    /// Zero for none.
    pub(super) deadline: u64,
    /// Whether to take stock at every tick: for the poll, or for direct calls with limits of their own.
    pub(super) ticks: bool,
    /// Whether it needs the watchdog's look at the signal handlers, one of which could be an escape.
    pub(super) has_threads: bool,
    pub(super) context: *const Context,
    /// That of the running call that made this one, if there is one.
    pub(super) outer: *const Supervision,
    /// The serial number of the suspended call that all of those are nested in, or zero.
    pub(super) nested_in: u64,
}

/// The calls on a thread that have replaced its mask. With coroutines they may end in any order.
pub(super) struct Replaced {
    pub count: Cell<u32>,
    /// What the first of them found, which the last puts back.
    pub first: Cell<u64>,
    /// Goes up as each ends.
    pub restored: Cell<u32>,
}

/// Something that a domain keeps for a host thread.
pub trait Resource: Any {
    fn on_thread_exit(&self);
}

/// By a key that each keeps unique.
pub type Resources = RefCell<BTreeMap<usize, Arc<dyn Resource>>>;

global_asm!(
    ".pushsection .tbss.sfi_thread, \"awT\", @nobits",
    ".globl sfi_thread",
    ".hidden sfi_thread",
    ".type sfi_thread, @tls_object",
    ".balign 16",
    "sfi_thread: .zero {size}",
    ".size sfi_thread, {size}",
    ".popsection",
    size = const size_of::<Thread>(),
);

impl Thread {
    /// Never zero, and never used again, unlike the address of a thread's control block. A lock has its two low bits.
    #[inline]
    pub fn id() -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(4);
        let known = &Self::current().gates.known_id;
        if known.get() == 0 {
            known.set(NEXT.fetch_add(4, Relaxed));
        }
        known.get()
    }

    pub fn has_ended_in_a_call(id: usize) -> bool {
        locked(&ENDED_IN_A_CALL).contains(&id)
    }

    /// The reference cannot leave the thread, as a `Thread` is not `Sync`.
    #[inline(always)]
    pub fn current() -> &'static Self {
        // SAFETY: `sfi_thread` has this type's size, and all zeros is a value of it.
        unsafe {
            &*ptr::with_exposed_provenance(
                machine::thread_pointer().wrapping_add_signed(machine::thread_block_offset()),
            )
        }
    }

    /// One comparison shows that the thread is prepared, unsupervised, and has stack to spare.
    #[inline(always)]
    pub fn allows_quick_call() -> bool {
        let thread = Self::current();
        stack::pointer().wrapping_sub(thread.gates.stack_floor.get()) < thread.quick_span.get()
    }

    /// The domains of the calls that are running, innermost first: those that are not suspended.
    /// Use it before any of them returns.
    #[inline(always)]
    pub fn contexts(&self) -> impl Iterator<Item = *mut Context> {
        // SAFETY: a frame is visible only while it is on the stack that is in use.
        let visible = |frame| unsafe { CallFrame::visible(frame) };
        std::iter::successors(visible(self.gates.frame.get()), move |frame| visible(frame.outer))
            .map(|frame| frame.context)
    }

    /// The instance of a call of the domain at `base` that is running or suspended.
    pub fn context_at(&self, base: u64) -> Option<*mut Context> {
        // SAFETY: the instances of calls in progress are alive.
        let running = self.contexts().find(|&context| unsafe { (*context).base }.get() == base);
        running.or_else(|| self.has_suspended_calls().then(|| self.suspended().context_at(base))?)
    }

    pub fn is_inside(&self, base: u64) -> bool {
        self.context_at(base).is_some()
    }

    #[inline]
    pub fn has_suspended_calls(&self) -> bool {
        self.suspensions.get() != 0
    }

    #[inline]
    pub fn suspended(&self) -> &Suspended {
        if self.suspended.get().is_null() {
            self.suspended.set(Box::into_raw(Box::new(Suspended::new())));
        }
        // SAFETY: it is freed only as the thread ends.
        unsafe { &*self.suspended.get() }
    }

    /// The serial number of the suspended call in which the running code is nested, or zero.
    #[inline(always)]
    pub(super) fn enclosing_call(&self) -> u64 {
        // SAFETY: a supervision is listed only while its call runs.
        match unsafe { self.supervision.get().as_ref() } {
            Some(limits) => limits.nested_in,
            // A quick call starts only when no call is suspended.
            None if !self.has_suspended_calls() || self.contexts().next().is_some() => 0,
            None => self.suspended().enclosing(&self.own_stack()),
        }
    }

    /// Goes through the suspended calls in which the running code is nested, from the inside out.
    pub fn with_enclosing_calls<T>(&self, body: impl FnOnce(&mut dyn Iterator<Item = &SuspendedCall>) -> T) -> T {
        match self.enclosing_call() {
            0 => body(&mut std::iter::empty()),
            serial => self.suspended().with_chain(serial, body),
        }
    }

    pub fn own_stack(&self) -> Range<usize> {
        let (start, end) = self.own_stack.get();
        start..end
    }

    /// The innermost call of an instance in which the running code is surely nested.
    pub fn surely_enclosing(&self, context: *mut Context) -> Option<SuspendedCall> {
        let mut inner = stack::pointer();
        let is_sure = |call: &&SuspendedCall| {
            let place = call.place.addr();
            let is_near = place.wrapping_sub(std::mem::replace(&mut inner, place)) < NEAR;
            (is_near || call.coroutine != 0) && !call.is_overtaken
        };
        self.with_enclosing_calls(|calls| calls.take_while(is_sure).find(|call| call.context == context).copied())
    }

    /// Whether a call of this context is running or suspended.
    #[inline(always)]
    pub fn is_calling(&self, context: &Context) -> bool {
        context.calls.suspended.get() != 0 || self.contexts().any(|running| ptr::eq(running, context))
    }

    /// Forgets the suspended calls of a context. None of them can go on afterwards.
    pub fn abandon(&self, context: *mut Context) {
        self.suspensions.set(self.suspensions.get() - self.suspended().abandon(context));
    }

    #[inline]
    pub fn resources(&self) -> &Resources {
        if self.resources.get().is_null() {
            self.resources.set(Box::into_raw(Box::default()));
        }
        // SAFETY: it is freed only as the thread ends.
        unsafe { &*self.resources.get() }
    }

    /// Whether the thread is prepared, and on its own stack with room to spare.
    #[inline]
    pub fn is_ready(&self) -> bool {
        stack::pointer().wrapping_sub(self.gates.stack_floor.get()) < self.gates.stack_span.get()
    }

    /// Decides whether a careful call may start here.
    #[inline]
    pub fn admit(&'static self) -> Result<(), Error> {
        if self.is_ready() { Ok(()) } else { self.admit_elsewhere() }
    }

    #[cold]
    fn admit_elsewhere(&'static self) -> Result<(), Error> {
        if !self.prepared.get() || self.doubted.get() {
            self.prepare()?;
        }
        let here = stack::pointer();
        if self.is_in_signal_handler() {
            return Err(Error::invalid("a signal handler cannot call into a domain"));
        }
        let is_known = here.wrapping_sub(self.gates.stack_floor.get()) < self.gates.stack_span.get();
        let depth = || self.contexts().count() + self.with_enclosing_calls(|calls| calls.count());
        if (self.own_stack().start..self.gates.stack_floor.get()).contains(&here)
            || !is_known && depth() >= DEEPEST_ON_UNKNOWN_STACK
        {
            return Err(Error::TooDeep);
        }
        Ok(())
    }

    /// It can tell only on a prepared thread.
    pub fn is_in_signal_handler(&self) -> bool {
        let here = stack::pointer();
        // SAFETY: the instances of calls in progress are alive.
        let is_in = |context: *mut Context| unsafe { (*context).base }.offset_of(here as u64).is_some();
        self.signal_stack.contains(here) || self.contexts().next().is_some_and(is_in)
    }

    /// Readies the thread for calls, or checks again what the host may have changed since.
    pub fn prepare(&'static self) -> Result<(), Error> {
        // A call can end with the module's calls unreturned, and the processor would then refuse the gate's own return for ever.
        if stack::has_shadow() {
            return Err(Error::invalid(
                "a thread with a shadow stack cannot enter a domain; start the host with GLIBC_TUNABLES=glibc.cpu.hwcaps=-SHSTK",
            ));
        }
        if !self.prepared.get() {
            call_at_thread_exit().map_err(Error::system("register a thread"))?;
            let Range { start, end } = stack::learn_bounds();
            self.own_stack.set((start, end));
        }
        self.ensure_signal_stack()?;
        if !self.prepared.replace(true) {
            self.gates.watch.adopt(Self::id());
            watchdog::watches().push(&self.gates.watch);
        }
        self.doubted.set(false);
        let reserve = STACK_RESERVE.min(self.own_stack().len() / 2);
        self.gates.stack_floor.set(self.own_stack().start + reserve);
        self.gates.stack_span.set(self.own_stack().len() - reserve);
        // A call in progress may have unblocked them for its duration.
        let is_in_a_call = self.contexts().next().is_some() || self.has_suspended_calls();
        let blocked = change_mask(libc::SIG_BLOCK, 0) & CLAIMED_MASK;
        let (signals, faults) = (blocked != 0, blocked & !bit(WAKE_SIGNAL) != 0);
        self.blocks_signals.set(signals || is_in_a_call && self.blocks_signals.get());
        self.blocks_faults.set(faults || is_in_a_call && self.blocks_faults.get());
        self.allow_quick_calls(self.supervision.get().is_null());
        Ok(())
    }

    /// Makes the next call [`prepare`](Self::prepare) first. It is safe in a signal handler.
    pub fn doubt(&self) {
        self.doubted.set(true);
        self.gates.stack_span.set(0);
        self.quick_span.set(0);
    }

    /// Whether the host has, or may since have, blocked any of the loader's signals.
    #[inline]
    pub fn may_block_signals(&self) -> bool {
        self.doubted.get() || self.blocks_signals.get()
    }

    #[inline]
    pub(super) fn allow_quick_calls(&self, allow: bool) {
        let allow = allow && !self.blocks_faults.get() && !self.has_suspended_calls();
        (self.quick_span).set(if allow { self.gates.stack_span.get() } else { 0 });
    }

    pub(super) fn ensure_signal_stack(&self) -> Result<(), Error> {
        let outcome = self.signal_stack.ensure(|address| self.own_stack().contains(&address));
        outcome.map_err(Error::system("make a signal stack"))
    }
}

/// A key's destructor, unlike a `thread_local!`'s, does not run before the host's `atexit` code.
fn call_at_thread_exit() -> io::Result<()> {
    static KEY: Mutex<Option<Result<libc::pthread_key_t, i32>>> = Mutex::new(None);
    let key = *locked(&KEY).get_or_insert_with(|| {
        let mut key = 0;
        // SAFETY: it writes `key`.
        match unsafe { libc::pthread_key_create(&mut key, Some(at_thread_exit)) } {
            0 => Ok(key),
            code => Err(code),
        }
    });
    let key = key.map_err(io::Error::from_raw_os_error)?;
    // SAFETY: the key exists. The value is never read, and only has to be other than null.
    match unsafe { libc::pthread_setspecific(key, ptr::dangling()) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

extern "C" fn at_thread_exit(_: *mut c_void) {
    let thread = Thread::current();
    thread.prepared.set(false);
    thread.doubt();
    let resources = thread.resources.replace(ptr::null_mut());
    if !resources.is_null() {
        // SAFETY: it is from `Thread::resources`.
        unsafe { Box::from_raw(resources) }.into_inner().values().for_each(|it| it.on_thread_exit());
    }
    if thread.suspensions.take() != 0 {
        locked(&ENDED_IN_A_CALL).push(Thread::id());
    }
    let suspended = thread.suspended.replace(ptr::null_mut());
    if !suspended.is_null() {
        // SAFETY: it is from `Thread::suspended`.
        drop(unsafe { Box::from_raw(suspended) });
    }
    watchdog::watches().retain(|&watch| !ptr::eq(watch, &thread.gates.watch));
    thread.signal_stack.release();
}
