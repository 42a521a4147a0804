//! `mmap`, `brk` and their kin, within the heap area and the domain's limits.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use sfi_module::Error;
use sfi_verifier::layout::PAGE_SIZE;

use crate::areas::{overlap, page_end, page_start};
use crate::extents::{Extents, Protection};
use crate::map::Map;

/// Kept free above the module's data, so that running off its end faults.
const GAP_AFTER_DATA: u32 = 1 << 20;

/// The stack of a call that interleaves with another, and the inaccessible pages below it.
const COROUTINE_STACK_SIZE: u32 = 1 << 20;
const COROUTINE_STACK_GUARD: u32 = 64 << 10;

#[derive(Clone, Copy)]
pub enum Placement {
    Anywhere,
    /// With free space after it, if there is any.
    ToGrow,
}

impl Map {
    /// The whole pages that cover a range in the heap area.
    pub fn heap_pages(&self, address: u64, length: u64) -> Option<Range<u32>> {
        let start = self.space.offset(address)?;
        let length = u32::try_from(length).ok()?;
        let end = start.checked_add(length.checked_next_multiple_of(PAGE_SIZE)?)?;
        let is_inside = start % PAGE_SIZE == 0 && start >= self.heap_area.start && end <= self.heap_area.end;
        Some(start..end).filter(|pages| is_inside && !self.has_window_in(pages) && !self.paging.overlaps(pages))
    }

    pub fn is_free(&self, pages: Range<u32>) -> bool {
        !self.has_window_in(&pages) && self.extents.within(pages).next().is_none()
    }

    pub fn is_mapped(&self, pages: Range<u32>) -> bool {
        self.extents.reach(pages.clone(), Protection::Reserved) == pages.end
    }

    /// The protection of pages that all have the same.
    pub fn protection(&self, pages: Range<u32>) -> Option<Protection> {
        let extent = self.extents.within(pages.clone()).next()?;
        // Only the loader makes constants.
        let protection = if extent.protection == Protection::Constant { Protection::Read } else { extent.protection };
        (extent.pages == pages).then_some(protection)
    }

    pub fn note_file_copy(&mut self, pages: Range<u32>) -> Result<(), Errno> {
        if self.file_copies.len() >= self.mapping_limit {
            return Err(Errno::NOMEM);
        }
        self.file_copies.set(pages, Some(Protection::Read));
        Ok(())
    }

    pub fn has_file_copy(&self, pages: Range<u32>) -> bool {
        self.file_copies.within(pages).next().is_some()
    }

    pub fn note_shared_mapping(&mut self, pages: Range<u32>) -> Result<(), Errno> {
        if self.shared_mappings.len() >= self.mapping_limit {
            return Err(Errno::NOMEM);
        }
        self.shared_mappings.set(pages, Some(Protection::Read));
        Ok(())
    }

    pub fn has_shared_file_copy(&self, pages: Range<u32>) -> bool {
        self.shared_mappings.within(pages).any(|shared| self.has_file_copy(shared.pages))
    }

    /// Replaces a page of a shared copy of a file, whatever its protection. Any other page is left alone.
    pub fn refill_shared_copy(&mut self, start: u32, bytes: &[u8; PAGE_SIZE as usize]) -> Result<(), Errno> {
        let page = start..start + PAGE_SIZE;
        let protection = self.protection(page.clone()).filter(|_| self.has_shared_file_copy(page.clone()));
        if protection <= Some(Protection::Reserved) {
            return Ok(());
        }
        self.set_protection(page.clone(), Some(Protection::Write))?;
        self.fill_page(start, bytes).map_err(|_| Errno::FAULT)?;
        self.set_protection(page, protection)
    }

    /// The parts of a range that were mapped with `MAP_SHARED`.
    pub fn shared_parts(&self, pages: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        self.shared_mappings.within(pages).map(|extent| extent.pages)
    }

    /// The parts of a range that were not mapped with `MAP_SHARED`.
    pub fn private_parts(&self, pages: Range<u32>) -> Vec<Range<u32>> {
        self.shared_mappings.holes(pages)
    }

    /// Whether any of the pages started with bytes from the module's file.
    pub fn has_initialised_data(&self, pages: &Range<u32>) -> bool {
        let mut stored = self.module.image().data().map(|data| data.offset..data.offset + data.bytes.len() as u32);
        !pages.is_empty()
            && pages.start < self.data_end()
            && stored.any(|bytes| !bytes.is_empty() && overlap(pages, &bytes))
    }

