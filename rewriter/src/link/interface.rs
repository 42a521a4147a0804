//! Decides what a module exports and imports, and makes the object that says so.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use object::elf;
use sfi_verifier::Kind;
use sfi_verifier::layout::{
    FIRST_IMPORT_GATE, FORMAT_VERSION, GATE_COUNT, GATE_SIZE, NOTE_EXPORT, NOTE_IMPORT, NOTE_MODULE, NOTE_OWNER,
    RETURN_GATE,
};

use super::libraries::Libraries;
use super::{Request, Unit};
use crate::elf::{NOTE_SECTION, Object, Relocation, Section, Symbol, SymbolId};
use crate::policy::Policy;
use crate::read::shared_object;

/// For each symbol that is not to be taken at its word, the one that is meant.
pub type Renames = HashMap<Vec<u8>, Vec<u8>>;

/// What the loader needs of every module: the export's name, and the symbol behind it.
const SERVICES: [(&str, &str); 4] =
    [("__sfi_malloc", "malloc"), ("__sfi_free", "free"), ("__sfi_fflush", "fflush"), ("__sfi_call", "__sfi_call")];

/// What it needs besides of a module with threads, to give each host thread a stack and thread-local storage.
const THREAD_SERVICES: [(&str, &str); 2] =
    [("__sfi_pthread_create", "pthread_create"), ("__sfi_pthread_detach", "pthread_detach")];

const JMP_REL32: u8 = 0xe9;
const INT3: u8 = 0xcc;

pub struct Interface {
    kind: Kind,
    exports: BTreeSet<String>,
    imports: Vec<String>,
}

impl Interface {
    pub fn choose(request: &Request, units: &[Unit], libraries: &Libraries) -> Result<Self> {
        let mut functions = BTreeSet::new();
        let (mut has_main, mut has_hidden) = (false, false);
        for (index, unit) in units.iter().enumerate().filter(|(_, unit)| unit.is_named && !unit.is_runtime) {
            if let Some(library) = libraries.of_unit(index) {
                let names = shared_object::public_functions(&libraries.all[library].bytes);
                let names = names.with_context(|| unit.file.path.display().to_string())?;
                has_main |= libraries.program() == Some(library) || names.contains(&&b"main"[..]);
                let public = names.into_iter().filter(|name| !is_rust(name));
                functions.extend(public.filter_map(|name| String::from_utf8(name.to_vec()).ok()));
                continue;
            }
            // Such an archive can change nothing that is decided here, and may be large.
            if unit.is_optional() && (has_main || !request.exports.is_empty()) {
                continue;
            }
            for member in unit.file.members()?.iter().filter(|member| member.is_object()) {
                let object = Object::read(&member.bytes).with_context(|| member.description())?;
                let defined = object.symbols.iter().filter(|symbol| symbol.section.is_some() && !symbol.is_local());
                has_main |= defined.clone().any(|symbol| *symbol.name == *b"main");
                has_hidden |= defined.clone().any(|symbol| symbol.is_function() && !is_visible(symbol));
                let public = defined.filter(|symbol| is_public_function(&object, symbol));
                functions.extend(public.filter_map(|symbol| String::from_utf8(symbol.name.to_vec()).ok()));
            }
        }
        let mut imports: Vec<String> = Vec::new();
        for name in &request.imports {
            if !imports.contains(name) {
                imports.push(name.clone());
            }
        }
        let most = (GATE_COUNT - FIRST_IMPORT_GATE) as usize;
        ensure!(imports.len() <= most, "more than {most} imports");
        let exports = match has_main || !request.exports.is_empty() {
            true => request.exports.iter().cloned().collect(),
            false => functions.into_iter().filter(|name| !imports.contains(name)).collect::<BTreeSet<_>>(),
        };
        let advice = if has_hidden { "; their functions are hidden, so name each with --export" } else { "" };
        ensure!(has_main || !exports.is_empty(), "the inputs define no `main` and no function to export{advice}");
        for name in exports.iter().chain(&imports) {
            ensure!(!name.is_empty() && !name.starts_with("__sfi_"), "`{name}` cannot be exported or imported");
        }
        let kind = if has_main { Kind::Program } else { Kind::Library };
        Ok(Self { kind, exports, imports })
    }

