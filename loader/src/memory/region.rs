//! Memory that several domains and the host see, at the same offset in each.
//!
//! A module without threads stores a checked return address and then returns, wherever it has put
//! `%rsp`. So nobody else may write a region while such a domain that can write it runs: those
//! domains and the host's writes take *turns*. A domain that can only read needs no turn, as that
//! store would fault. Domains with threads need none either, but cannot be made to wait for one,
//! so the two kinds never both write one region.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::{fmt, ptr};

use rustix::io::Errno;
use sfi_verifier::layout::{DOMAIN_SIZE, PAGE_SIZE};

use super::extents::Extents;
use super::shared_pages::SharedPages;
use super::space::Space;
use super::views::copy_volatile;
use super::{HEAP_END, Protection};
use crate::Error;
use crate::host::thread::Thread;
use crate::host::waiting::{self, Holders, Interruption};
use crate::host::{forks, supervision};
use crate::sync::{Mutex, locked};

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
    turn: Arc<Turns>,
}

#[derive(Default)]
struct Turns {
    /// The first is the thread that has it.
    holders: Holders,
    /// A waiting thread that goes next, so that a busy one cannot starve it.
    next: AtomicUsize,
    /// Only the holder uses these two.
    depth: AtomicU32,
    pauses: AtomicU32,
}

/// What a fork must know of a region.
struct Record {
    pages: Range<u32>,
    address: usize,
    memory: SharedPages,
    turn: Arc<Turns>,
    mappings: Vec<Mapping>,
    /// For the child of a fork in progress.
    copy: Option<Result<SharedPages, Errno>>,
}

