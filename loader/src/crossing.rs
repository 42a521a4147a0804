//! Calls into a domain, and its trips to the system call gate.

use std::panic::{AssertUnwindSafe, catch_unwind};

use sfi_verifier::layout::{OTHER_STACKS_SYSCALL, SYSCALL_GATE};

use crate::guest::{Core, Halt, flag};
use crate::host::masks::{self, MaskForCall};
use crate::host::supervision::{self, Supervision};
use crate::host::thread::Thread;
use crate::host::waiting::Interruption;
use crate::memory::{Map, is_on_own_stack};
use crate::report::{Cause, FaultKind};
use crate::x86::cross::{Destination, call_general, call_integers};
use crate::x86::gates::{Resume, SyscallFrame};
use crate::x86::interrupted::Saved;
use crate::x86::registers::{R11, RAX, RCX, RSP, Registers};
use crate::{Arguments, Error, Function, Guest, Results, arbiter};

/// After this many calls the lazy pages are shut again, so that one `printf` does not slow every
/// later call. Opening them costs about as much as swapping the state for fifty.
const FLOAT_CALLS: u32 = 2048;

/// The first six, and zeros for any that are missing.
#[inline(always)]
pub fn padded(arguments: &[u64]) -> [u64; 6] {
    std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0))
}

impl Guest {
    /// Calls a function that takes up to six integers or pointers, and returns `%rax`.
    #[inline(always)]
    pub fn call<const N: usize>(&mut self, function: Function, arguments: [u64; N]) -> Result<u64, Error> {
        const { assert!(N <= 6, "more than six arguments need `call_with`") };
        let integer = padded(&arguments);
        if !self.is_quick(function) {
            let [a, b, c, d, e, f] = integer;
            return self.call_carefully(function, a, b, c, d, e, f);
        }
        // SAFETY: just checked.
        unsafe { self.call_quickly(function, integer) }
    }

