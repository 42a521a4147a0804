//! The host's side of the system call gate. A pause comes this way too.
//!
//! Whatever the arbiter leaves in the registers, the module goes on only at a legal target, with its stack pointer in the domain.

use std::panic::{AssertUnwindSafe, catch_unwind};

use sfi_memory::Map;
use sfi_module::halt::Halt;
use sfi_module::{Cause, Error, FaultKind, Offset};
use sfi_os::stack;
use sfi_verifier::layout::OTHER_STACKS_SYSCALL;

use crate::arch::frames::{Resume, SyscallFrame};
use crate::arch::interrupted::Saved;
use crate::arch::registers::{FIRST_ARGUMENT, RESULT, RESUME_ADDRESS, Registers, SCRATCH, STACK_POINTER};
use crate::context::{Context, Flags};
use crate::host::checkpoint::checkpoint;
use crate::host::thread::Thread;
use crate::instance::{Instance, Role};

/// The start routine of a host's thread is the system call gate, and this is its argument.
pub const PARKING: u64 = u64::from_le_bytes(*b"sfi-park");

/// The system call gate calls this on the host's stack, with all of the domain's state saved.
///
/// # Safety
///
/// `context` must be the instance of the innermost call.
pub unsafe extern "sysv64" fn on_syscall(context: *mut Context, frame: &mut SyscallFrame) -> Resume {
    // SAFETY: the call that made the frame lent its `&mut Instance` to the gate.
    let instance = unsafe { Instance::at(context) };
    instance.share_context();
    instance.leave_module(&mut []);
    // SAFETY: the gate made the frame, and the `xsave` area below it.
    let mut saved = unsafe { Saved::new(frame, instance.thread.member.is_some()) };
    if !instance.has(Flags::FLOAT_LIVE) {
        saved.scrub_x87();
    }
    let serve = || {
        let resume = serve_gate(instance, &mut saved)?;
        if instance.domain.kernel.has_interrupted_code(&*instance.thread.kernel_state) {
            // The handler's return loads the floating-point state, which only live state allows.
            instance.wake_float_state().map_err(|errno| Halt::Host(errno.into()))?;
        }
        if !matches!(resume, Resume::Never) {
            // The call is published already, so a thread that stops the domain from now on cancels it.
            instance.resume_beside_threads()?;
        }
        Ok(resume)
    };
    let resume = catch_unwind(AssertUnwindSafe(serve))
        .unwrap_or_else(|payload| Err(Halt::Panic(payload)))
        .unwrap_or_else(|halt| {
            instance.halt(halt, &saved.frame.registers);
            Resume::Never
        });
    if let Some(words) = &saved.words {
        words.restore();
    }
    instance.enter_float_state();
    resume
}

/// Ends a pause, or serves a system call and checks where the module goes on.
fn serve_gate(instance: &mut Instance, saved: &mut Saved) -> Result<Resume, Halt> {
    let registers = &mut saved.frame.registers;
    if instance.has(Flags::PAUSED) {
        (registers.rip, registers.general[SCRATCH]) = instance.thread.paused_at;
        if let Some(first) = instance.thread.starts_with.take() {
            *registers = *first;
        }
        instance.context.flags &= !Flags::PAUSED;
        if let Some(trap) = instance.thread.paused_by.take()
            && !stack::on_host_stack(|| instance.memory.serve_fault(trap.address))
        {
            return Err(trap.cause(&instance.memory, instance.thread.member.is_some()).into());
        }
        checkpoint()?;
        // The poll may have let another coroutine at the instance, which stops it.
        return if instance.has(Flags::STOPPED) { Ok(Resume::Never) } else { resume_or_interrupt(instance, saved) };
    }
    if parks(instance, registers) {
        return Ok(Resume::Never);
    }
    registers.rip = registers.general[RESUME_ADDRESS];
    let failed = |error: Error| Halt::Host(error.into());
    let way = if registers.general[RESULT] == u64::from(OTHER_STACKS_SYSCALL) && instance.thread.member.is_none() {
        instance.memory.map_mut(Map::allow_other_stacks).map_err(failed)?;
        Resume::AtRcx
    } else {
        instance.with_domain(|domain, instance| domain.kernel.serve(instance, saved))?
    };
    let registers = &mut saved.frame.registers;
    if instance.has(Flags::SHARING) {
        instance.memory.end_views();
    }
    checkpoint()?;
    if instance.needs_reset() {
        return Ok(Resume::Never);
    }
    let resume = registers.rip as u32;
    if !instance.domain.module.image().is_target(resume) {
        return Err(Cause::at(FaultKind::WildBranch, registers.rip).into());
    }
    // A signal handler's return may have chosen it.
    registers.general[STACK_POINTER] = instance.memory.confine(registers.general[STACK_POINTER]).get();
    instance.admit_stack_pointer(registers.general[STACK_POINTER]).map_err(failed)?;
    registers.rip = instance.memory.address(Offset(resume)).get();
    if matches!(way, Resume::AtRip) {
        return resume_or_interrupt(instance, saved);
    }
    registers.general[RESUME_ADDRESS] = registers.rip;
    Ok(Resume::AtRcx)
}

/// A handler's return can lead only to a legal target, so inside a guard a signal waits for the next pause.
fn resume_or_interrupt(instance: &mut Instance, saved: &mut Saved) -> Result<Resume, Halt> {
    let may_have_signal = instance.thread.member.is_some() || instance.thread.task.due() != 0;
    if may_have_signal && instance.domain.module.image().is_target(saved.frame.registers.rip as u32) {
        instance.with_domain(|domain, instance| domain.kernel.interrupt(instance, saved))?;
        // The handler may be on a stack of its own.
        let stack_pointer = saved.frame.registers.general[STACK_POINTER];
        instance.admit_stack_pointer(stack_pointer).map_err(|error| Halt::Host(error.into()))?;
    }
    Ok(Resume::AtRip)
}

/// Whether this is a host's thread that has reached its start routine. If so it stays there.
fn parks(instance: &mut Instance, registers: &Registers) -> bool {
    let (context, is_suspended) = (instance.context_pointer(), instance.context.calls.suspended.get() != 0);
    let Some(role @ Role::Parking) = instance.thread.member.as_mut().map(|member| &mut member.role) else {
        return false;
    };
    // A nested call would return to the host with the loader's registers for its results.
    let is_nested = is_suspended || Thread::current().contexts().filter(|&running| running == context).count() != 1;
    let parks = registers.general[FIRST_ARGUMENT] == PARKING && !is_nested;
    if parks {
        *role = Role::Parked(Box::new(*registers));
    }
    parks
}
