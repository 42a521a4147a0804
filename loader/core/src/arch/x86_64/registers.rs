//! Register files, laid out for the gates' code.

/// The System V argument registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Arguments {
    /// `%rdi`, `%rsi`, `%rdx`, `%rcx`, `%r8` and `%r9`.
    pub integer: [u64; 6],
    /// `%xmm0` to `%xmm7`, each with its low half first.
    pub sse: [[u64; 2]; 8],
    /// `%al`: how many of `sse` a variadic function has been given.
    pub sse_count: u64,
}

/// The System V result registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Results {
    /// `%rax` and `%rdx`.
    pub integer: [u64; 2],
    /// `%xmm0` and `%xmm1`, each with its low half first.
    pub sse: [[u64; 2]; 2],
    /// `%st(0)` and `%st(1)`, each as a `long double` lies in memory.
    pub x87: [[u64; 2]; 2],
    /// How many of `x87` hold a result.
    pub x87_count: u64,
}

pub const RAX: usize = 0;
pub const RCX: usize = 1;
pub const RDX: usize = 2;
pub const RBX: usize = 3;
pub const RSP: usize = 4;
pub const RBP: usize = 5;
pub const RSI: usize = 6;
pub const RDI: usize = 7;
pub const R11: usize = 11;

/// The same registers by their parts in a crossing, for code that is not particular to the processor.
pub const STACK_POINTER: usize = RSP;
pub const FIRST_ARGUMENT: usize = RDI;
/// It also holds a system call's number.
pub const RESULT: usize = RAX;
/// Where a system call goes on.
pub const RESUME_ADDRESS: usize = RCX;
/// The gates change it, and a return site takes its stack pointer from it.
pub const SCRATCH: usize = R11;

/// The registers that hold a system call's arguments.
pub const SYSCALL_ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, 10, 8, 9];

/// Each general register's number in DWARF.
pub const DWARF_NUMBERS: [u16; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];

/// Each general register's index in a signal context's `gregs`.
pub const CONTEXT_INDEXES: [usize; 16] = [13, 14, 12, 11, 15, 10, 9, 8, 0, 1, 2, 3, 4, 5, 6, 7];

/// Where a domain was, and with what.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Registers {
    /// In the order of their encodings.
    pub general: [u64; 16],
    pub rip: u64,
}

impl Registers {
    /// For a domain of which only the stack pointer is known.
    pub fn on_stack(stack_pointer: u64) -> Self {
        let mut registers = Self::default();
        registers.general[RSP] = stack_pointer;
        registers
    }
}
