//! Says which sections the linker must keep even if nothing refers to them: all but ordinary code and constants.
//!
//! A program may find a section that it has named itself by lying beside another, and a debugger may look at any variable.

use std::collections::BTreeMap;

use object::elf;

use crate::elf::{Object, Relocation, Section, SectionId};

/// The linker script keeps this, and so whatever it names.
const SECTION: &[u8] = b".sfi.roots";

/// The linker script joins each of these with those whose names go on after a dot, in no order that a program could rely on.
const DROPPABLE: [&[u8]; 4] = [b".rodata", b".data.rel.ro", b".gcc_except_table", b".eh_frame"];

pub fn attach(object: &mut Object) {
    let mut by_group: BTreeMap<Option<SectionId>, Section> = BTreeMap::new();
    for id in object.section_ids().filter(|&id| is_root(&object[id])).collect::<Vec<_>>() {
        let group = object[id].group;
        let empty = || Section { group, ..Section::new(SECTION, elf::SectionFlags(0), Vec::new()) };
        let roots = by_group.entry(group).or_insert_with(empty);
        let (offset, symbol) = (roots.data.len() as u64, object.section_symbol(id));
        roots.relocations.push(Relocation { offset, r_type: elf::R_X86_64_64, symbol, addend: 0 });
        roots.data.to_mut().extend([0; 8]);
    }
    object.sections.extend(by_group.into_values());
}

fn is_root(section: &Section) -> bool {
    if !section.is_loaded() {
        // The linker keeps the others unasked.
        return !section.relocations.is_empty() && !section.is_debug() && !section.sh_flags.contains(elf::SHF_EXCLUDE);
    }
    let is_empty = section.data.is_empty() && section.zero_fill == 0;
    let is_usual = [&b".data"[..], b".bss"].contains(&&*section.name);
    !(is_empty && is_usual
        || section.is_ordinary_code()
        || *section.name == *crate::write::relink::LAZY_STATE_SECTION
        || DROPPABLE.iter().any(|name| section.is_kind_of(name)))
}
