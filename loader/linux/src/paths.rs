//! System calls that name files.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use libc::*;
use rustix::fs::{self, AtFlags, Mode, RenameFlags};
use rustix::io::Errno;
use sfi_module::halt::{Failure, Outcome, refusal};
use sfi_os::descriptor::Identity;

use crate::beneath::{self, Mounts};
use crate::closing::OpenFile;
use crate::directories::{Entry, Location};
use crate::files::{File, Rights, Start, identity};
use crate::given::Given;
use crate::links::TreeLock;
use crate::modes::{self, permissions};
use crate::namespace::{LastLink, Place, at_face_value, host_path, resolve, with_remedy};
use crate::passages::{Passage, ending, open_handle};
use crate::state::Call;
use crate::{aliases, kernel, links};

/// A directory's descriptor, and the address of a path from there.
type Named = [u64; 2];

const OPEN_FLAGS: c_int =
    O_ACCMODE | O_APPEND | O_CREAT | O_DIRECTORY | O_EXCL | O_NOFOLLOW | O_NONBLOCK | O_SYNC | O_TMPFILE | O_TRUNC;

fn check_flags(flags: u64, known: c_int) -> Outcome<()> {
    if flags as c_int & !known == 0 { Ok(()) } else { Err(Errno::INVAL.into()) }
}

fn last_link(flags: u64) -> LastLink {
    if flags as c_int & AT_SYMLINK_NOFOLLOW == 0 { LastLink::Follow } else { LastLink::Keep }
}

/// A handle on the file itself, with which nothing can be read or written.
fn handle(location: &Location, last: LastLink) -> Outcome<OwnedFd> {
    location.open(if last == LastLink::Follow { O_PATH } else { O_PATH | O_NOFOLLOW }, 0)
}

fn stat_of(place: Place, last: LastLink) -> Outcome<[u8; kernel::STAT_SIZE]> {
    match place {
        Place::Granted(location) => kernel::stat((&handle(&location, last)?).into()),
        Place::Passage(passage) => Ok(passage.stat()),
        Place::Given(given) => kernel::stat(given.file.fd()),
    }
}

fn start_from(directory: &OpenFile, path: &Path, host_path: Option<PathBuf>) -> Outcome<Start> {
    Ok(Start { path: path.into(), host_path, identity: identity(fs::fstat(directory.fd().get()?)) })
}

/// Opens a file that may be new, and if so gives it this very mode.
fn create_exactly(location: &Location, flags: c_int, mode: Mode) -> Outcome<OpenFile> {
    let exclusive = if flags & O_CREAT == 0 { flags } else { flags | O_EXCL };
    match OpenFile::open(location, exclusive, mode.bits()) {
        Ok(file) => {
            modes::undo_host_umask(file.fd().get()?, mode);
            Ok(file)
        }
        Err(Failure::Errno(Errno::EXIST, _)) if exclusive != flags => OpenFile::open(location, flags, mode.bits()),
        failure => failure,
    }
}

impl<'a> Call<'a> {
    /// It starts as the host's, in a domain that has any of the host's own files under the host's name.
    fn working_directory(&mut self) -> Start {
        let first = || {
            let has_grant = self.grants.directories.iter().any(|it| !it.is_public && !it.has_other_name());
            let host = has_grant.then(std::env::current_dir).and_then(Result::ok);
            let path = host.unwrap_or_else(|| "/".into());
            Start::at(path.clone(), host_path(self.grants, &path))
        };
        // Finding it may run the host's poll function, so the lock is not held meanwhile.
        let known = self.common().working_directory.clone();
        let start = known.unwrap_or_else(first);
        self.common().working_directory.get_or_insert(start).clone()
    }

    fn text(&self, address: u64) -> Outcome<PathBuf> {
        match self.memory.read_string(address, PATH_MAX as usize) {
            Ok(text) => Ok(OsStr::from_bytes(text.to_bytes()).into()),
            Err(_) if self.memory.read_vec(address, PATH_MAX as usize).is_ok() => Err(Errno::NAMETOOLONG.into()),
            Err(error) => Err(error.into()),
        }
    }

    fn path_at(&mut self, [directory, address]: Named) -> Outcome<PathBuf> {
        let path = self.text(address)?;
        if path.as_os_str().is_empty() {
            return Err(Errno::NOENT.into());
        }
        self.absolute(directory, &path)
    }

