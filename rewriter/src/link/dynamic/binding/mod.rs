//! Binds the symbols of shared objects as the dynamic linker would, by naming them so that the static one agrees.
//!
//! The program's own definitions come first, then each library's in the order of the search. The first
//! default definition of a name keeps that name. Any other gets one of its own, which the references
//! to its version are given too. So does one that would take the place of a function inside the C library.

mod copies;
mod outcome;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use object::read::archive::ArchiveFile;
use object::read::elf::Sym;
use object::{LittleEndian as LE, elf};

use super::directory;
use super::stand_ins::{OLD_PREFIX, stand_in};
use crate::elf::{Object, Symbol};
use crate::link::images::{self, ImageLayout};
use crate::link::libraries::{self, Library, Loading, Role};
use crate::link::{Request, Unit};
use crate::read::input;
use crate::read::shared_object::{self, DynamicSymbol, FINI_SECTION, INIT_SECTION, SharedObject};
use crate::write::image_table;

pub use copies::{Copy, Original};

/// An executable calls this, and gets the function of `program/dynamic.c` with the second name.
const START_MAIN: [&[u8]; 2] = [b"__libc_start_main", b"__sfi_start_main"];

/// The manual lets a program replace these, and glibc then uses the replacements itself.
const ALLOCATOR: [&[u8]; 11] = [
    b"malloc",
    b"free",
    b"calloc",
    b"realloc",
    b"aligned_alloc",
    b"malloc_usable_size",
    b"memalign",
    b"posix_memalign",
    b"pvalloc",
    b"valloc",
    b"cfree",
];

/// The dynamic linker's, which `runtime.s` stands in for.
const TLS_GET_ADDR: &[u8] = b"__tls_get_addr";

#[derive(Clone, Copy)]
struct Definition<'a> {
    library: usize,
    symbol: DynamicSymbol<'a>,
}

#[derive(Default)]
pub struct Bindings<'a> {
    libraries: &'a [Library],
    symbols: Vec<Vec<DynamicSymbol<'a>>>,
    /// For each plugin, by its index, the place in its own search of each library that it needs.
    scopes: HashMap<usize, HashMap<usize, usize>>,
    /// In the order of the search.
    definitions: HashMap<&'a [u8], Vec<Definition<'a>>>,
    /// What the program defines for libraries to see.
    interposed: HashSet<Vec<u8>>,
    /// What it defines for itself alone.
    hidden: HashSet<Vec<u8>>,
    /// The hidden names that a library's definition could not answer to without harm. Each of the others has a
    /// strong definition in an archive's member, which wins by itself if the linker takes that member.
    reserved: HashSet<Vec<u8>>,
    /// What a member of the user's archives defines, and so may be the program's.
    optional: HashSet<Vec<u8>>,
    /// What any archive defines.
    archived: HashSet<&'a [u8]>,
    /// The program's common symbols that a library's variable stands for.
    tentative: HashSet<Vec<u8>>,
    /// What glibc's archives define, and its shared form would keep using whoever else defined it.
    internal: HashSet<&'a [u8]>,
    /// The names in an archive of each address in the library that it stands in for.
    aliases: HashMap<(usize, u64), Vec<&'a [u8]>>,
    /// The functions of `dlfcn.c` that anything calls.
    lookups: HashSet<&'static [u8]>,
    /// The names of archived symbols that the inputs hold as strings, and so may give to `dlsym`.
    spelled: HashSet<&'a [u8]>,
}

