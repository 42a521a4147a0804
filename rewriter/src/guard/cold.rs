//! The parts of guards that seldom run, kept after the section's instructions.

use anyhow::Result;
use iced_x86::{Code, Register};

use super::SectionGuard;
use crate::x86::assembler::{Destination, Jump, Label};
use crate::x86::operation::Operation;
use crate::x86::runtime::Runtime;
use crate::x86::slots::Slot;

/// A few instructions, then a jump back to the guard.
pub struct Pending {
    pub start: Label,
    body: Body,
    pub site: Label,
    back: Label,
}

enum Body {
    Operations(Vec<Operation>),
    /// Those, and then a jump to a routine that does not come back.
    Exit(Vec<Operation>, Runtime),
    /// A call that translates `%r11`.
    Translation,
    /// A request for other stacks. It cannot be a call, which would overwrite the red zone.
    OtherStacks,
}

/// `lea disp32(%rip),%rcx`, without the displacement.
const LOAD_ADDRESS_TO_RCX: [u8; 3] = [0x48, 0x8d, 0x0d];

impl SectionGuard<'_> {
    pub(super) fn cold_translation(&mut self, retry: Label) -> Destination {
        self.cold_stub(Body::Translation, retry)
    }

    pub(super) fn cold_request_for_other_stacks(&mut self, retry: Label) -> Destination {
        self.cold_stub(Body::OtherStacks, retry)
    }

    pub(super) fn cold_exit(&mut self, operations: Vec<Operation>, routine: Runtime) -> Destination {
        self.cold_stub(Body::Exit(operations, routine), self.entrance(self.id))
    }

    /// The last operation is a trap, so the jump never runs. It tells the loader which instruction is at fault.
    pub(super) fn cold_trap(&mut self, operations: Vec<Operation>) -> Destination {
        self.cold_stub(Body::Operations(operations), self.entrance(self.id))
    }

    /// Runs in place of what comes before `after`.
    pub(super) fn cold_alternative(&mut self, operations: Vec<Operation>, after: Label) -> Destination {
        self.cold_stub(Body::Operations(operations), after)
    }

    /// Another way into the instruction in hand.
    pub(super) fn cold_entrance(&mut self, operations: Vec<Operation>) -> Label {
        self.labelled_stub(Body::Operations(operations), self.entrance(self.id))
    }

    fn cold_stub(&mut self, body: Body, back: Label) -> Destination {
        Destination::Label(self.labelled_stub(body, back))
    }

    fn labelled_stub(&mut self, body: Body, back: Label) -> Label {
        let start = self.out.code.new_label();
        self.cold.push(Pending { start, body, site: self.label(self.id), back });
        start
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
            let next = self.write_cold_body(stub)?;
            self.out.code.jump(Jump::Always, next);
        }
        self.out.code.bind(after);
        Ok(stubs)
    }

    /// Returns where the stub goes next.
    fn write_cold_body(&mut self, stub: &Pending) -> Result<Destination> {
        let back = Destination::Label(stub.back);
        match &stub.body {
            Body::Operations(operations) => operations.iter().try_for_each(|&it| self.out.put(it)).map(|()| back),
            Body::Exit(operations, routine) => {
                operations.iter().try_for_each(|&it| self.out.put(it))?;
                Ok(Destination::Linked(routine.reference()))
            }
            Body::Translation => {
                self.out.code.call(Destination::Linked(Runtime::Translate.reference()));
                self.return_site(Some(Slot::Translated)).map(|()| back)
            }
            Body::OtherStacks => {
                self.out.store(Code::Mov_rm64_r64, Slot::BorrowedForCall, Register::RCX)?;
                self.out.code.raw(&LOAD_ADDRESS_TO_RCX);
                self.out.code.distance(back);
                Ok(Destination::Linked(Runtime::OtherStacks.reference()))
            }
        }
    }
}
