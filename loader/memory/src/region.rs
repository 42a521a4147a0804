//! Memory that several domains and the host see, at the same offset in each.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, ptr};

use rustix::io::Errno;
use sfi_module::Error;
use sfi_os::sync::{Mutex, locked};
use sfi_verifier::layout::{DOMAIN_SIZE, PAGE_SIZE};

use crate::areas::HEAP_END;
use crate::extents::{Extents, Protection};
use crate::shared_pages::SharedPages;
use crate::space::Space;
use crate::volatile::copy_volatile;

/// Well above the first break, from which the heap grows up.
const LOWEST: u32 = 0x6000_0000;
/// Where new regions go, in order of choice: far from both ends of the heap.
const BANDS: [Range<u32>; 2] = [0x9000_0000..0xf000_0000, LOWEST..0xf000_0000];

/// Shared memory. Clones are the same region, which lasts while any clone or any domain has it.
#[derive(Clone)]
pub struct Region(Arc<Inner>);

struct Inner {
    pages: Range<u32>,
    /// Of the host's mapping. Its low half is the offset.
    address: usize,
}

/// What a fork must know of a region.
struct Record {
    pages: Range<u32>,
    address: usize,
    memory: SharedPages,
    mappings: Vec<Mapping>,
    /// For the child of a fork in progress.
    copy: Option<Result<SharedPages, Errno>>,
}

#[derive(PartialEq)]
pub(crate) struct Mapping {
    pub base: u64,
    pub pages: Range<u32>,
    pub protection: Protection,
}

#[derive(Clone, Copy)]
pub enum ForkStage {
    Before,
    InParent,
    InChild,
}

static RECORDS: Mutex<Vec<Record>> = Mutex::new(Vec::new());

impl Region {
    /// At least `size` bytes of zeros, at an offset that no other region has.
    pub fn new(size: usize) -> Result<Self, Error> {
        Self::make(None, size)
    }

    /// At a chosen offset, from `0x60000000` up. Regions that overlap cannot be in one domain.
    pub fn at(offset: u32, size: usize) -> Result<Self, Error> {
        Self::make(Some(offset), size)
    }

    fn make(offset: Option<u32>, size: usize) -> Result<Self, Error> {
        let length = u32::try_from(size).ok().and_then(|size| size.checked_next_multiple_of(PAGE_SIZE));
        let length = length.filter(|length| (1..=HEAP_END - LOWEST).contains(length));
        let length = length.ok_or_else(|| Error::Invalid(format!("a region cannot have {size} bytes")))?;
        let mut records = locked(&RECORDS);
        let start = match offset {
            Some(at) if at % PAGE_SIZE == 0 && (LOWEST..=HEAP_END - length).contains(&at) => at,
            Some(_) => {
                let message = format!("a region starts on a page, and lies between {LOWEST:#x} and {HEAP_END:#x}");
                return Err(Error::Invalid(message));
            }
            None => free_offset(&records, length)
                .ok_or_else(|| Error::Invalid(format!("other regions leave no offsets free for {size} bytes")))?,
        };
        let pages = start..start + length;
        let memory = SharedPages::new(pages.len()).map_err(Error::system("make a region"))?;
        let address = memory.map_at_offset(start).map_err(Error::system("map a region"))?;
        let (mappings, copy) = (Vec::new(), None);
        records.push(Record { pages: pages.clone(), address, memory, mappings, copy });
        Ok(Self(Arc::new(Inner { pages, address })))
    }

    /// From the base of each domain that has the region.
    pub fn offset(&self) -> u32 {
        self.0.pages.start
    }

    pub fn size(&self) -> usize {
        self.0.pages.len()
    }

