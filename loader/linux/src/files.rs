//! A domain's table of descriptors, and its working directory.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use libc::O_CLOEXEC;
use rustix::fs::{self, OFlags};
use rustix::io::Errno;
use sfi_memory::Grant;
use sfi_module::halt::{Failure, Outcome, refusal};

use crate::closing::{MAX_DESCRIPTORS, OpenFile};
use crate::directories::Directory;
use crate::grants::Grants;
use crate::kernel;
use crate::kernel::{Fd, FileSystem};
use crate::passages::Passage;

/// How many a domain may open if it was granted no file. There may be thousands of such domains.
const MOST_WITH_NO_GRANT: usize = 8;

/// An open file, by where the domain got it.
pub enum File {
    Stream(usize),
    Granted(Arc<OpenFile>),
    Pipe(OpenFile),
    Epoll(OpenFile),
    Temporary(Temporary),
    Opened {
        file: OpenFile,
        path: PathBuf,
        rights: Rights,
    },
    /// A handle on a directory above a grant, for paths to start from.
    Passage(OpenFile, Passage),
    /// What is left of one that the host gave, and has taken back.
    TakenBack,
}

/// An open file in memory, from `tmpfile`.
pub struct Temporary {
    pub file: OpenFile,
    /// The bytes that the file is charged for.
    pub charge: Arc<AtomicU64>,
    /// Where the next write that appends will start.
    pub end: Arc<AtomicU64>,
    /// Stands for `O_APPEND`, with which the kernel would put a write elsewhere than it was charged.
    pub appends: AtomicBool,
}

/// What an open file's grant allows besides reading and writing it.
#[derive(Clone, Copy, PartialEq)]
pub enum Rights {
    Nothing,
    Locking,
    LockingAndChanging,
}

impl Rights {
    pub fn in_grant(directory: &Directory) -> Self {
        match directory.grant {
            _ if directory.is_public => Self::Nothing,
            Grant::ReadOnly => Self::Locking,
            Grant::Writable => Self::LockingAndChanging,
        }
    }

    /// What a domain with these rights to a file is told of its file system.
    pub(crate) fn statfs(self, file: Fd) -> Outcome<FileSystem> {
        let whole = kernel::statfs(file)?;
        Ok(match self {
            Self::Nothing => whole.read_only().without_usage(),
            Self::Locking => whole.read_only(),
            Self::LockingAndChanging => whole,
        })
    }
}

impl File {
    pub fn fd(&self) -> Fd<'_> {
        match self {
            Self::Stream(number) => kernel::stream(*number),
            Self::Granted(file) => file.fd(),
            Self::TakenBack => Fd::TakenBack,
            Self::Pipe(file) | Self::Epoll(file) | Self::Opened { file, .. } | Self::Passage(file, _) => file.fd(),
            Self::Temporary(temporary) => temporary.file.fd(),
        }
    }

    pub(crate) fn stat(&self) -> Outcome<[u8; kernel::STAT_SIZE]> {
        if let Self::Passage(_, passage) = self { Ok(passage.stat()) } else { kernel::stat(self.fd()) }
    }

    /// As `F_GETFL` gives them.
    pub(crate) fn flags(&self) -> Outcome<OFlags> {
        let mut flags = fs::fcntl_getfl(self.fd().get()?)?;
        if let Self::Temporary(temporary) = self {
            flags.set(OFlags::APPEND, temporary.appends.load(Relaxed));
        }
        Ok(flags)
    }

    /// The descriptor, for changes that the kernel allows however the file was opened.
    pub(super) fn changeable(&self) -> Outcome<Fd<'_>> {
        match self {
            Self::Opened { rights: Rights::LockingAndChanging, .. } | Self::Temporary(..) => Ok(self.fd()),
            _ => Err(refusal(Errno::PERM, "the file is not in a writable directory")),
        }
    }

    /// If it is from a grant.
    pub fn opened(&self) -> Option<&OpenFile> {
        if let Self::Opened { file, .. } = self { Some(file) } else { None }
    }

    pub fn lockable(&self) -> Outcome<Fd<'_>> {
        match self {
            Self::Opened { rights: Rights::Nothing, .. } => {
                Err(refusal(Errno::NOLCK, "the file is the system's or the host's"))
            }
            _ => self.unshared(),
        }
    }

    /// The descriptor, for changes to state that the host would otherwise share.
    pub fn unshared(&self) -> Outcome<Fd<'_>> {
        match self {
            Self::Pipe(_) | Self::Epoll(_) | Self::Opened { .. } | Self::Temporary(_) | Self::TakenBack => {
                Ok(self.fd())
            }
            _ => Err(refusal(Errno::PERM, "the host shares this descriptor")),
        }
    }
}

