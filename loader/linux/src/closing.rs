//! Closing a domain's files without releasing the host's locks.
//!
//! To close any descriptor of a file, unless it is `O_PATH`, releases every `fcntl` record lock that the process has on
//! that file. So one that the host may have locked is *parked*: it stays open until a later close finds no lock,
//! and meanwhile serves the next domain that opens the file.
//!
//! So that no lock comes between the test and the close, the open file first locks the whole file itself. The kernel
//! drops that lock after the process's. One that cannot write gets only a read lock, which keeps only write locks out.
//! [`close_unless_locking`] deals with the host's read locks.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::*;
use rustix::fs::{self, FlockOperation, Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use sfi_module::Error;
use sfi_module::halt::{Outcome, refusal};
use sfi_os::descriptor::{Descriptor, Identity};
use sfi_os::record_locks::close_unless_locking;
use sfi_os::sync::{Mutex, cancellation, fork, locked};

use crate::directories::{Location, refuse_procfs};
use crate::kernel;
use crate::kernel::Fd;
use crate::passages::open_handle;

pub const MAX_DESCRIPTORS: usize = 256;

/// The flags of an open file that cannot be changed.
const FIXED_FLAGS: c_int = O_ACCMODE | O_SYNC | O_NOFOLLOW | O_PATH;

/// With this many parked, a file that has one gets no new descriptor. With twice as many, no file does. One reset after
/// another could otherwise use up the host's.
const CROWD: usize = MAX_DESCRIPTORS;

/// A descriptor of the host's that a domain uses.
pub struct OpenFile(Option<Open>);

struct Open {
    file: Descriptor,
    fixed_flags: c_int,
    /// The epoch of forks in which a domain got it from the arbiter. None if from the host, which may share its locks.
    opened_at: Option<[u64; 2]>,
    /// The epoch in which the arbiter opened it, which is earlier if it was parked. Any fork since then has copied it.
    created_at: Option<[u64; 2]>,
    /// Counts it against a domain's limit until it is really closed.
    share: Option<Arc<()>>,
    /// Whether the loader made the file itself. The host has no lock on it to lose, and to park it would keep its
    /// memory after the domain had stopped paying for that.
    is_in_memory: bool,
}

struct Parked {
    open: Open,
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
        let Some(file) = with_parked(VecDeque::pop_front) else { return };
        if file.open.file.get().is_ok_and(kernel::is_locked) {
            with_parked(|parked| parked.push_back(file));
        } else {
            file.open.close_or_park();
        }
    }
}

/// Whether anyone has a record lock on the file. If not, `file` has one that keeps out all that it can.
/// Anyone's counts, as the kernel reports only one, which may hide the host's.
fn is_locked_or_take(file: BorrowedFd, access: c_int) -> bool {
    let kind = if access == O_RDONLY { F_RDLCK } else { F_WRLCK };
    let is_locked = match kernel::lock_all_of(file, kind) {
        Ok(()) if kind == F_WRLCK => false,
        Err(Errno::AGAIN | Errno::ACCESS) => true,
        _ => kernel::is_locked(file),
    };
    if is_locked {
        kernel::unlock(file);
    }
    is_locked
}

/// Takes the numbers of the standard streams that the host has closed. A file that landed on one would have to be
/// moved, and the close that this takes would release the host's locks on it.
fn fill_closed_streams() -> Result<Vec<OwnedFd>, Errno> {
    let count = if kernel::is_any_stream_closed() { 3 } else { 0 };
    (0..count).map(|_| open_handle("/".as_ref())).collect()
}

impl Open {
    /// `epoch` is from before the file was opened, so that it shows any fork that may have copied it.
    fn new(file: OwnedFd, flags: c_int, epoch: [u64; 2]) -> Result<Self, Errno> {
        let (file, fixed_flags) = (Descriptor::private(file)?, flags & FIXED_FLAGS);
        Ok(Self {
            file,
            fixed_flags,
            opened_at: Some(epoch),
            created_at: Some(epoch),
            share: None,
            is_in_memory: false,
        })
    }

    fn is_from_this_process(&self) -> bool {
        self.opened_at.is_some_and(|[forks, _]| forks == fork::generation())
    }

