//! What a position-independent executable has that a library has not. `link/program` does the rest.

use anyhow::{Context, Result, ensure};
use object::read::elf::FileHeader;
use object::{LittleEndian as LE, elf};

use super::dynamic::DynamicRelocation;
use super::file::{Segment, SharedObject};
use crate::elf::image::Image;
use crate::elf::{Object, SectionId, Symbol};

/// The program's own `_start`.
const ENTRY_SYMBOL: &[u8] = b"__sfi_program_entry";
/// Its virtual address zero.
pub const BASE_SYMBOL: &[u8] = b"__sfi_program_base";
/// Its code has the distances from the thread pointer built in, so the linker script puts this directly below that.
pub const THREAD_LOCAL_SECTION: &str = ".sfi.tls";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Library,
    DynamicProgram,
    /// It has a C library of its own, which sets up its thread-local data and runs its resolvers and constructors.
    StaticProgram,
}

/// Whether the bytes are a position-independent executable.
pub fn is_program(bytes: &[u8]) -> bool {
    super::is_shared_object(bytes) && SharedObject::parse(bytes).is_ok_and(|file| file.kind() != Kind::Library)
}

impl SharedObject<'_> {
    pub fn kind(&self) -> Kind {
        let is_marked = self.tag(elf::DT_FLAGS_1).is_some_and(|flags| flags & elf::DF_1_PIE.0 != 0);
        let headers = self.header.program_headers(LE, self.bytes).unwrap_or_default();
        let has_interpreter = headers.iter().any(|header| header.p_type.get(LE) == elf::PT_INTERP);
        match has_interpreter {
            // Old linkers set no flag. A library that can be run has an interpreter too, but no `DT_DEBUG`.
            true if is_marked || self.tag(elf::DT_DEBUG).is_some() => Kind::DynamicProgram,
            false if is_marked => Kind::StaticProgram,
            _ => Kind::Library,
        }
    }

    /// How far below the thread pointer a dynamic program's thread-local data starts.
    pub fn thread_local_distance(&self) -> Option<u64> {
        let Segment { addresses, alignment, .. } = self.thread_local.as_ref()?;
        (self.kind() == Kind::DynamicProgram).then(|| (addresses.end - addresses.start).next_multiple_of(*alignment))
    }
}

/// Those that become the object's. `link/program/copies.rs` serves copy relocations.
pub(super) fn linked_relocations(
    file: &SharedObject,
    mut all: Vec<DynamicRelocation>,
) -> Result<Vec<DynamicRelocation>> {
    match file.kind() {
        Kind::Library => {}
        Kind::DynamicProgram => all.retain(|it| it.r_type != elf::R_X86_64_COPY),
        Kind::StaticProgram => {
            // `link/program/static.c` keeps the program from applying these again, and finds them by their count.
            let explicit = file.table::<elf::Rela64<LE>>(elf::DT_RELA, elf::DT_RELASZ)?.iter();
            let count = file.tag(elf::DT_RELACOUNT).unwrap_or(0);
            ensure!(
                explicit
                    .zip(0..)
                    .all(|(it, index)| (it.r_type(LE, false) == elf::R_X86_64_RELATIVE) == (index < count)),
                "its relative relocations do not come first; link it without `-z nocombreloc`"
            );
            all.retain(|it| it.r_type == elf::R_X86_64_RELATIVE);
        }
    }
    Ok(all)
}

pub(super) fn pin_thread_local(file: &SharedObject, object: &mut Object, section: SectionId) -> Result<()> {
    let (Some(distance), Some(segment)) = (file.thread_local_distance(), &file.thread_local) else { return Ok(()) };
    ensure!(segment.addresses.start % segment.alignment == 0, "its thread-local data is not aligned as it asks");
    object[section].name = THREAD_LOCAL_SECTION.as_bytes().into();
    object[section].data.to_mut().resize(distance as usize, 0);
    Ok(())
}

pub(super) fn add_symbols(file: &SharedObject, object: &mut Object, image: &Image) -> Result<()> {
    if file.kind() == Kind::Library {
        return Ok(());
    }
    let entry = file.header.e_entry(LE);
    file.segment_at(entry).filter(|it| it.flags.contains(elf::PF_X)).context("its entry point is not in its code")?;
    for (name, st_type, value) in [(ENTRY_SYMBOL, elf::STT_FUNC, entry), (BASE_SYMBOL, elf::STT_NOTYPE, 0)] {
        let (name, section) = (name.into(), Some(image.section));
        object.add_symbol(Symbol { name, st_type, st_bind: elf::STB_GLOBAL, section, value, ..Symbol::default() });
    }
    Ok(())
}
