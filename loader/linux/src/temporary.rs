//! Files with no name, for `tmpfile` in a domain that cannot write `/tmp`.
//!
//! They are kept in memory. Each counts against the memory limit, at the greatest size that it has had, until it is
//! closed. The charge comes before the write, and the write is at a fixed offset, so no race gets past the limit.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::*;
use rustix::fs::{self, MemfdFlags, Mode};
use rustix::io::Errno;
use sfi_module::halt::{Outcome, refusal};
use sfi_os::signals::mask;

use crate::closing::OpenFile;
use crate::files::{File, Temporary};
use crate::given::open_again;
use crate::kernel;
use crate::state::Call;

impl Call<'_> {
    pub(crate) fn open_temporary(&mut self, flags: c_int, mode: Mode) -> Outcome {
        // Without this call a write past the host's limit on file size would kill it.
        mask::check_waiting().map_err(|_| refusal(Errno::ACCESS, "the host may not call rt_sigtimedwait"))?;
        let file = fs::memfd_create("sfi-tmpfile", MemfdFlags::CLOEXEC)?;
        fs::fchmod(&file, mode)?;
        let file = self.common().descriptors.count(OpenFile::in_memory(file, O_RDWR)?)?;
        let appends = (flags & O_APPEND != 0).into();
        let file = Temporary { file, charge: Arc::default(), end: Arc::default(), appends };
        self.common().descriptors.add(File::Temporary(file), flags)
    }

    pub(crate) fn open_temporary_again(&mut self, first: &Temporary, flags: c_int) -> Outcome {
        let access = flags & O_ACCMODE;
        let file = OpenFile::in_memory(open_again(first.file.fd(), flags & (O_ACCMODE | O_NONBLOCK))?, access)?;
        let file = self.common().descriptors.count(file)?;
        let appends = (flags & O_APPEND != 0).into();
        let again = Temporary { file, charge: first.charge.clone(), end: first.end.clone(), appends };
        if flags & O_TRUNC != 0 {
            self.truncate_temporary(if access == O_RDONLY { first } else { &again }, 0)?;
        }
        self.common().descriptors.add(File::Temporary(again), flags)
    }

    pub(crate) fn truncate_temporary(&mut self, temporary: &Temporary, length: u64) -> Outcome {
        self.charge_file(temporary, length)?;
        kernel::truncate(temporary.file.fd(), length).inspect(|_| temporary.end.store(length, Relaxed))
    }

    pub(crate) fn allocate_temporary(&mut self, temporary: &Temporary, bytes: Range<u64>) -> Outcome {
        self.charge_file(temporary, bytes.end)?;
        kernel::allocate(temporary.file.fd(), bytes.clone())?;
        temporary.end.fetch_max(bytes.end, Relaxed);
        Ok(0)
    }

    fn charge_file(&mut self, temporary: &Temporary, size: u64) -> Outcome<()> {
        (self.memory.map_mut(|map| map.charge_file(&temporary.charge, size)))
            .map_err(|errno| refusal(errno, "a temporary file counts against the memory limit"))
    }

    pub(crate) fn write_temporary(
        &mut self,
        temporary: &Temporary,
        spans: &[(u64, u64)],
        offset: Option<u64>,
    ) -> Outcome {
        let length = spans.iter().try_fold(0u64, |sum, span| sum.checked_add(span.1));
        let length = length.filter(|&length| length <= u32::MAX.into()).ok_or(Errno::FAULT)?;
        let (file, appends) = (temporary.file.fd(), length != 0 && temporary.appends.load(Relaxed));
        // Moving the position or the end first gives each of several threads its own part of the file.
        let start = match offset {
            Some(offset) if (offset as i64) < 0 => return Err(Errno::INVAL.into()),
            _ if appends => temporary.end.fetch_add(length, Relaxed),
            Some(offset) => offset,
            None => kernel::seek(file, length, SEEK_CUR as u64)? - length,
        };
        let end = if length == 0 { 0 } else { start + length };
        let outcome =
            self.charge_file(temporary, end).and_then(|()| kernel::write(file, self.memory, spans, Some(start)));
        let written = *outcome.as_ref().unwrap_or(&0);
        if appends {
            // What was not written is given back, unless another thread has appended since.
            let _ = temporary.end.compare_exchange(end, start + written, Relaxed, Relaxed);
        } else if written != 0 {
            temporary.end.fetch_max(start + written, Relaxed);
        }
        if offset.is_none() && appends && written != 0 {
            let _ = kernel::seek(file, start + written, SEEK_SET as u64);
        } else if offset.is_none() && !appends && written != length {
            let _ = kernel::seek(file, written.wrapping_sub(length), SEEK_CUR as u64);
        }
        outcome
    }
}
