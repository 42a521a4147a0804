//! The record of a domain's arenas. `paging` says what they are.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use sfi_module::Error;
use sfi_os::sync::Mutex;
use sfi_verifier::layout::PAGE_SIZE;

use crate::areas::overlap;

// The bits of a page's state.
pub const OPEN: u8 = 1;
/// It is closed, and may still have memory.
pub const RESIDENT: u8 = 2;
/// It is not open, but the module can use it, so opening it takes no system call.
pub const PREPARED: u8 = 4;
/// It is open, in a mapping of its own that would never join its neighbours.
pub const MOVED: u8 = 8;

pub struct Arena {
    pub pages: Range<u32>,
    pub states: Box<[AtomicU8]>,
}

#[derive(Default)]
pub struct Paging {
    pub arenas: Vec<Arena>,
    /// An `Arc<dyn Pager>`, which this module comes too early to name.
    pub pager: Option<Box<dyn Any + Send + Sync>>,
    /// How many pages are [`RESIDENT`].
    pub resident: AtomicUsize,
    pub opening: Mutex<()>,
}

impl Paging {
    pub fn overlaps(&self, bytes: &Range<u32>) -> bool {
        self.arenas.iter().any(|arena| overlap(&arena.pages, bytes))
    }

    /// Of the pages that hold these bytes, if they are all in one arena.
    #[inline]
    fn states(&self, bytes: &Range<u32>) -> Option<&[AtomicU8]> {
        let arena = self.arenas.iter().find(|arena| arena.pages.contains(&bytes.start))?;
        let (start, end) = (bytes.start - arena.pages.start, bytes.end.checked_sub(arena.pages.start)?);
        arena.states.get((start / PAGE_SIZE) as usize..end.div_ceil(PAGE_SIZE) as usize)
    }

    #[inline]
    pub fn is_open(&self, bytes: &Range<u32>) -> bool {
        self.states(bytes).is_some_and(|states| states.iter().all(|state| state.load(Acquire) & OPEN != 0))
    }

    /// How far from `bytes.start` the pages are open.
    pub fn reach(&self, bytes: Range<u32>) -> u32 {
        let mut end = bytes.start;
        while end < bytes.end && self.is_open(&(end..end + 1)) {
            end = (end + 1).next_multiple_of(PAGE_SIZE);
        }
        end.min(bytes.end)
    }

    pub fn whole_pages(&self, pages: &Range<u32>) -> Result<&[AtomicU8], Error> {
        let is_whole = pages.start.is_multiple_of(PAGE_SIZE) && pages.end.is_multiple_of(PAGE_SIZE);
        self.states(pages).filter(|_| is_whole).ok_or_else(|| Error::invalid("these are not pages of an arena"))
    }
}
