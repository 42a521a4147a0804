//! Decides which sections can be moved and changed with no trace of the original.
//!
//! That is right only if every address in the section that the program can obtain is used for
//! nothing but a branch to exactly there. When anything suggests otherwise, the section's original
//! bytes are kept too: see `kept`.

mod branches;
mod extents;
mod functions;
mod labels;
mod own_use;

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use iced_x86::{Code, Mnemonic, Register};
use object::elf;

use super::bodies::Bodies;
use super::{LONGEST_ARGUMENTS, LONGEST_PADDING, Node, NodeId, Program, Role, Use};
use crate::elf::image::Oddity;
use crate::elf::{Object, Place, Relocation, SectionId, is_pc_relative};
use crate::read::frames::is_eh_frame;
use crate::read::needs::Needs;
use crate::x86::operation::Target;

const LOCK_PREFIX: u8 = 0xf0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    DataSymbol,
    UntypedSymbol,
    InspectedElsewhere,
    Inspected,
    InteriorAddress,
    PositionalField,
    ReturnAddressUse,
    ComputedBranch,
    UnexplainedOffset,
    Overlap,
    Unreached,
    Undescribed,
    LargeModel,
    TypeWord,
    Sum,
}

impl Doubt {
    pub fn description(self) -> &'static str {
        match self {
            Self::DataSymbol => "a data symbol lies in it",
            Self::UntypedSymbol => "a global symbol in it is not marked as a function",
            Self::InspectedElsewhere => "another object reads a function in it, or adds to its address",
            Self::Inspected => "it is read as data, or an address in it is added to",
            Self::InteriorAddress => "an address is taken that is not a function's start or a table's case",
            Self::PositionalField => "an operand depends on where its instruction is",
            Self::ReturnAddressUse => "a callee uses its return address to find code or data",
            Self::ComputedBranch => "a branch target is made by arithmetic",
            Self::UnexplainedOffset => "a relative reference to it is in no known jump table",
            Self::Overlap => "its instructions overlap or cannot be decoded",
            Self::Unreached => "it has bytes that nothing reaches",
            Self::Undescribed => "it has bytes that may be data, and no unwind entry or symbol says",
            Self::LargeModel => "the large code model finds its functions by their distance from the GOT",
            Self::Sum => "a sum made from an address in it or near it may be compared with a function's",
            Self::TypeWord => "callers read a word that lies before a function",
        }
    }
}

impl From<Oddity> for Doubt {
    fn from(oddity: Oddity) -> Self {
        match oddity {
            Oddity::Undescribed => Self::Undescribed,
            Oddity::UnexplainedOffset => Self::UnexplainedOffset,
            Oddity::InteriorAddress => Self::InteriorAddress,
            Oddity::LargeModel => Self::LargeModel,
        }
    }
}

struct Judge<'a> {
    object: &'a Object<'a>,
    program: &'a mut Program,
    /// The families with a branch or a case that no known table explains.
    unexplained: HashSet<u32>,
    /// The tables whose index may be negative.
    read_below: HashSet<usize>,
    /// For each table that a jump uses, how many entries the checks of its index allow, if every jump has one.
    bounds: HashMap<usize, Option<usize>>,
    /// Every doubt, and not only each section's first.
    doubts: Vec<(Place, Doubt)>,
    /// Each branch whose target is an offset from some addresses in its own section, with those addresses.
    based_branches: Vec<(Place, Vec<Place>)>,
}

pub fn judge(object: &Object, bodies: &Bodies, program: &mut Program, asked: &Needs) -> Result<()> {
    let mut judge = Judge {
        object,
        program,
        unexplained: HashSet::new(),
        read_below: HashSet::new(),
        bounds: HashMap::new(),
        doubts: Vec::new(),
        based_branches: Vec::new(),
    };
    for &(place, oddity) in object.image.iter().flat_map(|image| &image.oddities) {
        judge.doubt(place, oddity.into());
    }
    judge.symbols(bodies, asked);
    judge.type_words();
    let pointers = judge.pointers_in_data(bodies);
    let addresses = judge.references_in_code(bodies, &pointers);
    judge.function_addresses(&addresses, &pointers, asked);
    judge.indirect_branches(&addresses);
    judge.table_boundaries();
    judge.table_starts(&addresses);
    judge.cases_with_addresses();
    judge.offsets_in_data();
    judge.table_overlaps(bodies, &addresses);
    for index in 0..judge.program.sections.len() {
        judge.coverage(index)?;
    }
    judge.return_labels(bodies, &addresses, &pointers);
    judge.open_sections();
    judge.name_functions_directly();
    Ok(())
}

