//! System calls on memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::*;
use rustix::fs;
use rustix::io::Errno;
use sfi_core::threads::group::ThreadGroup;
use sfi_memory::{Map, Placement, Protection};
use sfi_module::halt::{Failure, Outcome, refusal};
use sfi_module::{NO_NEW_CODE, Offset};
use sfi_os::sync::locked;
use sfi_verifier::layout::PAGE_SIZE;

use crate::files::File;
use crate::kernel;
use crate::state::Call;

fn explain(errno: Errno) -> Failure {
    match errno {
        Errno::NOMEM => refusal(errno, "the domain is at its limit of memory or mappings"),
        Errno::BUSY => refusal(errno, "the host holds a view of these pages"),
        _ => errno.into(),
    }
}

/// Checks that a file can be mapped so, and says whether it holds anything but zeros.
fn needs_copy(file: &File, flags: c_int, protection: Protection) -> Outcome<bool> {
    const ZERO_DEVICE: u64 = makedev(1, 5);
    let (mode, is_shared) = (fs::fcntl_getfl(file.fd().get()?)?.bits() as c_int, flags & MAP_SHARED != 0);
    let (stat, is_read_only) = (fs::fstat(file.fd().get()?)?, mode & O_ACCMODE == O_RDONLY);
    match stat.st_mode & S_IFMT {
        _ if mode & O_PATH != 0 => Err(Errno::BADF.into()),
        _ if mode & O_ACCMODE == O_WRONLY => Err(Errno::ACCESS.into()),
        _ if is_shared && is_read_only && protection == Protection::Write => Err(Errno::ACCESS.into()),
        S_IFCHR if stat.st_rdev == ZERO_DEVICE => Ok(false),
        // The file would not follow writes to the copy. A library that shares a file so also expects to see other
        // processes' writes, and may fall back on `read` if it is refused.
        S_IFREG | S_IFBLK if is_shared && !is_read_only => {
            Err(refusal(Errno::NODEV, "a mapped file is copied, so cannot be shared while writable"))
        }
        S_IFREG | S_IFBLK => Ok(true),
        _ => Err(Errno::NODEV.into()),
    }
}

/// The domain's mappings, which no other thread can change meanwhile.
pub(crate) struct Mapper<'a>(&'a mut Map);

