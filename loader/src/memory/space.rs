//! A domain's stretch of address space, and the system calls that change it.
//!
//! The stretch stays mapped, if only as `PROT_NONE`, for as long as it exists. Heap pages come and
//! go by `mprotect` and `madvise`, which cannot leave a hole for a host mapping to land in.

use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MsyncFlags, ProtFlags};
use sfi_verifier::layout::{DOMAIN_SIZE, GUARD_ZONE, IMAGE_START, PAGE_SIZE};

use super::Protection;

/// Enough for an aligned domain and its outer guard zones, wherever it starts. The slack stays
/// reserved, so that the kernel can merge it with a neighbour's into one mapping.
const RESERVED: usize = 2 * (DOMAIN_SIZE as usize + GUARD_ZONE as usize);

pub struct Space {
    reserved: Range<usize>,
    base: usize,
}

impl Space {
    pub fn reserve() -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping, where the kernel finds room.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), RESERVED, ProtFlags::empty(), flags) }?;
        let start = start.expose_provenance();
        let base = (start + GUARD_ZONE as usize).next_multiple_of(DOMAIN_SIZE as usize);
        Ok(Self { reserved: start..start + RESERVED, base })
    }

    /// Takes all of the first 4 GiB that can be mapped at all. Below address 0 lies the kernel.
    pub fn reserve_at_zero() -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
        let end = DOMAIN_SIZE as usize + GUARD_ZONE as usize;
        for start in (0..GUARD_ZONE as usize).step_by(PAGE_SIZE as usize) {
            let at = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: a new mapping, which replaces nothing.
            match unsafe { mm::mmap_anonymous(at, end - start, ProtFlags::empty(), flags) } {
                Ok(_) => return Ok(Self { reserved: start..end, base: 0 }),
                // Under `vm.mmap_min_addr`.
                Err(Errno::PERM | Errno::ACCESS) => {}
                Err(errno) => return Err(errno),
            }
        }
        Err(Errno::PERM)
    }

    #[inline]
    pub fn base(&self) -> u64 {
        self.base as u64
    }

    #[inline]
    pub fn pointer(&self, offset: u32) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.base + offset as usize)
    }

    #[inline]
    pub fn offset(&self, address: u64) -> Option<u32> {
        address.wrapping_sub(self.base()).try_into().ok()
    }

    fn at(&self, pages: &Range<u32>) -> *mut c_void {
        self.pointer(pages.start).cast()
    }

    /// Maps a sealed file read-only, from offset `at`. After a failure the space must be dropped.
    pub fn map_sealed(&self, pages: Range<u32>, file: &File, at: u32) -> Result<()> {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the pages are ours, and nothing refers to them yet.
        unsafe { mm::mmap(self.at(&pages), pages.len(), ProtFlags::READ, flags, file, at.into()) }.map(drop)
    }

    pub(super) fn protect(&self, pages: Range<u32>, flags: MprotectFlags) -> Result<()> {
        // SAFETY: the pages are ours. `Map` changes them only when it has lent none out.
        unsafe { mm::mprotect(self.at(&pages), pages.len(), flags) }
    }

    /// For verified code and gates only. It is safe in a signal handler.
    pub(super) fn set_executable(&self, code: Range<u32>, sealed: &File, executable: bool) -> Result<()> {
        let mut flags = MprotectFlags::READ;
        flags.set(MprotectFlags::EXEC, executable);
        match self.protect(code.clone(), flags) {
            // Where the process denies write-execute, only a new mapping can be executable.
            Err(Errno::ACCESS | Errno::PERM) if executable => {
                let (at, offset) = (self.at(&code), (code.start - IMAGE_START).into());
                let (access, flags) = (ProtFlags::READ | ProtFlags::EXEC, MapFlags::PRIVATE | MapFlags::FIXED);
                // SAFETY: the pages are ours, and get the same bytes again.
                without_a_hole(at, code.len(), unsafe { mm::mmap(at, code.len(), access, flags, sealed, offset) })
            }
            outcome => outcome,
        }
    }

    /// Takes a window out.
    pub(super) fn reserve_again(&self, pages: Range<u32>) -> Result<()> {
        // SAFETY: the pages are ours, and the host's views of a window are into its own mapping.
        unsafe { replace(self.base(), pages, None) }
    }

    /// Frees anonymous pages, which read as zeros afterwards.
    pub(super) fn discard(&self, pages: Range<u32>) -> Result<()> {
        // SAFETY: as in `protect`.
        let discard = || unsafe { mm::madvise(self.at(&pages), pages.len(), Advice::LinuxDontNeed) };
        discard().or_else(|_| {
            // The host's `mlockall` covers domains too, and locked pages cannot be discarded.
            // SAFETY: it changes no content.
            unsafe { mm::munlock(self.at(&pages), pages.len()) }?;
            discard()
        })
    }

    /// Faults pages in with one system call. It only saves time, and old kernels lack it.
    pub(super) fn populate(&self, pages: Range<u32>) {
        // SAFETY: it changes no content.
        let _ = unsafe { mm::madvise(self.at(&pages), pages.len(), Advice::LinuxPopulateWrite) };
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.reserved.start);
        // SAFETY: the range is ours, and every view of it borrowed or shared this value.
        // It fails only when the range is all inside one larger mapping, and so holds no memory.
        let _ = unsafe { mm::munmap(start, self.reserved.len()) };
    }
}

