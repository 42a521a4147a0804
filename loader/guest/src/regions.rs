//! Giving a domain a shared region, and taking it back.

use std::ops::Range;

use sfi_core::arch::matching;
use sfi_memory::{Grant, Region, pages_of};
use sfi_module::halt::catch_still_borrowed;
use sfi_module::{Error, Offset};

use crate::guest::Guest;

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
        let is_open = self.memory().map(|map| map.has_window_in(&pages));
        let closed = if is_open { self.close_window(region, &pages) } else { Ok(()) };
        // The loan is over, so a domain that still has the window must not run.
        if closed.is_err() {
            self.0.require_reset();
        }
        closed.and(outcome.unwrap_or_else(|payload| std::panic::resume_unwind(payload)))
    }

    fn refuse_in_a_call(&mut self) -> Result<(), Error> {
        match self.0.is_in_a_call() {
            true => Err(Error::invalid("during a call of the domain, a region can only be lent to it")),
            false => Ok(()),
        }
    }

    fn open_window(&mut self, region: &Region, pages: Range<u32>, grant: Grant) -> Result<u64, Error> {
        self.memory_mut().map_mut(|map| map.open_window(region, pages.clone(), grant))?;
        self.memory_mut().has_new_writer |= grant == Grant::Writable;
        matching::prepare();
        self.0.note_windows();
        Ok(self.memory().address(Offset(pages.start)).get())
    }

    fn close_window(&mut self, region: &Region, pages: &Range<u32>) -> Result<(), Error> {
        self.memory_mut().end_views();
        self.memory_mut().map_mut(|map| map.close_window(region, pages))?;
        self.0.note_windows();
        Ok(())
    }
}
