//! `.debug_frame`, which takes the place of `.eh_frame` under `-fno-asynchronous-unwind-tables`.

use anyhow::{Result, ensure};
use gimli::Reader;

use super::cursor::{ADDRESS_SIZE, Cursor, Record};
use super::editor::Editor;
use crate::elf::Splice;
use crate::unwind::move_rows;

pub fn follow(editor: &mut Editor, record: Record) -> Result<()> {
    let mut body = record.body;
    let cie_pointer = body.fixed(record.offset_size())?;
    if cie_pointer.value.count_ones() == u32::from(cie_pointer.size) * 8 {
        return check_cie(body);
    }
    let Some(start) = editor.instruction(body.address()?) else { return Ok(()) };
    let length = body.address()?;
    editor.set(length, start.map.range(start.old, length.value).1.into())?;
    editor.keep_length(&record)?;

    let mut bytes = move_rows(body.slice(), start.old, length.value, start.map)?;
    let header = body.offset() - record.offset;
    bytes.resize((header + bytes.len()).next_multiple_of(ADDRESS_SIZE.into()) - header, gimli::DW_CFA_nop.0);
    editor.replace(body.section, Splice { range: body.offset()..body.offset() + body.len(), bytes })
}

fn check_cie(mut cie: Cursor) -> Result<()> {
    let version = cie.read_u8()?;
    ensure!(matches!(version, 1 | 3 | 4), "CIE version {version}");
    let letters = cie.read_null_terminated_slice()?.slice();
    ensure!(matches!(letters, b"" | b"S"), "a CIE has an unsupported augmentation");
    if version == 4 {
        cie.expect_flat_addresses()?;
    }
    ensure!(cie.read_uleb128()? == 1, "a code alignment factor that is not 1");
    Ok(())
}