    /// The notes, and a function for each import that jumps to its gate.
    pub fn object(&self, policy: Policy, renames: &Renames) -> Result<Vec<u8>> {
        let mut object = Object::empty();
        let code = object.add_section(Section {
            sh_addralign: 8,
            ..Section::new(b".text", elf::SHF_ALLOC | elf::SHF_EXECINSTR, Vec::new())
        });
        let mut notes = no_notes();
        let facts = [policy.mode as u8, policy.protect as u8, policy.threads.into(), self.kind as u8];
        add_note(&mut notes, NOTE_MODULE, &[FORMAT_VERSION.to_le_bytes(), facts].concat());

        let jump_table = global(&mut object, "__sfi_jump_table");
        let main = (self.kind == Kind::Library).then_some(("main", RETURN_GATE));
        let mut gates = Vec::new();
        for (name, gate) in self.imports.iter().map(String::as_str).zip(FIRST_IMPORT_GATE..).chain(main) {
            let value = object[code].data.len() as u64;
            let symbol = global(&mut object, name);
            object[symbol] =
                Symbol { st_type: elf::STT_FUNC, section: Some(code), value, size: 5, ..object[symbol].clone() };
            object[code].data.to_mut().extend([JMP_REL32, 0, 0, 0, 0, INT3, INT3, INT3]);
            let addend = i64::from(gate * GATE_SIZE) - 4;
            object[code].relocations.push(Relocation {
                offset: value + 1,
                r_type: elf::R_X86_64_PC32,
                symbol: jump_table,
                addend,
            });
            gates.push((name, symbol));
        }
        for name in &self.imports {
            add_note(&mut notes, NOTE_IMPORT, &[name.as_bytes(), &[0]].concat());
        }
        let services = SERVICES.into_iter().chain(THREAD_SERVICES.into_iter().filter(|_| policy.threads));
        let exports = self
            .exports
            .iter()
            .map(|name| (name.as_str(), renames.get(name.as_bytes()).map_or(name.as_bytes(), Vec::as_slice)));
        for (name, definition) in exports.chain(services.map(|(name, symbol)| (name, symbol.as_bytes()))) {
            let gate = gates.iter().find(|(import, _)| import.as_bytes() == definition);
            let symbol = gate.map_or_else(|| global(&mut object, definition), |&(_, symbol)| symbol);
            add_export(&mut notes, name, symbol);
        }
        object.add_section(notes);
        object.write()
    }
}

fn is_public_function(object: &Object, symbol: &Symbol) -> bool {
    let is_in_code = symbol.section.is_some_and(|section| {
        object[section].is_code() || *object[section].name == *crate::write::kept::BYTES_SECTION.as_bytes()
    });
    is_in_code && symbol.st_type != elf::STT_OBJECT && !is_rust(&symbol.name) && is_visible(symbol)
}

fn is_visible(symbol: &Symbol) -> bool {
    matches!(symbol.st_other.visibility(), elf::STV_DEFAULT | elf::STV_PROTECTED)
}

/// Rust's standard library travels inside each staticlib. Its names end in a hash, or start with `_R`.
fn is_rust(name: &[u8]) -> bool {
    name.starts_with(b"_R")
        || name.starts_with(b"_ZN") && name.len() > 20 && name[name.len() - 20..].starts_with(b"17h")
}

fn global(object: &mut Object, name: impl AsRef<[u8]>) -> SymbolId {
    object.add_symbol(Symbol { name: name.as_ref().to_vec().into(), st_bind: elf::STB_GLOBAL, ..Symbol::default() })
}

pub fn no_notes() -> Section<'static> {
    let notes = Section::new(NOTE_SECTION.as_bytes(), elf::SHF_ALLOC, Vec::new());
    Section { sh_type: elf::SHT_NOTE, sh_addralign: 4, ..notes }
}

/// `patch` fills in the kind, once it can see where the symbol is.
pub fn add_export(notes: &mut Section, name: &str, symbol: SymbolId) {
    let offset = add_note(notes, NOTE_EXPORT, &[&[0; 8], name.as_bytes(), &[0]].concat());
    notes.relocations.push(Relocation { offset, r_type: elf::R_X86_64_PC32, symbol, addend: 0 });
}

/// Returns the offset of the description.
fn add_note(notes: &mut Section, n_type: u32, description: &[u8]) -> u64 {
    let data = notes.data.to_mut();
    data.extend([NOTE_OWNER.len() as u32 + 1, description.len() as u32, n_type].into_iter().flat_map(u32::to_le_bytes));
    data.extend(NOTE_OWNER);
    data.resize((data.len() + 1).next_multiple_of(4), 0);
    let offset = data.len() as u64;
    data.extend(description);
    data.resize(data.len().next_multiple_of(4), 0);
    offset
}
