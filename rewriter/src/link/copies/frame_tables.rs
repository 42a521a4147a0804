//! Unwind entries and exception tables for the copies. Each instruction gets the rules, and the landing pad, of the
//! original that it stands for.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::write::{Address, CommonInformationEntry, EndianVec, FrameDescriptionEntry, FrameTable};
use gimli::{BaseAddresses, CieOrFde, DwEhPe, EhFrame, LittleEndian, UnwindSection, X86_64};

use super::emit::{Copies, Fragment};
use super::frames::{ENCODING, RELATIVE, Row};
use super::functions::Functions;
use crate::link::image::Image;
use crate::read::frames::exceptions::Header;
use crate::write::unwind::push_unsigned;

/// In `.eh_frame_hdr`, after its format, a pointer and a count.
const INDEX_START: u64 = 12;
pub const INDEX_ENTRY_SIZE: u32 = 8;

/// What is to go in the room that the linker leaves after the unwind entries, and before the exception tables.
pub struct Tables {
    frames_start: u64,
    pub frames: Vec<u8>,
    exception_tables_start: u64,
    pub exception_tables: Vec<u8>,
}

impl Tables {
    pub fn new(image: &Image, functions: &Functions, copies: &Copies) -> Result<Self> {
        let frames_start = end_of_entries(image)?;
        let exception_tables_start = image.section(".gcc_except_table").start;
        // The writer takes its own start for address zero.
        let pointer = |address: u64| Address::Constant(address.wrapping_sub(frames_start));
        let (mut table, mut exception_tables) = (FrameTable::default(), Vec::new());
        for fragment in &copies.fragments {
            let frame = &functions.all[fragment.function].frame;
            let mut common = CommonInformationEntry::new(ENCODING, 1, -8, X86_64::RA);
            common.fde_address_encoding = RELATIVE;
            common.personality = frame.personality.map(|(address, is_indirect)| {
                (DwEhPe(RELATIVE.0 | if is_indirect { gimli::DW_EH_PE_indirect.0 } else { 0 }), pointer(address))
            });
            let initial = Row::initial();
            common.add_instruction(initial.frame_address.clone());
            common.add_instruction(initial.registers[0].1.clone());

            let Range { start, end } = fragment.offsets;
            let mut entry = FrameDescriptionEntry::new(pointer(copies.start + u64::from(start)), end - start);
            if let Some((header, original)) = &frame.exception_table {
                let address = exception_tables_start + exception_tables.len() as u64;
                exception_tables.extend(call_sites(fragment, frame.code.start, header, *original, address));
                (common.lsda_encoding, entry.lsda) = (Some(RELATIVE), Some(pointer(address)));
            }
            let mut old = &initial;
            for &(offset, origin) in &fragment.origins {
                let row = frame.row_at(origin);
                if !std::ptr::eq(row, old) {
                    row.changes_since(old).into_iter().for_each(|change| entry.add_instruction(offset - start, change));
                }
                old = row;
            }
            let common = table.add_cie(common);
            table.add_fde(common, entry);
        }
        let mut frames = gimli::write::EhFrame(EndianVec::new(LittleEndian));
        table.write_eh_frame(&mut frames)?;
        Ok(Self { frames_start, frames: frames.0.into_vec(), exception_tables_start, exception_tables })
    }

    /// The new entries start where the zero that ended the old ones was, and the room's own zeros end them.
    pub fn install(self, image: &mut Image) -> Result<()> {
        if self.frames.is_empty() {
            return Ok(());
        }
        let place = image.section(".eh_frame_hdr");
        let old = image.read(place.clone())?;
        let words: Vec<i32> = old.as_chunks().0.iter().copied().map(i32::from_le_bytes).collect();
        let mut index = words[INDEX_START as usize / 4..].as_chunks::<2>().0[..words[2] as usize].to_vec();

        let section = EhFrame::new(&self.frames, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(self.frames_start);
        let mut entries = section.entries(&bases);
        while let Some(entry) = entries.next()? {
            let CieOrFde::Fde(entry) = entry else { continue };
            let entry = entry.parse(EhFrame::cie_from_offset)?;
            let addresses = [entry.initial_address(), self.frames_start + entry.offset() as u64];
            index.push(addresses.map(|address| address.wrapping_sub(place.start) as i32));
        }
        index.sort_unstable();
        let words = [index.len() as i32].into_iter().chain(index.into_iter().flatten());
        let bytes: Vec<u8> = words.flat_map(i32::to_le_bytes).collect();
        let frames_end = self.frames_start + self.frames.len() as u64;
        ensure!(
            place.start + INDEX_START - 4 + bytes.len() as u64 <= place.end
                && frames_end <= image.section(".eh_frame").end,
            "the linker left no room for more unwind entries"
        );
        image.write(place.start + INDEX_START - 4, bytes)?;
        image.write(self.frames_start, self.frames)?;
        image.write(self.exception_tables_start, self.exception_tables)
    }
}

fn end_of_entries(image: &Image) -> Result<u64> {
    let place = image.section(".eh_frame");
    let mut rest = image.read(place.clone())?;
    while let Some(length @ 1..) = rest.first_chunk().map(|word| u32::from_le_bytes(*word)) {
        rest = rest.get(4 + length as usize..).context("the module's unwind tables are cut short")?;
    }
    Ok(place.end - rest.len() as u64)
}

/// An exception table, to lie at `address`, with call sites of its own and the original's landing pads, actions and types.
///
/// Nothing gives the size of the last two, so they cannot be copied. But the actions start where the call sites are said
/// to end, and a search of the sites stops at the first that starts too late. So the sites claim all the bytes up to
/// the original's actions, and the last one starts after any code.
fn call_sites(fragment: &Fragment, function: u64, header: &Header, original: u64, address: u64) -> Vec<u8> {
    let actions = original + header.end as u64;
    let mut table = vec![RELATIVE.0];
    table.extend((function.wrapping_sub(address + 1) as u32).to_le_bytes());
    table.push(header.type_encoding);
    if !DwEhPe(header.type_encoding).is_absent() {
        push_distance(&mut table, address, actions + header.types_distance);
    }
    table.push(gimli::DW_EH_PE_uleb128.0);
    push_distance(&mut table, address, actions);

    let site_of = |origin: u64| {
        let offset = origin.wrapping_sub(function);
        let site = header.call_sites[..header.call_sites.partition_point(|site| site.start <= offset)].last()?;
        (offset - site.start < site.length).then_some([site.landing_pad, site.action])
    };
    for (Range { start, end }, site) in fragment.runs(site_of) {
        let Some([landing_pad, action]) = site else { continue };
        for value in [(start - fragment.offsets.start).into(), (end - start).into(), landing_pad, action] {
            push_unsigned(&mut table, value);
        }
    }
    [u32::MAX.into(), 0, 0, 0].into_iter().for_each(|value| push_unsigned(&mut table, value));
    table
}

/// The distance from the field's end, as a ULEB128 of five bytes whatever its value.
fn push_distance(table: &mut Vec<u8>, address: u64, to: u64) {
    let distance = to.wrapping_sub(address + table.len() as u64 + 5);
    table.extend((0..5).map(|group| (distance >> (7 * group)) as u8 & 0x7f | if group < 4 { 0x80 } else { 0 }));
}
