//! Symbolic links that a module makes or moves, none of which may lead out of its grant when the host follows it.
//!
//! A link *stays inside* if its target is some number of `..`, no more than there are directories between the link and
//! the grant, and then only plain names. Those `..` pass real directories, and each name is an entry of a directory in
//! the grant. If that is a link, it stays inside too. So no chain of them leads out. The grant's own name may stand in
//! place of the `..`, unless the host knows it by another.
//!
//! The rule depends only on a link's depth. It is checked when a link is made, and when a move could make one shallower.
//! Nothing else may rearrange the grant between the check and the change, so all three calls take a [`TreeLock`].

use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::time::Duration;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use sfi_core::host::supervision::check_limits;
use sfi_module::halt::{Failure, Outcome, refusal};
use sfi_os::descriptor::{Descriptor, Identity};
use sfi_os::random;
use sfi_os::sync::cancellation;

use crate::directories::{Directory, Entry};
use crate::grants::Grants;
use crate::kernel;

/// Bounds the descriptors that one search has open.
const DEEPEST_SEARCH: usize = 128;

/// Keeps every other domain, in any process, from making links and moving entries in a domain's writable grants.
///
/// A directory can have only read locks. So each contender takes one, and backs off if it then sees another.
pub struct TreeLock(Vec<Descriptor>);

impl TreeLock {
    pub fn new(grants: &Grants) -> Outcome<Self> {
        let mut lock = Self(Vec::new());
        for granted in grants.directories.iter().filter(|granted| granted.is_writable_tree()) {
            let root = match granted.reopen() {
                // Whatever has become of it, the domain cannot change it.
                Err(Failure::Errno(Errno::STALE | Errno::NOENT, _)) => continue,
                root => root?,
            };
            if !lock.0.iter().any(|other| other.identity().is_same_file(&root.identity())) {
                lock.0.push(root);
            }
        }
        while !lock.attempt()? {
            lock.release();
            check_limits()?;
            let [jitter] = random::bytes().unwrap_or_default();
            cancellation::sleep(Duration::from_micros(jitter.into()));
        }
        Ok(lock)
    }

    fn attempt(&self) -> Outcome<bool> {
        for root in &self.0 {
            let root = root.get()?;
            kernel::lock_all_of(root, libc::F_RDLCK)?;
            if kernel::is_locked(root) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn release(&self) {
        self.0.iter().flat_map(Descriptor::get).for_each(kernel::unlock);
    }
}

impl Drop for TreeLock {
    /// Closing is not enough, as a fork may have copied the descriptors.
    fn drop(&mut self) {
        self.release();
    }
}

/// How many `..` a target starts with. None if no depth makes it stay inside.
fn climb(target: &Path) -> Option<usize> {
    let mut parts = target.components().filter(|part| *part != Component::CurDir).peekable();
    let climb = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    parts.all(|part| matches!(part, Component::Normal(_))).then_some(climb)
}

fn check_target(target: &[u8], grant: &Directory, depth: impl FnOnce() -> Outcome<usize>) -> Outcome<()> {
    let target = Path::new(OsStr::from_bytes(target));
    let is_by_name = target.strip_prefix(&grant.name).is_ok_and(|rest| climb(rest) == Some(0));
    match climb(target) {
        _ if is_by_name && !grant.has_other_name() => Ok(()),
        Some(climb) if climb == 0 || climb <= depth()? => Ok(()),
        _ => Err(refusal(Errno::PERM, "a symbolic link could lead out of the granted directory")),
    }
}

fn open_directory(parent: impl AsFd, name: &[u8], access: OFlags) -> Result<OwnedFd, Errno> {
    fs::openat(parent, name, access | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// How many real directories lie between a grant and the entries of `directory`.
fn depth(grant: &Directory, directory: BorrowedFd) -> Outcome<usize> {
    let (mut here, mut identity, mut depth) = (None::<OwnedFd>, Identity::of(directory)?, 0);
    while !identity.is_same_file(&grant.identity) {
        check_limits()?;
        let above = open_directory(here.as_ref().map_or(directory, AsFd::as_fd), b"..", OFlags::PATH)?;
        let below = std::mem::replace(&mut identity, Identity::of(&above)?);
        if below == identity {
            return Err(refusal(Errno::STALE, "the directory has been moved out of its grant"));
        }
        (here, depth) = (Some(above), depth + 1);
    }
    Ok(depth)
}

pub fn check_new(target: &[u8], place: &Entry, _: &TreeLock) -> Outcome<()> {
    check_target(target, place.grant, || depth(place.grant, place.parent.as_fd()))
}

/// For a rename or a hard link.
pub fn check_move(old: &Entry, new: &Entry, _: &TreeLock) -> Outcome<()> {
    let name = old.name.strip_suffix(b"/").unwrap_or(&old.name);
    let new_depth = || depth(new.grant, new.parent.as_fd());
    match kind(old.parent.as_fd(), name)? {
        FileType::Symlink => {
            check_target(fs::readlinkat(&old.parent, name, Vec::new())?.as_bytes(), new.grant, new_depth)
        }
        FileType::Directory if name != b"." => {
            let (is_same_grant, new_depth) = (old.grant.identity == new.grant.identity, new_depth()?);
            if is_same_grant && new_depth >= depth(old.grant, old.parent.as_fd())? {
                return Ok(());
            }
            check_tree(open_directory(&old.parent, name, OFlags::RDONLY)?, new.grant, new_depth + 1)
        }
        _ => Ok(()),
    }
}

fn kind(parent: BorrowedFd, name: &[u8]) -> Result<FileType, Errno> {
    Ok(FileType::from_raw_mode(fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode))
}

/// Checks each link beneath a directory whose own entries are going to be at `depth`.
fn check_tree(top: OwnedFd, grant: &Directory, depth: usize) -> Outcome<()> {
    let mut open = vec![fs::Dir::new(top)?];
    while let Some(level) = open.len().checked_sub(1) {
        check_limits()?;
        let Some(entry) = open[level].read().transpose()? else {
            open.pop();
            continue;
        };
        let (parent, name) = (open[level].fd()?, entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            _ if name == b"." || name == b".." => continue,
            FileType::Unknown => kind(parent, name)?,
            known => known,
        };
        match kind {
            FileType::Symlink => {
                let target: CString = fs::readlinkat(parent, name, Vec::new())?;
                check_target(target.as_bytes(), grant, || Ok(depth + level))?;
            }
            // Programs take this for a move between file systems, and copy.
            FileType::Directory if level == DEEPEST_SEARCH => {
                return Err(refusal(Errno::XDEV, "the directory is too deep to search for symbolic links"));
            }
            FileType::Directory => {
                let below = open_directory(parent, name, OFlags::RDONLY)?;
                open.push(fs::Dir::new(below)?);
            }
            _ => {}
        }
    }
    Ok(())
}
