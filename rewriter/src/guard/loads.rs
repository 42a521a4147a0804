//! Hides the latency that a non-zero segment base adds to a load: one or two cycles, by processor.
//!
//! `folding` wins some of it back. A load whose result is the next round's address keeps its own
//! operand, after a check that runs beside the chain and not in it. A stray address goes to a masked
//! copy of the load.

use anyhow::Result;
use iced_x86::Register;
use sfi_verifier::Mode;
use sfi_verifier::forms::{self, MemoryUse};

use super::SectionGuard;
use crate::x86::registers::Registers;

/// In a loop the prologue is over, so one of these that is dead has been saved. Unwind tables may use
/// `%rbp` when the code does not.
const PRESERVED: [Register; 5] = [Register::R15, Register::R14, Register::R13, Register::R12, Register::RBX];

impl SectionGuard<'_> {
    /// Whether the instruction only reads through a pointer, and is to be masked.
    pub(super) fn is_plain_load(&self) -> bool {
        let operation = &self.node().operation;
        self.policy.mode == Mode::Sandbox
            && forms::memory_use(&operation.instruction) == MemoryUse::Read
            && self.is_pointer_access(operation)
            && !operation.is_linked()
            && operation.instruction.memory_base().is_gpr64()
    }

    pub(super) fn hastened_load(&mut self) -> Result<()> {
        let mut operation = super::plain(self.node().operation);
        self.folder.fold(&mut operation.instruction);
        // A folded operand may use registers that the original had finished with.
        let live = self.live_before() | Registers::in_address(&operation.instruction);
        let may_check = operation.instruction.op0_register().is_gpr()
            && self.is_pointer_access(&operation)
            && self.id > self.unbranched_until
            && !live.meets(Registers::FLAGS);
        let scratch = self.out.dead(live).or_else(|| PRESERVED.into_iter().find(|&register| !live.has(register)));
        match scratch.filter(|_| may_check && self.chains.feeds_itself(self.id)) {
            Some(scratch) => self.checked_access(operation, scratch, None),
            None => self.access(operation),
        }
    }
}
