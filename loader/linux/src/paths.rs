//! System calls that name files.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use libc::*;
use rustix::fs::{self, AtFlags, Mode, RenameFlags};
use rustix::io::Errno;
use sfi_core::halt::{Outcome, refusal};
use sfi_memory::Grant;

use crate::closing::OpenFile;
use crate::descriptors::permissions;
use crate::directories::{Entry, Location};
use crate::files::{File, Start, identity};
use crate::links::TreeLock;
use crate::state::Call;
use crate::{kernel, links};

/// A directory's descriptor, and the address of a path from there.
type Named = [u64; 2];

const OPEN_FLAGS: c_int =
    O_ACCMODE | O_APPEND | O_CREAT | O_DIRECTORY | O_EXCL | O_NOFOLLOW | O_NONBLOCK | O_SYNC | O_TMPFILE | O_TRUNC;

impl<'a> Call<'a> {
    /// It starts as the host's, in a domain that has any directory.
    fn working_directory(&mut self) -> Start {
        let first = || {
            let has_grant = !self.grants.directories.is_empty();
            let host = has_grant.then(std::env::current_dir).and_then(Result::ok);
            Start::at(host.unwrap_or_else(|| "/".into()))
        };
        self.common().working_directory.get_or_insert_with(first).clone()
    }

    fn text(&self, address: u64) -> Outcome<PathBuf> {
        match self.memory.read_string(address, PATH_MAX as usize) {
            Ok(text) => Ok(OsStr::from_bytes(text.to_bytes()).into()),
            Err(_) if self.memory.read_vec(address, PATH_MAX as usize).is_ok() => Err(Errno::NAMETOOLONG.into()),
            Err(error) => Err(error.into()),
        }
    }