#[derive(Clone)]
pub struct Descriptor {
    pub file: Arc<File>,
    /// Kept only to be read back, as a domain runs no programs.
    pub close_on_exec: bool,
}

#[derive(Default)]
pub struct Table {
    pub places: Vec<Option<Descriptor>>,
    /// Each file that the domain has opened has a share for as long as the host has it open, which a thread
    /// that is waiting on it can make longer than the domain has.
    pub open: Arc<()>,
    most_open: usize,
}

pub fn too_many() -> Failure {
    refusal(Errno::MFILE, "the domain is at its limit of descriptors")
}

pub fn no_such_descriptor() -> Failure {
    refusal(Errno::BADF, "the domain has no such descriptor")
}

impl Table {
    pub fn new(grants: &Grants) -> Self {
        let most_open = if grants.has_files() { MAX_DESCRIPTORS } else { MOST_WITH_NO_GRANT };
        let mut table = Self { most_open, ..Self::default() };
        for number in (0..3).filter(|_| grants.streams) {
            table.set(number, Arc::new(File::Stream(number)), false);
        }
        for (number, file) in &grants.descriptors {
            table.set(*number, Arc::new(File::Granted(file.clone())), false);
        }
        table
    }

    /// For a domain that has been given a file since it started.
    pub fn allow_all(&mut self) {
        self.most_open = MAX_DESCRIPTORS;
    }

    pub fn set(&mut self, number: usize, file: Arc<File>, close_on_exec: bool) -> u64 {
        if number >= self.places.len() {
            self.places.resize(number + 1, None);
        }
        self.places[number] = Some(Descriptor { file, close_on_exec });
        number as u64
    }

    pub fn get(&mut self, number: u64) -> Outcome<&mut Descriptor> {
        let found = self.places.get_mut(number as u32 as usize).and_then(Option::as_mut);
        found.ok_or_else(no_such_descriptor)
    }

    pub fn take(&mut self, number: usize) -> Option<Descriptor> {
        self.places.get_mut(number)?.take()
    }

    pub(super) fn free_number(&self, lowest: usize) -> Outcome<usize> {
        (lowest..MAX_DESCRIPTORS)
            .find(|&number| self.places.get(number).is_none_or(Option::is_none))
            .ok_or_else(too_many)
    }

    pub(super) fn count(&mut self, file: OpenFile) -> Outcome<OpenFile> {
        let has_room = Arc::strong_count(&self.open) <= self.most_open;
        has_room.then(|| file.counted(self.open.clone())).ok_or_else(too_many)
    }

    pub(super) fn add(&mut self, file: File, flags: c_int) -> Outcome {
        Ok(self.set(self.free_number(0)?, Arc::new(file), flags & O_CLOEXEC != 0))
    }
}

/// A directory that relative paths start from. They go by its name, so that they can change grants.
#[derive(Clone)]
pub struct Start {
    /// It has no symbolic link in it.
    pub path: PathBuf,
    /// None for a directory that is made up.
    pub host_path: Option<PathBuf>,
    pub identity: Option<(u64, u64)>,
}

pub fn identity(stat: rustix::io::Result<fs::Stat>) -> Option<(u64, u64)> {
    stat.ok().map(|stat| (stat.st_dev, stat.st_ino))
}

impl Start {
    pub fn at(path: PathBuf, host_path: Option<PathBuf>) -> Self {
        Self { identity: host_path.as_ref().and_then(|path| identity(fs::stat(path))), path, host_path }
    }

    pub fn is_removed(&self) -> bool {
        self.host_path.as_ref().is_some_and(|path| !path.exists())
    }

    /// After a rename, the name may belong to another directory.
    pub fn has_moved(&self) -> bool {
        self.host_path.as_ref().is_some_and(|path| identity(fs::stat(path)) != self.identity)
    }
}
