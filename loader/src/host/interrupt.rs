//! Ending a call from one of the host's signal handlers, at no cost to the calls that run to their end.

use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;

use libc::{REG_RAX, REG_RIP, ucontext_t};

use super::handler;
use super::thread::Thread;
use crate::arbiter::kernel;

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
    // SAFETY: the caller's promise.
    let machine = unsafe { &mut (*context.cast::<ucontext_t>()).uc_mcontext };
    let rip = machine.gregs[REG_RIP as usize] as u64;
    // From each of these places the next step is a checkpoint, so the request cannot outlive the call.
    let is_blocked = match rip.wrapping_sub(kernel::interruptible_instruction()) as i64 {
        0 => true,
        kernel::SYSCALL_LENGTH => machine.gregs[REG_RAX as usize] == i64::from(-libc::EINTR),
        _ => false,
    };
    // SAFETY: as above.
    let guest = unsafe { handler::interrupted(machine) };
    if let Some(guest) = &guest {
        handler::finish_return(guest, machine);
    }
    let watch = &Thread::current().watch;
    if !is_blocked
        && !watch.takes_interrupts.load(SeqCst)
        && !guest.is_some_and(|guest| handler::can_pause(guest, machine))
    {
        return false;
    }
    watch.interrupted.store(true, SeqCst);
    watch.ask_attention();
    // SAFETY: as above.
    unsafe { handler::on_nudge(machine) };
    true
}
