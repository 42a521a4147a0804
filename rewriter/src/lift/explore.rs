//! Finds where instructions start. A wrong guess costs only space: data that is decoded as code is
//! rewritten like code, and never runs.

use iced_x86::Mnemonic;
use object::elf;

use super::decode::SectionDecoder;
use super::forms::KnownForms;
use super::{CodeSection, Node, NodeId, Program, Table};
use crate::elf::{Object, Place};
use crate::read::frames::{Frames, is_eh_frame};
use crate::x86::operation::Target;

/// Places where control is known to arrive from outside the instruction graph.
pub struct Roots {
    pub functions: Vec<Place>,
    pub labels: Vec<Place>,
    /// Worth decoding from, though control may never get there.
    pub guesses: Vec<Place>,
}

pub fn roots(object: &Object, frames: &Frames, tables: &[Table]) -> Roots {
    let mut roots =
        Roots { functions: frames.starts().collect(), labels: frames.landing_pads().collect(), guesses: Vec::new() };
    for symbol in &object.symbols {
        let Some(place) = symbol.place() else { continue };
        if symbol.is_function() {
            roots.functions.push(place);
        } else if symbol.is_untyped_global() {
            roots.labels.push(place);
        }
    }
    // Control may fall in from the part of the section that another object supplies, as in `.init`.
    // Ordinary code may well start with data, such as the table that GHC puts before each function.
    let parts = object.section_ids().filter(|&id| object[id].is_code() && !object[id].is_ordinary_code());
    roots.labels.extend(parts.map(|section| Place { section, offset: 0 }));
    let data = object.sections.iter().filter(|it| it.is_loaded() && !it.is_code() && !is_eh_frame(it));
    let pointers = data.flat_map(|section| &section.relocations).filter(|it| it.r_type == elf::R_X86_64_64);
    let pointed_at = pointers.filter_map(|it| object.place(it.symbol, it.addend));
    roots.labels.extend(pointed_at.filter(|place| object[place.section].is_code()));
    roots.labels.extend(tables.iter().flat_map(Table::cases));
    roots
}

/// For each byte, the number of the node that starts there, or one of these.
const UNSEEN: u32 = u32::MAX;
const INSIDE: u32 = u32::MAX - 1;

struct Explorer<'a> {
    object: &'a Object<'a>,
    program: &'a Program,
    known: &'a mut KnownForms,
    sections: Vec<(SectionDecoder<'a>, &'a mut [u32])>,
    /// In the order in which they were found.
    nodes: Vec<Node>,
    /// Destinations of direct branches.
    certain: Vec<Place>,
    /// Those in other sections, and addresses that were taken, of code or of data.
    possible: Vec<Place>,
}

/// Fills in the nodes: from the roots, then from addresses that are taken, then in every gap.
pub fn decode_all(object: &Object, roots: &Roots, program: &mut Program, known: &mut KnownForms) {
    let size = |code: &CodeSection| object[code.id].data.len();
    // One block, which any later phase can use again once it is free.
    let mut all_bytes = vec![UNSEEN; program.sections.iter().map(size).sum()];
    let (capacity, mut rest) = (all_bytes.len() / 3, &mut all_bytes[..]);
    let sections = (program.sections.iter())
        .map(|code| (SectionDecoder::new(object, code), rest.split_off_mut(..size(code)).unwrap_or_default()));
    let mut explorer = Explorer {
        object,
        program,
        known,
        sections: sections.collect(),
        nodes: Vec::with_capacity(capacity),
        certain: [&roots.functions[..], &roots.labels].concat(),
        // GHC marks some of its code as data, and the table before it would hide its start from the sweep.
        possible: object
            .symbols
            .iter()
            .filter(|it| it.st_type == elf::STT_OBJECT)
            .filter_map(|it| it.place())
            .collect(),
    };
    // In order of address, most nodes are made near their final places.
    explorer.certain.sort_unstable_by(|one, other| other.cmp(one));
    while let Some(place) = explorer.certain.pop() {
        explorer.visit(place);
    }
    let in_order = explorer.nodes.len();
    explorer.possible.extend(&roots.guesses);
    explorer.follow();
    for index in 0..program.sections.len() {
        explorer.sweep(index);
    }

    let mut nodes = explorer.nodes;
    drop(explorer.sections);
    let mut rest = &all_bytes[..];
    let mut order = Vec::with_capacity(nodes.len());
    for section in &mut program.sections {
        let bytes = rest.split_off(..size(section)).unwrap_or_default();
        let start = order.len() as NodeId;
        order.extend(bytes.iter().filter(|&&byte| byte < INSIDE));
        section.nodes = start..order.len() as NodeId;
    }
    drop(all_bytes);
    arrange(&mut nodes, &order, in_order, &program.sections);
    program.offsets = nodes.iter().map(|node| node.offset).collect();
    program.nodes = nodes;
}

