//! Keeps a shared mapping of a file, which is a copy, in step with the domain's own changes to the file.
//!
//! After a change, the pages that it touched are read in again through the descriptor that was mapped. So the domain
//! learns nothing that it could not read. As in Linux, the mapping keeps that file open, so no other gets its inode.

use std::ops::Range;
use std::sync::Arc;

use libc::{O_RDONLY, SEEK_CUR};
use rustix::fs::OFlags;
use rustix::io::{Errno, pread};
use sfi_core::host::checkpoint::checkpoint;
use sfi_memory::Map;
use sfi_module::Error;
use sfi_module::halt::{Failure, Halt, Outcome, refusal};
use sfi_os::descriptor::Identity;
use sfi_os::sync::locked;
use sfi_verifier::layout::PAGE_SIZE;

use crate::files::File;
use crate::kernel::{self, Fd};
use crate::state::{Call, Process, SharedCopy};

/// Each change to the domain's mappings goes through them all.
const MOST_COPIES: usize = 4096;

impl SharedCopy {
    /// The pages that hold any of these bytes of the file.
    fn pages_of(&self, bytes: &Range<u64>) -> impl Iterator<Item = u32> + use<> {
        let place = |at: u64| self.pages.start + at.saturating_sub(self.offset).min(self.pages.len() as u64) as u32;
        (place(bytes.start) / PAGE_SIZE * PAGE_SIZE..place(bytes.end)).step_by(PAGE_SIZE as usize)
    }

    fn offset_of(&self, page: u32) -> u64 {
        self.offset.saturating_add((page - self.pages.start).into())
    }

    fn read_in(&self, map: &mut Map, page: u32) -> Outcome<()> {
        let (mut bytes, mut done) = ([0; PAGE_SIZE as usize], 0);
        while done < bytes.len() {
            match pread(self.file.fd().get()?, &mut bytes[done..], self.offset_of(page).saturating_add(done as u64))? {
                0 => break,
                count => done += count,
            }
        }
        Ok(map.refill_shared_copy(page, &bytes)?)
    }
}

impl Process {
    /// Drops the record of what is no longer mapped. Returns what the caller must drop once it has no lock, as closing a
    /// file may block.
    pub(crate) fn trim_copies(&self, map: &Map) -> Vec<SharedCopy> {
        let mut copies = locked(&self.shared_copies);
        let is_cut = |copy: &mut SharedCopy| map.shared_parts(copy.pages.clone()).next() != Some(copy.pages.clone());
        let cut: Vec<_> = copies.extract_if(.., is_cut).collect();
        for copy in &cut {
            let part = |pages: Range<u32>| SharedCopy { offset: copy.offset_of(pages.start), pages, ..copy.clone() };
            copies.extend(map.shared_parts(copy.pages.clone()).map(part));
        }
        cut
    }

    /// For a file that the host has taken back. What is mapped of it stays as it is.
    pub(crate) fn forget_copies(&self, inode: (u64, u64)) {
        let _dropped_after_the_lock: Vec<_> =
            locked(&self.shared_copies).extract_if(.., |copy| copy.inode == inode).collect();
    }
}

fn inode_of(file: Fd) -> Outcome<(u64, u64)> {
    let identity = Identity::of(file.get()?)?;
    Ok((identity.device, identity.inode))
}

impl Call<'_> {
    /// It must come before the first copying, or another thread's write could fall between the two.
    pub(crate) fn note_shared_copy(&mut self, file: &Arc<File>, pages: Range<u32>, offset: u64) -> Outcome<()> {
        // The record takes one of the domain's few descriptors, so a file that it cannot write gets none.
        let may_change = file.changeable().is_ok()
            || self.common().given.has_writable()
            || self.grants.descriptors.iter().any(|it| it.1.access() != O_RDONLY);
        if !may_change {
            return Ok(());
        }
        let copy = SharedCopy { pages, offset, inode: inode_of(file.fd())?, file: file.clone() };
        let mut copies = locked(&self.state.process.shared_copies);
        if copies.len() >= MOST_COPIES {
            return Err(refusal(Errno::NOMEM, "the domain has too many shared mappings of files that it may write"));
        }
        copies.push(copy);
        Ok(())
    }

    fn has_shared_copies(&self) -> bool {
        !locked(&self.state.process.shared_copies).is_empty()
    }

    /// Runs a write, which returns its count.
    pub(crate) fn following_write(
        &mut self,
        file: &File,
        offset: Option<u64>,
        write: impl FnOnce(&mut Self) -> Outcome,
    ) -> Outcome {
        let position = || kernel::seek(file.fd(), 0, SEEK_CUR as u64).ok();
        // Other threads may write through the descriptor too, so the position afterwards does not say where this began.
        let before = (offset.is_none() && self.threads.is_some() && self.has_shared_copies()).then(position).flatten();
        let count = write(self)?;
        if count != 0 && self.has_shared_copies() {
            let bytes = match offset {
                // Linux appends, whatever the offset.
                Some(_) if file.flags()?.contains(OFlags::APPEND) => Some(0..u64::MAX),
                Some(offset) => Some(offset..offset + count),
                None => position().map(|end| end.saturating_sub(count).min(before.unwrap_or(end))..end),
            };
            bytes.map(|bytes| self.follow_change(file.fd(), bytes)).transpose()?;
        }
        Ok(count)
    }

    /// For a file that has just been given this length.
    pub(crate) fn follow_truncation(&mut self, file: Fd, length: u64) -> Outcome {
        if self.has_shared_copies() {
            self.follow_change(file, length..u64::MAX)?;
        }
        Ok(0)
    }

    fn follow_change(&mut self, file: Fd, bytes: Range<u64>) -> Outcome<()> {
        let (inode, process) = (inode_of(file)?, self.state.process.clone());
        let stale: Vec<_> = {
            let copies = locked(&process.shared_copies);
            copies.iter().filter(|copy| copy.inode == inode).map(|copy| copy.pages_of(&bytes)).collect()
        };
        for page in stale.into_iter().flatten() {
            // The page is read and replaced in one hold of the map, so of two threads the later leaves the newer bytes.
            // It is looked up again, as another thread may have unmapped it.
            let (outcome, _dropped_after_the_lock) = self.memory.map_mut(|map| {
                let copy = locked(&process.shared_copies).iter().find(|copy| copy.pages.contains(&page)).cloned();
                (copy.as_ref().map_or(Ok(()), |copy| copy.read_in(map, page)), copy)
            });
            // The file has changed by now, so no error number would be true.
            outcome.map_err(|failure| match failure {
                Failure::Errno(errno, _) => Halt::Host(left_stale(errno).into()).into(),
                halt => halt,
            })?;
            checkpoint()?;
        }
        Ok(())
    }
}

fn left_stale(errno: Errno) -> Error {
    match errno {
        Errno::BUSY => {
            Error::invalid("the module changed a file while the host held a view of its mapping of that file")
        }
        _ => Error::system("bring the module's mapping of a file up to date")(errno),
    }
}
