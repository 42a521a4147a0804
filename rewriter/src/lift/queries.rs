//! What the passes ask about the tables, operands and branches of a lifted program.

use iced_x86::{Code, Mnemonic, OpKind, Register};
use object::elf;

use super::{Flow, Node, NodeId, Program, Role, Table};
use crate::elf::{Object, Place, SymbolId};
use crate::x86::operation::Target;

impl Node {
    pub fn is_filler(&self) -> bool {
        self.role == Role::Padding || matches!(self.operation.instruction.code(), Code::Int3 | Code::Ud2 | Code::Hlt)
    }

    /// The symbol of a direct branch, if another object may be the one to define it.
    pub fn replaceable_destination(&self, object: &Object) -> Option<SymbolId> {
        let reference = self.operation.displacement.filter(|_| self.flow.is_direct())?;
        let Target::Symbol(id) = reference.target else { return None };
        let symbol = &object[id];
        let is_fixed = symbol.st_bind != elf::STB_WEAK
            && symbol.st_type != elf::STT_GNU_IFUNC
            && symbol.section.is_some_and(|section| symbol.is_local() || object[section].group.is_none());
        (!is_fixed).then_some(id)
    }
}

impl Program {
    /// The confirmed jump table that has an entry at `place`.
    pub fn table_at(&self, place: Place) -> Option<&Table> {
        self.candidate_at(place).filter(|table| table.is_confirmed)
    }

    /// The same, confirmed or not.
    pub(super) fn candidate_at(&self, place: Place) -> Option<&Table> {
        let before = &self.tables[..self.tables.partition_point(|table| table.first() <= place)];
        before.last().filter(|table| table.covers(place))
    }

    /// Whether the relocation at `place` is an operand of an instruction that runs, and moves with it.
    pub fn is_operand(&self, place: Place, runs: impl Fn(&Node) -> bool) -> bool {
        let Some(index) = self.section_index(place.section) else { return false };
        let before = self.nodes_up_to(&self.sections[index], place.offset);
        before.iter().rev().take_while(|node| place.offset - i64::from(node.offset) < 15).any(|node| {
            let mut fields = [node.operation.displacement, node.operation.immediate].into_iter().flatten();
            place.offset < node.end().into()
                && runs(node)
                && node.role != Role::Misrelocated
                && !fields.any(|it| matches!(it.target, Target::OriginalField(_)) && it.addend == place.offset)
        })
    }

    /// The instruction just before a return, if it put another address where the return takes one.
    pub fn sets_return_address(&self, id: NodeId) -> Option<NodeId> {
        let before =
            id.checked_sub(1).filter(|&before| self[id].flow == Flow::Return && self[before].next() == Some(id))?;
        let instruction = &self[before].operation.instruction;
        let is_stored = instruction.code() == Code::Mov_rm64_r64
            && instruction.op0_kind() == OpKind::Memory
            && instruction.memory_base() == Register::RSP
            && instruction.memory_displacement64() == 0;
        (is_stored || instruction.mnemonic() == Mnemonic::Push).then_some(before)
    }

    /// Whether the only way to an indirect jump is from the addition of two registers that makes its target.
    pub fn follows_its_sum(&self, jump: NodeId) -> bool {
        let (node, Some(before)) = (&self[jump], jump.checked_sub(1).map(|id| &self[id])) else { return false };
        let sum = &before.operation.instruction;
        before.next() == Some(jump)
            && !(node.is_label || node.is_address_taken)
            && matches!(sum.code(), Code::Add_rm64_r64 | Code::Add_r64_rm64)
            && !before.operation.has_memory_operand()
            && sum.op0_register() == node.operation.instruction.op0_register()
    }

    /// The register that holds an indirect branch's target, and the instruction that reads it.
    pub(super) fn target_register(&self, id: NodeId) -> Option<(NodeId, Register)> {
        let at = match self[id].flow {
            Flow::IndirectJump | Flow::IndirectCall => id,
            Flow::Return => self.sets_return_address(id)?,
            _ => return None,
        };
        let instruction = &self[at].operation.instruction;
        let register = instruction.op_register(instruction.op_count() - 1);
        register.is_gpr64().then_some((at, register))
    }
}
