//! The road for code that cannot be lifted exactly.
//!
//! The section's original bytes stay, as data, and every symbol and address in the section names
//! them. So table reads and address arithmetic work as they did, and a function still has one address.
//! The exception is a function that has nothing to do with the doubt: see `lift::exactness::own_use`.
//! Only a branch needs the rewritten code: `sfi-link` redirects the direct ones, and an indirect one
//! fails its check and looks its target up in a forwarding table.
//!
//! That table has for each original byte the distance from the entry to the rewritten instruction, or zero. It has
//! four times the size and four times the alignment. The linker joins
//! both kinds of section in the same order, so the whole module's lookup is one multiplication.
//! A shared object's image holds the original bytes of all its code, and has a table of its own: see `image_table`.

use std::collections::BTreeMap;

use object::elf;

use crate::elf::{Object, Place, Relocation, Section, SectionId, SymbolId};
use crate::layout::{NewOffset, OffsetMaps};
use crate::lift::Program;
use crate::x86::runtime::TABLE_ENTRY_SIZE;

pub const BYTES_SECTION: &str = ".sfi.kept";
pub const FORWARD_SECTION: &str = ".sfi.forward";
/// The linker script takes this for constants like any others.
const DISPATCH_SECTION: &[u8] = b".rodata.sfi.dispatch";

/// Where the original bytes start, for each code section whose bytes are kept.
pub type Copies = BTreeMap<SectionId, Place>;

pub fn copy_sections(object: &mut Object, program: &Program) -> Copies {
    let mut copies = Copies::new();
    for code in program.sections.iter().filter(|section| section.doubt.is_some()) {
        let in_image = object.image.as_ref().and_then(|image| Some((image.section, image.piece(code.id)?)));
        let in_image = in_image.map(|(section, piece)| Place { section, offset: piece.addresses.start as i64 });
        let original = &object[code.id];
        let is_data = |relocation: &&Relocation| {
            let place = Place { section: code.id, offset: relocation.offset as i64 };
            match relocation.r_type {
                elf::R_X86_64_64
                | elf::R_X86_64_PC32
                | elf::R_X86_64_PC64
                | elf::R_X86_64_GOTOFF64
                | elf::R_X86_64_GOTPC32
                | elf::R_X86_64_GOTPC64
                | elf::R_X86_64_SIZE32
                | elf::R_X86_64_SIZE64 => !program.is_operand(place, |node| node.is_reached),
                // These are for instructions, or will be refused: do not take a guess for data.
                _ => !program.is_operand(place, |_| true),
            }
        };
        let relocations: Vec<Relocation> = original.relocations.iter().filter(is_data).copied().collect();
        if let Some(start) = in_image {
            let moved = relocations.into_iter().map(|it| Relocation { offset: it.offset + start.offset as u64, ..it });
            object[start.section].relocations.extend(moved);
            copies.insert(code.id, start);
            continue;
        }
        let copy = Section {
            sh_addralign: original.sh_addralign,
            data: original.data.clone(),
            relocations,
            group: original.group,
            ..Section::new(BYTES_SECTION.as_bytes(), elf::SHF_ALLOC, Vec::new())
        };
        copies.insert(code.id, Place { section: object.add_section(copy), offset: 0 });
    }
    copies
}

/// The like of a forwarding table, for one section's own jumps: see `guard::dispatch`.
pub fn add_dispatch_table(object: &mut Object, code: SectionId, entries: &[(u32, NewOffset)]) -> SectionId {
    let symbol = object.section_symbol(code);
    let entries = entries.iter().map(|&(old, new)| table_entry(old, symbol, new));
    let zeros = vec![0; object[code].data.len() * TABLE_ENTRY_SIZE as usize];
    object.add_section(Section {
        sh_addralign: TABLE_ENTRY_SIZE,
        relocations: entries.collect(),
        group: object[code].group,
        ..Section::new(DISPATCH_SECTION, elf::SHF_ALLOC, zeros)
    })
}

fn table_entry(old: u32, code: SymbolId, new: NewOffset) -> Relocation {
    Relocation {
        offset: u64::from(old) * TABLE_ENTRY_SIZE,
        r_type: elf::R_X86_64_PC32,
        symbol: code,
        addend: new.0.into(),
    }
}

pub fn add_forwarding_tables(object: &mut Object, copies: &Copies, maps: &OffsetMaps) {
    let image = object.image.as_ref().map(|image| image.section);
    for (&code, copy) in copies.iter().filter(|(_, copy)| Some(copy.section) != image) {
        let symbol = object.section_symbol(code);
        let entries = maps[&code].instructions.iter().map(|moved| table_entry(moved.old, symbol, moved.entrance));
        let copy = &object[copy.section];
        let zeros = vec![0; copy.data.len() * TABLE_ENTRY_SIZE as usize];
        object.add_section(Section {
            sh_addralign: copy.sh_addralign * TABLE_ENTRY_SIZE,
            relocations: entries.collect(),
            group: copy.group,
            ..Section::new(FORWARD_SECTION.as_bytes(), elf::SHF_ALLOC, zeros)
        });
    }
}
