//! Linux's system calls on x86-64.

use std::arch::global_asm;
use std::ffi::c_long;

use crate::syscall_names;

pub const SYSCALL_LENGTH: i64 = 2;

/// A system call as the module made it, by Linux's x86-64 numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Syscall {
    pub number: u64,
    pub arguments: [u64; 6],
}

impl Syscall {
    pub fn name(&self) -> Option<&'static str> {
        Some(syscall_names::syscall(self.number)?.0)
    }
}

global_asm!(
    ".pushsection .text.sfi_syscall, \"ax\", @progbits",
    ".globl sfi_syscall, sfi_syscall_instruction",
    ".hidden sfi_syscall, sfi_syscall_instruction",
    "sfi_syscall:",
    ".cfi_startproc",
    "mov rax, [rsp + 8]",
    "mov r10, rcx",
    "sfi_syscall_instruction:",
    "syscall",
    "ret",
    ".cfi_endproc",
    ".popsection",
);

unsafe extern "sysv64" {
    /// # Safety
    ///
    /// Each pointer among the arguments must be good for what the call does with it.
    #[link_name = "sfi_syscall"]
    pub fn interruptible(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64, number: c_long) -> i64;
    fn sfi_syscall_instruction();
}

/// The address of its `syscall`, at which a signal handler may turn a restart into `EINTR`.
pub fn interruptible_instruction() -> u64 {
    sfi_syscall_instruction as *const () as u64
}
