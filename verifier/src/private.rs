//! What a module with threads may do with the [`private`] words of its host thread.

use iced_x86::{Code, Register};

use crate::guards::Step;
use crate::layout::private;
use crate::operand::Shape;

impl Step {
    /// Whether this is one of the few uses that are allowed. The other rules still apply to it.
    pub fn uses_private_word(&self) -> bool {
        let names = |offset: u32| self.names(Shape::Private, offset.into());
        match self.instruction.code() {
            Code::Mov_r64_rm64 => self.names_private_spill() || names(private::THREAD_POINTER) || self.hops(),
            Code::Mov_rm64_r64 | Code::Mov_r32_rm32 | Code::Mov_rm32_r32 => self.names_private_spill(),
            Code::Jmp_rm64 | Code::Call_rm64 | Code::Push_rm64 => names(private::TARGET),
            _ => false,
        }
    }

    /// `mov HOST_STACK,%rsp   or   mov HOP_STACK,%rsp`
    pub fn hops(&self) -> bool {
        self.hops_to(private::HOST_STACK) || self.hops_to(private::HOP_STACK)
    }

    pub fn hops_to(&self, word: u32) -> bool {
        self.instruction.code() == Code::Mov_r64_rm64
            && self.instruction.op0_register() == Register::RSP
            && self.names(Shape::Private, word.into())
    }

    pub fn names_private_spill(&self) -> bool {
        let offset = self.instruction.memory_displacement64();
        self.shape == Shape::Private
            && (private::SPILL.start.into()..private::SPILL.end.into()).contains(&offset)
            && offset.is_multiple_of(8)
    }
}
