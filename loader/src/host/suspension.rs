//! Calls that wait for the host's code, which may switch to another coroutine and need never come back.
//!
//! A call keeps its state on the host's stack. Another coroutine may overwrite that stack, as a greenlet does, or free it.
//! So before the host's code runs, the call is *suspended*: the thread forgets all that is on the stack, and lists on
//! the heap the little that other calls must know. Suspended calls may then go on in any order.
//!
//! A later call is *nested* in a suspended one if it runs further down the same stack, and then keeps the outer call's
//! time limit. That is only a guess, as a coroutine's stack may be an array on the thread's. So it goes on down the
//! module's stack only if it is too near to be on another, or the host names its coroutines. Any other call gets a
//! module stack of its own. A call that its outer call *overtakes* all the same ends with an error.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::masks;
use super::supervision::{self, Supervision};
use super::thread::{Thread, stack_pointer};
use crate::guest::{Core, Halt, flag};
use crate::x86::gates::Frame;
use crate::x86::registers::Registers;
use crate::{Error, Guest};

/// A call this near below another is on the same stack, if that has the 10 KiB that a call needs.
const NEAR: usize = 8 << 10;

/// Each thread's serial numbers start at a multiple of this, so that no two suspensions in a process share one.
const SERIALS_PER_THREAD: u64 = 1 << 40;

/// One thread's suspended calls.
#[derive(Default)]
pub struct Suspended {
    /// Oldest first. Calls between domains are suspended together, and share a serial number.
    calls: RefCell<Vec<Call>>,
    last_serial: Cell<u64>,
    /// That of the suspension that has begun last, or begun again.
    latest: Cell<u64>,
    /// Goes up whenever a call starts or goes on while another is suspended.
    interleavings: Cell<u64>,
    /// What the host calls the coroutine that is running, or zero.
    coroutine: Cell<usize>,
}

/// What others may know of a suspended call.
#[derive(Clone, Copy)]
pub struct Call {
    /// It stays alive for as long as the call is listed.
    pub core: *mut Core,
    pub serial: u64,
    /// The serial number of the call that it is nested in, or zero.
    outer: u64,
    /// Where its [`Suspension`] is, on a stack that may be gone.
    place: *const Suspension,
    coroutine: usize,
    /// Zero for none.
    pub deadline: u64,
    pub ticks: bool,
    /// These four are the guest's, which other calls change.
    pub stack_pointer: u64,
    pub borrowed_stack: u64,
    direct_deadline: u64,
    is_careful: bool,
    /// Whether the thread has been seen above it on the same stack, so that nothing can be nested in it.
    is_left: bool,
    is_overtaken: bool,
}

/// What the thread forgets, kept on the suspended call's own stack.
#[repr(C)]
pub struct Suspension {
    /// It comes first, where finding it shows that the stack is still there. Zero once the call has gone on.
    live_serial: Cell<u64>,
    serial: u64,
    thread: &'static Thread,
    frame: *const Frame,
    supervision: *const Supervision,
    interleavings: Cell<u64>,
    restored_masks: Cell<u32>,
    /// The address of a wrapper's crossing, while that is lent.
    pub lent_crossing: Cell<usize>,
}

/// Runs the host's code.
#[inline(always)]
pub fn suspend<T>(body: impl FnOnce(&Suspension) -> T) -> T {
    let thread = Thread::current();
    let last_serial = &thread.suspended().last_serial;
    last_serial.set(last_serial.get() + 1);
    let suspension = Suspension {
        live_serial: Cell::new(0),
        serial: last_serial.get(),
        thread,
        frame: thread.gates.frame.get(),
        supervision: thread.supervision.get(),
        interleavings: Cell::new(0),
        restored_masks: Cell::new(0),
        lent_crossing: Cell::new(0),
    };
    suspension.begin();
    // A destructor that runs only in an unwinding leaves the usual way in line.
    let on_unwind = Finally(|| suspension.end());
    let result = body(&suspension);
    std::mem::forget(on_unwind);
    suspension.end();
    result
}

