//! What rewritten code calls on. `link/runtime.s` and the linker script define these.

use iced_x86::Register;

/// Of a table that leads from kept bytes to rewritten code. `link/runtime.s` has it built in.
pub const TABLE_ENTRY_SIZE: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Runtime {
    Base,
    SystemCall,
    Cpuid,
    /// Replaces the original address in `%r11d` by the rewritten one. Changes the flags.
    Translate,
    /// Finishes a jump through this register that failed its check.
    MissJump(Register),
    /// The same for a target in `%r11`, with the real `%r11` and flags in their slots.
    MissJumpSaved,
    MissReturn,
    MissReturnSaved,
    /// Has the stack limit lifted, and jumps to `%rcx`. That register's own value is in `Slot::BorrowedForCall`.
    OtherStacks,
    /// No code: its name tells a fault's report that a function has inspected a return address in the rewritten code.
    MovedReturnAddress,
}

impl Runtime {
    pub fn symbol_name(self) -> String {
        let name = match self {
            Self::Base => "base",
            Self::SystemCall => "syscall",
            Self::Cpuid => "cpuid",
            Self::Translate => "translate",
            Self::MissJump(register) => return format!("__sfi_miss_jump_{register:?}").to_lowercase(),
            Self::MissJumpSaved => "miss_jump_saved",
            Self::MissReturn => "miss_return",
            Self::MissReturnSaved => "miss_return_saved",
            Self::OtherStacks => "other_stacks",
            Self::MovedReturnAddress => "moved_return_address",
        };
        format!("__sfi_{name}")
    }
}
