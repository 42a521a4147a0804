//! What one object needs of functions in another, beyond the usual calling convention.
//!
//! Objects are rewritten one at a time, so the callee's cannot know. The caller's records its needs,
//! the linker gathers the records, and `sfi-link` rewrites the callee's again if any are unmet.

use std::collections::BTreeSet;

use object::elf;

use crate::elf::{Object, Section, Symbol, SymbolId, is_got_entry, text};
use crate::lift::{Program, Use};
use crate::liveness::Unconventional;
use crate::operation::Target;
use crate::registers::Registers;

pub const SECTION: &str = ".sfi.needs";

const PRESERVING: u8 = b'P';
const PRESERVING_R11: u8 = b'Q';
const INSPECTED: u8 = b'I';
const R11_EVERYWHERE: u8 = b'R';
const FLAGS_EVERYWHERE: u8 = b'F';

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// Functions whose guards must leave `%r11` and the flags as the original would.
    pub preserving: BTreeSet<Vec<u8>>,
    /// Those that need leave only `%r11`, which is much cheaper.
    pub preserving_r11: BTreeSet<Vec<u8>>,
    /// The same for a function called through a pointer, which could be any.
    pub r11_everywhere: bool,
    pub flags_everywhere: bool,
    /// Symbols that are read, or have an offset added. One that is code must keep its original bytes.
    pub inspected: BTreeSet<Vec<u8>>,
}

impl Needs {
    pub(crate) fn of(object: &Object, program: &Program, callees: Unconventional) -> Self {
        let mut inspected: BTreeSet<SymbolId> = BTreeSet::new();
        for id in program.node_ids().filter(|&id| program[id].operation.is_linked()) {
            for (reference, usage) in program.references(id) {
                let has_offset = reference.addend != 0 && !is_got_entry(reference.r_type);
                if let Target::Symbol(symbol) = reference.target
                    && object[symbol].is_undefined()
                    && (has_offset || usage == Use::Inspected)
                {
                    inspected.insert(symbol);
                }
            }
        }
        let data = object.sections.iter().filter(|section| section.is_loaded());
        let pointers = data.flat_map(|section| &section.relocations).filter(|it| it.r_type == elf::R_X86_64_64);
        inspected.extend(pointers.filter(|it| it.addend != 0 && object[it.symbol].is_undefined()).map(|it| it.symbol));

        let name = |symbol: SymbolId| object[symbol].name.to_vec();
        let named = |with_flags: bool| {
            let chosen = callees.named.iter().filter(|(_, registers)| registers.meets(Registers::FLAGS) == with_flags);
            chosen.map(|&(symbol, _)| name(symbol)).collect()
        };
        Self {
            preserving: named(true),
            preserving_r11: named(false),
            r11_everywhere: callees.of_any.meets(Registers::R11),
            flags_everywhere: callees.of_any.meets(Registers::FLAGS),
            inspected: inspected.into_iter().map(name).collect(),
        }
    }

    /// Each record is a letter, a name and a zero.
    pub(crate) fn attach(&self, object: &mut Object) {
        let mut records = Vec::new();
        for (kind, names) in
            [(PRESERVING, &self.preserving), (PRESERVING_R11, &self.preserving_r11), (INSPECTED, &self.inspected)]
        {
            records.extend(names.iter().flat_map(|name| [&[kind], &name[..], &[0]].concat()));
        }
        for (kind, is_needed) in [(R11_EVERYWHERE, self.r11_everywhere), (FLAGS_EVERYWHERE, self.flags_everywhere)] {
            records.extend(is_needed.then_some([kind, 0]).into_iter().flatten());
        }
        if !records.is_empty() {
            object.add_section(Section::new(SECTION.as_bytes(), elf::SectionFlags(0), records));
        }
    }

    pub(crate) fn add_records(&mut self, records: &[u8], is_code: impl Fn(&[u8]) -> bool) {
        for record in records.split(|&byte| byte == 0) {
            match record {
                [PRESERVING, name @ ..] => drop(self.preserving.insert(name.to_vec())),
                [PRESERVING_R11, name @ ..] => drop(self.preserving_r11.insert(name.to_vec())),
                [INSPECTED, name @ ..] if is_code(name) => drop(self.inspected.insert(name.to_vec())),
                [R11_EVERYWHERE] => self.r11_everywhere = true,
                [FLAGS_EVERYWHERE] => self.flags_everywhere = true,
                _ => {}
            }
        }
    }

    pub(crate) fn preserved_by(&self, symbol: &Symbol) -> Registers {
        let is_in = |names: &BTreeSet<Vec<u8>>| !symbol.is_local() && names.contains(&*symbol.name);
        let is_entry = symbol.is_entry();
        let part =
            |registers, is_needed: bool| if is_needed || is_in(&self.preserving) { registers } else { Registers::NONE };
        let r11 = part(Registers::R11, is_entry && self.r11_everywhere || is_in(&self.preserving_r11));
        (r11 | part(Registers::FLAGS, is_entry && self.flags_everywhere)) - Registers::ASSUMED
    }

    pub(crate) fn must_keep(&self, symbol: &Symbol) -> bool {
        !symbol.is_local() && self.inspected.contains(&*symbol.name)
    }

    /// The name of a symbol that the object defines and that something is needed of.
    pub(crate) fn first_concerning(&self, object: &Object) -> Option<String> {
        let mut defined =
            object.symbols.iter().filter(|symbol| symbol.section.is_some_and(|section| object[section].is_code()));
        defined
            .find(|symbol| !self.preserved_by(symbol).is_empty() || self.must_keep(symbol))
            .map(|symbol| text(&symbol.name).into())
    }
}