impl<'a> Judge<'a> {
    fn doubt(&mut self, place: Place, doubt: Doubt) {
        if let Some(index) = self.program.section_index(place.section) {
            self.program.sections[index].doubt.get_or_insert((doubt, place.offset));
            self.doubts.push((place, doubt));
        }
    }

    /// A label after the last instruction counts: compilers put cases that cannot happen there.
    fn is_label(&self, place: Place) -> bool {
        self.program.node_at(place).is_some() || place.offset == self.object[place.section].data.len() as i64
    }

    /// Whether only filler lies between the place and the next function, or the section's end.
    fn is_between_functions(&self, place: Place) -> bool {
        let Some(first) = self.program.node_at(place) else { return true };
        let end = self.program.sections[self.program.section_index_of(first)].nodes.end;
        let mut nodes = (first..end).take(LONGEST_PADDING).map(|id| &self.program[id]);
        nodes.find(|node| node.starts_function || !node.is_filler()).is_none_or(|node| node.starts_function)
    }

    fn take_address(&mut self, place: Place) {
        if let Some(id) = self.program.node_at(place) {
            self.program[id].is_address_taken = true;
        }
    }

    /// The relocations that no instruction accounts for, each with its place.
    fn data_relocations(&self) -> Vec<(Place, &'a Relocation)> {
        let mut found = Vec::new();
        for id in self.object.section_ids().filter(|&id| self.object[id].is_loaded() && !is_eh_frame(&self.object[id]))
        {
            for relocation in &self.object[id].relocations {
                let place = Place { section: id, offset: relocation.offset as i64 };
                let is_to_code = self.object[relocation.symbol].section.is_some_and(|to| self.object[to].is_code());
                if is_to_code && !self.program.is_operand(place, |node| node.is_reached) {
                    found.push((place, relocation));
                }
            }
        }
        found
    }

    fn follows_system_call(&self, place: Place) -> bool {
        self.program.node_at(place).filter(|&id| id > 0).is_some_and(|id| {
            let before = &self.program[id - 1];
            before.is_reached
                && before.next() == Some(id)
                && before.operation.instruction.mnemonic() == Mnemonic::Syscall
        })
    }

    fn symbols(&mut self, bodies: &Bodies, asked: &Needs) {
        // A label just after a `syscall` ends a range that a signal handler compares `%rip` with, as C libraries do to
        // cancel a thread. `%rip` is in the rewritten code, so the labels of that range must be too.
        let labels = self.object.symbols.iter().filter(|it| it.is_untyped_global()).filter_map(|it| it.place());
        let range_ends: Vec<_> = labels.filter(|&place| self.follows_system_call(place)).collect();
        for symbol in &self.object.symbols {
            let Some(place) = symbol.place() else { continue };
            match symbol.st_type {
                elf::STT_OBJECT => self.doubt(place, Doubt::DataSymbol),
                // Another object may read it, or add to it.
                _ if symbol.is_untyped_global()
                    && !(self.is_label(place) && range_ends.iter().any(|&end| bodies.cover_both(place, end))) =>
                {
                    self.doubt(place, Doubt::UntypedSymbol)
                }
                _ if asked.must_keep(symbol) => self.doubt(place, Doubt::InspectedElsewhere),
                _ => {}
            }
        }
    }

    /// kcfi puts a function's type before it, and dresses that as a function of its own so that tools take it for
    /// code: a `mov` to `%eax`, with nothing else but padding. Any other data there is seen to be unreached.
    fn type_words(&mut self) {
        for id in self.program.node_ids() {
            let program = &*self.program;
            if !program[id].starts_function {
                continue;
            }
            let nodes = std::iter::successors(Some(id), |&id| program[id].next()).take(LONGEST_PADDING);
            let word = nodes.map(|id| &program[id]).find(|node| node.role != Role::Padding);
            if word.is_some_and(|word| {
                let instruction = &word.operation.instruction;
                (instruction.code(), instruction.op0_register()) == (Code::Mov_r32_imm32, Register::EAX)
                    && program.following(word).is_some_and(|next| next.starts_function)
            }) {
                self.doubt(program.place_of(id), Doubt::TypeWord);
            }
        }
    }

    /// Returns the places in code that whole pointers in data name.
    fn pointers_in_data(&mut self, bodies: &Bodies) -> HashSet<Place> {
        let mut pointers = HashSet::new();
        for (_, relocation) in self.data_relocations() {
            if let Some(place) = self.object.place(relocation.symbol, relocation.addend)
                && !is_pc_relative(relocation.r_type)
            {
                // Outside every function it may name data that happens to decode.
                if !self.is_label(place) || !bodies.cover(place) && !self.is_between_functions(place) {
                    self.doubt(place, Doubt::InteriorAddress);
                }
                self.take_address(place);
                pointers.insert(place);
            }
        }
        pointers
    }

