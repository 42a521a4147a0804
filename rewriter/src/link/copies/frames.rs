//! Unwind entries and exception tables for the copies. Each instruction gets the rules, and the landing pad, of the
//! original that it stands for.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::write::{
    Address, CallFrameInstruction, CommonInformationEntry, EndianVec, Expression, FrameDescriptionEntry, FrameTable,
};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DwEhPe, EhFrame, LittleEndian, Register, RegisterRule, UnwindContext,
    UnwindExpression, UnwindSection, UnwindTableRow, X86_64,
};
use iced_x86::{Code, Instruction};

use super::emit::{Copies, Fragment};
use super::functions::Functions;
use crate::link::image::Image;
use crate::unwind::exceptions::Header;
use crate::unwind::{Bytes, push_unsigned};

const RELATIVE: DwEhPe = DwEhPe(gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0);
const ENCODING: gimli::Encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };

/// How the linker starts `.eh_frame_hdr`: its version and three encodings. A pointer and a count follow, then the index.
const INDEX_FORMAT: [u8; 4] =
    [1, RELATIVE.0, gimli::DW_EH_PE_udata4.0, gimli::DW_EH_PE_datarel.0 | gimli::DW_EH_PE_sdata4.0];
const INDEX_START: u64 = 12;
pub const INDEX_ENTRY_SIZE: u32 = 8;

type Entry<'a> = gimli::FrameDescriptionEntry<Bytes<'a>>;

/// One unwind entry of the module.
pub struct Frame {
    pub code: Range<u64>,
    /// Its rules, and its exception table, can be made to describe a copy.
    pub is_movable: bool,
    /// Each with the address that it starts at.
    rows: Vec<(u64, Row)>,
    /// With whether it is the address of a pointer.
    personality: Option<(u64, bool)>,
    /// With the address that its offsets count from.
    exception_table: Option<(Header, u64)>,
}

#[derive(Clone)]
struct Row {
    frame_address: CallFrameInstruction,
    registers: Vec<(Register, CallFrameInstruction)>,
    argument_size: u32,
}

