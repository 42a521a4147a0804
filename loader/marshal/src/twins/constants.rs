//! The copies of objects that cannot change, in blocks of pages that stay open.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use sfi_memory::Memory;
use sfi_module::Error;

use super::labels::{Label, Labels};
use super::room::Handle;

pub const BLOCK_SIZE: usize = 64 << 10;

/// An object's identity, and how many of its bytes were copied.
type Key = (usize, usize);

pub struct Block {
    pub handle: Handle,
    pub labels: Labels,
    next: u32,
}

struct Constant<C> {
    original: C,
    offset: u32,
    block: u32,
}

pub struct Constants<C> {
    known: FxHashMap<Key, Constant<C>>,
    /// By their first pages, as are the next two.
    pub blocks: BTreeMap<u32, Block>,
    current: Option<u32>,
    empty: Vec<u32>,
}

impl<C> Default for Constants<C> {
    fn default() -> Self {
        Self { known: FxHashMap::default(), blocks: BTreeMap::new(), current: None, empty: Vec::new() }
    }
}

impl Block {
    /// The offset for so many bytes and a zero. `align` is a power of two.
    #[inline]
    fn place(&self, size: usize, align: usize) -> Option<u32> {
        let offset = (self.next as usize + align - 1) & !(align - 1);
        (offset + size < self.handle.pages().end as usize).then_some(offset as u32)
    }

    fn room(&self) -> u32 {
        self.handle.pages().end - self.next
    }
}

impl<C> Constants<C> {
    pub fn count(&self) -> usize {
        self.known.len()
    }

    pub fn size(&self) -> usize {
        self.blocks.values().map(|block| block.handle.pages().len()).sum()
    }

    #[inline(always)]
    pub fn find(&mut self, key: Key, align: usize, label: &Label) -> Option<(u32, Handle)> {
        let constant = self.known.get(&key).filter(|constant| constant.offset as usize & (align - 1) == 0)?;
        let block = self.blocks.get_mut(&constant.block)?;
        block.labels.add(label);
        Some((constant.offset, block.handle.clone()))
    }

    pub fn block_at(&self, offset: u32) -> Option<&Block> {
        self.blocks.range(..=offset).next_back().map(|(_, block)| block).filter(|block| block.handle.contains(offset))
    }

    /// The size of a new block for such a copy.
    pub fn block_size(size: usize, align: usize) -> usize {
        (size + align).next_multiple_of(BLOCK_SIZE)
    }

    #[inline]
    pub fn current_with_room(&self, size: usize, align: usize) -> Option<u32> {
        self.current.filter(|current| self.blocks[current].place(size, align).is_some())
    }

    pub fn take_empty(&mut self, size: usize) -> Option<u32> {
        let fits = |first: &u32| (size..=2 * size).contains(&self.blocks[first].handle.pages().len());
        self.empty.iter().rposition(fits).map(|index| self.empty.swap_remove(index))
    }

    pub fn add_block(&mut self, memory: &Memory, handle: Handle) -> Result<u32, Error> {
        let first = handle.start();
        memory.map(|map| map.open_pages(first, &vec![0; handle.pages().len()], false))?;
        self.blocks.insert(first, Block { handle, labels: Labels::default(), next: first });
        Ok(first)
    }

    /// Copies `bytes` into a block that has room for them.
    #[inline(always)]
    pub fn write(
        &mut self,
        memory: &mut Memory,
        first: u32,
        (bytes, align): (&[u8], usize),
        label: &Label,
    ) -> Result<(u32, Handle), Error> {
        let block = self.blocks.get_mut(&first).expect("it has just been chosen");
        let offset = block.place(bytes.len(), align).expect("it was chosen for its room");
        let address = memory.base() + u64::from(offset);
        memory.write_string(address, bytes)?;
        block.next = offset + bytes.len() as u32 + 1;
        block.labels.add(label);
        let (handle, room) = (block.handle.clone(), block.room());
        if self.current != Some(first) && self.current.is_none_or(|current| self.blocks[&current].room() < room) {
            self.current = Some(first);
        }
        Ok((offset, handle))
    }

    /// Returns the object that had this key, if any did.
    #[inline]
    pub fn remember(&mut self, key: Key, original: C, offset: u32, block: u32) -> Option<C> {
        self.known.insert(key, Constant { original, offset, block }).map(|old| old.original)
    }

    /// `is_gone` gets each original, and the first page of its block. The copies stay as they are.
    pub fn forget(&mut self, mut is_gone: impl FnMut(&mut C, u32) -> bool) -> impl Iterator<Item = C> {
        let gone = self.known.extract_if(move |_, constant| is_gone(&mut constant.original, constant.block));
        gone.map(|(_, constant)| constant.original)
    }

    pub fn blocks_in_use(&self) -> FxHashSet<u32> {
        self.known.values().map(|constant| constant.block).collect()
    }

    /// Empties these blocks, which no object that is remembered may be in.
    pub fn set_empty(&mut self, blocks: Vec<u32>) {
        for first in &blocks {
            self.blocks.entry(*first).and_modify(|block| (block.next, block.labels) = (*first, Labels::default()));
        }
        self.current.take_if(|current| blocks.contains(current));
        self.empty = blocks;
    }

    pub fn remove_block(&mut self, memory: &mut Memory, pages: Range<u32>) -> Option<Block> {
        memory.map_mut(|map| map.close_pages(pages.clone(), None)).ok()?;
        self.current.take_if(|current| *current == pages.start);
        self.blocks.remove(&pages.start)
    }
}
