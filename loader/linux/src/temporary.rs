//! Files with no name, for `tmpfile` in a domain that cannot write `/tmp`.
//!
//! They are kept in memory. Each counts against the memory limit, at the greatest size that it has had, until it is
//! closed. The charge comes before the write, and the write is at a fixed offset, so no race gets past the limit.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use libc::{SEEK_CUR, c_int};
use rustix::fs::{self, MemfdFlags, Mode};
use rustix::io::Errno;
use sfi_module::halt::{Outcome, refusal};
use sfi_os::signals::mask;

use crate::closing::OpenFile;
use crate::files::File;
use crate::kernel;
use crate::kernel::Fd;
use crate::state::Call;

impl Call<'_> {
    pub(crate) fn open_temporary(&mut self, flags: c_int, mode: Mode) -> Outcome {
        // Without this call a write past the host's limit on file size would kill it.
        mask::check_waiting().map_err(|_| refusal(Errno::ACCESS, "the host may not call rt_sigtimedwait"))?;
        let file = fs::memfd_create("sfi-tmpfile", MemfdFlags::CLOEXEC)?;
        fs::fchmod(&file, mode)?;
        let file = OpenFile::in_memory(file, libc::O_RDWR)?;
        let file = self.common().descriptors.count(file)?;
        self.common().descriptors.add(File::Temporary(file, Arc::default()), flags)
    }

    pub(crate) fn charge_file(&mut self, charge: &Arc<AtomicU64>, size: u64) -> Outcome<()> {
        (self.memory.map_mut(|map| map.charge_file(charge, size)))
            .map_err(|errno| refusal(errno, "a temporary file counts against the memory limit"))
    }

    pub(crate) fn write_temporary(
        &mut self,
        (file, charge): (Fd, &Arc<AtomicU64>),
        spans: &[(u64, u64)],
        offset: Option<u64>,
    ) -> Outcome {
        let length = spans.iter().try_fold(0u64, |sum, span| sum.checked_add(span.1));
        let length = length.filter(|&length| length <= u32::MAX.into()).ok_or(Errno::FAULT)?;
        // Moving the position first gives each of several threads its own part of the file.
        let start = match offset {
            Some(offset) if (offset as i64) < 0 => return Err(Errno::INVAL.into()),
            Some(offset) => offset,
            None => kernel::seek(file, length, SEEK_CUR as u64)? - length,
        };
        let end = if length == 0 { 0 } else { start + length };
        let outcome = self.charge_file(charge, end).and_then(|()| kernel::write(file, self.memory, spans, Some(start)));
        let unwritten = length - outcome.as_ref().unwrap_or(&0);
        if offset.is_none() && unwritten != 0 {
            let _ = kernel::seek(file, unwritten.wrapping_neg(), SEEK_CUR as u64);
        }
        outcome
    }
}
