//! The pages of a domain that show shared regions. The module cannot unmap or protect them.

use std::ops::Range;

use sfi_verifier::layout::PAGE_SIZE;

use super::region::Mapping;
use super::{Map, Memory, Protection, Region, overlap};
use crate::guest::flag;
use crate::loan::catch_still_borrowed;
use crate::{Error, Grant, Guest};

pub struct Window {
    pub(super) region: Region,
    pub(super) pages: Range<u32>,
    protection: Protection,
}

impl Map {
    #[cold]
    pub(super) fn window_over(&self, range: Range<u32>, least: Protection) -> Option<&Window> {
        let covers = |window: &&Window| window.pages.start <= range.start && range.end <= window.pages.end;
        self.windows.iter().find(covers).filter(|window| window.protection >= least)
    }

    pub fn has_windows(&self) -> bool {
        !self.windows.is_empty()
    }

    pub fn has_window_in(&self, pages: &Range<u32>) -> bool {
        self.windows.iter().any(|window| overlap(&window.pages, pages))
    }

    pub(super) fn has_writable_window(&self) -> bool {
        self.windows.iter().any(|window| window.protection == Protection::Write)
    }

    fn open_window(&mut self, region: &Region, pages: Range<u32>, grant: Grant) -> Result<(), Error> {
        if !self.is_free(pages.clone()) {
            let Range { start, end } = pages;
            return Err(Error::Invalid(format!("the domain already uses offsets from {start:#x} to {end:#x}")));
        }
        let protection = Protection::allowing(grant == Grant::Writable);
        if protection == Protection::Write {
            self.expose(&pages)?;
        }
        region.map(&self.space, Mapping { base: self.space.base(), pages: pages.clone(), protection })?;
        let place = self.windows.partition_point(|window| window.pages.start < pages.start);
        self.windows.insert(place, Window { region: region.clone(), pages, protection });
        Ok(())
    }

    fn close_window(&mut self, region: &Region, pages: &Range<u32>) -> Result<(), Error> {
        let index = self.windows.iter().position(|window| window.region == *region && window.pages == *pages);
        let index = index.ok_or_else(|| Error::invalid("the domain does not have that region"))?;
        region.unmap(&self.space, pages.clone()).map_err(Error::system("unmap a region"))?;
        self.windows.remove(index);
        Ok(())
    }

    pub fn close_windows(&mut self) -> Result<(), Error> {
        while let Some(Window { region, pages, .. }) = self.windows.last() {
            self.close_window(&region.clone(), &pages.clone())?;
        }
        Ok(())
    }
}

impl Memory {
    /// The region that one window shows in all of these bytes.
    pub(crate) fn region_over(&self, offset: u32, length: usize, writable: bool) -> Option<Region> {
        let range = offset..offset.checked_add(length.try_into().ok()?)?;
        let least = Protection::allowing(writable);
        self.map(|map| map.window_over(range, least).map(|window| window.region.clone()))
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        // A fork would otherwise map the region again, over whatever has come to be there.
        if let Err(error) = self.close_windows() {
            eprintln!("sfi: {error}");
            std::process::abort();
        }
    }
}

fn pages_of(region: &Region, bytes: Range<usize>) -> Result<Range<u32>, Error> {
    let is_whole = [bytes.start, bytes.end].iter().all(|end| end.is_multiple_of(PAGE_SIZE as usize));
    if !is_whole || bytes.is_empty() || bytes.end > region.size() {
        return Err(Error::invalid("a window is one or more whole pages of its region"));
    }
    Ok(region.offset() + bytes.start as u32..region.offset() + bytes.end as u32)
}

impl Guest {
    /// Maps a region until [`unshare`](Self::unshare), and returns its address. A reset keeps it, and
    /// leaves its content alone. No call of the domain may be in progress.
    pub fn share(&mut self, region: &Region, grant: Grant) -> Result<u64, Error> {
        self.refuse_in_a_call()?;
        self.open_window(region, pages_of(region, 0..region.size())?, grant)
    }

    pub fn unshare(&mut self, region: &Region) -> Result<(), Error> {
        self.refuse_in_a_call()?;
        self.close_window(region, &pages_of(region, 0..region.size())?)
    }

    /// Maps some pages of a region while `body` runs, which is given their address.
    pub fn lend<T>(
        &mut self,
        region: &Region,
        bytes: Range<usize>,
        grant: Grant,
        body: impl FnOnce(&mut Guest, u64) -> T,
    ) -> Result<T, Error> {
        let pages = pages_of(region, bytes)?;
        let address = self.open_window(region, pages.clone(), grant)?;
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| catch_still_borrowed(|| body(self, address))));
        let is_open = self.memory.map(|map| map.has_window_in(&pages));
        let closed = if is_open { self.close_window(region, &pages) } else { Ok(()) };
        // The loan is over, so a domain that still has the window must not run.
        self.flags |= if closed.is_err() { flag::STOPPED } else { 0 };
        closed.and(outcome.unwrap_or_else(|payload| std::panic::resume_unwind(payload)))
    }

    fn refuse_in_a_call(&mut self) -> Result<(), Error> {
        match self.is_in_a_call() {
            true => Err(Error::invalid("during a call of the domain, a region can only be lent to it")),
            false => Ok(()),
        }
    }

    fn open_window(&mut self, region: &Region, pages: Range<u32>, grant: Grant) -> Result<u64, Error> {
        self.memory.map_mut(|map| map.open_window(region, pages.clone(), grant))?;
        self.memory.has_new_writer |= grant == Grant::Writable;
        crate::x86::matching::prepare();
        self.note_windows();
        Ok(self.memory.address(pages.start))
    }

    fn close_window(&mut self, region: &Region, pages: &Range<u32>) -> Result<(), Error> {
        self.memory.end_views();
        self.memory.map_mut(|map| map.close_window(region, pages))?;
        self.note_windows();
        Ok(())
    }

    /// Brings what the gates know of the windows up to date.
    pub(crate) fn note_windows(&mut self) {
        let is_sharing = self.memory.map(|map| map.has_windows() || map.has_threads);
        self.flags = self.flags & !flag::SHARING | if is_sharing { flag::SHARING } else { 0 };
    }
}
