//! Pieces that move `%rsp`, and that return on a stack of which the host has a live view.

use iced_x86::{Code::*, Instruction, Register};
use sfi_verifier::layout::{GATE_SIZE, OTHER_STACKS_SYSCALL, STACK_LIMIT_SLOT, SYSCALL_GATE};

use super::{DATA_MIDDLE, Made, Writer, r32, r64, rip};
use crate::module::{CODE, JUMP_TABLE};

impl Writer<'_> {
    /// With a comparison against the stack limit or without. A miss leaves `%rsp` as it was.
    pub(super) fn set_stack_pointer(&mut self, number: usize) -> Made {
        self.truncate(number)?;
        if self.tape.below(2) == 1 {
            self.add(Instruction::with2(Cmp_r32_rm32, r32(number), rip(STACK_LIMIT_SLOT.into()))?);
            self.add_aimed(Instruction::with_branch(Jae_rel32_64, CODE)?, 3);
        }
        self.add_base(number)?;
        self.add(Instruction::with2(Mov_rm64_r64, Register::RSP, r64(number))?);
        Ok(())
    }

    pub(super) fn return_on_viewed_stack(&mut self) -> Made {
        if self.tape.below(2) == 1 {
            self.add(Instruction::with2(Mov_r32_imm32, Register::EAX, OTHER_STACKS_SYSCALL)?);
            self.add_aimed(Instruction::with2(Lea_r64_m, Register::RCX, rip(CODE))?, 2);
            self.add(Instruction::with_branch(Jmp_rel32_64, JUMP_TABLE + u64::from(SYSCALL_GATE * GATE_SIZE))?);
        }
        let number = self.tape.register();
        self.add(Instruction::with2(Mov_r32_imm32, r32(number), DATA_MIDDLE as u32)?);
        self.set_stack_pointer(number)?;
        self.add(Instruction::with2(Mov_r32_imm32, r32(number), JUMP_TABLE as u32)?);
        self.guarded_branch(number, Retnq, false)
    }
}
