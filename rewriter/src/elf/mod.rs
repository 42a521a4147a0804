//! A relocatable object that passes can edit.
//!
//! Sections and symbols keep their index for as long as the object is in memory. The tables that
//! only describe others (symbols, strings, relocations, group members) are made again on writing.

pub mod image;
mod read;
pub mod records;
mod relocation;
mod splice;
mod write;

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use object::elf;

pub use read::{BITCODE_ADVICE, SHARED_MEMBER};
pub use relocation::{field_size, is_absolute, is_got_entry, is_pc_relative};
pub use splice::{Splice, Spliced};

/// It has a module's notes.
pub const NOTE_SECTION: &str = ".note.sfi";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SectionId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SymbolId(pub u32);

/// An offset in a section as it was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub section: SectionId,
    pub offset: i64,
}

pub struct Object<'data> {
    os_abi: elf::OsAbi,
    pub sections: Vec<Section<'data>>,
    pub symbols: Vec<Symbol<'data>>,
    section_symbols: HashMap<SectionId, SymbolId>,
    /// Only while a shared object is being rewritten.
    pub image: Option<image::Image>,
}

#[derive(Clone, Default)]
pub struct Section<'data> {
    pub name: Cow<'data, [u8]>,
    /// `SHT_NULL` for a section that is not to be written.
    pub sh_type: elf::SectionType,
    pub sh_flags: elf::SectionFlags,
    pub sh_addralign: u64,
    pub sh_entsize: u64,
    /// Never compressed.
    pub data: Cow<'data, [u8]>,
    /// The size of an `SHT_NOBITS` section.
    pub zero_fill: u64,
    /// Sorted by offset, and each within `data`.
    pub relocations: Vec<Relocation>,
    /// The section that an `SHF_LINK_ORDER` section goes with.
    pub link: Option<SectionId>,
    pub group: Option<SectionId>,
    /// For an `SHT_GROUP` section, whose `data` is its flags word.
    pub signature: Option<SymbolId>,
}

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    pub offset: u64,
    pub r_type: elf::RelocationType,
    pub symbol: SymbolId,
    pub addend: i64,
}

#[derive(Clone, Default)]
pub struct Symbol<'data> {
    pub name: Cow<'data, [u8]>,
    pub st_type: elf::SymbolType,
    pub st_bind: elf::SymbolBind,
    pub st_other: elf::SymbolOther,
    pub section: Option<SectionId>,
    /// `SHN_UNDEF`, `SHN_ABS` or a common index, when there is no `section`.
    pub special: elf::SymbolSection,
    pub value: u64,
    pub size: u64,
}

impl SectionId {
    /// Its item among some that are in order of section. Those of a shared object have no gaps, and need no search.
    pub fn index_in<T>(self, items: &[T], section: impl Fn(&T) -> Self) -> Option<usize> {
        let guess = self.0.checked_sub(section(items.first()?).0)? as usize;
        match items.get(guess) {
            Some(item) if section(item) == self => Some(guess),
            _ => items.binary_search_by_key(&self, section).ok(),
        }
    }
}

impl<'data> Object<'data> {
    pub fn empty() -> Self {
        Self {
            os_abi: elf::ELFOSABI_NONE,
            sections: vec![Section::default()],
            symbols: vec![Symbol::default()],
            section_symbols: HashMap::new(),
            image: None,
        }
    }

    pub fn section_ids(&self) -> impl Iterator<Item = SectionId> + use<> {
        (0..self.sections.len() as u32).map(SectionId)
    }

    pub fn section_named(&self, name: &[u8]) -> Option<SectionId> {
        self.section_ids().find(|&id| !self[id].is_removed() && *self[id].name == *name)
    }

    pub fn has_dwarf(&self) -> bool {
        [&b".debug_info"[..], b".debug_line"].iter().any(|name| self.section_named(name).is_some())
    }

    pub fn add_section(&mut self, section: Section<'data>) -> SectionId {
        self.sections.push(section);
        SectionId(self.sections.len() as u32 - 1)
    }

    pub fn add_symbol(&mut self, symbol: Symbol<'data>) -> SymbolId {
        self.symbols.push(symbol);
        SymbolId(self.symbols.len() as u32 - 1)
    }

    /// The `STT_SECTION` symbol of a section, made if there is none.
    pub fn section_symbol(&mut self, section: SectionId) -> SymbolId {
        if let Some(&symbol) = self.section_symbols.get(&section) {
            return symbol;
        }
        let symbol = self.add_symbol(Symbol { st_type: elf::STT_SECTION, section: Some(section), ..Symbol::default() });
        self.section_symbols.insert(section, symbol);
        symbol
    }

