//! Telling a debugger about each domain, through GDB's JIT interface.
//!
//! A domain has two small ELF files in a list that the debugger reads. One gives the addresses of the
//! module's sections, its unwind tables and the path of its file, so the host never reads the DWARF. The other
//! describes the gates. They are listed even with no debugger there, as one may attach later.

use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object::LittleEndian as LE;
use object::elf::{SHF_ALLOC, SHT_NOBITS, SHT_PROGBITS};
use object::read::elf::{ElfFile64, FileHeader, SectionHeader};
use sfi_core::arch::gates::GateArea;
use sfi_module::LoadedModule;
use sfi_os::descriptor::{Descriptor, memory_file};
use sfi_os::sync::{Mutex, locked};
use sfi_verifier::VerifiedImage;
use sfi_verifier::layout::{CHECKSUM_MARK, IMAGE_START};

use crate::arena::{Arenas, Slot};
use crate::elf::Section;
use crate::jit_list::{Listed, is_attached};
use crate::{elf, gate_frames, jit_list};

/// Bounds what a module's section table adds to each domain. A real one has about 40 short names, and at most
/// two more for each segment of a shared object. The mapping limit bounds those.
const MOST_SECTIONS: usize = 256;
const LONGEST_SECTION_NAME: usize = 64;

const UNWIND_TABLES: &[u8] = b".eh_frame";

/// What a debugger is told about any domain of one module.
pub struct Description {
    gates: Template,
    module: Template,
    /// In the module's file.
    unwind_tables: Range<usize>,
    arenas: Mutex<Arenas>,
    /// Stands in for the file of a module that has none.
    _copy: Option<Descriptor>,
}

/// Keeps a domain in the debugger's list.
pub struct Announcement {
    description: Arc<Description>,
    slot: Slot,
    files: Option<[Listed; 2]>,
}

impl Announcement {
    pub fn new(module: &LoadedModule, description: Arc<Description>, base: u64) -> Self {
        let tables = &module.image().bytes()[description.unwind_tables.clone()];
        let lock = jit_list::take_turn();
        let mut arenas = locked(&description.arenas);
        let size = description.gates.len() + description.module.len();
        let (slot, room) = arenas.take(size, tables.len(), |mut tail| {
            module.scan(tables, |chunk| tail.write_all(chunk).expect("the tail is as long as the tables"));
        });
        let (gates, rest) = room.split_at_mut(description.gates.len());
        description.gates.fill(gates, base);
        description.module.fill(rest, base);
        if !tables.is_empty() {
            elf::move_first_section(rest, rest.len() - tables.len());
        }
        let files = Some([gates, rest].map(|file| Listed::new(file, &lock)));
        drop(arenas);
        Self { description, slot, files }
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        let lock = jit_list::take_turn();
        self.files.take().into_iter().flatten().for_each(|file| file.remove(&lock));
        if is_attached() {
            // GDB takes its breakpoints out of a file that has gone only when another comes.
            Listed::new(&elf::EMPTY, &lock).remove(&lock);
        }
        locked(&self.description.arenas).give_back(self.slot);
    }
}

impl Description {
    pub fn new(module: &LoadedModule, area: &GateArea) -> io::Result<Self> {
        let image = module.image();
        let (path, copy) = match module.path() {
            Some(path) => (path.into(), None),
            // The module works without, and then a debugger has no symbols for it.
            None => copy_of(image.bytes()).map(|(path, copy)| (path, Some(copy))).unwrap_or_default(),
        };
        let link = debug_link(&path, module);
        let (sections, unwind_tables) = loaded_sections(image).unwrap_or_default();
        Ok(Self {
            gates: Template::new(|base| gate_frames::file(image, area, base).map_err(io::Error::other))?,
            module: Template::new(|base| Ok(module_file(image, &sections, &link, base)))?,
            unwind_tables,
            arenas: Mutex::default(),
            _copy: copy,
        })
    }
}

