//! Binds the symbols of shared objects as the dynamic linker would, by naming them so that the static one agrees.
//!
//! The program's own definitions come first, then each library's in the order of the search. The first
//! default definition of a name keeps that name. Any other gets one of its own, which the references
//! to its version are given too.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use object::read::archive::ArchiveFile;
use object::read::elf::Sym;
use object::{LittleEndian as LE, elf};

use super::libraries::{Library, Role};
use super::{Request, Unit};
use crate::elf::{Object, Symbol};
use crate::shared::{self, DynamicSymbol, SharedFile};

/// glibc's old versions that are other code than the default, with the function that does the same. The old
/// `memcpy` lets its operands overlap. The rest differ in serving `matherr`, which no program can now turn on.
const EQUIVALENTS: [(&str, &str); 14] = [
    ("memcpy", "memmove"),
    ("exp", "exp"),
    ("expf", "expf"),
    ("exp2", "exp2"),
    ("exp2f", "exp2f"),
    ("exp10f", "exp10f"),
    ("log", "log"),
    ("logf", "logf"),
    ("log2", "log2"),
    ("log2f", "log2f"),
    ("pow", "pow"),
    ("powf", "powf"),
    ("hypot", "hypot"),
    ("hypotf", "hypotf"),
];
const OLDEST_GLIBC: &[u8] = b"GLIBC_2.2.5";

#[derive(Clone, Copy)]
struct Definition<'a> {
    library: usize,
    symbol: DynamicSymbol<'a>,
}

#[derive(Default)]
pub struct Bindings<'a> {
    libraries: &'a [Library],
    symbols: Vec<Vec<DynamicSymbol<'a>>>,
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
}

impl<'a> Bindings<'a> {
    pub fn new(libraries: &'a [Library], units: &'a [Unit], request: &Request) -> Result<Self> {
        let mut bindings = Self { libraries, ..Self::default() };
        bindings.interposed.extend(request.imports.iter().map(|name| name.as_bytes().to_vec()));
        for (index, library) in libraries.iter().enumerate() {
            let symbols = SharedFile::parse(&library.bytes).and_then(|file| file.symbols());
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
            bindings.symbols.push(symbols);
        }
        for (index, unit) in units.iter().enumerate() {
            if libraries.iter().all(|library| library.role != Role::Linked(index)) {
                bindings.add_static(unit)?;
            }
        }
        Ok(bindings)
    }

    fn add_static(&mut self, unit: &'a Unit) -> Result<()> {
        if unit.file.is_archive() {
            let index = ArchiveFile::parse(&*unit.file.bytes).and_then(|archive| archive.symbols());
            let names = index.and_then(|it| it.into_iter().flatten().map(|symbol| Ok(symbol?.name())).collect());
            let names: Vec<_> =
                names.with_context(|| format!("{}: truncated or damaged archive", unit.file.path.display()))?;
            self.archived.extend(names);
        }
        if unit.is_runtime {
            return Ok(());
        }
        for member in unit.file.members()?.iter().filter(|member| member.is_object()) {
            let object = Object::read(&member.bytes).with_context(|| member.description())?;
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
    pub fn apply(&self, index: usize, rewritten: &[u8]) -> Result<Vec<u8>> {
        let mut object = Object::read(rewritten)?;
        let is_bound = |symbol: &&DynamicSymbol| symbol.is_exported() || !symbol.is_defined();
        let by_label: HashMap<_, _> = self.symbols[index].iter().filter(is_bound).map(|it| (it.label(), *it)).collect();
        let mut definitions = Vec::new();
        for symbol in object.symbols.iter_mut().filter(|symbol| !symbol.is_local()) {
            let Some(&dynamic) = by_label.get(&*symbol.name) else { continue };
            let found = self.look_up(&dynamic);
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
        shared::name_after(&mut object, &self.libraries[index].name, index);
        object.write()
    }

    fn is_replaced(&self, definition: &Definition) -> bool {
        matches!(self.libraries[definition.library].role, Role::Replaced(_))
    }

    /// Those that the link can really supply.
    fn definitions_of(&self, name: &[u8]) -> impl Iterator<Item = Definition<'a>> + Clone {
        let is_archived = self.archived.contains(name);
        self.definitions.get(name).into_iter().flatten().copied().filter(move |it| is_archived || !self.is_replaced(it))
    }

    fn look_up(&self, reference: &DynamicSymbol) -> Option<Definition<'a>> {
        let found = self.search(reference)?;
        // A process has one variable for each unique name, whatever the versions.
        let is_unique = |it: &Definition| it.symbol.entry.st_bind() == elf::STB_GNU_UNIQUE;
        if is_unique(&found) { self.definitions_of(reference.name).find(is_unique) } else { Some(found) }
    }

    fn search(&self, reference: &DynamicSymbol) -> Option<Definition<'a>> {
        let mut definitions = self.definitions_of(reference.name);
        if let Some(wanted) = reference.version {
            return definitions.find(|it| it.symbol.version.is_none_or(|version| version.name == wanted.name));
        }
        // It was linked before the other library had versions, so it means the oldest.
        let is_oldest = |it: &Definition| !self.is_replaced(it) && it.symbol.version.is_some_and(|it| it.is_first);
        let candidates = definitions.filter(|it| is_oldest(it) || !it.symbol.is_superseded);
        candidates.min_by_key(|it| (it.library, !is_oldest(it)))
    }

