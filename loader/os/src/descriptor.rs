//! Descriptors that the loader keeps, which the host may close at any time, as a daemon does when it starts.
//!
//! The number may then come to mean another file, or the same file opened again. So a [`Descriptor`] remembers which
//! open file it is, and gives out its number, or closes it, only while that is still there.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Weak};

use rustix::fs::{self, AtFlags, FileType, MemfdFlags, StatxFlags};
use rustix::io::Errno;

use crate::signals::chain;
use crate::sync::{Mutex, locked};

const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;

/// The C library keeps this signal for itself, so no host asks for it. A file that is never made asynchronous sends none.
const RESERVED_SIGNAL: c_int = 32;

/// In place of the number of one that has been closed.
const CLOSED: RawFd = -1;

/// A token for the latest [`Descriptor`] to have had each number.
static LATEST: Mutex<BTreeMap<RawFd, Arc<()>>> = Mutex::new(BTreeMap::new());

pub struct Descriptor {
    number: RawFd,
    identity: Identity,
    mark: Mark,
    /// Dead once the loader has been given the number again, perhaps for the same file with other rights.
    token: Weak<()>,
}

/// Tells a file from all others that exist. The mount counts, as one may be read-only and another not.
#[derive(Clone, Copy, PartialEq)]
pub struct Identity {
    mount: u64,
    pub device: u64,
    pub inode: u64,
    pub kind: FileType,
}

/// Tells the loader's open file from one that the host has opened on the same file.
#[derive(Clone, Copy, PartialEq)]
enum Mark {
    /// `F_SETSIG` has set [`RESERVED_SIGNAL`]. Only this loader's open files have that, and the token tells those apart,
    /// so the inode need not be asked for.
    Private,
    /// What `F_SETSIG` has set. Asking for `SIGIO` there changes nothing, as that is the default.
    Signal(c_int),
    /// For `O_PATH`, which takes no such setting.
    Flags(c_int),
}

impl Identity {
    pub fn of(file: impl AsFd) -> Result<Self, Errno> {
        // Unlike `fstat`, this makes a network file system neither write back nor ask its server.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        match fs::statx(&file, c"", flags, StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID) {
            Ok(stat) => {
                let device = fs::makedev(stat.stx_dev_major, stat.stx_dev_minor);
                Ok(Self {
                    mount: stat.stx_mnt_id,
                    device,
                    inode: stat.stx_ino,
                    kind: FileType::from_raw_mode(stat.stx_mode.into()),
                })
            }
            Err(_) => fs::fstat(file).map(|stat| Self {
                mount: 0,
                device: stat.st_dev,
                inode: stat.st_ino,
                kind: FileType::from_raw_mode(stat.st_mode),
            }),
        }
    }

    /// Of a directory that exists only in a domain's eyes. No real device has the number zero.
    pub fn made_up(inode: u64) -> Self {
        Self { mount: 0, device: 0, inode, kind: FileType::Directory }
    }

    /// Through any mount.
    pub fn is_same_file(&self, other: &Self) -> bool {
        (self.device, self.inode) == (other.device, other.inode)
    }
}

impl Mark {
    fn put_on(number: RawFd) -> Self {
        match signal_of(number) {
            -1 => Self::Flags(flags_of(number)),
            0 if set_signal(number, libc::SIGIO) => Self::Signal(libc::SIGIO),
            signal => Self::Signal(signal),
        }
    }

    fn put_on_private(number: RawFd) -> Self {
        // Another copy of the loader has its own tokens. Only one in a process has its functions in effect.
        let is_set = chain::sees_changes() && set_signal(number, RESERVED_SIGNAL);
        if is_set { Self::Private } else { Self::put_on(number) }
    }

    fn is_on(self, number: RawFd) -> bool {
        match self {
            Self::Private => signal_of(number) == RESERVED_SIGNAL,
            Self::Signal(signal) => signal_of(number) == signal,
            Self::Flags(flags) => flags_of(number) == flags,
        }
    }
}

fn signal_of(number: RawFd) -> c_int {
    // SAFETY: the command only asks, and takes no argument.
    unsafe { libc::fcntl(number, F_GETSIG) }
}