#[derive(PartialEq)]
pub(super) struct Mapping {
    pub base: u64,
    pub pages: Range<u32>,
    pub protection: Protection,
    pub has_threads: bool,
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
        let (pages, turn) = (start..start + length, Arc::<Turns>::default());
        let memory = SharedPages::new(pages.len()).map_err(Error::system("make a region"))?;
        let address = memory.map_at_offset(start).map_err(Error::system("map a region"))?;
        let (mappings, copy) = (Vec::new(), None);
        records.push(Record { pages: pages.clone(), address, memory, turn: turn.clone(), mappings, copy });
        Ok(Self(Arc::new(Inner { pages, address, turn })))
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
    /// Whoever writes through it must hold the [`lock`](Self::lock), unless no domain can write the region.
    pub fn as_ptr(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.pointer(self.offset()), self.size())
    }

    pub(super) fn pointer(&self, offset: u32) -> *mut u8 {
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

    /// Takes the [`lock`](Self::lock) and writes.
    pub fn write(&self, index: usize, bytes: &[u8]) -> Result<(), Error> {
        let (to, _turn) = (self.span(index, bytes.len())?, self.lock()?);
        // SAFETY: as in `read`.
        unsafe { copy_volatile(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// Waits until no other thread runs a domain without threads that can write the region, and
    /// keeps it so. This thread may go on calling those domains.
    ///
    /// It fails with [`Error::Busy`] if the wait could never end, if the call in progress runs out of
    /// time, and in a poll or a signal handler that has interrupted such a domain.
    pub fn lock(&self) -> Result<Turn, Error> {
        self.lock_unless(supervision::limits).map_err(|_| Error::Busy)
    }

    pub(crate) fn lock_unless(&self, stop: waiting::Check) -> Result<Turn, Interruption> {
        self.try_lock().or_else(|_| {
            let (turn, me) = (&self.0.turn, Thread::id());
            let attempt = || {
                let _ = turn.next.compare_exchange(0, me, Relaxed, Relaxed);
                self.try_lock().ok()
            };
            let outcome = waiting::wait(&turn.holders, attempt, stop);
            let _ = turn.next.compare_exchange(me, 0, Relaxed, Relaxed);
            outcome
        })
    }

    /// At a gate a domain has no checked address in memory. Anywhere else it may, so a pause or a
    /// signal handler does not count.
    pub(super) fn is_locked_here(&self) -> bool {
        let turn = &self.0.turn;
        turn.holders[0].load(Relaxed) == Thread::id()
            && turn.pauses.load(Relaxed) == 0
            && !Thread::current().is_in_signal_handler()
    }

    pub(super) fn try_lock(&self) -> Result<Turn, Error> {
        let (turn, me) = (&self.0.turn, Thread::id());
        let is_ours = match turn.holders[0].load(Relaxed) {
            holder if holder == me => self.is_locked_here(),
            _ if ![0, me].contains(&turn.next.load(Relaxed)) => false,
            _ => turn.holders[0].compare_exchange(0, me, Acquire, Relaxed).is_ok(),
        };
        if !is_ours {
            return Err(Error::Busy);
        }
        turn.depth.store(turn.depth.load(Relaxed) + 1, Relaxed);
        Ok(Turn { region: self.clone(), _unsendable: PhantomData })
    }

    /// The holder calls this as a domain that can write the region is paused, and as it goes on.
    pub(super) fn set_paused(&self, paused: bool) {
        let pauses = &self.0.turn.pauses;
        pauses.store(if paused { pauses.load(Relaxed) + 1 } else { pauses.load(Relaxed) - 1 }, Relaxed);
    }

    fn with_record<T>(&self, body: impl FnOnce(&mut Record) -> T) -> T {
        let mut records = locked(&RECORDS);
        body(records.iter_mut().find(|record| record.address == self.0.address).expect("a live region is recorded"))
    }

    pub(super) fn map(&self, space: &Space, mapping: Mapping) -> Result<(), Error> {
        self.with_record(|record| {
            let writes = |mapping: &Mapping| mapping.protection == Protection::Write;
            let clashes = |other: &Mapping| writes(other) && other.has_threads != mapping.has_threads;
            if writes(&mapping) && record.mappings.iter().any(clashes) {
                return Err(Error::invalid("domains with and without threads cannot both write one region"));
            }
            assert_eq!(space.base(), mapping.base);
            // SAFETY: the caller has found those pages of its domain free.
            unsafe { record.show(&mapping) }.map_err(Error::system("map a region"))?;
            record.mappings.push(mapping);
            Ok(())
        })
    }

    pub(super) fn unmap(&self, space: &Space, pages: Range<u32>) -> Result<(), Errno> {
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
        // SAFETY: the caller's promise.
        unsafe { self.memory.map(index as usize, to as usize, mapping.pages.len(), mapping.protection) }
    }

    fn move_to_copy(&mut self) -> Result<(), Errno> {
        self.memory = self.copy.take().ok_or(Errno::NOENT)??;
        let base = self.address as u64 & !(DOMAIN_SIZE - 1);
        let host = Mapping { base, pages: self.pages.clone(), protection: Protection::Write, has_threads: false };
        for mapping in self.mappings.iter().chain([&host]) {
            // SAFETY: each is a mapping of this region, and gets the same content.
            unsafe { self.show(mapping) }?;
        }
        Ok(())
    }
}

/// Turns do not reach across processes, so the child of a fork gets regions of its own.
pub(crate) fn at_fork(stage: forks::Stage) {
    for record in locked(&RECORDS).iter_mut() {
        match stage {
            forks::Stage::Before => record.copy = Some(record.memory.duplicate()),
            forks::Stage::InParent => record.copy = None,
            forks::Stage::InChild => {
                if let Err(error) = record.move_to_copy() {
                    eprintln!("sfi: cannot copy a shared region for a new process: {error}");
                    std::process::abort();
                }
                let turn = &record.turn;
                turn.next.store(0, Relaxed);
                // A domain that a lost thread was running stays busy, so it never goes on.
                if turn.holders[0].load(Relaxed) != Thread::id() {
                    turn.holders[0].store(0, Relaxed);
                    turn.depth.store(0, Relaxed);
                    turn.pauses.store(0, Relaxed);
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

/// This thread's turn to write a [`Region`].
pub struct Turn {
    region: Region,
    _unsendable: PhantomData<*const ()>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        let turn = &self.region.0.turn;
        let depth = turn.depth.load(Relaxed) - 1;
        turn.depth.store(depth, Relaxed);
        if depth == 0 {
            turn.holders[0].store(0, Release);
        }
    }
}
