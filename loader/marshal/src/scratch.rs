//! Room in a domain for one call's copies.

use std::ops::Range;

use sfi_guest::Guest;
use sfi_module::Error;

use crate::connection::State;

const SPARE_SIZE: usize = 64 << 10;

/// Small copies share a block that the domain keeps for later calls, so they cost no `malloc`.
#[derive(Default)]
#[must_use = "its blocks stay allocated unless it is released"]
pub struct Scratch {
    spare: Option<u64>,
    free: Range<u64>,
    allocated: Vec<u64>,
}

impl Scratch {
    /// The address of `size` bytes, with whatever they last held. `align` is a power of two.
    pub fn reserve(&mut self, guest: &mut Guest, size: usize, align: usize) -> Result<u64, Error> {
        let (room, align) = (size.saturating_add(align.max(16)), align.max(16) as u64);
        if room <= SPARE_SIZE && self.spare.is_none() {
            let kept = State::of(guest).take_spare();
            let block = kept.map_or_else(|| guest.allocate(SPARE_SIZE), Ok)?;
            (self.spare, self.free) = (Some(block), block..block + SPARE_SIZE as u64);
        }
        if room as u64 <= self.free.end - self.free.start {
            // The byte after a copy belongs to no other, so a pointer to its end is unambiguous.
            let address = self.free.start.next_multiple_of(align);
            self.free.start = address + size as u64 + 1;
            return Ok(address);
        }
        let block = guest.allocate(room)?;
        self.allocated.push(block);
        Ok(block.next_multiple_of(align))
    }

    /// `guest` is the same domain, which has not been reset since. If it has stopped, its reset frees all.
    pub fn release(self, guest: &mut Guest) -> Result<(), Error> {
        if guest.needs_reset() {
            return Ok(());
        }
        if let Some(block) = self.spare {
            State::of(guest).keep_spare(block);
        }
        self.allocated.into_iter().try_for_each(|block| guest.free(block))
    }
}
