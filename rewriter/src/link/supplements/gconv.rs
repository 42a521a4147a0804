//! Makes an archive of glibc's gconv modules, the shared objects that convert between character sets.
//!
//! There are hundreds, and a program uses few. So unlike other shared objects they take no part in a domain's start.
//! Each one's image starts as zeros, and its bytes wait among the constants, which domains share. An entry in a table
//! lets `gconv.c` fill the image in when `iconv` asks for it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use object::elf;
use rayon::prelude::*;

use crate::elf::unversioned;
use crate::elf::{Object, Relocation, Section, SectionId, SymbolId};
use crate::files;
use crate::link::cache::Cache;
use crate::policy::Policy;
use crate::read::input::{self, File};
use crate::read::shared_object::{self, FINI_SECTION, IMAGE_SECTION, INIT_SECTION, SharedObject, ZEROS_SECTION};
use crate::write::exact;

/// The linker script joins these into the table.
const ENTRY_SECTION: &[u8] = b".sfi.gconv";

/// What glibc looks up in a module, in the order of the fields of `struct module`.
const FUNCTIONS: [&[u8]; 3] = [b"gconv", b"gconv_init", b"gconv_end"];

/// Zeros are left out in blocks of this many.
const BLOCK_SIZE: usize = 64;

/// The modules for the encodings of glibc's own locales, and for Shift JIS, which Japanese systems often add.
const OF_LOCALES: &str = "ARMSCII-8 BIG5 BIG5HKSCS CP1251 CP1255 CP932 EUC-CN EUC-JP EUC-KR EUC-TW GB18030 GBK \
    GEORGIAN-PS ISO8859-1 ISO8859-2 ISO8859-3 ISO8859-5 ISO8859-6 ISO8859-7 ISO8859-8 ISO8859-9 ISO8859-10 ISO8859-13 \
    ISO8859-14 ISO8859-15 KOI8-R KOI8-T KOI8-U PT154 RK1048 SJIS TIS-620";

#[derive(Clone, Copy, PartialEq)]
pub enum Converters {
    All,
    /// These take a fifth of the room.
    OfLocales,
}

/// What a C library has in its gconv folder. One that is installed without the folder has nothing.
pub struct Found {
    pub modules: Vec<File>,
    /// They say which module converts which character set.
    lists: Vec<File>,
    folders: [PathBuf; 2],
}

pub fn find(directory: &Path, which: Converters) -> Result<Found> {
    let folders = [directory.to_path_buf(), directory.join("gconv-modules.d")];
    let main_list = Some(directory.join("gconv-modules")).filter(|path| path.is_file());
    let lists = main_list.into_iter().chain(files_in(&folders[1], "conf")).map(|path| File::read(&path));
    let mut paths = match which {
        Converters::All => files_in(directory, "so"),
        Converters::OfLocales => OF_LOCALES.split(' ').map(|name| directory.join(format!("{name}.so"))).collect(),
    };
    paths.retain(|path| path.is_file());
    let mut modules = Vec::new();
    // The list grows by the libraries of tables that several modules share.
    while let Some(path) = paths.get(modules.len()) {
        let module = File::read(path)?;
        let needed = SharedObject::parse(&module.bytes).and_then(|file| file.needed());
        for name in needed.with_context(|| module.path.display().to_string())? {
            let path = directory.join(OsStr::from_bytes(name));
            if path.is_file() && !paths.contains(&path) {
                paths.push(path);
            }
        }
        modules.push(module);
    }
    Ok(Found { modules, lists: lists.collect::<Result<_>>()?, folders })
}

/// In order of name.
fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths: Vec<PathBuf> = paths.filter(|path| path.extension().is_some_and(|it| it == extension)).collect();
    paths.sort();
    paths
}

impl Found {
    /// A folder's date changes when a package adds to it.
    pub fn sources(&self) -> impl Iterator<Item = PathBuf> {
        let files = self.modules.iter().chain(&self.lists).map(|file| &file.path);
        files.chain(self.folders.iter().filter(|folder| folder.is_dir())).cloned()
    }

    /// `gconv.c`, with what it needs to be told.
    pub fn loader_source(&self, which: Converters) -> String {
        let lines = self.lists.iter().flat_map(|list| list.bytes.split(|&byte| byte == b'\n'));
        let entries = lines.map(<[u8]>::trim_ascii).filter(|line| !line.is_empty() && !line.starts_with(b"#"));
        let list: String =
            entries.flat_map(|line| line.iter().chain(b"\n")).map(|byte| format!("\\{byte:o}")).collect();
        let has_all = u8::from(which == Converters::All);
        format!("#define HAS_ALL {has_all}\n#define LIST \"{list}\"\n{}", include_str!("gconv.c"))
    }
}