/// Puts part of a file, shared, or else nothing accessible, in place of some pages.
///
/// # Safety
///
/// The pages must be mapped, and the caller's to replace.
pub unsafe fn replace(base: u64, pages: Range<u32>, file: Option<(&File, u64, Protection)>) -> Result<()> {
    let (at, length) = (std::ptr::with_exposed_provenance_mut(base as usize + pages.start as usize), pages.len());
    // SAFETY: passed on.
    unsafe {
        let outcome = match file {
            Some((file, offset, protection)) => {
                let access = ProtFlags::from_bits_retain(protection.flags().bits());
                mm::mmap(at, length, access, MapFlags::SHARED | MapFlags::FIXED, file, offset)
            }
            None => {
                let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
                mm::mmap_anonymous(at, length, ProtFlags::empty(), flags)
            }
        };
        without_a_hole(at, length, outcome)
    }
}

/// Only a kernel that is out of memory fails half-way through replacing pages. The host's own data could land there.
fn without_a_hole(at: *mut c_void, length: usize, outcome: Result<*mut c_void>) -> Result<()> {
    // SAFETY: it changes no content.
    if outcome.is_err() && unsafe { mm::msync(at, length, MsyncFlags::ASYNC) }.is_err() {
        eprintln!("sfi: the kernel left a hole in a domain");
        std::process::abort();
    }
    outcome.map(drop)
}

/// Maps all of a file for the host, at an address whose low half is `pages.start`.
pub fn map_at_offset(file: &File, pages: Range<u32>) -> Result<usize> {
    let (length, flags) = (DOMAIN_SIZE as usize + pages.len(), MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: a new mapping, of which all but the file's part is then given back.
    unsafe {
        let room = mm::mmap_anonymous(std::ptr::null_mut(), length, ProtFlags::empty(), flags)?;
        let before = pages.start.wrapping_sub(room.addr() as u32) as usize;
        let address = room.expose_provenance() + before;
        let base = address as u64 - u64::from(pages.start);
        if let Err(errno) = replace(base, pages.clone(), Some((file, 0, Protection::Write))) {
            let _ = mm::munmap(room, length);
            return Err(errno);
        }
        let _ = mm::munmap(room, before);
        let _ = mm::munmap(room.byte_add(before + pages.len()), DOMAIN_SIZE as usize - before);
        Ok(address)
    }
}

/// Whether the kernel would make every readable page executable.
pub fn read_implies_exec() -> bool {
    // SAFETY: this argument only asks.
    let personality = unsafe { libc::personality(0xffff_ffff) };
    personality != -1 && personality & libc::READ_IMPLIES_EXEC != 0
}
