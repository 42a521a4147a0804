//! Range lists and location lists, in the forms before and since DWARF 5, and `.debug_aranges`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use gimli::Reader;

use super::code::CodeAddress;
use super::cursor::{ADDRESS_SIZE, Cursor, Field, Record};
use super::editor::Editor;
use crate::elf::{Object, Place, Section, SectionId, text};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Ranges,
    Locations,
    RangePairs,
    LocationPairs,
}

/// What a unit's first entry says of the addresses in the rest, and in its lists.
#[derive(Clone, Copy, Default)]
pub struct Bases<'a> {
    /// Counts from 1.
    pub unit: u32,
    pub address: Option<CodeAddress<'a>>,
    pub address_table: Option<Place>,
}

/// For each byte of a section, the unit that has read an entry there. Lists share their tails.
#[derive(Default)]
pub struct Lists(BTreeMap<SectionId, Vec<u32>>);

impl Kind {
    pub fn of(section: &Section) -> Option<Self> {
        match &*section.name {
            _ if section.is_loaded() => None,
            b".debug_rnglists" => Some(Self::Ranges),
            b".debug_loclists" => Some(Self::Locations),
            b".debug_ranges" => Some(Self::RangePairs),
            b".debug_loc" => Some(Self::LocationPairs),
            _ => None,
        }
    }
}

impl Bases<'_> {
    pub fn indexed_address(&self, object: &Object, index: u64) -> Result<Field> {
        let table = self.address_table.filter(|table| object[table.section].is_debug());
        table_entry(object, table, index, ADDRESS_SIZE)
    }
}

pub fn table_entry(object: &Object, table: Option<Place>, index: u64, size: u8) -> Result<Field> {
    let mut entries = Cursor::at(object, table.context("an index has no table")?)?;
    entries.take(index.saturating_mul(size.into()))?;
    entries.fixed(size)
}

impl Lists {
    pub fn follow<'a>(&mut self, editor: &mut Editor<'a>, list: Place, mut bases: Bases<'a>) -> Result<()> {
        let section = &editor.object[list.section];
        let kind = Kind::of(section).context("a list is not in a section of lists")?;
        let readers = self.0.entry(list.section).or_insert_with(|| vec![0; section.data.len()]);
        let mut follow = || {
            let mut rest = Cursor::at(editor.object, list)?;
            loop {
                let reader = readers.get_mut(rest.offset()).context("a list has no end")?;
                if *reader != 0 {
                    ensure!(*reader == bases.unit, "two units share a list");
                    return Ok(());
                }
                *reader = bases.unit;
                let has_more = match kind {
                    Kind::Ranges | Kind::Locations => follow_entry(editor, &mut rest, kind, &mut bases)?,
                    Kind::RangePairs | Kind::LocationPairs => follow_pair(editor, &mut rest, kind, &mut bases)?,
                };
                if !has_more {
                    return Ok(());
                }
            }
        };
        follow().with_context(|| format!("{}+{:#x}", text(&section.name), list.offset))
    }
}

/// An entry of DWARF 2 to 4. Returns whether the list goes on.
fn follow_pair<'a>(editor: &mut Editor<'a>, rest: &mut Cursor, kind: Kind, bases: &mut Bases<'a>) -> Result<bool> {
    let (start, end) = (rest.address()?, rest.address()?);
    if start.value == u64::MAX {
        bases.address = editor.address(end);
        return Ok(true);
    }
    if !editor.object[rest.section].relocations_in(start.offset as u64, rest.offset() as u64).is_empty() {
        editor.address(start);
        editor.address(end);
    } else if (start.value, end.value) == (0, 0) {
        return Ok(false);
    } else if let Some(base) = bases.address {
        let moved = match [start, end].map(|field| base.moved_distance(field.value)) {
            // Its instructions have gone, but two zeros would end the list.
            [0, 0] => [1, 1],
            moved => moved,
        };
        editor.set(start, moved[0])?;
        editor.set(end, moved[1])?;
    }
    if kind == Kind::LocationPairs {
        let size = rest.read_u16()?;
        rest.skip(size.into())?;
    }
    Ok(true)
}

/// An entry of DWARF 5. Returns whether the list goes on.
#[expect(non_upper_case_globals, reason = "these are DWARF's own names")]
fn follow_entry<'a>(editor: &mut Editor<'a>, rest: &mut Cursor, kind: Kind, bases: &mut Bases<'a>) -> Result<bool> {
    use gimli::constants::*;
    let code = rest.read_u8()?;
    // Both kinds of list have the same entries, but from here on under other numbers.
    let entry = match DwRle(code) {
        _ if kind == Kind::Locations => DwLle(code),
        DW_RLE_base_address => DW_LLE_base_address,
        DW_RLE_start_end => DW_LLE_start_end,
        DW_RLE_start_length => DW_LLE_start_length,
        _ if code <= DW_RLE_offset_pair.0 => DwLle(code),
        _ => bail!("unsupported range entry {code:#x}"),
    };
    let is_indexed = matches!(entry, DW_LLE_base_addressx | DW_LLE_startx_endx | DW_LLE_startx_length);
    let tables = *bases;
    let address = |editor: &mut Editor<'a>, rest: &mut Cursor| -> Result<_> {
        let field =
            if is_indexed { tables.indexed_address(editor.object, rest.leb()?.value)? } else { rest.address()? };
        Ok(editor.address(field))
    };
    match entry {
        DW_LLE_end_of_list => return Ok(false),
        DW_LLE_base_address | DW_LLE_base_addressx => {
            bases.address = address(editor, rest)?;
            return Ok(true);
        }
        DW_LLE_GNU_view_pair => {
            rest.leb()?;
            rest.leb()?;
            return Ok(true);
        }
        DW_LLE_start_end | DW_LLE_startx_endx => {
            address(editor, rest)?;
            address(editor, rest)?;
        }
        DW_LLE_start_length | DW_LLE_startx_length => {
            let start = address(editor, rest)?;
            editor.distance(start, rest.leb()?)?;
        }
        DW_LLE_offset_pair => {
            editor.distance(bases.address, rest.leb()?)?;
            editor.distance(bases.address, rest.leb()?)?;
        }
        DW_LLE_default_location => {}
        _ => bail!("unsupported location entry {code:#x}"),
    }
    if kind == Kind::Locations {
        let size = rest.read_uleb128()?;
        rest.take(size)?;
    }
    Ok(true)
}

/// The header of a DWARF 5 table of lists, whose length and offsets change as its entries grow.
pub fn follow_table(editor: &mut Editor, record: Record) -> Result<()> {
    editor.keep_length(&record)?;
    let mut body = record.body;
    let version = body.read_u16()?;
    ensure!(version == 5, "unsupported version {version}");
    body.expect_flat_addresses()?;
    let count = body.read_u32()?;
    let table = body.offset();
    (0..count).try_for_each(|_| editor.span(body.fixed(record.offset_size())?, table))
}

pub fn follow_address_ranges(editor: &mut Editor, record: Record) -> Result<()> {
    const PAIR_SIZE: usize = 2 * ADDRESS_SIZE as usize;
    let mut body = record.body;
    // The version, and the unit's offset.
    body.skip(2 + usize::from(record.offset_size()))?;
    body.expect_flat_addresses()?;
    let header = body.offset() - record.offset;
    body.skip(header.next_multiple_of(PAIR_SIZE) - header)?;
    while !body.is_empty() {
        let start = editor.address(body.address()?);
        editor.distance(start, body.address()?)?;
    }
    Ok(())
}
