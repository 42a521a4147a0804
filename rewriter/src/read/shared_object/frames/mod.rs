//! Gives linked unwind and exception tables their relocations back, in sections of their own.

mod exceptions;

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::{BaseAddresses, DwEhPe, EhFrameHdr, EndianSlice, LittleEndian, Reader};
use object::read::elf::SectionHeader;
use object::{LittleEndian as LE, U32, elf};

use super::file::SharedObject;
use crate::elf::image::Image;
use crate::elf::{Object, Place, Relocation, Section, Symbol};
use crate::limits::Budget;

type Bytes<'data> = EndianSlice<'data, LittleEndian>;

/// A field that holds an address.
#[derive(Clone, Copy)]
struct Pointer {
    /// From the start of its table.
    offset: u64,
    r_type: elf::RelocationType,
    /// Zero for none.
    target: u64,
}

#[derive(Clone, Copy)]
struct Cie {
    has_augmentation: bool,
    addresses: DwEhPe,
    exception_tables: DwEhPe,
}

struct Fde {
    start: Pointer,
    length: u64,
    exception_table: Option<Pointer>,
}

#[derive(Default)]
pub struct LinkedFrames<'data> {
    pub addresses: Range<u64>,
    bytes: &'data [u8],
    personalities: Vec<Pointer>,
    fdes: Vec<Fde>,
}

/// Bytes of the image, with their address.
#[derive(Clone, Copy)]
struct Table<'data> {
    address: u64,
    whole: Bytes<'data>,
}

impl<'data> LinkedFrames<'data> {
    pub fn read(file: &SharedObject<'data>) -> Result<Self> {
        let Some(addresses) = locate(file)? else { return Ok(Self::default()) };
        let bytes = file.slice(addresses.start, addresses.end.saturating_sub(addresses.start) as usize)?;
        let table = Table { address: addresses.start, whole: Bytes::new(bytes, LittleEndian) };
        let mut frames = Self { addresses, ..Self::default() };
        let mut cies = HashMap::new();
        let mut rest = table.whole;
        while !rest.is_empty() {
            let offset = rest.offset_from(table.whole);
            let length = rest.read_u32()?;
            // Those that come after a terminator are still in the index.
            if length == 0 {
                continue;
            }
            let mut record = rest.split(length as usize)?;
            match record.read_u32()? as usize {
                0 => drop(cies.insert(offset, frames.read_cie(table, record)?)),
                distance => {
                    let cie = cies.get(&(offset + 4).wrapping_sub(distance)).context("an entry has no CIE")?;
                    frames.fdes.push(read_fde(table, record, cie)?);
                }
            }
            // A terminator at the end would hide the tables of later objects.
            frames.bytes = &bytes[..rest.offset_from(table.whole)];
        }
        Ok(frames)
    }

    fn read_cie(&mut self, table: Table, mut record: Bytes) -> Result<Cie> {
        record.read_u8()?;
        let letters = record.read_null_terminated_slice()?.slice();
        record.read_uleb128()?;
        record.read_sleb128()?;
        record.read_uleb128()?;
        let mut cie =
            Cie { has_augmentation: false, addresses: gimli::DW_EH_PE_absptr, exception_tables: gimli::DW_EH_PE_omit };
        for letter in letters {
            match letter {
                b'z' => cie.has_augmentation = record.read_uleb128().map(|_| true)?,
                b'L' => cie.exception_tables = DwEhPe(record.read_u8()?),
                b'R' => cie.addresses = DwEhPe(record.read_u8()?),
                b'P' => {
                    let encoding = DwEhPe(record.read_u8()?);
                    self.personalities.push(table.pointer(&mut record, encoding)?);
                }
                _ => {}
            }
        }
        Ok(cie)
    }

    pub fn extents(&self) -> impl Iterator<Item = Range<u64>> {
        self.fdes.iter().map(|fde| fde.start.target..fde.start.target.saturating_add(fde.length))
    }