impl Mapper<'_> {
    fn pages(&self, address: u64, length: u64) -> Outcome<Range<u32>> {
        if !address.is_multiple_of(PAGE_SIZE.into()) {
            return Err(Errno::INVAL.into());
        }
        (self.0.heap_pages(address, length))
            .ok_or_else(|| refusal(Errno::NOMEM, "only the domain's own data and heap can be changed"))
    }

    fn mapped_pages(&self, address: u64, length: u64) -> Outcome<Range<u32>> {
        let pages = self.pages(address, length)?;
        if self.0.is_mapped(pages.clone()) { Ok(pages) } else { Err(Errno::NOMEM.into()) }
    }

    fn change(&mut self, pages: Range<u32>, protection: Option<Protection>) -> Outcome {
        self.0.change(pages, protection).map_err(explain)?;
        Ok(0)
    }

    fn place(&self, length: u64, placement: Placement) -> Outcome<Range<u32>> {
        (self.0.place(length, placement))
            .ok_or_else(|| refusal(Errno::NOMEM, "the domain has no such room in its 4 GiB"))
    }

    pub(crate) fn brk(&mut self, address: u64) -> u64 {
        // A failure shows as a break that has not moved.
        let _ = self.0.set_break(address);
        self.0.program_break()
    }

    fn claim(&mut self, address: u64, length: u64, flags: c_int, protection: Protection) -> Outcome<Range<u32>> {
        let is_free = |pages: &Range<u32>| self.0.is_free(pages.clone());
        let pages = if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0 {
            let pages = self.pages(address, length)?;
            if flags & MAP_FIXED_NOREPLACE != 0 && !is_free(&pages) {
                return Err(Errno::EXIST.into());
            }
            self.change(pages.clone(), None)?;
            pages
        } else {
            match self.0.heap_pages(address, length).filter(is_free) {
                Some(hinted) => hinted,
                None => self.place(length, Placement::Anywhere)?,
            }
        };
        self.change(pages.clone(), Some(protection)).map(|_| pages)
    }

    pub(crate) fn munmap(&mut self, address: u64, length: u64) -> Outcome {
        if length == 0 {
            return Err(Errno::INVAL.into());
        }
        self.change(self.pages(address, length)?, None)
    }

    pub(crate) fn mprotect(&mut self, address: u64, length: u64, protection: Protection) -> Outcome {
        let pages = self.mapped_pages(address, length)?;
        if protection == Protection::None && self.0.protection(pages.clone()) == Some(Protection::Reserved) {
            return Ok(0);
        }
        // Only a file that is open for reading alone can have been mapped so.
        if protection == Protection::Write && self.0.has_shared_file_copy(pages.clone()) {
            return Err(Errno::ACCESS.into());
        }
        self.change(pages, Some(protection))
    }

    pub(crate) fn mremap(&mut self, address: u64, old_length: u64, length: u64, flags: u64) -> Outcome {
        if flags & !(MREMAP_MAYMOVE as u64) != 0 || old_length == 0 || length == 0 {
            return Err(Errno::INVAL.into());
        }
        let old = self.pages(address, old_length)?;
        let protection = self.0.protection(old.clone()).ok_or(Errno::FAULT)?;
        let is_shared = self.0.private_parts(old.clone()).is_empty();
        let new = match self.0.heap_pages(address, length) {
            Some(new) if new.end <= old.end => return self.change(new.end..old.end, None).map(|_| address),
            _ if self.0.has_file_copy(old.clone()) => {
                return Err(refusal(Errno::NOMEM, "a mapped file is copied, so cannot grow"));
            }
            Some(new) if self.0.is_free(old.end..new.end) => {
                self.change(old.end..new.end, Some(protection)).map(|_| new)?
            }
            _ if flags != 0 && protection == Protection::Write => {
                let new = self.place(length, Placement::ToGrow)?;
                self.0.relocate(old, new.clone()).map_err(explain)?;
                new
            }
            _ => return Err(Errno::NOMEM.into()),
        };
        if is_shared {
            // It fails only at the limit of mappings, and the pages have moved by now.
            let _ = self.0.note_shared_mapping(new.clone());
        }
        Ok(self.0.address(new.start))
    }

    /// For calls that have nothing to do but check their range. They may name the stack or the code too.
    pub(crate) fn check_mapped(&self, address: u64, length: u64) -> Outcome {
        let within_page = address % u64::from(PAGE_SIZE);
        match self.0.heap_pages(address - within_page, length.saturating_add(within_page)) {
            Some(pages) if !self.0.is_mapped(pages.clone()) => Err(Errno::NOMEM.into()),
            _ => Ok(0),
        }
    }

    pub(crate) fn msync(&self, address: u64, length: u64, flags: u64) -> Outcome {
        let is_known = [0, MS_ASYNC, MS_SYNC].contains(&(flags as c_int & !MS_INVALIDATE));
        if !is_known || !address.is_multiple_of(PAGE_SIZE.into()) {
            return Err(Errno::INVAL.into());
        }
        self.check_mapped(address, length)
    }

    pub(crate) fn madvise(&mut self, address: u64, length: u64, advice: u64) -> Outcome {
        if !address.is_multiple_of(PAGE_SIZE.into()) {
            return Err(Errno::INVAL.into());
        }
        match advice as c_int {
            MADV_DONTNEED | MADV_FREE => {
                let pages = self.mapped_pages(address, length)?;
                // Linux would read the shared ones in again as they are.
                let private = self.0.private_parts(pages.clone());
                if advice as c_int == MADV_FREE && private.iter().map(Range::len).sum::<usize>() != pages.len() {
                    return Err(Errno::INVAL.into());
                }
                if private.iter().any(|part| self.0.has_file_copy(part.clone()) || self.0.has_initialised_data(part)) {
                    return Err(refusal(Errno::INVAL, "these pages are a copy, so cannot be read in again"));
                }
                private.into_iter().try_for_each(|part| self.0.zero_pages(part)).map_err(explain)?;
                Ok(0)
            }
            MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL | MADV_WILLNEED | MADV_COLD => {
                self.check_mapped(address, length)
            }
            MADV_HUGEPAGE | MADV_NOHUGEPAGE | MADV_DONTDUMP | MADV_DODUMP => self.check_mapped(address, length),
            // MADV_WIPEONFORK too: a module that relied on it would miss the host's forks.
            _ => Err(refusal(Errno::INVAL, "the arbiter does not take this advice")),
        }
    }
}

