//! Where an explicit memory operand can point.

use iced_x86::{Instruction, Register};

use crate::forms::Prefixes;
use crate::layout::{DOMAIN_SIZE, STACK_REACH};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Shape {
    /// There is no memory operand.
    #[default]
    Absent,
    /// `%gs:disp(base32,index32,scale)`: the sum is cut to 32 bits before the base is added.
    Gs,
    /// `disp(%rip)`, at an address in the domain.
    Rip,
    /// `disp(%rsp)`, within [`STACK_REACH`].
    Stack,
    /// Any other with no segment, no address-size prefix and no `%rip`. It needs a guard.
    Flat,
    /// `%fs:constant`: a fixed place in the host thread's control block.
    Private,
    /// Any other relative to `%fs`.
    Fs,
    /// Anything else.
    Wild,
}

impl Shape {
    /// The shape of the memory operand of an instruction that was decoded at its domain offset.
    pub fn of(instruction: &Instruction, prefixes: Prefixes) -> Self {
        let base = instruction.memory_base();
        let has_index = instruction.memory_index() != Register::None;
        let displacement = instruction.memory_displacement64();
        match (instruction.segment_prefix(), prefixes.has_32_bit_address()) {
            (Register::GS, true) if base != Register::EIP => Self::Gs,
            // For this base the decoder gives the address, not the displacement.
            (Register::None, false) if base == Register::RIP && displacement < DOMAIN_SIZE => Self::Rip,
            (Register::None, false) if base == Register::RSP && !has_index && is_in_reach(displacement) => Self::Stack,
            (Register::None, false) if base != Register::RIP => Self::Flat,
            (Register::FS, false) if base == Register::None && !has_index => Self::Private,
            (Register::FS, _) => Self::Fs,
            _ => Self::Wild,
        }
    }
}

/// Whether a sign-extended constant is small enough to apply to `%rsp` with no guard.
pub(crate) fn is_in_reach(constant: u64) -> bool {
    (constant as i64).unsigned_abs() <= STACK_REACH.into()
}
