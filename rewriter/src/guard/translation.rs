//! A jump in kept code nearly always goes to kept code, so it first tries the forwarding table, in line.
//!
//! If that fails it puts everything back, and the ordinary guard follows.

use anyhow::Result;
use iced_x86::{Code, Instruction, Register};
use sfi_verifier::{Mode, forms};

use super::emitter::in_domain;
use super::{SectionGuard, plain};
use crate::assembler::{Destination, Jump};
use crate::kept::ENTRY_SIZE;
use crate::lift::{Flow, Node, NodeId, Role};
use crate::operation::{Reference, Target};
use crate::registers::Registers;
use crate::runtime::{Runtime, Slot};

impl SectionGuard<'_> {
    /// For the instruction in hand, if it is such a jump or sets the flags for one.
    pub(super) fn try_forwarding_table(&mut self) -> Result<()> {
        if self.sets_flags_for_jump(self.id) {
            self.forwarded_jump(self.id + 1)
        } else if self.is_forwarded(self.id) && !self.id.checked_sub(1).is_some_and(|id| self.sets_flags_for_jump(id)) {
            self.forwarded_jump(self.id)
        } else {
            Ok(())
        }
    }

    /// A shared object's table takes too many steps to go in line.
    fn is_forwarded(&self, id: NodeId) -> bool {
        let node = &self.program[id];
        (node.flow, node.role) == (Flow::IndirectJump, Role::Original)
            && node.is_reached
            && node.operation.instruction.code() == Code::Jmp_rm64
            && self.section.doubt.is_some()
            && self.object.image.is_none()
            && self.policy.mode == Mode::Sandbox
            && self.program.switch_tables(id).is_none()
    }

    /// Whether the instruction replaces all the flags, and has no say in where the jump after it goes. The guard
    /// can then come before it, and need not save them.
    fn sets_flags_for_jump(&self, id: NodeId) -> bool {
        let node = &self.program[id];
        let is_next = |&next: &NodeId| next == id + 1 && self.section.nodes.contains(&id) && self.is_forwarded(next);
        let Some(jump) = node.next.filter(is_next).map(|next| &self.program[next]) else { return false };
        let is_simple = |node: &Node| !node.operation.is_linked() && !node.operation.instruction.has_segment_prefix();
        node.role == Role::Original
            && forms::is_register_arithmetic(&node.operation.instruction)
            && node.effects.kills & Registers::FLAGS == Registers::FLAGS
            && !node.effects.writes.meets(jump.effects.reads)
            && is_simple(node)
            && is_simple(jump)
            && !jump.is_label
            && id > self.unbranched_until
    }

    fn forwarded_jump(&mut self, jump: NodeId) -> Result<()> {
        let sets_flags = jump != self.id;
        let live = if sets_flags { Registers::NONE } else { self.liveness.at_destination(jump) };
        let failed = self.out.code.new_label();
        let saved = self.put_aside(live | Registers::R11)?;
        self.load_target(&plain(self.program[jump].operation), Register::R11)?;
        self.look_up_forwarding(Destination::Label(failed))?;
        self.check_target(Register::R11, Destination::Label(failed))?;
        self.out.store(Code::Mov_rm64_r64, Slot::Target, Register::R11)?;
        self.take_back(saved)?;
        if sets_flags {
            self.out.put(plain(self.node().operation))?;
        }
        self.out.with_slot(Slot::Target, |memory| Instruction::with1(Code::Jmp_rm64, memory))?;

        self.out.code.bind(failed);
        self.out.restore(Register::R11)?;
        if saved.flags { self.out.restore_flags_and_rax() } else { Ok(()) }
    }

    /// Replaces `%r11d`. Where no instruction starts, that gives the entry's own address, which is no legal target.
    fn look_up_forwarding(&mut self, outside: Destination) -> Result<()> {
        let [start, size, table] = [0, 4, 8].map(|field| Reference::relative(Target::Runtime(Runtime::Kept), field));
        let address = Register::R11D;
        self.out.load(Code::Sub_r32_rm32, address, start)?;
        self.out.load(Code::Cmp_r32_rm32, address, size)?;
        self.out.code.jump(Jump::IF_NOT_CARRY, outside);
        self.out.immediate(Code::Shl_rm32_imm8, address, ENTRY_SIZE.ilog2() as i32)?;
        self.out.load(Code::Add_r32_rm32, address, table)?;
        self.out.memory(Code::Add_r32_rm32, address, in_domain(address, 0))?;
        self.out.zero_extend(Register::R11, Register::R11)
    }
}
