//! What a signal means for the domain that it interrupts.
//!
//! The functions that take a signal's context run in its handler. They only record what happened and send the thread to a
//! gate. The handler then returns in the ordinary way, so Linux restores the signal mask.
//!
//! After three faults the thread goes on instead: a gate's probe of `%gs`, a first run into the lazy pages, and segment
//! matching's trap at a shared region. One in an arena pauses it, so that the pager can open the page.

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{mcontext_t, siginfo_t};
use sfi_memory::Map;
use sfi_module::{DomainAddress, Error, Offset};
use sfi_os::claim;
use sfi_os::signals::chain;
use sfi_os::signals::chain::Client;
use sfi_os::signals::mask::CLAIMED_MASK;
use sfi_verifier::layout::{FIRST_IMPORT_GATE, RETURN_GATE, SYSCALL_GATE};

use crate::arch::matching;
use crate::arch::registers::{Registers, SCRATCH, STACK_POINTER};
use crate::arch::signal_context::SignalContext;
use crate::arch::trap::Trap;
use crate::context::Flags;
use crate::host::forks;
use crate::host::thread::Thread;
use crate::instance::Instance;

static CLIENT: Client = Client { on_fault, on_wake, on_mask_change, on_stack_change };

/// Puts the loader's fault handlers in front of the host's, and gives `SA_ONSTACK` to all others.
///
/// Making a domain does this, and from then on so does the host's `sigaction` or `signal`. Call it
/// after installing a handler in any other way while domains exist.
pub fn claim_signals() -> Result<(), Error> {
    forks::keep_linked();
    chain::set_client(&CLIENT);
    claim::take_over().map_err(Error::system("install a signal handler"))
}

/// Claims the signals again if the handler of SIGSEGV is no longer the loader's, as after a crash
/// reporter has started. Otherwise it costs one system call.
pub fn keep_signals() -> Result<(), Error> {
    if chain::is_in_front() { Ok(()) } else { claim_signals() }
}

fn on_mask_change(mask: u64) {
    let thread = Thread::current();
    if mask & CLAIMED_MASK != 0 || thread.blocks_signals.get() {
        thread.doubt();
    }
}

fn on_stack_change() {
    Thread::current().doubt();
}

/// The innermost domain, if the thread was running in it.
///
/// # Safety
///
/// `machine` must be what the signal interrupted.
unsafe fn interrupted_instance<'a>(machine: &SignalContext) -> Option<&'a mut Instance> {
    let context = Thread::current().contexts().next()?;
    // SAFETY: the call keeps its instance alive, and no Rust code is using it while the domain runs.
    unsafe { (*context).base.offset_of(machine.instruction()).map(|_| Instance::at(context)) }
}

fn send_to_gate(instance: &Instance, machine: &mut SignalContext, gate: u32) {
    machine.jump_to(instance.memory.address(instance.domain.gates.gate(gate)));
}

/// Says whether the fault was a domain's.
///
/// # Safety
///
/// The arguments must be those of the signal handler that is running.
unsafe fn on_fault(info: &siginfo_t, machine: &mut mcontext_t) -> bool {
    let machine = &mut SignalContext(machine);
    // SAFETY: it is the running handler's.
    let Some(instance) = unsafe { interrupted_instance(machine) }.filter(|_| info.si_code > 0) else {
        return false;
    };
    let offset = Offset::truncating(machine.instruction());
    if let Some(&[_, mismatch]) = instance.domain.gates.probes.iter().find(|[probe, _]| *probe == offset) {
        machine.jump_to(instance.memory.address(mismatch));
        return true;
    }
    let mut trap = machine.trap(info);
    if opens_lazy_pages(instance, &trap, machine) {
        return true;
    }
    if trap.is_data_access() && instance.memory.is_in_arena(trap.address) && prepare_pause(instance, machine) {
        instance.thread.paused_by = Some(trap);
        pause(instance, machine);
        return true;
    }
    if info.si_signo == libc::SIGILL
        && let Some(next) = resumption(instance, &trap.registers)
    {
        machine.jump_to(next);
        return true;
    }
    // With threads a return is made on the host's stack, with the module's in `%r11`. A wild one faults before it moves back.
    let is_off_stack = instance.memory.offset(trap.registers.general[STACK_POINTER]).is_none();
    if instance.thread.member.is_some() && trap.is_fetch() && is_off_stack {
        trap.registers.general[STACK_POINTER] = trap.registers.general[SCRATCH];
    }
    instance.thread.trap = Some(trap);
    instance.context.flags |= Flags::STOPPED;
    send_to_gate(instance, machine, RETURN_GATE);
    true
}

