//! A domain's stretch of address space, and the system calls that change it.
//!
//! The stretch stays mapped, if only as `PROT_NONE`, for as long as it exists. Heap pages come and
//! go by `mprotect` and `madvise`, which cannot leave a hole for a host mapping to land in.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicBool;

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, MsyncFlags, ProtFlags};
use sfi_os::descriptor::Descriptor;
use sfi_os::sync::{cancellation, sanitizer};
use sfi_verifier::layout::{BASE_SLOT, DOMAIN_SIZE, GUARD_ZONE, PAGE_SIZE, STACK_LIMIT_SLOT};

use crate::extents::Protection;

/// Enough for an aligned domain and its outer guard zones, wherever it starts. The slack stays
/// reserved, so that the kernel can merge it with a neighbour's into one mapping.
const RESERVED: usize = 2 * (DOMAIN_SIZE as usize + GUARD_ZONE as usize);

/// Some pages of a domain, and where they start in a file.
pub(crate) type Part = (Range<u32>, u32);

pub struct Space {
    reserved: Range<usize>,
    base: usize,
    /// For the pager. It is here as every thread of the domain can read this with no lock.
    pub(crate) has_open_pages: AtomicBool,
}

impl Space {
    pub fn reserve() -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping, where the kernel finds room.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), RESERVED, ProtFlags::empty(), flags) }?;
        let start = start.expose_provenance();
        let base = (start + GUARD_ZONE as usize).next_multiple_of(DOMAIN_SIZE as usize);
        sanitizer::acquire(&ADDRESSES);
        Ok(Self { reserved: start..start + RESERVED, base, has_open_pages: false.into() })
    }

    /// Takes all of the first 4 GiB that can be mapped at all. Below address 0 lies the kernel.
    pub fn reserve_at_zero() -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
        let end = DOMAIN_SIZE as usize + GUARD_ZONE as usize;
        for start in (0..GUARD_ZONE as usize).step_by(PAGE_SIZE as usize) {
            let at = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: a new mapping, which replaces nothing.
            match unsafe { mm::mmap_anonymous(at, end - start, ProtFlags::empty(), flags) } {
                Ok(_) => {
                    sanitizer::acquire(&ADDRESSES);
                    return Ok(Self { reserved: start..end, base: 0, has_open_pages: false.into() });
                }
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

    pub(crate) fn protect(&self, pages: Range<u32>, flags: MprotectFlags) -> Result<()> {
        // SAFETY: the pages are ours. `Map` changes them only when it has lent none out.
        unsafe { mm::mprotect(self.at(&pages), pages.len(), flags) }
    }

    /// Writes the base and two more words at the start of their page, and leaves that read-only.
    pub(crate) fn set_base_page(&self, words: [u32; 2]) -> Result<()> {
        let page = BASE_SLOT..BASE_SLOT + PAGE_SIZE;
        self.protect(page.clone(), Protection::Write.flags())?;
        // SAFETY: the page has just been made writable, and the host's views of it are copies or borrow its `Map`.
        unsafe {
            self.pointer(BASE_SLOT).cast::<u64>().write(self.base());
            self.pointer(STACK_LIMIT_SLOT).cast::<[u32; 2]>().write(words);
        }
        if let Err(errno) = self.protect(page, Protection::Read.flags()) {
            eprintln!("sfi: the kernel left a domain's base writable: {errno}");
            std::process::abort();
        }
        Ok(())
    }

    /// Puts inaccessible pages in place of a window or a file's.
    pub(crate) fn reserve_again(&self, pages: Range<u32>) -> Result<()> {
        let (at, flags) = (self.at(&pages), MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED);
        // SAFETY: the pages are ours, and the host's views of a window are into its own mapping.
        without_a_hole(at, pages.len(), unsafe { mm::mmap_anonymous(at, pages.len(), ProtFlags::empty(), flags) })
    }

    /// Puts writable pages with this content in place of inaccessible ones, in one step, so that no thread sees them half filled.
    pub(crate) fn replace(&self, pages: Range<u32>, content: &[u8]) -> Result<()> {
        assert_eq!(pages.len(), content.len());
        let (at, flags) = (self.at(&pages), MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::POPULATE);
        // SAFETY: the new mapping is as long as the content, and nobody else knows of it. The pages that it replaces are
        // ours, and nobody has a view of them.
        unsafe {
            let new = mm::mmap_anonymous(std::ptr::null_mut(), pages.len(), ProtFlags::READ | ProtFlags::WRITE, flags)?;
            new.cast::<u8>().copy_from_nonoverlapping(content.as_ptr(), content.len());
            let moved = mm::mremap_fixed(new, pages.len(), pages.len(), MremapFlags::MAYMOVE, at);
            without_a_hole(at, pages.len(), moved.inspect_err(|_| _ = mm::munmap(new, pages.len())))
        }
    }

    /// Maps pages of a sealed file privately, so that a write changes only this domain's copy of its page.
    pub(crate) fn map_file(&self, parts: &[Part], access: MprotectFlags, file: &Descriptor) -> Result<()> {
        let access = ProtFlags::from_bits_retain(access.bits());
        let (number, flags) = (file.get()?, MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED);
        let outcome = parts.iter().try_for_each(|(pages, offset)| {
            let (at, length) = (self.at(pages), pages.len());
            // SAFETY: the pages are ours, and are unused or hold code that no thread is running or that stays the same.
            without_a_hole(at, length, unsafe { mm::mmap(at, length, access, flags, number, (*offset).into()) })
        });
        // Another thread may have closed it and opened another meanwhile. What is ours afterwards was ours throughout.
        if let Err(errno) = file.get() {
            for (pages, _) in parts {
                self.reserve_again(pages.clone()).unwrap_or_else(|_| std::process::abort());
            }
            return Err(errno);
        }
        outcome
    }

    /// Frees pages. Afterwards they read as their file does, or else as zeros.
    pub(crate) fn discard(&self, pages: Range<u32>) -> Result<()> {
        // SAFETY: the pages are ours, and `Map` discards them only when it has lent none out.
        let discard = || unsafe { mm::madvise(self.at(&pages), pages.len(), Advice::LinuxDontNeed) };
        discard().or_else(|_| {
            // The host's `mlockall` covers domains too, and locked pages cannot be discarded.
            // SAFETY: it changes no content.
            unsafe { mm::munlock(self.at(&pages), pages.len()) }?;
            discard()
        })
    }

    /// Faults pages in with one system call. It only saves time, and old kernels lack it.
    pub(crate) fn populate(&self, pages: Range<u32>) {
        // SAFETY: it changes no content.
        let _ = unsafe { mm::madvise(self.at(&pages), pages.len(), Advice::LinuxPopulateWrite) };
    }
}

/// Stands for the kernel's own lock, which puts the end of one domain before the start of the next at its address.
static ADDRESSES: u8 = 0;

impl Drop for Space {
    fn drop(&mut self) {
        sanitizer::release(&ADDRESSES);
        let start = std::ptr::with_exposed_provenance_mut(self.reserved.start);
        // SAFETY: the range is ours, and every view of it borrowed or shared this value.
        // It fails only when the range is all inside one larger mapping, and so holds no memory.
        let _ = unsafe { mm::munmap(start, self.reserved.len()) };
    }
}

/// Only a kernel that is out of memory fails half-way through replacing pages. The host's own data could land there.
pub(crate) fn without_a_hole(at: *mut c_void, length: usize, outcome: Result<*mut c_void>) -> Result<()> {
    // SAFETY: it changes no content.
    if outcome.is_err() && unsafe { mm::msync(at, length, MsyncFlags::ASYNC) }.is_err() {
        eprintln!("sfi: the kernel left a hole in a domain");
        std::process::abort();
    }
    outcome.map(drop)
}

/// Whether the kernel would make every readable page executable.
pub fn read_implies_exec() -> bool {
    // SAFETY: this argument only asks.
    let personality = unsafe { libc::personality(0xffff_ffff) };
    // A seccomp filter may refuse even that.
    let from_procfs = || {
        let _cancellation = cancellation::postpone();
        i32::from_str_radix(std::fs::read_to_string("/proc/thread-self/personality").ok()?.trim(), 16).ok()
    };
    (personality >= 0).then_some(personality).or_else(from_procfs).is_some_and(|it| it & libc::READ_IMPLIES_EXEC != 0)
}
