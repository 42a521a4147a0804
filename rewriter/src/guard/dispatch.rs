//! An indirect jump in kept code nearly always stays in its section, as an interpreter's does. So it first tries
//! the section's *dispatch table*, in line. If that fails it puts everything back, and the ordinary guard follows.
//!
//! The jump goes through `%r11`, and leaves that register's value in its slot. So an entry leads to a *reload*
//! of it, unless the instruction does not need it. A likely target starts with its reload, and the start of any
//! other block has one in a cold stub. The rest have no entry.

use std::collections::BTreeMap;

use anyhow::Result;
use iced_x86::{Code, Instruction, MemoryOperand, Register};
use sfi_verifier::{Mode, forms};

use super::{SectionGuard, plain};
use crate::lift::{Flow, Node, NodeId, Role};
use crate::x86::assembler::{Destination, Jump, Label};
use crate::x86::operation::{Operation, Reference, Target};
use crate::x86::registers::Registers;
use crate::x86::runtime::TABLE_ENTRY_SIZE;
use crate::x86::slots::Slot;

/// A table is four times the size of its section, and must leave room for the module's code.
const LARGEST_SECTION: usize = 4 << 20;

pub struct Dispatch {
    /// The instructions that start with a reload, each with the label past it.
    reloads: BTreeMap<NodeId, Label>,
    /// By original offset.
    pub entries: Vec<(u32, Label)>,
}

impl Dispatch {
    pub fn past_reload(&self, id: NodeId) -> Option<Label> {
        self.reloads.get(&id).copied()
    }
}

