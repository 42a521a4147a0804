//! Line programs. Each opcode that advances the address is written again, and the others are copied.

use anyhow::{Result, ensure};
use gimli::{DwLne, DwLns, Reader};

use super::code::CodeAddress;
use super::cursor::{ADDRESS_SIZE, Cursor, Record};
use super::editor::Editor;
use crate::elf::Splice;
use crate::write::unwind::push_unsigned;

struct Header<'a> {
    line_range: u8,
    opcode_base: u8,
    /// Of the standard opcodes, from 1 up.
    operand_counts: &'a [u8],
}

enum Opcode {
    /// Adds a row. The number is the special opcode that does the same with no advance.
    Special(u64, u8),
    Advance(u64),
    /// Unlike the others, this does not start a new series of location views.
    FixedAdvance(u64),
    Other,
}

pub fn follow(editor: &mut Editor, record: Record) -> Result<()> {
    editor.keep_length(&record)?;
    let mut program = record.body;
    let header = Header::read(&mut program, record.offset_size())?;
    let mut address = None;
    while !program.is_empty() {
        if let Some(address) = address.take() {
            let start = program.offset();
            let bytes = header.move_run(&mut program, address)?;
            editor.replace(program.section, Splice { range: start..program.offset(), bytes })?;
        } else if let Some((opcode, mut operand)) = run_boundary(&mut program)? {
            if opcode == gimli::DW_LNE_set_address {
                ensure!(operand.len() == usize::from(ADDRESS_SIZE), "its addresses are not of 64 bits");
                address = editor.address(operand.address()?);
            }
        } else {
            header.read_opcode(&mut program)?;
        }
    }
    Ok(())
}

/// Reads the next opcode if it gives the address a new value.
fn run_boundary<'a>(program: &mut Cursor<'a>) -> Result<Option<(DwLne, Cursor<'a>)>> {
    let mut rest = *program;
    if rest.read_u8()? != 0 {
        return Ok(None);
    }
    let size = rest.read_uleb128()?;
    let mut operand = rest.take(size)?;
    let opcode = operand.read_u8().map(DwLne);
    let Ok(opcode @ (gimli::DW_LNE_set_address | gimli::DW_LNE_end_sequence)) = opcode else { return Ok(None) };
    *program = rest;
    Ok(Some((opcode, operand)))
}

impl<'a> Header<'a> {
    fn read(program: &mut Cursor<'a>, offset_size: u8) -> Result<Self> {
        let version = program.read_u16()?;
        ensure!((2..=5).contains(&version), "unsupported version {version}");
        if version == 5 {
            program.expect_flat_addresses()?;
        }
        let size = program.fixed(offset_size)?.value;
        let mut header = program.take(size)?;
        ensure!(header.read_u8()? == 1, "a minimum instruction length that is not 1");
        ensure!(version < 4 || header.read_u8()? <= 1, "several operations to an instruction");
        // default_is_stmt and line_base
        header.skip(2)?;
        let (line_range, opcode_base) = (header.read_u8()?, header.read_u8()?);
        ensure!(line_range > 0, "a line range of zero");
        ensure!(opcode_base > gimli::DW_LNS_advance_pc.0, "an opcode base of {opcode_base} leaves no long advance");
        let operand_counts = header.take((opcode_base - 1).into())?.slice();
        Ok(Self { line_range, opcode_base, operand_counts })
    }

    /// Returns new opcodes for those up to the next boundary.
    fn move_run(&self, program: &mut Cursor, mut address: CodeAddress) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut position = address.moved().0;
        let mut advance = |distance| {
            address = address.plus(distance);
            let before = position;
            position = position.max(address.moved().0);
            u64::from(position - before)
        };
        while !program.is_empty() && run_boundary(&mut { *program })?.is_none() {
            let before = program.slice();
            match self.read_opcode(program)? {
                Opcode::Special(distance, opcode) => self.push_row(&mut bytes, advance(distance), opcode),
                Opcode::Advance(distance) => push_advance(&mut bytes, advance(distance)),
                Opcode::FixedAdvance(distance) => {
                    let distance = advance(distance);
                    let fixed = distance.min(u16::MAX.into());
                    push_advance(&mut bytes, distance - fixed);
                    bytes.push(gimli::DW_LNS_fixed_advance_pc.0);
                    bytes.extend((fixed as u16).to_le_bytes());
                }
                Opcode::Other => bytes.extend_from_slice(&before[..before.len() - program.len()]),
            }
        }
        Ok(bytes)
    }

    fn read_opcode(&self, program: &mut Cursor) -> Result<Opcode> {
        let opcode = program.read_u8()?;
        if let Some(special) = opcode.checked_sub(self.opcode_base) {
            return Ok(Opcode::Special(
                (special / self.line_range).into(),
                special % self.line_range + self.opcode_base,
            ));
        }
        Ok(match DwLns(opcode) {
            DwLns(0) => {
                let size = program.read_uleb128()?;
                program.take(size)?;
                Opcode::Other
            }
            gimli::DW_LNS_advance_pc => Opcode::Advance(program.read_uleb128()?),
            gimli::DW_LNS_const_add_pc => Opcode::Advance(((u8::MAX - self.opcode_base) / self.line_range).into()),
            gimli::DW_LNS_fixed_advance_pc => Opcode::FixedAdvance(program.read_u16()?.into()),
            _ => {
                for _ in 0..self.operand_counts[usize::from(opcode) - 1] {
                    program.skip_leb128()?;
                }
                Opcode::Other
            }
        })
    }

    fn push_row(&self, bytes: &mut Vec<u8>, distance: u64, opcode: u8) {
        match u8::try_from(distance * u64::from(self.line_range) + u64::from(opcode)) {
            Ok(special) => bytes.push(special),
            Err(_) => {
                push_advance(bytes, distance);
                bytes.push(opcode);
            }
        }
    }
}

fn push_advance(bytes: &mut Vec<u8>, distance: u64) {
    if distance != 0 {
        bytes.push(gimli::DW_LNS_advance_pc.0);
        push_unsigned(bytes, distance);
    }
}
