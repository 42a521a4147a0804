//! What one object needs of functions in another, beyond the usual calling convention.
//!
//! Objects are rewritten one at a time, so the callee's cannot know. The caller's records its needs,
//! the linker gathers the records, and `sfi-link` rewrites the callee's again if any are unmet.

use std::collections::BTreeSet;

use crate::elf::{Object, Symbol, text, unversioned};
use crate::x86::registers::Registers;

/// Each record is a letter, a name and a zero.
pub const SECTION: &str = ".sfi.needs";

pub const PRESERVING: u8 = b'P';
pub const PRESERVING_R11: u8 = b'Q';
pub const INSPECTED: u8 = b'I';
pub const R11_EVERYWHERE: u8 = b'R';
pub const FLAGS_EVERYWHERE: u8 = b'F';
pub const CERTAIN: u8 = b'C';
pub const INSPECTING: u8 = b'A';
pub const MAYBE_RETURNING: u8 = b'T';
pub const NEVER_RETURNING: u8 = b'N';

/// In `certain`, this stands for a function that is called through a pointer.
pub const ANY_FUNCTION: &[u8] = b"";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// Functions whose guards must leave `%r11` and the flags as the original would.
    pub preserving: BTreeSet<Vec<u8>>,
    /// Those that need leave only `%r11`, which is much cheaper.
    pub preserving_r11: BTreeSet<Vec<u8>>,
    /// The same for a function called through a pointer, which could be any.
    pub r11_everywhere: bool,
    pub flags_everywhere: bool,
    /// The functions for which such a need is beyond doubt. The languages' runtimes meet no others.
    pub certain: BTreeSet<Vec<u8>>,
    /// Symbols that are read, or have an offset added. One that is code must keep its original bytes.
    pub inspected: BTreeSet<Vec<u8>>,
    /// Functions that find code or data by their return address. This is a need that the callers must meet.
    pub inspecting: BTreeSet<Vec<u8>>,
    /// Functions that `%r11` or the flags must get through, if they return at all. Compiled code often seems to need
    /// that of one that does not. So the callers are rewritten again, with this list, only for the others.
    pub returning: BTreeSet<Vec<u8>>,
    pub never_returning: BTreeSet<Vec<u8>>,
}

impl Needs {
    pub fn add_records(&mut self, records: &[u8], is_code: impl Fn(&[u8]) -> bool) {
        for record in records.split(|&byte| byte == 0) {
            match record {
                [PRESERVING, name @ ..] => drop(self.preserving.insert(name.to_vec())),
                [PRESERVING_R11, name @ ..] => drop(self.preserving_r11.insert(name.to_vec())),
                [INSPECTED, name @ ..] if is_code(name) => drop(self.inspected.insert(name.to_vec())),
                [CERTAIN, name @ ..] => drop(self.certain.insert(name.to_vec())),
                [INSPECTING, name @ ..] => drop(self.inspecting.insert(name.to_vec())),
                [MAYBE_RETURNING, name @ ..] => drop(self.returning.insert(name.to_vec())),
                [NEVER_RETURNING, name @ ..] => drop(self.never_returning.insert(name.to_vec())),
                [R11_EVERYWHERE] => self.r11_everywhere = true,
                [FLAGS_EVERYWHERE] => self.flags_everywhere = true,
                _ => {}
            }
        }
    }

    pub fn preserved_by(&self, symbol: &Symbol) -> Registers {
        let is_entry = symbol.is_entry();
        let is_in = |names: &BTreeSet<Vec<u8>>| !symbol.is_local() && names.contains(&*symbol.name);
        let part =
            |registers, is_needed: bool| if is_needed || is_in(&self.preserving) { registers } else { Registers::NONE };
        let r11 = part(Registers::R11, is_entry && self.r11_everywhere || is_in(&self.preserving_r11));
        (r11 | part(Registers::FLAGS, is_entry && self.flags_everywhere)) - Registers::ASSUMED
    }

    pub fn is_certain_of(&self, symbol: &Symbol) -> bool {
        !symbol.is_local() && self.certain.contains(&*symbol.name)
    }

    pub fn must_keep(&self, symbol: &Symbol) -> bool {
        !symbol.is_local() && self.inspected.contains(&*symbol.name)
    }

    pub fn inspects_return_address(&self, symbol: &Symbol) -> bool {
        !symbol.is_local() && self.inspecting.contains(&*symbol.name)
    }

    pub fn returns(&self, symbol: &Symbol) -> bool {
        !symbol.is_local() && self.returning.contains(&*symbol.name)
    }

    /// The name of a symbol that the object defines and that something is needed of, or that it calls and must know more of.
    pub fn first_concerning(&self, object: &Object) -> Option<String> {
        let concerns = |symbol: &&Symbol| match symbol.section {
            Some(section) => {
                object[section].is_code() && (!self.preserved_by(symbol).is_empty() || self.must_keep(symbol))
            }
            None => self.returns(symbol) || self.inspecting.contains(unversioned(&symbol.name)),
        };
        object.symbols.iter().find(concerns).map(|symbol| text(&symbol.name).into())
    }
}
