//! The address that a guard's trap complains of, and the traps of segment matching that a domain can go on from.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use super::registers::Registers;

/// Builds the decoder's tables, which a signal handler must not be the first to ask for.
pub fn prepare() {
    resumable_trap(&[], 0, &Registers::default());
}

/// The address that such a trap complains of, and the instruction's length, if `code` starts with one.
pub fn resumable_trap(code: &[u8], base: u64, registers: &Registers) -> Option<(u64, u32)> {
    let trap = Decoder::with_ip(64, code, registers.rip, DecoderOptions::NONE).decode();
    let is_resumable =
        trap.mnemonic() == Mnemonic::Ud1 && matches!(trap.op0_register(), Register::R13D | Register::R14D);
    Some((is_resumable.then(|| trapped_address(&trap, base, registers))??, trap.len() as u32))
}

/// The address in the memory operand of a guard's `ud1`, if it has one.
pub fn trapped_address(trap: &Instruction, base: u64, registers: &Registers) -> Option<u64> {
    let value = |register: Register, _, _| match register {
        Register::GS => Some(base),
        _ if register.is_gpr() => Some(registers.general[register.full_register().number()]),
        _ => Some(0),
    };
    (trap.op1_kind() == OpKind::Memory).then(|| trap.virtual_address(1, 0, value))?
}
