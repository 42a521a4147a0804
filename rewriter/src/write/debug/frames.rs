//! `.debug_frame`, which takes the place of `.eh_frame` under `-fno-asynchronous-unwind-tables`.

use anyhow::{Context, Result, ensure};
use gimli::Reader;

use super::cursor::{Cursor, Record};
use super::editor::Editor;
use crate::elf::Splice;
use crate::read::frames::rules::Entry;
use crate::write::unwind::Mover;

pub fn follow(editor: &mut Editor, mover: &mut Mover, record: Record) -> Result<()> {
    let mut body = record.body;
    let cie_pointer = body.fixed(record.offset_size())?;
    if cie_pointer.value.count_ones() == u32::from(cie_pointer.size) * 8 {
        return Ok(());
    }
    let Some(start) = editor.instruction(body.address()?) else { return Ok(()) };
    let length = body.address()?;
    editor.set(length, start.map.range(start.old, length.value).1.into())?;
    editor.keep_length(&record)?;

    let cie = cie_pointer.target(editor.object).filter(|cie| cie.section == body.section);
    let cie = cie.context("an entry has no CIE")?;
    let initial = initial_instructions(Cursor::at(editor.object, cie)?.record()?)?;
    let header_size = body.offset() - record.offset;
    let entry = Entry { start: start.old, length: length.value, initial, instructions: body.slice(), header_size };
    let bytes = mover.move_rows(&entry, start.map)?;
    editor.replace(body.section, Splice { range: body.offset()..body.offset() + body.len(), bytes })
}

fn initial_instructions(record: Record<'_>) -> Result<&[u8]> {
    let mut cie = record.body;
    cie.fixed(record.offset_size())?;
    let version = cie.read_u8()?;
    ensure!(matches!(version, 1 | 3 | 4), "CIE version {version}");
    let letters = cie.read_null_terminated_slice()?.slice();
    ensure!(matches!(letters, b"" | b"S"), "a CIE has an unsupported augmentation");
    if version == 4 {
        cie.expect_flat_addresses()?;
    }
    ensure!(cie.read_uleb128()? == 1, "a code alignment factor that is not 1");
    // The data alignment factor, and the return address's column.
    cie.read_sleb128()?;
    cie.read_uleb128()?;
    Ok(cie.slice())
}