/// Acts when it is dropped, even by a panic.
pub struct Finally<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Finally<F> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0();
    }
}

impl Suspension {
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// Runs the loader's code for the call, from within the host's.
    #[inline]
    pub fn interrupt<T>(&self, body: impl FnOnce() -> T) -> T {
        self.end();
        let _suspend = Finally(|| self.begin());
        body()
    }

    #[inline(always)]
    fn begin(&self) {
        let (thread, suspended) = (self.thread, self.thread.suspended());
        // SAFETY: the call's supervision lasts as long as the call.
        let terms = unsafe { self.supervision.as_ref() };
        let mut calls = suspended.calls.borrow_mut();
        for core in thread.guests() {
            // SAFETY: the guests of calls in progress are alive, and stopped at a gate.
            let guest: &Guest = unsafe { &*core };
            guest.suspended_calls.set(guest.suspended_calls.get() + 1);
            calls.push(Call {
                core,
                serial: self.serial,
                outer: terms.map_or(0, |terms| terms.nested_in),
                place: self,
                coroutine: suspended.coroutine.get(),
                deadline: supervision::earlier(terms.map_or(0, |it| it.deadline), supervision::direct_deadline(guest)),
                ticks: terms.is_some_and(|terms| terms.ticks),
                stack_pointer: guest.stack_pointer,
                borrowed_stack: guest.loans.stack,
                direct_deadline: guest.direct_deadline.take(),
                is_careful: guest.has(flag::CAREFUL),
                is_left: false,
                is_overtaken: false,
            });
        }
        self.live_serial.set(self.serial);
        suspended.latest.set(self.serial);
        self.interleavings.set(suspended.interleavings.get());
        self.restored_masks.set(thread.masks.restored.get());
        thread.gates.frame.set(Frame::hidden(self.frame));
        thread.supervision.set(ptr::null());
        thread.suspensions.set(thread.suspensions.get() + 1);
        thread.quick_span.set(0);
    }

    #[inline(always)]
    fn end(&self) {
        let thread = Thread::current();
        if !ptr::eq(thread, self.thread) {
            give_up("a host function has returned on another thread than the one that it started on");
        }
        // SAFETY: it is this thread's own word. A plain store would be dropped, as nothing here reads it again.
        unsafe { self.live_serial.as_ptr().write_volatile(0) };
        thread.gates.frame.set(self.frame);
        thread.supervision.set(self.supervision);
        thread.suspensions.set(thread.suspensions.get() - 1);
        let suspended = thread.suspended();
        if suspended.interleavings.get() != self.interleavings.get() {
            return self.end_after_others();
        }
        let mut calls = suspended.calls.borrow_mut();
        // Each is read in place. A copy's wide loads would wait for the narrow stores that made it.
        while let Some((call, others)) = calls.split_last().filter(|(call, _)| call.serial == self.serial) {
            call.restore(suspended);
            let count = others.len();
            calls.truncate(count);
        }
        thread.allow_quick_calls(self.supervision.is_null());
    }

    /// Other calls have run on the thread meanwhile, and may have been suspended in their turn.
    #[cold]
    #[inline(never)]
    fn end_after_others(&self) {
        let (thread, suspended) = (self.thread, self.thread.suspended());
        suspended.note_interleaving();
        for _ in thread.guests() {
            let call =
                suspended.take(self.serial).unwrap_or_else(|| give_up("a call has gone on after it was abandoned"));
            call.restore(suspended);
            // SAFETY: the call is in progress again, and stopped at a gate.
            let guest: &mut Guest = unsafe { &mut *call.core };
            (guest.stack_pointer, guest.loans.stack) = (call.stack_pointer, call.borrowed_stack);
            guest.flags |= if call.is_careful { flag::CAREFUL } else { 0 };
            if call.is_overtaken {
                guest.halt(Halt::Host(overtaken().into()), &Registers::default());
            }
        }
        if thread.masks.restored.get() != self.restored_masks.get() {
            masks::renew(thread);
        }
        supervision::renew(thread);
    }
}