    /// The definition that the program gets by this name.
    fn plain(&self, name: &[u8]) -> Option<Definition<'a>> {
        self.definitions_of(name).find(|it| !it.symbol.is_superseded)
    }

    fn is_plain(&self, definition: Definition) -> bool {
        self.plain(definition.symbol.name).is_some_and(|it| std::ptr::eq(it.symbol.entry, definition.symbol.entry))
    }

    fn is_hidden_only_if_fetched(&self, name: &[u8]) -> bool {
        self.hidden.contains(name) && !self.reserved.contains(name) && !self.interposed.contains(name)
    }

    fn name_of(&self, definition: Definition) -> Vec<u8> {
        let DynamicSymbol { name, version, .. } = definition.symbol;
        let is_taken = self.hidden.contains(name) || self.interposed.contains(name);
        if !is_taken && self.is_plain(definition) {
            return name.to_vec();
        }
        [name, format!(".{}.", definition.library).as_bytes(), version.map_or(b"", |it| it.name)].concat()
    }

    fn name_for(&self, reference: &DynamicSymbol, found: Option<Definition>) -> Vec<u8> {
        let name = reference.name;
        let bound = match found {
            _ if self.interposed.contains(name) => Some(name.to_vec()),
            Some(definition) if self.is_replaced(&definition) => self.static_form(definition).map(<[u8]>::to_vec),
            Some(definition) => Some(self.name_of(definition)),
            None => self.optional.contains(name).then(|| name.to_vec()),
        };
        // Nothing has a name like this, so the linker will report it.
        bound.unwrap_or_else(|| {
            reference.version.map_or(name.to_vec(), |it| [name, b" (version ", it.name, b")"].concat())
        })
    }

    /// An archive has only the default version of a name. Another serves if it is the same code or data.
    fn static_form(&self, definition: Definition<'a>) -> Option<&'a [u8]> {
        let DynamicSymbol { name, version, entry, is_superseded } = definition.symbol;
        let default = self.plain(name);
        if default.is_some_and(|it| !self.is_replaced(&it)) {
            return None;
        }
        // With no default at all, the archive's is what was kept for old programs.
        let is_same =
            |it: Definition| it.library == definition.library && it.symbol.entry.st_value(LE) == entry.st_value(LE);
        if !is_superseded || default.is_none_or(is_same) {
            return Some(name);
        }
        let equivalent = EQUIVALENTS
            .iter()
            .find(|(old, _)| old.as_bytes() == name && version.is_some_and(|it| it.name == OLDEST_GLIBC));
        equivalent.map(|(_, function)| function.as_bytes())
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
