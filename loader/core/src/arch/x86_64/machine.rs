//! What the loader asks of the processor about the thread that is running.

use std::arch::asm;

/// Of the loader's block in each thread's storage, from the thread pointer.
#[inline(always)]
pub fn thread_block_offset() -> isize {
    let offset;
    // SAFETY: it reads a constant of the process.
    unsafe {
        asm!("mov sfi_thread@gottpoff(%rip), {}", out(reg) offset,
                options(att_syntax, pure, nomem, nostack, preserves_flags));
    }
    offset
}

/// The address of this thread's control block.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the x86-64 ABI keeps the thread pointer at `%fs:0`.
    unsafe {
        asm!("mov {}, fs:0", out(reg) pointer, options(pure, readonly, nostack, preserves_flags));
    }
    pointer
}
