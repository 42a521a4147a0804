//! Puts the new code in place, and makes symbols and relocations follow it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use object::elf;

use crate::elf::{Object, Place, Relocation, SectionId, Symbol, SymbolId, is_got_entry};
use crate::layout::{ColdStub, LaidOut, NewOffset, OffsetMaps};
use crate::lift::{CodeSection, Program};
use crate::write::kept::{self, Copies};
use crate::write::late_fields::{self, FIELD_SIZE, LateFields, Value};
use crate::x86::assembler::Fixup;
use crate::x86::operation::Target;
use crate::x86::runtime::Runtime;

/// The linker script puts this last, where the loader can tell when a domain first runs it.
pub const LAZY_STATE_SECTION: &[u8] = b".sfi.x87";

const COLD_SYMBOL: &[u8] = b"__sfi_cold";

/// The linker leaves names like this out of the module.
const CONSTANT_SYMBOL: &[u8] = b".Lconstant";

struct Relinker<'a, 'data> {
    object: &'a mut Object<'data>,
    maps: &'a OffsetMaps,
    copies: &'a Copies,
    return_labels: &'a BTreeSet<Place>,
    runtime: BTreeMap<Runtime, SymbolId>,
    /// By the symbol of their code.
    dispatch_tables: BTreeMap<SymbolId, SectionId>,
    late_fields: Vec<LateFields<Place>>,
}

/// Returns the cold stubs of each section that has some.
pub fn install(
    object: &mut Object,
    program: &Program,
    laid_out: Vec<LaidOut>,
    maps: &OffsetMaps,
    copies: &Copies,
) -> Vec<(SectionId, Vec<ColdStub>)> {
    let mut relinker = Relinker {
        object,
        maps,
        copies,
        return_labels: &program.return_labels,
        runtime: BTreeMap::new(),
        dispatch_tables: BTreeMap::new(),
        late_fields: Vec::new(),
    };
    for id in relinker.object.section_ids() {
        let section = &relinker.object[id];
        if !section.is_code() && !section.is_debug() {
            relinker.retarget_data(id, program);
        }
    }
    let mut cold = Vec::new();
    for (code, laid_out) in program.sections.iter().zip(laid_out) {
        if let Some(entries) = &laid_out.dispatch_table {
            relinker.add_dispatch_table(code, entries);
        }
        let relocations = laid_out.fixups.iter().map(|fixup| relinker.relocation(code.id, fixup)).collect();
        let section = &mut relinker.object[code.id];
        section.relocations = relocations;
        section.data = laid_out.code.into();
        section.sh_addralign = section.sh_addralign.max(laid_out.alignment.into());
        if laid_out.uses_lazy_state && section.is_ordinary_code() {
            section.name = LAZY_STATE_SECTION.into();
        }
        if !laid_out.cold.is_empty() {
            cold.push((code.id, laid_out.cold));
        }
    }
    relinker.move_symbols(program);
    late_fields::attach(relinker.object, &relinker.late_fields);
    for (section, stubs) in &cold {
        let value = stubs[0].start.0.into();
        let size = object[*section].data.len() as u64 - value;
        object.add_symbol(Symbol {
            name: COLD_SYMBOL.into(),
            st_type: elf::STT_FUNC,
            section: Some(*section),
            value,
            size,
            ..Symbol::default()
        });
    }
    cold
}

impl Relinker<'_, '_> {
    fn retarget_data(&mut self, id: SectionId, program: &Program) {
        let is_loaded = self.object[id].is_loaded();
        let mut relocations = std::mem::take(&mut self.object[id].relocations);
        for it in &mut relocations {
            let at = Place { section: id, offset: it.offset as i64 };
            (it.symbol, it.addend) = if let Some(table) = program.table_at(at) {
                let distance = at.offset - table.start.offset;
                let (symbol, addend) = self.for_branch(it.symbol, it.addend.wrapping_sub(distance));
                (symbol, addend.wrapping_add(distance))
            } else if is_loaded {
                self.for_address(it.r_type, it.symbol, it.addend)
            } else {
                self.for_branch(it.symbol, it.addend)
            };
        }
        self.object[id].relocations = relocations;
    }

    fn add_dispatch_table(&mut self, code: &CodeSection, entries: &[(u32, NewOffset)]) {
        let section = kept::add_dispatch_table(self.object, code.id, entries);
        let count = (self.object[section].data.len() as u64 / FIELD_SIZE) as u32;
        self.late_fields.push(LateFields { start: Place { section, offset: 0 }, count, value: Value::DomainOffset });
        self.dispatch_tables.insert(code.symbol, section);
    }

    fn relocation(&mut self, section: SectionId, fixup: &Fixup<u32>) -> Relocation {
        let mut reference = fixup.reference;
        let late_value = match reference.target {
            Target::OriginalField(_) => Some(Value::Copy),
            Target::KeptBytes(_) | Target::DispatchTable(_) => Some(Value::DomainOffset),
            Target::Symbol(_) | Target::Runtime(_) => None,
        };
        if let Some(value) = late_value {
            self.late_fields.push(LateFields { start: Place { section, offset: fixup.at.into() }, count: 1, value });
            reference.r_type = elf::R_X86_64_PC32;
        }
        let (symbol, addend) = match reference.target {
            Target::DispatchTable(code) => (self.object.section_symbol(self.dispatch_tables[&code]), reference.addend),
            Target::Runtime(routine) => (self.runtime_symbol(routine), reference.addend),
            Target::Symbol(symbol) if fixup.is_branch => self.for_branch(symbol, reference.addend),
            Target::Symbol(symbol) if fixup.bias != 0 && self.is_mergeable_section(symbol) => {
                // The linker picks the string or constant by the addend, so the bias must not be part of it.
                let label =
                    Symbol { st_type: elf::STT_NOTYPE, value: reference.addend as u64, ..self.object[symbol].clone() };
                (self.object.add_symbol(Symbol { name: CONSTANT_SYMBOL.into(), ..label }), 0)
            }
            Target::Symbol(symbol) | Target::OriginalField(symbol) | Target::KeptBytes(symbol) => {
                self.for_address(reference.r_type, symbol, reference.addend)
            }
        };
        Relocation {
            offset: fixup.at.into(),
            r_type: reference.r_type,
            symbol,
            addend: addend.wrapping_sub(fixup.bias.into()),
        }
    }

