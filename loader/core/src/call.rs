//! Calls into a domain.
//!
//! A *quick* call is for a domain with no flag set, on a thread that is ready: it only crosses the gate. A *careful* one also
//! sets the signal mask, publishes its time limit, and swaps the floating-point state.

use std::sync::Weak;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use sfi_memory::Map;
use sfi_module::{Cause, DomainAddress, Error, FaultKind, Function, Offset};
use sfi_verifier::layout::SYSCALL_GATE;

use crate::arch::cross::{Destination, call_general, call_integers};
use crate::arch::registers::{Arguments, Registers, Results, SCRATCH, STACK_POINTER};
use crate::context::{Context, Flags};
use crate::host::masks::MaskForCall;
use crate::host::thread::{Supervision, Thread};
use crate::host::waiting::Interruption;
use crate::instance::{Instance, Member, Role};

/// After this many calls the lazy pages are shut again, so that one `printf` does not slow every
/// later call. Opening them costs about as much as swapping the state for fifty.
const FLOAT_CALLS: u32 = 2048;

/// The first six, and zeros for any that are missing.
#[inline(always)]
pub fn padded(arguments: &[u64]) -> [u64; 6] {
    std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0))
}

impl Instance {
    /// Calls a function that takes up to six integers or pointers, and returns `%rax`.
    #[inline(always)]
    pub fn call<const N: usize>(&mut self, function: Function, arguments: [u64; N]) -> Result<u64, Error> {
        const { assert!(N <= 6, "more than six arguments need `call_with`") };
        let integer = padded(&arguments);
        if !self.is_quick(function) {
            let [a, b, c, d, e, f] = integer;
            return self.call_carefully(function, a, b, c, d, e, f);
        }
        // SAFETY: `is_quick` holds.
        unsafe { self.call_quickly(function, integer) }
    }

    /// # Safety
    ///
    /// [`is_quick`](Self::is_quick) must hold.
    #[inline(always)]
    pub unsafe fn call_quickly(&mut self, function: Function, integer: [u64; 6]) -> Result<u64, Error> {
        let to = self.destination(function, self.context.enter_integers, self.context.stack_pointer & !15);
        // SAFETY: a `Function` is a legal target of its module. `is_quick` has checked the module and the thread.
        let (result, _) = unsafe { call_integers(self.context_pointer(), to, integer) };
        if !self.context.flags.is_empty() {
            self.settle_after_quick_call(&mut [])?;
        }
        Ok(result)
    }

    /// Takes the arguments one by one, so that the quick way need not put them in memory.
    #[inline(never)]
    #[allow(clippy::too_many_arguments)]
    fn call_carefully(
        &mut self,
        function: Function,
        a: u64,
        b: u64,
        c: u64,
        d: u64,
        e: u64,
        f: u64,
    ) -> Result<u64, Error> {
        self.call_carefully_inline(function, [a, b, c, d, e, f])
    }

    /// A careful call, for a caller that is itself out of line.
    #[inline(always)]
    pub fn call_carefully_inline(&mut self, function: Function, integer: [u64; 6]) -> Result<u64, Error> {
        self.ensure_stack()?;
        let to = self.destination(function, self.context.enter_integers, self.context.stack_pointer & !15);
        // SAFETY: a `Function` is a legal target of its module. `carefully` checks the module and admits the thread.
        self.carefully(
            function.module_id(),
            &mut [],
            #[inline(always)]
            |context| unsafe { call_integers(context, to, integer) }.0,
        )
    }

    /// Calls a function with any System V signature.
    ///
    /// `stack` is copied to just above the return address, aligned to 64 bytes. `x87_count` is how
    /// many values the function leaves on the x87 stack: one for `long double`, two if complex.
    pub fn call_with(
        &mut self,
        function: Function,
        arguments: &Arguments,
        stack: &[u8],
        x87_count: usize,
    ) -> Result<Results, Error> {
        let mut x87 = [[0; 2]; 2];
        let wanted =
            (x87.get_mut(..x87_count)).ok_or_else(|| Error::invalid("a function returns at most two x87 values"))?;
        self.refuse_if_stopped()?;
        self.ensure_stack()?;
        let stack_pointer = self.context.stack_pointer.wrapping_sub(stack.len() as u64) & !63;
        if !stack.is_empty() {
            self.memory.write(stack_pointer, stack)?;
            self.admit_stack_pointer(stack_pointer)?;
        }
        let to = self.destination(function, self.memory.address(self.domain.gates.enter_general), stack_pointer);
        // SAFETY: a `Function` is a legal target of its module. `is_quick` or `carefully` checks the module and the thread.
        let cross = |context| unsafe { call_general(context, to, arguments) };
        let mut results;
        if self.is_quick(function) {
            results = cross(self.context_pointer());
            if !self.context.flags.is_empty() {
                self.settle_after_quick_call(wanted)?;
            }
        } else {
            results = self.carefully(function.module_id(), wanted, cross)?;
        }
        (results.x87, results.x87_count) = (x87, x87_count as u64);
        Ok(results)
    }