/// `order` names the node that belongs in each place. Nodes are much of the rewriter's memory, so they move in place.
///
/// The first `in_order` were made a section at a time. None of those lies past its section's final end, so to fill the
/// sections from the last overwrites none that is still wanted.
fn arrange(nodes: &mut [Node], order: &[u32], in_order: usize, sections: &[CodeSection]) {
    let (mut late, mut own) = (nodes[in_order..].to_vec(), Vec::new());
    for section in sections.iter().rev() {
        let places = section.nodes.start as usize..section.nodes.end as usize;
        assert!(order[places.clone()].iter().all(|&it| !(places.end..in_order).contains(&(it as usize))));
        // Swaps leave the forms' counts alone. What they leave behind is never read.
        if own.len() < places.len() {
            own.resize(places.len(), nodes[0].clone());
        }
        for (node, &number) in own.iter_mut().zip(&order[places.clone()]) {
            let number = number as usize;
            std::mem::swap(node, if number < in_order { &mut nodes[number] } else { &mut late[number - in_order] });
        }
        own[..places.len()].swap_with_slice(&mut nodes[places]);
    }
}

impl Explorer<'_> {
    fn follow(&mut self) {
        while let Some(place) = self.certain.pop().or_else(|| self.possible.pop()) {
            self.visit(place);
        }
    }

    fn visit(&mut self, place: Place) {
        if let (Some(index), Ok(offset)) = (self.program.section_index(place.section), place.offset.try_into()) {
            self.run(index, offset);
        }
    }

    fn sweep(&mut self, index: usize) {
        let data = &self.object[self.program.sections[index].id].data[..];
        let mut offset = 0;
        while let Some(distance) = self.sections[index].1[offset..].iter().position(|&byte| byte == UNSEEN) {
            offset += distance;
            // An odd number of zeros as fill would swallow the start of the code after it.
            if data[offset] != 0 {
                self.run(index, offset as u32);
                self.follow();
            }
            offset += 1;
        }
    }

    /// Decodes until control cannot go on, or joins what is already decoded.
    fn run(&mut self, index: usize, mut offset: u32) {
        let ((decoder, bytes), nodes) = (&mut self.sections[index], &mut self.nodes);
        while bytes.get(offset as usize).is_some_and(|&byte| byte >= INSIDE) {
            let node = decoder.decode(offset, self.known);
            bytes[offset as usize] = nodes.len() as u32;
            for byte in &mut bytes[offset as usize + 1..node.end() as usize] {
                *byte = INSIDE.min(*byte);
            }
            let operation = &node.operation;
            let reference = operation.displacement.or(operation.immediate);
            let place =
                reference.filter(|it| matches!(it.target, Target::Symbol(_))).and_then(|it| it.place(self.object));
            if node.flow.is_direct() {
                // Another section's turn will come, and its nodes are then made near their final places.
                let is_near = place.is_some_and(|it| it.section == self.program.sections[index].id);
                if is_near { &mut self.certain } else { &mut self.possible }.extend(place);
            } else if operation.instruction.mnemonic() == Mnemonic::Lea || operation.immediate.is_some() {
                self.possible.extend(place);
            }
            let goes_on = node.flow.falls_through();
            offset = node.end();
            nodes.push(node);
            if !goes_on {
                break;
            }
        }
    }
}
