//! The instruction forms that a domain may run, and what each does that bears on safety.
//!
//! The rewriter asks the public functions here, so that there is one allow-list.

mod prefixes;
#[rustfmt::skip]
mod table;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

pub(crate) use prefixes::Prefixes;

/// Whether the instruction is on the allow-list. It may still need a guard.
pub fn is_allowed(instruction: &Instruction) -> bool {
    Facts::of(instruction).has(Facts::ALLOWED)
}

/// Whether an allowed instruction, encoded at the start of `bytes`, has only prefixes that it has
/// a use for, each once, with any REX prefix last.
///
/// A REX prefix that means nothing is plain. So is `%fs` on a memory operand, though never safe.
/// Branch hints, `notrack`, `bnd`, lock elision and the null segments are not.
pub fn has_plain_prefixes(instruction: &Instruction, bytes: &[u8]) -> bool {
    let facts = Facts::of(instruction);
    Prefixes::read(bytes).are_plain(facts, facts.memory_use(instruction).is_some())
}

/// Whether an allowed instruction uses the x87 or MMX state, or sets MXCSR or the direction flag.
pub fn uses_lazy_state(instruction: &Instruction) -> bool {
    Facts::of(instruction).has(Facts::LAZY)
}

/// Whether an allowed instruction is simple arithmetic, which writes only the flags and a register other than `%rsp`.
pub fn is_register_arithmetic(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Add | Sub | And | Or | Xor | Shl | Shr | Sar | Cmp | Test)
        && !instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && instruction.op0_register().full_register() != Register::RSP
}

/// What an allowed instruction does with its explicit memory operand.
pub fn memory_use(instruction: &Instruction) -> MemoryUse {
    Facts::of(instruction).memory_use(instruction).unwrap_or(MemoryUse::NotAccessed)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryUse {
    /// There is none, or it belongs to `lea`, `nop` or `ud1`.
    NotAccessed,
    /// Prefetches and cache flushes count as reads, except `clwb`.
    Read,
    /// It may be written, and may be read too.
    Written,
}

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VectorRegisters {
    /// `%xmm0` to `%xmm15`.
    Xmm,
    /// `%ymm0` to `%ymm15`.
    Ymm,
    /// `%zmm0` to `%zmm31`, and `%k0` to `%k7`.
    Zmm,
}

/// A set of facts about a form. Operands are numbered in Intel's order, destination first.
#[derive(Clone, Copy)]
pub(crate) struct Facts(u32);

impl Facts {
    pub const NONE: Self = Self(0);

    // The form has a use for this prefix. The bits are those of `Prefixes`.
    pub const P66: Self = Self(1 << 0);
    pub const P67: Self = Self(1 << 1);
    pub const PF2: Self = Self(1 << 2);
    pub const PF3: Self = Self(1 << 3);

    pub const ALLOWED: Self = Self(1 << 8);
    /// A register picks the bit, so a memory operand would not bound the access.
    pub const REGISTERS_ONLY: Self = Self(1 << 9);
    /// It may write its first operand.
    pub const WRITES_0: Self = Self(1 << 10);
    /// It may write its second operand. No form writes memory or a general register in a later one.
    pub const WRITES_1: Self = Self(1 << 11);
    /// Its memory operand is only an address.
    pub const NO_ACCESS: Self = Self(1 << 12);
    pub const READS_AT_RSI: Self = Self(1 << 13);
    pub const READS_AT_RDI: Self = Self(1 << 14);
    pub const WRITES_AT_RDI: Self = Self(1 << 15);
    /// A branch to a constant address.
    pub const DIRECT: Self = Self(1 << 16);
    /// A branch through a register or memory, or a return.
    pub const INDIRECT: Self = Self(1 << 17);
    /// It moves `%rsp` by one word, and accesses that word before it goes anywhere.
    pub const PUSHES_OR_POPS: Self = Self(1 << 18);
    /// It always accesses its memory operand, and so faults in a guard zone.
    pub const TOUCHES: Self = Self(1 << 19);
    pub const LAZY: Self = Self(1 << 20);
    pub const YMM: Self = Self(1 << 21);
    pub const ZMM: Self = Self(1 << 22);

    pub fn of(instruction: &Instruction) -> Self {
        let facts = BY_CODE.get(instruction.code() as usize).copied().unwrap_or(Self::NONE);
        if facts.has(Self::REGISTERS_ONLY) && instruction.op0_kind() != OpKind::Register {
            return Self::NONE;
        }
        facts
    }

    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether any of `facts` holds.
    pub fn has(self, facts: Self) -> bool {
        self.0 & facts.0 != 0
    }

    /// None if there is no explicit memory operand.
    pub fn memory_use(self, instruction: &Instruction) -> Option<MemoryUse> {
        let is_memory = |operand| instruction.op_kind(operand) == OpKind::Memory;
        if !(is_memory(0) | is_memory(1) | is_memory(2) | is_memory(3)) {
            None
        } else if self.has(Self::NO_ACCESS) {
            Some(MemoryUse::NotAccessed)
        } else if self.has(Self::WRITES_0) & is_memory(0) | self.has(Self::WRITES_1) & is_memory(1) {
            Some(MemoryUse::Written)
        } else {
            Some(MemoryUse::Read)
        }
    }

    /// Whether an explicit operand that may be written is any part of `%rsp`.
    pub fn writes_stack_pointer(self, instruction: &Instruction) -> bool {
        let is_part = |register| matches!(register, Register::RSP | Register::ESP | Register::SP | Register::SPL);
        self.has(Self::WRITES_0) & is_part(instruction.op0_register())
            | self.has(Self::WRITES_1) & is_part(instruction.op1_register())
    }

    pub fn vector_registers(self) -> VectorRegisters {
        match (self.has(Self::ZMM), self.has(Self::YMM)) {
            (true, _) => VectorRegisters::Zmm,
            (false, true) => VectorRegisters::Ymm,
            (false, false) => VectorRegisters::Xmm,
        }
    }
}

/// The allow-list by the decoder's number for each form, laid out at compile time.
static BY_CODE: [Facts; table::CODE_COUNT] = {
    let mut by_code = [Facts::NONE; table::CODE_COUNT];
    let mut group = 0;
    while group < table::GROUPS.len() {
        let (facts, codes) = table::GROUPS[group];
        let mut index = 0;
        while index < codes.len() {
            by_code[codes[index] as usize] = facts.with(Facts::ALLOWED);
            index += 1;
        }
        group += 1;
    }
    by_code
};
