//! Candidates for relative jump tables. An entry holds `case - table`, so its relocation says where
//! the case is only once the table's start is known. `exactness` confirms each guess or drops it.

use object::elf;

use super::{NodeId, Program};
use crate::elf::{Object, Place, Relocation, Section, Symbol, is_absolute};
use crate::x86::operation::Target;

const LEA_OPCODE: u8 = 0x8d;

pub struct Table {
    pub start: Place,
    /// The case of each 4-byte entry, unless another object defines it.
    pub entries: Vec<Option<Place>>,
    /// How many of those come before `start`. Only a copy has any: see [`separate`].
    pub below: usize,
    /// It is such a copy, whose extra entries may well never be used.
    pub is_copy: bool,
    /// A jump was seen to add an entry to the table's start.
    pub is_confirmed: bool,
    /// A jump that is not among [`super::Program::switches`] may use it.
    pub has_unknown_jump: bool,
}

impl Table {
    pub fn cases(&self) -> impl Iterator<Item = Place> {
        self.entries.iter().copied().flatten()
    }

    pub fn covers(&self, place: Place) -> bool {
        let size = self.entries.len() as i64 * 4;
        let first = self.first();
        place.section == first.section && (first.offset..first.offset + size).contains(&place.offset)
    }

    pub fn first(&self) -> Place {
        Place { offset: self.start.offset - self.below as i64 * 4, ..self.start }
    }
}

/// A table whose index may reach words of its neighbours, which make sense as its own entries too.
pub struct Overlap {
    pub table: usize,
    /// Where those words lead, in the order of their addresses.
    pub below: Vec<Place>,
    pub above: Vec<Place>,
    /// The instructions of its function that name it.
    pub users: Vec<NodeId>,
}

/// No one word can be right for two tables once the code has moved, so each of those tables gets a copy that has the
/// disputed words too. The object must not be lifted again, as only the nodes say what uses the copies.
pub fn separate(object: &mut Object, program: &mut Program) {
    for Overlap { table: index, below, above, users } in std::mem::take(&mut program.overlaps) {
        let old = &program.tables[index];
        let cases: Vec<Place> = below.iter().copied().chain(old.cases()).chain(above).collect();
        let start = below.len() as i64 * 4;
        let entry = |(case, offset): (&Place, u64)| {
            let (symbol, addend) = (object.section_symbol(case.section), case.offset + offset as i64 - start);
            Relocation { offset, r_type: elf::R_X86_64_PC32, symbol, addend }
        };
        let relocations = cases.iter().zip((0..).step_by(4)).map(entry).collect();
        let section = object.add_section(Section {
            sh_addralign: 4,
            relocations,
            group: object[cases[0].section].group,
            ..Section::new(b".rodata", elf::SHF_ALLOC, vec![0; cases.len() * 4])
        });
        let (symbol, old_start) = (object.section_symbol(section), old.start.offset);
        let copy = Table {
            start: Place { section, offset: start },
            entries: cases.iter().copied().map(Some).collect(),
            below: below.len(),
            is_copy: true,
            ..*old
        };
        for user in users {
            if let Some(reference) = &mut program[user].form_mut().operation.displacement
                && let Some(place) = reference.place(object)
            {
                (reference.target, reference.addend) = (Target::Symbol(symbol), place.offset - old_start + start);
            }
        }
        for id in cases.into_iter().filter_map(|case| program.node_at(case)).collect::<Vec<_>>() {
            (program[id].is_label, program[id].is_root) = (true, true);
        }
        for (_, tables) in program.switches.iter_mut().filter(|(_, tables)| tables.contains(&index)) {
            tables.push(program.tables.len());
        }
        program.tables.push(copy);
    }
}

/// A table starts where a `lea` points, and runs for as long as each word is a relative reference
/// to code, or until the next place that a `lea`, a symbol or a pointer names. The result is sorted.
pub fn find(object: &Object) -> Vec<Table> {
    let mut starts: Vec<Place> = object.image.iter().flat_map(|image| image.tables.keys().copied()).collect();
    for section in object.sections.iter().filter(|section| section.is_code()) {
        let leas = section.relocations.iter().filter(|it| {
            it.r_type == elf::R_X86_64_PC32 && it.offset >= 2 && section.data[it.offset as usize - 2] == LEA_OPCODE
        });
        let places = leas.filter_map(|it| object.place(it.symbol, it.addend.wrapping_add(4)));
        starts.extend(places.filter(|it| !object[it.section].is_code() && !object[it.section].relocations.is_empty()));
    }
    starts.sort_unstable();
    starts.dedup();

    let pointers = object.sections.iter().filter(|section| section.is_loaded()).flat_map(|it| &it.relocations);
    let pointers = pointers.filter(|it| is_absolute(it.r_type)).filter_map(|it| object.place(it.symbol, it.addend));
    let mut ends: Vec<Place> = object.symbols.iter().filter_map(Symbol::place).chain(pointers).collect();
    ends.extend(&starts);
    ends.sort_unstable();

    let mut tables = Vec::new();
    for start in starts {
        let end = match ends.get(ends.partition_point(|&end| end <= start)) {
            Some(next) if next.section == start.section => next.offset as u64,
            _ => u64::MAX,
        };
        let mut entries = Vec::new();
        for relocation in object[start.section].relocations_in(start.offset as u64, end) {
            let distance = entries.len() as i64 * 4;
            let case = object.place(relocation.symbol, relocation.addend.wrapping_sub(distance));
            if relocation.offset as i64 != start.offset + distance
                || !matches!(relocation.r_type, elf::R_X86_64_PC32 | elf::R_X86_64_PLT32)
                || case.is_some_and(|case| !object[case.section].is_code())
            {
                break;
            }
            entries.push(case);
        }
        if entries.iter().any(Option::is_some) {
            tables.push(Table {
                start,
                entries,
                below: 0,
                is_copy: false,
                is_confirmed: false,
                has_unknown_jump: false,
            });
        }
    }
    tables
}
