//! Finds the functions that could run in place of their calls.

use std::ops::Range;

use iced_x86::{Code, Register};
use sfi_verifier::forms;

use crate::analyse::liveness::Liveness;
use crate::elf::Object;
use crate::lift::{Flow, Node, NodeId, Program, Role};
use crate::x86::operation::Target;
use crate::x86::registers::Registers;

/// In bytes of the original. With more, the call is a small part of the work and the copies crowd the caches.
pub const LARGEST_LEAF: u32 = 96;

/// The instructions of the function that starts here, if it is small, calls nothing, and leaves the stack and the
/// preserved registers alone. It then cannot tell whether it was called, and its caller's unwind rules hold in it.
pub fn leaf_at(object: &Object, program: &Program, liveness: &Liveness, entry: NodeId) -> Option<Range<NodeId>> {
    let section = &program.sections[program.section_index_of(entry)];
    // The linker may drop a group, with whatever its code refers to.
    if section.doubt.is_some()
        || section.is_open
        || object[section.id].group.is_some()
        || !program[entry].starts_function
    {
        return None;
    }
    let (mut furthest, mut returns) = (entry, false);
    for id in entry..section.nodes.end {
        let node = &program[id];
        if node.end() - program[entry].offset > LARGEST_LEAF || !is_movable(node) {
            return None;
        }
        match node.flow {
            Flow::Return if liveness.at_destination(id).meets(Registers::SCRATCH) => return None,
            Flow::Return => returns = true,
            Flow::Jump | Flow::Branch => {
                let is_own = |&to: &NodeId| (entry..section.nodes.end).contains(&to) && is_local_branch(object, node);
                furthest = furthest.max(node.target().filter(is_own)?);
            }
            _ => {}
        }
        if node.flow.falls_through() && node.next() != Some(id + 1) {
            return None;
        }
        if !node.flow.falls_through() && id >= furthest {
            return returns.then_some(entry..id + 1);
        }
    }
    None
}

fn is_movable(node: &Node) -> bool {
    let instruction = &node.operation.instruction;
    match node.flow {
        _ if node.role == Role::Padding => true,
        _ if !matches!(node.role, Role::Original | Role::Replaced) => false,
        Flow::Return => instruction.code() == Code::Retnq,
        Flow::Next | Flow::Jump | Flow::Branch => {
            forms::is_allowed(instruction)
                && !forms::uses_lazy_state(instruction)
                && instruction.code() != Code::Int3
                && !node.effects.mentions().has(Register::RSP)
                && !node.effects.writes.meets(Registers::PRESERVED)
        }
        _ => false,
    }
}

/// Whether a direct branch names a place in this object that no linker can change.
pub fn is_local_branch(object: &Object, node: &Node) -> bool {
    let Some(Target::Symbol(symbol)) = node.operation.displacement.map(|it| it.target) else { return false };
    object[symbol].is_local() && object[symbol].st_type != object::elf::STT_GNU_IFUNC
}
