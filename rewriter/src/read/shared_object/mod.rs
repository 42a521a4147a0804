//! Turns a shared object into a relocatable one, so that every later pass treats the two alike.
//!
//! All that the dynamic linker would map stays together as one data section, the *image*, so every
//! distance that the linker worked out still holds. The code is also cut into *pieces*, each a code
//! section, and the decoder asks the [`Image`] what the addresses in them mean. A piece that cannot be
//! lifted exactly is kept like any other section, with the image as its original bytes.

mod code;
mod dynamic;
mod file;
mod frames;
mod pieces;
mod program;
mod resolvers;
mod spans;
mod survey;
mod symbols;
mod tables;

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, elf};
use sfi_verifier::layout::PAGE_SIZE;

use crate::elf::image::Image;
use crate::elf::{Object, Relocation, Section, SectionId, Symbol};
use crate::limits;

pub use dynamic::DynamicSymbol;
pub use file::{SharedObject, is_shared_object};
use frames::LinkedFrames;
pub use program::{BASE_SYMBOL, Kind, THREAD_LOCAL_SECTION, is_program};
use symbols::Binder;

pub const IMAGE_SECTION: &str = ".sfi.image";
/// The zeros at the image's end. The linker script puts them directly after it.
pub const ZEROS_SECTION: &str = ".sfi.image.zeros";
/// `sfi-link` numbers these, so that a library starts after those that it needs and ends before them.
pub const INIT_SECTION: &str = ".sfi.init";
pub const FINI_SECTION: &str = ".sfi.fini";
/// The byte that lets a library's IFUNC resolvers run.
pub const READY_SECTION: &str = ".sfi.ready";

/// The shared object that these bytes are, or were rewritten from.
pub fn original(bytes: &[u8]) -> Option<&[u8]> {
    if is_shared_object(bytes) {
        return Some(bytes);
    }
    let sections = file::Header::parse(bytes).ok()?.sections(LE, bytes).ok()?;
    sections.section_by_name(LE, IMAGE_SECTION.as_bytes())?;
    let (_, original) = sections.section_by_name(LE, super::stamp::ORIGINAL_SECTION)?;
    original.data(LE, bytes).ok().filter(|it| is_shared_object(it))
}

/// The functions that a program could call by name.
pub fn public_functions(bytes: &[u8]) -> Result<Vec<&[u8]>> {
    let file = SharedObject::parse(bytes)?;
    let is_function = |symbol: &DynamicSymbol| {
        let address = symbol.entry.st_value(LE);
        // Old linkers export `_init` and `_fini`.
        let is_hook = [elf::DT_INIT, elf::DT_FINI].iter().any(|&tag| file.tag(tag) == Some(address));
        matches!(symbol.entry.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE)
            && file.segment_at(address).is_some_and(|segment| segment.flags.contains(elf::PF_X))
            && !is_hook
    };
    let symbols = file.symbols()?.into_iter();
    Ok(symbols.filter(|it| it.is_exported() && !it.is_superseded && is_function(it)).map(|it| it.name).collect())
}

/// Puts a library's name in the symbols that were made up for it, and its number in its lists of initialisers.
pub fn name_after(object: &mut Object, library: &[u8], number: usize) {
    for symbol in object.symbols.iter_mut().filter(|symbol| symbol.is_local()) {
        if *symbol.name == *IMAGE_SECTION.as_bytes() {
            symbol.name = library.to_vec().into();
        } else if symbol.name.starts_with(b"0x") {
            symbol.name = [library, b":", &symbol.name].concat().into();
        }
    }
    for section in &mut object.sections {
        if is_list(section) || *section.name == *READY_SECTION.as_bytes() {
            section.name.to_mut().extend(format!(".{number}").bytes());
        } else if section.sh_flags.contains(elf::SHF_EXCLUDE) {
            section.remove();
        }
    }
}

fn is_list(section: &Section) -> bool {
    [INIT_SECTION, FINI_SECTION].iter().any(|name| name.as_bytes() == &*section.name)
}

pub(super) fn read<'data>(file: &SharedObject<'data>) -> Result<Object<'data>> {
    let is_filter = [elf::DT_FILTER, elf::DT_AUXILIARY].iter().any(|&tag| file.tag(tag).is_some());
    ensure!(!is_filter, "a filter, whose symbols stand for another library's; use that library");
    let frames = LinkedFrames::read(file).context("damaged or unsupported .eh_frame")?;
    let relocations = file.relocations().context("damaged or unsupported relocations")?;
    let relocations = program::linked_relocations(file, relocations)?;
    let mut object = Object::empty();
    let mut image = add_image(&mut object, file, relocations.last().map_or(0, |last| last.address.saturating_add(16)))?;

    let mut binder = Binder::new(file, &mut object, &mut image)?;
    binder.add_dynamic_symbols(file, &file.symbols()?)?;
    add_local_symbols(&mut binder, file)?;
    binder.add_relocations(file, &relocations)?;
    for section in &mut object.sections {
        section.relocations.sort_by_key(|it| it.offset);
    }
    add_initialisers(&mut object, &image, file)?;
    program::add_symbols(file, &mut object, &image)?;
    resolvers::defer(&mut object, image.section);

    code::add(&mut object, &mut image, file, &frames)?;
    frames.attach(file, &image, &mut object)?;
    // Its address names the library in a fault's report.
    let name = IMAGE_SECTION.as_bytes().into();
    let section = Some(image.section);
    object.add_symbol(Symbol { name, st_type: elf::STT_OBJECT, section, size: image.size, ..Symbol::default() });
    object.image = Some(image);
    Ok(object)
}

