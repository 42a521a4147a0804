//! Stopping a domain, and telling the host why.

use std::sync::Arc;

use sfi_module::halt::{Halt, StillBorrowed, overtaken};
use sfi_module::{Cause, Error, Fault, FaultKind, HostError, Offset};
use sfi_os::stack;
use sfi_verifier::Kind;

use crate::arch::registers::Registers;
use crate::context::Flags;
use crate::host::suspended::SuspendedCall;
use crate::host::thread::Thread;
use crate::instance::{DomainState, Instance, Stop};
use crate::threads::canceller::Canceller;

impl Instance {
    /// Refuses calls until the next reset.
    pub fn require_reset(&mut self) {
        self.context.flags |= Flags::STOPPED;
    }

    /// If one of the domain's own threads stopped it between calls, the next call is told why.
    #[inline]
    pub fn refuse_if_stopped(&self) -> Result<(), Error> {
        if self.needs_reset() { Err(self.refusal()) } else { Ok(()) }
    }

    /// For a domain with a deadline. The watchdog might never catch a short call in progress.
    #[cold]
    pub(crate) fn refuse_if_late(&mut self) -> Result<(), Error> {
        if sfi_os::watchdog::now() < self.context.calls.deadline {
            return Ok(());
        }
        self.halt(Cause::new(FaultKind::Timeout).into(), &Registers::default());
        Err(self.stop_error())
    }

    /// A nested call leaves the reason to the outer one.
    #[cold]
    fn refusal(&self) -> Error {
        let is_outermost = !Thread::current().is_inside(self.base());
        is_outermost.then(|| self.error_from_threads()).flatten().unwrap_or(Error::NeedsReset)
    }

    fn error_from_threads(&self) -> Option<Error> {
        self.threads()?.take_error(&self.thread.task)
    }

    /// A handle with which another thread can end this domain's later calls.
    pub fn canceller(&mut self) -> Canceller {
        self.context.flags |= Flags::SUPERVISED;
        let canceller = self.thread.canceller.get_or_insert_with(|| Canceller::new(None)).clone();
        if self.thread.member.is_none() {
            self.context.cancel_word = canceller.word();
        }
        canceller
    }

    /// Stops the domain, which was at `registers`. The first reason stands, unless this is a panic.
    pub fn halt(&mut self, halt: Halt, registers: &Registers) {
        self.context.flags |= Flags::STOPPED;
        let is_late = self.thread.stop.is_some() || self.threads().is_some_and(|threads| threads.is_stopped());
        let error = match halt {
            Halt::Panic(payload) if payload.is::<StillBorrowed>() => Error::Host(Arc::new(overtaken())),
            Halt::Panic(payload) => {
                self.thread.stop = Some(Stop::Panic(payload));
                Error::Host(HostError::from("it panicked").into())
            }
            Halt::ThreadExit => return,
            _ if is_late => return,
            Halt::Fault(cause) => Error::Fault(Arc::new(self.report(cause, registers))),
            // It may be what ended a nested call.
            Halt::Host(error) => {
                error.downcast_ref().and_then(Error::passed_on).unwrap_or_else(|| Error::Host(error.into()))
            }
        };
        match self.threads() {
            Some(threads) => threads.stop(&error, &self.thread.task),
            None => _ = self.thread.stop.get_or_insert(Stop::Error(error)),
        }
    }

    /// Stops this instance too, for the reason that its own trap or another thread gives.
    #[cold]
    pub(crate) fn learn_why_stopped(&mut self) {
        self.context.flags |= Flags::STOPPED;
        if std::mem::take(&mut self.context.calls.is_overtaken) {
            self.halt(Halt::Host(overtaken().into()), &Registers::default());
        }
        if let Some(trap) = self.thread.trap.take() {
            self.halt(Halt::Fault(trap.cause(&self.memory, self.thread.member.is_some())), &trap.registers);
        }
        if let Some(error) = self.error_from_threads() {
            self.thread.stop.get_or_insert(Stop::Error(error));
        }
    }

    /// Why the call ended. A host function's panic carries on from here.
    pub fn stop_error(&mut self) -> Error {
        self.learn_why_stopped();
        if let Some(Stop::Panic(payload)) = self.thread.stop.take_if(|stop| matches!(stop, Stop::Panic(_))) {
            std::panic::resume_unwind(payload);
        }
        let error = match &self.thread.stop {
            Some(Stop::Error(error)) => error.passed_on().unwrap_or(Error::NeedsReset),
            _ => Error::NeedsReset,
        };
        // A host's error may own this very domain, as a Python traceback does. And it is no other coroutine's affair.
        if !self.is_in_a_call() || matches!(error.root(), Error::Host(_)) && self.has_calls_of_other_coroutines() {
            self.thread.stop = None;
        }
        error
    }

    fn has_calls_of_other_coroutines(&self) -> bool {
        let is_own = |call: &&SuspendedCall| std::ptr::addr_eq(call.context, self);
        let enclosing = Thread::current().with_enclosing_calls(|calls| calls.filter(is_own).count());
        self.context.calls.suspended.get() as usize > enclosing
    }

    fn report(&self, cause: Cause, registers: &Registers) -> Fault {
        let DomainState { module, kernel, debugger, .. } = &*self.domain;
        let mut refusals = kernel.refusals(&*self.thread.kernel_state);
        let target = cause.address.filter(|_| cause.kind == FaultKind::WildBranch);
        refusals.has_code |= target.is_some_and(|target| self.memory.is_writable(Offset::truncating(target)));
        let fault = Fault::new(cause, module, self.name(), self.base(), refusals);
        // A program's exit is no fault, and nobody asks where it was.
        match debugger.filter(|_| cause.kind != FaultKind::Exit || module.kind() != Kind::Program) {
            Some(debugger) => {
                let addresses = stack::with_room(|| debugger.walk(module, &self.memory, registers));
                fault.with_backtrace(addresses, debugger.symbolizer())
            }
            None => fault,
        }
    }
}
