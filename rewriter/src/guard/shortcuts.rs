//! Direct calls that `inline` has found a cheaper form for, and the bodies that it inlines.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use iced_x86::{Code, Instruction, Register};
use object::elf;

use super::SectionGuard;
use super::callees::Body;
use super::emitter::{from_rip, memory_at};
use crate::analyse::Analysis;
use crate::elf::{Object, SymbolId};
use crate::lift::{CodeSection, Flow, NodeId, Role};
use crate::x86::assembler::{Destination, Jump};
use crate::x86::operation::{Reference, Target};

/// By the call.
pub type Shortcuts = BTreeMap<NodeId, Shortcut>;

pub enum Shortcut {
    Inlined(Body),
    ThroughGot(SymbolId),
}

/// None if a guard in it needs a cold stub, which could not go with it.
pub fn guard_leaf(object: &Object, analysis: Analysis, nodes: Range<NodeId>) -> Option<Body> {
    let program = analysis.program;
    let section = CodeSection { nodes: nodes.clone(), ..program.sections[program.section_index_of(nodes.start)] };
    let none = Shortcuts::new();
    let mut guard = SectionGuard::new(object, analysis, &none, &section);
    let end = guard.label(nodes.end);
    for id in nodes.clone() {
        guard.begin(id);
        match guard.node().flow {
            Flow::Return if id + 1 == nodes.end => {}
            Flow::Return => guard.out.code.jump(Jump::Always, Destination::Label(end)),
            _ if guard.node().role == Role::Padding => {}
            _ => guard.instruction().ok()?,
        }
        guard.track_addresses();
    }
    guard.out.code.bind(end);
    let is_whole = guard.cold.is_empty() && guard.out.hops.is_empty() && guard.tally.traps.is_empty();
    let assembled = guard.out.code.finish().ok().filter(|_| is_whole)?;
    Some(Body { code: assembled.code, fixups: assembled.fixups })
}

impl SectionGuard<'_> {
    pub(super) fn shortcut(&mut self, shortcut: &Shortcut) -> Result<()> {
        match *shortcut {
            Shortcut::Inlined(ref body) => {
                self.out.code.append(&body.code, &body.fixups);
                Ok(())
            }
            Shortcut::ThroughGot(symbol) => {
                // The linker may not change an instruction with this kind of relocation.
                let entry = Reference { r_type: elf::R_X86_64_GOTPCREL, target: Target::Symbol(symbol), addend: 0 };
                self.call_through(from_rip(Instruction::with1(Code::Call_rm64, memory_at(Register::RIP))?, entry))
            }
        }
    }
}
