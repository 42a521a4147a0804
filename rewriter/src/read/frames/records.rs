//! Finds the fields of `.eh_frame`'s records, as the Linux Standard Base lays them out.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::{DwEhPe, LittleEndian, Reader};

use super::rules::Entry;
use super::{Bytes, pointer_size};
use crate::elf::{Object, Place, SectionId};

#[derive(Default)]
pub struct Records {
    pub fdes: Vec<Fde>,
    /// The offset of each byte that gives a pointer's encoding.
    pub encodings: Vec<usize>,
    /// A zero length ends the table, so nothing can be added.
    pub is_terminated: bool,
    /// The offsets of the terminators that have records after them, as where BOLT has joined two tables.
    pub early_terminators: Vec<usize>,
}

pub struct Fde {
    pub offset: usize,
    pub cie: usize,
    /// `ld -r` dropped its code.
    pub is_orphan: bool,
    pub start: Option<Place>,
    pub length: u64,
    pub address_size: usize,
    pub exception_table: Option<Place>,
    /// Its CIE's instructions.
    pub initial: Range<usize>,
    pub instructions: Range<usize>,
    /// These start a byte early, and so not at an instruction.
    pub is_signal_frame: bool,
}

#[derive(Default)]
struct Cie {
    instructions: Range<usize>,
    address_size: usize,
    has_augmentation: bool,
    has_exception_table: bool,
    is_signal_frame: bool,
}

impl Fde {
    pub fn entry<'a>(&self, section: &'a [u8], start: Place) -> Entry<'a> {
        let [initial, instructions] = [&self.initial, &self.instructions].map(|range| &section[range.clone()]);
        let header_size = self.instructions.start - self.offset;
        Entry { start: start.offset, length: self.length, initial, instructions, header_size }
    }
}

impl Records {
    pub fn read(object: &Object, id: SectionId) -> Result<Self> {
        let whole = Bytes::new(&object[id].data, LittleEndian);
        let pointer_at = |offset: usize| {
            let relocation = object[id].relocation_at(offset as u64)?;
            object.place(relocation.symbol, relocation.addend)
        };
        let mut records = Self::default();
        let mut cies: HashMap<usize, Cie> = HashMap::new();
        let (mut rest, mut terminators) = (whole, Vec::new());
        while !rest.is_empty() {
            let offset = rest.offset_from(whole);
            let length = rest.read_u32()?;
            if length == 0 {
                terminators.push(offset);
                continue;
            }
            records.early_terminators.append(&mut terminators);
            let mut record = rest.split(length as usize)?;
            let cie_distance = record.read_u32()? as usize;
            if cie_distance == 0 {
                cies.insert(offset, records.read_cie(record, whole)?);
                continue;
            }
            let cie_offset = (offset + 4).wrapping_sub(cie_distance);
            let cie = cies.get(&cie_offset).context("an entry has no CIE")?;
            record.skip(cie.address_size)?;
            let length = record.read_address(cie.address_size as u8)?;
            let mut exception_table = None;
            if cie.has_augmentation {
                let size = record.read_uleb128()?;
                let augmentation = record.split(size as usize)?;
                exception_table = pointer_at(augmentation.offset_from(whole)).filter(|_| cie.has_exception_table);
            }
            records.fdes.push(Fde {
                offset,
                cie: cie_offset,
                is_orphan: object[id].relocation_at(offset as u64 + 8).is_none(),
                start: pointer_at(offset + 8).filter(|start| object[start.section].is_code()),
                length,
                address_size: cie.address_size,
                exception_table,
                initial: cie.instructions.clone(),
                instructions: record.offset_from(whole)..rest.offset_from(whole),
                is_signal_frame: cie.is_signal_frame,
            });
        }
        records.is_terminated = !terminators.is_empty();
        Ok(records)
    }

    fn read_cie(&mut self, mut record: Bytes, whole: Bytes) -> Result<Cie> {
        let version = record.read_u8()?;
        ensure!(matches!(version, 1 | 3), "CIE version {version}");
        let letters = record.read_null_terminated_slice()?.slice();
        ensure!(record.read_uleb128()? == 1, "a code alignment factor that is not 1");
        record.read_sleb128()?;
        // The return address's column: one byte, which is also how a small ULEB128 reads.
        record.read_uleb128()?;

        let end = record.offset_from(whole) + record.len();
        let mut cie = Cie { address_size: 8, instructions: record.offset_from(whole)..end, ..Cie::default() };
        for (index, &letter) in letters.iter().enumerate() {
            match letter {
                b'z' if index == 0 => {
                    cie.has_augmentation = true;
                    let size = record.read_uleb128()?;
                    let augmentation = record.split(size as usize)?;
                    cie.instructions.start = record.offset_from(whole);
                    record = augmentation;
                }
                b'S' => cie.is_signal_frame = true,
                b'L' | b'P' | b'R' if cie.has_augmentation => {
                    self.encodings.push(record.offset_from(whole));
                    let encoding = DwEhPe(record.read_u8()?);
                    match letter {
                        b'L' => cie.has_exception_table = !encoding.is_absent(),
                        b'P' => record.skip(pointer_size(encoding)?)?,
                        _ => cie.address_size = pointer_size(encoding)?,
                    }
                }
                _ => bail!("CIE augmentation {}", letters.escape_ascii()),
            }
        }
        Ok(cie)
    }
}