pub fn overtaken() -> Error {
    let message =
        "another coroutine's call of the domain got in this one's way; give each coroutine a domain of its own";
    Error::invalid(message)
}

/// The frames of such a call refer to what is no longer theirs, so it cannot even end with an error.
#[cold]
fn give_up(reason: &str) -> ! {
    eprintln!("sfi: {reason}");
    std::process::abort()
}

impl Call {
    pub fn guest(&self) -> &Guest {
        // SAFETY: a call is seen only while it is listed.
        unsafe { &*self.core }
    }

    #[inline(always)]
    fn restore(&self, suspended: &Suspended) {
        let guest = self.guest();
        guest.suspended_calls.set(guest.suspended_calls.get() - 1);
        guest.direct_deadline.set(self.direct_deadline);
        suspended.coroutine.set(self.coroutine);
    }

    /// Whether code that runs at `here` is further down this call's stack.
    fn encloses(&mut self, thread: &Thread, here: usize) -> bool {
        let place = self.place.addr();
        if thread.is_on_own_stack(place) && thread.is_on_own_stack(here) {
            self.is_left |= place < here;
            // SAFETY: it lies on the part of this thread's stack that is in use.
            return !self.is_left && unsafe { self.place.cast::<u64>().read_volatile() } == self.serial;
        }
        place.wrapping_sub(here) < NEAR && is_word_at(place, self.serial as u32)
    }
}

/// It asks the kernel, as the address may no longer be mapped.
fn is_word_at(address: usize, word: u32) -> bool {
    let command = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: it only compares the word, as it is told to wake and move no waiter.
    unsafe { libc::syscall(libc::SYS_futex, address, command, 0, 0usize, address, word) == 0 }
}

impl Suspended {
    #[cold]
    pub(super) fn new() -> Self {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        let last_serial = Cell::new(THREADS.fetch_add(SERIALS_PER_THREAD, Relaxed));
        Self { last_serial, ..Self::default() }
    }

    pub(super) fn note_interleaving(&self) {
        self.interleavings.set(self.interleavings.get() + 1);
    }

    /// The serial number of the innermost suspended call in which the running code is nested, or zero.
    pub fn enclosing(&self) -> u64 {
        let (thread, here, coroutine) = (Thread::current(), stack_pointer(), self.coroutine.get());
        // A signal handler may have interrupted a change.
        let Ok(mut calls) = self.calls.try_borrow_mut() else { return 0 };
        let candidates = calls.iter_mut().rev().filter(|call| call.coroutine == coroutine);
        candidates.into_iter().find_map(|call| call.encloses(thread, here).then_some(call.serial)).unwrap_or(0)
    }

    /// Goes through the calls with this serial number and all that they are nested in, from the inside out.
    pub fn with_chain<T>(&self, serial: u64, body: impl FnOnce(&mut dyn Iterator<Item = &Call>) -> T) -> T {
        let calls = self.calls.try_borrow();
        body(&mut chain(calls.as_ref().map_or(&[], |calls| calls), serial))
    }

    /// The innermost call of a guest in which the running code is surely nested.
    pub fn surely_enclosing(&self, core: *mut Core) -> Option<Call> {
        let mut inner = stack_pointer();
        let is_sure = |call: &&Call| {
            let place = call.place.addr();
            let is_near = place.wrapping_sub(std::mem::replace(&mut inner, place)) < NEAR;
            (is_near || call.coroutine != 0) && !call.is_overtaken
        };
        Thread::current()
            .with_enclosing_calls(|calls| calls.take_while(is_sure).find(|call| call.core == core).copied())
    }

