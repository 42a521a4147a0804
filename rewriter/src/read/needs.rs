//! What one object needs of functions in another, beyond the usual calling convention.
//!
//! Objects are rewritten one at a time, so the callee's cannot know. The caller's records its needs,
//! the linker gathers the records, and `sfi-link` rewrites the callee's again if any are unmet.

use std::collections::BTreeSet;

use crate::elf::{Object, Symbol, text};
use crate::x86::registers::Registers;

/// Each record is a letter, a name and a zero.
pub const SECTION: &str = ".sfi.needs";

pub const PRESERVING: u8 = b'P';
pub const PRESERVING_R11: u8 = b'Q';
pub const INSPECTED: u8 = b'I';
pub const R11_EVERYWHERE: u8 = b'R';
pub const FLAGS_EVERYWHERE: u8 = b'F';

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
    pub fn add_records(&mut self, records: &[u8], is_code: impl Fn(&[u8]) -> bool) {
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

    pub fn preserved_by(&self, symbol: &Symbol) -> Registers {
        let is_in = |names: &BTreeSet<Vec<u8>>| !symbol.is_local() && names.contains(&*symbol.name);
        let is_entry = symbol.is_entry();
        let part =
            |registers, is_needed: bool| if is_needed || is_in(&self.preserving) { registers } else { Registers::NONE };
        let r11 = part(Registers::R11, is_entry && self.r11_everywhere || is_in(&self.preserving_r11));
        (r11 | part(Registers::FLAGS, is_entry && self.flags_everywhere)) - Registers::ASSUMED
    }

    pub fn must_keep(&self, symbol: &Symbol) -> bool {
        !symbol.is_local() && self.inspected.contains(&*symbol.name)
    }

    /// The name of a symbol that the object defines and that something is needed of.
    pub fn first_concerning(&self, object: &Object) -> Option<String> {
        let mut defined =
            object.symbols.iter().filter(|symbol| symbol.section.is_some_and(|section| object[section].is_code()));
        defined
            .find(|symbol| !self.preserved_by(symbol).is_empty() || self.must_keep(symbol))
            .map(|symbol| text(&symbol.name).into())
    }
}