    /// A host thread has no stack in a domain with threads until its first call, and nor has another coroutine.
    #[inline(always)]
    fn ensure_stack(&mut self) -> Result<(), Error> {
        self.ensure_borrower_stack()?;
        let Some(Member { threads, role, slots: Some(slots), .. }) = &self.thread.member else { return Ok(()) };
        match role {
            Role::Parked(_) if !threads.has_exited.load(Relaxed) => Ok(()),
            Role::Parked(_) | Role::Unattached => slots.upgrade().ok_or(Error::Closed)?.prepare_call(self),
            _ => Ok(()),
        }
    }

    /// Starts a thread, which has no return address and so cannot be called. It is resumed, as if it had
    /// been paused. Returns the stack pointer with which it reaches the return gate.
    pub(crate) fn resume(&mut self, mut registers: Registers) -> Result<u64, Error> {
        let (image, rip) = (self.domain.module.image(), registers.rip as u32);
        if image.is_return_site(rip) {
            // It takes its stack pointer from there.
            registers.general[SCRATCH] = self.memory.confine(registers.general[STACK_POINTER]).get();
        } else if !image.is_target(rip) {
            self.halt(Cause::at(FaultKind::WildBranch, registers.rip).into(), &registers);
            return Err(self.stop_error());
        }
        let to = self.destination_at(
            self.domain.gates.gate(SYSCALL_GATE),
            Offset(0),
            self.context.enter_integers,
            registers.general[STACK_POINTER],
        );
        (registers.rip, registers.general[STACK_POINTER]) =
            (self.memory.confine(registers.rip).get(), to.stack_pointer.get());
        (self.thread.starts_with, self.context.stack_pointer) = (Some(Box::new(registers)), to.stack_pointer.get());
        self.context.flags |= Flags::PAUSED;
        // SAFETY: each entry of the jump table is a legal target, and `carefully` admits the thread.
        let cross = |context| unsafe { call_integers(context, to, [0; 6]) }.1;
        let stack_pointer = self.carefully(self.context.module_id, &mut [], cross);
        self.context.flags &= !Flags::PAUSED;
        self.thread.starts_with = None;
        stack_pointer
    }

    #[inline(always)]
    pub fn is_quick(&self, function: Function) -> bool {
        self.context.flags.is_empty() && function.module_id() == self.context.module_id && Thread::allows_quick_call()
    }

    #[inline(always)]
    fn destination(&self, function: Function, stub: DomainAddress, stack_pointer: u64) -> Destination {
        self.destination_at(function.entry(), function.pointer(), stub, stack_pointer)
    }

    #[inline(always)]
    fn destination_at(&self, entry: Offset, pointer: Offset, stub: DomainAddress, stack_pointer: u64) -> Destination {
        Destination {
            base: self.context.base,
            entry_stub: stub,
            target: self.context.base.at(entry),
            r11: self.context.base.at(pointer),
            stack_pointer: self.context.base.at(Offset::truncating(stack_pointer)),
        }
    }

    /// Runs `cross` with all that a careful call needs around it.
    #[inline(always)]
    fn carefully<T>(
        &mut self,
        module_id: u64,
        x87: &mut [[u64; 2]],
        cross: impl FnOnce(*mut Context) -> T,
    ) -> Result<T, Error> {
        self.refuse_if_stopped()?;
        if module_id != self.context.module_id {
            return Err(Error::invalid("the function belongs to another module"));
        }
        if self.context.calls.deadline != 0 {
            self.refuse_if_late()?;
        }
        let was_careful = self.context.flags & Flags::CAREFUL;
        let result = self.supervised(
            #[inline(always)]
            |instance| {
                if instance.has(Flags::SHARING) && !instance.start_beside_others() {
                    return None;
                }
                instance.context.flags |= Flags::CAREFUL;
                instance.enter_float_state();
                let result = cross(instance.context_pointer());
                instance.leave_module(x87);
                instance.context.flags = instance.context.flags & !Flags::CAREFUL | was_careful;
                Some(result)
            },
        )?;
        if self.has(Flags::UNSETTLED) {
            self.settle()?;
        }
        // `settle` has given the error of a stop, so only a wait that was given up is left. `ok_or` would be slower.
        let Some(result) = result else { return Err(Error::Busy) };
        Ok(result)
    }

