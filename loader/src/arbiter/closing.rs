//! Closing a domain's files without releasing the host's locks.
//!
//! To close any descriptor of a file, unless it is `O_PATH`, releases every `fcntl` record lock that the process has on
//! that file. So one that the host may have locked is *parked*: it stays open until a later close finds no lock,
//! and meanwhile serves the next domain that opens the file.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use libc::*;
use rustix::fs::{self, FileType, FlockOperation, OFlags, SeekFrom};
use rustix::io::Errno;

use super::directories::Location;
use super::{MAX_DESCRIPTORS, Outcome, kernel, refusal};
use crate::host::registry;
use crate::mutex::locked;

/// The flags of an open file that cannot be changed.
const FIXED_FLAGS: c_int = O_ACCMODE | O_SYNC;

/// A descriptor of the host's that a domain uses.
pub struct OpenFile(Option<Open>);

struct Open {
    file: OwnedFd,
    /// The count of forks when the arbiter opened it. None if the host did, and so may share its offset and locks.
    opened_at: Option<u64>,
    /// Counts it against a domain's limit until it is really closed.
    share: Option<Arc<()>>,
}

struct Parked {
    open: Open,
    identity: (u64, u64),
    fixed_flags: c_int,
}

static ANY_PARKED: AtomicBool = AtomicBool::new(false);

/// The registry's lock keeps forks out, so `body` must not block.
fn with_parked<T>(body: impl FnOnce(&mut Vec<Parked>) -> T) -> T {
    static PARKED: Mutex<Vec<Parked>> = Mutex::new(Vec::new());
    let _watches = registry::lock();
    let mut parked = locked(&PARKED);
    let result = body(&mut parked);
    ANY_PARKED.store(!parked.is_empty(), Relaxed);
    result
}

impl Open {
    fn is_unshared(&self) -> bool {
        self.opened_at == Some(registry::forks())
    }

    /// Or else closes it. Anyone's lock counts, as the kernel reports only one, which may hide the host's.
    fn park_if_locked(self) -> Option<Parked> {
        let stat = kernel::is_locked(self.file.as_fd()).then(|| fs::fstat(&self.file))?.ok()?;
        let fixed_flags = fs::fcntl_getfl(&self.file).ok()?.bits() as c_int & FIXED_FLAGS;
        let parked = Parked { open: self, identity: (stat.st_dev, stat.st_ino), fixed_flags };
        FileType::from_raw_mode(stat.st_mode).is_file().then_some(parked)
    }
}

impl OpenFile {
    pub fn granted(file: OwnedFd) -> Self {
        Self(Some(Open { file, opened_at: None, share: None }))
    }

    pub(super) fn new(file: OwnedFd) -> Self {
        Self(Some(Open { file, opened_at: Some(registry::forks()), share: None }))
    }

    pub(super) fn counted(mut self, share: Arc<()>) -> Self {
        self.0.iter_mut().for_each(|open| open.share = Some(share.clone()));
        self
    }

    pub(super) fn open(location: &Location, flags: c_int, mode: u32) -> Outcome<Self> {
        match Self::unpark(location, flags)? {
            Some(file) => Ok(file),
            None => location.open(flags, mode).map(Self::new),
        }
    }

    /// Does what `open` would, with a parked descriptor.
    fn unpark(location: &Location, flags: c_int) -> Outcome<Option<Self>> {
        let is_new = flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL;
        if !ANY_PARKED.load(Relaxed) || is_new || flags & (O_PATH | O_DIRECTORY) != 0 {
            return Ok(None);
        }
        let Ok(handle) = location.open(O_PATH | flags & O_NOFOLLOW, 0) else { return Ok(None) };
        let identity = fs::fstat(&handle).map(|stat| (stat.st_dev, stat.st_ino))?;
        let found = with_parked(|parked| {
            let is_same_file = |it: &Parked| it.identity == identity;
            let fits = |it: &Parked| is_same_file(it) && it.fixed_flags == flags & FIXED_FLAGS && it.open.is_unshared();
            match parked.iter().position(fits) {
                Some(index) => Ok(Some(Self(Some(parked.swap_remove(index).open)))),
                // One reset after another could otherwise use up the host's descriptors.
                None if parked.len() >= MAX_DESCRIPTORS && parked.iter().any(is_same_file) => {
                    Err(refusal(Errno::NFILE, "too many descriptors are waiting for locks to be released"))
                }
                None => Ok(None),
            }
        });
        let Some(file) = found? else { return Ok(None) };
        let access = match flags & O_ACCMODE {
            O_RDONLY if flags & O_TRUNC == 0 => R_OK,
            O_WRONLY => W_OK,
            _ => R_OK | W_OK,
        };
        kernel::access(handle.as_fd(), access as u64)?;
        fs::fcntl_setfl(&file, OFlags::from_bits_retain((flags & (O_APPEND | O_NONBLOCK)) as u32))?;
        fs::seek(&file, SeekFrom::Start(0))?;
        if flags & O_TRUNC != 0 {
            kernel::truncate(file.as_fd(), 0)?;
        }
        Ok(Some(file))
    }
}

impl AsFd for OpenFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("only `drop` takes it").file.as_fd()
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        let own = self.0.take().and_then(Open::park_if_locked);
        if let Some(Parked { open, .. }) = own.as_ref().filter(|parked| parked.open.is_unshared()) {
            kernel::unlock(open.file.as_fd());
            let _ = fs::flock(&open.file, FlockOperation::Unlock);
        }
        if own.is_some() || ANY_PARKED.load(Relaxed) {
            let earlier = with_parked(std::mem::take).into_iter();
            let mut left: Vec<_> = earlier.filter(|it| kernel::is_locked(it.open.file.as_fd())).chain(own).collect();
            with_parked(|parked| parked.append(&mut left));
        }
    }
}
