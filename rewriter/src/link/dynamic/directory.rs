//! What `dlopen`, `dlsym` and `dladdr` need to know of each library and symbol.

use object::elf;

use crate::elf::{Object, SectionId, Symbol};
use crate::read::shared_object::{FINI_SECTION, IMAGE_SECTION, INIT_SECTION};
use crate::write::relink::LAZY_STATE_SECTION;

/// `dlfcn.c` has each of these, after `__sfi_`.
pub const FUNCTIONS: [&[u8]; 9] = [
    b"backtrace_symbols",
    b"backtrace_symbols_fd",
    b"dlopen",
    b"dlsym",
    b"dlvsym",
    b"dladdr",
    b"dlinfo",
    b"dlclose",
    b"dlerror",
];

/// The linker keeps a library's sections of each kind together.
pub const KINDS: [&[u8]; 3] = [IMAGE_SECTION.as_bytes(), b".text", LAZY_STATE_SECTION];

/// The lists that `dlopen` runs for a plugin. Their bounds are numbered after the kinds.
pub const LISTS: [&str; 2] = [INIT_SECTION, FINI_SECTION];

/// No function of the C library has a longer name.
const LONGEST_NAME: usize = 48;

pub struct Entry<'a> {
    pub name: &'a [u8],
    pub version: &'a [u8],
    pub is_superseded: bool,
    /// It may be an IFUNC, for which the linker gives no size, and the usual address only to a pointer.
    pub is_indirect: bool,
    /// What the linker calls it.
    pub symbol: Vec<u8>,
}

/// Every name that the bytes hold as a C string. A linker lets one string be the end of another.
pub fn names_in(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|&byte| byte == 0).flat_map(|string| {
        let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
        let length = string.iter().rev().take(LONGEST_NAME).take_while(is_in_name).count();
        (2..=length).map(move |length| &string[string.len() - length..])
    })
}

pub fn bound(library: usize, kind: usize, end: &str) -> Vec<u8> {
    format!("__sfi_library.{library}.{kind}.{end}").into()
}

/// Gives a rewritten library the symbols that say where it is.
pub fn mark_ranges(object: &mut Object, library: usize) {
    let sections_of = |kind: &[u8]| -> Vec<SectionId> {
        object.section_ids().filter(|&id| object[id].is_loaded() && object[id].name.starts_with(kind)).collect()
    };
    let mut sections = KINDS.map(sections_of);
    sections[0].retain(|&id| object[id].sh_flags.contains(elf::SHF_WRITE));
    let size = |id: SectionId| object[id].zero_fill.max(object[id].data.len() as u64);
    let mut marks = Vec::new();
    for (kind, own) in sections.iter().enumerate() {
        let places = match &own[..] {
            [] => [(sections[0].first().copied(), 0); 2],
            [first, ..] => [(Some(*first), 0), (own.last().copied(), size(own[own.len() - 1]))],
        };
        for (end, (section, value)) in ["start", "end"].into_iter().zip(places) {
            let name = bound(library, kind, end).into();
            marks.push(Symbol { name, st_bind: elf::STB_GLOBAL, section, value, ..Symbol::default() });
        }
    }
    object.symbols.extend(marks);
}

/// Makes plain data of a library's lists of constructors and destructors, with symbols that say where they are.
pub fn defer_initialisers(object: &mut Object, library: usize) {
    for (list, kind) in LISTS.into_iter().zip(KINDS.len()..) {
        let Some(id) = object.section_named(list.as_bytes()) else { continue };
        (object[id].name, object[id].sh_type) = (b".data.rel.ro".into(), elf::SHT_PROGBITS);
        for (end, value) in [("start", 0), ("end", object[id].data.len() as u64)] {
            let name = bound(library, kind, end).into();
            object.add_symbol(Symbol { name, st_bind: elf::STB_GLOBAL, section: Some(id), value, ..Symbol::default() });
        }
    }
}
