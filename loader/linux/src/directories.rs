//! Granted directories and files, and opening what is in them.
//!
//! The kernel finds each name beneath the grant's descriptor and follows no symbolic link, so no race leads out.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC};
use rustix::io::Errno;
use sfi_memory::Grant;
use sfi_module::halt::{Failure, Outcome, refusal};
use sfi_os::descriptor::{Descriptor, Identity, Renewable};

use crate::beneath::{self, Mounts};
use crate::kernel::Fd;
use crate::passages::{self, Passage};

pub struct Directory {
    file: Renewable,
    pub(crate) identity: Identity,
    pub(crate) grant: Grant,
    /// The host's name for what is granted, without symbolic links.
    pub(crate) source: PathBuf,
    /// The domain's, which is the same unless the host has chosen another.
    pub(crate) name: PathBuf,
    /// Whether that is one entry of this directory, which can be read or written but not moved.
    pub(crate) is_one_file: bool,
    /// Whether it is the system's, so that only what every user may read is granted, and nothing can be changed or locked.
    pub(crate) is_public: bool,
    /// The way to the source by the path that the host gave, and what is granted too if that exists.
    pub(crate) passages: Vec<Passage>,
}

/// procfs has the host's memory, among much else.
pub fn refuse_procfs(file: impl AsFd) -> Result<(), Errno> {
    match rustix::fs::fstatfs(file)?.f_type {
        PROC_SUPER_MAGIC => Err(Errno::ACCESS),
        _ => Ok(()),
    }
}

fn outside_procfs(file: OwnedFd) -> Outcome<OwnedFd> {
    refuse_procfs(&file).map_err(|errno| refusal(errno, "no grant reaches procfs"))?;
    Ok(file)
}

/// `O_NOFOLLOW` has no effect on `.`, but tells this handle from any that the host is likely to have.
fn handle(directory: &Path) -> Result<Descriptor, Errno> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Descriptor::new(rustix::fs::open(directory.join("."), flags, Mode::empty())?)
}

fn root_of(name: &Path, is_one_file: bool) -> &Path {
    name.parent().filter(|_| is_one_file).unwrap_or(name)
}

impl Directory {
    pub fn open(path: &Path, grant: Grant) -> io::Result<Self> {
        let (name, passages) = passages::trace(&std::path::absolute(path)?)?;
        Self::new(name, false, passages, grant)
    }

    /// A writable file need not exist yet.
    pub fn open_for_file(path: &Path, grant: Grant) -> io::Result<Self> {
        let (name, passages) = passages::trace(&std::path::absolute(path)?)?;
        match passages.iter().find(|passage| passage.path == name) {
            Some(file) if file.identity.kind.is_dir() => Err(Errno::ISDIR.into()),
            None if grant == Grant::ReadOnly => Err(Errno::NOENT.into()),
            _ => Self::new(name, true, passages, grant),
        }
    }

    /// For a directory or a file.
    pub fn open_public(path: &Path, grant: Grant) -> io::Result<Self> {
        let open = if path.metadata()?.is_dir() { Self::open } else { Self::open_for_file };
        Ok(Self { is_public: true, ..open(path, grant)? })
    }

    fn new(name: PathBuf, is_one_file: bool, passages: Vec<Passage>, grant: Grant) -> io::Result<Self> {
        let file = Renewable::default();
        let first = file.get_or_open(|| handle(root_of(&name, is_one_file)))?;
        refuse_procfs(first.get()?).map_err(|_| io::Error::other("procfs cannot be granted"))?;
        let (identity, source) = (first.identity(), name.clone());
        Ok(Self { file, identity, grant, source, name, is_one_file, is_public: false, passages })
    }

    pub(crate) fn named(self, name: PathBuf) -> Self {
        Self { name, ..self }
    }

    pub(crate) fn has_other_name(&self) -> bool {
        self.name != self.source
    }

    fn root(&self) -> &Path {
        root_of(&self.source, self.is_one_file)
    }

    /// Whether the domain can add, move and remove entries.
    pub(crate) fn is_writable_tree(&self) -> bool {
        self.grant == Grant::Writable && !self.is_one_file
    }

    /// If the host has closed the descriptor, the directory must still have its name.
    fn file(&self) -> Outcome<Arc<Descriptor>> {
        self.file.get_or_open(|| {
            let file = handle(self.root()).ok().filter(|file| file.identity().is_same_file(&self.identity));
            file.ok_or_else(|| {
                refusal(Errno::STALE, "the host has closed the grant, and its name no longer leads to it")
            })
        })
    }

