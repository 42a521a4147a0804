//! What a module with threads may do with the [`private`] words of its host thread.

use iced_x86::{Code, Register};

use crate::guards::Step;
use crate::layout::private;
use crate::operand::Shape;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PrivateUse {
    /// A move to or from a spill word, a branch through `TARGET`, or a load of the thread pointer.
    /// The other rules apply to it as to any instruction.
    Data,
    /// `mov %rsp,SAVED_STACK`
    SavesStack,
    /// `mov SAVED_STACK,%rsp`
    RestoresStack,
    /// `mov HOP_STACK,%rsp`
    Hops,
}

impl PrivateUse {
    pub fn of(step: &Step) -> Option<Self> {
        if step.shape != Shape::Private {
            return None;
        }
        let instruction = &step.instruction;
        let offset = u32::try_from(instruction.memory_displacement64()).ok()?;
        let names_rsp = instruction.op0_register() == Register::RSP || instruction.op1_register() == Register::RSP;
        match (instruction.code(), offset) {
            (Code::Mov_rm64_r64, private::SAVED_STACK) if names_rsp => Some(Self::SavesStack),
            (Code::Mov_r64_rm64, private::SAVED_STACK) if names_rsp => Some(Self::RestoresStack),
            (Code::Mov_r64_rm64, private::HOP_STACK) if names_rsp => Some(Self::Hops),
            (Code::Mov_r64_rm64, private::THREAD_POINTER) | (Code::Jmp_rm64 | Code::Call_rm64, private::TARGET) => {
                Some(Self::Data)
            }
            (Code::Mov_r64_rm64 | Code::Mov_rm64_r64 | Code::Mov_r32_rm32 | Code::Mov_rm32_r32, _) => {
                step.names_private_spill().then_some(Self::Data)
            }
            _ => None,
        }
    }
}