    /// Raises what a file in memory counts against the limit, if that is less than `size`.
    pub fn charge_file(&mut self, charge: &Arc<AtomicU64>, size: u64) -> Result<(), Errno> {
        let size = size.checked_next_multiple_of(PAGE_SIZE.into()).ok_or(Errno::NOSPC)?;
        let before = charge.load(Relaxed);
        if size <= before {
            return Ok(());
        }
        // A domain with no limit still has no more than its address space would hold.
        if size - before > self.memory_limit.min(1 << 32).saturating_sub(self.bytes_in_use()) {
            return Err(Errno::NOSPC);
        }
        if before == 0 {
            self.file_charges.retain(|charge| charge.strong_count() != 0);
            self.file_charges.push(Arc::downgrade(charge));
        }
        charge.store(size, Relaxed);
        Ok(())
    }

    fn charge(&self, extents: &Extents) -> u64 {
        let extents = extents.within(self.heap_area.clone());
        let held = extents.filter(|extent| extent.protection.is_counted());
        let files = self.file_charges.iter().filter_map(Weak::upgrade).map(|charge| charge.load(Relaxed));
        held.map(|extent| extent.pages.len() as u64).chain(files).sum()
    }

    pub fn bytes_in_use(&self) -> u64 {
        self.charge(&self.extents)
    }

    /// Maps, protects or unmaps pages of the heap area. Pages that stay mapped keep their content, and new ones
    /// are zeros.
    pub fn change(&mut self, pages: Range<u32>, protection: Option<Protection>) -> Result<(), Errno> {
        let mut reused = Vec::new();
        for (part, _) in self.file_parts(&pages).filter(|_| protection > Some(Protection::Reserved)) {
            let reserved = self.extents.within(part.clone()).filter(|extent| extent.protection == Protection::Reserved);
            reused.extend(reserved.map(|extent| extent.pages).chain(self.extents.holes(part)));
        }
        if !reused.is_empty() {
            // The module has unmapped some of its data, and the file's bytes would show there again.
            self.set_protection(pages.clone(), Some(Protection::Write))?;
            reused.into_iter().try_for_each(|pages| self.clear(pages)).map_err(|_| Errno::FAULT)?;
        }
        self.set_protection(pages, protection)
    }

    /// The same, but new pages have whatever bytes of the module's file are mapped there.
    pub(crate) fn set_protection(&mut self, pages: Range<u32>, protection: Option<Protection>) -> Result<(), Errno> {
        assert!(self.heap_area.start <= pages.start && pages.end <= self.heap_area.end);
        if pages.is_empty() {
            return Ok(());
        }
        if self.is_pinned(&pages) || self.has_window_in(&pages) || self.paging.overlaps(&pages) {
            return Err(Errno::BUSY);
        }
        let mut after = self.extents.clone();
        after.set(pages.clone(), protection);
        if self.charge(&after) > self.memory_limit || after.len() + self.file_pages.len() > self.mapping_limit {
            return Err(Errno::NOMEM);
        }
        self.note_rearranged(&pages);
        let flags = protection.unwrap_or(Protection::Reserved).flags();
        if let Err(errno) = self.space.protect(pages.clone(), flags) {
            self.undo_protection(pages);
            self.shortage = Some(errno);
            return Err(errno);
        }
        // Only now, or another thread could bring back pages that the limit no longer counts.
        if protection <= Some(Protection::Reserved) {
            self.space.discard(pages.clone()).inspect_err(|_| self.undo_protection(pages.clone()))?;
            self.file_copies.set(pages.clone(), None);
            self.shared_mappings.set(pages, None);
        }
        self.extents = after;
        Ok(())
    }

    /// A failed `mprotect` may have changed some of its pages. What cannot be put back is recorded
    /// as inaccessible, so that the host is given no view of it.
    fn undo_protection(&mut self, pages: Range<u32>) {
        let holes = self.extents.holes(pages.clone()).into_iter();
        let parts: Vec<_> = (self.extents.within(pages))
            .map(|extent| (extent.pages, extent.protection))
            .chain(holes.map(|hole| (hole, Protection::Reserved)))
            .collect();
        for (part, protection) in parts {
            if self.space.protect(part.clone(), protection.flags()).is_err() {
                self.extents.set(part, Some(Protection::None));
            }
        }
    }