impl SectionGuard<'_> {
    /// None if the section is to have no table.
    pub(super) fn plan_dispatch(&mut self) -> Option<Dispatch> {
        let has_table = self.section.doubt.is_some()
            && self.policy.mode == Mode::Sandbox
            && self.object[self.section.id].data.len() <= LARGEST_SECTION
            && self.section.nodes.clone().any(|id| self.program[id].is_reached && self.is_unknown_jump(id));
        if !has_table {
            return None;
        }
        let reloading: Vec<NodeId> = self.section.nodes.clone().filter(|&id| self.needs_reload(id)).collect();
        let reloads = reloading.into_iter().map(|id| (id, self.out.code.new_label())).collect();
        Some(Dispatch { reloads, entries: Vec::new() })
    }

    fn needs_reload(&self, id: NodeId) -> bool {
        let node = &self.program[id];
        let mut before = (self.section.nodes.start..id).rev().map(|id| &self.program[id]);
        // Another section may fall into the first instruction, and a pointer may lead straight to a function.
        id != self.section.nodes.start
            && !self.program.directly_named.contains(&self.program.place_of(id))
            && !self.program.return_labels.contains(&self.program.place_of(id))
            && !node.is_filler()
            && self.liveness.before(id).has(Register::R11)
            && (node.is_root
                || node.is_address_taken
                || before.find(|node| node.role != Role::Padding).is_some_and(|node| !node.flow.falls_through()))
    }

    fn has_reload(&self, id: NodeId) -> bool {
        self.dispatch.as_ref().is_some_and(|dispatch| dispatch.past_reload(id).is_some())
    }

    /// Comes before an instruction and its padding, so that control can fall through its reload.
    pub(super) fn prepare_for_reload(&mut self, id: NodeId) -> Result<()> {
        if self.has_reload(id) && self.program[id - 1].next() == Some(id) {
            self.out.save(Register::R11)
        } else {
            Ok(())
        }
    }

    /// Gives the instruction in hand its entry and its reload, if it is to have them.
    pub(super) fn add_to_dispatch_table(&mut self) -> Result<()> {
        let Some(dispatch) = &self.dispatch else { return Ok(()) };
        let (node, mut entry) = (self.node(), self.label(self.id));
        let follows_branch = self.id > self.section.nodes.start && self.program[self.id - 1].flow == Flow::Branch;
        if let Some(past) = dispatch.past_reload(self.id) {
            self.out.restore(Register::R11)?;
            self.out.code.bind(past);
        } else if self.live_before().has(Register::R11) {
            if !(node.is_label || follows_branch) {
                return Ok(());
            }
            let (slot, displacement) = Slot::Register(Register::R11).operand(self.policy.threads);
            let reload = Instruction::with2(Code::Mov_r64_rm64, Register::R11, slot)?;
            entry = self.cold_entrance(vec![Operation { displacement, ..reload.into() }]);
        }
        if let Some(dispatch) = &mut self.dispatch {
            dispatch.entries.push((node.offset, entry));
        }
        Ok(())
    }

    /// For the instruction in hand, if it is such a jump or sets the flags for one.
    pub(super) fn try_dispatch_table(&mut self) -> Result<()> {
        if self.dispatch.is_none() {
            return Ok(());
        }
        let is_tried_already = || self.id.checked_sub(1).is_some_and(|id| self.sets_flags_for_jump(id));
        if self.sets_flags_for_jump(self.id) {
            self.dispatch_jump(self.id + 1)
        } else if self.is_unknown_jump(self.id) && !is_tried_already() {
            self.dispatch_jump(self.id)
        } else {
            Ok(())
        }
    }

    fn is_unknown_jump(&self, id: NodeId) -> bool {
        let node = &self.program[id];
        (node.flow, node.role) == (Flow::IndirectJump, Role::Original)
            && node.operation.instruction.code() == Code::Jmp_rm64
            && self.program.switch_tables(id).is_none()
    }

    /// Whether the instruction replaces all the flags, and either has no say in where the jump after it goes or is
    /// a plain sum. The guard can then come before it, and need not save them.
    fn sets_flags_for_jump(&self, id: NodeId) -> bool {
        let node = &self.program[id];
        let is_next = |&next: &NodeId| next == id + 1 && self.section.nodes.contains(&id) && self.is_unknown_jump(next);
        let Some(jump) = node.next().filter(is_next).map(|next| &self.program[next]) else { return false };
        let is_simple = |node: &Node| !node.operation.is_linked() && !node.operation.instruction.has_segment_prefix();
        node.role == Role::Original
            && forms::is_register_arithmetic(&node.operation.instruction)
            && node.effects.kills & Registers::FLAGS == Registers::FLAGS
            && (!node.effects.writes.meets(jump.effects.reads) || self.program.follows_its_sum(id + 1))
            && !node.effects.mentions().has(Register::R11)
            && is_simple(node)
            && is_simple(jump)
            && !jump.is_label
            && id > self.unbranched_until
    }

    fn dispatch_jump(&mut self, jump: NodeId) -> Result<()> {
        let sets_flags = jump != self.id;
        let saves_flags = !sets_flags && self.liveness.at_destination(jump).meets(Registers::FLAGS);
        let failed = self.out.code.new_label();
        self.out.take(Register::R11, true)?;
        if saves_flags {
            self.out.save_flags()?;
        }
        if sets_flags && self.program.follows_its_sum(jump) {
            let sum = &self.node().operation.instruction;
            let terms = MemoryOperand::with_base_index(sum.op1_register(), sum.op0_register());
            self.out.memory(Code::Lea_r32_m, Register::R11D, terms)?;
        } else {
            self.load_target(&plain(self.program[jump].operation), Register::R11)?;
        }
        self.look_up_dispatch_table(Destination::Label(failed))?;
        self.check_target_quickly(Register::R11, Destination::Label(failed))?;
        if saves_flags {
            self.out.store(Code::Mov_rm64_r64, Slot::Target, Register::R11)?;
            self.out.restore_flags_and_rax()?;
            self.out.with_slot(Slot::Target, |memory| Instruction::with1(Code::Jmp_rm64, memory))?;
        } else {
            if sets_flags {
                self.out.put(plain(self.node().operation))?;
            }
            self.out.put(Instruction::with1(Code::Jmp_rm64, Register::R11)?)?;
        }

        self.out.code.bind(failed);
        self.out.repay_all()?;
        if saves_flags { self.out.restore_flags_and_rax() } else { Ok(()) }
    }

    /// Replaces `%r11d`. An empty entry holds its own address, which is no legal target.
    fn look_up_dispatch_table(&mut self, outside: Destination) -> Result<()> {
        let address = Register::R11D;
        let start = Reference::relative(Target::KeptBytes(self.section.symbol), 0);
        let subtract = Instruction::with2(Code::Sub_rm32_imm32, address, 0)?;
        self.out.put(Operation { immediate: Some(start), ..subtract.into() })?;
        self.out.immediate(Code::Cmp_rm32_imm32, address, self.object[self.section.id].data.len() as i32)?;
        self.out.code.jump(Jump::IF_NOT_CARRY, outside);

        let table = Reference::relative(Target::DispatchTable(self.section.symbol), 0);
        let entry = MemoryOperand::new(Register::None, address, TABLE_ENTRY_SIZE as u32, 0, 4, false, Register::GS);
        let load = Instruction::with2(Code::Mov_r32_rm32, address, entry)?;
        self.out.put(Operation { displacement: Some(table), ..load.into() })
    }
}
