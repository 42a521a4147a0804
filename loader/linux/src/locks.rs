//! Locks on files.
//!
//! A traditional record lock belongs to a process, but the host's process has other domains and locks of its own. So
//! a domain's locks on a file all go to one open file, its *holder*, as open-file-description locks. As in a process,
//! they do not conflict with each other, and closing any descriptor of the file releases them all.
//!
//! If the file cannot be opened again by its name, the domain's own descriptors serve as holders. It may then need two,
//! as only one that can write takes a write lock.

use std::mem::offset_of;
use std::sync::Arc;

use libc::*;
use rustix::fs::{self, SeekFrom};
use rustix::io::Errno;
use sfi_module::halt::{Outcome, refusal};
use sfi_os::sync::locked;

use crate::closing::OpenFile;
use crate::files::File;
use crate::kernel;
use crate::namespace::{LastLink, resolve};
use crate::state::{Call, Process};

type Request = [u8; kernel::FLOCK_SIZE];

const KIND: usize = offset_of!(flock, l_type);
const WHENCE: usize = offset_of!(flock, l_whence);
const START: usize = offset_of!(flock, l_start);
const PID: usize = offset_of!(flock, l_pid);

fn short_at(request: &Request, at: usize) -> c_int {
    i16::from_le_bytes([request[at], request[at + 1]]).into()
}

/// No other process has a temporary file, so a traditional lock on it is only checked. Real ones would let a domain
/// with no grant fill the kernel's memory.
fn pretend_to_lock(file: &OpenFile, command: c_int, mut request: Request) -> Outcome {
    if command >= F_OFD_GETLK {
        return Err(refusal(Errno::NOLCK, "a temporary file takes no open-file-description locks"));
    }
    match (short_at(&request, KIND), file.access()) {
        (F_RDLCK, O_WRONLY) | (F_WRLCK, O_RDONLY) => return Err(Errno::BADF.into()),
        (F_UNLCK, _) => request[KIND] = F_RDLCK as u8,
        _ => {}
    }
    kernel::lock(file.fd(), F_OFD_GETLK, &mut request)
}

impl Call<'_> {
    pub(crate) fn flock(&mut self, number: u64, operation: u64) -> Outcome {
        kernel::flock(self.file(number)?.lockable()?, operation)
    }

    /// For the commands of `fcntl` that test, take or wait for a record lock.
    pub(crate) fn lock(&mut self, file: &Arc<File>, command: c_int, address: u64) -> Outcome {
        let mut request: Request = self.memory.read(address)?;
        request[PID..].fill(0);
        file.lockable()?;
        if file.opened().is_some_and(OpenFile::is_directory) {
            return Err(refusal(Errno::NOLCK, "the arbiter keeps record locks on directories for itself"));
        }
        if let File::Temporary(temporary) = &**file
            && command != F_OFD_GETLK
            && command != F_GETLK
        {
            return pretend_to_lock(&temporary.file, command, request);
        }
        let (holders, command) = match command {
            F_GETLK..=F_SETLKW => (self.holders_for(file, command, &mut request)?, command - F_GETLK + F_OFD_GETLK),
            _ => (vec![file.clone()], command),
        };
        for holder in holders {
            kernel::lock(holder.fd(), command, &mut request)?;
        }
        if command == F_OFD_GETLK {
            // If nothing is in the way, the rest stays as the caller gave it.
            let end = if short_at(&request, KIND) == F_UNLCK { WHENCE } else { PID };
            self.memory.write(address, &request[..end])?;
        }
        Ok(0)
    }

    /// The open files that must get the request. It is changed to mean for them what it does for `file`.
    fn holders_for(&mut self, file: &Arc<File>, command: c_int, request: &mut Request) -> Outcome<Vec<Arc<File>>> {
        let Some(open) = file.opened() else { return Ok(vec![file.clone()]) };
        let kind = if command == F_GETLK { None } else { Some(short_at(request, KIND)) };
        let can_take = |file: &&Arc<File>| match (kind, file.opened().map(OpenFile::access)) {
            (Some(F_RDLCK), Some(O_WRONLY)) | (Some(F_WRLCK), Some(O_RDONLY)) => false,
            _ => !open.is_handle(),
        };
        if !can_take(&file) {
            return Err(Errno::BADF.into());
        }
        if short_at(request, WHENCE) == SEEK_CUR {
            let start = request[START..].first_chunk_mut().expect("the field is in the request");
            let position = fs::seek(file.fd().get()?, SeekFrom::Current(0))?;
            *start = i64::from_le_bytes(*start).checked_add_unsigned(position).ok_or(Errno::OVERFLOW)?.to_le_bytes();
            request[WHENCE..WHENCE + 2].fill(0);
        }
        let known = self.common().lock_holders.get(&open.inode()).cloned().unwrap_or_default();
        match (kind, known.iter().find(can_take)) {
            (Some(F_UNLCK), Some(_)) => return Ok(known),
            (_, Some(holder)) => return Ok(vec![holder.clone()]),
            (None | Some(F_UNLCK), None) => return Ok(vec![file.clone()]),
            _ => {}
        }
        let new = self.open_again(file).unwrap_or_else(|| file.clone());
        let mut common = self.common();
        let holders = common.lock_holders.entry(open.inode()).or_default();
        // Another thread may have added one meanwhile.
        if !holders.iter().any(|holder| can_take(&holder)) {
            holders.push(new.clone());
        }
        Ok(holders.iter().find(can_take).into_iter().cloned().collect())
    }

    /// For reading and writing, since a later descriptor may ask for either kind of lock.
    fn open_again(&self, file: &File) -> Option<Arc<File>> {
        let File::Opened { file: first, path, rights } = file else { return None };
        let location = resolve(self.grants, path, LastLink::Keep).ok()?.granted().ok()?.writable().ok()?;
        let again = first.is_regular().then(|| OpenFile::open(&location, O_RDWR | O_NOCTTY | O_NONBLOCK, 0))?.ok()?;
        let again = (again.inode() == first.inode()).then(|| self.common().descriptors.count(again))?.ok()?;
        Some(Arc::new(File::Opened { file: again, path: path.clone(), rights: *rights }))
    }
}

impl Process {
    /// For a descriptor that has just been closed.
    pub(crate) fn release_locks(&self, closed: &File) {
        let Some(inode) = closed.opened().filter(|file| !file.is_handle()).map(OpenFile::inode) else { return };
        let mut common = locked(&self.common);
        let Some(holders) = common.lock_holders.get(&inode).cloned() else { return };
        // A thread that waits for a lock through another descriptor is about to give it to the holder.
        let mut others = common.descriptors.places.iter().flatten().filter_map(|it| it.file.opened());
        if !others.any(|other| other.inode() == inode && !other.is_handle()) {
            common.lock_holders.remove(&inode);
        }
        drop(common);
        holders.iter().filter_map(|holder| holder.opened()).for_each(OpenFile::release_record_locks);
    }
}
