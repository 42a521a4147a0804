//! The pages of a domain that show shared regions. The module cannot unmap or protect them.

use std::ops::Range;

use sfi_module::{Error, Offset};
use sfi_verifier::layout::PAGE_SIZE;

use crate::areas::overlap;
use crate::extents::Protection;
use crate::map::{Map, Window};
use crate::memory::Memory;
use crate::region::{Mapping, Region};

impl Map {
    #[cold]
    pub(crate) fn window_over(&self, range: Range<u32>, least: Protection) -> Option<&Window> {
        let covers = |window: &&Window| window.pages.start <= range.start && range.end <= window.pages.end;
        self.windows.iter().find(covers).filter(|window| window.protection >= least)
    }

    pub fn has_windows(&self) -> bool {
        !self.windows.is_empty()
    }

    pub fn has_window_in(&self, pages: &Range<u32>) -> bool {
        self.windows.iter().any(|window| overlap(&window.pages, pages))
    }

    pub(crate) fn has_writable_window(&self) -> bool {
        self.windows.iter().any(|window| window.protection == Protection::Write)
    }

    pub fn open_window(&mut self, region: &Region, pages: Range<u32>, grant: Grant) -> Result<(), Error> {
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

    pub fn close_window(&mut self, region: &Region, pages: &Range<u32>) -> Result<(), Error> {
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
    #[doc(hidden)]
    pub fn region_over(&self, Offset(offset): Offset, length: usize, writable: bool) -> Option<Region> {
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

/// The offsets in a domain of some bytes of a region.
pub fn pages_of(region: &Region, bytes: Range<usize>) -> Result<Range<u32>, Error> {
    let is_whole = [bytes.start, bytes.end].iter().all(|end| end.is_multiple_of(PAGE_SIZE as usize));
    if !is_whole || bytes.is_empty() || bytes.end > region.size() {
        return Err(Error::invalid("a window is one or more whole pages of its region"));
    }
    Ok(region.offset() + bytes.start as u32..region.offset() + bytes.end as u32)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    ReadOnly,
    Writable,
}
