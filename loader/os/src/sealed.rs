//! Files in memory that nothing can change again.

use std::fs::File;
use std::{io, ptr};

use rustix::fs::SealFlags;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::descriptor::{Descriptor, memory_file};

const PAGE_SIZE: usize = 4096;

const SEALS: SealFlags = SealFlags::WRITE.union(SealFlags::GROW).union(SealFlags::SHRINK).union(SealFlags::SEAL);

/// What `fill` leaves out is zeros, which take no memory until something reads them through a mapping.
pub fn file(name: &str, size: u64, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Descriptor> {
    let file = memory_file(name, size)?;
    fill(&file)?;
    rustix::fs::fcntl_add_seals(&file, SEALS)?;
    Ok(Descriptor::new(file.into())?)
}

/// All the bytes of a sealed file. They outlast its descriptor.
pub struct Mapping {
    address: usize,
    length: usize,
}

impl Mapping {
    pub fn new(file: &Descriptor) -> io::Result<Self> {
        let number = file.get()?;
        if !rustix::fs::fcntl_get_seals(number)?.contains(SEALS) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let length = rustix::fs::fstat(number)?.st_size as usize;
        // SAFETY: a new mapping, where the kernel finds room.
        let start = unsafe { mm::mmap(ptr::null_mut(), length, ProtFlags::READ, MapFlags::PRIVATE, number, 0) }?;
        let mapping = Self { address: start.expose_provenance(), length };
        // Another thread may have closed it and opened another meanwhile. What is ours afterwards was ours throughout.
        file.get()?;
        Ok(mapping)
    }

    /// Takes the pages of some of the bytes out of the process until they are next read. Other bytes are ignored.
    pub fn evict(&self, bytes: &[u8]) {
        let start = bytes.as_ptr().addr().max(self.address) / PAGE_SIZE * PAGE_SIZE;
        let end = bytes.as_ptr_range().end.addr().min(self.address + self.length);
        if start < end {
            // SAFETY: the pages are this mapping's, and come back from the file as they were.
            let _ = unsafe { mm::madvise(ptr::with_exposed_provenance_mut(start), end - start, Advice::LinuxDontNeed) };
        }
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the file is this long, and its seals keep it so and keep its bytes the same.
        unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.length) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every slice of it borrowed this value.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.address), self.length) };
    }
}