    fn absolute(&mut self, directory: u64, path: &Path) -> Outcome<PathBuf> {
        let start = match directory as c_int {
            _ if path.is_absolute() => None,
            AT_FDCWD => Some(self.working_directory()),
            _ => match &*self.file(directory)? {
                File::Opened { file, path, .. } if file.is_directory() => {
                    Some(start_from(file, path, host_path(self.grants, path))?)
                }
                File::Opened { .. } => return Err(Errno::NOTDIR.into()),
                File::Passage(file, passage) => {
                    Some(start_from(file, &passage.path, passage.host_path().map(Into::into))?)
                }
                _ => return Err(refusal(Errno::NOTDIR, "the descriptor is not from a granted directory")),
            },
        };
        // A process may leave a directory that it has removed.
        let is_leaving = |start: &Start| path.starts_with("..") && start.is_removed();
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
        let mut whole = start.join(rest).into_os_string();
        whole.push(if rest.as_os_str().is_empty() { "/." } else { ending(path) });
        Ok(whole.into())
    }

    /// Runs `act` on where a path leads. It runs again if the path turns out to have a symbolic link in it, or may have
    /// one to a writable grant. So it must change nothing before it fails with `ELOOP` or `EROFS`.
    fn at<T>(&self, path: &Path, last: LastLink, act: impl Fn(Place<'a>) -> Outcome<T>) -> Outcome<T> {
        let (given, above_given) = {
            let list = &self.common().given;
            (list.named(path), list.passage(path))
        };
        if let Some(given) = given {
            return if ending(path).is_empty() { act(Place::Given(given)) } else { Err(Errno::NOTDIR.into()) };
        }
        let outcome = match at_face_value(self.grants, path).map(|location| act(Place::Granted(location))) {
            None | Some(Err(Failure::Errno(Errno::LOOP | Errno::ROFS, _))) => {
                resolve(self.grants, path, last).and_then(&act)
            }
            Some(outcome) => outcome,
        };
        match (outcome, above_given) {
            (Err(Failure::Errno(Errno::ACCESS | Errno::NOENT, _)), Some(passage)) => act(Place::Passage(passage)),
            (outcome, _) => outcome.map_err(|failure| with_remedy(failure, self.grants, path)),
        }
    }

    fn entry(&mut self, named: Named) -> Outcome<Entry<'a>> {
        let path = self.path_at(named)?;
        self.entry_at(&path)
    }

