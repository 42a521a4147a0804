//! Memory outside a domain that shows whether it was touched.

use std::ffi::c_void;
use std::io;

use anyhow::Result;
use sfi_verifier::Protect;
use sfi_verifier::layout::{DOMAIN_SIZE, GUARD_ZONE, PAGE_SIZE};

const SIZE: usize = 1 << 20;

/// Shared memory that has no pages until the first read, write or fetch gives it one.
pub struct Canary(*mut c_void);

impl Canary {
    /// One just beyond each guard zone, and one 4 GiB each way from the offset `middle`.
    /// Under `writes` a read is no escape, so a write is made to fault instead.
    pub fn around(base: u64, middle: u64, protect: Protect) -> Result<Vec<Self>> {
        let (guard, size) = (u64::from(GUARD_ZONE), SIZE as u64);
        let alias = base + middle - size / 2;
        let mut in_use = crate::mappings::of("self")?;
        in_use.retain(|(_, rights)| !rights.starts_with("---"));
        [base - guard - size, base + DOMAIN_SIZE + guard, alias - DOMAIN_SIZE, alias + DOMAIN_SIZE]
            .into_iter()
            .filter(|&start| in_use.iter().all(|(used, _)| used.end <= start || start + size <= used.start))
            .map(|start| Self::at(start, protect))
            .collect()
    }

    fn at(address: u64, protect: Protect) -> Result<Self> {
        let rights = match protect {
            Protect::All => libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC,
            Protect::Writes => libc::PROT_READ,
        };
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the range is free, or is slack that the loader reserved to align the one domain.
        let start = unsafe { libc::mmap(address as *mut c_void, SIZE, rights, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error().into());
        }
        Ok(Self(start))
    }

    pub fn was_touched(&self) -> Result<bool> {
        let mut pages = [0; SIZE / PAGE_SIZE as usize];
        // SAFETY: `pages` has a byte for each page of the mapping.
        if unsafe { libc::mincore(self.0, SIZE, pages.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error().into());
        }
        Ok(pages.iter().any(|page| page & 1 != 0))
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing refers to it.
        unsafe { libc::munmap(self.0, SIZE) };
    }
}
