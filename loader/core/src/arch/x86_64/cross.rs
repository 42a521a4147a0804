//! The host's side of a call into a domain.

use std::arch::asm;
use std::mem::offset_of;

use sfi_module::DomainAddress;

use crate::arch::registers::{Arguments, RBP, RBX, Results};
use crate::context::{Context, Flags};

/// Where a call goes.
#[derive(Clone, Copy)]
pub struct Destination {
    pub base: DomainAddress,
    /// `enter_integers` or `enter_general`, to suit the call.
    pub entry_stub: DomainAddress,
    pub target: DomainAddress,
    pub r11: DomainAddress,
    pub stack_pointer: DomainAddress,
}

/// For a debugger: the registers that `cross!` leaves above its `CallFrame`, from the lowest address up, and the bytes
/// of code from its `call` to the end of its last `pop`.
pub const SAVED_ABOVE_FRAME: [usize; 2] = [RBP, RBX];
pub const POPPING_LENGTH: usize = 17;

/// Pushes a `CallFrame` and calls the entry stub. The module may change every register but `%rsp`.
macro_rules! cross {
    ($context:expr, $to:expr, $($operands:tt)*) => {
        asm!(
            "push %rbx",
            // The compiler's unwind rules know nothing of these pushes, so a backtrace from here must end.
            ".cfi_remember_state",
            ".cfi_undefined %rip",
            "push %rbp",
            "push %r15",
            "mov sfi_thread@gottpoff(%rip), %rbx",
            "mov %fs:(%rbx), %rbp",
            "push %rbp",
            "call *%r14",
            "mov sfi_thread@gottpoff(%rip), %rbx",
            "pop %rbp",
            "mov %rbp, %fs:(%rbx)",
            "pop %r15",
            "pop %rbp",
            // An unwinder that comes from the gate looks up the byte before where it is told that this resumes. So the
            // last `pop` gets an empty prefix, and the rules come back inside it.
            ".byte 0x40",
            ".cfi_restore_state",
            "pop %rbx",
            "testb ${float_live}, {flags}(%r15)",
            "jz 2f",
            "cld",
            "2:",
            float_live = const Flags::FLOAT_LIVE.bits(),
            flags = const offset_of!(Context, flags),
            inout("r10") $to.target.get() => _,
            inout("r11") $to.r11.get() => _,
            inout("r12") $to.stack_pointer.get() => _,
            inout("r13") $to.base.get() => _,
            inout("r14") $to.entry_stub.get() => _,
            in("r15") $context,
            $($operands)*
            clobber_abi("sysv64"),
            options(att_syntax)
        )
    };
}

/// Returns `%rax` and the module's last `%rsp`.
///
/// # Safety
///
/// `to` must be a legal target and an entry stub of `context`'s domain, the thread must be admitted, and the
/// caller must then settle `context`'s flags.
#[inline(always)]
pub unsafe fn call_integers(context: *mut Context, to: Destination, integer: [u64; 6]) -> (u64, u64) {
    let (result, stack_pointer);
    // SAFETY: every road out of the domain leads to the return gate, which comes back here.
    unsafe {
        cross!(context, to,
            in("rdi") integer[0], inout("rsi") integer[1] => stack_pointer, in("rdx") integer[2],
            in("rcx") integer[3], in("r8") integer[4], in("r9") integer[5], out("rax") result,
        );
    }
    (result, stack_pointer)
}

/// # Safety
///
/// As for [`call_integers`].
#[inline(always)]
pub unsafe fn call_general(context: *mut Context, to: Destination, arguments: &Arguments) -> Results {
    use std::arch::x86_64::__m128i;
    use std::mem::transmute;
    let integer = arguments.integer;
    let (rax, rdx, xmm0, xmm1);
    // SAFETY: every road out of the domain leads to the return gate, which comes back here. Any bits are a vector, and any vector is two integers.
    unsafe {
        let sse = transmute::<[[u64; 2]; 8], [__m128i; 8]>(arguments.sse);
        cross!(context, to,
            in("rdi") integer[0], in("rsi") integer[1], inout("rdx") integer[2] => rdx,
            in("rcx") integer[3], in("r8") integer[4], in("r9") integer[5],
            inout("rax") arguments.sse_count => rax,
            inout("xmm0") sse[0] => xmm0, inout("xmm1") sse[1] => xmm1,
            in("xmm2") sse[2], in("xmm3") sse[3], in("xmm4") sse[4], in("xmm5") sse[5],
            in("xmm6") sse[6], in("xmm7") sse[7],
        );
        Results {
            integer: [rax, rdx],
            sse: transmute::<[__m128i; 2], [[u64; 2]; 2]>([xmm0, xmm1]),
            ..Results::default()
        }
    }
}