impl Call<'_> {
    /// A change can take a second. The module's threads queue up apart, so the host waits for one at most,
    /// and a stop for none.
    pub(crate) fn mapping<T>(&mut self, body: impl FnOnce(&mut Mapper) -> Outcome<T>) -> Outcome<T> {
        let queue = self.task.is_own.then_some(&self.state.process.mapping_queue);
        let first = queue.map(locked);
        if self.threads.is_some_and(ThreadGroup::is_stopped) {
            return Err(Errno::INTR.into());
        }
        let process = &self.state.process;
        let (outcome, _unmapped) = self.memory.map_mut(|map| (body(&mut Mapper(map)), process.trim_copies(map)));
        drop(first);
        outcome
    }

    fn protection(&mut self, bits: u64) -> Outcome<Protection> {
        let bits = bits as c_int;
        if bits & PROT_EXEC != 0 {
            self.state.process.refused_code.store(true, Relaxed);
            return Err(refusal(Errno::ACCESS, NO_NEW_CODE));
        }
        match bits {
            PROT_NONE => Ok(Protection::None),
            PROT_READ => Ok(Protection::Read),
            _ if bits & !(PROT_READ | PROT_WRITE) == 0 => Ok(Protection::Write),
            _ => Err(Errno::INVAL.into()),
        }
    }

    pub(crate) fn mprotect(&mut self, address: u64, length: u64, protection: u64) -> Outcome {
        let protection = self.protection(protection)?;
        self.mapping(|map| map.mprotect(address, length, protection))
    }

    pub(crate) fn mmap(
        &mut self,
        address: u64,
        length: u64,
        protection: u64,
        flags: u64,
        descriptor: u64,
        offset: u64,
    ) -> Outcome {
        let (protection, flags) = (self.protection(protection)?, flags as c_int);
        if length == 0 || flags & (MAP_SHARED | MAP_PRIVATE) == 0 || !offset.is_multiple_of(PAGE_SIZE.into()) {
            return Err(Errno::INVAL.into());
        }
        if flags & (MAP_32BIT | MAP_HUGETLB) != 0 {
            return Err(refusal(Errno::NOMEM, "a domain has no such memory"));
        }
        let file = (flags & MAP_ANONYMOUS == 0).then(|| self.file(descriptor)).transpose()?;
        let file = match file {
            Some(file) if needs_copy(&file, flags, protection)? => Some(file),
            _ => None,
        };

        let first = match protection {
            _ if file.is_some() => Protection::Write,
            Protection::None => Protection::Reserved,
            _ => protection,
        };
        let pages = self.mapping(|map| map.claim(address, length, flags, first))?;
        let start = self.memory.address(Offset(pages.start)).get();
        if flags & MAP_SHARED != 0 {
            self.state.is_unrepeatable = true;
            self.mapping(|map| {
                let noted = map.0.note_shared_mapping(pages.clone());
                noted.or_else(|errno| map.change(pages.clone(), None).and(Err(explain(errno))))
            })?;
        }
        let Some(file) = file else { return Ok(start) };
        self.state.is_unrepeatable = true;
        let copied = self.copy_in(&file, pages.clone(), offset, flags & MAP_SHARED != 0);
        let copied = copied.and_then(|()| self.mapping(|map| map.change(pages.clone(), Some(protection))));
        if copied.is_err() {
            self.mapping(|map| map.change(pages, None))?;
        }
        copied.map(|_| start)
    }

    fn copy_in(&mut self, file: &Arc<File>, pages: Range<u32>, offset: u64, is_shared: bool) -> Outcome<()> {
        self.mapping(|map| map.0.note_file_copy(pages.clone()).map_err(explain))?;
        if is_shared {
            self.note_shared_copy(file, pages.clone(), offset)?;
        }
        let (start, mut done) = (self.memory.address(Offset(pages.start)).get(), 0);
        loop {
            let rest = [(start + done, pages.len() as u64 - done)];
            match kernel::read(file.fd(), self.memory, &rest, Some(offset.saturating_add(done)))? {
                0 => return Ok(()),
                count => done += count,
            }
        }
    }
}
