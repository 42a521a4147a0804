//! Room in a domain for copies.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use sfi_guest::Guest;
use sfi_module::Error;
use sfi_os::sync::{Mutex, locked};

const SPARE_SIZE: usize = 64 << 10;

/// A domain's unused blocks, from one reset to the next.
#[derive(Default)]
struct Spares {
    /// One block, or zero. Most calls need only this one, and so take no lock.
    first: AtomicU64,
    more: Mutex<Vec<u64>>,
}

impl Spares {
    #[inline]
    fn of(guest: &Guest) -> &Self {
        guest.marshalling_state()
    }

    fn take(&self) -> Option<u64> {
        Some(self.first.swap(0, Acquire)).filter(|&block| block != 0).or_else(|| locked(&self.more).pop())
    }

    fn keep(&self, block: u64) {
        if self.first.compare_exchange(0, block, Release, Relaxed).is_err() {
            locked(&self.more).push(block);
        }
    }
}

/// For one call. Small copies share a block that the domain keeps for later calls, so they cost no `malloc`.
#[derive(Default)]
#[must_use = "its blocks stay allocated unless it is released"]
pub struct Scratch {
    spare: Option<u64>,
    free: Range<u64>,
    allocated: Vec<u64>,
}

/// The size of a block in which the copy can be aligned, and the alignment.
fn padded(size: usize, align: usize) -> (usize, usize) {
    let align = align.max(16).next_power_of_two();
    (size.saturating_add(align), align)
}

/// `align` is a power of two. `next_multiple_of` would divide.
pub fn aligned(address: u64, align: usize) -> u64 {
    (address + (align as u64 - 1)) & !(align as u64 - 1)
}

impl Scratch {
    /// The address of `size` bytes, with whatever they last held.
    pub fn reserve(&mut self, guest: &mut Guest, size: usize, align: usize) -> Result<u64, Error> {
        let (room, align) = padded(size, align);
        if room <= SPARE_SIZE && self.spare.is_none() {
            let block = Spares::of(guest).take().map_or_else(|| guest.allocate(SPARE_SIZE), Ok)?;
            (self.spare, self.free) = (Some(block), block..block + SPARE_SIZE as u64);
        }
        if room as u64 <= self.free.end - self.free.start {
            // The byte after a copy belongs to no other, so a pointer to its end is unambiguous.
            let address = aligned(self.free.start, align);
            self.free.start = address + size as u64 + 1;
            return Ok(address);
        }
        let block = guest.allocate(room)?;
        self.allocated.push(block);
        Ok(aligned(block, align))
    }

    /// `guest` is the same domain, which has not been reset since. If it has stopped, its reset frees all.
    #[inline]
    pub fn release(self, guest: &mut Guest) -> Result<(), Error> {
        if guest.needs_reset() {
            return Ok(());
        }
        if let Some(block) = self.spare {
            Spares::of(guest).keep(block);
        }
        self.allocated.into_iter().try_for_each(|block| guest.free(block))
    }
}

/// For copies that outlast their call. When the same requests are made again, they get the same addresses.
#[derive(Clone, Default)]
pub struct Lasting {
    /// Each block and its size.
    blocks: Vec<(u64, usize)>,
    next: usize,
}

impl Lasting {
    pub fn reserve(&mut self, guest: &mut Guest, size: usize, align: usize) -> Result<u64, Error> {
        let (room, align) = padded(size, align);
        match self.blocks.get(self.next) {
            Some(&(_, known)) if room <= known => {}
            Some(&(outgrown, _)) => {
                self.blocks[self.next] = (guest.allocate(room)?, room);
                guest.free(outgrown)?;
            }
            None => self.blocks.push((guest.allocate(room)?, room)),
        }
        self.next += 1;
        Ok(aligned(self.blocks[self.next - 1].0, align))
    }

    pub fn rewound(&self) -> Self {
        Self { blocks: self.blocks.clone(), next: 0 }
    }

    pub fn blocks(&self) -> impl Iterator<Item = u64> {
        self.blocks.iter().map(|&(block, _)| block)
    }
}