    /// Returns each instruction that takes an address in this object, with the address.
    fn references_in_code(&mut self, bodies: &Bodies, pointers: &HashSet<Place>) -> Vec<(NodeId, Place)> {
        let (mut addresses, mut interior) = (Vec::new(), Vec::new());
        for id in self.program.node_ids() {
            let node = &self.program[id];
            if !node.operation.is_linked() {
                continue;
            }
            if node.role == Role::CallForAddress {
                let after = Place { offset: node.end().into(), ..self.program.place_of(id) };
                self.doubt(after, Doubt::ReturnAddressUse);
                self.take_address(after);
            }
            let references: Vec<_> = self.program.references(id).filter(|&(_, usage)| usage != Use::Branch).collect();
            for (reference, usage) in references {
                let Some(place) = reference.place(self.object) else { continue };
                if matches!(reference.target, Target::OriginalField(_)) {
                    self.doubt(place, Doubt::PositionalField);
                    continue;
                }
                addresses.push((id, place));
                // In a shared object, the GOT's entry for one of its own functions is a pointer like any other.
                if self.object.image.as_ref().is_some_and(|image| image.section == place.section)
                    && reference.r_type == elf::R_X86_64_PC32
                    && let Some(pointer) = self.object[place.section].relocation_at(place.offset as u64)
                    && let Some(function) = self.object.place(pointer.symbol, pointer.addend)
                    && pointer.r_type == elf::R_X86_64_64
                    && self.program.inspects_loaded(id)
                {
                    self.doubt(function, Doubt::Inspected);
                }
                let is_function = self.program.node_at(place).is_some_and(|id| self.program[id].starts_function);
                if usage == Use::Inspected {
                    self.doubt(place, Doubt::Inspected);
                } else if !is_function && !pointers.contains(&place) && self.call_before(bodies, place).is_none() {
                    interior.push(place);
                }
                self.take_address(place);
            }
        }
        // In a linked file, the labels of a range that ends with a `syscall` are only addresses that the code takes.
        let is_range_end = |place: &Place| self.object.image.is_some() && self.follows_system_call(*place);
        let range_ends: Vec<Place> = interior.iter().copied().filter(is_range_end).collect();
        for place in interior {
            if !(self.is_label(place) && range_ends.iter().any(|&end| bodies.cover_both(place, end))) {
                self.doubt(place, Doubt::InteriorAddress);
            }
        }
        addresses
    }

    /// Whether it is a branch to beyond its own section, with no relocation. No assembler writes one.
    fn leaves_section(&self, node: &Node, section: SectionId) -> bool {
        let relocations = self.object[section].relocations_in(node.offset.into(), node.end().into());
        let place = node.operation.displacement.and_then(|it| it.place(self.object));
        node.flow.is_direct()
            && relocations.is_empty()
            && place.is_some_and(|it| it.section == section && !self.is_label(it))
    }

    /// Every byte must be in one instruction that control reaches, or be padding.
    fn coverage(&mut self, index: usize) -> Result<()> {
        let section = &self.program.sections[index];
        let data = &self.object[section.id].data;
        let mut found: Vec<(Place, Doubt)> = Vec::new();
        let (mut previous, mut after_call) = (0..0, None::<u32>);
        for node in self.program.nodes_of(section) {
            let place = Place { section: section.id, offset: node.offset.into() };
            let skips_lock = node.offset == previous.start + 1 && data[previous.start as usize] == LOCK_PREFIX;
            // What follows a call may be its arguments, which only the callee's object can tell.
            after_call =
                after_call.filter(|&end| !node.is_label && node.offset.saturating_sub(end) < LONGEST_ARGUMENTS);
            let may_be_data = section.doubt.is_some() || !found.is_empty() || after_call.is_some();
            if node.role == Role::Misrelocated && node.is_reached && !may_be_data {
                bail!("{}: an instruction has a relocation that does not fit it", self.object.describe(place));
            }
            let is_unsound = matches!(node.role, Role::Undecodable | Role::Misrelocated)
                || after_call.is_some() && self.leaves_section(node, section.id);
            after_call = node.flow.is_call().then(|| node.end()).or(after_call);
            let doubt = match node.offset < previous.end && !skips_lock || is_unsound {
                true => Some(Doubt::Overlap),
                false => (!node.is_reached && !node.is_filler()).then_some(Doubt::Unreached),
            };
            // The first of each kind is enough.
            if let Some(doubt) = doubt.filter(|&doubt| found.iter().all(|&(_, other)| other != doubt)) {
                found.push((place, doubt));
            }
            previous = node.offset..node.end();
        }
        for (place, doubt) in found {
            self.doubt(place, doubt);
        }
        Ok(())
    }
}