    fn close_or_park(mut self) {
        if self.is_in_memory || !self.file.identity().kind.is_file() || self.fixed_flags & O_PATH != 0 {
            return;
        }
        // A child would keep the open file, and so its lock.
        let _forks = fork::postpone();
        let (identity, access) = (self.file.identity(), self.fixed_flags & O_ACCMODE);
        let is_closed = if self.created_at == Some(fork::epoch()) {
            close_unless_locking(identity, || self.file.close_if(|file| !is_locked_or_take(file, access)))
        } else {
            self.close_shared()
        };
        if is_closed {
            return;
        }
        if let Some(file) = self.file.get().ok().filter(|_| self.is_from_this_process()) {
            kernel::unlock(file);
            let _ = fs::flock(file, FlockOperation::Unlock);
        }
        self.park();
    }

    /// The open file outlives this descriptor, so another must hold the lock. Says whether this one is gone.
    fn close_shared(&mut self) -> bool {
        let Ok(file) = self.file.get() else { return true };
        if kernel::is_locked(file) {
            return false;
        }
        let (identity, access) = (self.file.identity(), self.fixed_flags & O_ACCMODE);
        let flags = OFlags::from_bits_retain(access as u32) | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let other = fs::open(format!("/proc/thread-self/fd/{}", file.as_raw_fd()), flags, Mode::empty());
        let Ok(mut other) = other.and_then(|other| Self::new(other, access, fork::epoch())) else {
            return close_unless_locking(identity, || self.file.close_if(|file| !kernel::is_locked(file)));
        };
        let close_first = |other: BorrowedFd| !is_locked_or_take(other, access) && self.file.close_if(|_| true);
        let is_closed = close_unless_locking(identity, || other.file.close_if(close_first));
        if !is_closed {
            other.park();
        }
        is_closed
    }

    fn park(self) {
        with_parked(|parked| {
            let is_unshared = self.opened_at == Some(fork::epoch());
            parked.push_back(Parked { open: self, is_unshared });
        });
    }
}

impl OpenFile {
    pub fn from_host(file: OwnedFd) -> Result<Self, Error> {
        let failed = Error::system("keep a descriptor");
        let fixed_flags = fs::fcntl_getfl(&file).map_err(&failed)?.bits() as c_int & FIXED_FLAGS;
        let file = Descriptor::new(file).map_err(&failed)?;
        let file =
            Self(Some(Open { file, fixed_flags, opened_at: None, created_at: None, share: None, is_in_memory: false }));
        if !file.fd().get().is_ok_and(|file| refuse_procfs(file).is_ok()) {
            return Err(Error::invalid("a descriptor in procfs cannot be granted"));
        }
        Ok(file)
    }

    /// For an end of a pipe, or an `epoll`.
    pub(crate) fn nameless(file: OwnedFd) -> Result<Self, Errno> {
        Ok(Self(Some(Open::new(file, 0, fork::epoch())?)))
    }

    pub(crate) fn in_memory(file: OwnedFd, flags: c_int) -> Result<Self, Errno> {
        Ok(Self(Some(Open { is_in_memory: true, ..Open::new(file, flags, fork::epoch())? })))
    }

    /// For one that was opened with `O_PATH`.
    pub(crate) fn handle(file: OwnedFd) -> Result<Self, Errno> {
        Ok(Self(Some(Open::new(file, O_PATH, fork::epoch())?)))
    }

    fn inner(&self) -> &Open {
        self.0.as_ref().expect("only `drop` takes it")
    }

    fn descriptor(&self) -> &Descriptor {
        &self.inner().file
    }

    pub(crate) fn access(&self) -> c_int {
        self.inner().fixed_flags & O_ACCMODE
    }

    pub(crate) fn is_handle(&self) -> bool {
        self.inner().fixed_flags & O_PATH != 0
    }

    /// With its device.
    pub(crate) fn inode(&self) -> (u64, u64) {
        let identity = self.descriptor().identity();
        (identity.device, identity.inode)
    }

    /// In the child of a fork they are the parent's, and stay.
    pub(crate) fn release_record_locks(&self) {
        if let Some(file) = self.descriptor().get().ok().filter(|_| self.inner().is_from_this_process()) {
            kernel::unlock(file);
        }
    }

