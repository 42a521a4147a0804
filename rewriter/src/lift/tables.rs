//! Candidates for relative jump tables. An entry holds `case - table`, so its relocation says where
//! the case is only once the table's start is known. `exactness` confirms each guess or drops it.

use object::elf;

use crate::elf::{Object, Place, Symbol, is_absolute};

const LEA_OPCODE: u8 = 0x8d;

pub struct Table {
    pub start: Place,
    /// The case of each 4-byte entry, unless another object defines it.
    pub entries: Vec<Option<Place>>,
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
        place.section == self.start.section && (self.start.offset..self.start.offset + size).contains(&place.offset)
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
            tables.push(Table { start, entries, is_confirmed: false, has_unknown_jump: false });
        }
    }
    tables
}
