//! Returns with threads. They go through the host's stack, where no other thread can change the
//! checked address, to a *return site* after the call that restores `%rsp`.

use anyhow::{Result, ensure};
use iced_x86::{Code, Instruction, MemoryOperand, Register};
use sfi_verifier::layout::private;

use super::SectionGuard;
use super::branch::{Saved, Wanted};
use super::emitter::memory_at;
use crate::assembler::Destination;
use crate::lift::{NodeId, Role};
use crate::runtime::{Runtime, private_word};

impl SectionGuard<'_> {
    pub(super) fn hop(&mut self, saved: Saved, argument_bytes: i64) -> Result<()> {
        self.out.put(Instruction::with1(Code::Pop_r64, Register::R11)?)?;
        if argument_bytes != 0 {
            let above = MemoryOperand::with_base_displ(Register::RSP, argument_bytes);
            self.out.memory(Code::Lea_r64_m, Register::RSP, above)?;
            self.out.put(Instruction::with2(Code::Test_rm8_r8, memory_at(Register::RSP), Register::AL)?)?;
        }
        self.out.zero_extend(Register::R11, Register::R11)?;
        // Any other target is reached by a jump.
        let miss = if saved.r11 { Runtime::MissJumpSaved } else { Runtime::MissJump(Register::R11) };
        self.check_target(Register::R11, Wanted::ReturnSite, Destination::Linked(miss.reference()))?;
        self.save_stack_pointer()?;
        self.out.memory(Code::Mov_r64_rm64, Register::RSP, private_word(private::HOP_STACK))?;
        self.out.put(Instruction::with1(Code::Push_r64, Register::R11)?)?;
        self.take_back(saved)?;
        self.out.put(Instruction::with(Code::Retnq))
    }

    pub(super) fn end_call(&mut self) -> Result<()> {
        if self.node().next.is_some_and(|next| self.starts_with_return_site(next)) {
            Ok(())
        } else {
            self.return_site()
        }
    }

    pub(super) fn return_site(&mut self) -> Result<()> {
        if !self.policy.threads {
            return Ok(());
        }
        self.out.memory(Code::Mov_r64_rm64, Register::RSP, private_word(private::SAVED_STACK))
    }

    /// A site is the end of its call, unless a label there must stay equal to the return address.
    pub(super) fn starts_with_return_site(&self, id: NodeId) -> bool {
        let node = &self.program[id];
        self.policy.threads && node.is_address_taken && !node.starts_function && id > 0 && {
            let call = &self.program[id - 1];
            let is_exact = self.program.sections[self.program.section_index_of(id)].doubt.is_none();
            call.flow.is_call() && call.role == Role::Original && call.next == Some(id) && is_exact
        }
    }

    /// A direct branch to a site must leave it this `%rsp` to restore.
    pub(super) fn prepare_for_return_site(&mut self) -> Result<()> {
        if !self.node().target.is_some_and(|target| self.starts_with_return_site(target)) {
            return Ok(());
        }
        ensure!(!self.node().flow.is_call(), "with --threads, a call cannot go to another call's return address");
        self.save_stack_pointer()
    }

    /// Of an indirect jump, as in `longjmp`. Its slow path then prepares for the site.
    pub(super) fn may_jump_to_return_site(&self) -> bool {
        self.policy.threads
            && self.program.switch_tables(self.id).is_none_or(|tables| {
                let cases = tables.iter().flat_map(|&table| self.program.tables[table].cases());
                cases.filter_map(|case| self.program.node_at(case)).any(|id| self.starts_with_return_site(id))
            })
    }

    fn save_stack_pointer(&mut self) -> Result<()> {
        self.out.put(Instruction::with2(Code::Mov_rm64_r64, private_word(private::SAVED_STACK), Register::RSP)?)
    }
}
