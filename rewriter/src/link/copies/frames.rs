//! The unwind entries and exception tables of a linked module.

use std::ops::Range;

use anyhow::{Context, Result};
use gimli::write::{CallFrameInstruction, Expression};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DwEhPe, EhFrame, LittleEndian, Register, RegisterRule, UnwindContext,
    UnwindExpression, UnwindSection, UnwindTableRow, X86_64,
};
use iced_x86::{Code, Instruction};

use crate::link::image::Image;
use crate::read::frames::Bytes;
use crate::read::frames::exceptions::Header;

pub const RELATIVE: DwEhPe = DwEhPe(gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0);
pub const ENCODING: gimli::Encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };

/// How the linker starts `.eh_frame_hdr`: its version and three encodings. A pointer and a count follow, then the index.
const INDEX_FORMAT: [u8; 4] =
    [1, RELATIVE.0, gimli::DW_EH_PE_udata4.0, gimli::DW_EH_PE_datarel.0 | gimli::DW_EH_PE_sdata4.0];

type Entry<'a> = gimli::FrameDescriptionEntry<Bytes<'a>>;

/// One unwind entry of the module.
pub struct Frame {
    pub code: Range<u64>,
    /// Its rules, and its exception table, can be made to describe a copy.
    pub is_movable: bool,
    /// Each with the address that it starts at.
    rows: Vec<(u64, Row)>,
    /// With whether it is the address of a pointer.
    pub personality: Option<(u64, bool)>,
    /// With the address that its offsets count from.
    pub exception_table: Option<(Header, u64)>,
}

#[derive(Clone)]
pub struct Row {
    pub frame_address: CallFrameInstruction,
    pub registers: Vec<(Register, CallFrameInstruction)>,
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
    pub fn initial() -> Self {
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

    pub fn changes_since(&self, old: &Self) -> Vec<CallFrameInstruction> {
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

    pub fn row_at(&self, address: u64) -> &Row {
        &self.rows[self.rows.partition_point(|&(start, _)| start <= address).max(1) - 1].1
    }
}
