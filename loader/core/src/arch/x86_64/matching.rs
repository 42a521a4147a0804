//! The address that a guard's trap complains of, and the traps of segment matching that a domain can go on from.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use crate::arch::registers::Registers;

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
    let value = |register, _, _| Some(value_of(register, base, registers));
    (trap.op1_kind() == OpKind::Memory).then(|| trap.virtual_address(1, 0, value))?
}

/// What a register adds to an address.
pub fn value_of(register: Register, base: u64, registers: &Registers) -> u64 {
    match register {
        Register::GS => base,
        _ if register.is_gpr() => registers.general[register.full_register().number()],
        _ => 0,
    }
}
