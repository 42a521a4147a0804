//! Granted directories, and finding a path in them.
//!
//! A path's text only chooses the grant. The kernel resolves the rest beneath that grant's
//! descriptor, so no `..`, symbolic link or race leads out.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags};
use rustix::io::Errno;
use sfi_core::halt::{Failure, Outcome, refusal};
use sfi_memory::Grant;
use sfi_os::descriptor::{Descriptor, Identity, Renewable};

use crate::kernel;
use crate::kernel::Fd;

/// The kernel follows no more in one path.
const MOST_LINKS: usize = 40;

pub struct Directory {
    file: Renewable,
    pub(crate) identity: Identity,
    pub(crate) grant: Grant,
    /// Without symbolic links, and as the host wrote it.
    names: [PathBuf; 2],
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

impl Directory {
    pub fn open(path: &Path, grant: Grant) -> io::Result<Self> {
        let (names, file) = ([path.canonicalize()?, std::path::absolute(path)?], Renewable::default());
        let first = file.get_or_open(|| handle(path))?;
        refuse_procfs(first.get()?).map_err(|_| io::Error::other("procfs cannot be granted"))?;
        if let Err(errno) =
            rustix::fs::openat2(first.get()?, ".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::BENEATH)
        {
            return Err(io::Error::other(format!("a grant needs the system call openat2, which fails: {errno}")));
        }
        Ok(Self { file, identity: first.identity(), grant, names })
    }

    /// If the host has closed the descriptor, the directory must still have its name.
    fn file(&self) -> Outcome<Arc<Descriptor>> {
        self.file.get_or_open(|| {
            let file = handle(&self.names[0]).ok().filter(|file| file.identity().is_same_file(&self.identity));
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

    /// Takes the numbers of the standard streams that the host has closed. A file that landed on one would have to be
    /// moved, and the close that this takes would release the host's locks on it.
    pub(crate) fn fill_closed_streams(&self) -> Outcome<Vec<OwnedFd>> {
        if !kernel::is_any_stream_closed() {
            return Ok(Vec::new());
        }
        let file = self.file()?;
        let copies = (0..3).map(|_| rustix::io::fcntl_dupfd_cloexec(file.get()?, 0));
        Ok(copies.collect::<Result<_, _>>()?)
    }

    /// If the path starts with one of this directory's names, the rest of it.
    pub(crate) fn locate(&self, path: &Path) -> Option<Location<'_>> {
        let rest = self.names.iter().find_map(|name| path.strip_prefix(name).ok())?;
        let mut rest = rest.as_os_str().as_bytes().to_vec();
        let text = path.as_os_str().as_bytes();
        // `strip_prefix` drops these endings, which make a difference to the kernel.
        if rest.is_empty() {
            rest.push(b'.');
        } else if let Some(ending) = [&b"/"[..], b"/."].into_iter().find(|end| text.ends_with(end)) {
            rest.extend(ending);
        }
        Some(Location { directory: self, rest })
    }
}

pub struct Location<'a> {
    pub directory: &'a Directory,
    /// Relative, and not empty.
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
    /// How many names lie between the grant and it.
    pub(crate) fn depth(&self) -> usize {
        let parts = Path::new(OsStr::from_bytes(&self.rest)).components();
        parts.filter(|part| *part != Component::CurDir).count()
    }

    /// The host's name for it.
    pub fn path(&self) -> PathBuf {
        self.directory.names[0].join(OsStr::from_bytes(&self.rest))
    }

    pub(crate) fn writable(self) -> Outcome<Self> {
        match self.directory.grant {
            Grant::Writable => Ok(self),
            Grant::ReadOnly => Err(refusal(Errno::ROFS, "the directory was granted read-only")),
        }
    }

    /// Unless it is `O_PATH`, the result must become an [`OpenFile`](super::OpenFile).
    pub(crate) fn open(&self, flags: i32, mode: u32) -> Outcome<OwnedFd> {
        match self.resolve(flags, mode, libc::RESOLVE_NO_XDEV) {
            Err(Failure::Errno(Errno::XDEV, _)) => {}
            // The grant's own mount is not procfs.
            outcome => return outcome,
        }
        self.avoid_procfs(flags & libc::O_NOFOLLOW == 0)?;
        match self.resolve(flags, mode, 0) {
            Err(Failure::Errno(Errno::XDEV, _)) => {
                Err(refusal(Errno::ACCESS, "the path leads out of the granted directory"))
            }
            outcome => outside_procfs(outcome?),
        }
    }

    fn resolve(&self, flags: i32, mode: u32, resolve: u64) -> Outcome<OwnedFd> {
        let rest = CString::new(self.rest.clone()).map_err(|_| Errno::INVAL)?;
        let (mut attempts, mut root) = (0..16, self.directory.file.last().ok_or(Errno::BADF)?);
        loop {
            match kernel::open_beneath(Fd::Kept(&root), &rest, flags, mode, resolve) {
                // A rename or a mount anywhere, while the kernel was resolving a `..`.
                Err(Failure::Errno(Errno::AGAIN, _)) if attempts.next().is_some() => {}
                Err(Failure::Errno(Errno::BADF, _)) if attempts.next().is_some() => root = self.directory.file()?,
                outcome => return outcome,
            }
        }
    }

    /// Refuses a path that so much as enters procfs, because which names exist there tells the host's
    /// addresses and processes. It stops quietly wherever the kernel's own walk will.
    fn avoid_procfs(&self, follows_last: bool) -> Outcome<()> {
        let names = |path: &[u8]| path.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec).collect::<Vec<_>>();
        let (mut left, mut here, mut depth, mut links) = (names(&self.rest), None::<OwnedFd>, 0usize, 0);
        let root = self.directory.file()?;
        let root = root.get()?;
        while let Some(name) = left.pop() {
            let next_depth = match &name[..] {
                b"" | b"." => continue,
                b".." if depth == 0 => break,
                b".." => depth - 1,
                _ => depth + 1,
            };
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let next = match rustix::fs::openat(here.as_ref().map_or(root, AsFd::as_fd), name, flags, Mode::empty()) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => break,
                next => outside_procfs(next?)?,
            };
            match rustix::fs::readlinkat(&next, c"", Vec::new()) {
                Err(_) => (here, depth) = (Some(next), next_depth),
                Ok(target) if target.as_bytes().starts_with(b"/") || left.is_empty() && !follows_last => break,
                Ok(_) if links == MOST_LINKS => return Err(Errno::LOOP.into()),
                Ok(target) => {
                    left.extend(names(target.as_bytes()));
                    links += 1;
                }
            }
        }
        Ok(())
    }

    /// For calls that change a directory's entries.
    pub(crate) fn entry(self) -> Outcome<Entry<'a>> {
        let mut parent = self.writable()?;
        let is_slash = |byte: &u8| *byte == b'/';
        let end = parent.rest.len() - usize::from(parent.rest.ends_with(b"/"));
        let start = parent.rest[..end].iter().rposition(is_slash).map_or(0, |slash| slash + 1);
        let mut name = parent.rest.split_off(start);
        if name[..end - start] == *b".." {
            // The kernel refuses both alike, and this one does not name what is outside.
            name = b".".into();
        }
        parent.rest.push(b'.');
        Ok(Entry { grant: parent.directory, parent: parent.open(libc::O_PATH | libc::O_DIRECTORY, 0)?, name })
    }
}