    fn is_mergeable_section(&self, id: SymbolId) -> bool {
        let symbol = &self.object[id];
        symbol.st_type == elf::STT_SECTION
            && symbol.section.is_some_and(|section| self.object[section].sh_flags.contains(elf::SHF_MERGE))
    }

    /// Names the rewritten instruction, unless the choice of definition is the linker's.
    fn for_branch(&mut self, id: SymbolId, addend: i64) -> (SymbolId, i64) {
        let symbol = &self.object[id];
        let is_bound_late = addend == 0 && (!symbol.is_local() || symbol.st_type == elf::STT_GNU_IFUNC);
        let place = self.object.place(id, addend).filter(|_| !is_bound_late);
        match place.and_then(|place| Some((place, self.maps.get(&place.section)?))) {
            Some((place, map)) => (self.object.section_symbol(place.section), map.entrance(place.offset).0.into()),
            None => (id, addend),
        }
    }

    /// Names what the program is to see: the original bytes where they are kept.
    fn for_address(&mut self, r_type: elf::RelocationType, id: SymbolId, addend: i64) -> (SymbolId, i64) {
        let symbol = &self.object[id];
        let Some((section, map)) = symbol.section.and_then(|it| Some((it, self.maps.get(&it)?))) else {
            return (id, addend);
        };
        let is_section = symbol.st_type == elf::STT_SECTION;
        let value = symbol.value as i64;
        let place = Place { section, offset: value.wrapping_add(addend) };
        match self.copies.get(&section) {
            Some(_) if !is_got_entry(r_type) && self.return_labels.contains(&place) => {
                (self.object.section_symbol(section), map.start(place.offset).0.into())
            }
            Some(&copy) if is_section => (self.object.section_symbol(copy.section), addend.wrapping_add(copy.offset)),
            Some(_) => (id, addend),
            None if is_got_entry(r_type) => (id, addend),
            None => {
                let start = if is_section { 0 } else { map.start(value).0 };
                (id, i64::from(map.start(value.wrapping_add(addend)).0) - i64::from(start))
            }
        }
    }

    fn runtime_symbol(&mut self, routine: Runtime) -> SymbolId {
        *self.runtime.entry(routine).or_insert_with(|| {
            let name = routine.symbol_name().into_bytes().into();
            self.object.add_symbol(Symbol { name, st_bind: elf::STB_GLOBAL, ..Symbol::default() })
        })
    }

    fn move_symbols(&mut self, program: &Program) {
        let mut twins = Vec::new();
        for symbol in self.object.symbols.iter_mut().filter(|symbol| symbol.st_type != elf::STT_SECTION) {
            let Some((section, map)) = symbol.section.and_then(|it| Some((it, self.maps.get(&it)?))) else { continue };
            let (start, size) = map.range(symbol.value as i64, symbol.size);
            let moved = Symbol { value: start.0.into(), size: size.into(), ..symbol.clone() };
            let is_direct = symbol.place().is_some_and(|place| program.directly_named.contains(&place));
            let Some(&copy) = self.copies.get(&section).filter(|_| !is_direct) else {
                *symbol = moved;
                continue;
            };
            // A local twin names the rewritten code in backtraces and listings.
            if symbol.is_entry() {
                twins.push(Symbol {
                    st_type: elf::STT_FUNC,
                    st_bind: elf::STB_LOCAL,
                    st_other: Default::default(),
                    ..moved
                });
            }
            (symbol.section, symbol.value) = (Some(copy.section), symbol.value.wrapping_add_signed(copy.offset));
        }
        self.object.symbols.extend(twins);
    }
}

/// Gives symbols their versions. Until now they had the names by which other objects know them.
pub fn label_symbols(object: &mut Object) {
    for (symbol, label) in object.image.take().map(|image| image.labels).unwrap_or_default() {
        object[symbol].name = label.into();
    }
}

/// A module fills in its pointers when it starts, so the sections that hold them must be writable.
pub fn allow_run_time_relocation(object: &mut Object) -> Result<()> {
    for id in object.section_ids() {
        let section = &object[id];
        if !section.is_loaded() {
            continue;
        }
        let is_address = |it: &&Relocation| object[it.symbol].special != elf::SHN_ABS;
        let mut addresses = section.relocations.iter().filter(is_address);
        if let Some(narrow) = addresses.clone().find(|it| matches!(it.r_type, elf::R_X86_64_32 | elf::R_X86_64_32S)) {
            let place = Place { section: id, offset: narrow.offset as i64 };
            bail!("{}: data holds a 32-bit address, and a domain's addresses need 64 bits", object.describe(place));
        }
        if !section.sh_flags.contains(elf::SHF_WRITE) && addresses.any(|it| it.r_type == elf::R_X86_64_64) {
            let section = &mut object[id];
            section.sh_flags |= elf::SHF_WRITE;
            let is_gathered = |prefix: &[u8]| section.name.starts_with(prefix);
            if is_gathered(b".rodata") || is_gathered(b".lrodata") || is_gathered(b".gcc_except_table") {
                section.name = b".data.rel.ro"[..].into();
            }
        }
    }
    Ok(())
}
