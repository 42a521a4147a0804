//! The quick way of [`SharedDomain::call`], for the inline `sfi_call` of `sfi.h`.
//!
//! An ordinary function has to save every register that a module may change, and fetch its arguments
//! from an array. This one takes them where the module wants them, and leaves the saving to its
//! caller's compiler. It must do just what `enter_as_favourite`, `is_quick` and `call_quickly` do.

use std::arch::naked_asm;
use std::cell::Cell;
use std::mem::offset_of;

use crate::guest::Core;
use crate::host::thread::Thread;
use crate::loan::HAS_BORROWERS;
use crate::{Error, Function, SharedDomain};

/// In `%edx`: the call was declined, or it failed.
const NO_RESULT: u32 = 1;

thread_local! {
    static FAILURE: Cell<Option<Error>> = const { Cell::new(None) };
}

/// Why this thread's last inline call failed. None if it was declined.
pub fn take_inline_failure() -> Option<Error> {
    FAILURE.try_with(Cell::take).ok()?
}

/// The unwind rules while the caller's `%rbp` is at this offset from `%rsp`, and above it the `%rsp` at entry.
/// The frame's address is 136 more than that.
macro_rules! saved_at {
    ($offset:literal) => {
        concat!(
            ".cfi_escape 0x0f, 6, 0x77, ",
            $offset,
            " + 8, 0x06, 0x23, 0x88, 0x01\n",
            ".cfi_escape 0x10, 6, 2, 0x77, ",
            $offset
        )
    };
}

/// Takes a `SharedDomain` in `%r12`, a `Function` in `%r10` and six arguments where System V has them.
/// Gives the result in `%rax` if `%edx` is zero. It keeps only `%rsp` and `%rbp`, and needs no alignment.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "sysv64" fn sfi_call_quickly() {
    naked_asm!(
        // Where it starts in a cache line shows in the time of a call.
        ".p2align 6",
        // The caller has stepped over its red zone, which its own unwind rules do not know.
        ".cfi_startproc",
        ".cfi_def_cfa_offset 136",
        ".cfi_offset %rip, -136",
        "mov sfi_thread@gottpoff(%rip), %rax",
        "mov %fs:{THREAD_ID}(%rax), %r11",
        "cmp {BIASED_TO}(%r12), %r11",
        "jne 5f",
        "cmpq $0, {FAVOURITE_INSIDE}(%r12)",
        "jne 5f",
        "mov %r11, {FAVOURITE_INSIDE}(%r12)",
        "cmp {BIASED_TO}(%r12), %r11",
        "jne 4f",

        "mov {CORE}(%r12), %r15",
        "cmpb $0, {FLAGS}(%r15)",
        "jne 4f",
        "mov {FUNCTION_MODULE}(%r10), %r11",
        "cmp {MODULE_ID}(%r15), %r11",
        "jne 4f",
        "mov %rsp, %r11",
        "sub %fs:{STACK_FLOOR}(%rax), %r11",
        "cmp %fs:{QUICK_SPAN}(%rax), %r11",
        "jae 4f",

        // What must survive, and then a `Frame`. The thread's innermost frame is its first word.
        "mov %rsp, %r11",
        ".cfi_remember_state",
        ".cfi_def_cfa_register %r11",
        "and $-16, %rsp",
        "push %r11",
        "push %rbp",
        "push %r12",
        "push %rax",
        "push %r15",
        "push %fs:(%rax)",
        saved_at!(32),
        "mov {BASE}(%r15), %r13",
        "mov {ENTER_INTEGERS}(%r15), %r14",
        "mov {STACK_POINTER}(%r15), %r12d",
        "mov {FUNCTION_POINTER}(%r10), %r11d",
        "mov {FUNCTION_ENTRY}(%r10), %r10d",
        "and $-16, %r12d",
        "add %r13, %r10",
        "add %r13, %r11",
        "add %r13, %r12",
        "call *%r14",
        "pop %rcx",
        saved_at!(24),
        "pop %r15",
        saved_at!(16),
        "pop %rdx",
        saved_at!(8),
        "mov %rcx, %fs:(%rdx)",
        "pop %r12",
        saved_at!(0),
        "movzbl {FLAGS}(%r15), %edx",
        "mov {FAVOURITE_INSIDE}(%r12), %ecx",
        "and ${HAS_BORROWERS}, %ecx",
        "or %ecx, %edx",
        "jnz 3f",
        "movq $0, {FAVOURITE_INSIDE}(%r12)",
        "2:",
        "pop %rbp",
        ".cfi_restore %rbp",
        ".cfi_escape 0x0f, 6, 0x77, 0, 0x06, 0x23, 0x88, 0x01", // the frame's address is (%rsp) + 136
        "pop %rsp",
        ".cfi_restore_state",
        "ret",
        "4:",
        "movq $0, {FAVOURITE_INSIDE}(%r12)",
        "5:",
        "mov ${NO_RESULT}, %edx",
        "ret",

        "3:",
        saved_at!(0),
        "cld",
        "mov %rax, %rbx",
        "mov %r12, %rdi",
        "call {settle}",
        "mov %eax, %edx",
        "mov %rbx, %rax",
        "jmp 2b",
        ".cfi_endproc",
        BIASED_TO = const offset_of!(SharedDomain, biased_to),
        FAVOURITE_INSIDE = const offset_of!(SharedDomain, holders),
        CORE = const offset_of!(SharedDomain, core),
        FLAGS = const offset_of!(Core, flags),
        MODULE_ID = const offset_of!(Core, module_id),
        BASE = const offset_of!(Core, base),
        ENTER_INTEGERS = const offset_of!(Core, enter_integers),
        STACK_POINTER = const offset_of!(Core, stack_pointer),
        FUNCTION_MODULE = const offset_of!(Function, module),
        FUNCTION_ENTRY = const offset_of!(Function, entry),
        FUNCTION_POINTER = const offset_of!(Function, pointer),
        THREAD_ID = const offset_of!(Thread, known_id),
        STACK_FLOOR = const offset_of!(Thread, stack_floor),
        QUICK_SPAN = const offset_of!(Thread, quick_span),
        HAS_BORROWERS = const HAS_BORROWERS,
        NO_RESULT = const NO_RESULT,
        settle = sym settle,
        options(att_syntax)
    )
}

/// After a call that left a flag set, or a borrower. It lets go of the domain.
unsafe extern "sysv64" fn settle(domain: &SharedDomain) -> u32 {
    // SAFETY: `sfi_call_quickly` entered as the favourite, and has not left.
    let outcome = unsafe { domain.resume_as_favourite() }.settle_after_quick_call(&mut []);
    let Err(error) = outcome else { return 0 };
    // In a thread's last destructors the error is lost, and the stopped domain refuses the second try.
    let _ = FAILURE.try_with(|slot| slot.set(Some(error)));
    NO_RESULT
}
