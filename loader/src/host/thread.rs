//! What the loader keeps for each thread that enters a domain.

use std::arch::{asm, global_asm};
use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, ptr};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::supervision::Supervision;
use super::suspension::{Call, Suspended};
use super::watchdog::Watch;
use super::{masks, registry, requirements};
use crate::Error;
use crate::guest::Core;
use crate::sync::{Mutex, locked};
use crate::threads::seats::Taken;
use crate::x86::gates::{Frame, GateState};

/// The host's own handlers run on it too.
const SIGNAL_STACK_SIZE: usize = 256 << 10;
const SMALLEST_SIGNAL_STACK: usize = 64 << 10;
const SIGNAL_STACK_GUARD: usize = 64 << 10;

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
    pub(super) gates: GateState,
    /// A call may start when `%rsp` is at most `stack_span` above this.
    pub stack_floor: Cell<usize>,
    /// `stack_span`, or zero while every call must be a careful one.
    pub quick_span: Cell<usize>,
    pub stack_span: Cell<usize>,
    /// Zero until [`Thread::id`] is first asked for.
    pub known_id: Cell<usize>,
    stack_end: Cell<usize>,
    stack_size: Cell<usize>,
    signal_stack: Cell<(usize, usize)>,
    /// The mapping that the loader made for the signal stack, if it had to.
    own_signal_stack: Cell<*mut c_void>,
    prepared: Cell<bool>,
    /// Whether the host may have changed the signal stack or mask since `prepare`.
    doubted: Cell<bool>,
    /// Whether the thread was last seen to block a signal that the loader needs.
    pub(super) blocks_signals: Cell<bool>,
    /// The same, less the nudge, which a quick call can do without. PostgreSQL blocks that one.
    blocks_faults: Cell<bool>,
    pub(super) supervision: Cell<*const Supervision>,
    /// Whether a module started it.
    pub belongs_to_domain: Cell<bool>,
    /// The mask that a call of a module with threads has replaced, while `watch.holds_signals`.
    pub(super) own_mask: Cell<u64>,
    seats: Cell<*mut Taken>,
    pub(super) masks: masks::Replaced,
    /// How many of the host's functions are running, or waiting on another coroutine.
    pub(super) suspensions: Cell<u32>,
    suspended: Cell<*mut Suspended>,
    pub watch: Watch,
}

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

#[inline(always)]
pub(super) fn stack_pointer() -> usize {
    let rsp;
    // SAFETY: it reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) rsp, options(nomem, nostack, preserves_flags)) };
    rsp
}

impl Thread {
    /// From `%fs`.
    #[inline(always)]
    pub fn offset() -> isize {
        let offset;
        // SAFETY: it reads a constant of the process.
        unsafe {
            asm!("mov sfi_thread@gottpoff(%rip), {}", out(reg) offset,
                options(att_syntax, pure, nomem, nostack, preserves_flags));
        }
        offset
    }

