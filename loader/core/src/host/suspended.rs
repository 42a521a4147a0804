//! The list of a thread's calls that are waiting for the host's code. `suspension` says why it is on the heap.
//!
//! A later call is *nested* in a suspended one if it runs further down the same stack, and then keeps the outer call's
//! time limit. That is only a guess, as a coroutine's stack may be an array on the thread's. So it goes on down the
//! module's stack only if it is too near to be on another, or the host names its coroutines. Any other call gets a
//! module stack of its own. A call that its outer call *overtakes* all the same ends with an error.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use sfi_os::stack;

use crate::context::Context;

/// A call this near below another is on the same stack, if that has the 10 KiB that a call needs.
pub const NEAR: usize = 8 << 10;

/// Each thread's serial numbers start at a multiple of this, so that no two suspensions in a process share one.
const SERIALS_PER_THREAD: u64 = 1 << 40;

/// One thread's suspended calls.
#[derive(Default)]
pub struct Suspended {
    /// Oldest first. Calls between domains are suspended together, and share a serial number.
    pub calls: RefCell<Vec<SuspendedCall>>,
    pub last_serial: Cell<u64>,
    /// That of the suspension that has begun last, or begun again.
    pub latest: Cell<u64>,
    /// Goes up whenever a call starts or goes on while another is suspended.
    pub interleavings: Cell<u64>,
    /// What the host calls the coroutine that is running, or zero.
    pub coroutine: Cell<usize>,
}

/// What others may know of a suspended call.
#[derive(Clone, Copy)]
pub struct SuspendedCall {
    /// It stays alive for as long as the call is listed.
    pub context: *mut Context,
    pub serial: u64,
    /// The serial number of the call that it is nested in, or zero.
    pub outer: u64,
    /// Where its `Suspension` is, on a stack that may be gone.
    pub place: *const (),
    pub coroutine: usize,
    /// Zero for none.
    pub deadline: u64,
    pub ticks: bool,
    /// These four are the instance's, which other calls change.
    pub stack_pointer: u64,
    pub borrowed_stack: u64,
    pub direct_deadline: u64,
    pub is_careful: bool,
    /// Whether the thread has been seen above it on the same stack, so that nothing can be nested in it.
    pub is_left: bool,
    pub is_overtaken: bool,
}

impl SuspendedCall {
    pub fn context(&self) -> &Context {
        // SAFETY: a call is seen only while it is listed.
        unsafe { &*self.context }
    }

    #[inline(always)]
    pub fn restore(&self, suspended: &Suspended) {
        let context = self.context();
        context.calls.suspended.set(context.calls.suspended.get() - 1);
        context.direct_deadline.set(self.direct_deadline);
        suspended.coroutine.set(self.coroutine);
    }

    /// Whether code that runs at `here` is further down this call's stack.
    fn encloses(&mut self, own_stack: &Range<usize>, here: usize) -> bool {
        let place = self.place.addr();
        if own_stack.contains(&place) && own_stack.contains(&here) {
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
    pub fn enclosing(&self, own_stack: &Range<usize>) -> u64 {
        let (here, coroutine) = (stack::pointer(), self.coroutine.get());
        // A signal handler may have interrupted a change.
        let Ok(mut calls) = self.calls.try_borrow_mut() else { return 0 };
        let candidates = calls.iter_mut().rev().filter(|call| call.coroutine == coroutine);
        candidates.into_iter().find_map(|call| call.encloses(own_stack, here).then_some(call.serial)).unwrap_or(0)
    }

    /// Goes through the calls with this serial number and all that they are nested in, from the inside out.
    pub fn with_chain<T>(&self, serial: u64, body: impl FnOnce(&mut dyn Iterator<Item = &SuspendedCall>) -> T) -> T {
        let calls = self.calls.try_borrow();
        body(&mut chain(calls.as_ref().map_or(&[], |calls| calls), serial))
    }

    /// The instance of the latest suspended call of the domain at `base`.
    pub fn context_at(&self, base: u64) -> Option<*mut Context> {
        self.calls.try_borrow().ok()?.iter().rfind(|call| call.context().base.get() == base).map(|call| call.context)
    }

    /// A suspension of the running coroutine's, in which no other is nested.
    pub fn innermost(&self, serial: u64, own_stack: &Range<usize>) -> Option<*const ()> {
        let enclosing = self.enclosing(own_stack);
        let calls = self.calls.try_borrow().ok()?;
        let call = calls.iter().rfind(|call| call.serial == serial && call.coroutine == self.coroutine.get())?;
        let has_inner = enclosing != serial && chain(&calls, enclosing).any(|call| call.serial == serial);
        (!has_inner).then_some(call.place)
    }

    /// Takes the outermost call with this number off the list. It overtakes those that are still below it on its stack in the domain.
    pub fn take(&self, serial: u64) -> Option<SuspendedCall> {
        let mut calls = self.calls.borrow_mut();
        let index = calls.iter().rposition(|call| call.serial == serial)?;
        for later in index + 1..calls.len() {
            let SuspendedCall { context, outer, borrowed_stack, .. } = calls[later];
            let shares_stack = (context, borrowed_stack) == (calls[index].context, calls[index].borrowed_stack);
            if shares_stack && chain(&calls[..later], outer).any(|call| call.serial == serial) {
                calls[later].is_overtaken = true;
            }
        }
        Some(calls.remove(index))
    }

    /// Has each suspended call of an instance end with an error, if it goes on.
    pub fn overtake(&self, context: *mut Context) {
        self.note_interleaving();
        self.calls.borrow_mut().iter_mut().for_each(|call| call.is_overtaken |= call.context == context);
    }

    /// Forgets the suspended calls of an instance. None of them can go on afterwards. Returns how many suspensions that ends.
    pub fn abandon(&self, context: *mut Context) -> u32 {
        self.note_interleaving();
        let mut calls = self.calls.borrow_mut();
        let mut serials: Vec<_> =
            calls.extract_if(.., |call| call.context == context).map(|call| call.serial).collect();
        serials.dedup();
        serials.iter().filter(|&&serial| calls.iter().all(|call| call.serial != serial)).count() as u32
    }
}

/// A call is listed after those that it is nested in.
fn chain(calls: &[SuspendedCall], serial: u64) -> impl Iterator<Item = &SuspendedCall> {
    let (mut current, mut next) = (0, serial);
    let calls = if serial == 0 { &[] } else { calls };
    calls.iter().rev().filter(move |call| {
        if call.serial == next {
            (current, next) = (next, call.outer);
        }
        call.serial == current
    })
}
