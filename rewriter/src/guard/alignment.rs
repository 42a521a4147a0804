//! Drops the old padding, and works out what it was there to align.

use iced_x86::Code;

use super::chains::Chains;
use crate::assembler::Assembler;
use crate::elf::Object;
use crate::lift::{CodeSection, Flow, Node, Program, Role};

/// Compilers align functions and loops to this much when nobody asks for more.
const USUAL: u32 = 16;

/// gcc's limit on the padding before a loop.
const MOST_BEFORE_LOOP: u32 = 10;

#[derive(Clone, Copy, Default)]
pub struct Placement {
    pub is_dropped: bool,
    boundary: u32,
    /// Falling through a long padding would cost more than the alignment gains.
    is_optional: bool,
}

impl Placement {
    pub fn align(self, code: &mut Assembler) {
        if self.boundary > 1 && self.is_optional {
            code.align(self.boundary, MOST_BEFORE_LOOP);
            code.align(self.boundary / 2, u32::MAX);
        } else if self.boundary > 1 {
            code.align(self.boundary, u32::MAX);
        }
    }
}

pub fn plan(object: &Object, program: &Program, section: &CodeSection, chains: &Chains) -> Vec<Placement> {
    let nodes = program.nodes_of(section);
    let most = object[section.id].sh_addralign as u32;
    let start = section.piece(object).map_or(0, |piece| piece.addresses.start as u32);
    // The largest alignment that the offset can have been given.
    let alignment_of = |offset: u32| 1 << ((start + offset) | most).trailing_zeros();
    let mut plan = vec![Placement::default(); nodes.len()];

    let mut is_loop = vec![false; nodes.len()];
    for (node, id) in nodes.iter().zip(section.nodes.clone()) {
        if let Some(target) =
            node.target.filter(|to| node.flow != Flow::Call && (section.nodes.start..=id).contains(to))
        {
            is_loop[(target - section.nodes.start) as usize] = true;
        }
    }

    let mut padding_from = None;
    for (index, node) in nodes.iter().enumerate() {
        if is_padding(node) && !node.starts_function {
            // A lone `nop` may be a statement with a line of its own, or keep a landing pad off offset zero.
            let is_lone = node.length == 1 && padding_from.is_none() && !nodes.get(index + 1).is_some_and(is_padding);
            plan[index].is_dropped = !(is_lone && node.is_reached);
            padding_from.get_or_insert(node.offset);
            continue;
        }
        let padding = padding_from.take().map_or(0, |start| node.offset - start);
        let possible = alignment_of(node.offset);
        // Outside loops, what the compiler aligned is not worth the bytes.
        let is_worth_aligning = match padding {
            0 => is_loop[index] && possible >= USUAL,
            _ => chains.is_in_loop(section.nodes.start + index as u32),
        };
        if node.starts_function || node.is_address_taken && possible > USUAL && padding >= USUAL {
            // The program may keep bits in a function pointer, as C++ does, so this is no mere tuning.
            plan[index].boundary = possible;
        } else if node.is_address_taken && nodes[..index].last().is_some_and(|before| before.flow.is_call()) {
            // It must stay equal to the return address, which a table may be searched for.
        } else if possible >= USUAL / 2 && padding < possible && is_worth_aligning {
            plan[index].boundary = USUAL.max((padding + 1).next_power_of_two()).min(most);
            plan[index].is_optional = plan[index].boundary == USUAL;
        }
    }
    plan
}

fn is_padding(node: &Node) -> bool {
    node.role == Role::Padding || !node.is_reached && node.operation.instruction.code() == Code::Int3
}