/// In order.
pub fn read(image: &Image) -> Result<Vec<Frame>> {
    let place = image.section(".eh_frame");
    let section = EhFrame::new(image.read(place.clone())?, LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(place.start);
    let index = image.section(".eh_frame_hdr");
    // Entries that need relocating lie among the data, where the linker script leaves no room for more.
    let is_extensible = image.read(index)?.starts_with(&INDEX_FORMAT) && place.start < image.code.start;
    let (mut frames, mut context) = (Vec::new(), UnwindContext::new());
    let mut entries = section.entries(&bases);
    while let Some(entry) = entries.next().context("the module's unwind tables")? {
        let CieOrFde::Fde(entry) = entry else { continue };
        let entry = entry.parse(EhFrame::cie_from_offset).context("the module's unwind tables")?;
        let rows = rows(&section, &bases, &mut context, &entry);
        let exception_table = entry.lsda().map(|pointer| exception_table(image, pointer.direct().ok()?));
        let is_understood = rows.is_some() && !matches!(exception_table, Some(None));
        frames.push(Frame {
            code: entry.initial_address()..entry.end_address(),
            is_movable: is_extensible && is_understood && !entry.is_signal_trampoline(),
            rows: rows.unwrap_or_default(),
            personality: entry.personality().map(|it| (it.pointer(), it.direct().is_err())),
            exception_table: exception_table.flatten(),
        });
    }
    frames.sort_by_key(|frame| frame.code.start);
    Ok(frames)
}

/// A copy's table must come before the original's, so only those after the room for them will do.
fn exception_table(image: &Image, address: u64) -> Option<(Header, u64)> {
    let first = image.section(".gcc_except_table").start;
    let bytes = image.file.data().get(image.file_offset(address).ok().filter(|_| first != 0 && address >= first)?..)?;
    Some((Header::read(bytes, 0).ok()?, address))
}

fn rows(
    section: &EhFrame<Bytes>,
    bases: &BaseAddresses,
    context: &mut UnwindContext<usize>,
    entry: &Entry,
) -> Option<Vec<(u64, Row)>> {
    let (mut table, mut rows) = (entry.rows(section, bases, context).ok()?, Vec::new());
    while let Some(row) = table.next_row().ok()? {
        rows.push((row.start_address(), Row::new(section, row)?));
    }
    Some(rows).filter(|rows| !rows.is_empty() && entry.cie().return_address_register() == X86_64::RA)
}

impl Row {
    /// What holds at a function's entry.
    fn initial() -> Self {
        let registers = vec![(X86_64::RA, CallFrameInstruction::Offset(X86_64::RA, -8))];
        Self { frame_address: CallFrameInstruction::Cfa(X86_64::RSP, 8), registers, argument_size: 0 }
    }

    /// None if it depends on where the code is, or could not be written again.
    fn new(section: &EhFrame<Bytes>, row: &UnwindTableRow<usize>) -> Option<Self> {
        let expression = |expression: &UnwindExpression<usize>| {
            let expression = expression.get(section).ok()?;
            let mut operations = expression.operations(ENCODING);
            while let Some(operation) = operations.next().ok()? {
                use gimli::Operation::{Address, Register, RegisterOffset};
                if let Register { register: X86_64::RA }
                | RegisterOffset { register: X86_64::RA, .. }
                | Address { .. } = operation
                {
                    return None;
                }
            }
            Some(Expression::raw(expression.0.to_vec()))
        };
        let words = |offset: i64| i32::try_from(offset).ok().filter(|offset| offset % 8 == 0);
        let frame_address = match row.cfa() {
            &CfaRule::RegisterAndOffset { register, offset } => {
                CallFrameInstruction::Cfa(register, if offset < 0 { words(offset)? } else { offset.try_into().ok()? })
            }
            CfaRule::Expression(it) => CallFrameInstruction::CfaExpression(expression(it)?),
        };
        let mut registers = Vec::new();
        for &(register, ref rule) in row.registers() {
            let instruction = match rule {
                RegisterRule::Undefined => CallFrameInstruction::Undefined(register),
                RegisterRule::SameValue => CallFrameInstruction::SameValue(register),
                RegisterRule::Offset(offset) => CallFrameInstruction::Offset(register, words(*offset)?),
                RegisterRule::ValOffset(offset) => CallFrameInstruction::ValOffset(register, words(*offset)?),
                RegisterRule::Register(other) => CallFrameInstruction::Register(register, *other),
                RegisterRule::Expression(it) => CallFrameInstruction::Expression(register, expression(it)?),
                RegisterRule::ValExpression(it) => CallFrameInstruction::ValExpression(register, expression(it)?),
                _ => return None,
            };
            registers.push((register, instruction));
        }
        if row.register(X86_64::RA).is_none() {
            registers.push((X86_64::RA, CallFrameInstruction::Undefined(X86_64::RA)));
        }
        Some(Self { frame_address, registers, argument_size: row.saved_args_size().try_into().ok()? })
    }

    fn changes_since(&self, old: &Self) -> Vec<CallFrameInstruction> {
        let mut changes = Vec::new();
        changes.extend((self.frame_address != old.frame_address).then(|| self.frame_address.clone()));
        changes.extend(self.registers.iter().filter(|rule| !old.registers.contains(rule)).map(|rule| rule.1.clone()));
        let gone = old.registers.iter().filter(|rule| self.registers.iter().all(|new| new.0 != rule.0));
        changes.extend(gone.map(|rule| CallFrameInstruction::Restore(rule.0)));
        changes.extend(
            (self.argument_size != old.argument_size).then_some(CallFrameInstruction::ArgsSize(self.argument_size)),
        );
        changes
    }
}

impl Frame {
    pub fn landing_pads(&self) -> impl Iterator<Item = u64> {
        let sites = self.exception_table.iter().flat_map(|(header, _)| &header.call_sites);
        sites.filter(|site| site.landing_pad != 0).map(|site| self.code.start.wrapping_add(site.landing_pad))
    }

    /// As a compiler would, with all 64 bits. A return guard loads 32.
    pub fn loads_return_address(&self, instruction: &Instruction) -> bool {
        if instruction.code() != Code::Mov_r64_rm64 || self.rows.is_empty() {
            return false;
        }
        let base = match instruction.memory_base().full_register() {
            iced_x86::Register::RSP => X86_64::RSP,
            iced_x86::Register::RBP => X86_64::RBP,
            _ => return false,
        };
        let frame_address = (instruction.memory_displacement32() as i32).wrapping_add(8);
        self.row_at(instruction.ip()).frame_address == CallFrameInstruction::Cfa(base, frame_address)
    }

    fn row_at(&self, address: u64) -> &Row {
        &self.rows[self.rows.partition_point(|&(start, _)| start <= address).max(1) - 1].1
    }
}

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
