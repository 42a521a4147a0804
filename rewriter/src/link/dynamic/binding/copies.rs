//! The variables that a program's copy relocations name.

use anyhow::{Context, Result};
use object::read::elf::Sym;
use object::{LittleEndian as LE, elf};

use super::{Bindings, Definition};
use crate::elf::text;
use crate::link::dynamic::stand_ins::{OLD_PREFIX, stand_in};
use crate::read::shared_object::{DynamicSymbol, SharedObject};

pub struct Copy {
    /// Of the room in the program, which has this name in the link.
    pub address: u64,
    pub symbol: Vec<u8>,
    pub size: u64,
    pub original: Original,
}

pub enum Original {
    /// By this name, which nothing else uses.
    Named(Vec<u8>),
    /// An archive defines it by the name that the program has taken over.
    Archived(Vec<u8>),
}

impl<'a> Bindings<'a> {
    /// `left_out_with` names the library that has a variable, if the user has left that out.
    pub fn copies<'n>(&self, program: usize, left_out_with: impl Fn(&[u8]) -> Option<&'n [u8]>) -> Result<Vec<Copy>> {
        let relocations = SharedObject::parse(&self.libraries[program].bytes)?.relocations()?;
        let mut copies = Vec::new();
        for relocation in relocations.iter().filter(|it| it.r_type == elf::R_X86_64_COPY) {
            let symbol = self.symbols[program][relocation.symbol];
            let missing = || {
                let cause = match left_out_with(symbol.name) {
                    Some(library) => format!("so --without cannot leave out {}", text(library)),
                    None => "which no library here has".into(),
                };
                format!("it copies the variable {}, {cause}", text(&symbol.label()))
            };
            let candidates = self.definitions_of(symbol.name).filter(|it| it.library != program);
            let found = self.choose(&symbol, candidates).with_context(missing)?;
            copies.push(Copy {
                address: relocation.address,
                symbol: self.name_of(Definition { library: program, symbol }),
                size: symbol.entry.st_size(LE).min(found.symbol.entry.st_size(LE)),
                original: self.original(found).with_context(missing)?,
            });
        }
        Ok(copies)
    }

    fn original(&self, definition: Definition<'a>) -> Option<Original> {
        let DynamicSymbol { name, .. } = definition.symbol;
        if !self.is_replaced(&definition) {
            return Some(Original::Named(self.name_of(definition)));
        }
        let old = stand_in(&definition.symbol).filter(|it| it.starts_with(OLD_PREFIX));
        old.map(Original::Named).or_else(|| {
            let own = self.archived.contains(name).then(|| name.to_vec());
            own.or_else(|| self.substitutes(definition).next()).map(Original::Archived)
        })
    }
}