    pub fn attach(&self, file: &SharedObject, image: &Image, object: &mut Object) -> Result<()> {
        let relocation = |pointer: Pointer, base: u64| {
            let (symbol, addend) = image.name(pointer.target);
            Relocation { offset: base + pointer.offset, r_type: pointer.r_type, symbol, addend }
        };
        let tables = object.add_section(Section::new(b".gcc_except_table", elf::SHF_ALLOC, Vec::new()));
        let tables_symbol = object.section_symbol(tables);
        let mut frames =
            Section { sh_addralign: 8, ..Section::new(b".eh_frame", elf::SHF_ALLOC, with_plain_plt_rule(self.bytes)) };
        for &pointer in &self.personalities {
            // GNU ld merges CIEs whose personalities differ only in the addend, so each needs a symbol.
            let Place { section, offset } = image.place(pointer.target);
            let label = Symbol {
                name: b".Lpersonality".into(),
                section: Some(section),
                value: offset as u64,
                ..Symbol::default()
            };
            frames.relocations.push(Relocation {
                symbol: object.add_symbol(label),
                addend: 0,
                ..relocation(pointer, 0)
            });
        }

        let mut budget = Budget::for_expansion(file.bytes.len());
        // An entry that gets no relocation is dropped later.
        for fde in self.fdes.iter().filter(|fde| fde.length != 0 && image.piece_at(fde.start.target).is_some()) {
            frames.relocations.push(relocation(fde.start, 0));
            let Some(pointer) = fde.exception_table.filter(|it| it.target != 0) else { continue };
            let (bytes, types) = exceptions::read(file, pointer.target)
                .with_context(|| format!("the exception table of the function at {:#x}", fde.start.target))?;
            budget.spend(bytes.len() as u64)?;
            let section = &mut object[tables];
            let start = section.data.len() as u64;
            section.data.to_mut().extend(bytes);
            section.relocations.extend(types.into_iter().map(|it| relocation(it, start)));
            frames.relocations.push(Relocation {
                symbol: tables_symbol,
                addend: start as i64,
                ..relocation(pointer, 0)
            });
        }
        frames.relocations.sort_by_key(|it| it.offset);
        object.add_section(frames);
        Ok(())
    }
}

/// GNU ld finds a PLT entry's frame from the low bits of `%rip`, which rewriting changes. Nothing is bound lazily, so
/// only an entry's first jump ever runs, with the return address on top of the stack.
fn with_plain_plt_rule(frames: &[u8]) -> Vec<u8> {
    /// `DW_CFA_def_cfa_expression`, its length, and `%rsp + 8 + ((%rip & 15) ...`.
    const FROM_RIP: [u8; 8] = [0x0f, 11, 0x77, 8, 0x80, 0, 0x3f, 0x1a];
    /// `DW_CFA_def_cfa %rsp, 8`, and `DW_CFA_nop` up to the same length.
    const PLAIN: [u8; 13] = [0x0c, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let mut bytes = frames.to_vec();
    for start in memchr::memmem::find_iter(frames, &FROM_RIP) {
        bytes[start..].first_chunk_mut().into_iter().for_each(|rule| *rule = PLAIN);
    }
    bytes
}

/// The index says where `.eh_frame` starts, and which entry is its last.
fn locate(file: &SharedObject) -> Result<Option<Range<u64>>> {
    let named = file
        .sections()
        .section_by_name(LE, b".eh_frame")
        .map(|(_, it)| it.sh_addr(LE)..it.sh_addr(LE).saturating_add(it.sh_size(LE)));
    let Some(index) = &file.unwind_index else { return Ok(named.filter(|it| !it.is_empty())) };
    let bases = BaseAddresses::default().set_eh_frame_hdr(index.addresses.start);
    let index = EhFrameHdr::new(index.bytes, LittleEndian).parse(&bases, 8)?;
    let start = index.eh_frame_ptr().direct()?;
    let mut last = None;
    if let Some(table) = index.table() {
        let mut entries = table.iter(&bases);
        while let Some((_, entry)) = entries.next()? {
            last = last.max(Some(entry.direct()?));
        }
    }
    let Some(last) = last else { return Ok(named.filter(|it| it.start == start && !it.is_empty())) };
    let length = file.read::<U32<LE>>(last)?.get(LE);
    Ok(Some(start..last + 4 + u64::from(length)))
}

fn read_fde(table: Table, mut record: Bytes, cie: &Cie) -> Result<Fde> {
    let start = table.pointer(&mut record, cie.addresses)?;
    let length = record.read_address(field_size(cie.addresses)?)?;
    let mut exception_table = None;
    if cie.has_augmentation && record.read_uleb128()? != 0 && !cie.exception_tables.is_absent() {
        exception_table = Some(table.pointer(&mut record, cie.exception_tables)?);
    }
    Ok(Fde { start, length, exception_table })
}

impl<'data> Table<'data> {
    fn at(self, offset: usize) -> Result<Bytes<'data>> {
        let mut rest = self.whole;
        rest.skip(offset)?;
        Ok(rest)
    }

    fn pointer(self, field: &mut Bytes, encoding: DwEhPe) -> Result<Pointer> {
        ensure!(encoding.application() == gimli::DW_EH_PE_pcrel, "pointer encoding {:#x}", encoding.0);
        let offset = field.offset_from(self.whole) as u64;
        let (r_type, distance) = match field_size(encoding)? {
            4 => (elf::R_X86_64_PC32, field.read_i32()?.into()),
            _ => (elf::R_X86_64_PC64, field.read_i64()?),
        };
        let target = if distance == 0 { 0 } else { (self.address + offset).wrapping_add_signed(distance) };
        Ok(Pointer { offset, r_type, target })
    }
}

fn field_size(encoding: DwEhPe) -> Result<u8> {
    match encoding.format() {
        gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => Ok(4),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => Ok(8),
        _ => bail!("pointer encoding {:#x}", encoding.0),
    }
}
