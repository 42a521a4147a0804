//! Records what was done to each code section, for `sfi-inspect`. `docs/format.md` has the layout.

use gimli::leb128::write::unsigned;
use object::elf;

use crate::elf::{Object, Relocation, Section, SectionId};
use crate::layout::{LaidOut, OffsetMaps};
use crate::lift::Program;

/// Linkers keep a section of this name out of the image, and `strip` removes it.
const SECTION: &[u8] = b".debug_sfi";
const VERSION: u8 = 1;
/// This names the original bytes by their address, since a shared object's image holds them anyway.
const PIECE_VERSION: u8 = 2;

/// One record for each code section that is not empty.
pub struct Report(Vec<Record>);

struct Record {
    code: SectionId,
    bytes: Vec<u8>,
    /// For the address of the original bytes.
    original: Option<Relocation>,
}

pub fn describe(object: &Object, program: &Program, laid_out: &[LaidOut], maps: &OffsetMaps) -> Report {
    let sections = program.sections.iter().zip(laid_out).filter(|(code, _)| !object[code.id].data.is_empty());
    let records = sections.map(|(code, laid_out)| {
        let section = &object[code.id];
        let reason = code.doubt.map_or(String::new(), |(doubt, offset)| {
            format!("{} ({}{offset:+#x})", doubt.description(), crate::elf::text(&section.name))
        });
        let mut record = Vec::with_capacity(section.data.len() * 2 + 128);
        let piece = object.image.as_ref().zip(code.piece(object));
        record.extend([if piece.is_some() { PIECE_VERSION } else { VERSION }, 0, 0, 0, 0, 0, 0, 0, 0]);
        for bytes in [&section.name, reason.as_bytes()] {
            number(&mut record, bytes.len() as u32);
            record.extend_from_slice(bytes);
        }
        number(&mut record, section.data.len() as u32);
        let original = piece.map(|(image, piece)| Relocation {
            offset: record.len() as u64,
            r_type: elf::R_X86_64_64,
            symbol: image.symbol,
            addend: piece.addresses.start as i64,
        });
        record.extend_from_slice(if piece.is_some() { &[0; 8] } else { &section.data });
        number(&mut record, laid_out.code.len() as u32);
        for list in [&laid_out.tally.guards[..], &laid_out.tally.traps] {
            number(&mut record, list.len() as u32);
            list.iter().for_each(|&value| number(&mut record, value));
        }
        let instructions = &maps[&code.id].instructions;
        number(&mut record, instructions.len() as u32);
        let (mut old, mut new) = (0, 0);
        for moved in instructions {
            number(&mut record, moved.old - std::mem::replace(&mut old, moved.old));
            number(&mut record, moved.start.0 - std::mem::replace(&mut new, moved.start.0));
        }
        number(&mut record, maps[&code.id].end.0 - new);
        Record { code: code.id, bytes: record, original }
    });
    Report(records.collect())
}

impl Report {
    pub fn attach(self, object: &mut Object) {
        let mut report = Section::new(SECTION, elf::SectionFlags(0), Vec::new());
        for Record { code, bytes: record, original } in self.0 {
            let symbol = object.section_symbol(code);
            let address = |at: usize| Relocation { offset: at as u64 + 1, r_type: elf::R_X86_64_64, symbol, addend: 0 };
            match object[code].group {
                // It must go if the linker drops the code.
                group @ Some(_) => {
                    let relocations = vec![address(0)];
                    object.add_section(Section {
                        relocations,
                        group,
                        ..Section::new(SECTION, report.sh_flags, record)
                    });
                }
                None => {
                    let start = report.data.len();
                    report.relocations.push(address(start));
                    report.relocations.extend(original.map(|it| Relocation { offset: it.offset + start as u64, ..it }));
                    report.data.to_mut().extend(record);
                }
            }
        }
        if !report.data.is_empty() {
            object.add_section(report);
        }
    }
}

fn number(record: &mut Vec<u8>, value: u32) {
    match value {
        // Nearly all are this small.
        ..0x80 => record.push(value as u8),
        _ => _ = unsigned(record, value.into()).expect("a vector takes any write"),
    }
}
