//! Pages that the host fills on demand.
//!
//! An *arena* is a part of the heap area that the host has taken, and that the module can neither map nor protect.
//! Each of its pages is *open*, and so readable and writable, or else *closed*. Whoever touches a closed page, be it the
//! module, the kernel for it, or the host, first gives the domain's [`Pager`] the chance to open it.
//!
//! Nobody can have a view of a closed page, so opening takes only `&Memory`. Closing and writing take `&mut Memory`, as for
//! any other page.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::io::Errno;
use sfi_module::{Error, Offset};
use sfi_verifier::layout::PAGE_SIZE;

use crate::areas::STACK_PAGES;
use crate::arenas::{Arena, CLOSED, EMPTY, OPEN};
use crate::extents::Protection;
use crate::heap::Placement;
use crate::map::Map;
use crate::memory::{Keeper, Memory};
use crate::volatile::{Volatile, copy_volatile};

/// Closed pages keep their memory, which makes opening them again quick, until they have this much.
const MOST_CLOSED_BYTES: usize = 64 << 20;

/// Each method says whether it has opened the pages.
pub trait Pager: Any + Send + Sync {
    /// The module has touched a closed page, and is paused there.
    fn on_fault(&self, memory: &mut Memory, offset: u32) -> bool;

    /// The host is about to use these bytes. With `may_block` it is the kernel, while other threads go on.
    fn on_access(&self, memory: &Memory, bytes: Range<u32>, may_block: bool) -> bool;
}

impl Map {
    /// Takes free pages for an arena. They do not count against the memory limit, as the host chooses which are open.
    pub fn add_arena(&mut self, size: usize) -> Option<Range<u32>> {
        let pages = self.place(size as u64, Placement::Anywhere)?;
        self.change(pages.clone(), Some(Protection::Reserved)).ok()?;
        let states = pages.clone().step_by(PAGE_SIZE as usize).map(|_| AtomicU8::new(EMPTY)).collect();
        self.paging.arenas.push(Arena { pages: pages.clone(), states });
        Some(pages)
    }

    pub fn remove_arena(&mut self, pages: &Range<u32>) -> Result<(), Error> {
        let index = self.paging.arenas.iter().position(|arena| arena.pages == *pages);
        let index = index.ok_or_else(|| Error::invalid("that is not an arena"))?;
        self.close_pages(pages.clone(), None)?;
        self.paging.arenas.remove(index);
        self.change(pages.clone(), None).map_err(Error::system("free an arena"))
    }

    /// For a reset, which goes on to close and empty their pages.
    pub(crate) fn forget_arenas(&mut self) -> Result<(), Errno> {
        self.space.has_open_pages.store(false, Relaxed);
        let arenas = std::mem::take(&mut self.paging).arenas;
        arenas.into_iter().filter(|_| self.has_threads).try_for_each(|arena| self.space.reserve_again(arena.pages))
    }

    pub fn set_pager(&mut self, pager: Arc<dyn Pager>) {
        self.paging.pager = Some(Box::new(pager));
    }

    /// Opens closed pages with this content. If `is_known`, another thread may be touching them already.
    pub fn open_pages(&self, start: u32, content: &[u8], is_known: bool) -> Result<(), Error> {
        let pages = start..start.saturating_add(content.len().try_into().unwrap_or(u32::MAX));
        let (states, failed) = (self.paging.whole_pages(&pages)?, Error::system("open a domain's pages"));
        let _one_at_a_time = sfi_os::sync::locked(&self.pins);
        if states.iter().any(|state| state.load(Relaxed) == OPEN) {
            return Err(Error::invalid("these pages are open already"));
        }
        let closed = states.iter().filter(|state| state.load(Relaxed) == CLOSED).count();
        if is_known && self.has_threads {
            self.space.replace(pages, content).map_err(failed)?;
        } else {
            self.space.protect(pages.clone(), Protection::Write.flags()).map_err(failed)?;
            if states.len() - closed > 2 {
                self.space.populate(pages);
            }
            // SAFETY: the pages have just been made writable, and closing them takes `&mut self`.
            unsafe { copy_volatile(content.as_ptr(), self.space.pointer(start), content.len()) };
        }
        let less = |bytes: usize| Some(bytes.saturating_sub(closed * PAGE_SIZE as usize));
        let _ = self.paging.closed_bytes.fetch_update(Relaxed, Relaxed, less);
        states.iter().for_each(|state| state.store(OPEN, Release));
        Ok(())
    }

