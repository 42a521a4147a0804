//! Code built with `-fno-pic` counts on an address fitting in 32 bits, and may do arithmetic on it in that many.
//! A domain's addresses have an upper half, which such an instruction clears. A guard puts it back.

use std::collections::BTreeSet;

use iced_x86::Mnemonic;
use object::elf;

use super::follow::Fate;
use super::{NodeId, Program};

/// The instructions that make a 32-bit address from another, unless their result is plainly taken for a number.
pub fn find(program: &Program) -> BTreeSet<NodeId> {
    let (mut pending, mut seen) = (Vec::new(), BTreeSet::new());
    for id in program.node_ids().filter(|&id| program[id].is_reached) {
        let operation = &program[id].operation;
        let (instruction, is_lea) = (&operation.instruction, operation.instruction.mnemonic() == Mnemonic::Lea);
        let field = if is_lea { operation.displacement } else { operation.immediate };
        if field.is_some_and(|it| matches!(it.r_type, elf::R_X86_64_32 | elf::R_X86_64_32S))
            && matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Lea | Mnemonic::Add)
            && instruction.op0_register().is_gpr()
        {
            // The guard on a `mov` gives the whole address in any case.
            pending.push((id, instruction.op0_register().is_gpr32() && instruction.mnemonic() != Mnemonic::Mov));
        }
    }
    let mut narrow = BTreeSet::new();
    while let Some((id, is_narrow)) = pending.pop() {
        if !seen.insert(id) {
            continue;
        }
        let sightings = program.follow(id);
        if is_narrow && sightings.iter().all(|it| it.fate != Fate::Computed) {
            narrow.insert(id);
        }
        // Where paths join, the register may hold a number as well.
        let derived = sightings.iter().filter(|it| it.is_certain && matches!(it.fate, Fate::Narrowed | Fate::Added));
        pending.extend(derived.map(|it| (it.at, it.fate == Fate::Narrowed)));
    }
    narrow
}
