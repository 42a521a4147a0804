//! The record of a domain's arenas. `paging` says what they are.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use sfi_module::Error;
use sfi_verifier::layout::PAGE_SIZE;

use crate::areas::overlap;

/// A page is closed and has no memory, or is closed and has, or is open.
pub const EMPTY: u8 = 0;
pub const CLOSED: u8 = 1;
pub const OPEN: u8 = 2;

pub struct Arena {
    pub pages: Range<u32>,
    pub states: Box<[AtomicU8]>,
}

#[derive(Default)]
pub struct Paging {
    pub arenas: Vec<Arena>,
    /// An `Arc<dyn Pager>`, which this module comes too early to name.
    pub pager: Option<Box<dyn Any + Send + Sync>>,
    pub closed_bytes: AtomicUsize,
}

impl Paging {
    pub fn overlaps(&self, bytes: &Range<u32>) -> bool {
        self.arenas.iter().any(|arena| overlap(&arena.pages, bytes))
    }

    /// Of the pages that hold these bytes, if they are all in one arena.
    fn states(&self, bytes: &Range<u32>) -> Option<&[AtomicU8]> {
        let arena = self.arenas.iter().find(|arena| arena.pages.contains(&bytes.start))?;
        let (start, end) = (bytes.start - arena.pages.start, bytes.end.checked_sub(arena.pages.start)?);
        arena.states.get((start / PAGE_SIZE) as usize..end.div_ceil(PAGE_SIZE) as usize)
    }

    pub fn is_open(&self, bytes: &Range<u32>) -> bool {
        self.states(bytes).is_some_and(|states| states.iter().all(|state| state.load(Acquire) == OPEN))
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
