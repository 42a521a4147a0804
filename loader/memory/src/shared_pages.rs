//! The memory behind a region. Further mappings of it are made from the first, so they need no descriptor.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use rustix::fs::{SeekFrom, seek};
use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use sfi_os::descriptor::{Descriptor, memory_file};
use sfi_os::sync::cancellation;
use sfi_verifier::layout::{DOMAIN_SIZE, PAGE_SIZE};

use crate::extents::Protection;
use crate::space::without_a_hole;
use crate::volatile::copy_volatile;

const PAGE: usize = PAGE_SIZE as usize;

pub struct SharedPages {
    address: usize,
    length: usize,
    /// It only tells which pages have never been used, as reading one would allocate it.
    file: Option<Descriptor>,
}

impl SharedPages {
    pub fn new(length: usize) -> Result<Self> {
        let _cancellation = cancellation::postpone();
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::NORESERVE);
        let file = memory_file("sfi-region", length as u64).ok();
        // SAFETY: a new mapping, where the kernel finds room.
        let start = unsafe {
            match &file {
                Some(file) => mm::mmap(ptr::null_mut(), length, access, flags, file, 0),
                None => mm::mmap_anonymous(ptr::null_mut(), length, access, flags),
            }
        }?;
        let file = file.and_then(|file| Descriptor::new(file.into()).ok());
        Ok(Self { address: start.expose_provenance(), length, file })
    }

    /// Puts the memory from `index` on in place of the pages at address `to`.
    ///
    /// # Safety
    ///
    /// Those must be mapped, and the caller's to replace.
    pub unsafe fn map(&self, index: usize, to: usize, length: usize, protection: Protection) -> Result<()> {
        assert!(index + length <= self.length);
        let (from, to) = (self.pointer(index).cast(), ptr::with_exposed_provenance_mut(to));
        // SAFETY: with an old length of zero, `mremap` leaves the first mapping alone. The copy is new until it moves.
        unsafe {
            let place =
                |from, old| without_a_hole(to, length, mm::mremap_fixed(from, old, length, MremapFlags::MAYMOVE, to));
            if protection == Protection::Write {
                return place(from, 0);
            }
            // It is made out of the way, where no thread of the module can write it before it is protected.
            let copy = mm::mremap(from, 0, length, MremapFlags::MAYMOVE)?;
            let outcome = mm::mprotect(copy, length, protection.flags()).and_then(|()| place(copy, length));
            outcome.inspect_err(|_| _ = mm::munmap(copy, length))
        }
    }

    /// Maps all of it for the host, at an address whose low half is `offset`.
    pub fn map_at_offset(&self, offset: u32) -> Result<usize> {
        let (length, flags) = (DOMAIN_SIZE as usize + self.length, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping, of which all but the shared part is then given back.
        unsafe {
            let room = mm::mmap_anonymous(ptr::null_mut(), length, ProtFlags::empty(), flags)?;
            let before = offset.wrapping_sub(room.addr() as u32) as usize;
            let address = room.expose_provenance() + before;
            if let Err(errno) = self.map(0, address, self.length, Protection::Write) {
                let _ = mm::munmap(room, length);
                return Err(errno);
            }
            let _ = mm::munmap(room, before);
            let _ = mm::munmap(room.byte_add(before + self.length), DOMAIN_SIZE as usize - before);
            Ok(address)
        }
    }

    fn pointer(&self, index: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address + index)
    }

    /// The next run of pages that may hold something, from `start` on.
    fn used_from(&self, start: usize) -> Range<usize> {
        let ask = |file: &Descriptor| {
            let file = file.get()?;
            let first = seek(file, SeekFrom::Data(start as u64))?;
            Ok(first as usize..seek(file, SeekFrom::Hole(first))? as usize)
        };
        match self.file.as_ref().map(ask) {
            Some(Ok(used)) if start <= used.start && used.end <= self.length => used,
            Some(Err(Errno::NXIO)) => self.length..self.length,
            _ => start..self.length,
        }
    }

    /// The copy takes memory only for pages that are not all zeros.
    pub fn duplicate(&self) -> Result<Self> {
        let (copy, mut page, mut done) = (Self::new(self.length)?, vec![0; PAGE], 0);
        while done < self.length {
            let used = self.used_from(done);
            done = used.end;
            for index in used.step_by(PAGE) {
                // SAFETY: the page is in both mappings, and nothing else has the copy yet.
                unsafe {
                    copy_volatile(self.pointer(index), page.as_mut_ptr(), PAGE);
                    if page != [0; PAGE] {
                        copy.pointer(index).copy_from_nonoverlapping(page.as_ptr(), PAGE);
                    }
                }
            }
        }
        Ok(copy)
    }
}

impl Drop for SharedPages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whoever uses the memory has another.
        let _ = unsafe { mm::munmap(self.pointer(0).cast::<c_void>(), self.length) };
    }
}
