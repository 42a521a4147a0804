//! The ELF header, the program headers and the section table.
//!
//! The loader maps only what [`VerifiedImage`](crate::VerifiedImage) describes, and relocates
//! nothing. So `PT_DYNAMIC`, `PT_TLS` and the GNU segments may say anything: they are for the
//! module's own code, inside its domain. Sections decide nothing either, and are checked only so
//! that the tools that name addresses can rely on their bounds.

use std::ops::Range;

use object::elf::{self, FileHeader64, ProgramHeader64, Sym64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, ReadRef};

use crate::layout::{CODE_LIMIT, GATE_AREA_SIZE, IMAGE_LIMIT, IMAGE_START, PAGE_SIZE};
use crate::limits::{MAX_PROGRAM_HEADERS, MAX_SECTIONS, MAX_SYMBOLS};
use crate::report::Report;
use crate::{Rejection, Rule, Segment};

const PAGE: u64 = PAGE_SIZE as u64;

pub(crate) struct Elf<'a> {
    pub bytes: &'a [u8],
    pub header: &'a FileHeader64<LE>,
    pub program_headers: &'a [ProgramHeader64<LE>],
}

/// A loadable segment that lies within the file and the image.
#[derive(Clone)]
pub(crate) struct Extent {
    pub offset: u32,
    pub file: Range<usize>,
    pub memory_size: u32,
    is_writable: bool,
}

impl Extent {
    fn of(segment: &ProgramHeader64<LE>, file_size: usize) -> Option<Self> {
        let (start, size) = segment.file_range(LE);
        let (address, memory_size) = (segment.p_vaddr(LE), segment.p_memsz(LE));
        let fits = start.checked_add(size)? <= file_size as u64
            && size <= memory_size
            && address.checked_add(memory_size)? <= u64::from(IMAGE_LIMIT - IMAGE_START);
        fits.then(|| Self {
            offset: IMAGE_START + address as u32,
            file: start as usize..(start + size) as usize,
            memory_size: memory_size as u32,
            is_writable: segment.p_flags(LE).contains(elf::PF_W),
        })
    }

    pub fn end(&self) -> u32 {
        self.offset + self.memory_size
    }

    pub fn segment<'a>(&self, file: &'a [u8]) -> Segment<'a> {
        let &Self { offset, memory_size, is_writable, .. } = self;
        Segment {
            offset,
            bytes: &file[self.file.clone()],
            memory_size,
            is_writable,
            file_offset: self.file.start as u32,
        }
    }
}