/// If the module has run into its lazy pages, makes them executable, and says so.
fn opens_lazy_pages(instance: &mut Instance, trap: &Trap, machine: &mut SignalContext) -> bool {
    // The address that faulted, not the instruction's, which may start on the page before.
    let offset = instance.memory.offset(trap.address).filter(|_| trap.is_fetch());
    if !offset.is_some_and(|offset| instance.domain.module.lazy_code().contains(&offset.0)) {
        return false;
    }
    if instance.has(Flags::FLOAT_LIVE) {
        // Another thread has shut them under its bias, which this one has since revoked.
        return instance.thread.member.is_some() && instance.memory.set_lazy_code_executable(true).is_ok();
    }
    let Some(state) = machine.float_state().filter(|_| instance.wake_float_state().is_ok()) else { return false };
    instance.thread.float.enter_in(state);
    true
}

/// Where to go on, if segment matching has trapped an access to a shared region through another
/// sharer's pointer. What follows such a trap makes the access with a mask.
fn resumption(instance: &Instance, registers: &Registers) -> Option<DomainAddress> {
    let (rip, image) = (registers.rip as u32, instance.domain.module.image());
    let bytes = image.code().bytes.get(rip.checked_sub(image.code().offset)? as usize..)?;
    // The thread was in the module's code, so it does not hold the map's lock itself.
    if !instance.memory.map(Map::has_windows) {
        return None;
    }
    let (address, length) = matching::resumable_trap(bytes, instance.base(), registers)?;
    (instance.memory.is_shared(address) && image.is_target(rip + length))
        .then(|| instance.memory.address(Offset(rip + length)))
}

/// Says whether the thread can be paused where it is, having moved it past a return site.
///
/// It cannot in the gates' code, nor in the rest of a return of a module with threads, where the stack is the host's.
/// An import's entry in the jump table counts as the module's, which could otherwise return from one to the next.
fn prepare_pause(instance: &Instance, machine: &mut SignalContext) -> bool {
    let (module, offset) = (&instance.domain.module, machine.instruction() as u32);
    // A return is slow, so that is where most signals find a loop of calls.
    if module.code().contains(&offset) && module.image().is_return_site(offset) {
        machine.pass_return_site(&instance.memory);
    }
    let is_on_module_s_stack = instance.memory.offset(machine.registers().general[STACK_POINTER]).is_some();
    (instance.domain.gates.gate(FIRST_IMPORT_GATE).0..module.code().end).contains(&(machine.instruction() as u32))
        && (instance.thread.member.is_none() || is_on_module_s_stack)
}

/// Says whether the thread was expecting a wake signal with no value.
///
/// # Safety
///
/// The argument must be that of the signal handler that is running.
unsafe fn on_wake(machine: &mut mcontext_t) -> bool {
    let watch = &Thread::current().gates.watch;
    if watch.attention.load(Relaxed) {
        // SAFETY: it is the running handler's.
        unsafe { bring_to_checkpoint(&mut SignalContext(machine)) };
    }
    watch.expects_plain_wake.swap(false, SeqCst)
}

/// Breaks a blocked system call, or pauses the module. Anywhere else it does nothing, and the watchdog tries again.
///
/// # Safety
///
/// `machine` must be what the signal interrupted.
unsafe fn bring_to_checkpoint(machine: &mut SignalContext) {
    if machine.is_at_syscall() {
        return machine.break_syscall();
    }
    // SAFETY: the caller vouches for `machine`.
    let Some(instance) = (unsafe { interrupted_instance(machine) }) else { return };
    if prepare_pause(instance, machine) {
        pause(instance, machine);
    }
}

/// Only after [`prepare_pause`].
fn pause(instance: &mut Instance, machine: &mut SignalContext) {
    instance.thread.paused_at = (machine.instruction(), machine.registers().general[SCRATCH]);
    instance.context.flags |= Flags::PAUSED;
    send_to_gate(instance, machine, SYSCALL_GATE);
}

/// Ends the call that a signal has interrupted, as cancelled, once the handler returns.
///
/// It does nothing and returns false unless the thread was running a module's code, was blocked
/// in a system call for one, or was letting in signals that a call in progress had held back.
/// If the call goes on, try again at a later signal.
///
/// # Safety
///
/// `context` must be the third argument of the `SA_SIGINFO` handler that is running.
pub unsafe fn interrupt(context: *mut c_void) -> bool {
    // SAFETY: the caller vouches that it points to a `ucontext_t`.
    let machine = &mut SignalContext(unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext });
    let watch = &Thread::current().gates.watch;
    // SAFETY: it is the running handler's.
    let instance = unsafe { interrupted_instance(machine) };
    // From each of these places the next step is a checkpoint, so the request cannot outlive the call.
    let is_near_checkpoint = machine.is_at_syscall()
        || machine.is_after_broken_syscall()
        || watch.takes_interrupts.load(SeqCst)
        || instance.is_some_and(|instance| prepare_pause(instance, machine));
    if is_near_checkpoint {
        watch.interrupted.store(true, SeqCst);
        watch.ask_attention();
        // SAFETY: it is the running handler's.
        unsafe { bring_to_checkpoint(machine) };
    }
    is_near_checkpoint
}
