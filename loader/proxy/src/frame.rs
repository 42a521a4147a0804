//! The code that every stub jumps to, and its frame.
//!
//! It calls `sfi_proxy_step` until that gives null. Anything else is a function of the program's, which it calls with the
//! frame's arguments. It has unwind rules and owns nothing, so that function need not return.

use std::arch::global_asm;
use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::AtomicPtr;

use sfi_loader::{Arguments, Results};

pub const MOST_STACK_WORDS: usize = 16;

#[repr(C)]
pub struct Bytes(*const u8, usize);

impl Bytes {
    pub fn get(&self) -> &'static [u8] {
        // SAFETY: they are constants of a proxy, which is linked so that it is never unloaded.
        unsafe { std::slice::from_raw_parts(self.0, self.1) }
    }
}

/// Each proxy has one. Those from one installation share the code of whichever was loaded first.
#[repr(C)]
pub struct Descriptor {
    pub module: Bytes,
    pub description: Bytes,
    pub settings: Bytes,
    /// Null until the first call.
    pub opened: AtomicPtr<()>,
}

/// `Next` is what one step leaves for the one after it.
#[repr(C)]
pub struct Frame<Next> {
    /// For a callback. It is first, so that it is on top of the stack, and it starts with whatever was there.
    pub stack_words: [MaybeUninit<u64>; MOST_STACK_WORDS],
    /// The stub's at first, and then a callback's.
    pub arguments: Arguments,
    /// A callback's, and at last the stub's.
    pub results: Results,
    pub descriptor: &'static Descriptor,
    /// The stub's number.
    pub function: usize,
    /// The address of the stub's arguments on the stack.
    pub stack: u64,
    /// Zero until `next` has been written.
    pub has_next: u64,
    pub next: MaybeUninit<Next>,
}

/// The stubs' frame has room for a `Next` of this size.
pub type Largest = Frame<[u64; 40]>;

global_asm!(
    ".pushsection .text.sfi_proxy_call, \"ax\", @progbits",
    ".globl sfi_proxy_call",
    ".type sfi_proxy_call, @function",
    ".p2align 4",
    "sfi_proxy_call:",
    ".cfi_startproc",
    "endbr64",
    "push rbp",
    ".cfi_def_cfa_offset 16",
    ".cfi_offset rbp, -16",
    "mov rbp, rsp",
    ".cfi_def_cfa_register rbp",
    "sub rsp, {size}",
    ".set .Lproxy_offset, 0",
    ".irp name, rdi, rsi, rdx, rcx, r8, r9",
    "mov [rsp + {integers} + .Lproxy_offset], \\name",
    ".set .Lproxy_offset, .Lproxy_offset + 8",
    ".endr",
    ".irp number, 0, 1, 2, 3, 4, 5, 6, 7",
    "movups [rsp + {vectors} + 16 * \\number], xmm\\number",
    ".endr",
    "xorps xmm0, xmm0",
    ".irp number, 0, 1, 2, 3, 4",
    "movups [rsp + {results} + 16 * \\number], xmm0",
    ".endr",
    "mov qword ptr [rsp + {x87_count}], 0",
    "mov qword ptr [rsp + {vector_count}], 8",
    "mov [rsp + {descriptor}], r10",
    "mov [rsp + {function}], r11",
    "lea rax, [rbp + 16]",
    "mov [rsp + {stack}], rax",
    "mov qword ptr [rsp + {has_next}], 0",
    "2:",
    "mov rdi, rsp",
    "call sfi_proxy_step@PLT",
    "test rax, rax",
    "jz 3f",
    "mov r11, rax",
    ".set .Lproxy_offset, 0",
    ".irp name, rdi, rsi, rdx, rcx, r8, r9",
    "mov \\name, [rsp + {integers} + .Lproxy_offset]",
    ".set .Lproxy_offset, .Lproxy_offset + 8",
    ".endr",
    ".irp number, 0, 1, 2, 3, 4, 5, 6, 7",
    "movups xmm\\number, [rsp + {vectors} + 16 * \\number]",
    ".endr",
    "mov eax, 8",
    "call r11",
    "mov [rsp + {results}], rax",
    "mov [rsp + {results} + 8], rdx",
    "movups [rsp + {vector_results}], xmm0",
    "movups [rsp + {vector_results} + 16], xmm1",
    "jmp 2b",
    "3:",
    "mov rax, [rsp + {results}]",
    "mov rdx, [rsp + {results} + 8]",
    "movups xmm0, [rsp + {vector_results}]",
    "movups xmm1, [rsp + {vector_results} + 16]",
    "leave",
    ".cfi_def_cfa rsp, 8",
    "ret",
    ".cfi_endproc",
    ".size sfi_proxy_call, . - sfi_proxy_call",
    ".popsection",
    size = const size_of::<Largest>().next_multiple_of(16),
    integers = const offset_of!(Largest, arguments.integer),
    vectors = const offset_of!(Largest, arguments.sse),
    vector_count = const offset_of!(Largest, arguments.sse_count),
    results = const offset_of!(Largest, results.integer),
    vector_results = const offset_of!(Largest, results.sse),
    x87_count = const offset_of!(Largest, results.x87_count),
    descriptor = const offset_of!(Largest, descriptor),
    function = const offset_of!(Largest, function),
    stack = const offset_of!(Largest, stack),
    has_next = const offset_of!(Largest, has_next),
);
