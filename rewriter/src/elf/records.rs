//! Lists that tell `sfi-link` about places in an object. A record is a `u64` address, by relocation, and two `u32`.

use std::collections::BTreeMap;

use object::elf;

use super::{Object, Place, Relocation, Section, SectionId};

pub struct Record<At> {
    pub at: At,
    pub size: u32,
    pub kind: u32,
}

pub fn attach(object: &mut Object, name: &'static str, records: Vec<Record<Place>>) {
    // A record must go if the linker drops its group.
    let mut by_group: BTreeMap<Option<SectionId>, Section> = BTreeMap::new();
    for Record { at, size, kind } in records {
        let group = object[at.section].group;
        let empty = || Section { group, ..Section::new(name.as_bytes(), elf::SectionFlags(0), Vec::new()) };
        let list = by_group.entry(group).or_insert_with(empty);
        list.relocations.push(Relocation {
            offset: list.data.len() as u64,
            r_type: elf::R_X86_64_64,
            symbol: object.section_symbol(at.section),
            addend: at.offset,
        });
        list.data.to_mut().extend([0, 0, size, kind].map(u32::to_le_bytes).as_flattened());
    }
    object.sections.extend(by_group.into_values());
}

/// From a linked file. Those at address zero are left out: the linker has dropped their sections.
pub fn read(section: &[u8]) -> impl Iterator<Item = Record<u64>> {
    section.as_chunks::<8>().0.as_chunks::<2>().0.iter().filter_map(|[address, rest]| {
        let (at, rest) = (u64::from_le_bytes(*address), u64::from_le_bytes(*rest));
        (at != 0).then_some(Record { at, size: rest as u32, kind: (rest >> 32) as u32 })
    })
}
