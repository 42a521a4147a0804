//! Records what was done to each code section, for `sfi-inspect`. `docs/format.md` has the layout.

use std::collections::BTreeMap;
use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use gimli::leb128::write::unsigned;
use object::elf;
use rayon::prelude::*;

use super::join;
use crate::elf::{Object, Relocation, Section, SectionId};
use crate::layout::{LaidOut, OffsetMaps};
use crate::lift::Program;

/// Linkers keep a section of this name out of the image, and `strip` removes it.
const SECTION: &[u8] = b".debug_sfi";
const VERSION: u8 = 1;
/// This names the original bytes by their address, since a shared object's image holds them anyway. It packs its steps.
const PIECE_VERSION: u8 = 4;
/// Records of pieces, compressed. They would otherwise be an eighth of a module.
const BUNDLE_VERSION: u8 = 3;

/// How many bytes of records are compressed together, or a little more.
const BUNDLE_SIZE: usize = 1 << 20;

const RECORDS_PER_JOB: usize = 1024;

/// One record for each code section that is not empty.
pub struct Report(Vec<Record>);

struct Record {
    code: SectionId,
    bytes: Vec<u8>,
    is_piece: bool,
}

pub fn describe(object: &Object, program: &Program, laid_out: &[LaidOut], maps: &OffsetMaps) -> Report {
    let sections = program
        .sections
        .par_iter()
        .zip(laid_out)
        .with_min_len(RECORDS_PER_JOB)
        .filter(|(code, _)| !object[code.id].data.is_empty());
    let records = sections.map(|(code, laid_out)| {
        let section = &object[code.id];
        let reason = code.doubt.map_or(String::new(), |(doubt, offset)| {
            format!("{} ({}{offset:+#x})", doubt.description(), crate::elf::text(&section.name))
        });
        let mut record = Vec::with_capacity(maps[&code.id].instructions.len() * 2 + 64);
        let piece = code.piece(object);
        record.extend([if piece.is_some() { PIECE_VERSION } else { VERSION }, 0, 0, 0, 0, 0, 0, 0, 0]);
        // A piece is named after its address.
        for bytes in [if piece.is_some() { &[][..] } else { &section.name }, reason.as_bytes()] {
            number(&mut record, bytes.len() as u32);
            record.extend_from_slice(bytes);
        }
        number(&mut record, section.data.len() as u32);
        match piece {
            Some(piece) => record.extend(piece.addresses.start.to_le_bytes()),
            None => record.extend_from_slice(&section.data),
        }
        number(&mut record, laid_out.code.len() as u32);
        for list in [&laid_out.tally.guards[..], &laid_out.tally.traps] {
            number(&mut record, list.len() as u32);
            list.iter().for_each(|&value| number(&mut record, value));
        }
        let instructions = &maps[&code.id].instructions;
        number(&mut record, instructions.len() as u32);
        let (mut old, mut new) = (0, 0);
        for moved in instructions {
            let steps = [moved.old - old, moved.start.0 - new];
            (old, new) = (moved.old, moved.start.0);
            match (steps[0], steps[1].wrapping_sub(steps[0])) {
                (length @ 1..16, growth @ ..16) if piece.is_some() => record.push((length << 4 | growth) as u8),
                _ => {
                    record.extend(piece.map(|_| 0));
                    steps.into_iter().for_each(|step| number(&mut record, step));
                }
            }
        }
        number(&mut record, maps[&code.id].end.0 - new);
        Record { code: code.id, bytes: record, is_piece: piece.is_some() }
    });
    Report(records.collect())
}

impl Report {
    pub fn attach(self, object: &mut Object, joined: &join::Plan) {
        let mut report = Section::new(SECTION, elf::SectionFlags(0), Vec::new());
        let (pieces, others): (Vec<_>, Vec<_>) = self.0.into_iter().partition(|record| record.is_piece);
        if let Some(image) = object.image.as_ref().map(|image| image.symbol) {
            for (code, bytes) in bundles(pieces, joined) {
                let (start, symbols) = (report.data.len() as u64, [(1, object.section_symbol(code)), (9, image)]);
                let address =
                    |(at, symbol)| Relocation { offset: start + at, r_type: elf::R_X86_64_64, symbol, addend: 0 };
                report.relocations.extend(symbols.map(address));
                report.data.to_mut().extend([BUNDLE_VERSION].into_iter().chain([0; 16]));
                number(report.data.to_mut(), bytes.len() as u32);
                report.data.to_mut().extend(bytes);
            }
        }
        for Record { code, bytes: record, .. } in others {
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
                    report.relocations.push(address(report.data.len()));
                    report.data.to_mut().extend(record);
                }
            }
        }
        if !report.data.is_empty() {
            object.add_section(report);
        }
    }
}

/// Each is compressed, and has records for one joined section. Their addresses count from it and from the image.
fn bundles(pieces: Vec<Record>, joined: &join::Plan) -> Vec<(SectionId, Vec<u8>)> {
    let mut by_section: BTreeMap<SectionId, Vec<Vec<u8>>> = BTreeMap::new();
    for Record { code, mut bytes, .. } in pieces {
        let (section, offset) = joined.place(code);
        bytes[1..5].copy_from_slice(&offset.to_le_bytes());
        let bundles = by_section.entry(section).or_default();
        match bundles.last_mut().filter(|last| last.len() < BUNDLE_SIZE) {
            Some(last) => last.extend(bytes),
            None => bundles.push(bytes),
        }
    }
    let all = by_section.into_iter().flat_map(|(section, bundles)| bundles.into_iter().map(move |it| (section, it)));
    let compress = |(section, records): (SectionId, Vec<u8>)| {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::new(3));
        (section, encoder.write_all(&records).and_then(|()| encoder.finish()).expect("a vector takes any write"))
    };
    all.collect::<Vec<_>>().into_par_iter().map(compress).collect()
}

fn number(record: &mut Vec<u8>, value: u32) {
    match value {
        // Nearly all are this small.
        ..0x80 => record.push(value as u8),
        _ => _ = unsigned(record, value.into()).expect("a vector takes any write"),
    }
}
