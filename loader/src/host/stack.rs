//! A spare stack for work that takes far more than a call does: verifying a module, and reading its symbols and DWARF.
//! The host's own may be a small thread's or a coroutine's.

use std::arch::naked_asm;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::thread::Thread;

const NEEDED: usize = 512 << 10;
const GUARD: usize = 64 << 10;

/// Runs `body`, which must not run the host's code or a module's, with plenty of stack.
///
/// If the process is out of mappings, the present stack has to do.
pub fn with_room<T>(body: impl FnOnce() -> T) -> T {
    if Thread::current().has_stack_for(NEEDED) {
        return body();
    }
    let Some(stack) = Stack::new() else { return body() };
    let (mut body, mut outcome) = (Some(body), None);
    let mut run = || outcome = body.take().map(|body| catch_unwind(AssertUnwindSafe(body)));
    // SAFETY: the stack is ours and its top is aligned, and `run` does not unwind.
    unsafe { call_on(&mut (&mut run as _), call, stack.0.byte_add(GUARD + NEEDED)) };
    outcome.expect("it has run").unwrap_or_else(|payload| resume_unwind(payload))
}

struct Stack(*mut libc::c_void);

impl Stack {
    fn new() -> Option<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::STACK);
        // SAFETY: a new mapping, whose lowest pages become its guard.
        unsafe {
            let stack = Self(mm::mmap_anonymous(ptr::null_mut(), GUARD + NEEDED, access, flags).ok()?);
            mm::mprotect(stack.0, GUARD, MprotectFlags::empty()).ok().map(|()| stack)
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing runs on it any more.
        let _ = unsafe { mm::munmap(self.0, GUARD + NEEDED) };
    }
}

type Body<'a> = &'a mut dyn FnMut();

extern "sysv64" fn call(body: &mut Body) {
    body();
}

#[unsafe(naked)]
unsafe extern "sysv64" fn call_on(body: &mut Body, call: extern "sysv64" fn(&mut Body), top: *mut libc::c_void) {
    naked_asm!(
        ".cfi_startproc",
        "push %rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset %rbp, -16",
        "mov %rsp, %rbp",
        ".cfi_def_cfa_register %rbp",
        "mov %rdx, %rsp",
        "call *%rsi",
        "leave",
        ".cfi_def_cfa %rsp, 8",
        ".cfi_restore %rbp",
        "ret",
        ".cfi_endproc",
        options(att_syntax)
    )
}
