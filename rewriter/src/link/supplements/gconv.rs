//! Makes an archive of glibc's gconv modules, the shared objects that convert between character sets.
//!
//! There are hundreds, and a program uses few. So unlike other shared objects they take no part in a domain's start:
//! each has an entry in a table, by which `gconv.c` finds it and fills in its pointers when `iconv` asks for it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use object::elf;
use rayon::prelude::*;

use crate::elf::{Object, Relocation, Section, SymbolId};
use crate::files;
use crate::guard::callees::unversioned;
use crate::link::cache::Cache;
use crate::policy::Policy;
use crate::read::input::{self, File};
use crate::read::shared_object::{self, FINI_SECTION, IMAGE_SECTION, INIT_SECTION};

/// The linker script joins these into the table.
const ENTRY_SECTION: &[u8] = b".sfi.gconv";

/// What glibc looks up in a module, in the order of the fields of `struct module`.
const FUNCTIONS: [&[u8]; 3] = [b"gconv", b"gconv_init", b"gconv_end"];

/// In order of name. A C library that is installed without the folder has none.
pub fn find(directory: &Path) -> Result<Vec<File>> {
    let paths = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths: Vec<PathBuf> = paths.filter(|path| path.extension().is_some_and(|it| it == "so")).collect();
    paths.sort();
    paths.iter().map(|path| File::read(path)).collect()
}

pub fn cached_archive(modules: &[File], policy: Policy, cache: &Cache) -> Result<PathBuf> {
    let digests = modules.iter().flat_map(|module| [name_of(module), &module.bytes].map(blake3::hash));
    let key = File { path: "gconv.a".into(), bytes: digests.flat_map(<[u8; 32]>::from).collect() };
    cache.get_or_make(&key, "", policy, &(), || {
        let make = |module: &File| {
            let rewritten = files::rewrite(std::slice::from_ref(module), policy, &Default::default())?;
            let adapted = adapt(&rewritten, name_of(module)).with_context(|| module.path.display().to_string())?;
            Ok(adapted.into())
        };
        let contents = modules.par_iter().map(make).collect::<Result<_>>()?;
        let members = modules.iter().map(File::members).collect::<Result<Vec<_>>>()?;
        input::pack(&[], &Vec::from_iter(members.into_iter().flatten()), contents)
    })
}

fn name_of(module: &File) -> &[u8] {
    module.path.file_name().unwrap_or_default().as_bytes()
}

fn adapt(rewritten: &[u8], name: &[u8]) -> Result<Vec<u8>> {
    let mut object = Object::read(rewritten)?;
    // The modules come from the same build as the static C library, so they mean the versions that it has.
    for symbol in object.symbols.iter_mut().filter(|symbol| symbol.is_undefined()) {
        symbol.name = unversioned(&symbol.name).to_vec().into();
    }
    // Their only constructors and destructors are those of the compiler's start-up files, which have nothing to do.
    for list in [INIT_SECTION, FINI_SECTION] {
        if let Some(section) = object.section_named(list.as_bytes()) {
            object[section] = constants(b".rodata");
        }
    }
    shared_object::name_after(&mut object, name, 0);

    let pointers = defer_pointers(&mut object)?;
    let pointer_count = pointers.relocations.len() as u32 / 2;
    let mut entry = constants(ENTRY_SECTION);
    for section in [Section { data: [name, b"\0"].concat().into(), ..constants(b".rodata") }, pointers] {
        let section = object.add_section(section);
        add_distance(&mut entry, object.section_symbol(section), 0);
    }
    entry.data.to_mut().extend(pointer_count.to_le_bytes());
    for function in FUNCTIONS {
        match object.symbols.iter().position(|it| *it.name == *function && !it.is_undefined()) {
            Some(index) => {
                object.symbols[index].st_bind = elf::STB_LOCAL;
                add_distance(&mut entry, SymbolId(index as u32), 0);
            }
            None => entry.data.to_mut().extend([0; 4]),
        }
    }
    object.add_section(entry);
    object.write()
}

/// Takes out the relocations that would have every new domain write to the image, and returns a list of them.
fn defer_pointers(object: &mut Object) -> Result<Section<'static>> {
    let image = object.section_named(IMAGE_SECTION.as_bytes()).context("not a shared object")?;
    let start = object.section_symbol(image);
    let pointers: Vec<_> = object[image].relocations.extract_if(.., |it| it.r_type == elf::R_X86_64_64).collect();
    let mut list = constants(b".rodata");
    for Relocation { offset, symbol, addend, .. } in pointers {
        // Only the start-up files have weak references, and no distance leads to a null pointer.
        if !(object[symbol].is_undefined() && object[symbol].st_bind == elf::STB_WEAK) {
            add_distance(&mut list, start, offset as i64);
            add_distance(&mut list, symbol, addend);
        }
    }
    Ok(list)
}

fn constants(name: &'static [u8]) -> Section<'static> {
    Section { sh_addralign: 4, ..Section::new(name, elf::SHF_ALLOC, Vec::new()) }
}

fn add_distance(section: &mut Section, symbol: SymbolId, addend: i64) {
    let offset = section.data.len() as u64;
    section.relocations.push(Relocation { offset, r_type: elf::R_X86_64_PC32, symbol, addend });
    section.data.to_mut().extend([0; 4]);
}