    /// Makes mapped pages that have no [initialised data](Self::has_initialised_data) read as zeros.
    pub fn zero_pages(&mut self, pages: Range<u32>) -> Result<(), Errno> {
        if self.is_pinned(&pages) {
            return Err(Errno::BUSY);
        }
        // A snapshot does not copy read-only pages back unless it has to.
        if self.extents.reach(pages.clone(), Protection::Write) != pages.end {
            self.note_rearranged(&pages);
        }
        self.space.discard(pages)
    }

    /// Finds free pages. Those under the first break go first, from the top: they join the break's
    /// own mapping, and leave it room to grow.
    pub fn place(&self, length: u64, placement: Placement) -> Option<Range<u32>> {
        let length = (u32::try_from(length).ok()?).checked_next_multiple_of(PAGE_SIZE)?;
        let first_break = page_start(self.break_span.start);
        let fitting = |range| {
            let holes = self.extents.holes(range).into_iter().flat_map(|hole| self.between_windows(hole));
            holes.filter(|hole| hole.len() >= length as usize)
        };
        let data_end = self.extents.reach(self.data_end()..self.heap_area.end, Protection::Reserved);
        let low = data_end.saturating_add(GAP_AFTER_DATA).min(first_break)..first_break;
        if let Placement::ToGrow = placement
            && let Some(hole) = fitting(low.clone()).max_by_key(Range::len)
        {
            return Some(hole.start..hole.start + length);
        }
        let high = page_end(self.break_span.end)..self.heap_area.end;
        let hole = (fitting(low).next_back()).or_else(|| fitting(high).next_back())?;
        Some(hole.end - length..hole.end)
    }

    /// Moves pages to free ones, which may be more. The limit counts only the larger of the two.
    pub fn relocate(&mut self, from: Range<u32>, to: Range<u32>) -> Result<(), Errno> {
        if self.is_pinned(&from) {
            return Err(Errno::BUSY);
        }
        let limit = self.memory_limit;
        self.memory_limit = limit.saturating_add(from.len() as u64);
        let mapped = self.change(to.clone(), Some(Protection::Write));
        self.memory_limit = limit;
        mapped?;
        let length = from.len().min(to.len());
        self.space.populate(to.start..to.start + length as u32);
        let copied = self.copy_within(from.start, to.start, length as u32);
        let moved = (copied.map_err(|_| Errno::FAULT)).and_then(|()| self.change(from, None));
        if moved.is_err() {
            self.change(to, None)?;
        }
        moved
    }

    /// Maps a stack for another coroutine's calls, and returns the address of its top.
    pub fn add_stack(&mut self) -> Result<u64, Error> {
        let no_room = || Error::system("fit another coroutine's stack in the memory and mapping limits")(Errno::NOMEM);
        if !self.has_threads {
            self.allow_other_stacks()?;
        }
        let pages = self.place((COROUTINE_STACK_GUARD + COROUTINE_STACK_SIZE).into(), Placement::Anywhere);
        let pages = pages.ok_or_else(no_room)?;
        self.change(pages.clone(), Some(Protection::Reserved)).map_err(|_| no_room())?;
        if self.change(pages.end - COROUTINE_STACK_SIZE..pages.end, Some(Protection::Write)).is_err() {
            self.remove_stack(self.address(pages.end));
            return Err(no_room());
        }
        Ok(self.address(pages.end))
    }

    /// If the host has a view of it, it stays until the next reset.
    pub fn remove_stack(&mut self, top: u64) {
        let size = u64::from(COROUTINE_STACK_GUARD + COROUTINE_STACK_SIZE);
        self.heap_pages(top.wrapping_sub(size), size).map(|pages| self.change(pages, None));
    }

    pub fn program_break(&self) -> u64 {
        self.address(self.break_span.end)
    }

    pub fn set_break(&mut self, address: u64) -> Result<(), Errno> {
        let wanted = (self.space.offset(address))
            .filter(|wanted| (self.break_span.start..=self.heap_area.end).contains(wanted))
            .ok_or(Errno::NOMEM)?;
        let first = self.break_span.start;
        let end_of = |at| if at == first { page_start(at) } else { page_end(at) };
        let (old, new) = (end_of(self.break_span.end), end_of(wanted));
        if new < old {
            self.change(new..old, None)?;
        } else if self.is_free(old..new) {
            self.change(old..new, Some(Protection::Write))?;
        } else {
            return Err(Errno::NOMEM);
        }
        self.break_span.end = wanted;
        Ok(())
    }
}
