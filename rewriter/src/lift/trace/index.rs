//! Which entries of a jump table the index of a load can reach.

use iced_x86::{Code, ConditionCode, Mnemonic, Register};

use super::Tracer;
use crate::lift::{Flow, NodeId};
use crate::x86::registers::Registers;

/// How far before the load of an entry to look at its index.
const BOUND_REACH: usize = 8;

/// How far before it to look for the check of that index. Compilers put unrelated work in between.
const CHECK_REACH: usize = 32;

impl Tracer<'_> {
    /// Compilers count cases from zero, and check an index as unsigned if they check it at all.
    pub(super) fn may_read_below(&self, load: NodeId) -> bool {
        use ConditionCode::*;
        let instruction = self.instruction(load);
        if instruction.memory_index() == Register::None {
            return false;
        }
        let before = (0..load).rev().take(BOUND_REACH).take_while(|&id| self.program[id].next() == Some(id + 1));
        let is_bounded = before.clone().any(|id| matches!(self.instruction(id).condition_code(), a | ae | b | be));
        let index = instruction.memory_index();
        let writer = before.clone().find(|&id| self.program[id].effects.writes.has(index));
        let is_negated = writer.is_some_and(|id| {
            self.instruction(id).mnemonic() == Mnemonic::Neg && self.instruction(id).op0_register() == index
        });
        let is_signed = writer.is_some_and(|id| {
            matches!(
                self.instruction(id).code(),
                Code::Movsx_r64_rm8 | Code::Movsx_r64_rm16 | Code::Movsxd_r64_rm32 | Code::Cdqe
            )
        });
        (instruction.memory_displacement64() as i64) < 0 || !is_bounded && (is_negated || is_signed)
    }

    /// How many values the load's index can have, by the mask or the unsigned comparison that leads to it.
    pub(super) fn bound(&self, load: NodeId) -> Option<usize> {
        use ConditionCode::{a, ae, b, be};
        let mut index = self.instruction(load).memory_index().full_register();
        // One if the branch lets an index through that equals the limit.
        let mut slack = None;
        let mut at = load;
        for _ in 0..CHECK_REACH {
            let &[id] = self.predecessors.from(at) else { break };
            let (node, instruction) = (&self.program[id], self.instruction(id));
            let limit = instruction.try_immediate(1).ok().and_then(|it| u16::try_from(it).ok()).map(usize::from);
            let operand = instruction.op0_register().full_register();
            if node.flow == Flow::Branch {
                slack = match (instruction.condition_code(), node.next() == Some(at)) {
                    (a, true) | (be, false) => Some(1),
                    (ae, true) | (b, false) => Some(0),
                    _ => None,
                };
            } else if instruction.mnemonic() == Mnemonic::Cmp && operand == index && slack.is_some() {
                return Some(limit? + slack?);
            } else if node.effects.writes.has(index) {
                match instruction.mnemonic() {
                    Mnemonic::And => return Some(limit? + 1),
                    // A source in memory is no register, and nor is the operand of its comparison.
                    Mnemonic::Mov | Mnemonic::Movzx => index = instruction.op1_register().full_register(),
                    _ => break,
                }
            } else if node.effects.writes.meets(Registers::FLAGS) {
                slack = None;
            }
            at = id;
        }
        None
    }
}