    fn entry_at(&self, path: &Path) -> Outcome<Entry<'a>> {
        self.at(path, LastLink::KeepAlways, |place| {
            let location = place.granted()?;
            if self.is_protected(&location) {
                return Err(refusal(Errno::BUSY, "it is a read-only grant, or on the way to one"));
            }
            location.entry()
        })
    }

    fn is_protected(&self, location: &Location) -> bool {
        let (protected, path) = (&self.grants.protected, location.host_path());
        let by_another_name = || {
            let identity = handle(location, LastLink::Keep).ok().and_then(|handle| Identity::of(handle).ok());
            identity.is_some_and(|identity| self.grants.protected_as(identity).is_some())
        };
        !protected.is_empty() && (protected.iter().any(|it| it.path == path) || by_another_name())
    }

    pub(crate) fn umask(&mut self, mask: u64) -> Outcome {
        let previous = self.common().umask.replace(mask as u32 & 0o777);
        Ok(previous.unwrap_or_else(modes::host_umask).into())
    }

    /// Also says whether the domain has a umask of its own.
    fn creation_mode(&self, mode: u64) -> (Mode, bool) {
        let umask = self.common().umask;
        (permissions(mode & !u64::from(umask.unwrap_or(0))), umask.is_some())
    }

    pub(crate) fn open(&mut self, directory: u64, path: u64, flags: u64, mode: u64) -> Outcome {
        let (path, asked) = (self.path_at([directory, path])?, flags as c_int);
        self.common().descriptors.free_number(0)?;
        let mut outcome = self.open_path(&path, asked, mode);
        if asked & (O_PATH | O_NOFOLLOW) == 0 {
            outcome = self.or_by_alias(outcome, &path, |call, file| call.open_alias(file, &path, asked));
        }
        let number = outcome?;
        if asked & O_TRUNC != 0
            && let Ok(file) = self.file(number)
        {
            self.follow_truncation(file.fd(), 0)?;
        }
        Ok(number)
    }

    /// A file that has a name in the domain is opened by it, so that its grant's rules apply.
    fn open_alias(&mut self, file: Arc<File>, alias: &Path, asked: c_int) -> Outcome {
        if asked & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL {
            return Err(Errno::EXIST.into());
        }
        let given = match &*file {
            // The host may have taken it back just now.
            File::Granted(file) if !self.grants.descriptors.iter().any(|it| Arc::ptr_eq(&it.1, file)) => {
                Some(self.common().given.with_file(file).ok_or(Errno::NOENT)?)
            }
            _ => None,
        };
        let path = match (&*file, &given) {
            (File::Opened { path, .. }, _) => path,
            (File::Passage(_, passage), _) => &passage.path,
            (_, Some(given)) => &given.name,
            _ => return self.open_unnamed(file, alias, asked),
        };
        // The device and the inode come first.
        match (self.at(path, LastLink::Keep, |place| stat_of(place, LastLink::Keep)), file.stat()?) {
            (Ok(now), first) if now[..16] == first[..16] => self.open_path(path, asked & !O_CREAT, 0),
            (Err(Failure::Halt(halt)), _) => Err(halt.into()),
            _ => Err(refusal(Errno::STALE, "the descriptor's file no longer has its name, so cannot be opened again")),
        }
    }

    fn open_path(&mut self, path: &Path, asked: c_int, mode: u64) -> Outcome {
        let flags = match asked & O_PATH {
            0 => asked & OPEN_FLAGS | O_NOCTTY,
            _ => asked & (O_PATH | O_DIRECTORY | O_NOFOLLOW),
        };
        let creates = flags & (O_CREAT | O_TMPFILE & !O_DIRECTORY) != 0;
        let writes = creates || flags & (O_ACCMODE | O_TRUNC) != O_RDONLY;
        let last = match flags & (O_CREAT | O_EXCL) {
            creation if creation == O_CREAT | O_EXCL || creation == O_CREAT && ending(path) == "/" => {
                LastLink::KeepAlways
            }
            _ if flags & O_NOFOLLOW != 0 => LastLink::Keep,
            _ => LastLink::Follow,
        };
        let (mode, is_exact) = if creates { self.creation_mode(mode) } else { (Mode::empty(), false) };
        let count = |file| self.common().descriptors.count(file);
        let add = |file| self.common().descriptors.add(file, asked);
        let outcome = self.at(path, last, |place| match place {
            Place::Given(given) => self.open_given(&given, flags, asked & O_CLOEXEC != 0),
            Place::Passage(passage) if flags & O_PATH != 0 && passage.identity.kind.is_dir() => {
                let handle = open_handle(passage.host_path().unwrap_or("/".as_ref()))?;
                add(File::Passage(count(OpenFile::handle(handle)?)?, passage))
            }
            place => {
                let location = if writes { place.granted()?.writable()? } else { place.granted()? };
                let file = count(if is_exact {
                    create_exactly(&location, flags, mode)?
                } else {
                    OpenFile::open(&location, flags, mode.bits())?
                })?;
                add(File::Opened { file, path: location.path(), rights: Rights::in_grant(location.directory) })
            }
        });
        let is_tmpfile = asked & (O_TMPFILE | O_ACCMODE | O_PATH) == O_TMPFILE | O_RDWR && path == Path::new("/tmp");
        match outcome {
            Err(Failure::Errno(Errno::ACCESS | Errno::ROFS | Errno::NOENT, _)) if is_tmpfile => {
                self.open_temporary(asked, mode)
            }
            outcome => outcome,
        }
    }

    fn open_given(&self, given: &Arc<Given>, flags: c_int, close_on_exec: bool) -> Outcome {
        let file = Arc::new(match given.open(flags)? {
            Some(file) => {
                let file = self.common().descriptors.count(file)?;
                File::Opened { file, path: given.name.clone(), rights: Rights::Locking }
            }
            None => File::Granted(given.file.clone()),
        });
        let mut common = self.common();
        common.given.note_open(given, &file)?;
        let number = common.descriptors.free_number(0)?;
        Ok(common.descriptors.set(number, file.clone(), close_on_exec))
    }

    pub(crate) fn stat(&mut self, directory: u64, path: u64, address: u64, flags: u64) -> Outcome {
        let is_empty = flags as c_int & AT_EMPTY_PATH != 0 && (path == 0 || self.memory.read(path)? == [0]);
        let path = match is_empty {
            true if directory as c_int != AT_FDCWD => return self.fstat(directory, address),
            true => self.absolute(directory, Path::new("."))?,
            false => {
                check_flags(flags, AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT | AT_EMPTY_PATH | AT_STATX_SYNC_TYPE)?;
                self.path_at([directory, path])?
            }
        };
        let mut stat = self.at(&path, last_link(flags), |place| stat_of(place, last_link(flags)));
        if last_link(flags) == LastLink::Follow {
            stat = self.or_by_alias(stat, &path, |_, file| file.stat());
        }
        self.memory.write(address, &stat?)?;
        Ok(0)
    }

    pub(crate) fn access(&mut self, directory: u64, path: u64, mode: u64, flags: u64) -> Outcome {
        check_flags(mode, R_OK | W_OK | X_OK)?;
        check_flags(flags, AT_EACCESS | AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)?;
        let path = self.path_at([directory, path])?;
        let check_each = |check: &dyn Fn(c_int) -> Outcome<()>| {
            let mut wanted = [(R_OK, O_RDONLY), (W_OK, O_WRONLY)].into_iter().filter(|it| mode as c_int & it.0 != 0);
            wanted.try_for_each(|(_, access)| check(access))?;
            if mode as c_int & X_OK == 0 { Ok(0) } else { Err(Errno::ACCESS.into()) }
        };
        let outcome = self.at(&path, last_link(flags), |place| {
            if matches!(place, Place::Passage(_)) && mode as c_int & !X_OK == 0 {
                return Ok(0);
            }
            if let Place::Given(given) = &place {
                return check_each(&|access| given.check_access(access));
            }
            let location = place.granted()?;
            kernel::access((&handle(&location, last_link(flags))?).into(), mode)?;
            if mode as c_int & W_OK != 0 {
                location.writable()?;
            }
            Ok(0)
        });
        self.or_by_alias(outcome, &path, |_, file| check_each(&|access| aliases::check_access(&file, access).map(drop)))
    }

    pub(crate) fn readlink(&mut self, directory: u64, path: u64, address: u64, size: u64) -> Outcome {
        if size as c_int <= 0 {
            return Err(Errno::INVAL.into());
        }
        let path = self.path_at([directory, path])?;
        let target = self.at(&path, LastLink::Keep, |place| match place {
            Place::Granted(location) => Ok(Passage::of(location.path(), &handle(&location, LastLink::Keep)?)?.target),
            Place::Passage(passage) => Ok(passage.target),
            Place::Given(_) => Ok(None),
        })?;
        self.state.is_unrepeatable = true;
        let target = target.ok_or(Errno::INVAL)?.into_os_string();
        let length = target.len().min(size as u32 as usize);
        self.memory.write(address, &target.as_bytes()[..length])?;
        Ok(length as u64)
    }

    pub(crate) fn mkdir(&mut self, directory: u64, path: u64, mode: u64) -> Outcome {
        let path = self.path_at([directory, path])?;
        let exists = || self.at(&path, LastLink::Keep, |place| stat_of(place, LastLink::Keep)).is_ok();
        let Entry { parent, name, .. } = match self.entry_at(&path) {
            // As in the kernel, this error comes first. `mkdir -p` relies on it.
            Err(Failure::Errno(..)) if exists() => return Err(Errno::EXIST.into()),
            entry => entry?,
        };
        let (mode, is_exact) = self.creation_mode(mode);
        fs::mkdirat(&parent, &name[..], mode)?;
        if is_exact && let Ok(made) = beneath::open((&parent).into(), &name, O_PATH | O_DIRECTORY, 0, Mounts::Same) {
            modes::undo_host_umask(made.as_fd(), mode);
        }
        Ok(0)
    }

    pub(crate) fn unlink(&mut self, directory: u64, path: u64, flags: u64) -> Outcome {
        let path = self.path_at([directory, path])?;
        let Entry { parent, name, .. } = self.entry_at(&path)?;
        if flags as c_int == AT_REMOVEDIR && path.ends_with("..") && ending(&path) != "/." {
            return Err(Errno::NOTEMPTY.into());
        }
        fs::unlinkat(parent, name, AtFlags::from_bits_retain(flags as u32))?;
        Ok(0)
    }

    pub(crate) fn rename(&mut self, old: Named, new: Named, flags: u64) -> Outcome {
        let flags = RenameFlags::from_bits_retain(flags as u32);
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL.into());
        }
        let (old, new) = (self.entry(old)?, self.entry(new)?);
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
        let old = self.entry(old)?;
        if old.name.ends_with(b"/") {
            return Err(Errno::PERM.into());
        }
        // As in the kernel, a fault in the old name comes first.
        fs::statat(&old.parent, &old.name[..], AtFlags::SYMLINK_NOFOLLOW)?;
        let new = self.entry(new)?;
        let lock = TreeLock::new(self.grants)?;
        links::check_move(&old, &new, &lock)?;
        fs::linkat(old.parent, old.name, new.parent, new.name, AtFlags::empty())?;
        Ok(0)
    }

    pub(crate) fn symlink(&mut self, target: u64, directory: u64, path: u64) -> Outcome {
        let (place, target) = (self.entry([directory, path])?, self.text(target)?);
        let lock = TreeLock::new(self.grants)?;
        links::check_new(target.as_os_str().as_bytes(), &place, &lock)?;
        fs::symlinkat(target, place.parent, place.name)?;
        Ok(0)
    }

    pub(crate) fn truncate(&mut self, path: u64, length: u64) -> Outcome {
        if (length as i64) < 0 {
            return Err(Errno::INVAL.into());
        }
        let (path, flags) = (self.path_at([AT_FDCWD as u64, path])?, O_WRONLY | O_NOCTTY | O_NONBLOCK);
        let file = self.at(&path, LastLink::Follow, |place| OpenFile::open(&place.granted()?.writable()?, flags, 0))?;
        kernel::truncate(file.fd(), length)?;
        self.follow_truncation(file.fd(), length)
    }

    pub(crate) fn chmod(&mut self, directory: u64, path: u64, mode: u64) -> Outcome {
        let (path, mode) = (self.path_at([directory, path])?, permissions(mode));
        self.at(&path, LastLink::Follow, |place| {
            let location = place.granted()?.changeable()?;
            match modes::change_by_handle(handle(&location, LastLink::Follow)?.as_fd(), mode) {
                Err(Errno::NOENT) => {
                    fs::fchmod(OpenFile::open(&location, O_RDONLY | O_NOCTTY | O_NONBLOCK, 0)?.fd().get()?, mode)?
                }
                outcome => outcome?,
            }
            Ok(0)
        })
    }

    pub(crate) fn chown(&mut self, named: Named, owner: [u64; 2], flags: u64) -> Outcome {
        check_flags(flags, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)?;
        if flags as c_int & AT_EMPTY_PATH != 0 && self.memory.read(named[1])? == [0] {
            return self.fchown(named[0], owner);
        }
        let (path, last) = (self.path_at(named)?, last_link(flags));
        let file = self.at(&path, last, |place| handle(&place.granted()?.changeable()?, last))?;
        modes::keep_owner(file.as_fd(), owner)
    }

    pub(crate) fn statfs(&mut self, path: u64, address: u64) -> Outcome {
        let path = self.path_at([AT_FDCWD as u64, path])?;
        let file_system = self.at(&path, LastLink::Follow, |place| {
            let location = place.granted()?;
            Rights::in_grant(location.directory).statfs((&handle(&location, LastLink::Follow)?).into())
        })?;
        self.put_words(address, &file_system.0)
    }

    pub(crate) fn utimens(&mut self, directory: u64, path: u64, times: u64, flags: u64) -> Outcome {
        let times = (times != 0).then(|| self.words(times)).transpose()?;
        if path == 0 {
            return kernel::set_times(self.file(directory)?.changeable()?, times.as_ref());
        }
        check_flags(flags, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)?;
        let (path, last) = (self.path_at([directory, path])?, last_link(flags));
        let file = self.at(&path, last, |place| handle(&place.granted()?.changeable()?, last))?;
        kernel::set_times((&file).into(), times.as_ref())
    }

    pub(crate) fn getcwd(&mut self, address: u64, size: u64) -> Outcome {
        let text = [self.working_directory().path.as_os_str().as_bytes(), b"\0"].concat();
        if text.len() as u64 > size {
            return Err(Errno::RANGE.into());
        }
        self.memory.write(address, &text)?;
        Ok(text.len() as u64)
    }

    fn enter(&mut self, path: &Path) -> Outcome {
        let start = self.at(path, LastLink::Follow, |place| match place {
            Place::Granted(location) => {
                location.open(O_PATH | O_DIRECTORY, 0).map(|_| Start::at(location.path(), Some(location.host_path())))
            }
            Place::Passage(passage) => Ok(Start::at(passage.path.clone(), passage.host_path().map(Into::into))),
            Place::Given(_) => Err(Errno::NOTDIR.into()),
        })?;
        self.common().working_directory = Some(start);
        Ok(0)
    }

    pub(crate) fn chdir(&mut self, path: u64) -> Outcome {
        let path = self.path_at([AT_FDCWD as u64, path])?;
        self.enter(&path)
    }

    pub(crate) fn fchdir(&mut self, directory: u64) -> Outcome {
        let path = self.absolute(directory, Path::new("."))?;
        self.enter(&path)
    }
}
