//! Gives the copies the source lines of their originals, in a compilation unit of their own.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Result;
use gimli::write::{
    Address, AttributeValue, DwarfUnit, EndianVec, LineProgram, LineString, RelocateWriter, RelocationTarget, Sections,
};
use gimli::{Dwarf, LittleEndian, Unit};
use object::{Object as _, ObjectSection, elf};

use super::emit::Copies;
use crate::elf::{Object, Relocation, Section, SectionId};
use crate::link::image::Image;
use crate::unwind::Bytes;

const ENCODING: gimli::Encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
const UNIT_NAME: &[u8] = b"<sfi-copies>";

/// The rows of the module's line tables.
#[derive(Default)]
struct Lines {
    /// In order. Several may start at one address, and then only the last covers any code.
    rows: Vec<Row>,
    files: Vec<PathBuf>,
}

struct Row {
    start: u64,
    end: u64,
    file: usize,
    line: u64,
    is_statement: bool,
}

#[derive(Clone)]
struct Written {
    bytes: EndianVec<LittleEndian>,
    relocations: Vec<gimli::write::Relocation>,
}

impl RelocateWriter for Written {
    type Writer = EndianVec<LittleEndian>;

    fn writer(&self) -> &Self::Writer {
        &self.bytes
    }

    fn writer_mut(&mut self) -> &mut Self::Writer {
        &mut self.bytes
    }

    fn relocate(&mut self, relocation: gimli::write::Relocation) {
        self.relocations.push(relocation);
    }
}

/// `code` is the section of the copies.
pub fn describe(object: &mut Object, code: SectionId, image: &Image, copies: &Copies) -> Result<()> {
    let lines = Lines::read(image);
    let text = |bytes: &[u8]| LineString::String(bytes.to_vec());
    let mut program = LineProgram::new(ENCODING, Default::default(), text(b"."), None, text(UNIT_NAME), None);
    let address = |offset: u32| Address::Symbol { symbol: 0, addend: offset.into() };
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
    if program.is_empty() {
        return Ok(());
    }
    let mut dwarf = DwarfUnit::new(ENCODING);
    dwarf.unit.line_program = program;
    let root = dwarf.unit.get_mut(dwarf.unit.root());
    root.set(gimli::DW_AT_name, AttributeValue::String(UNIT_NAME.into()));
    root.set(gimli::DW_AT_low_pc, AttributeValue::Address(address(0)));
    root.set(gimli::DW_AT_high_pc, AttributeValue::Udata(copies.code.len() as u64));
    let mut sections = Sections::new(Written { bytes: EndianVec::new(LittleEndian), relocations: Vec::new() });
    dwarf.write(&mut sections)?;
    add_sections(object, code, &sections);
    Ok(())
}

fn add_sections(object: &mut Object, code: SectionId, sections: &Sections<Written>) {
    use gimli::SectionId::{DebugAbbrev, DebugInfo, DebugLine};
    let mut added = HashMap::new();
    // Each refers only to those before it.
    for id in [DebugAbbrev, DebugLine, DebugInfo] {
        let Some(written) = sections.get(id) else { continue };
        let mut section = Section::new(id.name().as_bytes(), elf::SectionFlags(0), written.bytes.slice().to_vec());
        section.relocations.extend(written.relocations.iter().map(|it| Relocation {
            offset: it.offset as u64,
            r_type: if it.size == 8 { elf::R_X86_64_64 } else { elf::R_X86_64_32 },
            symbol: object.section_symbol(match it.target {
                RelocationTarget::Symbol(_) => code,
                RelocationTarget::Section(other) => added[&other],
            }),
            addend: it.addend,
        }));
        added.insert(id, object.add_section(section));
    }
}

impl Lines {
    /// A unit that cannot be read gives no lines to a debugger either.
    fn read(image: &Image) -> Self {
        let load = |id: gimli::SectionId| {
            let data = image.file.section_by_name(id.name()).and_then(|section| section.data().ok());
            Ok::<_, std::convert::Infallible>(Bytes::new(data.unwrap_or_default(), LittleEndian))
        };
        let Ok(dwarf) = Dwarf::load(load);
        let (mut lines, mut headers) = (Self::default(), dwarf.units());
        while let Ok(Some(header)) = headers.next() {
            dwarf.unit(header).ok().and_then(|unit| lines.add_unit(&dwarf, &unit));
        }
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
                if !files.contains_key(&last.file_index()) {
                    let file = header.file(last.file_index())?;
                    let directory = file.directory(header).and_then(|it| dwarf.attr_string(unit, it).ok());
                    let name = dwarf.attr_string(unit, file.path_name()).ok().filter(|name| !name.is_empty())?;
                    let parts = [unit.comp_dir, directory, Some(name)].into_iter().flatten();
                    files.insert(last.file_index(), self.files.len());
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