    /// `last` gets what open pages hold at the end, with every write of any thread.
    pub fn close_pages(&mut self, pages: Range<u32>, last: Option<&mut Vec<u8>>) -> Result<(), Error> {
        let (states, failed) = (self.paging.whole_pages(&pages)?, Error::system("close a domain's pages"));
        if self.is_pinned(&pages) {
            return Err(failed(Errno::BUSY));
        }
        if self.paging.closed_bytes.load(Relaxed) > MOST_CLOSED_BYTES {
            self.empty_closed_pages().map_err(&failed)?;
        }
        if let Some(last) = last.filter(|_| self.paging.is_open(&pages)) {
            last.resize(pages.len(), 0);
            // They count as closed first, so that a failure leaves the host no way to write them.
            states.iter().for_each(|state| state.store(EMPTY, Relaxed));
            self.space.protect(pages.clone(), Protection::Read.flags()).map_err(&failed)?;
            // SAFETY: the pages are readable, and `last` is as long.
            unsafe { copy_volatile(self.space.pointer(pages.start), last.as_mut_ptr(), last.len()) };
        }
        if self.has_threads {
            states.iter().for_each(|state| state.store(EMPTY, Relaxed));
            // Pages that `replace` has put there would never join their neighbours in one mapping.
            return self.space.reserve_again(pages).map_err(failed);
        }
        for state in states.iter().filter(|state| state.load(Relaxed) == OPEN) {
            state.store(CLOSED, Relaxed);
            self.paging.closed_bytes.store(self.paging.closed_bytes.load(Relaxed) + PAGE_SIZE as usize, Relaxed);
        }
        self.space.protect(pages, Protection::None.flags()).map_err(failed)
    }

    fn empty_closed_pages(&self) -> Result<(), Errno> {
        self.paging.closed_bytes.store(0, Relaxed);
        for arena in &self.paging.arenas {
            let mut start = arena.pages.start;
            for run in arena.states.chunk_by(|one, other| (one.load(Relaxed) == OPEN) == (other.load(Relaxed) == OPEN))
            {
                let end = start + run.len() as u32 * PAGE_SIZE;
                if run.iter().any(|state| state.load(Relaxed) == CLOSED) {
                    self.space.discard(start..end)?;
                    run.iter().for_each(|state| state.store(EMPTY, Relaxed));
                }
                start = end;
            }
        }
        Ok(())
    }

    /// Where the module may have put a pointer, outside the arenas.
    pub fn writable_pages(&self, with_stack: bool) -> Vec<Range<u32>> {
        let heap = self.extents.within(self.heap_area.clone()).filter(|extent| extent.protection == Protection::Write);
        heap.map(|extent| extent.pages).chain(with_stack.then_some(STACK_PAGES)).collect()
    }
}

#[doc(hidden)]
impl Memory {
    /// Whether the pager has said that a call needs its attention. It is as quick as a load.
    #[inline]
    pub fn has_open_pages(&self) -> bool {
        self.space.has_open_pages.load(Relaxed)
    }

    pub fn set_has_open_pages(&self, has_any: bool) {
        self.space.has_open_pages.store(has_any, Relaxed);
    }

    pub fn has_threads(&self) -> bool {
        matches!(self.map, Keeper::Common(_))
    }

    pub fn pager(&self) -> Option<Arc<dyn Pager>> {
        self.map(|map| map.paging.pager.as_ref()?.downcast_ref().cloned())
    }

    /// It is safe in a handler whose signal interrupted the module.
    pub fn is_in_arena(&self, address: u64) -> bool {
        let is_in = |Offset(offset)| self.map(|map| map.paging.overlaps(&(offset..offset.saturating_add(1))));
        self.offset(address).is_some_and(is_in)
    }

    /// Says whether the access that has faulted at this address can be tried again.
    pub fn serve_fault(&mut self, address: u64) -> bool {
        self.pager().is_some_and(|pager| pager.on_fault(self, address as u32))
    }

    /// Lets `body` read and write open pages, which others may do too.
    pub fn with_open_pages<T>(&mut self, pages: Range<u32>, body: impl FnOnce(Volatile) -> T) -> Result<T, Error> {
        self.map(|map| match map.paging.is_open(&pages) {
            // SAFETY: the pages are writable and cannot be closed meanwhile, and `&mut self` excludes views.
            true => Ok(body(unsafe { Volatile::new(map.space.pointer(pages.start), pages.len(), true) })),
            false => Err(Error::invalid("these pages are not open")),
        })
    }

    #[cold]
    pub(crate) fn page_in(&self, address: u64, length: usize, may_block: bool) -> bool {
        let (start, pager) = (address as u32, self.pager().filter(|_| self.is_in_arena(address)));
        let bytes = start..start.saturating_add(length.try_into().unwrap_or(u32::MAX));
        pager.is_some_and(|pager| pager.on_access(self, bytes, may_block))
    }

    /// Opens the pages of a string, as far as that can be done.
    pub(crate) fn page_in_string(&self, address: u64, limit: usize) {
        let mut next = address;
        while next - address < limit as u64 && self.is_in_arena(next) {
            let length = u64::from(PAGE_SIZE) - next % u64::from(PAGE_SIZE);
            match self.read_vec(next, length as usize) {
                Ok(bytes) if !bytes.contains(&0) => next += length,
                _ => break,
            }
        }
    }
}
