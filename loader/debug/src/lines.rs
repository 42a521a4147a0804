//! Source lines, and inlined functions, for addresses. It keeps nothing, and gives up on tables that take too long.

use std::time::{Duration, Instant};

use gimli::{Dwarf, LineProgramHeader, LittleEndian, Unit};
use object::read::elf::{ElfFile64, FileHeader, SectionHeader};
use object::{LittleEndian as LE, SectionIndex};
use sfi_verifier::escape;

use crate::inlined;
use crate::inlined::{Bytes, Inlined};
use crate::symbols::LONGEST_NAME;

const TIME_LIMIT: Duration = Duration::from_secs(2);

type Source = Option<(String, u64)>;

/// A file and line for each address that has them, and the function that the rewriter has inlined there.
pub fn find(module: &[u8], addresses: &[u64]) -> impl Iterator<Item = (Source, Inlined)> + use<> {
    let (sources, inlined) = (vec![None; addresses.len()], vec![None; addresses.len()]);
    let mut search = Search { addresses, sources, inlined, deadline: Instant::now() + TIME_LIMIT };
    search.module(module);
    search.sources.into_iter().zip(search.inlined)
}

struct Search<'a> {
    addresses: &'a [u64],
    sources: Vec<Source>,
    inlined: Vec<Inlined>,
    deadline: Instant,
}

impl Search<'_> {
    fn has_time(&self) -> Option<()> {
        (Instant::now() < self.deadline).then_some(())
    }

    fn module(&mut self, bytes: &[u8]) -> Option<()> {
        let file = ElfFile64::<LE>::parse(bytes).ok()?;
        let sections = file.elf_section_table();
        let names_index = file.elf_header().shstrndx(LE, bytes).ok()?;
        let names = sections.section(SectionIndex(names_index as usize)).ok()?.data(LE, bytes).ok()?;
        let dwarf = Dwarf::load(|id| {
            // Comparing a prefix, because finding the end of each hostile name could take for ever.
            let name = [id.name().as_bytes(), b"\0"].concat();
            let is_named = |at: u32| names.get(at as usize..).is_some_and(|text| text.starts_with(&name));
            let section = sections.iter().find(|section| is_named(section.sh_name(LE)));
            let data = section.and_then(|section| section.data(LE, bytes).ok());
            Ok::<_, ()>(Bytes::new(data.unwrap_or_default(), LittleEndian))
        });
        let dwarf = dwarf.ok()?;
        let mut headers = dwarf.units();
        while let Some(header) = headers.next().ok()? {
            self.has_time()?;
            if let Ok(unit) = dwarf.unit(header)
                && self.may_cover(&dwarf, &unit) != Some(false)
            {
                self.unit(&dwarf, &unit);
                let has_time = || (Instant::now() < self.deadline).then_some(());
                inlined::search(&dwarf, &unit, self.addresses, &mut self.inlined, has_time);
            }
        }
        Some(())
    }

    fn may_cover(&self, dwarf: &Dwarf<Bytes>, unit: &Unit<Bytes>) -> Option<bool> {
        let mut ranges = dwarf.unit_ranges(unit).ok()?;
        let mut covers = None;
        while let Some(range) = ranges.next().ok()? {
            self.has_time()?;
            if self.addresses.iter().any(|at| (range.begin..range.end).contains(at)) {
                return Some(true);
            }
            covers = Some(false);
        }
        covers
    }

    fn unit(&mut self, dwarf: &Dwarf<Bytes>, unit: &Unit<Bytes>) -> Option<()> {
        let mut rows = unit.line_program.clone()?.rows();
        let mut last: Option<gimli::LineRow> = None;
        let mut count = 0u32;
        while let Some((header, &row)) = rows.next_row().ok()? {
            count = count.wrapping_add(1);
            if count.is_multiple_of(1024) {
                self.has_time()?;
            }
            if let Some(last) = last {
                for (address, source) in self.addresses.iter().zip(&mut self.sources) {
                    if source.is_none() && (last.address()..row.address()).contains(address) {
                        let file = file_name(dwarf, unit, header, last.file_index());
                        *source = Some((file?, last.line().map_or(0, u64::from)));
                    }
                }
            }
            last = Some(row).filter(|row| !row.end_sequence());
        }
        Some(())
    }
}

fn file_name(
    dwarf: &Dwarf<Bytes>,
    unit: &Unit<Bytes>,
    header: &LineProgramHeader<Bytes>,
    index: u64,
) -> Option<String> {
    let text = |value| {
        let bytes = dwarf.attr_string(unit, value).ok()?.slice();
        Some(escape(&bytes[..bytes.len().min(LONGEST_NAME)]))
    };
    let file = header.file(index)?;
    let name = text(file.path_name())?;
    let directory = file.directory(header).filter(|_| file.directory_index() != 0);
    Some(match directory.and_then(text) {
        Some(directory) if !name.starts_with('/') => format!("{directory}/{name}"),
        _ => name,
    })
}
