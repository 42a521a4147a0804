//! The parts of guards that seldom run, kept after the section's instructions.

use anyhow::Result;

use super::SectionGuard;
use crate::assembler::{Assembled, Destination, Jump, Label};
use crate::offsets::NewOffset;
use crate::operation::Operation;
use crate::runtime::{Runtime, Slot};

/// A few instructions, then a jump back to the guard.
pub struct Pending {
    start: Label,
    /// Empty for the call that translates `%r11`.
    operations: Vec<Operation>,
    site: Label,
    back: Label,
}

pub struct ColdStub {
    pub start: NewOffset,
    /// The start of the guard that the stub serves.
    pub site: NewOffset,
}

impl Pending {
    pub fn resolve(&self, assembled: &Assembled) -> ColdStub {
        let offset = |label| NewOffset(assembled.label_offset(label));
        ColdStub { start: offset(self.start), site: offset(self.site) }
    }
}

impl SectionGuard<'_> {
    pub(super) fn cold_translation(&mut self, retry: Label) -> Destination {
        self.cold_stub(Vec::new(), retry)
    }

    /// The last operation is a trap, so the jump never runs. It tells the loader which instruction is at fault.
    pub(super) fn cold_trap(&mut self, operations: Vec<Operation>) -> Destination {
        self.cold_stub(operations, self.entrance(self.id))
    }

    /// Runs in place of what comes before `after`.
    pub(super) fn cold_alternative(&mut self, operations: Vec<Operation>, after: Label) -> Destination {
        self.cold_stub(operations, after)
    }

    fn cold_stub(&mut self, operations: Vec<Operation>, back: Label) -> Destination {
        let start = self.out.code.new_label();
        self.cold.push(Pending { start, operations, site: self.label(self.id), back });
        Destination::Label(start)
    }

    pub(super) fn write_cold_stubs(&mut self) -> Result<Vec<Pending>> {
        let stubs = std::mem::take(&mut self.cold);
        if stubs.is_empty() {
            return Ok(stubs);
        }
        // Control may run off the end into the next object's part of the section, as in `.init`.
        let after = self.out.code.new_label();
        self.out.code.jump(Jump::Always, Destination::Label(after));
        for stub in &stubs {
            self.out.code.bind(stub.start);
            if stub.operations.is_empty() {
                self.out.code.call(Destination::Linked(Runtime::Translate.reference()));
                self.return_site(Some(Slot::Translated))?;
            }
            stub.operations.iter().try_for_each(|&operation| self.out.put(operation))?;
            self.out.code.jump(Jump::Always, Destination::Label(stub.back));
        }
        self.out.code.bind(after);
        Ok(stubs)
    }
}