impl<'a> Elf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Rejection> {
        let refuse = |cause| Err(Rejection::NotAModule(cause));
        if !bytes.starts_with(&elf::ELFMAG) {
            return refuse("not an ELF file");
        }
        let Ok(header) = bytes.read_at::<FileHeader64<LE>>(0) else {
            return refuse("the ELF header is cut short");
        };
        if !header.is_supported() || !header.is_little_endian() || header.e_machine(LE) != elf::EM_X86_64 {
            return refuse("not a 64-bit ELF file for x86-64");
        }
        if header.e_type(LE) == elf::ET_REL {
            return refuse("an object file, which sfi-link makes into a module");
        }
        match bytes.read_slice_at(header.e_phoff(LE), header.e_phnum(LE).into()) {
            Ok(program_headers) => Ok(Self { bytes, header, program_headers }),
            Err(()) => refuse("the program headers are cut short"),
        }
    }

    pub fn segments_of_type(&self, kind: elf::ProgramType) -> impl Iterator<Item = &'a ProgramHeader64<LE>> {
        self.program_headers.iter().filter(move |segment| segment.p_type(LE) == kind)
    }

    pub fn check_header(&self, report: &mut Report) {
        let header = self.header;
        let mut require = |holds, message| report.require(holds, Rule::ElfHeader, message);
        require(header.e_type(LE) == elf::ET_DYN, "the file's type is not ET_DYN");
        require(header.e_version(LE) == 1, "the ELF version is not 1");
        require(
            usize::from(header.e_ehsize(LE)) == size_of::<FileHeader64<LE>>()
                && usize::from(header.e_phentsize(LE)) == size_of::<ProgramHeader64<LE>>(),
            "the headers' sizes are not ELF64's",
        );

        for segment in self.program_headers {
            let known = matches!(
                segment.p_type(LE),
                elf::PT_NULL
                    | elf::PT_LOAD
                    | elf::PT_DYNAMIC
                    | elf::PT_NOTE
                    | elf::PT_PHDR
                    | elf::PT_TLS
                    | elf::PT_GNU_EH_FRAME
                    | elf::PT_GNU_STACK
                    | elf::PT_GNU_RELRO
                    | elf::PT_GNU_PROPERTY
                    | elf::PT_GNU_SFRAME
            );
            report.require(known, Rule::SegmentType, "a segment names an interpreter, or is of an unknown type");
        }
    }

    /// The read-only data, the code, and then the data: a writable segment, and any number of others.
    pub fn loadable_segments(&self, report: &mut Report) -> Option<Vec<Extent>> {
        let loads: Vec<_> = self.segments_of_type(elf::PT_LOAD).collect();
        let Some((first, rest)) = loads.split_first_chunk::<3>() else {
            report.file(Rule::SegmentLayout, "there are fewer than three loadable segments");
            return None;
        };
        report.require(
            first.map(|load| load.p_flags(LE)) == [elf::PF_R, elf::PF_R | elf::PF_X, elf::PF_R | elf::PF_W]
                && rest.iter().all(|load| [elf::PF_R, elf::PF_R | elf::PF_W].contains(&load.p_flags(LE))),
            Rule::SegmentPermissions,
            "the loadable segments are not R, RX and RW, in that order, and then R or RW",
        );

        let mut require = |holds, message| report.require(holds, Rule::SegmentLayout, message);
        let extents: Option<Vec<_>> = loads.iter().map(|load| Extent::of(load, self.bytes.len())).collect();
        let Some(all @ [read_only, code, ..]) = extents.as_deref() else {
            require(false, "a segment does not fit in the file or in the image");
            return None;
        };
        require(
            loads.iter().all(|load| (load.p_vaddr(LE) | load.p_offset(LE)).is_multiple_of(PAGE)),
            "a segment does not start on a page boundary",
        );
        require(
            read_only.offset == IMAGE_START && read_only.file == (0..read_only.memory_size as usize),
            "the read-only segment is not the start of both the file and the image",
        );
        require(
            self.header.e_phoff(LE) + size_of_val(self.program_headers) as u64 <= read_only.memory_size.into(),
            "the program headers are outside the read-only segment",
        );
        require(code.memory_size != 0, "there is no code");
        require(
            code.file.len() == code.memory_size as usize && code.memory_size.is_multiple_of(PAGE_SIZE),
            "the code is not a whole number of pages from the file",
        );
        require(read_only.end() + GATE_AREA_SIZE <= code.offset, "there is no room for the gate area before the code");
        require(code.end() <= CODE_LIMIT, "the code ends beyond the target map's reach");
        require(
            all[1..].is_sorted_by(|one, next| one.end() <= next.offset),
            "a data segment starts before the segment before it ends",
        );
        require(
            all.iter().filter(|it| !it.file.is_empty()).is_sorted_by(|one, next| one.file.end <= next.file.start),
            "the segments overlap or are out of order in the file",
        );
        extents
    }

    /// Checks the section table, if there is one, and finds the symbols.
    pub fn symbols(&self, report: &mut Report) -> Symbols<'a> {
        self.read_symbols(report).unwrap_or_else(|error| {
            report.file(Rule::SectionTable, &format!("the section table is damaged: {error}"));
            Symbols::default()
        })
    }

    fn read_symbols(&self, report: &mut Report) -> object::Result<Symbols<'a>> {
        let sections = self.header.sections(LE, self.bytes)?;
        let mut symbols = Symbols::default();
        if !report.within(sections.len(), MAX_SECTIONS, "sections") {
            return Ok(symbols);
        }
        for section in sections.iter() {
            section.data(LE, self.bytes)?;
            if section.sh_type(LE) == elf::SHT_SYMTAB {
                let table = section.data_as_array(LE, self.bytes)?;
                let names = sections.section(section.link(LE))?.data(LE, self.bytes)?;
                if report.within(table.len(), MAX_SYMBOLS, "symbols") {
                    symbols = Symbols { table, names };
                }
            }
        }
        Ok(symbols)
    }

    pub fn has_few_program_headers(&self, report: &mut Report) -> bool {
        report.within(self.program_headers.len(), MAX_PROGRAM_HEADERS, "program headers")
    }
}

/// Names for reports. They have no part in the verdict.
#[derive(Default)]
pub(crate) struct Symbols<'a> {
    table: &'a [Sym64<LE>],
    names: &'a [u8],
}

impl<'a> Symbols<'a> {
    /// Each function or label's address, and the string table from its name on.
    pub fn in_code(&self) -> impl Iterator<Item = (u64, &'a [u8])> {
        self.table.iter().filter_map(|symbol| {
            let name = self.names.get(symbol.st_name(LE) as usize..)?;
            let is_code = matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE);
            let is_placed = !symbol.is_undefined(LE) && !symbol.is_absolute(LE);
            (is_code && is_placed && *name.first()? != 0).then(|| (symbol.st_value(LE), name))
        })
    }
}