    /// Runs `body` under the domain's limits. If it panics, the process ends.
    #[inline(always)]
    pub fn supervised<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> Result<T, Error> {
        let thread = Thread::current();
        thread.admit()?;
        let mut mask = MaskForCall::new(thread);
        mask.apply(&self.context, || self.has_bias())?;
        let supervision = Supervision::new(thread, &self.context);
        // SAFETY: nothing replaces the settings, the canceller or the task during a call.
        let result = unsafe {
            supervision.during(
                thread,
                #[inline(always)]
                || {
                    let result = body(self);
                    if self.thread.member.is_some() && self.needs_reset() {
                        self.learn_why_stopped();
                    }
                    result
                },
            )
        };
        mask.undo();
        // With the bias no other thread could take the module's pending signals, and a sender has to revoke that first.
        if self.thread.member.is_some() && !self.has_bias() {
            self.give_up_signals();
        }
        result
    }

    #[inline(always)]
    fn has_bias(&self) -> bool {
        self.thread.member.as_ref().is_some_and(|member| member.threads.bias.is_held_by(member.owner))
    }

    /// For a thread that has ended its call or blocked every signal. A sender marks a signal and then looks for a taker,
    /// and this does the opposite, so one sees the other.
    pub(crate) fn give_up_signals(&mut self) {
        fence(SeqCst);
        self.with_domain(|domain, instance| domain.kernel.pass_signals_on(instance));
    }

    /// Starts a call of a domain that others can write. False if one of its threads has stopped it.
    #[inline(always)]
    fn start_beside_others(&mut self) -> bool {
        self.memory.end_views();
        if self.thread.member.is_none() {
            return true;
        }
        self.resume_beside_threads().unwrap_or_else(|halt| {
            self.halt(halt, &Registers::default());
            false
        })
    }

    pub fn unless_interrupted<T>(&mut self, waited: Result<T, Interruption>) -> Option<T> {
        match waited {
            Ok(prize) => return Some(prize),
            Err(Interruption::Halt(halt)) => self.halt(halt, &Registers::default()),
            Err(Interruption::Deadlock) => {}
        }
        None
    }

    #[cold]
    pub fn settle_after_quick_call(&mut self, x87: &mut [[u64; 2]]) -> Result<(), Error> {
        self.leave_module(x87);
        self.settle()
    }

    /// Does what the flags have left for the end of a call.
    fn settle(&mut self) -> Result<(), Error> {
        if self.has(Flags::RETIRING) {
            self.with_domain(|domain, instance| domain.table.drop_retired(instance));
        }
        if self.has(Flags::STOPPED) {
            return Err(self.stop_error());
        }
        self.thread.float_calls = self.thread.float_calls.saturating_add(1);
        let due = match &self.thread.member {
            Some(member) if !member.threads.bias.is_held_by(member.owner) => member.threads.bias.calls_between_tries(),
            _ => FLOAT_CALLS,
        };
        if self.thread.float_calls >= due && self.has(Flags::FLOAT_LIVE) && !self.is_in_a_call() {
            self.make_calls_cheaper();
        }
        Ok(())
    }

    /// Shuts the lazy pages, for which a domain with threads needs the bias. If that fails calls are only slower.
    #[cold]
    fn make_calls_cheaper(&mut self) {
        self.thread.float_calls = 0;
        if let Some(member) = &self.thread.member {
            if !self.domain.module.image().returns_on_host_stack() {
                return;
            }
            let has_other_writers = || self.memory.map(Map::has_other_writers);
            let serves_hosts = member.threads.state().spawners == 0;
            match (&member.role, member.slots.as_ref().and_then(Weak::upgrade)) {
                (Role::First, _) if serves_hosts => _ = member.threads.bias.try_take(member.owner, has_other_writers),
                (Role::Parked(_), Some(slots)) => slots.try_bias(&has_other_writers),
                _ => {}
            }
            if !member.threads.bias.start_running(member.owner, &self.thread.task) {
                return;
            }
        }
        if !self.needs_float_state() {
            let _ = self.put_float_state_to_sleep();
        }
        self.thread.task.stop_running_biased();
    }
}