    /// Never zero, and never used again, unlike the address of a thread's control block. A lock has its two low bits.
    #[inline]
    pub fn id() -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(4);
        let known = &Self::current().known_id;
        if known.get() == 0 {
            known.set(NEXT.fetch_add(4, Relaxed));
        }
        known.get()
    }

    pub fn has_ended_in_a_call(id: usize) -> bool {
        locked(&ENDED_IN_A_CALL).contains(&id)
    }

    /// The address of this thread's control block.
    #[inline(always)]
    pub fn pointer() -> usize {
        let pointer;
        // SAFETY: the x86-64 ABI keeps the thread pointer at `%fs:0`.
        unsafe {
            asm!("mov {}, fs:0", out(reg) pointer, options(pure, readonly, nostack, preserves_flags));
        }
        pointer
    }

    /// The reference cannot leave the thread, as a `Thread` is not `Sync`.
    #[inline(always)]
    pub fn current() -> &'static Self {
        // SAFETY: `sfi_thread` has this type's size, and all zeros is a value of it.
        unsafe { &*ptr::with_exposed_provenance(Self::pointer().wrapping_add_signed(Self::offset())) }
    }

    /// One comparison shows that the thread is prepared, unsupervised, and has stack to spare.
    #[inline(always)]
    pub fn allows_quick_call() -> bool {
        let thread = Self::current();
        stack_pointer().wrapping_sub(thread.stack_floor.get()) < thread.quick_span.get()
    }

    /// The domains of the calls that are running, innermost first: those that are not suspended.
    /// Use it before any of them returns.
    #[inline(always)]
    pub fn guests(&self) -> impl Iterator<Item = *mut Core> {
        // SAFETY: a frame is visible only while it is on the stack that is in use.
        let visible = |frame| unsafe { Frame::visible(frame) };
        std::iter::successors(visible(self.gates.frame.get()), move |frame| visible(frame.outer))
            .map(|frame| frame.guest)
    }

    /// The guest of a call of the domain at `base` that is running or suspended.
    pub fn guest_at(&self, base: u64) -> Option<*mut Core> {
        // SAFETY: the guests of calls in progress are alive.
        let running = self.guests().find(|&core| unsafe { (*core).base } == base);
        running.or_else(|| self.has_suspended_calls().then(|| self.suspended().guest_at(base))?)
    }

    pub fn is_inside(&self, base: u64) -> bool {
        self.guest_at(base).is_some()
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
            Some(terms) => terms.nested_in,
            // A quick call starts only when no call is suspended.
            None if !self.has_suspended_calls() || self.guests().next().is_some() => 0,
            None => self.suspended().enclosing(),
        }
    }

    /// Goes through the suspended calls in which the running code is nested, from the inside out.
    pub fn with_enclosing_calls<T>(&self, body: impl FnOnce(&mut dyn Iterator<Item = &Call>) -> T) -> T {
        match self.enclosing_call() {
            0 => body(&mut std::iter::empty()),
            serial => self.suspended().with_chain(serial, body),
        }
    }

    pub(super) fn is_on_own_stack(&self, address: usize) -> bool {
        address.wrapping_sub(self.stack_end.get()) < self.stack_size.get()
    }

    #[inline]
    pub fn seats(&self) -> &Taken {
        if self.seats.get().is_null() {
            self.seats.set(Box::into_raw(Box::default()));
        }
        // SAFETY: it is freed only as the thread ends.
        unsafe { &*self.seats.get() }
    }

    /// Whether the thread is prepared, and on its own stack with room to spare.
    #[inline]
    pub fn is_ready(&self) -> bool {
        stack_pointer().wrapping_sub(self.stack_floor.get()) < self.stack_span.get()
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
        let here = stack_pointer();
        if self.is_in_signal_handler() {
            return Err(Error::invalid("a signal handler cannot call into a domain"));
        }
        let is_known = here.wrapping_sub(self.stack_floor.get()) < self.stack_span.get();
        let depth = || self.guests().count() + self.with_enclosing_calls(|calls| calls.count());
        if (self.stack_end.get()..self.stack_floor.get()).contains(&here)
            || !is_known && depth() >= DEEPEST_ON_UNKNOWN_STACK
        {
            return Err(Error::TooDeep);
        }
        Ok(())
    }

    /// False wherever the stack's size is unknown.
    pub fn has_stack_for(&self, bytes: usize) -> bool {
        (bytes..self.stack_size.get()).contains(&stack_pointer().wrapping_sub(self.stack_end.get()))
    }

    /// It can tell only on a prepared thread.
    pub fn is_in_signal_handler(&self) -> bool {
        let (here, (signal_stack, size)) = (stack_pointer(), self.signal_stack.get());
        // SAFETY: the guests of calls in progress are alive.
        let is_in = |guest: *mut Core| unsafe { (*guest).base } >> 32 == here as u64 >> 32;
        here.wrapping_sub(signal_stack) < size || self.guests().next().is_some_and(is_in)
    }

    /// Readies the thread for calls, or checks again what the host may have changed since.
    pub fn prepare(&'static self) -> Result<(), Error> {
        requirements::refuse_shadow_stack()?;
        if !self.prepared.get() {
            call_at_thread_exit().map_err(Error::system("register a thread"))?;
            let (end, size) = stack_bounds().unwrap_or_default();
            self.stack_end.set(end);
            self.stack_size.set(size);
        }
        (self.ensure_signal_stack()).map_err(Error::system("make a signal stack"))?;
        if !self.prepared.replace(true) {
            self.watch.adopt();
            registry::lock().push(&self.watch);
        }
        self.doubted.set(false);
        let reserve = STACK_RESERVE.min(self.stack_size.get() / 2);
        self.stack_floor.set(self.stack_end.get() + reserve);
        self.stack_span.set(self.stack_size.get() - reserve);
        // A call in progress may have unblocked them for its duration.
        let is_in_a_call = self.guests().next().is_some() || self.has_suspended_calls();
        let (signals, faults) = masks::any_blocked();
        self.blocks_signals.set(signals || is_in_a_call && self.blocks_signals.get());
        self.blocks_faults.set(faults || is_in_a_call && self.blocks_faults.get());
        self.allow_quick_calls(self.supervision.get().is_null());
        Ok(())
    }

    /// Makes the next call [`prepare`](Self::prepare) first. It is safe in a signal handler.
    pub(super) fn doubt(&self) {
        self.doubted.set(true);
        self.stack_span.set(0);
        self.quick_span.set(0);
    }

    #[inline]
    pub(super) fn allow_quick_calls(&self, allow: bool) {
        let allow = allow && !self.blocks_faults.get() && !self.has_suspended_calls();
        (self.quick_span).set(if allow { self.stack_span.get() } else { 0 });
    }

    pub(super) fn ensure_signal_stack(&self) -> io::Result<()> {
        let mut stack = swap_signal_stack(None)?;
        // A handler that runs within the thread's own stack would pass for ordinary code.
        let is_within = self.is_on_own_stack(stack.ss_sp as usize);
        if stack.ss_flags & libc::SS_ONSTACK == 0
            && (stack.ss_flags != 0 || stack.ss_size < SMALLEST_SIGNAL_STACK || is_within)
        {
            if self.own_signal_stack.get().is_null() {
                let size = SIGNAL_STACK_GUARD + SIGNAL_STACK_SIZE;
                let access = ProtFlags::READ | ProtFlags::WRITE;
                // SAFETY: a new mapping, whose lowest pages become its guard.
                unsafe {
                    let flags = MapFlags::PRIVATE | MapFlags::STACK;
                    let mapping = mm::mmap_anonymous(ptr::null_mut(), size, access, flags)?;
                    self.own_signal_stack.set(mapping);
                    mm::mprotect(mapping, SIGNAL_STACK_GUARD, MprotectFlags::empty())?;
                }
            }
            stack = libc::stack_t {
                ss_sp: self.own_signal_stack.get().wrapping_byte_add(SIGNAL_STACK_GUARD),
                ss_flags: 0,
                ss_size: SIGNAL_STACK_SIZE,
            };
            swap_signal_stack(Some(&stack))?;
        }
        self.signal_stack.set((stack.ss_sp as usize, stack.ss_size));
        Ok(())
    }
}

