//! Reads a shared object as the dynamic linker does: by its program headers and dynamic section.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, Pod, elf};

use crate::elf::image::index_at;
use crate::limits;

pub type Header = elf::FileHeader64<LE>;

pub struct Segment<'data> {
    pub addresses: Range<u64>,
    /// The rest is zeros.
    pub bytes: &'data [u8],
    pub flags: elf::ProgramFlags,
    pub alignment: u64,
}

pub struct SharedObject<'data> {
    pub bytes: &'data [u8],
    pub header: &'data Header,
    /// In order, and apart.
    pub loads: Vec<Segment<'data>>,
    pub thread_local: Option<Segment<'data>>,
    pub unwind_index: Option<Segment<'data>>,
    /// What is read-only once it has been relocated.
    pub relro: Option<Range<u64>>,
    /// The last entry with each tag.
    tags: HashMap<elf::DynamicTag, u64>,
    needed: Vec<u64>,
    strings: &'data [u8],
}

/// Whether the bytes claim to be an x86-64 shared object.
pub fn is_shared_object(bytes: &[u8]) -> bool {
    let header = Header::parse(bytes).ok().filter(|header| header.is_little_endian());
    header.is_some_and(|header| header.e_type(LE) == elf::ET_DYN && header.e_machine(LE) == elf::EM_X86_64)
}

impl<'data> SharedObject<'data> {
    pub fn parse(bytes: &'data [u8]) -> Result<Self> {
        Self::parse_headers(bytes).context("truncated or damaged shared object")
    }

    fn parse_headers(bytes: &'data [u8]) -> Result<Self> {
        let header = Header::parse(bytes)?;
        let mut file = Self {
            bytes,
            header,
            loads: Vec::new(),
            thread_local: None,
            unwind_index: None,
            relro: None,
            tags: HashMap::new(),
            needed: Vec::new(),
            strings: &[],
        };
        let mut dynamic = None;
        let mut stored = limits::Budget::for_sections(bytes.len());
        for entry in header.program_headers(LE, bytes)? {
            match entry.p_type(LE) {
                elf::PT_LOAD => {
                    let load = Segment::read(entry, bytes)?;
                    ensure!(file.size() <= load.addresses.start, "its segments overlap or are out of order");
                    stored.spend(load.bytes.len() as u64)?;
                    file.loads.push(load);
                }
                elf::PT_TLS => file.thread_local = Some(Segment::read(entry, bytes)?),
                elf::PT_GNU_EH_FRAME => file.unwind_index = Some(Segment::read(entry, bytes)?),
                elf::PT_GNU_RELRO => {
                    file.relro = Some(entry.p_vaddr(LE)..entry.p_vaddr(LE).saturating_add(entry.p_memsz(LE)));
                }
                elf::PT_DYNAMIC => dynamic = Some(entry.p_vaddr(LE)),
                _ => {}
            }
        }
        let dynamic = file.from(dynamic.context("it has no dynamic section")?)?;
        let entries = dynamic.chunks_exact(size_of::<elf::Dyn64<LE>>()).filter_map(|it| object::from_bytes(it).ok());
        for (entry, _) in entries.take_while(|(it, _): &(&elf::Dyn64<LE>, _)| it.d_tag.get(LE) != elf::DT_NULL) {
            match (entry.d_tag.get(LE), entry.d_val.get(LE)) {
                (elf::DT_NEEDED, name) => file.needed.push(name),
                (tag, value) => drop(file.tags.insert(tag, value)),
            }
        }
        ensure!(file.needed.len() <= limits::LIBRARIES, "it needs more than {} libraries", limits::LIBRARIES);
        file.strings = file.table(elf::DT_STRTAB, elf::DT_STRSZ)?;
        ensure!(!file.strings.is_empty(), "it has no string table");
        Ok(file)
    }

    /// Of the image in memory.
    pub fn size(&self) -> u64 {
        self.loads.last().map_or(0, |load| load.addresses.end)
    }

    pub fn tag(&self, tag: elf::DynamicTag) -> Option<u64> {
        self.tags.get(&tag).copied()
    }

    pub fn segment_at(&self, address: u64) -> Option<&Segment<'data>> {
        index_at(&self.loads, address, |load| &load.addresses).map(|index| &self.loads[index])
    }

    /// The file's bytes from this address to the end of its segment.
    pub fn from(&self, address: u64) -> Result<&'data [u8]> {
        let bytes = self.segment_at(address).and_then(|it| it.bytes.get((address - it.addresses.start) as usize..));
        bytes.with_context(|| format!("address {address:#x} is not in the file"))
    }

    pub fn slice<T: Pod>(&self, address: u64, count: usize) -> Result<&'data [T]> {
        let slice = object::slice_from_bytes(self.from(address)?, count).ok();
        Ok(slice.with_context(|| format!("the table at {address:#x} runs out of its segment"))?.0)
    }

    pub fn read<T: Pod>(&self, address: u64) -> Result<&'data T> {
        Ok(&self.slice(address, 1)?[0])
    }

    /// What one tag points at and another gives the size of.
    pub fn table<T: Pod>(&self, start: elf::DynamicTag, size: elf::DynamicTag) -> Result<&'data [T]> {
        match (self.tag(start), self.tag(size)) {
            (Some(start), Some(size @ 1..)) => self.slice(start, size as usize / size_of::<T>()),
            _ => Ok(&[]),
        }
    }

    pub fn string(&self, offset: u64) -> Result<&'data [u8]> {
        let string = self.strings.get(offset as usize..).map(std::ffi::CStr::from_bytes_until_nul);
        let Some(Ok(string)) = string else { bail!("a name lies outside the string table") };
        Ok(string.to_bytes())
    }

    pub fn string_of(&self, tag: elf::DynamicTag) -> Result<Option<&'data [u8]>> {
        self.tag(tag).map(|offset| self.string(offset)).transpose()
    }

    pub fn needed(&self) -> Result<Vec<&'data [u8]>> {
        self.needed.iter().map(|&offset| self.string(offset)).collect()
    }

    /// Only hints: the dynamic linker does not read them, so they may be missing or wrong.
    pub fn sections(&self) -> object::read::elf::SectionTable<'data, Header> {
        self.header.sections(LE, self.bytes).unwrap_or_default()
    }
}

impl<'data> Segment<'data> {
    fn read(entry: &elf::ProgramHeader64<LE>, file: &'data [u8]) -> Result<Self> {
        let bytes = entry.data(LE, file).ok().context("a segment lies outside the file")?;
        let (start, size) = (entry.p_vaddr(LE), entry.p_memsz(LE));
        ensure!(bytes.len() as u64 <= size, "a segment is larger in the file than in memory");
        let end = start.checked_add(size).filter(|&end| end <= limits::IMAGE_SIZE);
        let end = end.with_context(|| format!("it takes more than {} MiB of memory", limits::IMAGE_SIZE >> 20))?;
        Ok(Self { addresses: start..end, bytes, flags: entry.p_flags(LE), alignment: entry.p_align(LE).max(1) })
    }

    /// The addresses that have bytes in the file.
    pub fn stored(&self) -> Range<u64> {
        self.addresses.start..self.addresses.start + self.bytes.len() as u64
    }
}
