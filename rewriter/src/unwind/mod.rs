//! Reads `.eh_frame` and the exception tables, and makes them describe the new code.
//!
//! Both are edited in place, because only their code offsets change. Rules, expressions, actions and
//! type tables stay byte for byte, with their relocations.

mod cold;
pub mod exceptions;
mod records;
mod rows;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use gimli::{DwEhPe, EndianSlice, LittleEndian};
use object::elf;

use crate::elf::{Object, Place, Relocation, Section, SectionId, Splice, Spliced};
use crate::guard::ColdStub;
use crate::offsets::OffsetMaps;

use exceptions::ExceptionTable;
use records::{Fde, Records};
pub use rows::{Entry, Mover};

pub type Bytes<'data> = EndianSlice<'data, LittleEndian>;

const SECTION: &[u8] = b".eh_frame";

pub fn is_eh_frame(section: &Section) -> bool {
    *section.name == *SECTION
}

pub struct Frames {
    sections: Vec<(SectionId, Records)>,
    tables: Vec<ExceptionTable>,
}

impl Frames {
    pub fn read(object: &Object) -> Result<Self> {
        let mut frames = Self { sections: Vec::new(), tables: Vec::new() };
        let mut owners: BTreeMap<Place, Place> = BTreeMap::new();
        let mut table_sizes: BTreeMap<SectionId, usize> = BTreeMap::new();
        for id in object.section_ids().filter(|&id| is_eh_frame(&object[id])) {
            ensure!(!object[id].is_code(), "its .eh_frame is marked as code");
            let records = Records::read(object, id).context("damaged or unsupported .eh_frame")?;
            for fde in &records.fdes {
                let (Some(function), Some(place)) = (fde.start, fde.exception_table) else { continue };
                let context = || format!("the exception table of {}", object.describe(function));
                ensure!(owners.insert(place, function).is_none(), "{} is another function's too", context());
                let table = ExceptionTable::read(object, place, function).with_context(context)?;
                // Tables inside each other would take quadratic time and memory.
                let total = table_sizes.entry(place.section).or_default();
                *total += table.size();
                ensure!(*total <= object[place.section].data.len(), "{} overlaps another", context());
                frames.tables.push(table);
            }
            frames.sections.push((id, records));
        }
        Ok(frames)
    }

    pub fn starts(&self) -> impl Iterator<Item = Place> {
        self.sections
            .iter()
            .flat_map(|(_, records)| &records.fdes)
            .filter(|fde| !fde.is_signal_frame)
            .filter_map(|fde| fde.start)
    }

    /// The start and length of each piece of code that has an entry.
    pub fn extents(&self) -> impl Iterator<Item = (Place, u64)> {
        self.sections.iter().flat_map(|(_, records)| &records.fdes).filter_map(|fde| Some((fde.start?, fde.length)))
    }

    /// The ends of the entries that control cannot run on from: each ends with a frame on the stack, and the next starts with none.
    pub fn dead_ends(&self, object: &Object) -> BTreeSet<Place> {
        let fdes = self.sections.iter().flat_map(|(id, records)| records.fdes.iter().map(move |fde| (*id, fde)));
        let described = fdes.filter_map(|(id, fde)| {
            let start = fde.start?;
            Some((start, (fde.length, fde.entry(&object[id].data, start).is_frameless())))
        });
        let entries: BTreeMap<Place, (u64, Option<(bool, bool)>)> = described.collect();
        let ends = entries.iter().zip(entries.iter().skip(1)).filter_map(
            |((start, &(length, own)), (next, &(_, following)))| {
                let is_dead = start.section == next.section && !own?.1 && following?.0;
                is_dead.then(|| Place { offset: start.offset.saturating_add_unsigned(length), ..*start })
            },
        );
        ends.collect()
    }

    pub fn landing_pads(&self) -> impl Iterator<Item = Place> {
        self.tables.iter().flat_map(ExceptionTable::landing_pads)
    }

    pub fn rewrite(&self, object: &mut Object, maps: &OffsetMaps, cold: &[(SectionId, Vec<ColdStub>)]) -> Result<()> {
        let mut spliced = Spliced::default();
        let mut by_section: BTreeMap<SectionId, Vec<Splice>> = BTreeMap::new();
        for table in &self.tables {
            by_section.entry(table.place.section).or_default().push(table.rewrite(object, maps)?);
        }
        for (id, splices) in by_section {
            spliced.apply(object, id, splices)?;
        }
        let mut mover = Mover::new(maps);
        for (id, records) in &self.sections {
            let splices =
                records.fdes.iter().filter_map(|fde| rewrite_fde(object, *id, fde, maps, &mut mover).transpose());
            let splices = splices.collect::<Result<_>>()?;
            rewrite_section(object, *id, records, splices, &mut spliced)?;
        }
        spliced.follow(object);

        if !cold.is_empty() {
            let open = self.sections.iter().find(|(id, records)| !records.is_terminated && object[*id].group.is_none());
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
}

impl Fde {
    fn entry<'a>(&self, section: &'a [u8], start: Place) -> Entry<'a> {
        let [initial, instructions] = [&self.initial, &self.instructions].map(|range| &section[range.clone()]);
        let header_size = self.instructions.start - self.offset;
        Entry { start: start.offset, length: self.length, initial, instructions, header_size }
    }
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

fn pointer_size(encoding: DwEhPe) -> Result<usize> {
    match encoding.format() {
        gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => Ok(4),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => Ok(8),
        _ => anyhow::bail!("pointer encoding {:#x}", encoding.0),
    }
}

fn push_signed(bytes: &mut Vec<u8>, value: i64) {
    gimli::leb128::write::signed(bytes, value).expect("a vector takes any write");
}

pub fn push_unsigned(bytes: &mut Vec<u8>, value: u64) {
    gimli::leb128::write::unsigned(bytes, value).expect("a vector takes any write");
}
