//! Gathers the changes to the debug sections while they are read, and makes them afterwards.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use object::elf;

use super::code::CodeAddress;
use super::cursor::{Field, Record};
use crate::elf::{Object, Place, Relocation, SectionId, Splice, Spliced, SymbolId, text};
use crate::layout::{NewOffset, OffsetMaps};
use crate::write::unwind::push_unsigned;

/// A ULEB128 number of this many bytes holds any distance within a file.
const ROOMY_LEB: u8 = 5;

pub struct Editor<'a> {
    pub object: &'a Object<'a>,
    maps: &'a OffsetMaps,
    edits: Edits,
}

#[derive(Default)]
pub struct Edits(BTreeMap<SectionId, SectionEdits>);

#[derive(Default)]
struct SectionEdits {
    /// A copy of the section, once a number in it has changed.
    data: Option<Vec<u8>>,
    splices: Vec<Splice>,
    /// Fields that hold a distance within the section, each with the offset that it is measured from.
    spans: Vec<(Field, usize)>,
    /// By index, the relocations that are known to name an instruction.
    instructions: Vec<Option<NewOffset>>,
}

impl<'a> Editor<'a> {
    pub fn new(object: &'a Object<'a>, maps: &'a OffsetMaps) -> Self {
        Self { object, maps, edits: Edits::default() }
    }

    pub fn finish(self) -> Edits {
        self.edits
    }

    /// Moves the address in a field. There is none if `ld -r` dropped the code.
    pub fn address(&mut self, field: Field) -> Option<CodeAddress<'a>> {
        let (address, new) = self.claim(field)?;
        *new = Some(address.moved());
        Some(address)
    }

    /// Moves an address to the start of an instruction, as the unwind tables have it.
    pub fn instruction(&mut self, field: Field) -> Option<CodeAddress<'a>> {
        let (address, new) = self.claim(field)?;
        *new = Some(address.map.start(address.old));
        Some(address)
    }

    /// Moves an address that must stay just after its call, ahead of any padding. Distances are
    /// measured from [`Self::address`], so that wins if an entry of `.debug_addr` serves as both.
    pub fn return_address(&mut self, field: Field) {
        if let Some((address, new)) = self.claim(field) {
            new.get_or_insert(address.map.done(address.old));
        }
    }

    fn claim(&mut self, field: Field) -> Option<(CodeAddress<'a>, &mut Option<NewOffset>)> {
        let relocations = &self.object[field.section].relocations;
        let index = relocations.binary_search_by_key(&(field.offset as u64), |it| it.offset).ok()?;
        let place = self.object.place(relocations[index].symbol, relocations[index].addend)?;
        let address = CodeAddress::of(self.object, self.maps, place)?;
        let instructions = &mut self.section(field.section).instructions;
        instructions.resize(relocations.len(), None);
        Some((address, &mut instructions[index]))
    }

    /// Moves a length or an offset that is measured from `base`.
    pub fn distance(&mut self, base: Option<CodeAddress>, field: Field) -> Result<()> {
        base.map_or(Ok(()), |base| self.set(field, base.moved_distance(field.value)))
    }

    pub fn set(&mut self, field: Field, value: u64) -> Result<()> {
        self.expect_no_relocation(field.section, &field.range())?;
        if value == field.value {
            return Ok(());
        }
        if field.is_leb && !fits(field, value) {
            let mut bytes = Vec::new();
            push_unsigned(&mut bytes, value);
            return self.replace(field.section, Splice { range: field.range(), bytes });
        }
        let original = &self.object[field.section].data;
        write(self.section(field.section).data.get_or_insert_with(|| original.to_vec()), field, value)
    }

    pub fn replace(&mut self, section: SectionId, splice: Splice) -> Result<()> {
        self.expect_no_relocation(section, &splice.range)?;
        self.section(section).splices.push(splice);
        Ok(())
    }

    pub fn splice_count(&mut self, section: SectionId) -> usize {
        self.section(section).splices.len()
    }

    /// Keeps right a field that holds the distance from the offset `from` to another in its section.
    pub fn span(&mut self, mut field: Field, from: usize) -> Result<()> {
        if field.is_leb && field.size < ROOMY_LEB {
            self.replace(field.section, Splice { range: field.range(), bytes: vec![0; ROOMY_LEB.into()] })?;
            field.size = ROOMY_LEB;
        }
        self.section(field.section).spans.push((field, from));
        Ok(())
    }

    pub fn keep_length(&mut self, record: &Record) -> Result<()> {
        self.span(record.length, record.length.range().end)
    }

    fn expect_no_relocation(&self, section: SectionId, range: &Range<usize>) -> Result<()> {
        let relocations = self.object[section].relocations_in(range.start as u64, range.end as u64);
        ensure!(relocations.is_empty(), "a distance has a relocation");
        Ok(())
    }

    fn section(&mut self, id: SectionId) -> &mut SectionEdits {
        self.edits.0.entry(id).or_default()
    }
}

