//! Makes `.eh_frame` and the exception tables describe the new code.
//!
//! Both are edited in place, because only their code offsets change. Rules, expressions, actions and
//! type tables stay byte for byte, with their relocations.

mod cold;
mod exceptions;
mod rows;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gimli::DwEhPe;
use object::elf;

use crate::elf::{Object, Relocation, Section, SectionId, Splice, Spliced};
use crate::layout::{ColdStub, OffsetMaps};
use crate::read::frames::records::{Fde, Records};
use crate::read::frames::{Frames, SECTION, pointer_size};

pub use rows::Mover;

pub fn rewrite(
    object: &mut Object,
    frames: &Frames,
    maps: &OffsetMaps,
    cold: &[(SectionId, Vec<ColdStub>)],
) -> Result<()> {
    let mut spliced = Spliced::default();
    let mut by_section: BTreeMap<SectionId, Vec<Splice>> = BTreeMap::new();
    for table in &frames.tables {
        by_section.entry(table.place.section).or_default().push(exceptions::rewrite(object, table, maps)?);
    }
    for (id, splices) in by_section {
        spliced.apply(object, id, splices)?;
    }
    let mut mover = Mover::new(maps);
    for (id, records) in &frames.sections {
        let splices = records.fdes.iter().filter_map(|fde| rewrite_fde(object, *id, fde, maps, &mut mover).transpose());
        let mut splices: Vec<Splice> = splices.collect::<Result<_>>()?;
        // The linker would make no index for the whole module.
        splices.extend(records.early_terminators.iter().map(|&at| Splice { range: at..at + 4, bytes: Vec::new() }));
        rewrite_section(object, *id, records, splices, &mut spliced)?;
    }
    spliced.follow(object);

    if !cold.is_empty() {
        let open = frames.sections.iter().find(|(id, records)| !records.is_terminated && object[*id].group.is_none());
        let id = match open {
            Some(&(id, _)) => id,
            None => {
                object.add_section(Section { sh_addralign: 4, ..Section::new(SECTION, elf::SHF_ALLOC, Vec::new()) })
            }
        };
        cold::describe(object, id, cold, maps)?;
    }
    Ok(())
}

fn rewrite_section(
    object: &mut Object,
    id: SectionId,
    records: &Records,
    splices: Vec<Splice>,
    spliced: &mut Spliced,
) -> Result<()> {
    let section = &mut object[id];
    for &at in &records.encodings {
        make_encoding_relative(&mut section.data.to_mut()[at]);
    }
    make_relocations_relative(&mut section.relocations);
    spliced.apply(object, id, splices)?;

    for fde in records.fdes.iter().filter(|fde| !fde.is_orphan) {
        let field = spliced.moved(id, fde.offset as i64 + 4);
        let distance = (field - spliced.moved(id, fde.cie as i64)) as u32;
        object[id].data.to_mut()[field as usize..][..4].copy_from_slice(&distance.to_le_bytes());
    }
    Ok(())
}

/// Edits the fixed fields at once, and returns the new instructions.
fn rewrite_fde(
    object: &mut Object,
    id: SectionId,
    fde: &Fde,
    maps: &OffsetMaps,
    mover: &mut Mover,
) -> Result<Option<Splice>> {
    let Some(start) = fde.start else {
        // The linker gives up on a table in which an entry has no relocation.
        return Ok(fde.is_orphan.then(|| Splice { range: fde.offset..fde.instructions.end, bytes: Vec::new() }));
    };
    let map = &maps[&start.section];
    let (new_start, new_length) = map.range(start.offset, fde.length);
    let header = fde.instructions.start - fde.offset;
    let entry = fde.entry(&object[id].data, start);
    let bytes =
        mover.move_rows(&entry, map).with_context(|| format!("the unwind table of {}", object.describe(start)))?;
    ensure!(
        object[id].relocations_in(fde.instructions.start as u64, fde.instructions.end as u64).is_empty(),
        "the unwind table of {} has a relocation among its rules",
        object.describe(start)
    );

    let symbol = object.section_symbol(start.section);
    let section = &mut object[id];
    let first = section.relocations.partition_point(|it| it.offset < fde.offset as u64 + 8);
    section.relocations[first] = Relocation { symbol, addend: new_start.0.into(), ..section.relocations[first] };
    let data = section.data.to_mut();
    data[fde.offset..][..4].copy_from_slice(&((header + bytes.len() - 4) as u32).to_le_bytes());
    let size = fde.address_size;
    data[fde.offset + 8 + size..][..size].copy_from_slice(&u64::from(new_length).to_le_bytes()[..size]);
    Ok(Some(Splice { range: fde.instructions.clone(), bytes }))
}

/// Code built with `-fno-pic` has 32-bit absolute pointers here. Relative ones take the same room.
fn make_encoding_relative(encoding: &mut u8) {
    let old = DwEhPe(*encoding);
    if !old.is_absent() && old.application() == gimli::DW_EH_PE_absptr && pointer_size(old).is_ok_and(|size| size == 4)
    {
        *encoding = *encoding & gimli::DW_EH_PE_indirect.0 | gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0;
    }
}

fn make_relocations_relative(relocations: &mut [Relocation]) {
    for relocation in relocations.iter_mut().filter(|it| matches!(it.r_type, elf::R_X86_64_32 | elf::R_X86_64_32S)) {
        relocation.r_type = elf::R_X86_64_PC32;
    }
}

fn push_signed(bytes: &mut Vec<u8>, value: i64) {
    gimli::leb128::write::signed(bytes, value).expect("a vector takes any write");
}

pub fn push_unsigned(bytes: &mut Vec<u8>, value: u64) {
    gimli::leb128::write::unsigned(bytes, value).expect("a vector takes any write");
}
