//! The registers of a thread that a signal has interrupted. It goes on with them when the handler returns.

use libc::{REG_ERR, REG_R11, REG_RAX, REG_RIP, REG_RSP, mcontext_t, siginfo_t};
use sfi_memory::Memory;
use sfi_module::DomainAddress;
use sfi_os::syscall;
use sfi_os::syscall::SYSCALL_LENGTH;

use crate::arch::registers::{CONTEXT_INDEXES, Registers};
use crate::arch::trap::Trap;

/// Of `mov %r11,%rsp`.
pub const RETURN_SITE_LENGTH: u32 = 3;

pub struct SignalContext<'a>(pub &'a mut mcontext_t);

impl SignalContext<'_> {
    pub fn instruction(&self) -> u64 {
        self.0.gregs[REG_RIP as usize] as u64
    }

    pub fn jump_to(&mut self, address: DomainAddress) {
        self.0.gregs[REG_RIP as usize] = address.get() as i64;
    }

    pub fn registers(&self) -> Registers {
        Registers { general: CONTEXT_INDEXES.map(|index| self.0.gregs[index] as u64), rip: self.instruction() }
    }

    /// For a signal that the kernel raised because of a fault.
    pub fn trap(&self, info: &siginfo_t) -> Trap {
        Trap {
            signal: info.si_signo,
            code: info.si_code,
            // SAFETY: the field is plain data, and each signal for a fault has an address there.
            address: unsafe { info.si_addr() } as u64,
            page_error: self.0.gregs[REG_ERR as usize] as u64,
            registers: self.registers(),
        }
    }

    pub fn float_state(&mut self) -> Option<&mut libc::_libc_fpstate> {
        // SAFETY: the kernel points this at the state in the same signal frame.
        unsafe { self.0.fpregs.as_mut() }
    }

    /// Does the work of the return site that the thread is at.
    pub fn pass_return_site(&mut self, memory: &Memory) {
        self.0.gregs[REG_RSP as usize] = memory.confine(self.0.gregs[REG_R11 as usize] as u64).get() as i64;
        self.0.gregs[REG_RIP as usize] += i64::from(RETURN_SITE_LENGTH);
    }

    /// Whether the thread is about to make, or make again, a system call for a domain.
    pub fn is_at_syscall(&self) -> bool {
        self.instruction() == syscall::interruptible_instruction()
    }

    /// Whether a signal has just broken such a call.
    pub fn is_after_broken_syscall(&self) -> bool {
        self.instruction() == syscall::interruptible_instruction() + SYSCALL_LENGTH as u64
            && self.0.gregs[REG_RAX as usize] == i64::from(-libc::EINTR)
    }

    /// Skips the call that it [is at](Self::is_at_syscall), with `EINTR`.
    pub fn break_syscall(&mut self) {
        self.0.gregs[REG_RAX as usize] = (-libc::EINTR).into();
        self.0.gregs[REG_RIP as usize] += SYSCALL_LENGTH;
    }
}
