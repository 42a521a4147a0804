//! Tells an address that is only passed on from one that is read through or added to.

use iced_x86::{Mnemonic, Register};

use super::{NodeId, Program};
use crate::elf::is_got_entry;
use crate::x86::operation::Reference;
use crate::x86::registers::Registers;

/// How far to follow an address from the instruction that takes it.
const DISTANCE: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Branch,
    /// Nothing nearby does more than copy, compare, store or call it.
    Whole,
    Inspected,
}

impl Program {
    /// Each symbolic field of an instruction, with what becomes of its address.
    pub fn references(&self, id: NodeId) -> impl Iterator<Item = (Reference, Use)> {
        let node = &self[id];
        let instruction = &node.operation.instruction;
        let is_bare = instruction.is_ip_rel_memory_operand()
            || instruction.memory_base() == Register::None && instruction.memory_index() == Register::None;
        let is_lea = instruction.mnemonic() == Mnemonic::Lea;
        let fields = [(node.operation.displacement, is_lea && is_bare), (node.operation.immediate, true)];
        fields.into_iter().filter_map(move |(reference, is_address)| {
            let reference = reference?;
            let is_whole = (is_address || is_got_entry(reference.r_type))
                && (is_lea || !is_arithmetic(instruction.mnemonic()))
                && !self.is_inspected_after(id);
            Some((
                reference,
                if node.flow.is_direct() {
                    Use::Branch
                } else if is_whole {
                    Use::Whole
                } else {
                    Use::Inspected
                },
            ))
        })
    }

    /// Whether the word that the instruction loads is added to or read through.
    pub fn inspects_loaded(&self, id: NodeId) -> bool {
        match self[id].operation.instruction.mnemonic() {
            Mnemonic::Lea => false,
            Mnemonic::Mov => self.is_inspected_after(id),
            mnemonic => is_arithmetic(mnemonic),
        }
    }

    fn is_inspected_after(&self, id: NodeId) -> bool {
        let holders = Registers::of(self[id].operation.instruction.op0_register()) & self[id].effects.kills;
        self.is_inspected_from(self[id].next(), holders)
    }

    /// Whether the address that `holders` have before the instruction `first` is added to or read through.
    pub(super) fn is_inspected_from(&self, first: Option<NodeId>, mut holders: Registers) -> bool {
        for id in std::iter::successors(first, |&id| self[id].next()).take(DISTANCE) {
            let node = &self[id];
            if holders.is_empty() {
                break;
            }
            let instruction = &node.operation.instruction;
            // Compilers choose between a pointer and all ones with `or`.
            let is_added = is_arithmetic(instruction.mnemonic()) && instruction.mnemonic() != Mnemonic::Or
                || instruction.is_string_instruction();
            if node.effects.reads.meets(holders) && (is_added || Registers::in_address(instruction).meets(holders)) {
                return true;
            }
            let is_copy = instruction.mnemonic() == Mnemonic::Mov && holders.has(instruction.op1_register());
            holders = if is_copy { holders | node.effects.kills } else { holders - node.effects.writes };
            if node.flow.is_call() {
                // What follows a call that does not return is another path's code.
                let returns = node.next().is_some_and(|next| !self[next].is_label && !self[next].is_filler());
                holders = if returns { holders & Registers::PRESERVED } else { Registers::NONE };
            }
        }
        false
    }
}

pub fn is_arithmetic(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(mnemonic, Add | Adc | Sub | Sbb | Lea | Or | Inc | Dec | Xadd | Neg | Adcx | Adox)
}
