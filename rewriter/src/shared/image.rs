//! What the passes need to know of an object that was a shared object: the meaning of each address.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use iced_x86::{Code, Instruction};
use object::elf;

use crate::elf::{Place, SectionId, SymbolId};
use crate::lift::Doubt;
use crate::operation::{Reference, Target};

pub struct Image {
    /// All that the dynamic linker would map, as data. An offset in it is an address.
    pub section: SectionId,
    pub symbol: SymbolId,
    pub size: u64,
    /// By address, which is also by section.
    pub pieces: Vec<Piece>,
    /// Words of the GOT.
    pub slots: HashMap<u64, Slot>,
    /// Each PLT entry, with the function that it leads to.
    pub stubs: HashMap<u64, SymbolId>,
    /// Calls that are certain to be through a TLS descriptor.
    pub descriptor_calls: HashSet<u64>,
    /// Where the relative jump tables that were given relocations start. Each has the number of its
    /// entries that come before the next address that anything names.
    pub tables: BTreeMap<Place, usize>,
    /// Code that cannot be lifted exactly, for reasons that the object does not show.
    pub doubts: Vec<(Place, Doubt)>,
    /// The name that a symbol is to have once it is rewritten, with its version.
    pub labels: Vec<(SymbolId, Vec<u8>)>,
}

/// A run of code that control does not fall into or out of. It is a code section of the object.
pub struct Piece {
    pub addresses: Range<u64>,
    pub section: SectionId,
    pub symbol: SymbolId,
    /// Pieces that may be parts of one function have the same number.
    pub family: u32,
    /// Unwind entries or symbols say where its functions are.
    pub is_described: bool,
}

#[derive(Clone, Copy)]
pub enum Slot {
    Address(SymbolId),
    /// The argument of `__tls_get_addr`.
    ThreadLocal(SymbolId),
    Descriptor,
}

impl Image {
    pub fn new(section: SectionId, symbol: SymbolId, size: u64) -> Self {
        Self {
            section,
            symbol,
            size,
            pieces: Vec::new(),
            slots: HashMap::new(),
            stubs: HashMap::new(),
            descriptor_calls: HashSet::new(),
            tables: BTreeMap::new(),
            doubts: Vec::new(),
            labels: Vec::new(),
        }
    }

    pub fn piece(&self, section: SectionId) -> Option<&Piece> {
        self.pieces.binary_search_by_key(&section, |piece| piece.section).ok().map(|index| &self.pieces[index])
    }

    pub fn piece_at(&self, address: u64) -> Option<&Piece> {
        super::index_at(&self.pieces, address, |piece| &piece.addresses).map(|index| &self.pieces[index])
    }

    pub fn place(&self, address: u64) -> Place {
        match self.piece_at(address) {
            Some(piece) => Place { section: piece.section, offset: (address - piece.addresses.start) as i64 },
            None => Place { section: self.section, offset: address as i64 },
        }
    }

    /// A symbol and an addend that name the address.
    pub fn name(&self, address: u64) -> (SymbolId, i64) {
        match self.piece_at(address) {
            Some(piece) => (piece.symbol, (address - piece.addresses.start) as i64),
            None => (self.symbol, address as i64),
        }
    }

    /// The relocation that the instruction would have had before it was linked.
    pub fn reference(&self, instruction: &Instruction, address: u64, is_branch: bool) -> Reference {
        let to = |r_type, symbol| Reference { r_type, target: Target::Symbol(symbol), addend: 0 };
        let unlinked = match is_branch {
            true => self.stubs.get(&address).map(|&function| to(elf::R_X86_64_PLT32, function)),
            false => match (self.slots.get(&address), instruction.code()) {
                (Some(&Slot::Address(symbol)), Code::Mov_r64_rm64) => Some(to(elf::R_X86_64_REX_GOTPCRELX, symbol)),
                (Some(&Slot::Address(symbol)), _) if instruction.memory_size().size() == 8 => {
                    Some(to(elf::R_X86_64_GOTPCREL, symbol))
                }
                (Some(&Slot::ThreadLocal(symbol)), Code::Lea_r64_m) => Some(to(elf::R_X86_64_TLSGD, symbol)),
                _ => None,
            },
        };
        unlinked.unwrap_or_else(|| {
            let (symbol, addend) = self.name(address);
            Reference::relative(Target::Symbol(symbol), addend)
        })
    }
}
