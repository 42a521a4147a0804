//! Gives the copies the source lines and inlined functions of their originals, in a compilation unit of their own.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Result;
use gimli::write::{AttributeValue, DwarfUnit, LineProgram, LineString};
use gimli::{Dwarf, LittleEndian, Unit};
use object::{Object as _, ObjectSection};

use super::emit::{Copies, Fragment};
use crate::elf::{Object, SectionId};
use crate::link::image::Image;
use crate::read::frames::Bytes;
use crate::write::debug::inlined::{self, InlinedCall, Named};
use crate::write::debug::new_unit::{self, ENCODING};

const UNIT_NAME: &[u8] = b"<sfi-copies>";

/// The rows of the module's line tables.
#[derive(Default)]
struct Lines<'a> {
    /// In order. Several may start at one address, and then only the last covers any code.
    rows: Vec<Row>,
    files: Vec<PathBuf>,
    /// In order, the callees that the rewriter has inlined.
    inlined: Vec<(Range<u64>, &'a [u8])>,
}

struct Row {
    start: u64,
    end: u64,
    file: usize,
    line: u64,
    is_statement: bool,
}

/// `code` is the section of the copies, and `names` has the symbol of each fragment.
pub fn describe(object: &mut Object, code: SectionId, image: &Image, copies: &Copies, names: &[Vec<u8>]) -> Result<()> {
    let lines = Lines::read(image);
    let text = |bytes: &[u8]| LineString::String(bytes.to_vec());
    let mut program = LineProgram::new(ENCODING, Default::default(), text(b"."), None, text(UNIT_NAME), None);
    let address = |offset: u32| new_unit::address(code, offset);
    for fragment in &copies.fragments {
        let start = fragment.offsets.start;
        let mut last = None;
        for &(offset, origin) in &fragment.origins {
            let rows = lines.at(origin);
            if last.replace(origin) == Some(origin) || rows.is_empty() {
                continue;
            }
            if !program.in_sequence() {
                program.begin_sequence(Some(address(start)));
            }
            for row in rows {
                let file = program.add_file(
                    text(lines.files[row.file].as_os_str().as_bytes()),
                    program.default_directory(),
                    None,
                );
                let new = program.row();
                (new.address_offset, new.file, new.line) = ((offset - start).into(), file, row.line);
                new.is_statement = row.is_statement && row.start == origin;
                program.generate_row();
            }
        }
        if program.in_sequence() {
            program.end_sequence(fragment.offsets.len() as u64);
        }
    }
    let calls = copies.fragments.iter().zip(names).flat_map(|(fragment, name)| {
        let caller = move || Named { name, code: fragment.offsets.clone() };
        lines.inlined_in(fragment).map(move |callee| InlinedCall { section: code, caller: caller(), callee })
    });
    let calls: Vec<InlinedCall> = calls.collect();
    if program.is_empty() && calls.is_empty() {
        return Ok(());
    }
    let mut dwarf = DwarfUnit::new(ENCODING);
    dwarf.unit.line_program = program;
    inlined::describe(&mut dwarf.unit, &calls);
    let root = dwarf.unit.get_mut(dwarf.unit.root());
    root.set(gimli::DW_AT_name, AttributeValue::String(UNIT_NAME.into()));
    root.set(gimli::DW_AT_low_pc, AttributeValue::Address(address(0)));
    root.set(gimli::DW_AT_high_pc, AttributeValue::Udata(copies.code.len() as u64));
    new_unit::write(dwarf)?.attach(object);
    Ok(())
}

impl<'a> Lines<'a> {
    /// A unit that cannot be read gives no lines to a debugger either.
    fn read(image: &Image<'a>) -> Self {
        let load = |id: gimli::SectionId| {
            let data = image.file.section_by_name(id.name()).and_then(|section| section.data().ok());
            Ok::<_, std::convert::Infallible>(Bytes::new(data.unwrap_or_default(), LittleEndian))
        };
        let Ok(dwarf) = Dwarf::load(load);
        let (mut lines, mut headers) = (Self::default(), dwarf.units());
        while let Ok(Some(header)) = headers.next() {
            let Ok(unit) = dwarf.unit(header) else { continue };
            lines.add_unit(&dwarf, &unit);
            lines.inlined.extend(inlined::read(&dwarf, &unit).into_iter().flatten());
        }
        lines.inlined.retain(|(code, _)| image.code.contains(&code.start));
        lines.inlined.sort_by_key(|(code, _)| code.start);
        lines.rows.retain(|row| image.code.contains(&row.start));
        lines.rows.sort_by_key(|row| (row.start, row.end));
        lines
    }

    fn add_unit(&mut self, dwarf: &Dwarf<Bytes>, unit: &Unit<Bytes>) -> Option<()> {
        let mut rows = unit.line_program.clone()?.rows();
        let mut files = HashMap::new();
        let mut last: Option<gimli::LineRow> = None;
        let mut is_dropped = None;
        while let Some((header, &row)) = rows.next_row().ok()? {
            // The linker leaves the lines of code that it has dropped at address zero.
            let is_kept = !*is_dropped.get_or_insert(row.address() == 0);
            if let Some(last) = last.filter(|_| is_kept) {
                if let Entry::Vacant(unseen) = files.entry(last.file_index()) {
                    let file = header.file(last.file_index())?;
                    let directory = file.directory(header).and_then(|it| dwarf.attr_string(unit, it).ok());
                    let name = dwarf.attr_string(unit, file.path_name()).ok().filter(|name| !name.is_empty())?;
                    let parts = [unit.comp_dir, directory, Some(name)].into_iter().flatten();
                    unseen.insert(self.files.len());
                    self.files.push(parts.map(|part| OsStr::from_bytes(part.slice())).collect());
                }
                self.rows.push(Row {
                    start: last.address(),
                    end: row.address(),
                    file: files[&last.file_index()],
                    line: last.line().map_or(0, u64::from),
                    is_statement: last.is_stmt(),
                });
            }
            last = Some(row).filter(|row| !row.end_sequence());
            is_dropped = is_dropped.filter(|_| !row.end_sequence());
        }
        Some(())
    }

    fn inlined_in(&self, fragment: &Fragment) -> impl Iterator<Item = Named<'a>> {
        let callee_at = |origin: u64| {
            let before = &self.inlined[..self.inlined.partition_point(|(code, _)| code.start <= origin)];
            before.last().filter(|(code, _)| code.contains(&origin))
        };
        fragment.runs(callee_at).filter_map(|(code, callee)| Some(Named { name: callee?.1, code }))
    }

    /// The row that covers an address, after any others that start exactly there.
    fn at(&self, address: u64) -> &[Row] {
        let before = &self.rows[..self.rows.partition_point(|row| row.start <= address)];
        match before.last() {
            Some(last) if address < last.end => {
                &before[before.partition_point(|row| row.start < address).min(before.len() - 1)..]
            }
            _ => &[],
        }
    }
}
