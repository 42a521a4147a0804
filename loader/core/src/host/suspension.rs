//! Calls that wait for the host's code, which may switch to another coroutine and need never come back.
//!
//! A call keeps its state on the host's stack. Another coroutine may overwrite that stack, as a greenlet does, or free it.
//! So before the host's code runs, the call is *suspended*: the thread forgets all that is on the stack, and lists on
//! the heap the little that other calls must know. Suspended calls may then go on in any order.

use std::cell::Cell;
use std::ptr;

use sfi_module::HostAddress;
use sfi_os::sync::Finally;

use crate::context::{CallFrame, Context, Flags};
use crate::host::suspended::SuspendedCall;
use crate::host::thread::{Supervision, Thread};
use crate::host::{masks, supervision};

/// What the thread forgets, kept on the suspended call's own stack.
#[repr(C)]
pub struct Suspension {
    /// It comes first, where finding it shows that the stack is still there. Zero once the call has gone on.
    live_serial: Cell<u64>,
    serial: u64,
    thread: &'static Thread,
    frame: *const CallFrame,
    supervision: *const Supervision,
    interleavings: Cell<u64>,
    restored_masks: Cell<u32>,
    /// The address of a wrapper's crossing, while that is lent.
    pub lent_crossing: Cell<HostAddress>,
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
        lent_crossing: Cell::default(),
    };
    suspension.begin();
    // A destructor that runs only in an unwinding leaves the usual way in line.
    let on_unwind = Finally(|| suspension.end());
    let result = body(&suspension);
    std::mem::forget(on_unwind);
    suspension.end();
    result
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
        let limits = unsafe { self.supervision.as_ref() };
        let mut calls = suspended.calls.borrow_mut();
        for pointer in thread.contexts() {
            // SAFETY: the instances of calls in progress are alive, and stopped at a gate.
            let context = unsafe { &*pointer };
            context.calls.suspended.set(context.calls.suspended.get() + 1);
            calls.push(SuspendedCall {
                context: pointer,
                serial: self.serial,
                outer: limits.map_or(0, |limits| limits.nested_in),
                place: ptr::from_ref(self).cast(),
                coroutine: suspended.coroutine.get(),
                deadline: supervision::earlier(
                    limits.map_or(0, |it| it.deadline),
                    supervision::direct_deadline(context),
                ),
                ticks: limits.is_some_and(|limits| limits.ticks),
                stack_pointer: context.stack_pointer,
                borrowed_stack: context.calls.borrowed_stack,
                direct_deadline: context.direct_deadline.take(),
                is_careful: context.flags.intersects(Flags::CAREFUL),
                is_left: false,
                is_overtaken: false,
            });
        }
        self.live_serial.set(self.serial);
        suspended.latest.set(self.serial);
        self.interleavings.set(suspended.interleavings.get());
        self.restored_masks.set(thread.masks.restored.get());
        thread.gates.frame.set(CallFrame::hidden(self.frame));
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
        for _ in thread.contexts() {
            let call =
                suspended.take(self.serial).unwrap_or_else(|| give_up("a call has gone on after it was abandoned"));
            call.restore(suspended);
            // SAFETY: the call is in progress again, and stopped at a gate.
            let context: &mut Context = unsafe { &mut *call.context };
            (context.stack_pointer, context.calls.borrowed_stack) = (call.stack_pointer, call.borrowed_stack);
            if call.is_careful {
                context.flags |= Flags::CAREFUL;
            }
            if call.is_overtaken {
                context.flags |= Flags::STOPPED;
                context.calls.is_overtaken = true;
            }
        }
        if thread.masks.restored.get() != self.restored_masks.get() {
            masks::renew(thread);
        }
        supervision::renew(thread);
    }
}

/// The frames of such a call refer to what is no longer theirs, so it cannot even end with an error.
#[cold]
fn give_up(reason: &str) -> ! {
    eprintln!("sfi: {reason}");
    std::process::abort()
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
        is_any_waiting() && Thread::current().suspended().context_at(base).is_some()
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
