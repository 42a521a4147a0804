//! The free pages of a domain's arenas.

use std::ops::Range;
use std::sync::Arc;

use sfi_memory::Memory;

use super::ranges::gaps;

const LEAST_ARENA: usize = 16 << 20;
const PREPARED_BYTES: usize = 512 << 10;

/// Some pages that are in use. They are not used for anything else while a clone of this exists.
#[derive(Clone)]
pub struct Handle(Arc<Range<u32>>);

impl Handle {
    pub(super) fn new(pages: Range<u32>) -> Self {
        Self(Arc::new(pages))
    }

    #[inline]
    pub(super) fn pages(&self) -> Range<u32> {
        Range::clone(&self.0)
    }

    #[inline]
    pub(super) fn start(&self) -> u32 {
        self.0.start
    }

    #[inline]
    pub fn contains(&self, offset: u32) -> bool {
        self.0.contains(&offset)
    }

    pub(super) fn is_held(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl PartialEq for Handle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Default)]
pub struct Room {
    arenas: Vec<Range<u32>>,
    /// The last is tried first.
    free: Vec<Range<u32>>,
    prepared: Range<u32>,
    lost: Vec<Range<u32>>,
    /// From the start of the lowest arena that there has been to the end of the highest.
    pub bounds: Range<u32>,
}

impl Room {
    pub fn size(&self) -> usize {
        self.arenas.iter().map(Range::len).sum()
    }

    /// `size` is of whole pages.
    pub fn take(&mut self, size: usize) -> Option<Handle> {
        self.take_between(size, size).map(Handle::new)
    }

    /// The same, of pages that need no system call to be opened. As they are taken in order, closing them only moves
    /// the border between two mappings. Together that is a quarter of what it costs to split a mapping and join it again.
    pub fn take_prepared(&mut self, memory: &mut Memory, size: usize) -> Option<Handle> {
        if self.prepared.len() < size {
            self.close_prepared(memory);
            let pages = self.take_between(size, PREPARED_BYTES)?;
            memory.map_mut(|map| map.prepare_pages(pages.clone())).ok()?;
            self.prepared = pages;
        }
        let pages = self.prepared.start..self.prepared.start + size as u32;
        self.prepared.start = pages.end;
        Some(Handle::new(pages))
    }

    fn close_prepared(&mut self, memory: &mut Memory) {
        let pages = std::mem::take(&mut self.prepared);
        // If it fails, they are never used again.
        if !pages.is_empty() && memory.map_mut(|map| map.close_pages(pages.clone(), None)).is_err() {
            self.lost.push(pages);
        }
    }

    fn take_between(&mut self, least: usize, most: usize) -> Option<Range<u32>> {
        let index = self.free.iter().rposition(|run| run.len() >= least)?;
        let run = &mut self.free[index];
        let pages = run.start..run.start + most.min(run.len()) as u32;
        run.start = pages.end;
        if run.start == run.end {
            self.free.remove(index);
        }
        Some(pages)
    }

    pub fn grow_and_take(&mut self, memory: &mut Memory, size: usize) -> Option<Handle> {
        let arena = memory.map_mut(|map| map.add_arena(size.max(LEAST_ARENA)).or_else(|| map.add_arena(size)))?;
        self.bounds = match self.bounds.is_empty() {
            true => arena.clone(),
            false => self.bounds.start.min(arena.start)..self.bounds.end.max(arena.end),
        };
        self.arenas.push(arena.clone());
        self.free.push(arena);
        self.take(size)
    }

    /// Frees all but `used`. Of empty arenas it keeps up to `spare` bytes, and gives the rest back to the module.
    pub fn keep_only(&mut self, memory: &mut Memory, mut used: Vec<Range<u32>>, mut spare: usize) {
        self.close_prepared(memory);
        used.extend(self.lost.iter().cloned());
        used.sort_unstable_by_key(|pages| pages.start);
        self.free.clear();
        self.arenas.retain(|arena| {
            let inside = &used[used.partition_point(|pages| pages.start < arena.start)..];
            let inside = &inside[..inside.partition_point(|pages| pages.start < arena.end)];
            if inside.is_empty() {
                if spare < arena.len() && memory.map_mut(|map| map.remove_arena(arena)).is_ok() {
                    return false;
                }
                spare = spare.saturating_sub(arena.len());
            }
            self.free.extend(gaps(arena.clone(), inside.iter().cloned()));
            true
        });
        // The same pages then serve again and again, and stay in the processor's caches.
        self.free.reverse();
    }
}
