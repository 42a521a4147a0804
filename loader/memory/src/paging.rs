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
use sfi_os::sync::locked;
use sfi_verifier::layout::PAGE_SIZE;

use crate::areas::STACK_PAGES;
use crate::arenas::{Arena, MOVED, OPEN, PREPARED, RESIDENT};
use crate::extents::Protection;
use crate::heap::Placement;
use crate::map::Map;
use crate::memory::{Keeper, Memory};
use crate::volatile::{Volatile, copy_volatile};

/// Closed pages keep their memory, which makes opening them again quick, until there are this many: 64 MiB.
const MOST_RESIDENT_PAGES: usize = 16 << 10;

/// Each method says whether it has opened the pages.
pub trait Pager: Any + Send + Sync {
    /// The module has touched a closed page, and is paused there.
    fn on_fault(&self, memory: &mut Memory, offset: u32) -> bool;

    /// The host, or the kernel, is about to use these bytes.
    fn on_access(&self, memory: &Memory, bytes: Range<u32>) -> bool;
}

fn has(state: &AtomicU8, bit: u8) -> bool {
    state.load(Relaxed) & bit != 0
}

fn count(states: &[AtomicU8], bit: u8) -> usize {
    states.iter().filter(|state| has(state, bit)).count()
}

impl Map {
    /// Takes free pages for an arena. They do not count against the memory limit, as the host chooses which are open.
    pub fn add_arena(&mut self, size: usize) -> Option<Range<u32>> {
        let pages = self.place(size as u64, Placement::Anywhere)?;
        self.change(pages.clone(), Some(Protection::Reserved)).ok()?;
        let states = pages.clone().step_by(PAGE_SIZE as usize).map(|_| AtomicU8::new(0)).collect();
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

    /// Saves a system call for each of the host's next few uses of these closed pages. Until they are opened or
    /// closed again, the module's touches there go unnoticed.
    pub fn prepare_pages(&mut self, pages: Range<u32>) -> Result<(), Error> {
        let states = self.paging.whole_pages(&pages)?;
        self.space.protect(pages, Protection::Write.flags()).map_err(Error::system("open a domain's pages"))?;
        states.iter().for_each(|state| state.store(state.load(Relaxed) | PREPARED, Relaxed));
        Ok(())
    }

    /// Opens closed pages with this content. If `is_known`, another thread may be touching them already.
    pub fn open_pages(&self, start: u32, content: &[u8], is_known: bool) -> Result<(), Error> {
        let pages = start..start.saturating_add(content.len().try_into().unwrap_or(u32::MAX));
        let (states, failed) = (self.paging.whole_pages(&pages)?, Error::system("open a domain's pages"));
        let _one_at_a_time = locked(&self.paging.opening);
        if count(states, OPEN) != 0 {
            return Err(Error::invalid("these pages are open already"));
        }
        let (resident, is_moved) = (count(states, RESIDENT), is_known && self.has_threads);
        if is_moved {
            self.space.replace(pages, content).map_err(failed)?;
        } else {
            if count(states, PREPARED) != states.len() {
                self.space.protect(pages.clone(), Protection::Write.flags()).map_err(failed)?;
            }
            if states.len() - resident > 2 {
                self.space.populate(pages);
            }
            // SAFETY: the pages are writable, and closing them takes `&mut self`.
            unsafe { copy_volatile(content.as_ptr(), self.space.pointer(start), content.len()) };
        }
        self.paging.resident.store(self.paging.resident.load(Relaxed).saturating_sub(resident), Relaxed);
        states.iter().for_each(|state| state.store(if is_moved { OPEN | MOVED } else { OPEN }, Release));
        Ok(())
    }

    /// `last` gets what the first of them that are open hold at the end, with every write of any thread.
    pub fn close_pages(&mut self, pages: Range<u32>, last: Option<&mut Vec<u8>>) -> Result<(), Error> {
        let (states, failed) = (self.paging.whole_pages(&pages)?, Error::system("close a domain's pages"));
        if self.is_pinned(&pages) {
            return Err(failed(Errno::BUSY));
        }
        if self.paging.resident.load(Relaxed) > MOST_RESIDENT_PAGES {
            self.empty_closed_pages().map_err(&failed)?;
        }
        let (open, is_moved) = (states.iter().take_while(|state| has(state, OPEN)).count(), count(states, MOVED) != 0);
        // They count as closed first, so that a failure leaves the host no way to write them.
        let mut resident = self.paging.resident.load(Relaxed).saturating_sub(count(states, RESIDENT));
        for state in states {
            let is_resident = state.load(Relaxed) != 0 && !is_moved;
            state.store(if is_resident { RESIDENT } else { 0 }, Relaxed);
            resident += usize::from(is_resident);
        }
        self.paging.resident.store(resident, Relaxed);
        if let Some(last) = last {
            last.resize(open * PAGE_SIZE as usize, 0);
            self.space.protect(pages.clone(), Protection::Read.flags()).map_err(&failed)?;
            // SAFETY: the pages are readable, and `last` is no longer.
            unsafe { copy_volatile(self.space.pointer(pages.start), last.as_mut_ptr(), last.len()) };
        }
        match is_moved {
            true => self.space.reserve_again(pages).map_err(failed),
            false => self.space.protect(pages, Protection::None.flags()).map_err(failed),
        }
    }

    fn empty_closed_pages(&self) -> Result<(), Errno> {
        self.paging.resident.store(0, Relaxed);
        for arena in &self.paging.arenas {
            let mut start = arena.pages.start;
            for run in arena.states.chunk_by(|one, other| has(one, OPEN) == has(other, OPEN)) {
                let end = start + run.len() as u32 * PAGE_SIZE;
                if count(run, RESIDENT) != 0 {
                    self.space.discard(start..end)?;
                    run.iter().for_each(|state| state.store(state.load(Relaxed) & !RESIDENT, Relaxed));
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
    pub(crate) fn page_in(&self, address: u64, length: usize) -> bool {
        let (start, pager) = (address as u32, self.pager().filter(|_| self.is_in_arena(address)));
        let bytes = start..start.saturating_add(length.try_into().unwrap_or(u32::MAX));
        pager.is_some_and(|pager| pager.on_access(self, bytes))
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
