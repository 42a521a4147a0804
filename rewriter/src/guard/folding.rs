//! Folds the arithmetic that made an address into the load that uses it.
//!
//! A masked address is worked out in 32 bits, so the copies, extensions and sums that a compiler had
//! to keep apart can all be part of the operand. The load then starts a cycle or more sooner, which
//! makes up for some of what `%gs` costs. The original instructions stay, as others may need them.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use crate::lift::{Node, NodeId};
use crate::x86::registers::{Registers, has_high_byte};

/// An older result is probably ready anyway.
const RECENT: NodeId = 6;

/// Registers times constants, plus a constant, all modulo 2^32.
#[derive(Clone, Copy, Default)]
struct Sum {
    /// An unused term has the factor 0.
    terms: [(Register, u32); 2],
    constant: u32,
}

/// What is known of the registers at one point in straight-line code.
#[derive(Default)]
pub struct Folder {
    /// A register, its value in terms of others, and the instruction that made it.
    known: Vec<(Register, Sum, NodeId)>,
}

impl Sum {
    fn of(register: Register) -> Self {
        Self { terms: [(register, u32::from(register != Register::None)), (Register::None, 0)], constant: 0 }
    }

    fn constant(constant: u32) -> Self {
        Self { constant, ..Self::default() }
    }

    fn used(self) -> impl Iterator<Item = (Register, u32)> {
        self.terms.into_iter().filter(|&(_, factor)| factor != 0)
    }

    /// `self + other * factor`, if one operand can say that.
    fn plus(mut self, other: Self, factor: u32) -> Option<Self> {
        self.constant = self.constant.wrapping_add(other.constant.wrapping_mul(factor));
        for (register, times) in other.used() {
            *self.terms.iter_mut().find(|term| term.1 == 0)? = (register, times * factor);
        }
        // The base goes first. %rsp cannot be an index.
        self.terms.sort_by_key(|&(register, factor)| (factor != 1, factor == 0, register != Register::RSP));
        let [(_, first), (second_register, second)] = self.terms;
        let fits =
            |register, factor: u32| matches!(factor, 0 | 1 | 2 | 4 | 8) && (register != Register::RSP || factor == 0);
        (first == 1 && fits(second_register, second) || second == 0 && fits(self.terms[0].0, first)).then_some(self)
    }
}

impl Folder {
    pub fn forget(&mut self) {
        self.known.clear();
    }

    pub fn learn(&mut self, id: NodeId, node: &Node) {
        let made = if node.operation.is_linked() { None } else { self.result(&node.operation.instruction) };
        let changed = node.effects.writes;
        let is_intact = |sum: Sum| !sum.used().any(|(register, _)| changed.meets(Registers::of(register)));
        self.known.retain(|&(register, sum, at)| id - at < RECENT && !changed.has(register) && is_intact(sum));
        let destination = node.operation.instruction.op0_register().full_register();
        self.known.extend(made.filter(|&sum| is_intact(sum)).map(|sum| (destination, sum, id)));
    }

    /// Gives the instruction an operand that is ready sooner, if there is one.
    pub fn fold(&self, instruction: &mut Instruction) {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let is_plain = base.is_gpr64() && (index == Register::None || index.is_gpr64()) && !has_high_byte(instruction);
        let newest = self.known.iter().rev().find(|known| known.0 == base || known.0 == index);
        let Some(&(newest, ..)) = newest.filter(|_| is_plain) else { return };
        let folded = self.address(instruction, |_| true).or_else(|| self.address(instruction, |it| it == newest));
        let Some(Sum { terms: [(base, 1), (index, scale)], constant }) = folded else { return };
        instruction.set_memory_base(base);
        instruction.set_memory_index(if scale == 0 { Register::None } else { index });
        instruction.set_memory_index_scale(scale.max(1));
        instruction.set_memory_displacement64(constant as i32 as u64);
        instruction.set_memory_displ_size(u32::from(constant != 0));
    }

    fn value(&self, register: Register, is_expanded: &impl Fn(Register) -> bool) -> Sum {
        let register = register.full_register();
        let known = self.known.iter().find(|known| known.0 == register && is_expanded(register));
        known.map_or(Sum::of(register), |known| known.1)
    }

    fn address(&self, instruction: &Instruction, is_expanded: impl Fn(Register) -> bool) -> Option<Sum> {
        Sum::constant(instruction.memory_displacement32())
            .plus(self.value(instruction.memory_base(), &is_expanded), 1)?
            .plus(self.value(instruction.memory_index(), &is_expanded), instruction.memory_index_scale())
    }

    /// The low half of what the instruction leaves in its first operand.
    fn result(&self, instruction: &Instruction) -> Option<Sum> {
        let is_whole = |register: Register| register.is_gpr32() || register.is_gpr64();
        if !is_whole(instruction.op0_register()) || instruction.op0_register().full_register() == Register::RSP {
            return None;
        }
        let value = |register| self.value(register, &|_| true);
        let source = match instruction.op1_kind() {
            OpKind::Register if is_whole(instruction.op1_register()) => Some(value(instruction.op1_register())),
            _ => None,
        };
        let immediate = instruction.try_immediate(1).ok().map(|it| it as u32);
        let old = || value(instruction.op0_register());
        match instruction.mnemonic() {
            Mnemonic::Mov => source,
            Mnemonic::Movsxd if instruction.code() == Code::Movsxd_r64_rm32 => source,
            Mnemonic::Lea if !instruction.is_ip_rel_memory_operand() => {
                self.address(instruction, |_| true).or_else(|| self.address(instruction, |_| false))
            }
            Mnemonic::Add => old().plus(source.or(immediate.map(Sum::constant))?, 1),
            Mnemonic::Sub => old().plus(Sum::constant(immediate?.wrapping_neg()), 1),
            Mnemonic::Shl => Sum::default().plus(old(), 1 << immediate.filter(|&bits| bits <= 3)?),
            _ => None,
        }
    }
}
