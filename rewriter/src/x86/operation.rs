//! An instruction together with the fields that the linker fills in.

use iced_x86::{Instruction, OpKind};
use object::elf;

use crate::elf::{Object, Place, SymbolId, is_absolute, is_got_entry};
use crate::x86::runtime::Runtime;

#[derive(Clone, Copy, Debug, Default)]
pub struct Operation {
    pub instruction: Instruction,
    /// The memory operand's displacement, or a direct branch's destination.
    pub displacement: Option<Reference>,
    pub immediate: Option<Reference>,
}

/// A relocation that does not depend on where its instruction is or how long it is.
/// It is packed to keep lifted code small.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(4))]
pub struct Reference {
    pub r_type: elf::RelocationType,
    pub target: Target,
    /// For a `%rip`-relative field, this leaves out the distance to the instruction's end.
    pub addend: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Symbol(SymbolId),
    Runtime(Runtime),
    /// The linker subtracts the field's address, but the processor does not add it back. The value
    /// is right only where the field was, so it is read from the original bytes. This is the symbol
    /// of their section, and the addend is the field's offset.
    OriginalField(SymbolId),
    /// The offset in the domain of the kept bytes of the section with this symbol.
    KeptBytes(SymbolId),
    /// The same of its dispatch table.
    DispatchTable(SymbolId),
}

impl Operation {
    pub fn has_memory_operand(&self) -> bool {
        self.instruction.op_kinds().any(|kind| kind == OpKind::Memory)
    }

    pub fn is_linked(&self) -> bool {
        self.displacement.is_some() || self.immediate.is_some()
    }
}

impl From<Instruction> for Operation {
    fn from(instruction: Instruction) -> Self {
        Self { instruction, ..Self::default() }
    }
}

impl Runtime {
    pub fn reference(self) -> Reference {
        Reference::relative(Target::Runtime(self), 0)
    }
}

impl Reference {
    pub fn relative(target: Target, addend: i64) -> Self {
        Self { r_type: elf::R_X86_64_PC32, target, addend }
    }

    /// Whether the field cannot simply move to its new place in a position-independent module.
    pub fn depends_on_placement(&self) -> bool {
        is_absolute(self.r_type) || matches!(self.target, Target::OriginalField(_))
    }

    /// The place in this object whose address the reference yields, directly or through the GOT.
    pub fn place(&self, object: &Object) -> Option<Place> {
        match self.target {
            Target::Symbol(symbol) if is_got_entry(self.r_type) => object.place(symbol, 0),
            Target::Symbol(symbol) | Target::OriginalField(symbol) => object.place(symbol, self.addend),
            Target::Runtime(_) | Target::KeptBytes(_) | Target::DispatchTable(_) => None,
        }
    }
}