impl Edits {
    pub fn apply(self, object: &mut Object, maps: &OffsetMaps) -> Result<()> {
        self.retarget(object, maps);
        let mut spliced = Spliced::default();
        for (id, edits) in self.0 {
            if let Some(data) = edits.data {
                object[id].data = data.into();
            }
            if edits.splices.is_empty() {
                continue;
            }
            spliced.apply(object, id, edits.splices)?;
            let moved = |offset: u64| spliced.moved(id, offset as i64) as u64;
            for (field, from) in edits.spans {
                let distance = moved(field.value.wrapping_add(from as u64)).wrapping_sub(moved(from as u64));
                let field = Field { offset: moved(field.offset as u64) as usize, ..field };
                let section = &mut object[id];
                ensure!(field.range().end <= section.data.len(), "records overlap in {}", text(&section.name));
                write(section.data.to_mut(), field, distance)?;
            }
        }
        spliced.follow(object);
        Ok(())
    }

    fn retarget(&self, object: &mut Object, maps: &OffsetMaps) {
        let mut names = None;
        for id in object.section_ids() {
            if !object[id].is_debug() {
                continue;
            }
            let instructions = self.0.get(&id).map_or(&[][..], |edits| &edits.instructions);
            let mut relocations = std::mem::take(&mut object[id].relocations);
            for (index, relocation) in relocations.iter_mut().enumerate() {
                let Some(place) = object.place(relocation.symbol, relocation.addend) else { continue };
                let Some(address) = CodeAddress::of(object, maps, place) else { continue };
                let instruction = instructions.get(index).copied().flatten();
                let name = match instruction {
                    Some(_) => None,
                    None => names.get_or_insert_with(|| Names::in_code(object)).find(object, place),
                };
                let (symbol, addend) = name.unwrap_or_else(|| {
                    (object.section_symbol(place.section), instruction.unwrap_or_else(|| address.moved()).0.into())
                });
                *relocation = Relocation { symbol, addend, ..*relocation };
            }
            object[id].relocations = relocations;
        }
    }
}

/// An address in an expression is a variable's, or a pointer's value, so it must be the one that the
/// program sees. Symbols go there: to the original bytes where those are kept.
struct Names(BTreeMap<Place, SymbolId>);

impl Names {
    fn in_code(object: &Object) -> Self {
        let symbols = object.symbols.iter().zip((0..).map(SymbolId));
        let named = symbols.filter(|(it, _)| matches!(it.st_type, elf::STT_FUNC | elf::STT_OBJECT | elf::STT_NOTYPE));
        let placed = named.filter_map(|(symbol, id)| Some((symbol.place()?, id)));
        Self(placed.filter(|(place, _)| object[place.section].is_code()).collect())
    }

    fn find(&self, object: &Object, place: Place) -> Option<(SymbolId, i64)> {
        let (start, &id) = self.0.range(Place { offset: i64::MIN, ..place }..=place).next_back()?;
        let distance = place.offset.wrapping_sub(start.offset);
        let is_inside_variable = object[id].st_type == elf::STT_OBJECT && distance as u64 <= object[id].size;
        (distance == 0 || is_inside_variable).then_some((id, distance))
    }
}

fn fits(field: Field, value: u64) -> bool {
    value.unbounded_shr(u32::from(field.size) * if field.is_leb { 7 } else { 8 }) == 0
}

/// Fills the field, padding a ULEB128 number that has become shorter.
fn write(data: &mut [u8], field: Field, mut value: u64) -> Result<()> {
    ensure!(fits(field, value), "a distance has outgrown its {}-byte field", field.size);
    let bytes = &mut data[field.range()];
    let size = bytes.len();
    if field.is_leb {
        for byte in bytes.iter_mut() {
            *byte = value as u8 | 0x80;
            value >>= 7;
        }
        bytes[size - 1] &= 0x7f;
    } else {
        bytes.copy_from_slice(&value.to_le_bytes()[..size]);
    }
    Ok(())
}
