//! The tables of libraries and symbols that `dlfcn.c` reads.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use object::elf;

use super::binding::Bindings;
use super::directory::{Entry, KINDS, LISTS, bound};
use crate::elf::{Object, Relocation, Section, SectionId, Symbol, SymbolId};
use crate::link::libraries::{Library, Role, scope};

/// Of `struct state`.
const STATE_SIZE: u64 = 16;

/// The object so far, with its sections.
struct Tables {
    object: Object<'static>,
    libraries: SectionId,
    symbols: SectionId,
    scopes: SectionId,
    strings: SectionId,
    pointers: SectionId,
}

pub fn object(bindings: &Bindings) -> Result<Vec<u8>> {
    let mut object = Object::empty();
    let [libraries, symbols, scopes, strings] = [(); 4].map(|()| {
        object.add_section(Section { sh_addralign: 4, ..Section::new(b".rodata", elf::SHF_ALLOC, Vec::new()) })
    });
    let pointers = Section::new(b".data.rel.ro", elf::SHF_ALLOC | elf::SHF_WRITE, Vec::new());
    let pointers = object.add_section(Section { sh_addralign: 8, ..pointers });
    let mut tables = Tables { object, libraries, symbols, scopes, strings, pointers };
    let start = tables.global(b"__sfi_libraries".into());
    tables.object[start].section = Some(libraries);

    let all = bindings.libraries();
    tables.add_library(None, bindings.program_entries(), (0..=all.len()).collect());
    for (index, library) in all.iter().enumerate() {
        // The program has the number zero.
        let scope = scope(all, index).into_iter().map(|index| index + 1).collect();
        tables.add_library(Some((index, library)), bindings.entries(index), scope);
    }
    let states = Section::new(b".bss", elf::SHF_ALLOC | elf::SHF_WRITE, Vec::new());
    let zero_fill = (all.len() as u64 + 1) * STATE_SIZE;
    let states = tables.object.add_section(Section { sh_type: elf::SHT_NOBITS, sh_addralign: 8, zero_fill, ..states });
    let start = tables.global(b"__sfi_library_states".into());
    tables.object[start].section = Some(states);
    tables.object.write()
}

impl Tables {
    fn add_library(&mut self, library: Option<(usize, &Library)>, mut entries: Vec<Entry>, scope: Vec<usize>) {
        let Self { libraries, symbols, scopes, pointers, .. } = *self;
        self.string(libraries, library.map_or(b"", |(_, it)| it.path.as_os_str().as_bytes()));
        self.string(libraries, library.map_or(b"", |(_, it)| &it.name));
        let linked = library.filter(|(_, it)| matches!(it.role, Role::Linked(_)));
        let is_deferred = library.is_some_and(|(_, it)| it.is_deferred());
        for (kind, end) in (0..KINDS.len() + LISTS.len()).flat_map(|kind| [(kind, "start"), (kind, "end")]) {
            let linked = linked.filter(|_| kind < KINDS.len() || is_deferred);
            let mark = self.global(linked.map_or(b"__executable_start".into(), |(index, _)| bound(index, kind, end)));
            self.field(libraries, elf::R_X86_64_PC32, mark, 0);
        }
        for (list, length) in [(symbols, entries.len()), (scopes, scope.len())] {
            self.end_of(libraries, list);
            self.number(libraries, length);
        }
        let needs = library.map(|(index, it)| it.needs.iter().filter(move |&&needed| needed != index));
        self.number(libraries, needs.into_iter().flatten().collect::<HashSet<_>>().len());
        self.number(libraries, is_deferred.into());
        scope.into_iter().for_each(|index| self.number(scopes, index));
        entries.sort_by_key(|entry| entry.name);
        for entry in entries {
            self.string(symbols, entry.name);
            self.string(symbols, entry.version);
            let symbol = self.global(entry.symbol);
            if entry.is_indirect {
                self.end_of(symbols, pointers);
                self.number(symbols, 0);
                self.field(pointers, elf::R_X86_64_64, symbol, 0);
                self.number(pointers, 0);
            } else {
                self.field(symbols, elf::R_X86_64_PC32, symbol, 0);
                self.field(symbols, elf::R_X86_64_SIZE32, symbol, 0);
            }
            self.number(symbols, usize::from(entry.is_superseded) | usize::from(entry.is_indirect) << 16);
        }
    }

    fn global(&mut self, name: Vec<u8>) -> SymbolId {
        self.object.add_symbol(Symbol { name: name.into(), st_bind: elf::STB_GLOBAL, ..Symbol::default() })
    }

    fn number(&mut self, section: SectionId, value: usize) {
        self.object[section].data.to_mut().extend((value as u32).to_le_bytes());
    }

    fn field(&mut self, section: SectionId, r_type: elf::RelocationType, symbol: SymbolId, addend: i64) {
        let offset = self.object[section].data.len() as u64;
        self.object[section].relocations.push(Relocation { offset, r_type, symbol, addend });
        self.number(section, 0);
    }

    /// Adds the distance to what comes next in `other`.
    fn end_of(&mut self, section: SectionId, other: SectionId) {
        let symbol = self.object.section_symbol(other);
        self.field(section, elf::R_X86_64_PC32, symbol, self.object[other].data.len() as i64);
    }

    fn string(&mut self, section: SectionId, string: &[u8]) {
        self.end_of(section, self.strings);
        self.object[self.strings].data.to_mut().extend(string.iter().chain(&[0]));
    }
}
