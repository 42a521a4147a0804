//! Telling a debugger about each domain, through GDB's JIT interface.
//!
//! A domain has two small ELF files in a list that the debugger reads. One gives the addresses of the
//! module's sections and the path of its file, so the host never reads the DWARF. The other
//! describes the gates. They are listed even with no debugger there, as one may attach later.

pub(super) mod elf;
mod gates;
#[allow(unsafe_code)]
mod list;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use object::LittleEndian as LE;
use object::elf::{SHF_ALLOC, SHT_NOBITS};
use object::read::elf::{ElfFile64, FileHeader, SectionHeader};
use rustix::fs::MemfdFlags;
use sfi_verifier::VerifiedImage;
use sfi_verifier::layout::IMAGE_START;

use self::elf::Section;
use self::list::Listed;
pub use self::list::is_attached;
use crate::Module;
use crate::arbiter::above_streams;
use crate::x86::gates::GateArea;

/// Bounds what a module's section table adds to each domain. A real one has about 40 short names.
const MOST_SECTIONS: usize = 256;
const LONGEST_SECTION_NAME: usize = 64;

/// What a debugger is told about any domain of one module.
pub struct Description {
    files: [Template; 2],
    /// Stands in for the file of a module that has none.
    _copy: Option<File>,
}

/// Keeps a domain in the debugger's list.
pub struct Announcement {
    _files: [Listed; 2],
}

impl Announcement {
    pub fn new(module: &Module, base: u64) -> Self {
        Self { _files: module.0.description.files.each_ref().map(|file| Listed::new(file.at(base))) }
    }
}

impl Description {
    pub fn new(image: &VerifiedImage, area: &GateArea, path: Option<&Path>) -> io::Result<Self> {
        let (path, copy) = match path.and_then(|path| path.canonicalize().ok()).filter(|path| path.is_file()) {
            Some(path) => (path, None),
            None => {
                let mut copy =
                    File::from(above_streams(rustix::fs::memfd_create("sfi-symbols", MemfdFlags::CLOEXEC)?)?);
                copy.write_all(image.bytes())?;
                (PathBuf::from(format!("/proc/{}/fd/{}", std::process::id(), copy.as_raw_fd())), Some(copy))
            }
        };
        let link = debug_link(&path, image.bytes());
        let files = [
            Template::new(|base| Ok(module_file(image, &link, base)))?,
            Template::new(|base| gates::file(image, area, base).map_err(io::Error::other))?,
        ];
        Ok(Self { files, _copy: copy })
    }
}

/// The checksum makes a debugger refuse a file that has changed since it was loaded.
fn debug_link(path: &Path, contents: &[u8]) -> Vec<u8> {
    let mut link = path.as_os_str().as_encoded_bytes().to_vec();
    link.resize((link.len() + 1).next_multiple_of(4), 0);
    link.extend(crc32fast::hash(contents).to_le_bytes());
    link
}

/// GDB moves each section of a linked file to where the one of the same name is here.
fn module_file(image: &VerifiedImage, link: &[u8], base: u64) -> Vec<u8> {
    let mut sections = vec![Section::holding(b".gnu_debuglink", link)];
    sections.extend(loaded_sections(image, base + u64::from(IMAGE_START)).unwrap_or_default());
    elf::file(sections)
}

fn loaded_sections(image: &VerifiedImage, start: u64) -> Option<Vec<Section<'_>>> {
    let bytes = image.bytes();
    let file = ElfFile64::<LE>::parse(bytes).ok()?;
    let table = file.elf_section_table();
    let names = table.iter().nth(file.elf_header().shstrndx(LE, bytes).ok()? as usize)?.data(LE, bytes).ok()?;
    let image_size = u64::from(image.data().offset + image.data().memory_size - IMAGE_START);
    let sections = table.iter().filter_map(|section| {
        let (flags, address, size) = (section.sh_flags(LE), section.sh_addr(LE), section.sh_size(LE));
        let name = names.get(section.sh_name(LE) as usize..)?;
        let name = &name[..name.iter().take(LONGEST_SECTION_NAME).position(|&byte| byte == 0)?];
        (flags.contains(SHF_ALLOC) && address.checked_add(size)? <= image_size).then(|| Section {
            kind: SHT_NOBITS,
            flags,
            address: start + address,
            size,
            ..Section::holding(name, &[])
        })
    });
    Some(sections.take(MOST_SECTIONS).collect())
}

/// A file for a domain at address 0, and the bytes in it that are the upper halves of addresses.
struct Template {
    bytes: Vec<u8>,
    upper_halves: Vec<usize>,
}

impl Template {
    fn new(make: impl Fn(u64) -> io::Result<Vec<u8>>) -> io::Result<Self> {
        let (bytes, highest) = (make(0)?, make(u64::MAX << 32)?);
        let differences = (0..bytes.len()).filter(|&at| bytes[at] != highest[at]);
        Ok(Self { upper_halves: differences.step_by(size_of::<u32>()).collect(), bytes })
    }

    fn at(&self, base: u64) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        for &at in &self.upper_halves {
            bytes[at..at + size_of::<u32>()].copy_from_slice(&((base >> 32) as u32).to_le_bytes());
        }
        bytes
    }
}
