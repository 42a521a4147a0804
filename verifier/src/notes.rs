//! The notes in which a module states its policy, exports and imports.

use std::collections::HashSet;

use object::LittleEndian as LE;
use object::elf::PT_NOTE;
use object::read::elf::ProgramHeader;

use crate::elf::Elf;
use crate::layout::{
    FORMAT_VERSION, IMAGE_START, NOTE_EXPORT, NOTE_IMPORT, NOTE_MODULE, NOTE_OWNER, OLDEST_FORMAT_VERSION,
};
use crate::limits::{MAX_EXPORTS, MAX_IMPORTS};
use crate::report::{Report, quote};
use crate::{Export, ExportKind, Kind, Mode, Protect, Rejection, Rule};

pub(crate) const NO_NOTE: &str = "an ELF file with no SFI note, so not made by sfi-link";

/// What a module says of its own policy.
#[derive(Clone, Copy)]
pub struct Claim {
    pub version: u32,
    pub mode: Mode,
    pub protect: Protect,
    pub threads: bool,
    pub kind: Kind,
}

#[derive(Default)]
pub(crate) struct Notes {
    /// Whether the file claims to be a module at all, however badly.
    pub has_module_note: bool,
    pub claim: Option<Claim>,
    pub exports: Vec<Export>,
    pub imports: Vec<String>,
}

/// What a module says of itself, for tools that only describe it. Nothing about it is verified.
pub fn read_unverified(bytes: &[u8]) -> Result<(Claim, Vec<Export>, Vec<String>), Rejection> {
    let mut report = Report::default();
    let notes = Notes::read(&Elf::parse(bytes)?, &mut report);
    match notes.claim {
        Some(claim) => Ok((claim, notes.exports, notes.imports)),
        None if notes.has_module_note => Err(report.into_rejection()),
        None => Err(Rejection::NotAModule(NO_NOTE)),
    }
}

impl Notes {
    pub fn read(elf: &Elf<'_>, report: &mut Report) -> Self {
        let mut notes = Self::default();
        let mut segments: Vec<_> = elf.segments_of_type(PT_NOTE).filter(|s| s.p_filesz(LE) != 0).collect();
        segments.sort_by_key(|segment| segment.p_offset(LE));
        let mut read_up_to = 0;
        for segment in segments {
            let (start, size) = segment.file_range(LE);
            if start < read_up_to {
                report.file(Rule::Note, "two note segments overlap");
                continue;
            }
            read_up_to = start.saturating_add(size);
            let Ok(Some(contents)) = segment.notes(LE, elf.bytes) else {
                report.file(Rule::Note, "a note segment is misaligned or outside the file");
                continue;
            };
            for note in contents {
                match note {
                    Ok(note) if note.name() == NOTE_OWNER => {
                        let position = note.desc().as_ptr().addr().wrapping_sub(elf.bytes.as_ptr().addr());
                        notes.add(note.n_type(LE).0, note.desc(), position, report);
                    }
                    Ok(_) => {}
                    Err(_) => report.file(Rule::Note, "a note is cut short"),
                }
                if !report.within(notes.exports.len(), MAX_EXPORTS, "exports")
                    || !report.within(notes.imports.len(), MAX_IMPORTS, "imports")
                {
                    return notes;
                }
            }
        }
        require_distinct(notes.exports.iter().map(|export| &export.name), report);
        require_distinct(notes.imports.iter(), report);
        notes
    }

    /// An export's address is relative to its note, so a note's place in the file must be its
    /// address too. That holds in the read-only segment.
    pub fn check_placement(elf: &Elf<'_>, read_only_size: u32, report: &mut Report) {
        for segment in elf.segments_of_type(PT_NOTE) {
            let (start, size) = segment.file_range(LE);
            let inside = start == segment.p_vaddr(LE) && start.saturating_add(size) <= read_only_size.into();
            report.require(inside || size == 0, Rule::Note, "a note segment is outside the read-only segment");
        }
    }

    fn add(&mut self, kind: u32, description: &[u8], position: usize, report: &mut Report) {
        match kind {
            NOTE_MODULE if self.has_module_note => report.file(Rule::Note, "there are two module notes"),
            NOTE_MODULE => {
                self.has_module_note = true;
                let version = description.first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes));
                if (OLDEST_FORMAT_VERSION..=FORMAT_VERSION).contains(&version) {
                    self.claim = claim(version, description);
                    report.require(self.claim.is_some(), Rule::Note, "the module note states no known policy");
                } else {
                    let message = format!(
                        "the format is not a version from {OLDEST_FORMAT_VERSION} to {FORMAT_VERSION}: link the module again"
                    );
                    report.file(Rule::FormatVersion, &message);
                }
            }
            NOTE_EXPORT => match export(description, position) {
                Some(export) => self.exports.push(export),
                None => report.file(Rule::Note, "an export note is damaged"),
            },
            NOTE_IMPORT => match name(description) {
                Some(name) => self.imports.push(name),
                None => report.file(Rule::Note, "an import note is damaged"),
            },
            _ => report.file(Rule::Note, "an SFI note is of an unknown type"),
        }
    }
}

fn claim(version: u32, description: &[u8]) -> Option<Claim> {
    let &[_, _, _, _, mode, protect, threads @ (0 | 1), kind] = description else {
        return None;
    };
    Some(Claim {
        version,
        mode: Mode::from_byte(mode)?,
        protect: Protect::from_byte(protect)?,
        threads: threads == 1,
        kind: Kind::from_byte(kind)?,
    })
}

fn export(description: &[u8], position: usize) -> Option<Export> {
    let (distance, rest) = description.split_first_chunk()?;
    let (kind, rest) = rest.split_first_chunk()?;
    let kind = match u32::from_le_bytes(*kind) {
        0 => ExportKind::Function,
        1 => ExportKind::Data,
        _ => return None,
    };
    // The sum may be anything. It is held against the image once the code has been read.
    let offset = IMAGE_START.wrapping_add(position as u32).wrapping_add(u32::from_le_bytes(*distance));
    Some(Export { name: name(rest)?, offset, kind })
}

/// A name is UTF-8 and not empty, and is followed by one or more zero bytes.
fn name(bytes: &[u8]) -> Option<String> {
    let name = std::ffi::CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()?;
    let is_whole = !name.is_empty() && bytes[name.len()..].iter().all(|&byte| byte == 0);
    is_whole.then(|| name.to_owned())
}

fn require_distinct<'a>(mut names: impl Iterator<Item = &'a String>, report: &mut Report) {
    let mut seen = HashSet::new();
    if let Some(name) = names.find(|&name| !seen.insert(name)) {
        report.file(Rule::Note, &format!("`{}` is named twice", quote(name.as_bytes())));
    }
}