fn copy_of(contents: &[u8]) -> io::Result<(PathBuf, Descriptor)> {
    let mut copy = memory_file("sfi-symbols", contents.len() as u64)?;
    copy.write_all(contents)?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), copy.as_raw_fd());
    Ok((path.into(), Descriptor::new(copy.into())?))
}

/// The checksum makes a debugger refuse a file that has changed since it was loaded.
fn debug_link(path: &Path, module: &LoadedModule) -> Vec<u8> {
    let mut link = path.as_os_str().as_encoded_bytes().to_vec();
    link.resize((link.len() + 1).next_multiple_of(4), 0);
    link.extend(checksum(module).to_le_bytes());
    link
}

/// Of the whole file. One from `sfi-link` ends with that of the rest, and a lie there costs only its symbols.
fn checksum(module: &LoadedModule) -> u32 {
    let bytes = module.image().bytes();
    let (known, rest) = match bytes.split_last_chunk() {
        Some((start, &stored)) if start.ends_with(CHECKSUM_MARK) => {
            (u32::from_le_bytes(stored), &bytes[start.len() - CHECKSUM_MARK.len()..])
        }
        _ => (0, bytes),
    };
    let mut checksum = crc32fast::Hasher::new_with_initial(known);
    module.scan(rest, |chunk| checksum.update(chunk));
    checksum.finalize()
}

/// GDB moves each section of a linked file to where the one of the same name is here. For the
/// symbol table to serve, the two must be of one size and equally far from the entry point.
fn module_file(image: &VerifiedImage, loaded: &[Section], link: &[u8], base: u64) -> Vec<u8> {
    let start = base + u64::from(IMAGE_START);
    let loaded = loaded.iter().map(|section| Section { address: start + section.address, ..*section });
    elf::file(base + u64::from(image.entry()), loaded.chain([Section::holding(b".gnu_debuglink", link)]).collect())
}

/// With no contents. The unwind tables come first, if there are any, and their place in the file is given too.
fn loaded_sections(image: &VerifiedImage) -> Option<(Vec<Section<'_>>, Range<usize>)> {
    let bytes = image.bytes();
    let file = ElfFile64::<LE>::parse(bytes).ok()?;
    let table = file.elf_section_table();
    let names = table.iter().nth(file.elf_header().shstrndx(LE, bytes).ok()? as usize)?.data(LE, bytes).ok()?;
    let image_size = u64::from(image.data_span().end - IMAGE_START);
    let loaded = table.iter().filter_map(|header| {
        let (flags, address, size) = (header.sh_flags(LE), header.sh_addr(LE), header.sh_size(LE));
        let name = names.get(header.sh_name(LE) as usize..)?;
        let name = &name[..name.iter().take(LONGEST_SECTION_NAME).position(|&byte| byte == 0)?];
        let section = Section { name, kind: SHT_NOBITS, flags, address, size, data: &[] };
        (flags.contains(SHF_ALLOC) && address.checked_add(size)? <= image_size).then_some((section, header))
    });
    let (mut sections, mut unwind_tables) = (Vec::new(), 0..0);
    for (section, header) in loaded.take(MOST_SECTIONS + 2 * (image.data().count() - 1)) {
        match header.data(LE, bytes) {
            Ok(data @ [_, ..]) if section.name == UNWIND_TABLES && unwind_tables.is_empty() => {
                let start = header.sh_offset(LE) as usize;
                unwind_tables = start..start + data.len();
                sections.insert(0, Section { kind: SHT_PROGBITS, ..section });
            }
            _ => sections.push(section),
        }
    }
    Some((sections, unwind_tables))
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

    fn len(&self) -> usize {
        self.bytes.len()
    }

    fn fill(&self, bytes: &mut [u8], base: u64) {
        bytes[..self.len()].copy_from_slice(&self.bytes);
        for &at in &self.upper_halves {
            bytes[at..at + size_of::<u32>()].copy_from_slice(&((base >> 32) as u32).to_le_bytes());
        }
    }
}