    pub(crate) fn is_regular(&self) -> bool {
        self.descriptor().identity().kind.is_file()
    }

    pub fn fd(&self) -> Fd<'_> {
        Fd::Kept(self.descriptor())
    }

    pub(crate) fn is_directory(&self) -> bool {
        self.descriptor().identity().kind.is_dir()
    }

    pub(crate) fn counted(mut self, share: Arc<()>) -> Self {
        self.0.iter_mut().for_each(|open| open.share = Some(share.clone()));
        self
    }

    pub(crate) fn open(location: &Location, flags: c_int, mode: u32) -> Outcome<Self> {
        Self::open_by(flags, |flags| location.open(flags, if flags & O_PATH == 0 { mode } else { 0 }))
    }

    /// For an `open` that gives this same file, with the flags that it is passed.
    pub(crate) fn open_like(&self, flags: c_int, open: impl Fn(c_int) -> Outcome<OwnedFd>) -> Outcome<Self> {
        if self.inner().is_in_memory { Ok(Self::in_memory(open(flags)?, flags)?) } else { Self::open_by(flags, open) }
    }

    pub(crate) fn open_by(flags: c_int, open: impl Fn(c_int) -> Outcome<OwnedFd>) -> Outcome<Self> {
        match Self::unpark(flags, &open)? {
            Some(file) => Ok(file),
            None => {
                let (_streams, epoch) = (fill_closed_streams()?, fork::epoch());
                Ok(Self(Some(Open::new(open(flags)?, flags, epoch)?)))
            }
        }
    }

    /// Does what `open` would, with a parked descriptor.
    fn unpark(flags: c_int, open: impl Fn(c_int) -> Outcome<OwnedFd>) -> Outcome<Option<Self>> {
        if PARKED_COUNT.load(Relaxed) >= CROWD {
            close_unlocked();
        }
        if PARKED_COUNT.load(Relaxed) == 0 || flags & (O_PATH | O_DIRECTORY) != 0 {
            return Ok(None);
        }
        let handle = open(O_PATH | flags & O_NOFOLLOW).ok();
        let identity = handle.as_ref().and_then(|handle| Identity::of(handle).ok());
        // These need a real `open`: one to fail, and one to truncate a file that it cannot then write.
        let can_reuse = flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL && flags & (O_ACCMODE | O_TRUNC) != O_TRUNC;
        let found = with_parked(|parked| {
            let is_same_file = |it: &Parked| Some(it.open.file.identity()) == identity;
            let is_free = |it: &Parked| it.is_unshared && it.open.is_from_this_process() && it.open.file.get().is_ok();
            let fits = |it: &Parked| {
                can_reuse && is_same_file(it) && it.open.fixed_flags == flags & FIXED_FLAGS && is_free(it)
            };
            let found = parked.iter().position(fits).and_then(|index| parked.remove(index));
            if found.is_none() && parked.len() >= if parked.iter().any(is_same_file) { CROWD } else { 2 * CROWD } {
                return Err(refusal(Errno::NFILE, "too many descriptors are waiting for locks to be released"));
            }
            Ok(found.map(|it| Self(Some(Open { opened_at: Some(fork::epoch()), share: None, ..it.open }))))
        });
        let Some((file, handle)) = found?.zip(handle) else { return Ok(None) };
        let access = match flags & O_ACCMODE {
            O_RDONLY => R_OK,
            O_WRONLY => W_OK,
            _ => R_OK | W_OK,
        };
        kernel::access((&handle).into(), access as u64)?;
        fs::fcntl_setfl(file.fd().get()?, OFlags::from_bits_retain((flags & (O_APPEND | O_NONBLOCK)) as u32))?;
        fs::seek(file.fd().get()?, SeekFrom::Start(0))?;
        if flags & O_TRUNC != 0 {
            kernel::truncate(file.fd(), 0)?;
        }
        Ok(Some(file))
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        let _cancellation = cancellation::postpone();
        self.0.take().into_iter().for_each(Open::close_or_park);
        close_unlocked();
    }
}