    fn locate(&mut self, [directory, address]: Named) -> Outcome<Location<'a>> {
        let path = self.text(address)?;
        if path.as_os_str().is_empty() {
            return Err(Errno::NOENT.into());
        }
        self.locate_path(directory, &path)
    }

    fn locate_path(&mut self, directory: u64, path: &Path) -> Outcome<Location<'a>> {
        let start = match directory as c_int {
            _ if path.is_absolute() => None,
            AT_FDCWD => Some(self.working_directory()),
            _ => match &*self.file(directory)? {
                File::Opened { file, path, .. } => {
                    Some(Start { path: path.clone(), identity: identity(fs::fstat(file.fd().get()?)) })
                }
                _ => return Err(refusal(Errno::NOTDIR, "the descriptor is not from a granted directory")),
            },
        };
        // A process may leave a directory that it has removed.
        let is_leaving = |start: &Start| path.starts_with("..") && !start.path.exists();
        if start.as_ref().is_some_and(|start| start.has_moved() && !is_leaving(start)) {
            return Err(refusal(Errno::STALE, "the directory that the path starts from was moved or removed"));
        }
        let mut start = start.map(|start| start.path).unwrap_or_default();
        // The start has no symbolic link in it, so leading `..`s can be taken off it here. That
        // lets a relative path reach a grant that is above or beside it.
        let mut parts = path.components();
        let mut rest = path;
        while let Some(part @ (Component::CurDir | Component::ParentDir)) = parts.next() {
            if part == Component::ParentDir {
                start.pop();
            }
            rest = parts.as_path();
        }
        let mut whole = start.join(rest);
        if path.as_os_str().as_bytes().ends_with(b"/") {
            whole.push("");
        }
        let found = self.grants.directories.iter().filter_map(|granted| granted.locate(&whole));
        (found.min_by_key(|location| (location.depth(), location.directory.grant == Grant::ReadOnly)))
            .ok_or_else(|| refusal(Errno::ACCESS, "the path is in no granted directory"))
    }

    /// A handle on the file itself, with which nothing can be read or written.
    fn handle(location: &Location, flags: u64) -> Outcome<OwnedFd> {
        let follows = flags as c_int & AT_SYMLINK_NOFOLLOW == 0;
        location.open(if follows { O_PATH } else { O_PATH | O_NOFOLLOW }, 0)
    }

    fn creation_mode(&self, mode: u64) -> Mode {
        permissions(mode & !u64::from(self.common().umask))
    }

    pub(crate) fn open(&mut self, directory: u64, path: u64, flags: u64, mode: u64) -> Outcome {
        let (mut location, asked) = (self.locate([directory, path])?, flags as c_int);
        self.common().descriptors.free_number(0)?;
        let flags = match asked & O_PATH {
            0 => asked & OPEN_FLAGS | O_NOCTTY,
            _ => asked & (O_PATH | O_DIRECTORY | O_NOFOLLOW),
        };
        let creates = flags & (O_CREAT | O_TMPFILE & !O_DIRECTORY) != 0;
        if creates || flags & (O_ACCMODE | O_TRUNC) != O_RDONLY {
            location = location.writable()?;
        }
        let file = OpenFile::open(&location, flags, if creates { self.creation_mode(mode).bits() } else { 0 })?;
        let mut path = location.path();
        if file.is_directory() {
            path = path.canonicalize().map_err(|_| Errno::NOENT)?;
        }
        let grant = location.directory.grant;
        let table = &mut self.common().descriptors;
        let file = table.count(file)?;
        table.add(File::Opened { file, path, grant }, asked)
    }

    pub(crate) fn stat(&mut self, directory: u64, path: u64, address: u64, flags: u64) -> Outcome {
        let is_empty = flags as c_int & AT_EMPTY_PATH != 0 && (path == 0 || self.memory.read(path)? == [0]);
        let location = match is_empty {
            true if directory as c_int != AT_FDCWD => return self.fstat(directory, address),
            true => self.locate_path(directory, Path::new("."))?,
            false => self.locate([directory, path])?,
        };
        let stat = kernel::stat((&Self::handle(&location, flags)?).into())?;
        self.memory.write(address, &stat)?;
        Ok(0)
    }

    pub(crate) fn access(&mut self, directory: u64, path: u64, mode: u64, flags: u64) -> Outcome {
        let location = self.locate([directory, path])?;
        kernel::access((&Self::handle(&location, flags)?).into(), mode)?;
        if mode as c_int & W_OK != 0 {
            location.writable()?;
        }
        Ok(0)
    }

    pub(crate) fn readlink(&mut self, directory: u64, path: u64, address: u64, size: u64) -> Outcome {
        let link = Self::handle(&self.locate([directory, path])?, AT_SYMLINK_NOFOLLOW as u64)?;
        self.state.is_unrepeatable = true;
        // With an empty path, what is not a link is "not found".
        let target = fs::readlinkat(link, c"", Vec::new()).map_err(|_| Errno::INVAL)?;
        let length = target.as_bytes().len().min(size as u32 as usize);
        self.memory.write(address, &target.as_bytes()[..length])?;
        Ok(length as u64)
    }

    pub(crate) fn mkdir(&mut self, directory: u64, path: u64, mode: u64) -> Outcome {
        let Entry { parent, name, .. } = self.locate([directory, path])?.entry()?;
        fs::mkdirat(parent, name, self.creation_mode(mode))?;
        Ok(0)
    }

    pub(crate) fn unlink(&mut self, directory: u64, path: u64, flags: u64) -> Outcome {
        let Entry { parent, name, .. } = self.locate([directory, path])?.entry()?;
        fs::unlinkat(parent, name, AtFlags::from_bits_retain(flags as u32))?;
        Ok(0)
    }

    pub(crate) fn rename(&mut self, old: Named, new: Named, flags: u64) -> Outcome {
        let flags = RenameFlags::from_bits_retain(flags as u32);
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL.into());
        }
        let (old, new) = (self.locate(old)?.entry()?, self.locate(new)?.entry()?);
        let lock = TreeLock::new(self.grants)?;
        links::check_move(&old, &new, &lock)?;
        if flags.contains(RenameFlags::EXCHANGE) {
            links::check_move(&new, &old, &lock)?;
        }
        fs::renameat_with(old.parent, old.name, new.parent, new.name, flags)?;
        Ok(0)
    }

    /// The old name must be writable too, or the new one would make it so.
    pub(crate) fn link(&mut self, old: Named, new: Named, flags: u64) -> Outcome {
        if flags as c_int != 0 {
            return Err(refusal(Errno::INVAL, "a link cannot be made through another"));
        }
        let (old, new) = (self.locate(old)?.entry()?, self.locate(new)?.entry()?);
        if old.name.ends_with(b"/") {
            return Err(Errno::PERM.into());
        }
        let lock = TreeLock::new(self.grants)?;
        links::check_move(&old, &new, &lock)?;
        fs::linkat(old.parent, old.name, new.parent, new.name, AtFlags::empty())?;
        Ok(0)
    }

    pub(crate) fn symlink(&mut self, target: u64, directory: u64, path: u64) -> Outcome {
        let (place, target) = (self.locate([directory, path])?.entry()?, self.text(target)?);
        let lock = TreeLock::new(self.grants)?;
        links::check_new(target.as_os_str().as_bytes(), &place, &lock)?;
        fs::symlinkat(target, place.parent, place.name)?;
        Ok(0)
    }

    pub(crate) fn truncate(&mut self, path: u64, length: u64) -> Outcome {
        let location = self.locate([AT_FDCWD as u64, path])?.writable()?;
        kernel::truncate(OpenFile::open(&location, O_WRONLY | O_NOCTTY | O_NONBLOCK, 0)?.fd(), length)
    }

    pub(crate) fn chmod(&mut self, directory: u64, path: u64, mode: u64) -> Outcome {
        // `fchmod` does not take a bare handle.
        let location = self.locate([directory, path])?.writable()?;
        fs::fchmod(OpenFile::open(&location, O_RDONLY | O_NOCTTY | O_NONBLOCK, 0)?.fd().get()?, permissions(mode))?;
        Ok(0)
    }

    pub(crate) fn utimens(&mut self, directory: u64, path: u64, times: u64, flags: u64) -> Outcome {
        let times = (times != 0).then(|| self.words(times)).transpose()?;
        if path == 0 {
            return kernel::set_times(self.file(directory)?.changeable()?, times.as_ref());
        }
        let location = self.locate([directory, path])?.writable()?;
        kernel::set_times((&Self::handle(&location, flags)?).into(), times.as_ref())
    }

    pub(crate) fn getcwd(&mut self, address: u64, size: u64) -> Outcome {
        let text = [self.working_directory().path.as_os_str().as_bytes(), b"\0"].concat();
        if text.len() as u64 > size {
            return Err(Errno::RANGE.into());
        }
        self.memory.write(address, &text)?;
        Ok(text.len() as u64)
    }

    fn enter(&mut self, location: Location) -> Outcome {
        location.open(O_PATH | O_DIRECTORY, 0)?;
        let start = Start::at(location.path().canonicalize().map_err(|_| Errno::NOENT)?);
        self.common().working_directory = Some(start);
        Ok(0)
    }

    pub(crate) fn chdir(&mut self, path: u64) -> Outcome {
        let location = self.locate([AT_FDCWD as u64, path])?;
        self.enter(location)
    }

    pub(crate) fn fchdir(&mut self, directory: u64) -> Outcome {
        let location = self.locate_path(directory, Path::new("."))?;
        self.enter(location)
    }
}