impl<'a> Bindings<'a> {
    pub fn new(libraries: &'a [Library], units: &'a [Unit], request: &Request) -> Result<Self> {
        let mut bindings = Self { libraries, ..Self::default() };
        bindings.interposed.extend(request.imports.iter().map(|name| name.as_bytes().to_vec()));
        for (index, library) in libraries.iter().enumerate() {
            let symbols = SharedObject::parse(&library.bytes).and_then(|file| file.symbols());
            let symbols = symbols.with_context(|| library.path.display().to_string())?;
            for &symbol in symbols.iter().filter(|symbol| symbol.is_exported()) {
                let definitions = bindings.definitions.entry(symbol.name).or_default();
                anyhow::ensure!(
                    definitions.len() < crate::limits::LIBRARIES,
                    "{}: {} has too many definitions",
                    library.path.display(),
                    crate::elf::text(symbol.name)
                );
                definitions.push(Definition { library: index, symbol });
            }
            bindings.note_lookups(symbols.iter().filter(|it| !it.is_defined()).map(|it| it.name));
            bindings.symbols.push(symbols);
            match library.loading {
                // The module has a `main` of its own, which leads to the executable's.
                Loading::Program => [&mut bindings.hidden, &mut bindings.reserved].into_iter().for_each(|names| {
                    names.insert(b"main".into());
                }),
                Loading::WithPlugin(plugin) if plugin == index => {
                    bindings.scopes.insert(index, libraries::scope(libraries, index).into_iter().zip(0..).collect());
                }
                _ => {}
            }
        }
        for (index, unit) in units.iter().enumerate() {
            if libraries.iter().all(|library| library.role != Role::Linked(index)) {
                bindings.add_static(unit)?;
            }
        }
        for (index, library) in libraries.iter().enumerate().filter(|(_, it)| matches!(it.role, Role::Replaced(_))) {
            bindings.add_replaced(index).with_context(|| library.path.display().to_string())?;
        }
        bindings.internal.retain(|name| !ALLOCATOR.contains(&name.strip_prefix(b"__libc_").unwrap_or(name)));
        if bindings.lookups.iter().any(|name| name.ends_with(b"sym")) {
            for (index, unit) in units.iter().enumerate().filter(|(_, unit)| !unit.is_runtime) {
                let library = libraries.iter().find(|library| library.role == Role::Linked(index));
                let names = directory::names_in(library.map_or(&unit.file.bytes, |it| &it.bytes));
                bindings.spelled.extend(names.filter(|name| bindings.archived.contains(name)));
            }
        }
        Ok(bindings)
    }

