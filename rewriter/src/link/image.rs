//! The linker's output, and the changes to make to it.

use std::ops::Range;

use anyhow::{Context, Result};
use iced_x86::{Decoder, DecoderOptions, Instruction};
use object::read::elf::{ElfFile64, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, Object, ObjectSection, ObjectSymbol, elf};
use sfi_verifier::layout::PAGE_SIZE;

pub const INT3: u8 = 0xcc;
pub const JMP_REL32: u8 = 0xe9;

pub struct Image<'data> {
    pub file: ElfFile64<'data, LE>,
    pub code: Range<u64>,
    /// Each is a file offset and its new bytes. Reads do not see them.
    pub edits: Vec<(usize, Vec<u8>)>,
}

/// Makes an image's edits, in order.
pub fn edit(mut bytes: Vec<u8>, edits: Vec<(usize, Vec<u8>)>) -> Vec<u8> {
    for (offset, new) in edits {
        bytes[offset..][..new.len()].copy_from_slice(&new);
    }
    bytes
}

impl<'data> Image<'data> {
    pub fn parse(bytes: &'data [u8]) -> Result<Self> {
        let file = ElfFile64::<LE>::parse(bytes)?;
        let mut segments = file.elf_program_headers().iter();
        let code = segments
            .find(|it| it.p_type(LE) == elf::PT_LOAD && it.p_flags(LE).contains(elf::PF_X))
            .context("the module has no code")?;
        let code = code.p_vaddr(LE)..code.p_vaddr(LE) + code.p_filesz(LE);
        Ok(Self { file, code, edits: Vec::new() })
    }

    /// A copy of the file with the edits made.
    pub fn edited(self) -> Vec<u8> {
        edit(self.file.data().to_vec(), self.edits)
    }

    /// Of the first writable segment, after which the images of shared objects start.
    pub fn data_end(&self) -> u64 {
        let mut loads = self.file.elf_program_headers().iter().filter(|it| it.p_type(LE) == elf::PT_LOAD);
        let data = loads.find(|it| it.p_flags(LE).contains(elf::PF_W));
        data.map_or(0, |it| (it.p_vaddr(LE) + it.p_memsz(LE)).next_multiple_of(PAGE_SIZE.into()))
    }

    pub fn section(&self, name: &str) -> Range<u64> {
        self.file.section_by_name(name).map_or(0..0, |it| it.address()..it.address() + it.size())
    }

    pub fn thread_local_end(&self) -> Option<u64> {
        let segment = self.file.elf_program_headers().iter().find(|it| it.p_type(LE) == elf::PT_TLS)?;
        Some(segment.p_vaddr(LE) + segment.p_memsz(LE))
    }

    pub fn symbol(&self, name: &str) -> Result<u64> {
        Ok(self.file.symbol_by_name(name).with_context(|| format!("the module lacks {name}"))?.address())
    }

    pub fn file_offset(&self, address: u64) -> Result<usize> {
        let mut loads = self.file.elf_program_headers().iter().filter(|it| it.p_type(LE) == elf::PT_LOAD);
        let load = loads
            .find(|it| address.wrapping_sub(it.p_vaddr(LE)) < it.p_filesz(LE))
            .context("an address is outside the module")?;
        Ok((address - load.p_vaddr(LE) + load.p_offset(LE)) as usize)
    }

    pub fn read(&self, range: Range<u64>) -> Result<&'data [u8]> {
        if range.is_empty() {
            return Ok(&[]);
        }
        let rest = &self.file.data()[self.file_offset(range.start)?..];
        rest.get(..(range.end - range.start) as usize).context("an address is outside the module")
    }

    pub fn write(&mut self, address: u64, bytes: Vec<u8>) -> Result<()> {
        if !bytes.is_empty() {
            self.edits.push((self.file_offset(address)?, bytes));
        }
        Ok(())
    }

    /// That which has these addresses.
    pub fn resize_section(&mut self, addresses: &Range<u64>, size: u64) {
        let is_meant = |it: &&elf::SectionHeader64<LE>| {
            it.sh_addr(LE) == addresses.start && it.sh_size(LE) == addresses.end - addresses.start
        };
        for header in self.file.elf_section_table().iter().filter(is_meant) {
            let offset = std::ptr::from_ref(&header.sh_size).addr() - self.file.data().as_ptr().addr();
            self.edits.push((offset, size.to_le_bytes().into()));
        }
    }

    /// Sets the 32-bit distance that an instruction or field ends with.
    pub fn aim(&mut self, end: u64, destination: u64) -> Result<()> {
        self.write(end - 4, (destination.wrapping_sub(end) as u32).to_le_bytes().into())
    }

    pub fn instructions(&self, range: Range<u64>) -> Result<impl Iterator<Item = Instruction> + use<'data>> {
        Ok(Decoder::with_ip(64, self.read(range.clone())?, range.start, DecoderOptions::NONE).into_iter())
    }

    pub fn code_sections(&self) -> Vec<Range<u64>> {
        let sections = self
            .file
            .sections()
            .filter(|it| it.elf_section_header().sh_flags(LE).contains(elf::SHF_EXECINSTR | elf::SHF_ALLOC));
        let mut ranges: Vec<_> = sections.map(|it| it.address()..it.address() + it.size()).collect();
        ranges.sort_by_key(|range| range.start);
        ranges
    }
}