    /// A new open file of its own, for reading.
    pub(crate) fn reopen(&self) -> Outcome<Descriptor> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Descriptor::new(rustix::fs::openat(self.file()?.get()?, ".", flags, Mode::empty())?)?)
    }

    /// For a path with no `..`.
    pub(crate) fn locate(&self, path: &Path) -> Option<Location<'_>> {
        let rest = match self.is_one_file {
            true => self.source.file_name().filter(|_| path == self.name)?,
            false => path.strip_prefix(&self.name).ok()?.as_os_str(),
        };
        let mut rest = rest.as_bytes().to_vec();
        rest.extend(if rest.is_empty() { "." } else { passages::ending(path) }.bytes());
        Some(Location { directory: self, rest })
    }
}

pub struct Location<'a> {
    pub directory: &'a Directory,
    /// Relative and not empty, with no `..`.
    pub rest: Vec<u8>,
}

/// A name in a directory of a writable grant.
pub struct Entry<'a> {
    pub grant: &'a Directory,
    pub parent: OwnedFd,
    /// It may end with one slash. Of the calls that change entries, only `linkat` then follows a symbolic link.
    pub name: Vec<u8>,
}

impl<'a> Location<'a> {
    /// The domain's name for it.
    pub fn path(&self) -> PathBuf {
        let name = &self.directory.name;
        if self.directory.is_one_file {
            name.clone()
        } else {
            name.join(OsStr::from_bytes(&self.rest)).components().collect()
        }
    }

    pub fn host_path(&self) -> PathBuf {
        self.directory.root().join(OsStr::from_bytes(&self.rest)).components().collect()
    }

    /// For changes to a file's mode or times.
    pub(crate) fn changeable(self) -> Outcome<Self> {
        if self.directory.is_public { Err(refusal(Errno::PERM, "the file is the system's")) } else { self.writable() }
    }

    pub(crate) fn writable(self) -> Outcome<Self> {
        match self.directory.grant {
            Grant::Writable => Ok(self),
            Grant::ReadOnly => Err(refusal(Errno::ROFS, "the directory was granted read-only")),
        }
    }

    /// Unless it is `O_PATH`, the result must become an [`OpenFile`](super::OpenFile).
    pub(crate) fn open(&self, flags: i32, mode: u32) -> Outcome<OwnedFd> {
        match self.resolve(flags, mode, Mounts::Same) {
            Err(Failure::Errno(Errno::XDEV, _)) => {}
            // The grant's own mount is not procfs.
            outcome => return outcome,
        }
        self.avoid_procfs()?;
        outside_procfs(self.resolve(flags, mode, Mounts::Any)?)
    }

    fn resolve(&self, flags: i32, mode: u32, mounts: Mounts) -> Outcome<OwnedFd> {
        let (mut attempts, mut root) = (0..16, self.directory.file.last().ok_or(Errno::BADF)?);
        loop {
            match beneath::open(Fd::Kept(&root), &self.rest, flags, mode, mounts) {
                Err(Failure::Errno(Errno::BADF, _)) if attempts.next().is_some() => root = self.directory.file()?,
                outcome => return outcome,
            }
        }
    }

    /// Refuses a path that so much as enters procfs, because which names exist there tells the host's
    /// addresses and processes. It stops quietly wherever the kernel's own walk will.
    fn avoid_procfs(&self) -> Outcome<()> {
        let (root, mut here) = (self.directory.file()?, None::<OwnedFd>);
        let root = root.get()?;
        for name in Path::new(OsStr::from_bytes(&self.rest)) {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            here = match rustix::fs::openat(here.as_ref().map_or(root, AsFd::as_fd), name, flags, Mode::empty()) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => break,
                next => Some(outside_procfs(next?)?),
            };
        }
        Ok(())
    }

    /// For calls that change a directory's entries.
    pub(crate) fn entry(self) -> Outcome<Entry<'a>> {
        let mut parent = self.writable()?;
        if parent.directory.is_one_file {
            return Err(refusal(Errno::ACCESS, "the file was granted, but not its directory"));
        }
        let is_slash = |byte: &u8| *byte == b'/';
        let end = parent.rest.len() - usize::from(parent.rest.ends_with(b"/"));
        let start = parent.rest[..end].iter().rposition(is_slash).map_or(0, |slash| slash + 1);
        let name = parent.rest.split_off(start);
        parent.rest.push(b'.');
        Ok(Entry { grant: parent.directory, parent: parent.open(libc::O_PATH | libc::O_DIRECTORY, 0)?, name })
    }
}
