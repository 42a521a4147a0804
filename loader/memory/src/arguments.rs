//! A domain's memory as the arguments of real system calls.
//!
//! These need not stay mapped. They lie in the domain's own stretch, where the kernel finds at each
//! moment just what the module would, and fails the call where the module would fault.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use sfi_module::Error;

use crate::extents::Protection;
use crate::memory::Memory;
use crate::region::Region;

/// A `struct iovec`.
#[repr(C)]
pub struct Buffer<'a> {
    address: u64,
    length: u64,
    _memory: PhantomData<&'a Memory>,
}

impl Buffer<'_> {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// Drops up to `count` bytes from its start, and returns how many more are to go.
    pub fn advance(&mut self, count: u64) -> u64 {
        let step = count.min(self.length);
        (self.address, self.length) = (self.address + step, self.length - step);
        count - step
    }
}

/// The address by which the kernel knows a futex. In a shared region it is the host's, so that it is
/// the same for every sharer.
pub struct Futex {
    address: u64,
    region: Option<Region>,
}

impl Futex {
    /// If so, the kernel can write it even where the domain cannot.
    pub fn is_shared(&self) -> bool {
        self.region.is_some()
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Memory {
    /// Whoever has the kernel write to it must have `&mut` access to the memory.
    #[doc(hidden)]
    pub fn buffer(&self, address: u64, length: u64, writable: bool) -> Result<Buffer<'_>, Error> {
        self.open_for_kernel(address, length as usize)?;
        self.check_range(address, length as usize, writable)?;
        Ok(Buffer { address: self.confine(address).get(), length, _memory: PhantomData })
    }

    #[doc(hidden)]
    pub fn futex(&self, address: u64) -> Result<Futex, Errno> {
        let offset = address as u32;
        if self.is_in_arena(address) {
            self.check_range(address, 4, false)
                .and_then(|()| self.open_for_kernel(address, 4))
                .map_err(|_| Errno::FAULT)?;
        }
        match self.map(|map| Some(map.window_over(offset..offset.checked_add(4)?, Protection::Read)?.region.clone())) {
            Some(region) => Ok(Futex { address: region.pointer(offset).addr() as u64, region: Some(region) }),
            None => self.offset(address).map(|_| Futex { address, region: None }).ok_or(Errno::FAULT),
        }
    }

    /// Changes a word atomically, unless `change` declines, and returns what it was.
    #[doc(hidden)]
    pub fn update_word(&mut self, address: u64, change: impl Fn(u32) -> Option<u32>) -> Result<u32, Errno> {
        if !address.is_multiple_of(4) {
            return Err(Errno::INVAL);
        }
        // SAFETY: the word is aligned, and writable until `store` returns.
        let update = |word: *mut u8| unsafe { AtomicU32::from_ptr(word.cast()) }.fetch_update(SeqCst, SeqCst, change);
        let (Ok(old) | Err(old)) = self.store(address, 4, |place| update(place.pointer)).map_err(|_| Errno::FAULT)?;
        Ok(old)
    }
}
