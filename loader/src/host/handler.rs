//! What a signal means for the domain that it interrupts.
//!
//! This runs in a signal handler. It only records what happened and sends the thread to a gate;
//! the handler then returns in the ordinary way, so the kernel restores the signal mask.

use std::sync::atomic::Ordering::Relaxed;

use libc::{REG_ERR, REG_R11, REG_RAX, REG_RIP, REG_RSP, mcontext_t, siginfo_t};
use sfi_verifier::layout::{FIRST_IMPORT_GATE, RETURN_GATE, SYSCALL_GATE};

use super::thread::Thread;
use crate::Guest;
use crate::arbiter::kernel;
use crate::guest::flag;
use crate::memory::Map;
use crate::report::Trap;
use crate::x86::matching;
use crate::x86::registers::{CONTEXT_INDEXES, R11, RSP, Registers};

const RIP: usize = REG_RIP as usize;

/// The innermost domain, if the thread was running in it.
///
/// # Safety
///
/// `machine` must be what the signal interrupted.
pub(super) unsafe fn interrupted<'a>(machine: &mcontext_t) -> Option<&'a mut Guest> {
    let core = Thread::current().guests().next()?;
    // SAFETY: the call keeps its guest alive, and no Rust code is using it while the domain runs.
    unsafe { ((*core).base >> 32 == machine.gregs[RIP] as u64 >> 32).then(|| &mut *core as _) }
}

fn send_to_gate(guest: &Guest, machine: &mut mcontext_t, gate: u32) {
    machine.gregs[RIP] = guest.memory.address(guest.module.0.gates.gate(gate)) as i64;
}

/// Says whether the fault was a domain's.
///
/// # Safety
///
/// The arguments must be those of a signal handler.
pub unsafe fn on_fault(info: &siginfo_t, machine: &mut mcontext_t) -> bool {
    // SAFETY: passed on.
    let Some(guest) = unsafe { interrupted(machine) }.filter(|_| info.si_code > 0) else {
        return false;
    };
    let rip = machine.gregs[RIP] as u32;
    if let Some(&[_, mismatch]) = guest.module.0.gates.probes.iter().find(|[probe, _]| *probe == rip) {
        machine.gregs[RIP] = guest.memory.address(mismatch) as i64;
        return true;
    }
    let mut trap = Trap {
        signal: info.si_signo,
        code: info.si_code,
        // SAFETY: each of these signals has an address when it comes from the kernel.
        address: unsafe { info.si_addr() } as u64,
        page_error: machine.gregs[REG_ERR as usize] as u64,
        registers: Registers {
            general: CONTEXT_INDEXES.map(|index| machine.gregs[index] as u64),
            rip: machine.gregs[RIP] as u64,
        },
    };
    // The address, not %rip: an instruction may start on the page before.
    let offset = guest.memory.offset(trap.address);
    if trap.is_fetch() && offset.is_some_and(|offset| guest.module.lazy_code().contains(&offset)) {
        // Another thread has shut them under its bias, which this one has since revoked.
        if guest.has(flag::FLOAT_LIVE) && guest.member.is_some() && guest.memory.set_lazy_code_executable(true).is_ok()
        {
            return true;
        }
        if !guest.has(flag::FLOAT_LIVE)
            // SAFETY: the kernel's context has its floating-point state here.
            && let Some(state) = unsafe { machine.fpregs.as_mut() }
            && guest.wake_float_state().is_ok()
        {
            guest.float.enter_in(state);
            return true;
        }
    }
    if info.si_signo == libc::SIGILL
        && let Some(next) = resumption(guest, &trap.registers)
    {
        machine.gregs[RIP] = next as i64;
        return true;
    }
    // A return that went wild.
    if guest.member.is_some() && trap.is_fetch() && guest.memory.offset(trap.registers.general[RSP]).is_none() {
        trap.registers.general[RSP] = trap.registers.general[R11];
    }
    guest.trap = Some(trap);
    guest.flags |= flag::STOPPED;
    send_to_gate(guest, machine, RETURN_GATE);
    true
}

/// Where to go on, if segment matching has trapped an access to a shared region through another
/// sharer's pointer. What follows such a trap makes the access with a mask.
fn resumption(guest: &Guest, registers: &Registers) -> Option<u64> {
    let (rip, image) = (registers.rip as u32, guest.module.image());
    let bytes = image.code().bytes.get(rip.checked_sub(image.code().offset)? as usize..)?;
    // The thread was in the module's code, so it does not hold the map's lock itself.
    let (address, length) =
        guest.memory.map(Map::has_windows).then(|| matching::resumable_trap(bytes, guest.base, registers))??;
    (guest.memory.is_shared(address) && image.is_target(rip + length)).then(|| guest.memory.address(rip + length))
}

/// Does the work of a return site, if the thread is at one. A return is slow, so that is where most signals find a loop of calls.
pub(super) fn finish_return(guest: &Guest, machine: &mut mcontext_t) {
    const SITE_LENGTH: i64 = 3;
    let rip = machine.gregs[RIP] as u32;
    if guest.module.code().contains(&rip) && guest.module.image().is_return_site(rip) {
        machine.gregs[REG_RSP as usize] = guest.memory.address(machine.gregs[REG_R11 as usize] as u32) as i64;
        machine.gregs[RIP] += SITE_LENGTH;
    }
}

/// Not in the gates' code, nor in a return of a module with threads, where `%rsp` is the host's for three instructions.
/// An import's entry in the jump table counts as the module's, which could otherwise return from one to the next.
pub(super) fn can_pause(guest: &Guest, machine: &mcontext_t) -> bool {
    (guest.module.0.gates.gate(FIRST_IMPORT_GATE)..guest.module.code().end).contains(&(machine.gregs[RIP] as u32))
        && (guest.member.is_none() || guest.memory.offset(machine.gregs[REG_RSP as usize] as u64).is_some())
}

/// # Safety
///
/// As for [`on_fault`].
pub unsafe fn on_nudge(machine: &mut mcontext_t) {
    if !Thread::current().watch.attention.load(Relaxed) {
        return;
    }
    let rip = machine.gregs[RIP] as u64;
    if rip == kernel::interruptible_instruction() {
        machine.gregs[REG_RAX as usize] = (-libc::EINTR).into();
        machine.gregs[RIP] += kernel::SYSCALL_LENGTH;
        return;
    }
    // SAFETY: passed on.
    let Some(guest) = (unsafe { interrupted(machine) }) else { return };
    finish_return(guest, machine);
    if can_pause(guest, machine) {
        guest.paused_at = (machine.gregs[RIP] as u64, machine.gregs[REG_R11 as usize] as u64);
        guest.flags |= flag::PAUSED;
        send_to_gate(guest, machine, SYSCALL_GATE);
    }
}