pub fn cached_archive(modules: &[File], policy: Policy, cache: &Cache) -> Result<PathBuf> {
    let digests = modules.iter().flat_map(|module| [name_of(module), &module.bytes].map(blake3::hash));
    let key = File::new("gconv.a".into(), digests.flat_map(<[u8; 32]>::from).collect());
    cache.get_or_make(&key, "", policy, &(), || {
        let make = |module: &File| {
            let rewritten = files::rewrite(std::slice::from_ref(module), policy, &Default::default())?;
            let adapted = adapt(&rewritten, module).with_context(|| module.path.display().to_string())?;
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

fn adapt(rewritten: &[u8], module: &File) -> Result<Vec<u8>> {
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
    // The linker's output will not show where the jump tables lead, so a profile must leave this code where it is.
    if let Some(section) = object.section_named(exact::SECTION.as_bytes()) {
        object[section].remove();
    }
    shared_object::name_after(&mut object, name_of(module), 0);

    let image = object.section_named(IMAGE_SECTION.as_bytes()).context("not a shared object")?;
    let needed = SharedObject::parse(&module.bytes)?.needed()?;
    let lists =
        [strings(&[name_of(module)]), strings(&needed), runs(&object[image].data), relocations(&mut object, image)?];
    make_zeros(&mut object, image);
    let mut entry = constants(ENTRY_SECTION);
    add_distance(&mut entry, object.section_symbol(image), 0);
    for mut list in lists {
        list.data.to_mut().extend([0; 4]);
        let list = object.add_section(list);
        add_distance(&mut entry, object.section_symbol(list), 0);
    }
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

fn strings(names: &[&[u8]]) -> Section<'static> {
    Section { data: names.iter().flat_map(|name| [name, &b"\0"[..]].concat()).collect(), ..constants(b".rodata") }
}

/// A `struct run` for each stretch of the image that is not zeros. A third of an image is padding.
fn runs(image: &[u8]) -> Section<'static> {
    let is_empty = |block: &[u8]| block.iter().all(|&byte| byte == 0);
    let blocks: Vec<&[u8]> = image.chunks(BLOCK_SIZE).collect();
    let (mut data, mut offset) = (Vec::new(), 0);
    for run in blocks.chunk_by(|one, next| is_empty(one) == is_empty(next)) {
        let bytes = run.concat();
        let size = bytes.len() as u32;
        if !is_empty(run[0]) {
            data.extend([size, offset].into_iter().flat_map(u32::to_le_bytes).chain(bytes));
            data.resize(data.len().next_multiple_of(4), 0);
        }
        offset += size;
    }
    Section { data: data.into(), ..constants(b".rodata") }
}

/// The linker keeps an object's `.bss` sections in order, so the zeros at the image's end still follow it.
fn make_zeros(object: &mut Object, image: SectionId) {
    let section = &mut object[image];
    section.zero_fill = std::mem::take(&mut section.data).len() as u64;
    section.sh_type = elf::SHT_NOBITS;
    section.relocations.clear();
    for section in &mut object.sections {
        if [IMAGE_SECTION, ZEROS_SECTION].iter().any(|name| *section.name == *name.as_bytes()) {
            section.name = b".bss".into();
        }
    }
}

/// A `struct relocation` for each of the image's relocations.
fn relocations(object: &mut Object, image: SectionId) -> Result<Section<'static>> {
    let start = object.section_symbol(image);
    let mut list = constants(b".rodata");
    for &Relocation { offset, r_type, symbol, addend } in &object[image].relocations {
        let is_distance = match r_type {
            elf::R_X86_64_64 => false,
            elf::R_X86_64_PC32 => true,
            _ => bail!("a gconv module has a relocation of type {}", r_type.0),
        };
        // Only the start-up files have weak references, and no distance leads to a null pointer.
        if !(object[symbol].is_undefined() && object[symbol].st_bind == elf::STB_WEAK) {
            add_distance(&mut list, start, offset as i64);
            add_distance(&mut list, symbol, addend);
            list.data.to_mut().extend(u32::from(is_distance).to_le_bytes());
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