    /// The guest of the latest suspended call of the domain at `base`.
    pub fn guest_at(&self, base: u64) -> Option<*mut Core> {
        self.calls.try_borrow().ok()?.iter().rfind(|call| call.guest().base == base).map(|call| call.core)
    }

    /// A suspension of the running coroutine's, in which no other is nested.
    pub fn innermost(&self, serial: u64) -> Option<*const Suspension> {
        let enclosing = self.enclosing();
        let calls = self.calls.try_borrow().ok()?;
        let call = calls.iter().rfind(|call| call.serial == serial && call.coroutine == self.coroutine.get())?;
        let has_inner = enclosing != serial && chain(&calls, enclosing).any(|call| call.serial == serial);
        (!has_inner).then_some(call.place)
    }

    /// Takes the outermost call with this number off the list. It overtakes those that are still below it on its stack in the domain.
    fn take(&self, serial: u64) -> Option<Call> {
        let mut calls = self.calls.borrow_mut();
        let index = calls.iter().rposition(|call| call.serial == serial)?;
        for later in index + 1..calls.len() {
            let Call { core, outer, borrowed_stack, .. } = calls[later];
            let shares_stack = (core, borrowed_stack) == (calls[index].core, calls[index].borrowed_stack);
            if shares_stack && chain(&calls[..later], outer).any(|call| call.serial == serial) {
                calls[later].is_overtaken = true;
            }
        }
        Some(calls.remove(index))
    }

    /// Has each suspended call of a guest end with an error, if it goes on.
    pub fn overtake(&self, core: *mut Core) {
        self.note_interleaving();
        self.calls.borrow_mut().iter_mut().for_each(|call| call.is_overtaken |= call.core == core);
    }

    /// Forgets the suspended calls of a guest. None of them can go on afterwards.
    pub fn abandon(&self, core: *mut Core) {
        self.note_interleaving();
        let (mut calls, thread) = (self.calls.borrow_mut(), Thread::current());
        let mut serials: Vec<_> = calls.extract_if(.., |call| call.core == core).map(|call| call.serial).collect();
        serials.dedup();
        let ended = serials.iter().filter(|&&serial| calls.iter().all(|call| call.serial != serial)).count();
        thread.suspensions.set(thread.suspensions.get() - ended as u32);
    }
}

/// A call is listed after those that it is nested in.
fn chain(calls: &[Call], serial: u64) -> impl Iterator<Item = &Call> {
    let (mut current, mut next) = (0, serial);
    let calls = if serial == 0 { &[] } else { calls };
    calls.iter().rev().filter(move |call| {
        if call.serial == next {
            (current, next) = (next, call.outer);
        }
        call.serial == current
    })
}

/// For a host whose coroutines share one stack by copying it, as Python's greenlets do. The loader tells other kinds
/// apart by their addresses.
pub mod coroutine {
    use super::Thread;

    /// Whether any call on this thread is waiting for the host's code. If none is, [`set_current`] is needless.
    #[inline]
    pub fn is_any_waiting() -> bool {
        Thread::current().suspensions.get() != 0
    }

    /// Whether a call of the domain at this address is.
    pub fn is_waiting_in(base: u64) -> bool {
        is_any_waiting() && Thread::current().suspended().guest_at(base).is_some()
    }

    /// Says which coroutine is about to use the loader. Any number but zero will do that no other live one has.
    #[inline]
    pub fn set_current(coroutine: usize) {
        Thread::current().suspended().coroutine.set(coroutine);
    }

    /// Says whose call a host function, wrapper or poll is serving. It must come before that switches to another.
    #[inline]
    pub fn claim_waiting_call(coroutine: usize) {
        set_current(coroutine);
        let suspended = Thread::current().suspended();
        let mut calls = suspended.calls.borrow_mut();
        let latest = calls.iter_mut().rev().take_while(|call| call.serial == suspended.latest.get());
        latest.for_each(|call| call.coroutine = coroutine);
    }
}
