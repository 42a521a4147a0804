//! Returns with threads. `%rsp` hops to the host's stack, where no other thread can change the checked
//! address. `%r11` carries the real `%rsp` to a *return site* after the call.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use iced_x86::{Code, Instruction, MemoryOperand, Register};
use sfi_verifier::layout::private;

use super::SectionGuard;
use super::guarded::Hop;
use crate::lift::{CodeSection, NodeId, Program, Role};
use crate::x86::assembler::{Assembler, Label};
use crate::x86::slots::{Slot, private_word};

/// A site is the end of its call. These instructions start with it instead, so that a label on one
/// stays equal to the return address. Each has a second label past the site, for direct branches.
pub fn labelled_sites(program: &Program, section: &CodeSection, code: &mut Assembler) -> BTreeMap<NodeId, Label> {
    let calls =
        program.nodes_of(section).iter().filter(|node| node.flow.is_call() && node.role != Role::CallForAddress);
    let is_labelled = |&id: &NodeId| program[id].is_address_taken && !program[id].starts_function;
    let mut sites: BTreeSet<NodeId> = calls.filter_map(|call| call.next()).filter(is_labelled).collect();
    let names_new_code = |id: NodeId| section.doubt.is_none() || program.return_labels.contains(&program.place_of(id));
    sites.retain(|&id| names_new_code(id) && program[id - 1].next() == Some(id));
    sites.into_iter().map(|id| (id, code.new_label())).collect()
}

impl SectionGuard<'_> {
    /// The end of a return guard, with the checked address in `%r11`. The site restores that register.
    pub(super) fn hop(&mut self, restores_flags: bool, popped: u16) -> Result<()> {
        self.out.store(Code::Mov_rm64_r64, Slot::Target, Register::R11)?;
        if restores_flags {
            self.out.restore_flags_and_rax()?;
        }
        let above = MemoryOperand::with_base_displ(Register::RSP, 8 + i64::from(popped));
        self.out.memory(Code::Lea_r64_m, Register::R11, above)?;
        self.out.memory(Code::Mov_r64_rm64, Register::RSP, private_word(private::HOST_STACK))?;
        self.out.hops.push(Hop::Return(self.out.code.position(), popped));
        self.out.with_slot(Slot::Target, |memory| Instruction::with1(Code::Push_rm64, memory))?;
        self.out.put(Instruction::with(Code::Retnq))
    }

    pub(super) fn end_call(&mut self) -> Result<()> {
        self.out.mark_done();
        match self.node().next() {
            Some(next) if self.labelled_sites.contains_key(&next) => Ok(()),
            _ => self.return_site(
                self.liveness.after_call(self.id).has(Register::R11).then_some(Slot::Register(Register::R11)),
            ),
        }
    }

    pub(super) fn start_instruction(&mut self) -> Result<()> {
        let Some(&past_site) = self.labelled_sites.get(&self.id) else { return Ok(()) };
        self.return_site(self.live_before().has(Register::R11).then_some(Slot::Register(Register::R11)))?;
        self.out.code.bind(past_site);
        Ok(())
    }

    /// Where a direct branch to the instruction goes.
    pub(super) fn entrance(&self, id: NodeId) -> Label {
        let past_reload = || self.dispatch.as_ref()?.past_reload(id);
        self.labelled_sites.get(&id).copied().or_else(past_reload).unwrap_or(self.label(id))
    }

    /// `r11` is where the callee has left that register's value, if it is wanted.
    pub(super) fn return_site(&mut self, r11: Option<Slot>) -> Result<()> {
        if !self.policy.threads {
            return Ok(());
        }
        self.out.hops.push(Hop::Site(self.out.code.position()));
        self.out.registers(Code::Mov_r64_rm64, Register::RSP, Register::R11)?;
        r11.map_or(Ok(()), |slot| self.out.fetch(Code::Mov_r64_rm64, Register::R11, slot))
    }
}