fn swap_signal_stack(new: Option<&libc::stack_t>) -> io::Result<libc::stack_t> {
    let mut old = MaybeUninit::uninit();
    // SAFETY: a stack that is installed stays mapped until it is taken out again.
    unsafe {
        match libc::sigaltstack(new.map_or(ptr::null(), ptr::from_ref), old.as_mut_ptr()) {
            0 => Ok(old.assume_init()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// The lowest address and the size of this thread's stack.
fn stack_bounds() -> Option<(usize, usize)> {
    let (mut attributes, mut end, mut size) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the attributes are read only once they are filled in, and then destroyed.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut end, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some((end as usize, size))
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
    let seats = thread.seats.replace(ptr::null_mut());
    if !seats.is_null() {
        // SAFETY: it is from `Thread::seats`.
        unsafe { Box::from_raw(seats) }.into_inner().values().for_each(|seat| seat.abandon());
    }
    if thread.suspensions.take() != 0 {
        locked(&ENDED_IN_A_CALL).push(Thread::id());
    }
    let suspended = thread.suspended.replace(ptr::null_mut());
    if !suspended.is_null() {
        // SAFETY: it is from `Thread::suspended`.
        drop(unsafe { Box::from_raw(suspended) });
    }
    registry::lock().retain(|&watch| !ptr::eq(watch, &thread.watch));
    let mapping = thread.own_signal_stack.replace(ptr::null_mut());
    let none = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
    if !mapping.is_null() && swap_signal_stack(Some(&none)).is_ok() {
        // SAFETY: the mapping is ours, and no longer the signal stack.
        let _ = unsafe { mm::munmap(mapping, SIGNAL_STACK_GUARD + SIGNAL_STACK_SIZE) };
    }
}