    /// The host's mapping. An address in it serves as a pointer in each domain that has the region.
    ///
    /// Any thread may read and write through it at any time, and so may the sharers.
    pub fn as_ptr(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.pointer(self.offset()), self.size())
    }

    pub(crate) fn pointer(&self, offset: u32) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0.address + (offset - self.offset()) as usize)
    }

    /// The index of the byte that a pointer names, whichever sharer made the pointer.
    pub fn locate(&self, pointer: u64) -> Option<usize> {
        self.0.pages.contains(&(pointer as u32)).then(|| (pointer as u32 - self.offset()) as usize)
    }

    fn span(&self, index: usize, length: usize) -> Result<*mut u8, Error> {
        if index.checked_add(length).is_none_or(|end| end > self.size()) {
            return Err(Error::Invalid(format!("{length} bytes at {index} do not fit a region of {}", self.size())));
        }
        Ok(self.pointer(self.offset() + index as u32))
    }

    /// It waits for nobody, so a domain on another thread may be half-way through a change.
    pub fn read(&self, index: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let from = self.span(index, bytes.len())?;
        // SAFETY: the span is in the host's mapping.
        unsafe { copy_volatile(from, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// It waits for nobody, so a domain on another thread may see half of the change.
    pub fn write(&self, index: usize, bytes: &[u8]) -> Result<(), Error> {
        let to = self.span(index, bytes.len())?;
        // SAFETY: the range was checked, and the region keeps it mapped.
        unsafe { copy_volatile(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    fn with_record<T>(&self, body: impl FnOnce(&mut Record) -> T) -> T {
        let mut records = locked(&RECORDS);
        body(records.iter_mut().find(|record| record.address == self.0.address).expect("a live region is recorded"))
    }

    pub(crate) fn map(&self, space: &Space, mapping: Mapping) -> Result<(), Error> {
        self.with_record(|record| {
            assert_eq!(space.base(), mapping.base);
            // SAFETY: the caller has found those pages of its domain free.
            unsafe { record.show(&mapping) }.map_err(Error::system("map a region"))?;
            record.mappings.push(mapping);
            Ok(())
        })
    }

    pub(crate) fn unmap(&self, space: &Space, pages: Range<u32>) -> Result<(), Errno> {
        self.with_record(|record| {
            space.reserve_again(pages.clone())?;
            record.mappings.retain(|mapping| mapping.base != space.base() || mapping.pages != pages);
            Ok(())
        })
    }
}

/// With a free page on each side, so that running off one region does not reach the next.
fn free_offset(records: &[Record], length: u32) -> Option<u32> {
    let mut taken = Extents::default();
    for Record { pages, .. } in records {
        taken.set(pages.start - PAGE_SIZE..pages.end + PAGE_SIZE, Some(Protection::Reserved));
    }
    let mut holes = BANDS.into_iter().flat_map(|band| taken.holes(band));
    holes.find(|hole| hole.len() >= length as usize).map(|hole| hole.start)
}

impl Record {
    /// # Safety
    ///
    /// The mapping's pages must be ours to replace.
    unsafe fn show(&self, mapping: &Mapping) -> Result<(), Errno> {
        let (index, to) = (mapping.pages.start - self.pages.start, mapping.base + u64::from(mapping.pages.start));
        // SAFETY: the caller vouches that those pages are ours to replace.
        unsafe { self.memory.map(index as usize, to as usize, mapping.pages.len(), mapping.protection) }
    }

    fn move_to_copy(&mut self) -> Result<(), Errno> {
        self.memory = self.copy.take().ok_or(Errno::NOENT)??;
        let base = self.address as u64 & !(DOMAIN_SIZE - 1);
        let host = Mapping { base, pages: self.pages.clone(), protection: Protection::Write };
        for mapping in self.mappings.iter().chain([&host]) {
            // SAFETY: each is a mapping of this region, and gets the same content.
            unsafe { self.show(mapping) }?;
        }
        Ok(())
    }
}

/// The child of a fork gets regions of its own, as it does the rest of each domain.
pub fn copy_regions_at_fork(stage: ForkStage) {
    for record in locked(&RECORDS).iter_mut() {
        match stage {
            ForkStage::Before => record.copy = Some(record.memory.duplicate()),
            ForkStage::InParent => record.copy = None,
            ForkStage::InChild => {
                if let Err(error) = record.move_to_copy() {
                    eprintln!("sfi: cannot copy a shared region for a new process: {error}");
                    std::process::abort();
                }
            }
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let mut records = locked(&RECORDS);
        records.retain(|record| record.address != self.address);
        // SAFETY: the mapping is ours, and each view of it held a clone of the region.
        let _ = unsafe { rustix::mm::munmap(ptr::with_exposed_provenance_mut(self.address), self.pages.len()) };
    }
}

impl PartialEq for Region {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes at offset {:#x})", self.size(), self.offset())
    }
}
