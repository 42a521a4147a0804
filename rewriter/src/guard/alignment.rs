//! Drops the old padding, and works out what it was there to align. Where control never runs through the padding,
//! that goes to a cache line, which measures faster on AMD's processors and the same on Intel's.

use iced_x86::Code;

use super::chains::Chains;
use crate::elf::Object;
use crate::lift::{CodeSection, Flow, Node, Program, Role};
use crate::x86::assembler::Assembler;

/// Compilers align functions and loops to this much when nobody asks for more.
const USUAL: u32 = 16;

/// gcc's limit on the padding before a loop.
const MOST_BEFORE_LOOP: u32 = 10;

const CACHE_LINE: u32 = 64;

/// A whole line before each label would make the code a sixth larger, and no faster.
const MOST_BEFORE_LABEL: u32 = 24;

#[derive(Clone, Copy, Default)]
pub struct Placement {
    pub is_dropped: bool,
    rule: Rule,
}

#[derive(Clone, Copy, Default)]
enum Rule {
    #[default]
    Anywhere,
    Exactly(u32),
    /// Falling through a long padding would cost more than the alignment gains.
    Loop,
    /// A label in a loop, which nothing falls into.
    Label,
}

impl Placement {
    pub fn align(self, code: &mut Assembler) {
        let attempts: &[_] = match self.rule {
            Rule::Anywhere | Rule::Exactly(1) => &[],
            Rule::Exactly(boundary) => &[(boundary, u32::MAX)],
            Rule::Loop => &[(USUAL, MOST_BEFORE_LOOP), (USUAL / 2, u32::MAX)],
            Rule::Label => &[(CACHE_LINE, MOST_BEFORE_LABEL), (USUAL, MOST_BEFORE_LOOP)],
        };
        attempts.iter().for_each(|&(boundary, most)| code.align(boundary, most));
    }

    pub fn boundary(self) -> u32 {
        match self.rule {
            Rule::Anywhere => 1,
            Rule::Exactly(boundary) => boundary,
            Rule::Loop => USUAL,
            Rule::Label => CACHE_LINE,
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
            node.target().filter(|to| node.flow != Flow::Call && (section.nodes.start..=id).contains(to))
        {
            is_loop[(target - section.nodes.start) as usize] = true;
        }
    }

    // Code that was built to be small has less alignment, and a section with a name of its own may be one of a row.
    let may_use_lines = most >= USUAL && object[section.id].is_ordinary_code();
    let (mut padding_from, mut previous) = (None, None);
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
        let is_in_loop = chains.is_in_loop(section.nodes.start + index as u32);
        // Outside loops, what the compiler aligned is not worth the bytes.
        let is_worth_aligning = match padding {
            0 => is_loop[index] && possible >= USUAL,
            _ => is_in_loop,
        };
        let flow_before = previous.replace(node.flow);
        // A call at a function's end does not return.
        let is_fallen_into =
            flow_before.is_some_and(|flow| flow.falls_through() && !(flow.is_call() && node.starts_function));
        let wants_line = may_use_lines && !is_fallen_into;
        if node.starts_function && possible >= USUAL && wants_line {
            plan[index].rule = Rule::Exactly(possible.max(CACHE_LINE));
        } else if node.starts_function || node.is_address_taken && possible > USUAL && padding >= USUAL {
            // The program may keep bits in a function pointer, as C++ does, so this is no mere tuning.
            plan[index].rule = Rule::Exactly(possible);
        } else if node.is_address_taken && nodes[..index].last().is_some_and(|before| before.flow.is_call()) {
            // It must stay equal to the return address, which a table may be searched for.
        } else if node.is_label && is_in_loop && (padding > 0 || possible >= USUAL) && wants_line {
            plan[index].rule = Rule::Label;
        } else if possible >= USUAL / 2 && padding < possible && is_worth_aligning {
            plan[index].rule = match USUAL.max((padding + 1).next_power_of_two()).min(most) {
                USUAL => Rule::Loop,
                boundary => Rule::Exactly(boundary),
            };
        }
    }
    plan
}

fn is_padding(node: &Node) -> bool {
    node.role == Role::Padding || !node.is_reached && node.operation.instruction.code() == Code::Int3
}
