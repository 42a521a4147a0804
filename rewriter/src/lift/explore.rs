//! Finds where instructions start. A wrong guess costs only space: data that is decoded as code is
//! rewritten like code, and never runs.

use iced_x86::{InstructionInfoFactory, Mnemonic};
use object::elf;

use super::decode::SectionDecoder;
use super::{Node, NodeId, Program, Table};
use crate::elf::{Object, Place};
use crate::operation::Target;
use crate::unwind::{Frames, is_eh_frame};

/// Places where control is known to arrive from outside the instruction graph.
pub struct Roots {
    pub functions: Vec<Place>,
    pub labels: Vec<Place>,
}

pub fn roots(object: &Object, frames: &Frames, tables: &[Table]) -> Roots {
    let mut roots = Roots { functions: frames.starts().collect(), labels: frames.landing_pads().collect() };
    for symbol in &object.symbols {
        let Some(place) = symbol.place() else { continue };
        if symbol.is_function() {
            roots.functions.push(place);
        } else if symbol.is_untyped_global() {
            roots.labels.push(place);
        }
    }
    // Control may fall in from the part of the section that another object supplies, as in `.init`.
    roots
        .labels
        .extend(object.section_ids().filter(|&id| object[id].is_code()).map(|section| Place { section, offset: 0 }));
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
    factory: InstructionInfoFactory,
    sections: Vec<(SectionDecoder<'a>, Vec<u32>, Vec<Node>)>,
    /// Destinations of direct branches.
    certain: Vec<Place>,
    /// Addresses that were taken, of code or of data.
    possible: Vec<Place>,
}

/// Fills in the nodes: from the roots, then from addresses that are taken, then in every gap.
pub fn decode_all(object: &Object, roots: &Roots, program: &mut Program) {
    let sections = program.sections.iter().map(|code| {
        let size = object[code.id].data.len();
        (SectionDecoder::new(object, code), vec![UNSEEN; size], Vec::with_capacity(size / 4))
    });
    let mut explorer = Explorer {
        object,
        program,
        factory: InstructionInfoFactory::new(),
        sections: sections.collect(),
        certain: [&roots.functions[..], &roots.labels].concat(),
        possible: Vec::new(),
    };
    explorer.follow();
    for index in 0..program.sections.len() {
        explorer.sweep(index);
    }

    let decoded: Vec<_> = explorer.sections.into_iter().map(|(_, bytes, nodes)| (bytes, nodes)).collect();
    program.nodes.reserve_exact(decoded.iter().map(|(_, nodes)| nodes.len()).sum());
    for (section, (bytes, nodes)) in program.sections.iter_mut().zip(decoded) {
        let start = program.nodes.len() as NodeId;
        program.nodes.extend(bytes.iter().filter_map(|&byte| nodes.get(byte as usize)).cloned());
        section.nodes = start..program.nodes.len() as NodeId;
    }
}

impl Explorer<'_> {
    fn follow(&mut self) {
        while let Some(place) = self.certain.pop().or_else(|| self.possible.pop()) {
            if let (Some(index), Ok(offset)) = (self.program.section_index(place.section), place.offset.try_into()) {
                self.run(index, offset);
            }
        }
    }

    fn sweep(&mut self, index: usize) {
        let data = &self.object[self.program.sections[index].id].data;
        for (offset, &byte) in data.iter().enumerate() {
            // An odd number of zeros as fill would swallow the start of the code after it.
            if self.sections[index].1[offset] == UNSEEN && byte != 0 {
                self.run(index, offset as u32);
                self.follow();
            }
        }
    }

    /// Decodes until control cannot go on, or joins what is already decoded.
    fn run(&mut self, index: usize, mut offset: u32) {
        let (decoder, bytes, nodes) = &mut self.sections[index];
        while bytes.get(offset as usize).is_some_and(|&byte| byte >= INSIDE) {
            let node = decoder.decode(offset, &mut self.factory);
            bytes[offset as usize] = nodes.len() as u32;
            for byte in &mut bytes[offset as usize + 1..node.end() as usize] {
                *byte = INSIDE.min(*byte);
            }
            let operation = &node.operation;
            let reference = operation.displacement.or(operation.immediate);
            let place =
                reference.filter(|it| matches!(it.target, Target::Symbol(_))).and_then(|it| it.place(self.object));
            if node.flow.is_direct() {
                self.certain.extend(place);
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
