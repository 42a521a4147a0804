//! A domain's own descriptors, and the system calls on them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::*;
use rustix::fs::OFlags;
use rustix::io::Errno;
use sfi_core::host::checkpoint::checkpoint;
use sfi_module::halt::{Failure, Outcome, refusal};

use crate::closing::{MAX_DESCRIPTORS, OpenFile};
use crate::files::{File, no_such_descriptor};
use crate::kernel;
use crate::modes::{keep_owner, permissions};
use crate::namespace::not_granted;
use crate::state::{Call, FailedWrite, deadlock};

impl Call<'_> {
    pub(crate) fn file(&mut self, number: u64) -> Outcome<Arc<File>> {
        Ok(self.common().descriptors.get(number)?.file.clone())
    }

    /// Copies out an array of `struct iovec`.
    pub(crate) fn spans(&self, address: u64, count: u64) -> Outcome<Vec<(u64, u64)>> {
        if count > UIO_MAXIOV as u64 {
            return Err(Errno::INVAL.into());
        }
        let bytes = self.memory.read_vec(address, count as usize * 16)?;
        let pairs = bytes.as_chunks().0.as_chunks().0.iter();
        Ok(pairs.map(|pair: &[_; 2]| pair.map(u64::from_le_bytes).into()).collect())
    }

    pub(crate) fn read(&mut self, number: u64, spans: &[(u64, u64)], offset: Option<u64>) -> Outcome {
        let file = self.file(number)?;
        if matches!(*file, File::Pipe(_)) && offset.is_none() && spans.iter().any(|span| span.1 != 0) && self.is_alone()
        {
            let flags = rustix::fs::fcntl_getfl(file.fd().get()?)?;
            if !flags.intersects(OFlags::NONBLOCK | OFlags::WRONLY) && !kernel::is_ready(file.fd(), POLLIN) {
                return Err(deadlock());
            }
        }
        kernel::read(file.fd(), self.memory, spans, offset)
    }

    pub(crate) fn write(&mut self, number: u64, spans: &[(u64, u64)], offset: Option<u64>) -> Outcome {
        let file = self.file(number);
        let is_absent_stream = file.is_err() && [STDOUT_FILENO, STDERR_FILENO].contains(&(number as c_int));
        let outcome = file.and_then(|file| {
            self.following_write(&file, offset, |call| match &*file {
                File::Temporary(file) => call.write_temporary(file, spans, offset),
                file => kernel::write(file.fd(), call.memory, spans, offset),
            })
        });
        if let Err(Failure::Errno(errno, _)) = outcome {
            let failure = |earlier: Option<_>| match is_absent_stream {
                true => earlier.or(Some(FailedWrite::NoStream)),
                false => Some(FailedWrite::Errno(errno)),
            };
            self.state.failed_write.update(failure);
        }
        if let Err(Failure::Errno(Errno::PIPE, _)) = outcome {
            self.raise(SIGPIPE)?;
        }
        outcome
    }

    pub(crate) fn lseek(&mut self, number: u64, offset: u64, whence: u64) -> Outcome {
        kernel::seek(self.file(number)?.fd(), offset, whence)
    }

    pub(crate) fn close(&mut self, number: u64) -> Outcome {
        // The last reference goes after the lock, as closing a file may block.
        let closed = self.common().descriptors.take(number as u32 as usize);
        self.state.process.release_locks(&closed.ok_or_else(no_such_descriptor)?.file);
        Ok(0)
    }

    pub(crate) fn dup_from(&mut self, number: u64, lowest: u64, close_on_exec: bool) -> Outcome {
        // One hold of the lock, or a file that the host took back meanwhile would return to the table.
        let table = &mut self.common().descriptors;
        let file = table.get(number)?.file.clone();
        Ok(table.set(table.free_number(lowest as u32 as usize)?, file, close_on_exec))
    }

    pub(crate) fn dup_to(&mut self, number: u64, new: u64, flags: Option<u64>) -> Outcome {
        if flags.is_some_and(|flags| flags as c_int & !O_CLOEXEC != 0 || number as u32 == new as u32) {
            return Err(Errno::INVAL.into());
        }
        let mut common = self.common();
        let (file, new) = (common.descriptors.get(number)?.file.clone(), new as u32);
        match flags {
            _ if new as usize >= MAX_DESCRIPTORS => Err(Errno::BADF.into()),
            None if number as u32 == new => Ok(new.into()),
            _ => {
                let close_on_exec = flags.is_some_and(|flags| flags as c_int & O_CLOEXEC != 0);
                let replaced = common.descriptors.take(new as usize);
                common.descriptors.set(new as usize, file, close_on_exec);
                drop(common);
                replaced.inspect(|replaced| self.state.process.release_locks(&replaced.file));
                Ok(new.into())
            }
        }
    }

    pub(crate) fn fcntl(&mut self, number: u64, command: u64, argument: u64) -> Outcome {
        let file = self.file(number)?;
        match command as c_int {
            F_DUPFD | F_DUPFD_CLOEXEC if argument as u32 as usize >= MAX_DESCRIPTORS => Err(Errno::INVAL.into()),
            F_DUPFD => self.dup_from(number, argument, false),
            F_DUPFD_CLOEXEC => self.dup_from(number, argument, true),
            F_GETFD => Ok(self.common().descriptors.get(number)?.close_on_exec.into()),
            F_SETFD => {
                self.common().descriptors.get(number)?.close_on_exec = argument & 1 != 0;
                Ok(0)
            }
            F_GETFL => Ok(file.flags()?.bits().into()),
            F_SETFL => {
                let mut flags = OFlags::from_bits_retain(argument as u32);
                if let File::Temporary(temporary) = &*file {
                    temporary.appends.store(flags.contains(OFlags::APPEND), Relaxed);
                    flags.remove(OFlags::APPEND);
                }
                rustix::fs::fcntl_setfl(file.unshared()?.get()?, flags & (OFlags::APPEND | OFlags::NONBLOCK))?;
                Ok(0)
            }
            command @ (F_GETLK..=F_SETLKW | F_OFD_GETLK..=F_OFD_SETLKW) => self.lock(&file, command, argument),
            _ => Err(refusal(Errno::INVAL, "the arbiter does not offer this command")),
        }
    }

    pub(crate) fn ioctl(&mut self, number: u64, request: u64, address: u64) -> Outcome {
        let answer = kernel::query(self.file(number)?.fd(), request as u32)
            .ok_or_else(|| refusal(Errno::NOTTY, "the arbiter does not offer this request"))??;
        self.memory.write(address, &answer)?;
        Ok(0)
    }

    pub(crate) fn pipe(&mut self, address: u64, flags: u64) -> Outcome {
        use rustix::pipe::{PipeFlags, pipe_with};
        if flags as c_int & !(O_CLOEXEC | O_NONBLOCK) != 0 {
            return Err(Errno::INVAL.into());
        }
        if !self.grants.has_files() {
            return Err(refusal(Errno::MFILE, "a domain that was granted no file gets no pipe"));
        }
        self.memory.check_range(address, 8, true)?;
        let mut common = self.common();
        let table = &mut common.descriptors;
        table.free_number(table.free_number(0)? + 1)?;
        let nonblocking = PipeFlags::from_bits_retain(flags as u32) & PipeFlags::NONBLOCK;
        let (reader, writer) = pipe_with(nonblocking | PipeFlags::CLOEXEC)?;
        let mut count = |end| table.count(OpenFile::nameless(end)?);
        let (reader, writer) = (count(reader)?, count(writer)?);
        let reader = table.add(File::Pipe(reader), flags as c_int)?;
        let writer = table.add(File::Pipe(writer), flags as c_int)?;
        drop(common);
        self.put_words(address, &[reader | writer << 32])
    }

    pub(crate) fn fstat(&mut self, number: u64, address: u64) -> Outcome {
        let stat = self.file(number)?.stat()?;
        self.memory.write(address, &stat)?;
        Ok(0)
    }

    pub(crate) fn fstatfs(&mut self, number: u64, address: u64) -> Outcome {
        let file_system = match &*self.file(number)? {
            File::Passage(..) => return Err(not_granted()),
            File::Opened { file, rights, .. } => rights.statfs(file.fd())?,
            file => kernel::statfs(file.fd())?.without_usage(),
        };
        self.put_words(address, &file_system.0)
    }

    /// The advice is checked and not taken, as it would act on the host's page cache.
    pub(crate) fn fadvise(&mut self, number: u64, length: u64, advice: u64) -> Outcome {
        match *self.file(number)? {
            File::Pipe(_) => Err(Errno::SPIPE.into()),
            _ if (length as i64) < 0 || advice as u32 > POSIX_FADV_NOREUSE as u32 => Err(Errno::INVAL.into()),
            _ => Ok(0),
        }
    }

    pub(crate) fn getdents(&mut self, number: u64, address: u64, length: u64) -> Outcome {
        let file = self.file(number)?;
        kernel::read_directory(file.fd(), &self.memory.buffer(address, (length as u32).into(), true)?)
    }

    pub(crate) fn ftruncate(&mut self, number: u64, length: u64) -> Outcome {
        if (length as i64) < 0 {
            return Err(Errno::INVAL.into());
        }
        let file = self.file(number)?;
        match &*file {
            File::Temporary(file) => self.truncate_temporary(file, length)?,
            file => kernel::truncate(file.fd(), length)?,
        };
        self.follow_truncation(file.fd(), length)
    }

    /// With a mode of 0, which changes no byte that a mapping shows.
    pub(crate) fn fallocate(&mut self, number: u64, offset: u64, length: u64) -> Outcome {
        let file = self.file(number)?;
        if (offset as i64) < 0 || length as i64 <= 0 {
            return Err(Errno::INVAL.into());
        }
        let end = Some(offset + length).filter(|&end| end as i64 >= 0).ok_or(Errno::FBIG)?;
        match &*file {
            File::Temporary(file) => self.allocate_temporary(file, offset..end),
            file => kernel::allocate(file.fd(), offset..end),
        }
    }

    pub(crate) fn fsync(&mut self, number: u64) -> Outcome {
        rustix::fs::fsync(self.file(number)?.fd().get()?)?;
        Ok(0)
    }

    pub(crate) fn fchmod(&mut self, number: u64, mode: u64) -> Outcome {
        rustix::fs::fchmod(self.file(number)?.changeable()?.get()?, permissions(mode))?;
        Ok(0)
    }

    pub(crate) fn fchown(&mut self, number: u64, owner: [u64; 2]) -> Outcome {
        keep_owner(self.file(number)?.changeable()?.get()?, owner)
    }

    /// Waits for events on the domain's descriptors, and returns those that came to each.
    fn await_events(&mut self, wanted: &[(i32, i16)], mut limit: Option<Duration>) -> Outcome<Vec<i16>> {
        let mut is_invalid = vec![false; wanted.len()];
        // The files stay open meanwhile, whatever another thread closes.
        let open: Vec<_> = wanted.iter().map(|&(number, _)| self.file(number as u64).ok()).collect();
        let mut files = Vec::new();
        for ((&(number, events), file), is_invalid) in wanted.iter().zip(&open).zip(&mut is_invalid) {
            let fd = file.as_deref().filter(|file| !matches!(file, File::TakenBack)).map(File::fd);
            *is_invalid = fd.is_none() && number >= 0;
            limit = if *is_invalid { Some(Duration::ZERO) } else { limit };
            files.push((fd, events));
        }
        // Only the domain has its own pipes' other ends.
        let only_pipes = open.iter().flatten().all(|file| matches!(**file, File::Pipe(_)));
        if limit.is_none()
            && only_pipes
            && self.is_alone()
            && kernel::poll(&files, Some(Duration::ZERO))?.iter().all(|&events| events == 0)
        {
            return Err(deadlock());
        }
        let events = kernel::poll(&files, limit)?.into_iter().zip(is_invalid);
        Ok(events.map(|(events, invalid)| if invalid { POLLNVAL } else { events }).collect())
    }

    pub(crate) fn poll(&mut self, address: u64, count: u64, limit: Option<Duration>) -> Outcome {
        let count = count as u32 as usize;
        if count > MAX_DESCRIPTORS {
            return Err(Errno::INVAL.into());
        }
        let entries = self.memory.read_vec(address, count * 8)?;
        let words = entries.as_chunks().0.iter().map(|&entry| u64::from_le_bytes(entry));
        let wanted: Vec<_> = words.map(|word| (word as i32, (word >> 32) as i16)).collect();
        let events = self.await_events(&wanted, limit)?;
        for (index, events) in (0..).zip(&events) {
            self.memory.write(address + index * 8 + 6, &events.to_le_bytes())?;
            checkpoint()?;
        }
        Ok(events.iter().filter(|&&events| events != 0).count() as u64)
    }

    /// `sets` are the addresses of the sets to read, to write, and with exceptions.
    pub(crate) fn select(&mut self, count: u64, sets: [u64; 3], limit: Option<Duration>) -> Outcome {
        const ASKED: [i16; 3] = [POLLIN, POLLOUT, POLLPRI];
        const READY: [i16; 3] = [POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI];
        let count = usize::try_from(count as i32).map_err(|_| Errno::INVAL)?.min(FD_SETSIZE);
        let size = |address| if address == 0 { 0 } else { count.div_ceil(64) * 8 };
        let (mut members, mut copies) = (Vec::new(), Vec::new());
        for (set, address) in sets.into_iter().enumerate() {
            self.memory.check_range(address, size(address), true)?;
            let bits = self.memory.read_vec(address, size(address))?;
            let has = |number: &usize| bits.get(number / 8).is_some_and(|byte| byte >> (number % 8) & 1 != 0);
            members.extend((0..count).filter(has).map(|number| (set, number)));
            copies.push(vec![0u8; bits.len()]);
        }
        let wanted: Vec<_> = members.iter().map(|&(set, number)| (number as i32, ASKED[set])).collect();
        let events = self.await_events(&wanted, limit)?;
        if events.contains(&POLLNVAL) {
            return Err(Errno::BADF.into());
        }
        let mut ready = 0;
        for ((set, number), events) in members.into_iter().zip(events) {
            if events & READY[set] != 0 {
                copies[set][number / 8] |= 1 << (number % 8);
                ready += 1;
            }
        }
        sets.into_iter().zip(copies).try_for_each(|(address, bits)| self.memory.write(address, &bits))?;
        Ok(ready)
    }
}