    /// Where `symbol + addend` points, if this object defines the symbol in a section.
    pub fn place(&self, symbol: SymbolId, addend: i64) -> Option<Place> {
        let symbol = &self[symbol];
        Some(Place { section: symbol.section?, offset: (symbol.value as i64).wrapping_add(addend) })
    }

    /// Names a place for an error message, as `inflate+0x4c`.
    pub fn describe(&self, place: Place) -> String {
        let named = self.symbols.iter().filter(|symbol| {
            symbol.section == Some(place.section) && !symbol.name.is_empty() && symbol.value as i64 <= place.offset
        });
        let (name, start) = match named.max_by_key(|symbol| symbol.value) {
            Some(symbol) => (&symbol.name, symbol.value as i64),
            None => (&self[place.section].name, 0),
        };
        format!("{}+{:#x}", text(name), place.offset.wrapping_sub(start))
    }
}

impl<'data> Section<'data> {
    pub fn new(name: &'data [u8], sh_flags: elf::SectionFlags, data: Vec<u8>) -> Self {
        Self {
            name: name.into(),
            sh_type: elf::SHT_PROGBITS,
            sh_flags,
            sh_addralign: 1,
            data: data.into(),
            ..Self::default()
        }
    }

    pub fn is_removed(&self) -> bool {
        self.sh_type == elf::SHT_NULL
    }

    pub fn remove(&mut self) {
        *self = Self::default();
    }

    pub fn is_loaded(&self) -> bool {
        self.sh_flags.contains(elf::SHF_ALLOC)
    }

    pub fn is_code(&self) -> bool {
        self.is_loaded() && self.sh_flags.contains(elf::SHF_EXECINSTR)
    }

    pub fn is_debug(&self) -> bool {
        !self.is_loaded() && self.name.starts_with(b".debug_")
    }

    /// Whether it has this name, alone or before a dot.
    pub fn is_kind_of(&self, name: &[u8]) -> bool {
        self.name.strip_prefix(name).is_some_and(|rest| matches!(rest, [] | [b'.', ..]))
    }

    /// Any other name means something to the program or the linker.
    pub fn is_ordinary_code(&self) -> bool {
        self.is_code() && self.is_kind_of(b".text")
    }

    /// The relocations whose field starts in `start..end`.
    pub fn relocations_in(&self, start: u64, end: u64) -> &[Relocation] {
        let first = self.relocations.partition_point(|it| it.offset < start);
        let rest = &self.relocations[first..];
        &rest[..rest.partition_point(|it| it.offset < end)]
    }

    pub fn relocation_at(&self, offset: u64) -> Option<&Relocation> {
        self.relocations_in(offset, offset.saturating_add(1)).first()
    }
}

impl Symbol<'_> {
    pub fn place(&self) -> Option<Place> {
        Some(Place { section: self.section?, offset: self.value as i64 })
    }

    pub fn is_undefined(&self) -> bool {
        self.section.is_none() && self.special == elf::SHN_UNDEF
    }

    pub fn is_local(&self) -> bool {
        self.st_bind == elf::STB_LOCAL
    }

    pub fn is_function(&self) -> bool {
        matches!(self.st_type, elf::STT_FUNC | elf::STT_GNU_IFUNC)
    }

    /// Another object may call it, if it is in code.
    pub fn is_entry(&self) -> bool {
        self.is_function() || self.is_untyped_global()
    }

    /// Assembly often does not say whether a symbol is a function.
    pub fn is_untyped_global(&self) -> bool {
        self.st_type == elf::STT_NOTYPE && !self.is_local()
    }
}

/// Of several names for one address, that with the fewest is likeliest to be the one that the programmer wrote.
pub fn leading_underscores(name: &[u8]) -> usize {
    name.iter().take_while(|&&byte| byte == b'_').count()
}

/// Without `@VERSION`.
pub fn unversioned(name: &[u8]) -> &[u8] {
    name.split(|&byte| byte == b'@').next().unwrap_or(name)
}

/// A name from a file, for a message.
pub fn text(name: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(name)
}

impl<'data> Index<SectionId> for Object<'data> {
    type Output = Section<'data>;
    fn index(&self, id: SectionId) -> &Self::Output {
        &self.sections[id.0 as usize]
    }
}

impl IndexMut<SectionId> for Object<'_> {
    fn index_mut(&mut self, id: SectionId) -> &mut Self::Output {
        &mut self.sections[id.0 as usize]
    }
}

impl<'data> Index<SymbolId> for Object<'data> {
    type Output = Symbol<'data>;
    fn index(&self, id: SymbolId) -> &Self::Output {
        &self.symbols[id.0 as usize]
    }
}

impl IndexMut<SymbolId> for Object<'_> {
    fn index_mut(&mut self, id: SymbolId) -> &mut Self::Output {
        &mut self.symbols[id.0 as usize]
    }
}