    fn note_lookups<'n>(&mut self, references: impl Iterator<Item = &'n [u8]>) {
        self.lookups.extend(references.filter_map(|name| directory::FUNCTIONS.into_iter().find(|&it| it == name)));
    }

    fn add_replaced(&mut self, index: usize) -> Result<()> {
        let (library, symbols) = (&self.libraries[index], &self.symbols[index]);
        let is_usable = |it: &&DynamicSymbol| it.is_exported() && !it.is_superseded && !it.is_thread_local();
        for symbol in symbols.iter().filter(is_usable).filter(|it| self.archived.contains(it.name)) {
            self.aliases.entry((index, symbol.entry.st_value(LE))).or_default().push(symbol.name);
        }
        if input::part_of_glibc(&library.name).is_some() {
            for relocation in SharedObject::parse(&library.bytes)?.relocations()? {
                let symbol = &symbols[relocation.symbol];
                symbol.is_defined().then(|| self.internal.remove(symbol.name));
            }
        }
        Ok(())
    }

    fn add_static(&mut self, unit: &'a Unit) -> Result<()> {
        if unit.file.is_archive() {
            let index = ArchiveFile::parse(&*unit.file.bytes).and_then(|archive| archive.symbols());
            let names = index.and_then(|it| it.into_iter().flatten().map(|symbol| Ok(symbol?.name())).collect());
            let names: Vec<_> =
                names.with_context(|| format!("{}: truncated or damaged archive", unit.file.path.display()))?;
            self.internal.extend(names.iter().filter(|_| unit.is_glibc()));
            self.archived.extend(names);
        }
        if unit.is_runtime {
            return Ok(());
        }
        for member in unit.file.members()?.iter().filter(|member| member.is_object()) {
            let object = Object::read(&member.bytes).with_context(|| member.description())?;
            self.note_lookups(object.symbols.iter().filter(|it| it.is_undefined()).map(|it| &*it.name));
            for symbol in object.symbols.iter().filter(|symbol| !symbol.is_local()) {
                let is_hidden = matches!(symbol.st_other.visibility(), elf::STV_HIDDEN | elf::STV_INTERNAL);
                if is_hidden && !(unit.is_optional() && symbol.section.is_some() && symbol.st_bind == elf::STB_GLOBAL) {
                    self.reserved.insert(symbol.name.to_vec());
                }
                let names = match () {
                    _ if symbol.is_undefined() => continue,
                    _ if is_hidden => &mut self.hidden,
                    _ if self.is_tentative(symbol) => &mut self.tentative,
                    _ if unit.is_optional() => &mut self.optional,
                    _ => &mut self.interposed,
                };
                names.insert(symbol.name.to_vec());
            }
            // The linker defines the bounds of a section for the program, as it did for each library.
            for section in object.sections.iter().filter(|it| it.is_loaded() && !it.name.starts_with(b".")) {
                let bounds = [&b"__start_"[..], b"__stop_"].map(|prefix| [prefix, &section.name].concat());
                self.reserved.extend(bounds.clone());
                if unit.is_optional() { &mut self.hidden } else { &mut self.interposed }.extend(bounds);
            }
        }
        Ok(())
    }

    /// Whether it is a common symbol, and a library has a variable of that name that is large enough.
    fn is_tentative(&self, symbol: &Symbol) -> bool {
        let serves = |it: &Definition| {
            let entry = it.symbol.entry;
            !self.is_replaced(it)
                && (entry.st_bind(), entry.st_type()) == (elf::STB_GLOBAL, elf::STT_OBJECT)
                && entry.st_size(LE) >= symbol.size
        };
        symbol.section.is_none()
            && symbol.special != elf::SHN_ABS
            && self.plain(&symbol.name).is_some_and(|it| serves(&it))
    }

    /// Edits the rewritten form of a library for this link.
    pub fn apply(&self, index: usize, rewritten: &[u8]) -> Result<(Vec<u8>, ImageLayout)> {
        let mut object = Object::read(rewritten)?;
        image_table::upgrade(&mut object)?;
        let is_bound = |symbol: &&DynamicSymbol| symbol.is_exported() || !symbol.is_defined();
        let by_label: HashMap<_, _> = self.symbols[index].iter().filter(is_bound).map(|it| (it.label(), *it)).collect();
        let mut definitions = Vec::new();
        for symbol in object.symbols.iter_mut().filter(|symbol| !symbol.is_local()) {
            let Some(&dynamic) = by_label.get(&*symbol.name) else { continue };
            let found = self.look_up(index, &dynamic);
            let name = self.name_for(&dynamic, found);
            if dynamic.is_defined() {
                let own = Definition { library: index, symbol: dynamic };
                symbol.name = self.name_of(own).into();
                if self.is_plain(own) && self.is_hidden_only_if_fetched(dynamic.name) {
                    definitions.push(Symbol { name: dynamic.name.into(), ..symbol.clone() });
                }
                if self.must_prevail(own) {
                    symbol.st_bind = elf::STB_GLOBAL;
                }
                if *symbol.name == *name {
                    continue;
                }
                // The library's own references go elsewhere, but another's may still come here.
                let st_type = if symbol.st_type == elf::STT_TLS { elf::STT_TLS } else { elf::STT_NOTYPE };
                definitions.push(std::mem::replace(symbol, Symbol { st_type, ..Symbol::default() }));
            }
            symbol.name = name.into();
            // A weak reference would fetch no member from an archive.
            if found.is_some() || dynamic.is_defined() {
                symbol.st_bind = elf::STB_GLOBAL;
            }
        }
        object.symbols.extend(definitions);
        if self.uses_directory() {
            directory::mark_ranges(&mut object, index);
        }
        self.place_initialisers(&mut object, index);
        shared_object::name_after(&mut object, &self.libraries[index].name, index);
        let image = images::cut(&mut object, &SharedObject::parse(&self.libraries[index].bytes)?, index)?;
        Ok((object.write()?, image))
    }

    /// The linker script runs the lists of an ordinary library, which keep their names.
    fn place_initialisers(&self, object: &mut Object, index: usize) {
        let library = &self.libraries[index];
        // Natively it is this function that runs a program's constructors. A static program has its own.
        let is_started = || self.symbols[index].iter().any(|it| it.name == START_MAIN[0] && !it.is_defined());
        if library.loading == Loading::Program && is_started() {
            for (list, array) in [(INIT_SECTION, ".init_array"), (FINI_SECTION, ".fini_array")] {
                object
                    .section_named(list.as_bytes())
                    .into_iter()
                    .for_each(|id| object[id].name = array.as_bytes().into());
            }
        } else if library.loading != Loading::AtStart {
            directory::defer_initialisers(object, index);
        }
    }

    fn is_replaced(&self, definition: &Definition) -> bool {
        matches!(self.libraries[definition.library].role, Role::Replaced(_))
    }

    /// Those that the link can really supply.
    fn definitions_of(&self, name: &[u8]) -> impl Iterator<Item = Definition<'a>> + Clone {
        let is_archived = self.archived.contains(name);
        let all = self.definitions.get(name).into_iter().flatten().copied();
        all.filter(move |it| is_archived || !self.is_replaced(it) || self.substitutes(*it).next().is_some())
    }

    fn look_up(&self, library: usize, reference: &DynamicSymbol) -> Option<Definition<'a>> {
        let found = self.search(library, reference)?;
        // A process has one variable for each unique name, whatever the versions.
        let is_unique = |it: &Definition| it.symbol.entry.st_bind() == elf::STB_GNU_UNIQUE;
        if is_unique(&found) { self.definitions_of(reference.name).find(is_unique) } else { Some(found) }
    }

    /// What started with the program comes first, and then what the library's own plugin needs. Any other plugin may
    /// have been opened with `RTLD_GLOBAL`, which only a reference that cannot do without it counts on.
    fn search(&self, library: usize, reference: &DynamicSymbol) -> Option<Definition<'a>> {
        let all = self.definitions_of(reference.name);
        let is_global = |it: &Definition| !matches!(self.libraries[it.library].loading, Loading::WithPlugin(_));
        let local = || {
            let Loading::WithPlugin(plugin) = self.libraries[library].loading else { return None };
            let mut placed: Vec<_> =
                all.clone().filter_map(|it| Some((self.scopes.get(&plugin)?.get(&it.library)?, it))).collect();
            placed.sort_by_key(|&(place, _)| place);
            self.choose(reference, placed.into_iter().map(|(_, it)| it))
        };
        let any =
            || self.choose(reference, all.clone().filter(|it| !reference.entry.is_weak() || self.is_replaced(it)));
        self.choose(reference, all.clone().filter(is_global)).or_else(local).or_else(any)
    }

    fn choose(
        &self,
        reference: &DynamicSymbol,
        mut definitions: impl Iterator<Item = Definition<'a>>,
    ) -> Option<Definition<'a>> {
        if let Some(wanted) = reference.version {
            return definitions.find(|it| it.symbol.version.is_none_or(|version| version.name == wanted.name));
        }
        // It was linked before the other library had versions, so it means the oldest.
        let is_oldest = |it: &Definition| !self.is_replaced(it) && it.symbol.version.is_some_and(|it| it.is_first);
        let mut candidates = definitions.filter(|it| is_oldest(it) || !it.symbol.is_superseded).peekable();
        let first = candidates.peek()?.library;
        candidates.take_while(|it| it.library == first).min_by_key(|it| !is_oldest(it))
    }

    /// The definition that the program gets by this name.
    fn plain(&self, name: &[u8]) -> Option<Definition<'a>> {
        self.definitions_of(name).find(|it| !it.symbol.is_superseded && !self.libraries[it.library].is_deferred())
    }

    fn is_plain(&self, definition: Definition) -> bool {
        self.plain(definition.symbol.name).is_some_and(|it| std::ptr::eq(it.symbol.entry, definition.symbol.entry))
    }

    fn is_hidden_only_if_fetched(&self, name: &[u8]) -> bool {
        self.hidden.contains(name) && !self.reserved.contains(name) && !self.interposed.contains(name)
    }

    fn name_of(&self, definition: Definition) -> Vec<u8> {
        let DynamicSymbol { name, version, .. } = definition.symbol;
        let is_taken = self.hidden.contains(name) || self.interposed.contains(name) || self.is_internal(name);
        if !is_taken && self.is_plain(definition) {
            return name.to_vec();
        }
        [name, format!(".{}.", definition.library).as_bytes(), version.map_or(b"", |it| it.name)].concat()
    }

    fn name_for(&self, reference: &DynamicSymbol, found: Option<Definition>) -> Vec<u8> {
        let name = reference.name;
        let bound = match found {
            _ if self.interposed.contains(name) || name == TLS_GET_ADDR => Some(name.to_vec()),
            Some(definition) if self.is_replaced(&definition) => self.static_form(definition),
            Some(definition) => Some(self.name_of(definition)),
            None => self.optional.contains(name).then(|| name.to_vec()),
        };
        bound.unwrap_or_else(|| reference.unbound_name())
    }

    /// Whether the C library keeps this name to itself, so that a shared object's definition needs another.
    fn is_internal(&self, name: &[u8]) -> bool {
        self.internal.contains(name)
            && ![&self.optional, &self.tentative, &self.hidden].iter().any(|it| it.contains(name))
    }

    /// The name in the link of a definition in a library that an archive stands in for.
    fn static_form(&self, definition: Definition<'a>) -> Option<Vec<u8>> {
        let DynamicSymbol { name, entry, is_superseded, .. } = definition.symbol;
        if self.uses_directory() && directory::FUNCTIONS.contains(&name) {
            return Some([b"__sfi_", name].concat());
        }
        if name == START_MAIN[0] && self.libraries.iter().any(|it| it.loading == Loading::Program) {
            return Some(START_MAIN[1].into());
        }
        // An archive has only the default version of a name. With no default, it has what was kept for old programs.
        let mut defaults = self.definitions_of(name).filter(|it| self.is_replaced(it) && !it.symbol.is_superseded);
        let is_same =
            |it: Definition| it.library == definition.library && it.symbol.entry.st_value(LE) == entry.st_value(LE);
        let is_archived = self.archived.contains(name) && (!is_superseded || defaults.next().is_none_or(is_same));
        let is_free = |name: &Vec<u8>| {
            !self.interposed.contains(name)
                && (self.is_internal(name) || self.plain(name).is_none_or(|it| self.is_replaced(&it)))
        };
        let free = is_archived.then(|| name.to_vec()).into_iter().chain(self.substitutes(definition)).find(is_free);
        // The program's own `memmove` has taken the place of the archive's, and serves as well for an old `memcpy`.
        free.or_else(|| stand_in(&definition.symbol).filter(|other| other != name && self.interposed.contains(other)))
    }

    /// The names of what is the same code or data as a replaced definition, or does the same.
    fn substitutes(&self, Definition { library, symbol }: Definition) -> impl Iterator<Item = Vec<u8>> {
        let aliases = self.aliases.get(&(library, symbol.entry.st_value(LE))).filter(|_| !symbol.is_thread_local());
        let other = stand_in(&symbol).filter(|name| name.starts_with(OLD_PREFIX) || self.archived.contains(&name[..]));
        aliases.into_iter().flatten().map(|name| name.to_vec()).chain(other)
    }

    /// A weak definition would silently lose to a common symbol, or to a member that is fetched from an archive.
    fn must_prevail(&self, definition: Definition) -> bool {
        let name = definition.symbol.name;
        definition.symbol.entry.st_bind() == elf::STB_GLOBAL
            && !self.interposed.contains(name)
            && !self.optional.contains(name)
            && (self.tentative.contains(name)
                || self.definitions_of(name).any(|it| self.is_replaced(&it) && !it.symbol.is_superseded))
    }
}
