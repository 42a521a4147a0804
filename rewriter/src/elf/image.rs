//! What the passes need to know of an object that was a shared object: the meaning of each address.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use super::{Place, SectionId, SymbolId};

pub struct Image {
    /// All that the dynamic linker would map, as data. An offset in it is an address.
    pub section: SectionId,
    pub symbol: SymbolId,
    pub size: u64,
    /// By address, which is also by section.
    pub pieces: Vec<Piece>,
    /// What is read-only once it has been relocated.
    pub relro: Range<u64>,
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
    pub oddities: Vec<(Place, Oddity)>,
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
    /// Compilers give each function one, so a function with only a symbol was likely written by hand.
    pub has_unwind_entry: bool,
}

/// Each gives the lifter the doubt of the same name.
#[derive(Clone, Copy)]
pub enum Oddity {
    Undescribed,
    UnexplainedOffset,
    InteriorAddress,
    LargeModel,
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
            relro: 0..0,
            slots: HashMap::new(),
            stubs: HashMap::new(),
            descriptor_calls: HashSet::new(),
            tables: BTreeMap::new(),
            oddities: Vec::new(),
            labels: Vec::new(),
        }
    }

    pub fn piece(&self, section: SectionId) -> Option<&Piece> {
        section.index_in(&self.pieces, |piece| piece.section).map(|index| &self.pieces[index])
    }

    pub fn piece_at(&self, address: u64) -> Option<&Piece> {
        index_at(&self.pieces, address, |piece| &piece.addresses).map(|index| &self.pieces[index])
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
}

/// Which of these, whose ranges are in order and apart, holds the address.
pub fn index_at<T>(items: &[T], address: u64, range: impl Fn(&T) -> &Range<u64>) -> Option<usize> {
    let index = items.partition_point(|item| range(item).end <= address);
    range(items.get(index)?).contains(&address).then_some(index)
}
