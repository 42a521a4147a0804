//! What the bindings mean for the rest of the link.

use std::collections::{BTreeSet, HashSet};

use object::read::elf::Sym;
use object::{LittleEndian as LE, elf};

use super::{Bindings, Definition, Original};
use crate::link::dynamic::directory::{self, Entry};
use crate::link::dynamic::stand_ins::OLD_PREFIX;
use crate::link::interface::Renames;
use crate::link::libraries::{Library, Loading, Role};
use crate::read::shared_object::DynamicSymbol;

impl<'a> Bindings<'a> {
    pub fn libraries(&self) -> &[Library] {
        self.libraries
    }

    pub fn uses_directory(&self) -> bool {
        !self.lookups.is_empty()
    }

    /// For the references of every object and archive but the C library.
    pub fn renames(&self) -> Renames {
        let internal = self.internal.iter().filter(|name| self.is_internal(name)).filter_map(|name| self.plain(name));
        let lookups = directory::FUNCTIONS.into_iter().filter_map(|name| self.plain(name));
        let lookups =
            lookups.filter(|it| !self.optional.contains(it.symbol.name) && !self.hidden.contains(it.symbol.name));
        let definitions = internal.filter(|it| !self.is_replaced(it)).chain(lookups);
        let pairs = definitions.map(|it| (it.symbol.name.to_vec(), self.name_for(&it.symbol, Some(it))));
        pairs.filter(|(name, meant)| name != meant).collect()
    }

    /// What the libraries use of `old_versions.c`, without its prefix.
    pub fn old_versions(&self) -> BTreeSet<Vec<u8>> {
        let references = self.linked_symbols().filter(|(_, it)| !it.is_defined());
        let found = references.filter_map(|(library, it)| self.look_up(library, it)).filter(|it| self.is_replaced(it));
        let program = self.libraries.iter().position(|it| it.loading == Loading::Program);
        let copies = program.and_then(|program| self.copies(program, |_| None).ok()).into_iter().flatten();
        let copied = copies.map(|copy| match copy.original {
            Original::Named(name) | Original::Archived(name) => name,
        });
        let names = found.filter_map(|it| self.static_form(it)).chain(copied);
        names.filter_map(|name| Some(name.strip_prefix(OLD_PREFIX)?.to_vec())).collect()
    }

    /// Each with its library.
    /// The names that shared objects use, and that only an archive in place of a library, such as glibc's, can define.
    pub fn archived_references(&self) -> HashSet<&'a [u8]> {
        let is_own = |name: &[u8]| [&self.interposed, &self.optional, &self.hidden].iter().any(|it| it.contains(name));
        let references = self.linked_symbols().map(|(_, it)| it).filter(|it| !it.is_defined() && !is_own(it.name));
        let only_archived =
            |name: &&[u8]| self.archived.contains(name) && self.definitions_of(name).all(|it| self.is_replaced(&it));
        references.map(|it| it.name).filter(only_archived).collect()
    }

    fn linked_symbols(&self) -> impl Iterator<Item = (usize, &DynamicSymbol<'a>)> {
        let linked = (0..self.libraries.len()).filter(|&index| matches!(self.libraries[index].role, Role::Linked(_)));
        linked.flat_map(|index| self.symbols[index].iter().map(move |symbol| (index, symbol)))
    }

    /// What `dlsym` finds in the program: that which a library names, as in an executable.
    pub fn program_entries(&self) -> Vec<Entry<'a>> {
        let named = self
            .linked_symbols()
            .map(|(_, it)| it)
            .filter(|it| !it.is_thread_local() && self.interposed.contains(it.name));
        let names: BTreeSet<&[u8]> = named.map(|it| it.name).collect();
        names
            .into_iter()
            .map(|name| Entry { name, version: b"", is_superseded: false, is_indirect: true, symbol: name.into() })
            .collect()
    }

    /// What it finds in a library. An archive gives only the members that something may ask for.
    pub fn entries(&self, library: usize) -> Vec<Entry<'a>> {
        let entry = |&symbol: &DynamicSymbol<'a>| {
            let definition = Definition { library, symbol };
            let DynamicSymbol { name, is_superseded, .. } = symbol;
            let symbol_name = match self.is_replaced(&definition) {
                true if is_superseded || !self.spelled.contains(name) => return None,
                true => self.static_form(definition).filter(|it| !it.starts_with(OLD_PREFIX))?,
                false => self.name_of(definition),
            };
            let is_indirect = self.is_replaced(&definition)
                || symbol.entry.st_type() == elf::STT_GNU_IFUNC
                || self.optional.contains(name);
            Some(Entry {
                name,
                version: symbol.version.map_or(b"", |it| it.name),
                is_superseded,
                is_indirect,
                symbol: symbol_name,
            })
        };
        let has_address =
            |it: &&DynamicSymbol| it.is_exported() && !it.is_thread_local() && it.entry.st_shndx(LE) != elf::SHN_ABS;
        self.symbols[library].iter().filter(has_address).filter_map(entry).collect()
    }
}