fn set_signal(number: RawFd, signal: c_int) -> bool {
    // SAFETY: the argument is a number.
    unsafe { libc::fcntl(number, F_SETSIG, signal) == 0 }
}

/// Without those that a domain can change.
fn flags_of(number: RawFd) -> c_int {
    // SAFETY: the command only asks, and takes no argument.
    unsafe { libc::fcntl(number, libc::F_GETFL) & !(libc::O_APPEND | libc::O_NONBLOCK) }
}

impl Descriptor {
    pub fn new(file: OwnedFd) -> Result<Self, Errno> {
        Self::marked(file, Mark::put_on)
    }

    /// For an open file that the host never gets, which is quicker to check.
    pub fn private(file: OwnedFd) -> Result<Self, Errno> {
        Self::marked(file, Mark::put_on_private)
    }

    fn marked(file: OwnedFd, put_mark: fn(RawFd) -> Mark) -> Result<Self, Errno> {
        let file = above_streams(file)?;
        let (identity, token) = (Identity::of(&file)?, Arc::new(()));
        let (number, weak) = (file.into_raw_fd(), Arc::downgrade(&token));
        // The token comes before the mark, so that whoever had the number sees one or the other to be wrong.
        locked(&LATEST).insert(number, token);
        Ok(Self { number, identity, mark: put_mark(number), token: weak })
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// It fails with `EBADF` if the host has closed it. Use the result at once, before any of the host's code runs.
    pub fn get(&self) -> Result<BorrowedFd<'_>, Errno> {
        // SAFETY: the number is only asked about, unless it is still this open file.
        let file = || unsafe { BorrowedFd::borrow_raw(self.number) };
        let is_ours = self.number != CLOSED
            && self.mark.is_on(self.number)
            && (self.mark == Mark::Private || Identity::of(file())?.is_same_file(&self.identity))
            && self.token.strong_count() != 0;
        if is_ours { Ok(file()) } else { Err(Errno::BADF) }
    }

    /// Closes it if it is still there and `may_close` agrees, which must run none of the host's code. Says whether it
    /// is gone. Unlike a drop, it frees no memory.
    pub fn close_if(&mut self, may_close: impl FnOnce(BorrowedFd) -> bool) -> bool {
        match self.get().map(may_close) {
            Ok(false) => return false,
            // SAFETY: it is still ours, and nothing borrows it.
            Ok(true) => unsafe { rustix::io::close(self.number) },
            Err(_) => {}
        }
        self.number = CLOSED;
        true
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.close_if(|_| true);
    }
}

/// A descriptor for a file that can be made or opened again if the host closes it.
#[derive(Default)]
pub struct Renewable(Mutex<Option<Arc<Descriptor>>>);

impl Renewable {
    /// The host may have closed it.
    pub fn last(&self) -> Option<Arc<Descriptor>> {
        locked(&self.0).clone()
    }

    pub fn get_or_open<E>(&self, open: impl FnOnce() -> Result<Descriptor, E>) -> Result<Arc<Descriptor>, E> {
        if let Some(file) = self.last().filter(|file| file.get().is_ok()) {
            return Ok(file);
        }
        let file = Arc::new(open()?);
        let _lost = locked(&self.0).replace(file.clone());
        Ok(file)
    }
}

/// Moves a file off a standard stream that the host has closed, where it would get the host's output
/// and be open to each domain that was granted the streams.
pub fn above_streams(file: OwnedFd) -> Result<OwnedFd, Errno> {
    const FIRST: RawFd = libc::STDERR_FILENO + 1;
    if file.as_raw_fd() >= FIRST { Ok(file) } else { rustix::io::fcntl_dupfd_cloexec(file, FIRST) }
}

/// Fails if a file may not be this large. To try would get the process a `SIGXFSZ`, which ends it.
pub fn check_file_size(size: u64) -> io::Result<()> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: it writes `limit`, or leaves it at zero.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if size <= limit.rlim_cur { Ok(()) } else { Err(Errno::FBIG.into()) }
}

/// A file of zeros in memory, which can be sealed.
pub fn memory_file(name: &str, size: u64) -> io::Result<std::fs::File> {
    check_file_size(size)?;
    let file = above_streams(fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?)?;
    fs::ftruncate(&file, size)?;
    Ok(file.into())
}
