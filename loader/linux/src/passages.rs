//! The directories and symbolic links on the way to a grant, which a domain may pass but not look into.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use sfi_module::Error;
use sfi_os::descriptor::Identity;

use crate::kernel::STAT_SIZE;

/// The kernel follows no more in one path.
pub const MOST_LINKS: usize = 40;

/// One of them, as it was when the grant was made.
#[derive(Clone)]
pub struct Passage {
    /// Only its last name can be a symbolic link.
    pub path: PathBuf,
    pub identity: Identity,
    pub target: Option<PathBuf>,
}

/// The names in a path, last first. Unlike `components`, it keeps each `.`, which only a directory may come before.
pub fn names(path: &Path) -> impl Iterator<Item = OsString> {
    let names = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/');
    names.filter(|name| !name.is_empty()).map(|name| OsStr::from_bytes(name).into())
}

/// What `Path`'s own methods drop from a path's end, though it makes a difference to the kernel.
pub fn ending(path: &Path) -> &'static str {
    let text = path.as_os_str().as_bytes();
    match text.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty()) {
        Some(b".") => "/.",
        _ if text.ends_with(b"/") => "/",
        _ => "",
    }
}

/// Checks a name that the host has chosen for a grant, and gives it in its shortest form.
pub fn plain_name(name: &Path) -> Result<PathBuf, Error> {
    let bytes = name.as_os_str().as_bytes();
    if !name.is_absolute() || name.components().any(|part| part == Component::ParentDir) || bytes.contains(&0) {
        let name = sfi_verifier::escape(bytes);
        return Err(Error::Invalid(format!("{name}: a name in a domain must be an absolute path with no `..`")));
    }
    Ok(name.components().collect())
}

/// With it nothing can be read or written. It is of a symbolic link itself.
pub fn open_handle(path: &Path) -> Result<OwnedFd, Errno> {
    fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

impl Passage {
    pub fn of(path: PathBuf, handle: &OwnedFd) -> Result<Self, Errno> {
        let identity = Identity::of(handle)?;
        let target = (identity.kind == FileType::Symlink).then(|| fs::readlinkat(handle, c"", Vec::new()));
        let target = target.transpose()?.map(|target| OsString::from_vec(target.into_bytes()).into());
        Ok(Self { path, identity, target })
    }

    /// A directory above a name that the host has chosen. It is none of the host's.
    pub fn made_up(path: &Path) -> Self {
        let mut hasher = DefaultHasher::new();
        path.hash(&mut hasher);
        Self { path: path.into(), identity: Identity::made_up(hasher.finish()), target: None }
    }

    /// None if it is made up.
    pub fn host_path(&self) -> Option<&Path> {
        (self.identity != Identity::made_up(self.identity.inode)).then_some(&self.path)
    }

    /// It tells which file this is, and nothing of its owner, times or entries. A directory can only be searched.
    pub fn stat(&self) -> [u8; STAT_SIZE] {
        let (mode, size) = match &self.target {
            Some(target) => (libc::S_IFLNK | 0o777, target.as_os_str().len()),
            None => (libc::S_IFDIR | 0o111, 0),
        };
        let fields = [
            (offset_of!(libc::stat, st_dev), self.identity.device),
            (offset_of!(libc::stat, st_ino), self.identity.inode),
            (offset_of!(libc::stat, st_nlink), 1),
            // The owner, in the word's upper half, is root.
            (offset_of!(libc::stat, st_mode), mode.into()),
            (offset_of!(libc::stat, st_size), size as u64),
        ];
        let mut stat = [0; STAT_SIZE];
        for (at, value) in fields {
            stat[at..at + size_of::<u64>()].copy_from_slice(&value.to_le_bytes());
        }
        stat
    }
}

/// Follows an absolute path as the kernel would. Returns where it ends, and each step, which the end is among if it exists.
pub fn trace(path: &Path) -> Result<(PathBuf, Vec<Passage>), Errno> {
    let step = |path: PathBuf| Passage::of(path.clone(), &open_handle(&path)?);
    let (mut left, mut here, mut links) = (Vec::from_iter(names(path)), PathBuf::from("/"), 0);
    let mut steps = vec![step(here.clone())?];
    while let Some(name) = left.pop() {
        if name == ".." {
            here.pop();
        } else if name != "." {
            let next = match step(here.join(&name)) {
                Err(Errno::NOENT) if left.is_empty() => return Ok((here.join(name), steps)),
                next => next?,
            };
            match &next.target {
                None => here.push(name),
                Some(_) if links == MOST_LINKS => return Err(Errno::LOOP),
                Some(target) => {
                    links += 1;
                    left.extend(names(target));
                    if target.is_absolute() {
                        here = "/".into();
                    }
                }
            }
            steps.push(next);
        }
    }
    Ok((here, steps))
}
