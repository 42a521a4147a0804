//! Reads a debug section, and remembers where each number was.

use std::ops::{Deref, DerefMut, Range};

use anyhow::{Result, ensure};
use gimli::{LittleEndian, Reader};

use crate::elf::{Object, Place, SectionId};
use crate::read::frames::Bytes;

pub const ADDRESS_SIZE: u8 = 8;

/// A number in a section, with no relocation applied.
#[derive(Clone, Copy)]
pub struct Field {
    pub section: SectionId,
    pub offset: usize,
    pub size: u8,
    pub is_leb: bool,
    pub value: u64,
}

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub section: SectionId,
    whole: Bytes<'a>,
    rest: Bytes<'a>,
}

/// A unit, table or frame entry: anything that starts with its length.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub offset: usize,
    pub length: Field,
    pub body: Cursor<'a>,
}

impl Field {
    pub fn range(self) -> Range<usize> {
        self.offset..self.offset + usize::from(self.size)
    }

    /// The place that its relocation names.
    pub fn target(self, object: &Object) -> Option<Place> {
        let relocation = object[self.section].relocation_at(self.offset as u64)?;
        object.place(relocation.symbol, relocation.addend)
    }
}

impl Record<'_> {
    /// Four, or eight in 64-bit DWARF.
    pub fn offset_size(&self) -> u8 {
        self.length.size
    }
}

impl<'a> Cursor<'a> {
    pub fn new(object: &'a Object, section: SectionId) -> Self {
        let whole = Bytes::new(&object[section].data, LittleEndian);
        Self { section, whole, rest: whole }
    }

    pub fn at(object: &'a Object, place: Place) -> Result<Self> {
        let mut cursor = Self::new(object, place.section);
        cursor.skip(place.offset as usize)?;
        Ok(cursor)
    }

    pub fn offset(&self) -> usize {
        self.rest.offset_from(self.whole)
    }

    pub fn fixed(&mut self, size: u8) -> Result<Field> {
        let offset = self.offset();
        let value = self.read_uint(size.into())?;
        Ok(Field { section: self.section, offset, size, is_leb: false, value })
    }

    pub fn address(&mut self) -> Result<Field> {
        self.fixed(ADDRESS_SIZE)
    }

    pub fn leb(&mut self) -> Result<Field> {
        let offset = self.offset();
        let value = self.read_uleb128()?;
        Ok(Field { section: self.section, offset, size: (self.offset() - offset) as u8, is_leb: true, value })
    }

    pub fn take(&mut self, size: u64) -> Result<Self> {
        Ok(Self { rest: self.rest.split(size as usize)?, ..*self })
    }

    pub fn record(&mut self) -> Result<Record<'a>> {
        let offset = self.offset();
        let mut length = self.fixed(4)?;
        if length.value == u64::from(u32::MAX) {
            length = self.fixed(8)?;
        }
        Ok(Record { offset, length, body: self.take(length.value)? })
    }

    /// Reads a header's address size and segment selector size.
    pub fn expect_flat_addresses(&mut self) -> Result<()> {
        ensure!([self.read_u8()?, self.read_u8()?] == [ADDRESS_SIZE, 0], "its addresses are not of 64 bits");
        Ok(())
    }
}

impl<'a> Deref for Cursor<'a> {
    type Target = Bytes<'a>;
    fn deref(&self) -> &Self::Target {
        &self.rest
    }
}

impl DerefMut for Cursor<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.rest
    }
}