    /// # Safety
    ///
    /// [`is_quick`](Self::is_quick) must hold.
    #[inline(always)]
    pub(crate) unsafe fn call_quickly(&mut self, function: Function, integer: [u64; 6]) -> Result<u64, Error> {
        let to = self.destination(function, self.enter_integers, self.stack_pointer & !15);
        // SAFETY: `is_quick` has checked the function and the thread.
        let (result, _) = unsafe { call_integers(self.core(), to, integer) };
        if self.flags != 0 {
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
        self.call_in_line(function, [a, b, c, d, e, f])
    }

    /// A careful call, for a caller that is itself out of line.
    #[inline(always)]
    pub(crate) fn call_in_line(&mut self, function: Function, integer: [u64; 6]) -> Result<u64, Error> {
        self.ensure_stack()?;
        let to = self.destination(function, self.enter_integers, self.stack_pointer & !15);
        // SAFETY: `carefully` checks the function and the thread.
        self.carefully(
            function,
            &mut [],
            #[inline(always)]
            |core| unsafe { call_integers(core, to, integer) }.0,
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
        let stack_pointer = self.stack_pointer.wrapping_sub(stack.len() as u64) & !63;
        if !stack.is_empty() {
            self.memory.write(stack_pointer, stack)?;
            self.admit_stack_pointer(stack_pointer)?;
        }
        let gate = self.memory.address(self.module.0.gates.enter_general);
        let to = self.destination(function, gate, stack_pointer);
        // SAFETY: `is_quick` or `carefully` checks the function and the thread.
        let cross = |core| unsafe { call_general(core, to, arguments) };
        let mut results;
        if self.is_quick(function) {
            results = cross(self.core());
            if self.flags != 0 {
                self.settle_after_quick_call(wanted)?;
            }
        } else {
            results = self.carefully(function, wanted, cross)?;
        }
        (results.x87, results.x87_count) = (x87, x87_count as u64);
        Ok(results)
    }

    /// Before the loader itself gives `%rsp` a value, does what the module's guard would.
    #[inline]
    fn admit_stack_pointer(&mut self, stack_pointer: u64) -> Result<(), Error> {
        if self.member.is_some() || is_on_own_stack(stack_pointer as u32) {
            return Ok(());
        }
        self.memory.map_mut(Map::allow_other_stacks)
    }

    /// A host thread has no stack in a domain with threads until its first call, and nor has another coroutine.
    #[inline]
    pub(crate) fn ensure_stack(&mut self) -> Result<(), Error> {
        self.ensure_borrower_stack()?;
        if self.member.is_some() { self.find_seat() } else { Ok(()) }
    }

    /// Runs the module from its entry point, with `argc` at `initial_stack`, and returns the stack
    /// pointer with which it reaches the return gate.
    pub(crate) fn run_from_entry(&mut self, initial_stack: u64) -> Result<u64, Error> {
        let registers = Registers { rip: self.module.image().entry().into(), ..Registers::on_stack(initial_stack) };
        self.flags &= !flag::STOPPED;
        let stack_pointer = self.resume(registers);
        self.flags |= flag::STOPPED;
        if self.suspended_calls.get() != 0 {
            // Another coroutine has called the half-started module, which may now be started again.
            Thread::current().suspended().overtake(self.core());
        }
        stack_pointer
    }

    /// Starts a thread, which has no return address and so cannot be called. It is resumed, as if it had
    /// been paused. Returns the stack pointer with which it reaches the return gate.
    pub(crate) fn resume(&mut self, mut registers: Registers) -> Result<u64, Error> {
        let (image, rip) = (self.module.image(), registers.rip as u32);
        if image.is_return_site(rip) {
            // It takes its stack pointer from there.
            registers.general[R11] = self.memory.address(registers.general[RSP] as u32);
        } else if !image.is_target(rip) {
            self.halt(Cause::at(FaultKind::WildBranch, registers.rip).into(), &registers);
            return Err(self.stop_error());
        }
        let function = Function { module: self.module_id, entry: self.module.0.gates.gate(SYSCALL_GATE), pointer: 0 };
        let to = self.destination(function, self.enter_integers, registers.general[RSP]);
        (registers.rip, registers.general[RSP]) = (self.memory.address(registers.rip as u32), to.stack_pointer);
        (self.starts_with, self.stack_pointer) = (Some(Box::new(registers)), to.stack_pointer);
        self.flags |= flag::PAUSED;
        // SAFETY: a gate is a legal target, and `carefully` checks the thread.
        let cross = |core| unsafe { call_integers(core, to, [0; 6]) }.1;
        let stack_pointer = self.carefully(function, &mut [], cross);
        self.flags &= !flag::PAUSED;
        self.starts_with = None;
        stack_pointer
    }

    #[inline(always)]
    pub(crate) fn core(&mut self) -> *mut Core {
        std::ptr::from_mut(self).cast()
    }

    /// The same, before code that reaches the guest by other pointers, as other calls do. The compiler would
    /// otherwise take it that `&mut self` keeps the fields as they are.
    #[inline(always)]
    pub(crate) fn share_core(&mut self) -> *mut Core {
        std::hint::black_box(self.core())
    }

    #[inline(always)]
    pub(crate) fn is_quick(&self, function: Function) -> bool {
        self.flags == 0 && function.module == self.module_id && Thread::allows_quick_call()
    }

    #[inline(always)]
    fn destination(&self, function: Function, gate: u64, stack_pointer: u64) -> Destination {
        Destination {
            base: self.base,
            gate,
            target: self.base + u64::from(function.entry),
            r11: self.base + u64::from(function.pointer),
            stack_pointer: self.base + u64::from(stack_pointer as u32),
        }
    }

    #[inline(always)]
    fn carefully<T>(
        &mut self,
        function: Function,
        x87: &mut [[u64; 2]],
        cross: impl FnOnce(*mut Core) -> T,
    ) -> Result<T, Error> {
        self.refuse_if_stopped()?;
        if function.module != self.module_id {
            return Err(Error::invalid("the function belongs to another module"));
        }
        let was_careful = self.flags & flag::CAREFUL;
        let result = self.supervised(
            #[inline(always)]
            |guest| {
                if guest.has(flag::SHARING) && !guest.start_beside_others() {
                    return None;
                }
                guest.flags |= flag::CAREFUL;
                guest.enter_float_state();
                let result = cross(guest.core());
                guest.leave_module(x87);
                guest.flags = guest.flags & !flag::CAREFUL | was_careful;
                Some(result)
            },
        )?;
        // With threads, the state is live unless this one has the bias.
        if self.has(flag::STOPPED | flag::FLOAT_LIVE | flag::RETIRING) {
            self.settle()?;
        }
        // `ok_or` would make an error, and call its destructor, in every call.
        let Some(result) = result else { return Err(Error::Busy) };
        Ok(result)
    }

    /// Runs `body`, which must not unwind, under the domain's terms.
    #[inline(always)]
    pub(crate) fn supervised<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> Result<T, Error> {
        let thread = Thread::current();
        thread.admit()?;
        let mut mask = MaskForCall::new(thread);
        mask.apply(self)?;
        let supervision = Supervision::new(thread, self);
        // SAFETY: nothing replaces the configuration, the canceller or the task during a call.
        let result = unsafe {
            supervision.during(
                thread,
                #[inline(always)]
                || {
                    let result = body(self);
                    if self.member.is_some() && self.needs_reset() {
                        self.learn_why_stopped();
                    }
                    result
                },
            )
        };
        if self.member.is_some() {
            arbiter::give_up_signals(self);
        }
        result
    }

    /// Starts a call of a domain that others can write. False if one of its threads has stopped it.
    #[inline(always)]
    fn start_beside_others(&mut self) -> bool {
        self.memory.end_views();
        if self.member.is_none() {
            return true;
        }
        self.resume_beside_threads().unwrap_or_else(|halt| {
            self.halt(halt, &Registers::default());
            false
        })
    }

    /// For each way into a module with threads. False if another of them has stopped it.
    #[inline(always)]
    pub(crate) fn resume_beside_threads(&mut self) -> Result<bool, Halt> {
        let Some(member) = &self.member else { return Ok(true) };
        let is_biased =
            !self.memory.has_new_writer && member.threads.start_running_biased(member.owner, &self.arbiter.task);
        let is_admitted = is_biased || self.guard_against_other_threads().map_err(|error| Halt::Host(error.into()))?;
        self.arbiter.keep_signals_coming();
        Ok(is_admitted)
    }

    #[inline(never)]
    fn guard_against_other_threads(&mut self) -> Result<bool, Error> {
        if let Some(member) = &self.member {
            member.threads.give_up_bias(member.owner);
            member.threads.revoke_bias()?;
        }
        self.memory.has_new_writer = false;
        self.wake_float_state().map_err(Error::system("protect a domain's code"))?;
        masks::hold_back(self)?;
        Ok(self.threads().is_some_and(|threads| threads.admits_call()))
    }

    pub(crate) fn unless_interrupted<T>(&mut self, waited: Result<T, Interruption>) -> Option<T> {
        match waited {
            Ok(prize) => return Some(prize),
            Err(Interruption::Halt(halt)) => self.halt(halt, &Registers::default()),
            Err(Interruption::Deadlock) => {}
        }
        None
    }

    #[cold]
    pub(crate) fn settle_after_quick_call(&mut self, x87: &mut [[u64; 2]]) -> Result<(), Error> {
        self.leave_module(x87);
        self.settle()
    }

    fn settle(&mut self) -> Result<(), Error> {
        if self.has(flag::RETIRING) {
            self.drop_retired();
        }
        if self.has(flag::STOPPED) {
            return Err(self.stop_error());
        }
        self.float_calls = self.float_calls.saturating_add(1);
        let due = match &self.member {
            Some(member) if !member.threads.is_biased_to(member.owner) => member.threads.calls_between_tries(),
            _ => FLOAT_CALLS,
        };
        if self.float_calls >= due && self.has(flag::FLOAT_LIVE) && !self.is_in_a_call() {
            self.make_calls_cheaper();
        }
        Ok(())
    }

    /// Shuts the lazy pages, for which a domain with threads needs the bias. If that fails calls are only slower.
    #[cold]
    fn make_calls_cheaper(&mut self) {
        self.float_calls = 0;
        if let Some(member) = &self.member {
            if !self.module.image().returns_on_host_stack() {
                return;
            }
            member.try_bias(|| self.memory.map(Map::has_other_writers));
            if !member.threads.start_running_biased(member.owner, &self.arbiter.task) {
                return;
            }
        }
        if !(self.float.has_own_modes() || self.arbiter.has_interrupted_code()) {
            let _ = self.put_float_state_to_sleep();
        }
        self.arbiter.task.stop_running_biased();
    }

    #[inline]
    pub(crate) fn is_in_a_call(&self) -> bool {
        self.is_in_a_call_on(Thread::current())
    }

    #[inline(always)]
    pub(crate) fn is_in_a_call_on(&self, thread: &Thread) -> bool {
        self.suspended_calls.get() != 0 || thread.guests().any(|core| std::ptr::addr_eq(core, self))
    }

    #[inline]
    pub(crate) fn enter_float_state(&mut self) {
        if self.has(flag::FLOAT_LIVE) {
            self.float.enter();
        }
    }

    /// For each way out of the module.
    #[inline]
    pub(crate) fn leave_module(&mut self, x87: &mut [[u64; 2]]) {
        self.arbiter.task.stop_running_biased();
        if self.has(flag::FLOAT_LIVE) {
            self.float.leave(x87);
        }
    }

    fn serve_gate(&mut self, saved: &mut Saved) -> Result<Resume, Halt> {
        let registers = &mut saved.frame.registers;
        if self.has(flag::PAUSED) {
            (registers.rip, registers.general[R11]) = self.paused_at;
            *registers = self.starts_with.take().map_or(*registers, |first| *first);
            self.flags &= !flag::PAUSED;
            supervision::checkpoint()?;
            // The poll may have let another coroutine at the guest, which stops it.
            return if self.has(flag::STOPPED) { Ok(Resume::Never) } else { self.resume_or_interrupt(saved) };
        }
        if self.parks(registers) {
            return Ok(Resume::Never);
        }
        registers.rip = registers.general[RCX];
        let failed = |error: Error| Halt::Host(error.into());
        let way = if registers.general[RAX] == u64::from(OTHER_STACKS_SYSCALL) && self.member.is_none() {
            self.memory.map_mut(Map::allow_other_stacks).map_err(failed)?;
            Resume::AtRcx
        } else {
            arbiter::serve(self, saved)?
        };
        let registers = &mut saved.frame.registers;
        if self.has(flag::SHARING) {
            self.memory.end_views();
        }
        supervision::checkpoint()?;
        if self.needs_reset() {
            return Ok(Resume::Never);
        }
        let resume = registers.rip as u32;
        if !self.module.image().is_target(resume) {
            return Err(Cause::at(FaultKind::WildBranch, registers.rip).into());
        }
        // A signal handler's return may have chosen it.
        registers.general[RSP] = self.memory.address(registers.general[RSP] as u32);
        self.admit_stack_pointer(registers.general[RSP]).map_err(failed)?;
        registers.rip = self.memory.address(resume);
        if matches!(way, Resume::AtRip) {
            return self.resume_or_interrupt(saved);
        }
        registers.general[RCX] = registers.rip;
        Ok(Resume::AtRcx)
    }

    /// A handler's return can lead only to a legal target, so inside a guard a signal waits for the next pause.
    fn resume_or_interrupt(&mut self, saved: &mut Saved) -> Result<Resume, Halt> {
        if self.member.is_some() && self.module.image().is_target(saved.frame.registers.rip as u32) {
            arbiter::interrupt(self, saved)?;
        }
        Ok(Resume::AtRip)
    }
}

/// The system call gate calls this on the host's stack, with all of the domain's state saved.
///
/// # Safety
///
/// `core` must be the guest of the innermost call.
pub unsafe extern "sysv64" fn on_syscall(core: *mut Core, frame: &mut SyscallFrame) -> Resume {
    // SAFETY: the call that made the frame lent its `&mut Guest` to the gate.
    let guest: &mut Guest = unsafe { &mut *core };
    guest.share_core();
    guest.leave_module(&mut []);
    // SAFETY: the gate made the frame.
    let mut saved = unsafe { Saved::new(frame, guest.member.is_some()) };
    if !guest.has(flag::FLOAT_LIVE) {
        saved.scrub_x87();
    }
    let serve = || {
        let resume = guest.serve_gate(&mut saved)?;
        if guest.arbiter.has_interrupted_code() {
            // The handler's return loads the floating-point state, which only live state allows.
            guest.wake_float_state().map_err(|errno| Halt::Host(errno.into()))?;
        }
        if !matches!(resume, Resume::Never) {
            guest.resume_beside_threads()?;
        }
        Ok(resume)
    };
    let resume = catch_unwind(AssertUnwindSafe(serve))
        .unwrap_or_else(|payload| Err(Halt::Panic(payload)))
        .unwrap_or_else(|halt| {
            guest.halt(halt, &saved.frame.registers);
            Resume::Never
        });
    if let Some(words) = &saved.words {
        words.restore();
    }
    guest.enter_float_state();
    resume
}
