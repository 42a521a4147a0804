//! Fields whose values no relocation gives in a position-independent link. The linker puts in each its distance to
//! some place, and `sfi-link` makes the value from that. `docs/format.md` has the layout of their list.

use crate::elf::records::{self, Record};
use crate::elf::{Object, Place};

pub const SECTION: &str = ".sfi.late";

/// Each field has 32 bits.
pub const FIELD_SIZE: u64 = 4;

/// What a field is to hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Value {
    /// The place's offset in the domain.
    DomainOffset,
    /// What the place holds.
    Copy,
}

/// A row of fields.
pub struct LateFields<At> {
    pub start: At,
    pub count: u32,
    pub value: Value,
}

pub fn attach(object: &mut Object, rows: &[LateFields<Place>]) {
    let records = rows.iter().map(|row| Record { at: row.start, size: row.count, kind: row.value as u32 });
    records::attach(object, SECTION, records.collect());
}

/// The rows that a linked file lists, by address.
pub fn read(section: &[u8]) -> impl Iterator<Item = LateFields<u64>> {
    records::read(section).map(|Record { at, size, kind }| {
        let value = if kind == Value::Copy as u32 { Value::Copy } else { Value::DomainOffset };
        LateFields { start: at, count: size, value }
    })
}
