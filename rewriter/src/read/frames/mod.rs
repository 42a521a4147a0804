//! Reads `.eh_frame` and the exception tables, which show where functions and landing pads are.

pub mod exceptions;
pub mod records;
pub mod rules;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use gimli::{DwEhPe, EndianSlice, LittleEndian};

use crate::elf::{Object, Place, Section, SectionId};

use exceptions::ExceptionTable;
use records::Records;

pub type Bytes<'data> = EndianSlice<'data, LittleEndian>;

pub const SECTION: &[u8] = b".eh_frame";

pub fn is_eh_frame(section: &Section) -> bool {
    *section.name == *SECTION
}

pub struct Frames {
    pub sections: Vec<(SectionId, Records)>,
    pub tables: Vec<ExceptionTable>,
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
}

pub fn pointer_size(encoding: DwEhPe) -> Result<usize> {
    match encoding.format() {
        gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => Ok(4),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => Ok(8),
        _ => anyhow::bail!("pointer encoding {:#x}", encoding.0),
    }
}
