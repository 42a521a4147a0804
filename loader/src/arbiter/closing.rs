//! Closing a domain's files without releasing the host's locks.
//!
//! To close any descriptor of a file, unless it is `O_PATH`, releases every `fcntl` record lock that the process has on
//! that file. So one that the host may have locked is *parked*: it stays open until a later close finds no lock,
//! and meanwhile serves the next domain that opens the file.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libc::*;
use rustix::fs::{self, AtFlags, FileType, FlockOperation, OFlags, SeekFrom, StatxFlags};
use rustix::io::Errno;

use super::directories::Location;
use super::{MAX_DESCRIPTORS, Outcome, kernel, refusal};
use crate::sync::{Mutex, fork, locked};

/// The flags of an open file that cannot be changed.
const FIXED_FLAGS: c_int = O_ACCMODE | O_SYNC | O_NOFOLLOW;

/// With this many parked, a file that has one gets no new descriptor. With twice as many, no file does. One reset after
/// another could otherwise use up the host's.
const CROWD: usize = MAX_DESCRIPTORS;

/// A descriptor of the host's that a domain uses.
pub struct OpenFile(Option<Open>);

struct Open {
    file: OwnedFd,
    /// The epoch of forks in which a domain got it from the arbiter. None if from the host, which may share its locks.
    opened_at: Option<[u64; 2]>,
    /// Counts it against a domain's limit until it is really closed.
    share: Option<Arc<()>>,
}

struct Parked {
    open: Open,
    identity: [u64; 4],
    fixed_flags: c_int,
    /// False if the host has it too, or the domain's copy in a child does.
    is_unshared: bool,
}

static PARKED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Forks wait for `body`, so it must not block.
fn with_parked<T>(body: impl FnOnce(&mut VecDeque<Parked>) -> T) -> T {
    static PARKED: Mutex<VecDeque<Parked>> = Mutex::new(VecDeque::new());
    let mut parked = locked(&PARKED);
    let result = body(&mut parked);
    PARKED_COUNT.store(parked.len(), Relaxed);
    result
}

/// It takes them out one at a time, so that other threads still count the rest.
fn close_unlocked() {
    for _ in 0..PARKED_COUNT.load(Relaxed) {
        if let Some(file) = with_parked(VecDeque::pop_front).filter(|it| kernel::is_locked(it.open.file.as_fd())) {
            with_parked(|parked| parked.push_back(file));
        }
    }
}

/// None unless it is a regular file. The mount counts, as one may be read-only and another not.
fn identity(file: impl AsFd) -> Option<[u64; 4]> {
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
    let stat = fs::statx(file, c"", AtFlags::EMPTY_PATH, wanted).ok()?;
    let identity = [stat.stx_mnt_id, stat.stx_dev_major.into(), stat.stx_dev_minor.into(), stat.stx_ino];
    FileType::from_raw_mode(stat.stx_mode.into()).is_file().then_some(identity)
}

impl Open {
    fn is_from_this_process(&self) -> bool {
        self.opened_at.is_some_and(|[forks, _]| forks == fork::generation())
    }

    /// Or else closes it. Anyone's lock counts, as the kernel reports only one, which may hide the host's.
    fn park_if_locked(self) -> Option<()> {
        let identity = kernel::is_locked(self.file.as_fd()).then(|| identity(&self.file))??;
        let fixed_flags = fs::fcntl_getfl(&self.file).ok()?.bits() as c_int & FIXED_FLAGS;
        if self.is_from_this_process() {
            kernel::unlock(self.file.as_fd());
            let _ = fs::flock(&self.file, FlockOperation::Unlock);
        }
        with_parked(|parked| {
            let is_unshared = self.opened_at == Some(fork::epoch());
            parked.push_back(Parked { open: self, identity, fixed_flags, is_unshared });
        });
        Some(())
    }
}

impl OpenFile {
    pub fn granted(file: OwnedFd) -> Self {
        Self(Some(Open { file, opened_at: None, share: None }))
    }

    pub(super) fn new(file: OwnedFd) -> Self {
        Self(Some(Open { file, opened_at: Some(fork::epoch()), share: None }))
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
        if PARKED_COUNT.load(Relaxed) >= CROWD {
            close_unlocked();
        }
        if PARKED_COUNT.load(Relaxed) == 0 || flags & (O_PATH | O_DIRECTORY) != 0 {
            return Ok(None);
        }
        let handle = location.open(O_PATH | flags & O_NOFOLLOW, 0).ok();
        let identity = handle.as_ref().and_then(identity);
        // These need a real `open`: one to fail, and one to truncate a file that it cannot then write.
        let can_reuse = flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL && flags & (O_ACCMODE | O_TRUNC) != O_TRUNC;
        let found = with_parked(|parked| {
            let is_same_file = |it: &Parked| Some(it.identity) == identity;
            let is_free = |it: &Parked| it.is_unshared && it.open.is_from_this_process();
            let fits =
                |it: &Parked| can_reuse && is_same_file(it) && it.fixed_flags == flags & FIXED_FLAGS && is_free(it);
            let found = parked.iter().position(fits).and_then(|index| parked.remove(index));
            if found.is_none() && parked.len() >= if parked.iter().any(is_same_file) { CROWD } else { 2 * CROWD } {
                return Err(refusal(Errno::NFILE, "too many descriptors are waiting for locks to be released"));
            }
            Ok(found.map(|it| Self::new(it.open.file)))
        });
        let Some((file, handle)) = found?.zip(handle) else { return Ok(None) };
        let access = match flags & O_ACCMODE {
            O_RDONLY => R_OK,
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
        self.0.take().and_then(Open::park_if_locked);
        close_unlocked();
    }
}