/// Bytes are stored at least up to `relocated`.
fn add_image(object: &mut Object, file: &SharedObject, relocated: u64) -> Result<Image> {
    let stored = file.loads.iter().map(|load| load.stored().end).max().unwrap_or(0).max(relocated.min(file.size()));
    limits::Budget::for_expansion(file.bytes.len()).spend(stored)?;
    let mut memory = vec![0; stored as usize];
    for load in &file.loads {
        memory[load.addresses.start as usize..][..load.bytes.len()].copy_from_slice(load.bytes);
    }
    // A segment's own alignment is mostly just the linker's idea of a large page.
    let sections = file.sections();
    let wanted = match sections.is_empty() {
        true => file.loads.iter().map(|load| load.alignment).max(),
        false => sections.iter().map(|it| it.sh_addralign(LE)).max(),
    };
    let sh_addralign = wanted.unwrap_or(1).clamp(PAGE_SIZE.into(), limits::ALIGNMENT).next_power_of_two();
    let flags = elf::SHF_ALLOC | elf::SHF_WRITE;
    let section = object.add_section(Section { sh_addralign, ..Section::new(IMAGE_SECTION.as_bytes(), flags, memory) });
    object.add_section(Section {
        sh_type: elf::SHT_NOBITS,
        zero_fill: file.size() - stored,
        ..Section::new(ZEROS_SECTION.as_bytes(), flags, Vec::new())
    });
    let relro = file.relro.clone().unwrap_or(0..0);
    Ok(Image { relro, ..Image::new(section, object.section_symbol(section), file.size()) })
}

/// A file that is not stripped names more of its functions and variables.
fn add_local_symbols<'data>(binder: &mut Binder<'_, 'data>, file: &SharedObject<'data>) -> Result<()> {
    let Ok(table) = file.sections().symbols(LE, file.bytes, elf::SHT_SYMTAB) else { return Ok(()) };
    ensure!(table.len() <= limits::SYMBOLS, "more than {} symbols", limits::SYMBOLS);
    let known: HashSet<_> = binder.object.symbols.iter().map(|symbol| (symbol.value, symbol.st_type)).collect();
    let mut names = limits::Budget::for_expansion(file.bytes.len());
    for entry in table.iter().filter(|it| matches!(it.st_type(), elf::STT_FUNC | elf::STT_OBJECT)) {
        if let Ok(name) = table.symbol_name(LE, entry)
            && entry.is_definition(LE, table.strings())
            && !known.contains(&(entry.st_value(LE), entry.st_type()))
        {
            names.spend(name.len() as u64)?;
            let symbol = binder.local(name, entry)?;
            binder.object.add_symbol(symbol);
        }
    }
    Ok(())
}

/// Lists the functions that the dynamic linker would call. The C library runs the second list backwards.
fn add_initialisers(object: &mut Object, image: &Image, file: &SharedObject) -> Result<()> {
    let early =
        (".preinit_array", elf::SHT_PREINIT_ARRAY, elf::DT_NULL, elf::DT_PREINIT_ARRAY, elf::DT_PREINIT_ARRAYSZ);
    let lists = [
        (INIT_SECTION, elf::SHT_INIT_ARRAY, elf::DT_INIT, elf::DT_INIT_ARRAY, elf::DT_INIT_ARRAYSZ),
        (FINI_SECTION, elf::SHT_FINI_ARRAY, elf::DT_FINI, elf::DT_FINI_ARRAY, elf::DT_FINI_ARRAYSZ),
    ];
    for (name, sh_type, function, array, size) in
        lists.into_iter().chain((file.kind() == Kind::DynamicProgram).then_some(early))
    {
        let mut functions = Vec::from_iter(file.tag(function).map(|address| (image.symbol, address as i64)));
        let count = file.table::<object::U64<LE>>(array, size)?.len() as u64;
        for index in 0..count {
            let entry = object[image.section].relocation_at(file.tag(array).unwrap_or_default() + index * 8);
            let entry = entry
                .filter(|it| it.r_type == elf::R_X86_64_64)
                .context("a constructor or destructor has no address")?;
            functions.push((entry.symbol, entry.addend));
        }
        let zeros = vec![0; functions.len() * 8];
        let entries = functions.into_iter().zip((0..).step_by(8));
        let relocations =
            entries.map(|((symbol, addend), offset)| Relocation { offset, r_type: elf::R_X86_64_64, symbol, addend });
        object.add_section(Section {
            sh_type,
            sh_addralign: 8,
            relocations: relocations.collect(),
            ..Section::new(name.as_bytes(), elf::SHF_ALLOC | elf::SHF_WRITE, zeros)
        });
    }
    Ok(())
}

fn unnamed_function(section: SectionId, addresses: Range<u64>) -> Symbol<'static> {
    Symbol {
        name: format!("{:#x}", addresses.start).into_bytes().into(),
        st_type: elf::STT_FUNC,
        section: Some(section),
        value: addresses.start,
        size: addresses.end - addresses.start,
        ..Symbol::default()
    }
}
