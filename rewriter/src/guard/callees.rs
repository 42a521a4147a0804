//! What a link knows of the functions that an object calls by name, and that lets the calls be made cheaper.

use std::collections::BTreeMap;

use crate::elf::{Object, SectionId, Symbol, unversioned};
use crate::x86::assembler::Fixup;

#[derive(Clone, Debug, Default)]
pub struct Callees(pub BTreeMap<Vec<u8>, Callee>);

#[derive(Clone, Debug)]
pub enum Callee {
    /// Its GOT entry holds its resolver's choice.
    Ifunc,
    /// It may be inlined, and nothing else in the link defines its name. There is no body for other objects if it
    /// takes the address of code, or uses a symbol that may not be there.
    Leaf(Option<Portable>),
}

/// A function's guarded code with its returns taken out, so that it runs on into what follows.
#[derive(Clone, Debug)]
pub struct Body {
    pub code: Vec<u8>,
    pub fixups: Vec<Fixup<u32>>,
}

/// A body for any object.
#[derive(Clone, Debug)]
pub struct Portable {
    /// Its fixups' symbols are indexes into `names`.
    pub body: Body,
    pub names: Vec<Name>,
}

/// A global symbol that a body refers to.
#[derive(Clone, Debug)]
pub struct Name {
    pub text: Vec<u8>,
    pub is_thread_local: bool,
    /// For static data, where the callee's object is to define it.
    pub alias_of: Option<(SectionId, u32)>,
}

impl Callee {
    /// The names that its own object must define for others to inline it.
    pub fn aliases(&self) -> impl Iterator<Item = (&Name, (SectionId, u32))> {
        let names = if let Self::Leaf(Some(portable)) = self { &portable.names[..] } else { &[] };
        names.iter().filter_map(|name| Some((name, name.alias_of?)))
    }
}

impl Callees {
    pub fn get(&self, symbol: &Symbol) -> Option<&Callee> {
        self.0.get(unversioned(&symbol.name)).filter(|_| !symbol.is_local())
    }

    pub fn concern(&self, object: &Object) -> bool {
        object.symbols.iter().any(|symbol| self.get(symbol).is_some())
    }
}
