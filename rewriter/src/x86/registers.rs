//! Sets of general registers and flags, and what an instruction does to them.

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use iced_x86::{
    Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register, RflagsBits,
};

/// Bits 0 to 15 are the general registers, by number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers(u32);

const ARITHMETIC_FLAGS: u32 =
    RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::CF | RflagsBits::PF;
const _: () = assert!(ARITHMETIC_FLAGS == 0x3f);

/// A part of [`Registers::SCRATCH`], in half the room.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Scratch(u16);

impl Scratch {
    const SHIFT: u32 = Registers::SCRATCH.0.trailing_zeros();

    /// Leaves out the other registers.
    pub fn of(registers: Registers) -> Self {
        const { assert!(Registers::SCRATCH.0 >> Self::SHIFT <= u16::MAX as u32) };
        Self(((registers & Registers::SCRATCH).0 >> Self::SHIFT) as u16)
    }

    pub fn get(self) -> Registers {
        Registers(u32::from(self.0) << Self::SHIFT)
    }
}

impl Registers {
    pub const NONE: Self = Self(0);
    const REAL_FLAGS: Self = Self(ARITHMETIC_FLAGS << 16);
    /// `%r11b` is tracked apart, or `sete %r11b; test %r11b,%r11b` would seem to need the old `%r11`.
    const R11_LOW: Self = Self(1 << 22);
    /// `%r11` and the flags, where they are live only because a branch's destination is unknown.
    const ASSUMED_R11: Self = Self(1 << 23);
    const ASSUMED_FLAGS: Self = Self(1 << 24);

    pub const ASSUMED: Self = Self(Self::ASSUMED_R11.0 | Self::ASSUMED_FLAGS.0);
    pub const FLAGS: Self = Self(Self::REAL_FLAGS.0 | Self::ASSUMED_FLAGS.0);
    pub const R11: Self = Self(1 << 11 | Self::R11_LOW.0 | Self::ASSUMED_R11.0);
    /// What guards on calls and returns would like to change.
    pub const SCRATCH: Self = Self(Self::R11.0 | Self::FLAGS.0);
    /// What some calling convention or other passes or preserves.
    pub const CONVENTIONAL: Self = Self(0xffff & !(1 << 11));

    /// `%rbx`, `%rbp` and `%r12` to `%r15`.
    pub const PRESERVED: Self = Self(1 << 3 | 1 << 5 | 0xf << 12);

    /// `%rcx`, `%rdx`, `%rsi`, `%rdi`, `%r8` and `%r9`.
    pub const ARGUMENTS: Self = Self(1 << 1 | 1 << 2 | 0xf << 6);

    /// The whole of the general register that `register` is part of.
    pub fn of(register: Register) -> Self {
        match register.full_register() {
            Register::R11 => Self::R11,
            full if full.is_gpr64() => Self(1 << full.number()),
            _ => Self::NONE,
        }
    }

    pub fn in_address(instruction: &Instruction) -> Self {
        Self::of(instruction.memory_base()) | Self::of(instruction.memory_index())
    }

    fn flags(rflags: u32) -> Self {
        Self((rflags & ARITHMETIC_FLAGS) << 16)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn has(self, register: Register) -> bool {
        self.meets(Self::of(register))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Effects {
    pub reads: Registers,
    /// Always overwritten whole.
    pub kills: Registers,
    /// Changed at least in part or sometimes.
    pub writes: Registers,
}

impl Effects {
    pub fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        let mut effects = Self::default();
        let info = factory.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE);
        for used in info.used_registers() {
            let register = used.register();
            let whole = Registers::of(register);
            let (read, killed) = match register {
                Register::R11L => (Registers::R11_LOW, Registers::R11_LOW),
                Register::R11W => (whole, Registers::R11_LOW),
                _ if register.size() < 4 => (whole, Registers::NONE),
                _ => (whole, whole),
            };
            let access = used.access();
            if !matches!(access, OpAccess::Write | OpAccess::CondWrite) {
                effects.reads |= read;
            }
            if matches!(access, OpAccess::Write | OpAccess::ReadWrite) {
                effects.kills |= killed;
            }
            if !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess) {
                effects.writes |= whole;
            }
        }
        if ignores_old_value(instruction) {
            effects.reads = effects.reads - effects.kills;
        }
        if matches!(instruction.mnemonic(), Mnemonic::Bsf | Mnemonic::Bsr) {
            // With a zero source, processors leave the destination alone, and code relies on it.
            effects.kills = Registers::NONE;
        }
        let mut flags = Registers::flags(instruction.rflags_modified());
        if flags == Registers::REAL_FLAGS {
            flags = Registers::FLAGS;
        }
        effects.reads = (effects.reads | Registers::flags(instruction.rflags_read())) - Registers::ASSUMED;
        effects.writes |= flags;
        if !may_leave_flags(instruction) {
            effects.kills |= flags;
        }
        if instruction.mnemonic() == Mnemonic::Syscall {
            let changed = Registers::R11 | Registers::of(Register::RCX);
            effects = Self {
                reads: Registers::CONVENTIONAL - changed,
                kills: changed,
                writes: changed | Registers::of(Register::RAX),
            };
        }
        effects
    }

    /// Every register that the instruction has anything to do with.
    pub fn mentions(self) -> Registers {
        self.reads | self.writes
    }
}

/// `sbb %eax,%eax` and `or $-1,%eax`, which compilers use on a register that holds nothing.
fn ignores_old_value(instruction: &Instruction) -> bool {
    let whole = instruction.op0_kind() == OpKind::Register && instruction.op0_register().size() >= 4;
    match instruction.mnemonic() {
        Mnemonic::Sbb => whole && instruction.op0_register() == instruction.op1_register(),
        Mnemonic::Or => whole && instruction.try_immediate(1).is_ok_and(|value| value == u64::MAX),
        _ => false,
    }
}

/// A shift by `%cl`, or a repeated comparison, changes no flag when the count is zero.
fn may_leave_flags(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Shl | Sal | Shr | Sar | Rol | Ror | Rcl | Rcr => instruction.op1_register() == Register::CL,
        Shld | Shrd => instruction.op2_register() == Register::CL,
        _ => instruction.is_string_instruction() && is_repeated(instruction),
    }
}

pub fn is_repeated(instruction: &Instruction) -> bool {
    instruction.has_rep_prefix() || instruction.has_repne_prefix()
}

/// An instruction that names `%ah` or its kin cannot have a REX prefix.
pub fn has_high_byte(instruction: &Instruction) -> bool {
    (0..instruction.op_count()).any(|operand| (Register::AH..=Register::BH).contains(&instruction.op_register(operand)))
}

/// The low `size` bytes of a 64-bit general register.
pub fn part(register: Register, size: usize) -> Register {
    let number = register.number() as u32;
    match size {
        1 if number < 4 => Register::AL + number,
        1 => Register::SPL + (number - 4),
        2 => Register::AX + number,
        4 => Register::EAX + number,
        _ => register,
    }
}

impl BitOr for Registers {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Registers {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Registers {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Registers {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
